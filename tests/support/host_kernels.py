"""Python as it is written for a GPU: Triton kernels, their launchers, and their own backwards."""

import torch
import triton
import triton.language as tl
from torch.autograd.function import once_differentiable


@triton.autotune(
    [triton.Config({"BLOCK": 1}), triton.Config({"BLOCK": 8}, num_warps=1)],
    key=["n"],
    prune_configs_by={"early_config_prune": lambda configs, named, **_: configs[1:]},
)
@triton.heuristics({"IS_DOUBLE": lambda args: args["x"].dtype == torch.float64})
@triton.jit
def cube_kernel(x, y, slopes, n, stride, BLOCK: tl.constexpr, IS_DOUBLE: tl.constexpr):
    tl.static_assert(BLOCK == 8)
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    v = tl.load(x + at * stride, at < n)
    tl.store(y + at, v * v * v, at < n)
    if slopes is not None:
        tl.store(slopes + at, 3 * v * v, at < n)


@triton.jit
def product_kernel(a, b, y, n):
    at = tl.arange(0, 32)
    tl.store(y + at, tl.load(a + at, at < n) * tl.load(b + at, at < n), at < n)


def cube(x, slopes=None):
    assert x.is_cuda
    assert x.device.type == "cuda"
    y = torch.empty(x.shape, dtype=x.dtype, device="cuda")
    with torch.cuda.device(x.device.index):
        cube_kernel[lambda meta: (triton.cdiv(len(x), meta["BLOCK"]),)](
            x, y, slopes, len(x), x.stride(0)
        )
    torch.cuda.synchronize()
    return y


def product(a, b):
    y = torch.empty_like(a).cuda()
    product_kernel[(1,)](a.contiguous(), b.contiguous(), y, len(a))
    return y


class SavesSlopes(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, flaw=0):
        slopes = torch.empty_like(x)
        with torch.no_grad():
            y = cube(x.detach(), slopes)
        slopes.data[2] += flaw
        ctx.save_for_backward(slopes)
        return y

    @staticmethod
    def backward(ctx, grad):
        return product(grad, *ctx.saved_tensors), None


class SavesInput(torch.autograd.Function):
    @staticmethod
    def forward(x):
        return cube(x)

    @staticmethod
    def setup_context(ctx, inputs, output):
        ctx.save_for_backward(*inputs)

    @staticmethod
    def backward(ctx, grad):
        (x,) = ctx.saved_tensors
        return 3 * product(grad, product(x, x))


class OnceDifferentiable(SavesInput):
    backward = staticmethod(once_differentiable(SavesInput.backward))


class Detaches(SavesInput):
    @staticmethod
    def backward(ctx, grad):
        (x,) = ctx.saved_tensors
        return 3 * product(grad, product(x.detach(), x))


bound_at_import = SavesSlopes.apply
