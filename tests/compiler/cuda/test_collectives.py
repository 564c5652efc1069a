"""Cooperative groups and cub. NVRTC compiles the same kernels against NVIDIA's headers."""

import pytest
import torch

import adbridge
from cuda_ops import op_from
from referee import agrees, random, rows_agree

pytestmark = pytest.mark.slow
T = torch.arange(64)
GROUPS = """#include <cooperative_groups.h>
#include <cooperative_groups/reduce.h>
#include <cooperative_groups/scan.h>
namespace cg = cooperative_groups;
"""
# The maps x -> a x + b, whose composition does not commute.
AFFINE = """template <class T> struct Map { T a, b; };
struct Then {
  template <class M> __device__ M operator()(const M& f, const M& g) const { return {g.a * f.a,
    g.a * f.b + g.b}; }
};
"""


def each(size, f):
    """Apply `f` to each run of that many, and repeat a single result."""
    return lambda x: torch.cat([f(part).expand(len(part)) for part in x.split(size)])


def recurrence(x):
    """The `b` of the maps (cos v, v), composed in order."""
    states = [x[0]]
    for v in x[1:]:
        states.append(v.cos() * states[-1] + v)
    return torch.stack(states)


def squares(f):
    return lambda x: f(x * x)


def inclusive(x):
    return x.cumsum(0)


def exclusive(x):
    return x.cumsum(0) - x


