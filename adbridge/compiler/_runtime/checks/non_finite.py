"""For checked mode: where a derivative that was given finite seeds has stopped being finite."""

from __future__ import annotations

import ctypes
import threading
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import cache

import numpy as np

from ...._base.errors import NonFiniteError
from ...._base.memory import require
from ..._abi.checks import NOTE_NON_FINITE
from ..launch import Launch
from . import messages
from .inspection import Alarmed

_noted = threading.local()


@ctypes.CFUNCTYPE(None, *[ctypes.c_uint32] * 7)
def _note(*numbers: int) -> None:
    """The operation's, then the thread's and the block's indices."""
    vars(_noted).setdefault("first", numbers)


@cache
def install() -> None:
    """Before the code that calls it is loaded."""
    address = ctypes.cast(_note, ctypes.c_void_p).value
    require("llvmlite.binding", "Checked mode").add_symbol(NOTE_NON_FINITE, address)


def first_non_finite(
    owner: str, launch: Launch, sites: Sequence[str], run: Callable[[], None]
) -> NonFiniteError:
    """`run` is the derivative with its watches, on this thread."""
    with suppress(Alarmed):  # the launch itself has passed the checks
        run()
    cure = "Keep its argument away from that point, or branch around it. checked=None allows it."
    if not (noted := vars(_noted).pop("first", None)):
        return NonFiniteError(
            f"{owner}: its derivative overflows in a sum, or as it is rounded to its dtype. "
            "Scale the loss down, or use a wider dtype. checked=None allows it."
        )
    thread, block = (
        int(np.ravel_multi_index(indices, sizes, order="F"))
        for indices, sizes in ((noted[1:4], launch.block), (noted[4:], launch.grid))
    )
    who = messages.thread_name(thread, block, launch)
    return NonFiniteError(f"{owner}: {sites[noted[0]]} is NaN or infinite in {who}. {cure}")
