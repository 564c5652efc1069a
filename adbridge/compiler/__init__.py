"""CUDA C++ kernels on the CPU and the GPU, with derivatives from Enzyme. See docs/cuda.md."""

from .._base.pickling import publish
from ._ops.cuda_kernel import cuda_kernel
from ._ops.kernel import Kernel, kernel
from ._ops.warm import warm

__all__ = ["Kernel", "cuda_kernel", "kernel", "warm"]
publish(globals())
