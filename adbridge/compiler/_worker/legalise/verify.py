"""The list of what can be differentiated. All else is refused, with its line and a cure."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping

from ..._abi.dtypes import FLOATS
from ..analysis.objects import UNKNOWN, Objects, floats_held, is_block_move
from ..analysis.provenance import Provenance
from ..intrinsics import table
from ..intrinsics.opaque import is_opaque
from ..intrinsics.table import primitive_of
from ..intrinsics.tiles import is_tile_operation
from ..ir.cfg import closure
from ..ir.nodes import Instruction
from ..ir.types import float_in, is_integer

Problem = tuple[Instruction, str]
_ALLOWED = frozenset(
    "br ret phi select freeze alloca getelementptr icmp add sub mul shl lshr ashr and or xor udiv "
    "sdiv urem srem trunc zext sext fadd fsub fneg fpext fptrunc sitofp uitofp fptosi fptoui "
    "extractelement insertelement shufflevector".split()
)
_AS_INTEGER = (
    "a float passes through an integer here, and its derivative would be lost. Keep it a float"
)


class Verifier:
    def __init__(
        self,
        objects: Objects,
        declared: Mapping[str, set[str]],
        sources: Collection[str],
        rules: Collection[str],
        settled: Collection[str] = (),
    ) -> None:
        """`sources` are the parameters that have derivatives. Atomics whose result or whose object
        is among the `settled` have been dealt with."""
        self.settled = {
            x
            for x in objects.function
            if x.opcode in ("atomicrmw", "cmpxchg") and x.operation not in ("xchg", "fadd", "fsub")
            if any(name in settled for name in (x.name, *objects.touched(x)))
        }
        self.objects, self.function, self.declared = objects, objects.function, declared
        self.sources, self.rules = sources, rules
        self.active, self.floats = objects.active(sources), floats_held(objects, declared)
        self.users, self.known = self.function.users(), self.function.definitions()
        self.read = objects.read()

    def _touches_active(self, x: Instruction) -> bool:
        touched = self.objects.touched(x)
        return any(name in self.active and self.floats[name] for name in touched)

    def _is_passive(self, x: Instruction) -> bool:
        """Whether it has nothing to do with derivatives, whatever its operation."""
        touched = self.objects.touched(x)
        if touched & self.objects.in_rules:
            return False
        if x.opcode == "atomicrmw":
            return is_integer(x.type) or not self._touches_active(x)
        if x.opcode == "extractvalue":  # the result of a compare-and-swap
            return "i1" in x.operands[0].type and is_integer(x.type)
        if x.opcode in ("bitcast", "ptrtoint", "ptrtoaddr"):
            return x.name not in self.active
        is_of_numbers = all(v.type != "ptr" for v in x.operands)
        return bool(x.callee) and is_of_numbers and self.active.isdisjoint(x.uses)

    def _is_known_call(self, x: Instruction) -> bool:
        known = table.is_thread_intrinsic(x.callee) or x.callee in self.rules or is_opaque(x)
        return known or is_tile_operation(x) or primitive_of(x) is not None

    def problems(self, provenance: Provenance) -> Iterator[Problem]:
        for x in self.function:
            if x.opcode in ("atomicrmw", "cmpxchg") and x not in self.settled:
                yield from self._atomic(x)
        yield from self.floats_as_integers()
        for x in self.function:
            if x.opcode == "load" and (kind := float_in(x.type)) and self._touches_active(x):
                held = provenance.held(x.operands[0].name) & FLOATS.keys()
                if held and kind not in held:
                    yield x, f"it reads a {kind} where there is a {min(held)}. Use one type"
        for x in self.function:
            if x.opcode == "inttoptr" or UNKNOWN in self.objects.touched(x):
                yield x, "it is not known which array this pointer is in. Index the array itself"
            elif not self._is_passive(x) and (reason := self._not_allowed(x)):
                yield x, reason

    def _atomic(self, x: Instruction) -> Iterator[Problem]:
        if self.users[x.name]:
            yield (
                x,
                "it uses the value that an atomic operation returns. That depends on the order "
                "of the threads, which the backward pass cannot repeat",
            )
        if x.opcode == "cmpxchg" or x.operation == "xchg":
            name = "atomicCAS" if x.opcode == "cmpxchg" else "atomicExch"
            if name == "atomicExch" or self._touches_active(x):
                yield x, f"it uses {name}, whose winner depends on the order of the threads"

    def _not_allowed(self, x: Instruction) -> str | None:
        if x.opcode in _ALLOWED or self._is_known_call(x) or x in self.settled:
            return None
        if x.opcode in ("load", "store") and (x.type in (*FLOATS, "ptr") or is_integer(x.type)):
            return None
        if x.opcode == "cmpxchg" or (x.opcode == "atomicrmw" and x.operation in ("fadd", "fsub")):
            return None
        if x.opcode == "atomicrmw":
            return "an atomic maximum or minimum of floats has no derivative. Reduce with fmax"
        if is_block_move(x):
            if not self._touches_active(x):
                return None
            return "this copies floats together with other data. Copy them field by field"
        if x.callee:
            name = x.intrinsic or x.callee
            return f"{name} has no derivative here. Give a function around it one, with rules="
        return _AS_INTEGER if x.opcode == "bitcast" else f"LLVM's '{x.opcode}' is not supported"

    def floats_as_integers(self) -> Iterator[Problem]:
        """Follows the bits of floats that have a derivative. They must not become floats again."""
        objects, code = self.objects, [x for x in self.function if x not in self.settled]
        flows: dict[str, set[str]] = defaultdict(set)
        read_as_float = {*self.sources}
        integers_stored = set()
        for x in code:
            places = objects(x.address) if x.address else set()
            if x.opcode == "load" and float_in(x.type):
                read_as_float |= places
            if x.stored and is_integer(x.type):
                flows[x.stored.name] |= places
                if not self._comes_from(x.stored.name, places):
                    integers_stored |= places
            if x.name and x.opcode not in ("icmp", "alloca") and is_integer(x.type):
                for name in places or [v.name for v in x.operands if is_integer(v.type)]:
                    flows[name].add(x.name)
        casts = [x for x in code if x.opcode == "bitcast"]
        bits = {x.name for x in casts if is_integer(x.type) and x.operands[0].name in self.active}
        # Where an object also holds integers of its own, an integer load is taken to read those.
        for name in self.active - objects.in_rules:
            kinds = self.declared.get(name, {""})
            is_struct = bool(kinds & FLOATS.keys() and kinds - FLOATS.keys())
            only_floats = kinds <= FLOATS.keys() or not (is_struct or name in integers_stored)
            bits |= {name} if self.floats.get(name) and only_floats else set()
        bits = closure(bits, lambda name: flows[name])
        for x in code:
            places = objects(x.address) if x.address else set()
            if (x in casts and float_in(x.type) and x.operands[0].name in bits) or (
                x.stored and x.stored.name in bits and places & read_as_float
            ):
                yield x, _AS_INTEGER
            elif x.stored and x.stored.name in self.active:
                held = [self.declared.get(name, {""}) for name in places & self.read]
                if any(k < FLOATS.keys() and x.type not in k for k in held):
                    yield x, f"a {x.type} is stored in an array of other floats. Use one type"

    def _comes_from(self, value: str, places: Collection[str]) -> bool:
        """Whether an integer is computed from one that was loaded from these objects."""
        known = self.known

        def inputs(name: str) -> list[str]:
            x = known.get(name)
            return [] if not x or x.address or x.opcode == "icmp" else x.uses

        loads = (known[name] for name in closure([value], inputs) if name in known)
        return any(x.address and self.objects(x.address) & set(places) for x in loads)
