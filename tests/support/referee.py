"""A kernel beside its PyTorch reference, and before NVIDIA's compilers."""

from unittest import mock

import torch

import adbridge
from adbridge.compiler._runtime.checks.program_checks import ProgramChecks
from cuda_ops import assemble
from frameworks import as_tuple, assert_close
from interpreted_gpu import Module

C_TYPES = {
    torch.float64: "double",
    torch.float32: "float",
    torch.float16: "__half",
    torch.bfloat16: "__nv_bfloat16",
}
TOLERANCES = {torch.float64: 1e-9, torch.float32: 2e-5, torch.float16: 4e-3, torch.bfloat16: 3e-2}


def random(*shape, dtype=torch.float64, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed)).to(dtype)


def rows_kernel(rows, before="", start="", block=32, dtype=torch.float64, **options):
    """One block. Each of the `rows` is code that sets `r`, which thread `t` stores in that row of
    the result. It sees the input `x`, its type `T` and length `n`, and `v`, which is `x[t]`."""
    steps = "\n".join(f"{{ T r = 0; {row}; y[{i} * n + t] = r; }}" for i, row in enumerate(rows))
    source = f"""{before}
using T = {C_TYPES[dtype]};
__global__ void k(const T* x, T* y, int n) {{
  const int t = (threadIdx.z * blockDim.y + threadIdx.y) * blockDim.x + threadIdx.x, lane = t % 32;
  {start}
  const T v = x[t];
  {steps}
}}"""
    return adbridge.cuda_kernel(
        source,
        "k",
        out=lambda x: adbridge.Spec((len(rows), x.size), x.dtype),
        values=lambda x: {"n": x.size},
        **{"grid": 1, "block": block} | options,
    )


def rows_agree(table, x, device, **options):
    """`table` has each row's code, and its reference as a function of `x`."""
    op = rows_kernel([*table], dtype=x.dtype, **{"block": len(x)} | options)
    agrees(op, lambda x: torch.stack([f(x) + 0 * x for f in table.values()]), x, device=device)


def _derivatives(f, args, dtypes):
    """The floats among `args` are taken in these `dtypes`. The seeds are exact in any."""
    places = [i for i, x in enumerate(args) if torch.is_tensor(x) and x.is_floating_point()]
    xs = tuple(args[i].to(dtypes or args[i].dtype) for i in places)

    def g(*xs):
        given = [dict(zip(places, xs, strict=True)).get(i, x) for i, x in enumerate(args)]
        return tuple(y for y in as_tuple(f(*given)) if y.is_floating_point())

    def seeds(arrays, seed):
        return tuple(
            (random(*x.shape, seed=seed + i) * 4).round().to(x) / 4 for i, x in enumerate(arrays)
        )

    w, u, v = seeds(g(*xs), 10), seeds(xs, 30), seeds(xs, 50)

    def pullback(*xs):
        return torch.func.vjp(g, *xs)[1](w)

    def pushforward(*xs):
        return torch.func.jvp(g, xs, u)[1]

    return {
        "value": lambda: g(*xs),
        "pullback": lambda: pullback(*xs),
        "pushforward": lambda: pushforward(*xs),
        "Hessian": lambda: torch.func.jvp(pullback, xs, v)[1],
    }


def agrees(op, reference, *args, device="cpu", tol=None, only=None, **static):
    """In value, in both modes and at second order, with the reference in float64. On the CPU, all
    is also compiled and assembled for a GPU, unless `only` names what to compare."""
    tol = tol or max(TOLERANCES.get(getattr(x, "dtype", None), 0) for x in args)
    expected = _derivatives(reference, args, torch.float64)
    given = [x.to(device) if torch.is_tensor(x) else x for x in args]

    def compare(*names):
        found = _derivatives(lambda *x: op(*x, **static), given, None)
        for name in names:
            for a, b in zip(found[name](), expected[name](), strict=True):
                scale = 1 + b.abs().amax(-1, keepdim=True) if b.ndim else 1 + b.abs()
                try:
                    assert_close(a.cpu().double() / scale, b / scale, tol)
                except AssertionError as error:
                    rows = ((a.cpu() - b).abs() / scale > tol).nonzero()[:5].tolist()
                    raise AssertionError(f"the {name} differs, as at {rows}") from error

    with mock.patch.object(Module, "architecture", "compute_90" if only else "sm_90"):
        compare(*only or expected)
    if device == "cpu" and not only:
        # `warm` would also compile a form for launches of other sizes, which takes as long again.
        only_these = mock.patch.object(ProgramChecks, "for_any_gpu_launch", lambda *args: args[-1])
        with only_these:
            assemble(op, *args, order=1, **static)
