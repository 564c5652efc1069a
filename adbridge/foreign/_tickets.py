"""The one residual of a foreign call: what its derivatives need to belong to its value.

A ticket has the number of a kept graph, or 0. If the guest has state, it goes on with a fingerprint
of each float result, and the state that the forward began with. Without a graph, the forward is
replayed from that state, and must give the same fingerprints.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from .._base.memory import device_of, namespace
from .._base.spec import Array, epsilon, is_inexact

_NUMBER_BYTES = 8
_SUMS = 31
"""A fingerprint has the sums of every 31st element, from each start, and then the norm."""
_FINGERPRINT_BYTES = 8 * (_SUMS + 1)


class Ticket(NamedTuple):
    number: int
    fingerprints: Array
    state: Array

    @classmethod
    def read(cls, packed: Array, float_results: int) -> Ticket:
        packed = np.ascontiguousarray(_on_host(packed))
        end = min(_NUMBER_BYTES + float_results * _FINGERPRINT_BYTES, len(packed))
        sums = packed[_NUMBER_BYTES:end].view(float).reshape(-1, _SUMS + 1)
        return cls(int.from_bytes(packed[:_NUMBER_BYTES].tobytes()), sums, packed[end:])

    def packed(self) -> Array:
        number = np.frombuffer(self.number.to_bytes(_NUMBER_BYTES), np.uint8)
        return np.concatenate([number, self.fingerprints.reshape(-1).view(np.uint8), self.state])

    def matches(self, results: Sequence[Array], inputs: Sequence[Array]) -> bool:
        """But for rounding, which may differ in a batch and in sums by atomics."""
        rows = zip(results, fingerprints(results), self.fingerprints, strict=True)
        for y, found, expected in rows:
            eps, error = epsilon(y.dtype), np.linalg.norm(found - expected)
            if error > max(math.sqrt(eps), 1e-4) * expected[-1]:
                # A result whose terms cancel is all rounding, of a size that the inputs suggest.
                floats = [x for x in inputs if is_inexact(x.dtype) and x.size]
                sizes = (_fingerprint(x)[-1] / math.sqrt(x.size) for x in floats)
                if error > 16 * min(eps, 1e-6) * max(sizes, default=0) * math.sqrt(y.size):
                    return False
        return True


def ticket_bytes(float_results: int, state_bytes: int) -> int:
    return _NUMBER_BYTES + (state_bytes and float_results * _FINGERPRINT_BYTES + state_bytes)


def fingerprints(results: Sequence[Array]) -> Array:
    return np.array([*map(_fingerprint, results)], float).reshape(-1, _SUMS + 1)


def _fingerprint(y: Array) -> Array:
    xp, flat = namespace(y), y.ravel()
    flat = flat.view(flat.real.dtype) if flat.dtype.kind == "c" else flat
    flat = flat.astype(np.float32) if flat.itemsize < 4 else flat
    with np.errstate(all="ignore"):
        if not math.isfinite(square := float(flat @ flat)):
            flat = xp.where(xp.isfinite(flat), flat, 0).astype(float)
            square = float(flat @ flat)
        whole = flat.size - flat.size % _SUMS
        sums = flat[:whole].reshape(-1, _SUMS).sum(0, float)
        sums[: flat.size - whole] += flat[whole:]
    return np.append(_on_host(sums), math.sqrt(square))


def _on_host(x: Array) -> Array:
    return x if device_of(x) == "cpu" else x.get()
