"""Runs the derivatives that tests launch on the CPU through the PTX interpreter as well."""

import weakref
from collections import Counter

import numpy as np
import pytest

import interpreted_gpu
import ptx
import strict_cupy
from adbridge._base.spec import epsilon, is_inexact
from adbridge.compiler._ops.invocation import Invocation

_run = Invocation.run
_MOST_THREADS, _MOST_JUMPS, _MOST_LAUNCHES = 4096, 300_000, 2
"""The interpreter is slow, so it leaves out what is larger, and a Jacobian's later launches."""


def interpreted(invocation, mode, groups):
    """The results of this launch, by the GPU's executor, from copies of the NumPy arrays."""
    with pytest.MonkeyPatch.context() as monkeypatch:
        cupy = strict_cupy.install(monkeypatch)
        copies = [[None if x is None else cupy.array(x) for x in group] for group in groups]
        _run(invocation, mode, *copies)
        given, results = copies[: len(mode.given)], copies[len(mode.given) :]
        for before, after in zip(_arrays(groups), _arrays(given), strict=False):
            assert before.tobytes() == after.get().tobytes(), "the launch changed what it was given"
        return [x.get() for x in _arrays(results)]


def _arrays(groups):
    return [x for group in groups for x in group if x is not None]


def install(monkeypatch):
    counts = weakref.WeakKeyDictionary()
    monkeypatch.setattr(interpreted_gpu.Module, "most_jumps", _MOST_JUMPS)

    def run(invocation, mode, *groups):
        arrays, seen = _arrays(groups), counts.setdefault(invocation, Counter())
        seen[mode] += 1
        is_small = invocation.launch.threads <= _MOST_THREADS and seen[mode] <= _MOST_LAUNCHES
        if not (mode.steps and is_small and isinstance(arrays[0], np.ndarray)):
            return _run(invocation, mode, *groups)
        before = [[None if x is None else x.copy() for x in group] for group in groups]
        _run(invocation, mode, *groups)
        try:
            found = interpreted(invocation, mode, before)
        except ptx.TooLong:
            return None
        floats = [x.dtype for x in arrays if is_inexact(x.dtype)] + [
            np.dtype(name) for name in invocation.types.args if name == "float32"
        ]
        tolerance = max(map(epsilon, floats), default=0) ** 0.6
        for ours, cpus in zip(found, _arrays(groups[len(mode.given) :]), strict=True):
            ours, cpus = ours.astype(float), cpus.astype(float)
            scale = 1 + np.abs(cpus[np.isfinite(cpus)]).max(initial=0)
            np.testing.assert_allclose(
                ours, cpus, 0, tolerance * scale, err_msg=f"interpreted PTX of {mode.steps}"
            )

    monkeypatch.setattr(Invocation, "run", run)
