"""Chooses how a launch on a GPU adds to each gradient, and takes each cotangent."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

from .._abi.indices import Footprint
from .._abi.jobs import Code, Instance
from .collisions import (
    Sharing,
    is_once_in_each_thread,
    sharing,
    sharing_of_arguments,
    without_single_terms,
)
from .convergence import meetings
from .fit import Form
from .launch import Launch
from .plan import Binding, scope_of
from .program_numbers import ProgramNumbers, Undefined


class Proofs(NamedTuple):
    shares: Mapping[int, Sharing]
    """By argument."""
    stored: frozenset[int] = frozenset()
    """The slots in which the code adds at most once to each element."""
    meetings: frozenset[int] = frozenset()
    sums_fuse: bool = False
    """These two are as in `Fit`."""


def slots_of(instance: Instance, shares: Mapping[int, Sharing]) -> frozenset[int]:
    """Those of the arguments whose elements have one access each."""
    slots = instance.slots
    own = (shares.get(slots.argument_of(slot)) for slot in range(slots.count))
    return frozenset(slot for slot, share in enumerate(own) if share is Sharing.ONE_ACCESS)


def prove(instance: Instance, code: Code, launch: Launch, bindings: Sequence[Binding]) -> Proofs:
    """First from the kernel's own accesses, which are simpler than its pullback's."""
    root, footprint = scope_of(code, launch, bindings), code.footprint
    shares, met = sharing_of_arguments(root, footprint, launch), meetings(root, footprint, launch)
    due = {at for at in map(instance.slots.argument_of, code.only_added) if shares.get(at)}
    due |= footprint.by_warps if launch.blocks else set()
    due -= footprint.by_warps if len(met) < len(footprint.meetings) else set()
    fuses = bool(footprint.fusion.gradients) and _may_fuse(
        footprint, forms_of(instance, code, Proofs(shares), bindings)[0], launch, bindings
    )
    if not fuses:
        due -= {*map(instance.slots.argument_of, footprint.fusion.gradients)}
    own = {}
    for at in due & {x.argument for x in footprint.sums}:
        sums = [x for x in footprint.sums if x.argument == at]
        if not shares.get(at):
            own[at] = sharing(root, sums, launch.block + launch.grid)
        elif is_once_in_each_thread(root, sums):
            own[at] = Sharing.ONE_ACCESS
    return Proofs(shares | own, slots_of(instance, own), met, fuses)


def _may_fuse(
    footprint: Footprint, forms: Mapping[int, Form], launch: Launch, bindings: Sequence[Binding]
) -> bool:
    gradients, cotangents, counts = footprint.fusion
    sizes = (x.size * max(x.dtype.itemsize, 4) for slot in gradients if (x := bindings[slot].spec))
    if not (0 < max(sizes, default=0) < 2**32 and only_reads(forms, cotangents)):
        return False
    # A block's threads stand in for a grid's programs.
    nodes = [x._replace(number=x.number + 3 * (x.operation == "id")) for x in footprint.nodes]
    values = ProgramNumbers(nodes, launch.block, [x.number for x in bindings])
    try:
        return all((values.of(one) == values.of(other)).all() for one, other in counts)
    except Undefined:
        return False


def only_reads(forms: Mapping[int, Form], cotangents: frozenset[int]) -> bool:
    """Whether these may be read any number of times."""
    return all(forms.get(slot) in (Form.READ_ONLY, Form.ABSENT) for slot in cotangents)


def forms_of(
    instance: Instance, code: Code, proofs: Proofs, bindings: Sequence[Binding]
) -> tuple[dict[int, Form], Code]:
    """Of the adjoints, by slot; and the code with what those leave of its accesses."""
    slots, forms = instance.slots, {}
    for slot in filter(slots.is_adjoint, range(slots.count)):
        share, (_, given, result, *_) = proofs.shares.get(slots.argument_of(slot)), bindings[slot]
        if slot in code.only_added | code.only_exchanged and given is result is None:
            forms[slot] = Form.ABSENT
        elif slot in code.only_exchanged and share is Sharing.ONE_ACCESS and result is None:
            forms[slot] = Form.READ_ONLY
        elif slot in code.only_added & proofs.stored:
            forms[slot] = Form.STORED if given is None else Form.PLAIN
        elif share:
            forms[slot] = Form.PLAIN
    absent, read_only, stored = (
        {slot for slot in forms if forms[slot] is form}
        for form in (Form.ABSENT, Form.READ_ONLY, Form.STORED)
    )
    return forms, replace(
        without_single_terms(code, slots, proofs.shares),
        used=code.used - absent,
        written=code.written - read_only,
        narrowed=code.narrowed | (code.halves & (read_only | stored)),
    )
