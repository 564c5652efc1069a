"""A launch on a GPU of what Triton compiled: the author's kernel, or a derivative that was printed
as Triton. None of it needs a device."""

from __future__ import annotations

import math
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from .._abi.dtypes import DTYPES
from .._abi.jobs import Code, Instance, TileCode
from .._abi.ttir import TYPES
from .._driver.triton import Compiled, Declined, TritonFunction, function_in
from .collisions import Sharing, sharing_of_arguments
from .fit import Form
from .forms import Proofs, forms_of, slots_of
from .launch import Launch
from .plan import Binding, LaunchPlan, plan_launch, scope_of
from .schedule import Address, Image, Parameter, Run, Schedule
from .storage import aligned, budget, most_stored, waves
from .tile_gathers import PartLaunch, gathering

STORES_TOO_MUCH = "its loops store too much, or an amount that depends on data"
_FEWEST_PROGRAMS = 64
"""In one wave. Fewer would leave most of a GPU idle, and checkpoints are then better."""
_SUMS = {
    Form.ATOMIC: 'tl.atomic_add(at, term, mask, sem="relaxed")',
    Form.STORED: "tl.store(at, term, mask)",
    Form.ABSENT: "pass",
}
_EXCHANGES = {
    Form.ATOMIC: 'return tl.atomic_xchg(at, 0.0, mask, sem="relaxed")',
    Form.READ_ONLY: "return tl.load(at, mask)",
    Form.ABSENT: "return tl.zeros(at.shape, at.dtype.element_ty)",
}


