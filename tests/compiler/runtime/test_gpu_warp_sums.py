"""Where many threads read one element, they add up their terms before one adds to memory."""

import random
import re

import numpy as np
import pytest
import torch

import adbridge
import interpreted_gpu
from adbridge.compiler._runtime.fit import Form
from cuda_ops import op_from, plan_of
from frameworks import assert_close
from referee import random as normal

pytestmark = [pytest.mark.slow, pytest.mark.not_mirrored("they are a GPU's launches already")]

ROW, STEPS = 48, 2
ROWS = {
    "of all threads": ("step", lambda i, step: step + 0 * i),
    "of a warp": ("(int)(i / 32u) * 2 + step", lambda i, step: i // 32 * 2 + step),
    "of half a warp": ("i / 16 + step", lambda i, step: i // 16 + step),
    "of a warp, but for some lanes": ("(i < 40) + step", lambda i, step: (i < 40) + step),
}


class Reader:
    """Each thread reads the same `offsets` in a row of `w`, or in a function of that which is in
    shared memory. A fifth of the threads may leave out the `skipped` offsets."""

    def __init__(self, offsets, row="of all threads", block=(64, 1), n=128, skipped=(), tile=""):
        self.offsets, self.row, self.n, self.skipped, self.tile = offsets, row, n, skipped, tile
        threads = block[0] * block[1]
        fill = f"for (int j = t; j < {ROW}; j += {threads}) s[j] = sin(w[step * {ROW} + j]);"
        start = {
            "": f"const double* p = w + ({ROWS[row][0]}) * {ROW};",
            "barrier first": f"__syncthreads(); {fill} __syncthreads(); const double* p = s;",
            "barrier last": f"{fill} __syncthreads(); const double* p = s;",
        }[tile]
        terms = " ".join(
            f"{'if (t % 5)' * (at in skipped)} sum = sum * 0.9 + own * p[{at}] * {k + 1};"
            for k, at in enumerate(offsets)
        )
        source = f"""__global__ void k(const double* x, const double* w, double* y, int n, int m) {{
          {f"__shared__ double s[{ROW}];" * bool(tile)}
          const int t = threadIdx.y * blockDim.x + threadIdx.x;
          const int i = (blockIdx.x * blockDim.y + threadIdx.y) * blockDim.x + threadIdx.x;
          {"if (i >= n) return;" * (not tile)}
          double sum = 0, own = x[i];
          for (int step = 0; step < m; step++) {{
            {start} {terms} {f"sum += p[t % {ROW}];" * bool(tile)}
            {"__syncthreads();" * (tile == "barrier last")}
          }}
          y[i] = sin(sum);
        }}"""
        self.threads, values = threads, {"n": n, "m": STEPS}
        self.op = op_from(source, grid=-(-n // threads), block=block, values=values)
        self.inputs = normal(n), normal(10, ROW, seed=1) / 8

    def reference(self, x, w):
        i, total = torch.arange(self.n), 0 * x
        for step in range(STEPS):
            p = w[step].sin().expand(self.n, -1) if self.tile else w[ROWS[self.row][1](i, step)]
            for k, at in enumerate(self.offsets):
                is_left_out = (i % self.threads % 5 == 0) & (at in self.skipped)
                total = torch.where(is_left_out, total, total * 0.9 + x * p[:, at] * (k + 1))
            total = total + p[i, i % self.threads % ROW] * bool(self.tile)
        return total.sin()

    def check(self, xp):
        """Gives the text of the pullback's PTX."""
        g = normal(self.n, seed=2)
        found = self.op.vjp_op(*(xp.array(x.numpy()) for x in (*self.inputs, g)))
        for a, b in zip(found, torch.func.vjp(self.reference, *self.inputs)[1](g), strict=True):
            assert_close(a, b, 1e-9)
        return plan_of(self.op, *(x.numpy() for x in self.inputs)).image(True).ptx.decode()


def atomics(ptx):
    return len(re.findall(r"^\s*(?:atom|red)\.", ptx, re.M))


def test_neighbouring_elements_share_their_shuffles_and_their_atomic(cupy):
    ptx = Reader(range(40)).check(cupy)
    assert (atomics(ptx), "match.any" in ptx) == (2, False)
    assert ptx.count("shfl.sync") == 2 * (31 + 7 + 2)  # a double takes two


def test_an_element_that_one_warp_reads_needs_no_atomic(cupy):
    assert not atomics(Reader([2, 0, 1], "of a warp", (32, 2)).check(cupy))


@pytest.mark.parametrize(
    "changed",
    [{"n": 100}, {"block": (16, 4)}, {"row": "of half a warp"}],
    ids=["a test parts the lanes", "warps span rows", "lanes read different rows"],
)
def test_a_launch_whose_lanes_may_differ_compares_their_addresses(changed, cupy):
    assert "match.any" in Reader([5, 1, 17], **changed).check(cupy)


def test_the_whole_warps_of_such_a_launch_still_share_their_shuffles(stand_in, monkeypatch):
    monkeypatch.setattr(interpreted_gpu.Module, "diverges", False)
    Reader(range(8), block=(16, 4), n=70).check(stand_in)
    ptx = interpreted_gpu.launches[-1].text
    assert len(re.findall(r"shfl\.sync\.bfly", ptx)) == 2 * (8 * 5 + 7 + 2)


@pytest.mark.parametrize("tile", ["barrier first", "barrier last"])
def test_a_tile_that_all_threads_read_needs_no_atomics_for_that_and_no_tape_of_each_read(
    tile, cupy
):
    reader = Reader([*range(0, 40, 2), 3], tile=tile, block=(96, 1), n=96)
    shared = re.findall(r"(?:atom|red)\.shared", reader.check(cupy))
    assert len(shared) <= 2, "for the accesses whose element depends on the thread"
    stored = plan_of(reader.op, *(x.numpy() for x in reader.inputs)).most_stored
    assert stored < 8 * STEPS * len(reader.offsets) / 4


def random_reader(seed):
    choose = random.Random(seed)
    offsets = choose.choices(range(ROW), k=choose.choice([1, 2, 3, 5, 12, 40]))
    block = choose.choice([(32, 1), (64, 1), (32, 3), (96, 1), (16, 2), (40, 1)])
    tile = choose.choice(["", "", "barrier first", "barrier last"])
    n = block[0] * block[1] if tile else choose.choice([32, 64, 96, 70])
    skipped = [at for at in offsets if choose.random() < 0.15]
    return Reader(offsets, choose.choice([*ROWS]), block, n, skipped, tile)


@pytest.mark.parametrize("seed", range(4))
def test_random_readers(seed, cupy):
    random_reader(seed).check(cupy)


def test_a_search_that_starts_from_a_load_adds_once(stand_in):
    source = """__global__ void k(const float* x, const int* ends, float* y) {
      float most = x[threadIdx.x];
      for (int j = 0; j < ends[threadIdx.x]; j++) most = x[j] > most ? x[j] : most;
      y[threadIdx.x] = most;
    }"""
    x, ends = np.float32([1, 5, 2, 7, 3, 0, 9, 4]), np.int32([0, 8, 2, 3, 0, 1, 8, 4])
    winners = [0, 6, 1, 3, 4, 0, 6, 3]
    g = np.arange(1, 9, dtype="f")
    found = op_from(source).vjp_op(*map(stand_in.array, (x, ends, g)))
    assert_close(found, np.bincount(winners, g, 8))
    assert interpreted_gpu.launches[-1].log.atomics["global"] <= 8


def test_a_gradient_is_stored_only_where_the_pullback_has_one_term_for_each_element(cupy):
    """The kernel reads each element once, but its pullback once for each result that it wins."""
    source = """__global__ void k(const double* x, const double* gain, double* y, int n) {
      double first = -9, last = -9;
      for (int j = 0; j < n; j++) {
        const double own = x[threadIdx.x * n + j];
        first = own > first ? own : first, last = own >= last ? own : last;
      }
      y[threadIdx.x] = (first + 2 * last) * gain[threadIdx.x];
    }"""
    op = op_from(source, out=lambda x, gain: gain, values={"n": 20})
    x, gain = normal(8, 20).numpy(), normal(8, seed=1).numpy()
    found = op.vjp_op(*map(cupy.array, (x, gain, np.ones(8))))
    assert_close(found[0], 3 * gain[:, None] * (x == x.max(1, keepdims=True)))
    assert_close(found[1], 3 * x.max(1))
    assert [*dict(plan_of(op, x, gain).fit.forms).values()].count(Form.STORED) == 1


@pytest.mark.parametrize("by", [3, -1, -3])
def test_a_divisor_is_taken_to_be_positive_only_where_it_is(by, cupy):
    source = """__global__ void k(const double* x, double* y, int by) {
      y[threadIdx.x] = x[threadIdx.x] * ((int)threadIdx.x / by);
    }"""
    found = op_from(source, values={"by": by}).vjp_op(cupy.ones(8), cupy.ones(8))
    assert_close(found, np.trunc(np.arange(8) / by))


@pytest.mark.parametrize(("size", "is_guarded"), [(64, False), (63, True)])
def test_a_tree_that_stays_in_its_array_has_no_guards(size, is_guarded):
    source = f"""__global__ void k(const float* x, float* y) {{
      __shared__ float tree[{size}];
      const int t = threadIdx.x;
      tree[t] = x[t];
      for (int busy = 32, reach = 1; busy > 0; busy >>= 1, reach *= 2) {{
        __syncthreads();
        if (t < busy) tree[reach * (2 * t + 2) - 1] *= tree[reach * (2 * t + 1) - 1];
      }}
      __syncthreads();
      y[t] = tree[t];
    }}"""
    plan = plan_of(op_from(source, block=32), adbridge.Spec(32, np.float32))
    assert (b"__assertfail" in plan.image(True).ptx) is is_guarded
