"""CUDA C++ kernels on the CPU and the GPU, with derivatives from Enzyme. See docs/cuda.md."""

from .._base.pickling import publish
from ._cuda_op import cuda_kernel
from ._deploy import warm
from ._kernel import Kernel, kernel

__all__ = ["Kernel", "cuda_kernel", "kernel", "warm"]
publish(globals())
