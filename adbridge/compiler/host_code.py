"""What an adapter needs of the compiler to run other people's host code, and exported programs.

docs/architecture.md explains how the pieces fit.
"""

from ._abi.jobs import FLUSH_SUBNORMALS, KernelArg
from ._driver.folders import cache_folder
from ._driver.instances import read_instance
from ._ops.in_place import InPlaceKernel, InPlaceLaunch, SavingLaunch, Span, Window
from ._ops.repeated import OnArrays, are_apart
from ._ops.views import follows_strides
from ._runtime.handlers import xla_handlers

__all__ = [
    "FLUSH_SUBNORMALS",
    "InPlaceKernel",
    "InPlaceLaunch",
    "KernelArg",
    "OnArrays",
    "SavingLaunch",
    "Span",
    "Window",
    "are_apart",
    "cache_folder",
    "follows_strides",
    "read_instance",
    "xla_handlers",
]
