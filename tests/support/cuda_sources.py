"""CUDA kernels with no hand-written derivative, each beside the same function in PyTorch."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np
import torch

import adbridge
from adbridge import Spec


@dataclass
class Case:
    name: str
    source: str
    native: Callable
    shapes: list
    options: dict
    static: dict = field(default_factory=dict)
    second_order: bool = True

    @cached_property
    def op(self):
        options = {"out": lambda x, *_: x, "grid": 3, "block": 8} | self.options
        return adbridge.cuda_kernel(self.source, "k", **options)

    def inputs(self, seed=0):
        """A shape stands for random numbers; an array is an integer input."""
        rng = np.random.default_rng(seed)
        return [s if isinstance(s, np.ndarray) else rng.uniform(0.2, 0.9, s) for s in self.shapes]


def sized(x, *_):
    return {"n": x.shape[0]}


INDEX = np.array([3, 3, 0, 7, 3, 1, 1, 9, 0, 3, 3, 5] * 2, np.int32)
THREAD = "int i = blockIdx.x * blockDim.x + threadIdx.x;"


def all_pairs(p, m):
    d = p[None] - p[:, None]
    return (d * (m[None] * ((d * d).sum(-1) + 0.01) ** -1.5)[..., None]).sum(1)


def recurrence(x, decay):
    h, rows = torch.zeros_like(x[0]), []
    for row in x:
        rows.append(h := torch.tanh(decay * h + row))
    return torch.stack(rows)


def newton_steps(x):
    results = []
    for value in x:
        while value < 5:
            value = value * value + 0.7
        results.append(value)
    return torch.stack(results)


def shuffle(x):
    for _ in range(3):
        x = torch.sin(x.view(3, 8).roll(-1, 1).flatten()) * 2
    return x


MATH = {
    **{
        f"{name}(x)": getattr(torch, name)
        for name in "sin cos tan asin acos atan sinh cosh tanh asinh atanh exp exp2 expm1 log log2 "
        "log10 log1p sqrt rsqrt erf erfc floor".split()
    },
    "acosh(x + 1)": lambda x: torch.acosh(x + 1),
    "cbrt(x)": lambda x: x ** (1 / 3),
    "pow(x, x)": lambda x: x**x,
    "pow(x, 3)": lambda x: x**3,
    "exp10(x)": lambda x: 10**x,
    "atan2(x, x * x + 1)": lambda x: torch.atan2(x, x * x + 1),
    "hypot(x, 2 - x)": lambda x: torch.hypot(x, 2 - x),
    "fmod(5 * x * x, 1.25 + x)": lambda x: torch.fmod(5 * x * x, 1.25 + x),
    "std::abs(x - 0.5)": lambda x: (x - 0.5).abs(),
    "max(x * x, 0.3) + fmin(x, 0.5)": lambda x: (x * x).clamp(min=0.3) + x.clamp(max=0.5),
    "copysign(x * x, x - 0.5)": lambda x: torch.copysign(x * x, x - 0.5),
    "sinpi(x)": lambda x: torch.sin(torch.pi * x),
    "normcdf(x)": lambda x: torch.special.ndtr(x),
}

CASES = [
    Case(
        "stencil, 2-d grid",
        """template <typename T> __global__ void k(const T* u, T* v, int h, int w, T rate) {
          int x = blockIdx.x * blockDim.x + threadIdx.x, y = blockIdx.y * blockDim.y + threadIdx.y;
          if (x < 1 || y < 1 || x >= w - 1 || y >= h - 1) return;
          const T* c = u + y * w + x;
          v[y * w + x] = *c * *c + rate * (c[-1] + c[1] + c[-w] + c[w] - 4 * *c);
        }""",
        lambda u: torch.nn.functional.pad(
            (c := u[1:-1, 1:-1]) ** 2
            + 0.3 * (u[1:-1, 2:] + u[1:-1, :-2] + u[2:, 1:-1] + u[:-2, 1:-1] - 4 * c),
            (1, 1, 1, 1),
        ),
        [(70, 90)],
        {
            "grid": (12, 18),
            "block": (8, 4),
            "values": lambda u: dict(zip("hw", u.shape, strict=True)),
        },
        {"rate": 0.3},
    ),
    Case(
        "gather, grid-stride loop",
        """extern "C" __global__ void k(const double* x, const int* index, double* y, int n) {
          for (int i = blockIdx.x * blockDim.x + threadIdx.x; i < n; i += gridDim.x * blockDim.x)
            y[i] = x[index[i]] * x[index[i]];
        }""",
        lambda x, index: x[index] ** 2,
        [10, np.tile(INDEX, 2000)],
        {"out": lambda x, i: Spec(i.shape, x.dtype), "values": lambda x, i: {"n": i.size}},
    ),
    Case(
        "scatter, atomicAdd",
        f"""__global__ void k(const double* x, const int* index, double* y) {{
          {THREAD} atomicAdd(&y[index[i]], x[i] * x[i]);
        }}""",
        lambda x, index: x.new_zeros(10).index_add(0, index, x * x),
        [48000, np.tile(INDEX, 2000)],
        {"out": lambda x, i: Spec(10, x.dtype), "grid": 1500, "block": 32},
    ),
    Case(
        "shared reduction",
        f"""template <class T, int Block> __global__ void k(const T* x, T* y, long n) {{
          __shared__ T part[Block];
          {THREAD} part[threadIdx.x] = i < n ? x[i] * x[i] : 1;
          __syncthreads();
          for (int half = blockDim.x / 2; half > 0; half /= 2) {{
            if (threadIdx.x < half) part[threadIdx.x] *= part[threadIdx.x + half];
            __syncthreads();
          }}
          if (threadIdx.x == 0) atomicAdd(y, part[0]);
        }}""",
        lambda x: sum((part**2).prod() for part in x.split(8)),
        [4099],
        {
            "out": lambda x: Spec((), x.dtype),
            "values": sized,
            "template": {"Block": 8},
            "grid": 513,
        },
    ),
    Case(
        "threads that leave before a barrier",
        f"""__global__ void k(const double* x, double* y) {{
          extern __shared__ double s[];
          {THREAD} s[threadIdx.x] = x[i];
          for (int half = 4; half > 0; half /= 2) {{
            __syncthreads();
            if (threadIdx.x >= half) return;
            s[threadIdx.x] = s[threadIdx.x] * s[threadIdx.x + half] + 1;
          }}
          y[blockIdx.x] = s[0];
        }}""",
        lambda x: (
            (b := (a := x.view(3, 8)[:, :4] * x.view(3, 8)[:, 4:] + 1)[:, :2] * a[:, 2:] + 1)[:, 0]
            * b[:, 1]
            + 1
        ),
        [24],
        {"out": lambda x: Spec(3, x.dtype), "shared": 64},
    ),
    Case(
        "shared values that a neighbour overwrites",
        f"""__device__ double from_neighbour(double mine) {{
          static __shared__ double ring[9];
          ring[threadIdx.x] = mine;
          if (threadIdx.x == 0) ring[8] = mine;
          __syncthreads();
          double theirs = ring[threadIdx.x + 1];
          __syncthreads();
          return theirs;
        }}
        __global__ void k(const double* x, double* y) {{
          {THREAD} double v = x[i];
          #pragma unroll
          for (int step = 0; step < 3; step++) v = 2 * sin(from_neighbour(v));
          y[i] = v;
        }}""",
        shuffle,
        [24],
        {},
    ),
    Case(
        "only another thread overwrites",
        """__global__ void k(const double* x, double* y) {
          __shared__ double s[2];
          if (threadIdx.x == 0) {
            s[0] = x[0]; __syncthreads(); __syncthreads(); s[0] = x[1]; y[0] = s[0] * s[0];
          } else {
            __syncthreads(); double v = s[0]; __syncthreads(); y[1] = v * v * v;
          }
        }""",
        lambda x: torch.stack([x[1] ** 2, x[0] ** 3]),
        [2],
        {"grid": 1, "block": 2},
    ),
    Case(
        "every thread stores the same value",
        """__global__ void k(const double* x, double* y) {
          y[blockIdx.x] = x[blockIdx.x] * x[blockIdx.x];
        }""",
        lambda x: x * x,
        [3],
        {},
    ),
    Case(
        "tiled matrix product",
        """#define TILE 4
        template <class T>
        __global__ void k(const T* __restrict__ a, const T* __restrict__ b, T* c, int n) {
          __shared__ T ta[TILE][TILE], tb[TILE][TILE];
          int tx = threadIdx.x, ty = threadIdx.y;
          int row = blockIdx.y * TILE + ty, col = blockIdx.x * TILE + tx;
          T sum = 0;
          for (int t = 0; t < n; t += TILE) {
            ta[ty][tx] = a[row * n + t + tx], tb[ty][tx] = b[(t + ty) * n + col];
            __syncthreads();
            for (int j = 0; j < TILE; j++) sum += ta[ty][j] * tb[j][tx];
            __syncthreads();
          }
          c[row * n + col] = sum;
        }""",
        torch.matmul,
        [(12, 12), (12, 12)],
        {"values": sized, "grid": (3, 3), "block": (4, 4)},
    ),
    Case(
        "all-pairs force, vector types",
        f"""__device__ double3 operator-(double3 a, double3 b) {{
          return make_double3(a.x - b.x, a.y - b.y, a.z - b.z);
        }}
        __global__ void k(const double3* p, const double* m, double3* f, int n) {{
          {THREAD} if (i >= n) return;
          double3 sum = {{0, 0, 0}}, mine = p[i];
          for (int j = 0; j < n; j++) {{
            double3 d = p[j] - mine;
            double r = rsqrt(d.x * d.x + d.y * d.y + d.z * d.z + 0.01), s = m[j] * r * r * r;
            sum.x += d.x * s, sum.y += d.y * s, sum.z += d.z * s;
          }}
          f[i] = sum;
        }}""",
        all_pairs,
        [(21, 3), 21],
        {"values": sized},
    ),
    Case(
        "recurrence through its own output",
        f"""__global__ void k(const double* x, double* h, double decay, int n) {{
          {THREAD}
          for (int t = 0; t < n; t++)
            h[t * 24 + i] = tanh(decay * (t ? h[t * 24 - 24 + i] : 0) + x[t * 24 + i]);
        }}""",
        recurrence,
        [(7, 24), ()],
        {"values": sized, "dynamic": ("decay",)},
    ),
    Case(
        "loop of unknown length",
        f"""__global__ void k(const double* x, double* y) {{
          {THREAD} double v = x[i];
          while (v < 5) v = v * v + 0.7;
          y[i] = v;
        }}""",
        newton_steps,
        [24],
        {},
    ),
    Case(
        "several outputs, 3-d grid, copies of structs",
        """struct Pair { double a, b; };
        __global__ void k(const Pair* x, Pair* same, int* rank, double* product) {
          int i = ((blockIdx.z * gridDim.y + blockIdx.y) * gridDim.x + blockIdx.x) * 2;
          i += threadIdx.z;
          double local[2] = {x[i].a, x[i].b};
          same[i] = x[i], rank[i] = x[i].a > x[i].b;
          product[i] = local[rank[i]] * local[0] * local[1];
        }""",
        lambda x: (x, (x[:, 0] > x[:, 1]).int(), x.amin(1) * x[:, 0] * x[:, 1]),
        [(24, 2)],
        {
            "out": lambda x: (x, Spec(24, "int32"), Spec(24, x.dtype)),
            "grid": (2, 3, 2),
            "block": (1, 1, 2),
        },
    ),
    Case(
        "inout, outputs=",
        f"""__global__ void k(double* u, double* f, int n) {{
          {THREAD} i = 2 * i + 1;
          if (i < n - 1) u[i] = u[i - 1] * u[i + 1] + f[i] * u[i];
        }}""",
        lambda u, f: torch.where(
            (torch.arange(len(u)) % 2 == 1), u.roll(1) * u.roll(-1) + f * u, u
        ),
        [8001, 8001],
        {"values": sized, "inout": ("u",), "outputs": ("u",), "grid": 500},
    ),
    Case(
        "nondiff, chosen at run time",
        f"""__global__ void k(const double* x, const double* table, double* y) {{
          {THREAD} const double* from = i % 3 ? x : table;
          y[i] = from[i] * x[i];
        }}""",
        lambda x, table: torch.where(torch.arange(24) % 3 > 0, x, table.detach()) * x,
        [24, 24],
        {"nondiff": ("table",)},
    ),
    Case(
        "constant table, plain copy",
        f"""__constant__ double weights[3] = {{0.25, -1.5, 1e-3}};
        __global__ void k(const double* x, double* y, double* copy) {{
          {THREAD} y[i] = weights[i % 3] * x[i] * x[i], copy[i] = x[23 - i];
        }}""",
        lambda x: (x.new_tensor([0.25, -1.5, 1e-3] * 8) * x * x, x.flip(0)),
        [24],
        {"out": lambda x: (x, x)},
    ),
    Case(
        "mathematics",
        f"""template <class T> __global__ void k(const T* in, T* y) {{
          {THREAD} T x = in[i];
          {"".join(f"y[{n} * 24 + i] = {call};" for n, call in enumerate(MATH))}
        }}""",
        lambda x: torch.stack([f(x) for f in MATH.values()]),
        [24],
        {"out": lambda x: Spec((len(MATH), 24), x.dtype)},
    ),
]

FUNCTOR = """
template <class T> __device__ T polynomial(T a) { return 3 * a * a + 5; }

