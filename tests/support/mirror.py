"""Runs the derivatives that tests launch on the CPU through the PTX interpreter as well."""

import itertools
import math
import threading
from contextlib import suppress

import numpy as np
import pytest

import interpreted_gpu
import ptx
import strict_cupy
from adbridge._base.spec import epsilon
from adbridge.compiler._abi.dtypes import FLOAT_DTYPES
from adbridge.compiler._ops.invocation import Invocation

_descriptor, _standing_in = Invocation.descriptor, threading.Lock()
_MOST_THREADS, _MOST_JUMPS, _MOST_LAUNCHES = 4096, 300_000, 2
"""The interpreter is slow, so it leaves out what is larger, and a Jacobian's later launches."""


def interpreted(invocation, mode, positions, buffers, most_jumps=math.inf):
    """The results of a launch, by their positions, from the GPU's executor on copies."""
    results = {at for group in positions[len(mode.given) :] for at in group if at is not None}
    with _standing_in, pytest.MonkeyPatch.context() as monkeypatch:
        cupy = strict_cupy.install(monkeypatch)
        monkeypatch.setattr(interpreted_gpu.Module, "most_jumps", most_jumps)
        copies = [cupy.empty_like(x) for x in buffers]
        for at, x in enumerate(buffers):
            copies[at][...] = 0 if at in results else cupy.array(x)
        invocation._executor(mode, "cuda:0", positions).run(copies)
        found = [x.get() for x in copies]
    for at in set(range(len(buffers))) - results:
        assert found[at].tobytes() == buffers[at].tobytes(), "the launch changed what it was given"
    return {at: found[at] for at in results}


def _compare(invocation, mode, positions, buffers):
    floats = [name for name in invocation.types.args if name in FLOAT_DTYPES]
    tolerance = max(map(epsilon, floats), default=0) ** 0.6
    for at, found in interpreted(invocation, mode, positions, buffers, _MOST_JUMPS).items():
        expected = buffers[at].astype(float)
        scale = 1 + np.abs(expected[np.isfinite(expected)]).max(initial=0)
        np.testing.assert_allclose(
            found.astype(float), expected, 0, tolerance * scale, err_msg=f"PTX of {mode.steps}"
        )


def descriptor(invocation, mode, positions, zero_results):
    """In place of `Invocation.descriptor`."""
    made, launches = _descriptor(invocation, mode, positions, zero_results), itertools.count()
    on_the_cpu = made.run

    def run(buffers):
        on_the_cpu(buffers)
        if next(launches) < _MOST_LAUNCHES:
            with suppress(ptx.TooLong):
                _compare(invocation, mode, positions, invocation.as_passed(buffers))

    if mode.steps and invocation.launch.threads <= _MOST_THREADS:
        made.run = run
    return made
