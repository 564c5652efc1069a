"""Proves that a warp's lanes all come to each warp operation of a launch together."""

from __future__ import annotations

from collections.abc import Sequence

from .._abi.checks import Summary
from .._abi.indices import Comparison, Footprint, Parting
from .._abi.jobs import WARP
from .affine import Scope, Variable
from .lanes import unit_of
from .launch import Launch
from .plan import Binding

_LANES = Variable("id", 0, (0, 0))
"""`threadIdx.x`. The blocks are whole warps, so a warp's lanes agree on all other indices."""


def converges(summary: Summary, launch: Launch, bindings: Sequence[Binding]) -> bool:
    """It is false where there is nothing to prove, so that such launches share their code."""
    if not summary.partings:
        return False
    return _agree(Scope(summary.nodes, launch, [x.for_proofs for x in bindings]), summary.partings)


def meetings(root: Scope, footprint: Footprint, launch: Launch) -> frozenset[int]:
    """The places of the footprint's own that hold."""
    listed = footprint.meetings if launch.blocks and unit_of(launch) == WARP else ()
    return frozenset(at for at, partings in enumerate(listed) if _agree(root, partings))


def _agree(root: Scope, partings: Sequence[Parting]) -> bool:
    scopes = ((root.at(path), test) for path, test in partings)
    return all(_is_uniform(scope, test) for scope, test in scopes if scope.is_reached)


def _is_uniform(scope: Scope, test: Comparison) -> bool:
    """The test is about the sign of a gap. That changes only between two warps, if all else moves
    the gap by whole warps, and it starts at the right place."""
    low, high = scope.range(gap := scope.gap(test))
    is_equality, factors = test.predicate in ("eq", "ne"), dict(gap.terms)
    if low >= is_equality or high < 0:
        return True
    if any(x.kind not in ("id", "counter") for x in factors):
        return False
    if not (step := factors.pop(_LANES, 0)):
        return True
    warp, least = WARP * abs(step), gap.constant + min(step, 0) * (WARP - 1)
    is_aligned = all(factor % warp == 0 for factor in factors.values())
    return is_aligned and least % warp < abs(step) and not is_equality