template <class T> struct Tape { T slope; unsigned block, thread; };
template <class T> __device__ Tape<T> polynomial_forward(T a, T& b) {
  b = polynomial(a);
  return {SLOPE * a, blockIdx.x, threadIdx.x};
}
template <class T> __device__ void polynomial_reverse(const Tape<T>& tape, T a, T& da, T db) {
  if (tape.block == blockIdx.x && tape.thread == threadIdx.x) da += tape.slope * db;
}
template <class T> __device__ void polynomial_tangent(T a, T da, T& b, T& db) {
  b = polynomial(a), db = SLOPE * a * da;
}

template <class T> struct Apply {
  const T* a;
  T* b;
  __device__ void operator()(int i) const { b[i] = polynomial(a[i]); }
};

template <class F> __global__ void loop(int n, F f) {
  for (int i = blockIdx.x * blockDim.x + threadIdx.x; i < n; i += gridDim.x * blockDim.x) f(i);
}
"""


def functor(slope=None):
    """With a `slope`, the derivative is the custom rule's; the true one is 6."""
    parts = ("polynomial_forward", "polynomial_reverse", "polynomial_tangent")
    return adbridge.cuda_kernel(
        FUNCTOR,
        "loop",
        template={"F": "Apply<T>"},
        defines={"SLOPE": slope or 0},
        rules={"polynomial": parts} if slope else None,
        out=lambda a: a,
        values=sized,
        grid=3,
        block=8,
    )
