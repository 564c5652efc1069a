"""Repeats the tests' CPU launches on a GPU, or else their derivatives in the PTX interpreter."""

import itertools
import math
import threading
from collections import Counter

import numpy as np
import pytest

import interpreted_gpu
import ptx
import strict_cupy
from adbridge._base.spec import epsilon
from adbridge.compiler._abi.dtypes import FLOAT_DTYPES
from adbridge.compiler._ops.invocation import Invocation

_descriptor, _standing_in = Invocation.descriptor, threading.Lock()
_MOST_THREADS, _MOST_ELEMENTS, _MOST_JUMPS, _MOST_LAUNCHES = 2048, 40_000, 300_000, 2
"""The interpreter is slow, so it leaves out what is larger, and a Jacobian's later launches."""
counts = Counter()
"""The derivatives' launches on the CPU, by what became of them. pytest prints these at its end."""
TRITONS_FORMS = "declined", "interpreted"
MIRRORED, _UNSEEN = "mirrored", "left out, as only XLA or a shortcut launched them (kinds)"


def _launched(cupy, invocation, mode, positions, buffers):
    """The results of a launch, by their positions, from the GPU's executor on copies."""
    results = {at for group in positions[len(mode.given) :] for at in group if at is not None}
    copies = [cupy.array(np.zeros_like(x) if at in results else x) for at, x in enumerate(buffers)]
    invocation._executor(mode, "cuda:0", positions).run(copies)
    found = [x.get() for x in copies]
    for at in set(range(len(buffers))) - results:
        assert found[at].tobytes() == buffers[at].tobytes(), "the launch changed what it was given"
    return {at: found[at] for at in results}


def interpreted(invocation, mode, positions, buffers, most_jumps=math.inf, triton="interpreted"):
    with _standing_in, pytest.MonkeyPatch.context() as monkeypatch:
        cupy = strict_cupy.install(monkeypatch)
        monkeypatch.setattr(interpreted_gpu.Module, "most_jumps", most_jumps)
        monkeypatch.setattr(interpreted_gpu.Module, "triton", triton)
        return _launched(cupy, invocation, mode, positions, buffers)


def _in_the_interpreter(invocation, *launch):
    """A Triton kernel's derivative has two forms."""
    if invocation.launch.threads > _MOST_THREADS:
        counts[f"left out, as they have over {_MOST_THREADS:,} threads"] += 1
        return []
    if max((x.size for x in launch[-1]), default=0) > _MOST_ELEMENTS:
        counts[f"left out, as an array has over {_MOST_ELEMENTS:,} elements"] += 1
        return []
    forms = TRITONS_FORMS if invocation.program.source.triton else ["declined"]
    try:
        found = [interpreted(invocation, *launch, _MOST_JUMPS, form) for form in forms]
    except ptx.TooLong:
        counts[f"left out, as they take over {_MOST_JUMPS:,} jumps"] += 1
        return []
    counts[MIRRORED] += 1
    return found


def _on_the_gpu(*launch):
    import cupy

    counts[MIRRORED] += 1
    return [_launched(cupy, *launch)]


def _compare(invocation, mode, results, buffers):
    floats = [name for name in invocation.types.args if name in FLOAT_DTYPES]
    tolerance = max(map(epsilon, floats), default=0) ** 0.6
    if (triton := invocation.program.source.parsed.source.triton) and any(
        "tf32" in x.text for x in triton.operations() if x.name == "tt.dot" and "xf32> *" in x.text
    ):
        tolerance = max(tolerance, epsilon("float16") ** 0.6)  # a GPU's products have 11 bits
    for at, found in results.items():
        expected = buffers[at].astype(float)
        scale = 1 + np.abs(expected[np.isfinite(expected)]).max(initial=0)
        np.testing.assert_allclose(
            found.astype(float), expected, 0, tolerance * scale, err_msg=f"GPU form of {mode.steps}"
        )


def install(monkeypatch, has_gpu):
    """A real GPU takes the kernel itself too, and launches of any size."""
    launch_again = _on_the_gpu if has_gpu else _in_the_interpreter

    def descriptor(invocation, mode, positions, zero_results):
        made, launches = _descriptor(invocation, mode, positions, zero_results), itertools.count()
        on_the_cpu = made.run

        def run(buffers):
            on_the_cpu(buffers)
            counts[_UNSEEN] -= not (number := next(launches))
            if number >= _MOST_LAUNCHES:
                counts[f"left out, as {_MOST_LAUNCHES} like them came before"] += 1
                return
            buffers = invocation.as_passed(buffers)
            for results in launch_again(invocation, mode, positions, buffers):
                _compare(invocation, mode, results, buffers)

        if has_gpu or mode.steps:
            made.run = run
            counts[_UNSEEN] += 1
        return made

    monkeypatch.setattr(Invocation, "descriptor", descriptor)