def test_tiles(device):
    start = """cg::thread_block block = cg::this_thread_block();
    cg::thread_block_tile<32> warp = cg::tiled_partition<32>(block);
    auto eight = cg::tiled_partition<8>(warp);"""
    rows_agree(
        {
            "r = v * (block.thread_rank() + block.size() + block.thread_index().y)": lambda x: (
                x * (T + 64 + T // 16)
            ),
            "r = v * (eight.meta_group_rank() + 10 * eight.meta_group_size() + "
            "eight.thread_rank())": (lambda x: x * (T // 8 % 4 + 40 + T % 8)),
            "r = cg::reduce(warp, v * v, cg::plus<T>())": squares(each(32, torch.sum)),
            "r = v * cg::reduce(eight, v, cg::greater<T>())": lambda x: x * each(8, torch.max)(x),
            "r = v * cg::reduce(eight, v, cg::less<T>())": lambda x: x * each(8, torch.min)(x),
            "r = v * cg::reduce(eight, 1 << t % 4, cg::bit_or<int>())": lambda x: 15 * x,
            "r = cg::inclusive_scan(eight, v * v)": squares(each(8, inclusive)),
            "r = cg::exclusive_scan(warp, v * v, cg::plus<T>())": squares(each(32, exclusive)),
            "r = eight.shfl(v, 2) * eight.shfl_xor(v, 3)": lambda x: x[T - T % 8 + 2] * x[T ^ 3],
            "Map<T> m = eight.shfl_down(Map<T>{v, v * v}, 1); "
            "r = m.a * eight.shfl_up(m.b, 2)": lambda x: (
                (up := x[T + (T % 8 < 7)]) * (up * up)[T - 2 * (T % 8 > 1)]
            ),
            "r = v * (eight.ballot(t % 8 == 1) + eight.any(t == 9) + eight.all(t < 4))": lambda x: (
                x * (2 + (T // 8 == 1))
            ),
            "__shared__ T s[64]; s[t] = v; eight.sync(); r = s[t ^ 1]; cg::sync(block); "
            "r *= s[63 - t]": (lambda x: x[T ^ 1] * x.flip(0)),
        },
        random(64),
        device,
        before=GROUPS + AFFINE,
        start=start,
        block=(16, 4),
        checked=True,
    )


def test_groups_that_are_made_at_run_time(device):
    before = """__device__ double total(cg::thread_group g, double* s, double v) {
      const int rank = g.thread_rank();
      for (int half = g.size() / 2; half; half /= 2) {
        s[rank] = v; g.sync();
        v += s[rank ^ half]; g.sync();
      }
      return v;
    }"""
    same_warp = T[:, None] // 32 == T // 32
    thirds = (same_warp & (T[:, None] % 3 == T % 3)).double()
    sides = (same_warp & ((T[:, None] % 5 < 2) == (T % 5 < 2))).double()
    rows_agree(
        {
            "__shared__ T s[64]; r = total(cg::this_thread_block(), s, v * v)": squares(torch.sum),
            "__shared__ T s[64]; r = total(cg::tiled_partition(cg::this_thread_block(), 4), "
            "s + t / 4 * 4, v * v)": (squares(each(4, torch.sum))),
            "r = cg::reduce(cg::labeled_partition(warp, t % 3), v * v, cg::plus<T>())": squares(
                thirds.mv
            ),
            "r = cg::inclusive_scan(cg::binary_partition(warp, t % 5 < 2), v * v)": squares(
                sides.tril().mv
            ),
        },
        random(64),
        device,
        before=GROUPS + before,
        start="auto warp = cg::tiled_partition<32>(cg::this_thread_block());",
        checked=True,
    )


@pytest.mark.converged
def test_the_group_of_the_lanes_that_are_active(device):
    row = (
        "__syncwarp(); if (t % 3 == 0) { auto g = cg::coalesced_threads(); "
        "r = g.shfl(v * v, 0) * g.size(); }"
    )
    table = {row: lambda x: (x * x)[torch.where(T < 32, 0, 33)] * 11 * (T % 3 == 0)}
    rows_agree(table, random(64), device, before=GROUPS, checked=True)


def test_grid_indices_and_copies(device):
    source = """#include <cooperative_groups/memcpy_async.h>
    __global__ void k(const float* x, float* y) {
      __shared__ float s[6];
      cg::grid_group grid = cg::this_grid();
      auto block = cg::this_thread_block();
      cg::memcpy_async(block, s, x + 6 * grid.block_rank(), sizeof s);
      cg::wait(block);
      y[grid.thread_rank()] = s[5 - block.thread_rank()] * x[grid.size() - 1 - grid.thread_rank()];
    }"""
    op = adbridge.cuda_kernel(GROUPS + source, "k", out=lambda x: x, grid=(2, 3), block=(3, 2))
    agrees(
        op, lambda x: x.view(6, 6).flip(1).flatten() * x.flip(0), random(36).float(), device=device
    )


def test_cubs_warps(device):
    def first_of(size, f):
        return lambda x: each(size, f)(x) * (T % size == 0)

    def with_storage(kind, code):
        return f"using W = cub::{kind}; __shared__ typename W::TempStorage s[8]; {code}"

    def reduce(size, call):
        return with_storage(
            f"WarpReduce<T, {size}>", f"r = W(s[t / {size}]).{call}; if (t % {size}) r = 0"
        )

    def scan(size, call):
        return with_storage(f"WarpScan<T, {size}>", f"T total; W(s[t / {size}]).{call}")

    rows_agree(
        {
            reduce(32, "Sum(v * v)"): squares(first_of(32, torch.sum)),
            reduce(8, "Sum(v * v, 5)"): squares(first_of(8, lambda x: x[:5].sum())),
            reduce(16, "Reduce(v * v, cub::Max())"): squares(first_of(16, torch.max)),
            with_storage(
                "WarpReduce<T>",
                "r = W(s[t / 32]).HeadSegmentedSum(v * v, t % 4 == 0); if (t % 4) r = 0",
            ): squares(first_of(4, torch.sum)),
            scan(32, "InclusiveSum(v * v, r)"): squares(each(32, inclusive)),
            scan(8, "ExclusiveSum(v * v, r, total); r += total"): squares(
                each(8, lambda x: exclusive(x) + x.sum())
            ),
            scan(16, "ExclusiveScan(v * v, r, T(3), cub::Sum())"): squares(
                each(16, lambda x: 3 + exclusive(x))
            ),
            with_storage(
                "WarpScan<Map<T>>",
                "Map<T> m{cos(v), v}; W(s[t / 32]).InclusiveScan(m, m, Then()); r = m.b",
            ): each(32, recurrence),
            with_storage(
                "WarpLoad<T, 2, cub::WARP_LOAD_STRIPED, 16>",
                "T two[2]; W(s[t / 16]).Load(x, two, 20, T(1)); r = two[0] * two[1]",
            ): lambda x: x[T % 16] * torch.where(T % 16 < 4, x[T % 16 + 16], 1),
        },
        random(64),
        device,
        before=f"#include <cub/cub.cuh>\n{AFFINE}",
        checked=True,
    )


@pytest.mark.parametrize(("threads", "dtype"), [(64, torch.float64), (45, torch.float32)])
def test_cubs_blocks(threads, dtype, device):
    t = torch.arange(threads)
    before = """struct Running {
      double sum;
      __device__ double operator()(double total) { double was = sum; sum += total; return was; }
    };"""

    def block(kind, item, code):
        storage = "__shared__ typename B::TempStorage s"
        return f"using B = cub::{kind}<{item}, {threads}>; {storage}; {code}"

    def pairs(x):
        return torch.stack([x * x, x], 1).flatten()

    rows_agree(
        {
            block("BlockReduce", "T", "r = B(s).Sum(v * v); if (t) r = 0"): lambda x: (
                (x * x).sum() * (t == 0)
            ),
            block("BlockReduce", "T", "T two[2] = {v * v, v}; r = B(s).Sum(two); if (t) r = 0"): (
                lambda x: pairs(x).sum() * (t == 0)
            ),
            block("BlockReduce", "T", "r = B(s).Reduce(v * v, cub::Max(), 35); if (t) r = 0"): (
                lambda x: (x * x)[:35].max() * (t == 0)
            ),
            block(
                "BlockReduce",
                "cub::KeyValuePair<int, T>",
                "auto best = B(s).Reduce({t, v}, cub::ArgMax()); "
                "if (!t) r = best.value * x[best.key]",
            ): lambda x: x.max() ** 2 * (t == 0),
            block("BlockScan", "T", "T total; B(s).ExclusiveSum(v * v, r, total); r *= total"): (
                squares(lambda x: exclusive(x) * x.sum())
            ),
            block(
                "BlockScan",
                "T",
                "T two[2] = {v * v, v}; B(s).InclusiveSum(two, two); r = two[0] * two[1]",
            ): (lambda x: inclusive(pairs(x)).view(-1, 2).prod(1)),
            block(
                "BlockScan",
                "Map<T>",
                "Map<T> m{cos(v), v}; B(s).InclusiveScan(m, m, Then()); r = m.b",
            ): recurrence,
            block(
                "BlockScan",
                "T",
                "Running prefix{2}; for (int j = 0; j < 2; "
                "j++) { B(s).InclusiveSum(v * v, r, prefix); __syncthreads(); }",
            ): squares(lambda x: 2 + x.sum() + inclusive(x)),
        },
        random(threads, dtype=dtype),
        device,
        before=f"#include <cub/cub.cuh>\n{AFFINE}{before}",
        checked=True,
    )


@pytest.mark.parametrize(
    ("load", "store"),
    [("DIRECT", "STRIPED"), ("STRIPED", "VECTORIZE"), ("WARP_TRANSPOSE", "TRANSPOSE")],
)
def test_cubs_loads_and_stores(load, store, device):
    source = f"""#include <cub/block/block_load.cuh>
    #include <cub/block/block_store.cuh>
    template <class T> __global__ void k(const T* x, T* y, int valid) {{
      using Load = cub::BlockLoad<T, 32, 4, cub::BLOCK_LOAD_{load}>;
      using Store = cub::BlockStore<T, 32, 4, cub::BLOCK_STORE_{store}>;
      __shared__ union {{ typename Load::TempStorage load; typename Store::TempStorage store; }} s;
      T items[4];
      Load(s.load).Load(x, items, valid, T(2));
      for (int i = 1; i < 4; i++) items[i] *= items[i - 1];
      __syncthreads();
      Store(s.store).Store(y, items, valid + 9);
    }}"""

    def reference(x):
        x = torch.where(torch.arange(128) < 102, x, 2)
        items = (x.view(4, 32).T if load == "STRIPED" else x.view(32, 4)).cumprod(1)
        return (items.T if store == "STRIPED" else items).flatten() * (torch.arange(128) < 111)

    op = adbridge.cuda_kernel(source, "k", out=lambda x: x, grid=1, block=32)
    agrees(op, reference, random(128).float(), valid=102, device=device)


def test_a_last_count_of_zero_with_threads_that_have_returned(device):
    """In reverse, those threads wait at the barriers, and must not take that count for the end."""
    op = op_from(
        """__global__ void k(const double* x, double* y) {
          __shared__ double s[32];
          const int t = threadIdx.x;
          s[t] = x[t] * x[t];
          if (t < 16) return;
          __syncthreads();
          const double v = s[t - 16];
          y[t] = v + __syncthreads_count(v < 0);
        }""",
        block=32,
    )
    agrees(op, lambda x: torch.cat([0 * x[:16], x[:16] ** 2]), random(32), device=device)
