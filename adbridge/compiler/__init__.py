"""Kernels from their source, on the CPU and the GPU, with derived derivatives."""

from .._base.pickling import publish
from ._ops.cuda_kernel import cuda_kernel
from ._ops.jit_kernel import python_kernel
from ._ops.kernel import Kernel
from ._ops.launchers import kernel
from ._ops.pullback_source import pullback_source
from ._ops.strings import elementwise_kernel, reduction_kernel
from ._ops.triton_kernel import triton_kernel
from ._ops.warm import warm

__all__ = [
    "Kernel",
    "cuda_kernel",
    "elementwise_kernel",
    "kernel",
    "pullback_source",
    "python_kernel",
    "reduction_kernel",
    "triton_kernel",
    "warm",
]
publish(globals())
