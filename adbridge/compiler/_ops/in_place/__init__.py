"""Launches that host code makes on a framework's memory, with any views and aliases.

Host code passes pointers. The compiler wants arrays that are apart, and a derivative should cost
only what the launch touches. So each pointer gets a *window*, a flat part of its memory, and
pointers whose windows overlap share one if any of them writes.

windows   what a kernel touches through each pointer, and so the windows
variants  the kernel's source for one arrangement of pointers in windows
derived   that as an op from the windows' old contents to their new ones
planner   the three together, kept for the next launch
"""

from .planner import InPlaceKernel, InPlaceLaunch, SavingLaunch
from .windows import Span, Window

__all__ = ["InPlaceKernel", "InPlaceLaunch", "SavingLaunch", "Span", "Window"]
