"""Loads, stores, atomics and tapes, in Triton. A pointer is printed as its offset: in elements of
its array, or in bytes of the program's scratch."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence

from ...._abi.checks import Place, Space
from ...._abi.dtypes import DTYPES, WIDER
from ...analysis.objects import Objects
from ...ir.nodes import Instruction
from ...ir.types import size_of
from ...kernel.nodes import Kernel
from ...kernel.tiles import TileSizes
from ...optimise.narrowing import is_halfway
from ...optimise.sums import is_sum, takes_cotangent
from ...thread import Thread
from .syntax import (
    Expression,
    NoTileForm,
    Shape,
    binary,
    call,
    cast,
    constant,
    converted,
    dtype,
    positions,
    spread,
    unary,
)

_ATOMICS = {"fadd": "add", **{name: name for name in "add and or xor max min xchg".split()}}
ALIGNMENT = 16


class Memory:
    def __init__(
        self,
        thread: Thread,
        kernel: Kernel,
        sizes: TileSizes,
        names: Mapping[int, str],
        write: Callable[[str], None],
        named: Callable[[Expression, str], Expression],
    ) -> None:
        """`names` are the parameters', by slot. `write` takes a statement, and `named` puts a value
        in a variable."""
        self._thread, self._sizes, self._names = thread, sizes, names
        self._write, self._named = write, named
        self.objects, self._known = Objects(kernel), {x.name: x for x in kernel}
        self._private = self.objects.private()
        self.slots = {name: slot for slot, name in enumerate(kernel.parameter_names)}
        self.accesses: dict[int, list[Instruction]] = {}
        for x in (x for x in kernel if x.address and not self.is_on_tape(x.address)):
            self.accesses.setdefault(self.slot_of(x.address or ""), []).append(x)
        arrays = [slot for slot in self.accesses if thread.instance.arg_at(slot).is_array]
        adjoints = [*filter(thread.instance.slots.is_adjoint, arrays)]
        self.only_added, self.only_exchanged = (
            frozenset(slot for slot in adjoints if all(map(test, self.accesses[slot])))
            for test in (is_sum, takes_cotangent)
        )
        self.written = frozenset(s for s in arrays if any(x.stored for x in self.accesses[s]))
        self.guarded: set[int] = set()
        """The arguments whose sizes it has used."""

    def is_on_tape(self, pointer: str) -> bool:
        return set() < self.objects(pointer) <= self._private

    def slot_of(self, pointer: str) -> int:
        if len(reached := self.objects(pointer)) != 1 or not reached <= self.slots.keys():
            raise NoTileForm("a pointer is chosen between two arrays")
        return self.slots[min(reached)]

    def offset(self, x: Instruction, given: Sequence[Expression]) -> Expression:
        """Of a `getelementptr`."""
        start, step = given[0], cast(given[1], "i64")
        if self.is_on_tape(x.name):
            each = size_of(x.element) * self._sizes.held(x.name)
            return binary(start, "+", binary(step, "*", constant(each, "i64")))
        at = self._thread.instance.slots.argument_of(slot := self.slot_of(x.name))
        self._require_type(slot, x.element)
        is_repeated = at in self._thread.activity.widened and is_halfway(x.name, self._known)
        return start if is_repeated else binary(start, "+", step)

    def _require_type(self, slot: int, kind: str) -> None:
        own = DTYPES[self._thread.instance.arg_at(slot).dtype].llvm
        if kind not in (own, WIDER.get(own)) or (
            own in WIDER
            and self._thread.instance.slots.argument_of(slot)
            not in self._thread.activity.only_halves
        ):
            raise NoTileForm("it casts a pointer, or takes a 16-bit number")

    def allocate(self, x: Instruction, size: Expression, label: str) -> Expression:
        held = self._sizes.held(x.name)
        size = binary(size, "*", constant(held, "i64"))
        if held % ALIGNMENT:
            size = binary(
                binary(size, "+", constant(ALIGNMENT - 1, "i64")),
                "&",
                constant(-ALIGNMENT, "i64"),
            )
        tape = self._named(Expression("used", "i64"), label)
        self._write(f"used += {size}")
        return tape

    def access(
        self,
        x: Instruction,
        given: Sequence[Expression],
        shape: Shape,
        mask: Expression | None,
        kind: str,
        other: Expression | None,
    ) -> Expression:
        """Its result has the type `kind`. Where the `mask` is false, a load gives `other`."""
        assert x.address
        position = x.address_position or 0
        if x.opcode == "cmpxchg" or (x.operation or "add") not in _ATOMICS:
            raise NoTileForm("it has an atomic that Triton lacks")
        offset, value = (
            given[position],
            given[1 - position] if x.stored else None,
        )
        if self.is_on_tape(x.address):
            slot, stored = -1, {"i1": "i8", "ptr": "i64"}.get(x.type, x.type)
            start = binary(Expression("scratch", "i64"), "+", offset)
            pointer = converted(start, "i64", f"tl.pointer_type({dtype(stored)})")
            pointer, is_plain = binary(pointer, "+", positions(shape)), stored == kind
        else:
            self._require_type(slot := self.slot_of(x.address), x.type)
            arg, array = self._thread.instance.arg_at(slot), Expression(self._names[slot], "i64")
            if not arg.is_array:
                number = array._replace(
                    type="i1" if arg.dtype == "bool" else x.type, is_parameter=True
                )
                return converted(number, kind, dtype(kind)) if arg.dtype[0] in "bu" else number
            if value and Place(Space.ARGUMENT, arg.declared.name) in self._thread.guards.lenient:
                value = self._named(value, "term")  # the guard reads it too
            offset, mask = self._guarded(x, slot, offset, mask, value)
            pointer = spread(binary(array, "+", offset), shape)
            is_plain = arg.dtype.startswith("int") or (
                arg.dtype in ("float32", "float64") and slot not in self.only_added
            )
        found = self._operation(x, slot, pointer, value, mask, other or constant(0, kind))
        found = found._replace(type=kind, shape=shape)
        return (
            found
            if is_plain or x.opcode == "store" or is_sum(x)
            else converted(found, kind, dtype(kind))
        )

    def _operation(
        self,
        x: Instruction,
        slot: int,
        pointer: Expression,
        value: Expression | None,
        mask: Expression | None,
        other: Expression,
    ) -> Expression:
        """A launch defines the functions for a slot that is only added to, or only taken from."""
        masks, shape = [spread(mask, mask.shape)] if mask else [], pointer.shape
        if not value:
            others = [other if other.number == 0 else spread(other, ())] if mask else []
            return call("tl.load", x.type, pointer, *masks, *others, shape=shape)
        if x.opcode == "store":
            return call(
                "tl.store", x.type, pointer, spread(value, value.shape), *masks, shape=shape
            )
        value = value if value.number == 0 else spread(value, value.shape)
        if slot in self.only_added | self.only_exchanged and not self._thread.is_for_people:
            terms = [value] * (slot in self.only_added)
            return call(
                f"adjoint_{slot}",
                x.type,
                pointer,
                *terms,
                masks[0] if mask else "None",
                shape=shape,
            )
        name = f"tl.atomic_{_ATOMICS[x.operation]}"
        return call(name, x.type, pointer, value, *masks, 'sem="relaxed"', shape=shape)

    def _guarded(
        self,
        x: Instruction,
        slot: int,
        offset: Expression,
        mask: Expression | None,
        value: Expression | None,
    ) -> tuple[Expression, Expression | None]:
        """As checks/bounds.py does for a thread on a GPU."""
        guards, at = self._thread.guards, self._thread.instance.slots.argument_of(slot)
        name = self._thread.instance.args[at].declared.name
        if (place := Place(Space.ARGUMENT, name)) not in guards.bounds:
            return offset, mask
        self.guarded.add(at)
        offset, size = self._named(offset, "at"), Expression(f"size_{at}", "i64", is_parameter=True)
        inside = binary(binary(offset, ">=", constant(0, "i64")), "&", binary(offset, "<", size))
        inside = self._named(inside, "inside")
        is_fine = binary(inside, "|", unary("~", mask)) if mask else inside
        if place in guards.lenient and value and is_sum(x):
            is_fine = binary(is_fine, "|", binary(value, "==", constant(0, value.type)))
        if value or place not in guards.lenient:
            text = f"an index is outside '{name}'. On the CPU, the error has the line and the index"
            self._write(f"tl.device_assert({is_fine}, {text!r})")
        return offset, binary(mask, "&", inside) if mask else inside