class TritonPlan(NamedTuple):
    plan: LaunchPlan
    function: TritonFunction
    capability: int
    values: tuple[Address | np.generic, ...]
    """What is passed. A program that stores gets more, as `TileCode` says."""
    most_stored: int | None = None
    """By one program."""
    first: None = None
    parts: tuple[PartLaunch, ...] = ()
    """If it gathers."""

    def compiled(self, misaligned: Collection[int] = ()) -> Compiled:
        """For a launch whose other entries are aligned to 16 bytes."""

        def is_multiple(x: Address | np.generic) -> bool:
            if isinstance(x, Address):
                return x.array not in misaligned
            return x.dtype.kind in "iu" and int(x) % 16 == 0

        multiples = [at for at, x in enumerate(self.values) if is_multiple(x)]
        scratch = [len(self.values), len(self.values) + 1] * (self.most_stored is not None)
        scratch = [len(self.values)] if self.parts else scratch
        return self.function.compiled(multiples + scratch, self.capability)

    def schedule(self, budget: int, misaligned: Collection[int] = ()) -> Schedule:
        made, launch, each = self.compiled(misaligned), self.plan.launch, self.most_stored
        image = Image(made.cubin, made.ptx, made.name, (made.threads, 1, 1), made.shared)
        memory, runs = Address(len(self.plan.entries)), []
        if self.parts:
            for grid, numbers in self.parts:
                passed = [*self.values, memory if each else np.int64(0), *map(np.int32, numbers)]
                passed += [np.int64(0)] * (made.parameters - len(passed))
                runs.append(Run(grid, tuple(map(_parameter, passed))))
            return Schedule(image, tuple(runs), (each or 0) * launch.blocks)
        most = max(budget // each, 1) if each else launch.blocks
        for first, grid in waves(launch.grid, most):
            given = [*self.values]
            if each is not None:
                given += [memory, np.int64(each), *map(np.int32, (*first, *launch.grid))]
            given += [memory if made.scratch else np.int64(0), *[np.int64(0)] * made.parameters]
            runs.append(Run(grid, tuple(map(_parameter, given[: made.parameters]))))
        return Schedule(image, tuple(runs), (each or made.scratch) * math.prod(runs[0].grid))


def _parameter(x: Address | np.generic) -> Parameter:
    return Parameter.of([x]) if isinstance(x, Address) else Parameter(x.tobytes())


def _value(slot: int, binding: Binding) -> Address | np.generic:
    return Address(slot) if binding.number is None else binding.number


def plan_kernel(
    owner: str,
    instance: Instance,
    function: TritonFunction,
    launch: Launch,
    bindings: Sequence[Binding],
    capability: int,
    zero_results: bool,
) -> TritonPlan:
    """It raises `Declined` if Triton cannot run this."""
    if len(instance.args) != len(function.paths) or any(x.declared.into for x in instance.args):
        raise Declined("its programs run in turn, or its arrays overlap")
    written = frozenset(slot for slot, arg in enumerate(instance.args) if arg.is_output)
    code = Code(b"", frozenset(range(len(instance.args))), written)
    plan = plan_launch(owner, instance, code, launch, bindings, zero_results)
    found = TritonPlan(plan, function, capability, tuple(_value(*x) for x in enumerate(bindings)))
    found.compiled()
    return found


def plan_derivative(
    owner: str,
    instance: Instance,
    tiles: TileCode,
    options: Mapping[str, object],
    launch: Launch,
    bindings: Sequence[Binding],
    capability: int,
    zero_results: bool,
) -> TritonPlan:
    """As `plan_kernel`. `options` are those that the kernel itself is compiled with."""
    code, root = tiles.code, scope_of(tiles.code, launch, bindings)
    stored = (
        aligned(most_stored(root, code.footprint.allocations))
        if code.footprint.allocations
        else None
    )
    if (stored or 0) * min(launch.blocks, _FEWEST_PROGRAMS) > budget(owner):
        raise Declined(STORES_TOO_MUCH)
    # Triton chooses the threads, so only a sum of one term that starts at zero needs no atomic.
    shares = sharing_of_arguments(root, code.footprint, launch)
    shares = {at: share for at, share in shares.items() if share is Sharing.ONE_ACCESS}

    def planned(
        code: Code,
        shares: Mapping[int, Sharing],
        stored: int | None,
        parts: tuple[PartLaunch, ...] = (),
    ) -> TritonPlan:
        forms, code = forms_of(instance, code, Proofs(shares, slots_of(instance, shares)), bindings)
        forms = {slot: form for slot, form in forms.items() if form is not Form.PLAIN}
        summed = (slot for slot in code.written if forms.get(slot) is not Form.STORED)
        code = replace(code, narrowed=frozenset(range(instance.slots.count)).difference(summed))
        plan = plan_launch(owner, instance, code, launch, bindings, zero_results)
        values = [_value(slot, bindings[slot]) for slot in tiles.slots]
        values += [np.int64(x.size if (x := bindings[at].spec) else 0) for at in tiles.guarded]
        kinds = [_type(plan, x) for x in values]
        if parts:
            kinds += ["*i8", *["i32"] * len(parts[0].numbers)]
        elif stored is not None:
            kinds += ["*i8", "i64", *["i32"] * 6]
        jit = function_in(code.source + _adjoints(code, forms), tiles.name)
        # Triton may compute a tile twice, and a comparison with its maximum needs the same bits.
        own = {**options, "enable_fp_fusion": False, "debug": "tl.device_assert(" in code.source}
        signature = dict(zip(jit.arg_names, kinds, strict=True))
        function = TritonFunction(jit, signature, {}, tuple(zip(range(len(kinds)))), own)
        found = TritonPlan(plan, function, capability, tuple(values), stored, parts=parts)
        found.compiled()
        return found

    forms = forms_of(instance, code, Proofs(shares, slots_of(instance, shares)), bindings)[0]
    if found := gathering(tiles, instance.slots, launch, bindings, forms, budget(owner)):
        alone = dict.fromkeys(map(instance.slots.argument_of, found.stored), Sharing.ONE_ACCESS)
        with suppress(Declined):  # it may need more shared memory
            return planned(found.code, shares | alone, found.saved_bytes or None, found.launches)
    return planned(code, shares, stored)


def _type(plan: LaunchPlan, x: Address | np.generic) -> str:
    if not isinstance(x, Address):
        return TYPES[x.dtype.name]
    spec, declared = plan.entries[x.array].spec, DTYPES[plan.instance.arg_at(x.array).dtype]
    return (
        "*"
        + TYPES[spec.dtype.name if spec else getattr(declared, "summed_as", "") or declared.name]
    )


def _adjoints(code: Code, forms: Mapping[int, Form]) -> str:
    """The functions by which the printed text adds to a gradient, or takes a cotangent."""
    kinds = (
        (code.only_added, "at, term, mask", _SUMS),
        (code.only_exchanged, "at, mask", _EXCHANGES),
    )
    return "".join(
        f"\n\n@triton.jit\ndef adjoint_{slot}({parameters}):\n"
        f"    {bodies.get(forms.get(slot, Form.ATOMIC), bodies[Form.ATOMIC])}\n"
        for slots, parameters, bodies in kinds
        for slot in sorted(slots)
    )
