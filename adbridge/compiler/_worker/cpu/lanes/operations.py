"""One of the thread's instructions, for all lanes. It leaves control flow and collectives aside."""

from __future__ import annotations

from ...analysis.patterns import fits_32_bits
from ...intrinsics.guards import CLAIM, CLAIM_IN_LANES, WITHIN
from ...intrinsics.threads import ALLOCATE, ANY_LANE, COPY_TAPE, MOST_IN_LANES, USUALLY_UNIFORM
from ...ir.nodes import CASTS, Instruction, Value
from . import NotVectorizable, guards
from .accesses import Accesses
from .mathematics import Mathematics
from .values import ALL, Values


def divides_integers(x: Instruction) -> bool:
    """By a number that is not a constant."""
    return x.opcode in ("udiv", "sdiv", "urem", "srem") and x.operands[1].name[0] == "%"


class Operations:
    def __init__(self, values: Values, accesses: Accesses, mathematics: Mathematics) -> None:
        self._values, self.accesses, self._mathematics = values, accesses, mathematics
        flow, self._ir, self._emit = values.flow, values.ir, values.emit
        code = [x for block in flow.blocks.values() for x in block]
        self._known = {x.name: x for x in code}
        self._called_in_lanes = {x.callee for x in code if x.callee and x.name in flow.divergent}

    def write(self, x: Instruction) -> str | None:
        """Gives its value, as that is held."""
        values, emit = self._values, self._emit
        wide = values.held_as(x.name, x.type) != x.type
        if x.opcode == "getelementptr":  # its access takes the array and the offset themselves
            return None
        if x in self.accesses.where:
            return self.accesses.one(x)
        if x.callee == ANY_LANE:
            return emit(f"call i1 @llvm.expect.i1(i1 {self._any(x.operands[0])}, i1 false)")
        if x.callee == ALLOCATE:
            array, size = x.operands
            by_lane = array.name in values.flow.by_lane
            return emit(self.accesses.private.allocate(by_lane, self._most(size)))
        if x.callee == COPY_TAPE:
            if values.diverges(*x.operands):
                raise NotVectorizable("its threads' tapes grow at different times")
            array, *given = map(values.first, x.operands)
            helper = self.accesses.private.copy(array.name in values.flow.by_lane)
            values.lines.append(f"  call void @{helper}({', '.join(map(str, [array, *given]))})")
            return None
        if x.callee == USUALLY_UNIFORM:
            count = values.use(x.operands[0], wide)
            is_held_so = count.type == values.held_as(x.name, x.type)
            return count.name if is_held_so else emit(f"extractelement {count}, i32 0")
        if x.callee == MOST_IN_LANES:
            return self._most(x.operands[0])
        if x.callee == CLAIM:
            self._claim(*x.operands)
            return None
        if wide and x.callee in WITHIN.values():
            return self._within(*x.operands)
        if wide and (found := values.flow.in_each_lane.get(x.name)):
            return found
        if wide and values.stride(x.name):
            return None  # each use makes it from its first lane
        if wide and x.opcode in ("call", "frem"):
            given = [values.use(operand, operand.name[0] == "%") for operand in x.operands]
            return emit(self._mathematics.call(x.callee or "frem", x.type, given, values.mask))
        given = [values.use(v, True) if wide else values.first(v) for v in x.operands]
        if x.opcode == "call":
            return self._scalar_call(x, given)
        if wide and divides_integers(x):
            return self._divided(x, *given)
        if x.opcode in CASTS:
            return emit(f"{x.opcode} {given[0]} to {values.held_as(x.name, x.type)}")
        if x.opcode in ("fneg", "freeze", "select"):
            return emit(f"{x.opcode} {', '.join(map(str, given))}")
        flag = x.operation or "contract" * ("contract" in x.flags)  # an idle lane keeps no others
        return emit(" ".join(filter(None, [x.opcode, flag, f"{given[0]}, {given[1].name}"])))

    def _any(self, condition: Value) -> str:
        """It may err towards true."""
        values, emit, x = self._values, self._emit, self._known.get(condition.name)
        tested = x.operands[0] if x and x.operation == "uno" and not x.uses[1:] else condition
        is_at_hand = not values.is_guessed(condition.name) and values.stride(tested.name) is None
        if tested is condition or values.mask != ALL or not is_at_hand:
            return emit(self._ir.some(values.active(values.use(condition, True))))
        folded = self._ir.folded(values.use(tested), t := self._ir.fresh())
        values.lines.append(folded.code)
        flags = f"<{folded.length} x i1> {emit(f'fcmp uno {folded.type} {t}, zeroinitializer')}"
        return emit(f"call i1 @llvm.vector.reduce.or.v{folded.length}i1({flags})")

    def _scalar_call(self, x: Instruction, given: list[Value]) -> str | None:
        call = f"call {x.type} @{x.callee}({', '.join(map(str, given))})"
        if not x.name:
            self._values.lines.append(f"  {call}")
            return None
        if x.callee in self._called_in_lanes:
            call = self._mathematics.uniform_call(x.callee, x.type, given)
        return self._emit(call)

    def _divided(self, x: Instruction, dividend: Value, divisor: Value) -> str:
        """Processors cannot divide vectors of integers. In float64, 32 bits divide exactly."""
        emit, kind, sign = self._emit, dividend.type, x.opcode[0]
        # An idle lane may hold any divisor, and a zero would end the process.
        one = f"{kind} splat ({x.type} 1)"
        safe = Value(kind, emit(f"select {self._ir.masks} {self._values.mask}, {divisor}, {one}"))
        if x.type != "i32":
            return emit(f"{x.opcode} {dividend}, {safe.name}")
        doubles = self._ir.wide("double")
        a, b = (emit(f"{sign}itofp {v} to {doubles}") for v in (dividend, safe))
        found = emit(f"fpto{sign}i {doubles} {emit(f'fdiv {doubles} {a}, {b}')} to {kind}")
        if x.opcode.endswith("div"):
            return found
        return emit(f"sub {dividend}, {emit(f'mul {safe}, {found}')}")

    def _within(self, base: Value, index: Value, step: Value, limit: Value) -> str:
        values = self._values
        if values.diverges(limit):
            raise NotVectorizable("a pointer is chosen between arrays, or is null")
        given = [values.use(base), values.use(index, True), step, values.use(limit)]
        helper = guards.within(self._ir, given[0].type, given[1].type)
        if passes := guards.all_within(values, base, index, step, limit):
            helper = guards.unless_all(self._ir, helper, given[0].type, given[1].type)
            given.insert(0, Value("i1", passes))
        listed = ", ".join(map(str, given))
        return self._emit(f"call {self._ir.masks} @{helper}({listed})")

    def _claim(self, table: Value, index: Value, ticket: Value) -> None:
        values, t = self._values, self._ir.fresh()
        each = [values.use(x, True) for x in (index, ticket)]
        given = ", ".join(map(str, [values.use(table), *each]))
        values.lines.append(self._ir.word_of(t, values.mask))
        values.lines.append(f"  call void @{CLAIM_IN_LANES}({given}, i32 {t})")
        kinds = ", ".join(["i64", *(x.type for x in each), "i32"])
        self._ir.definitions[CLAIM_IN_LANES] = f"declare void @{CLAIM_IN_LANES}({kinds})\n"

    def _most(self, x: Value) -> str:
        """The largest of the active lanes' unsigned numbers."""
        given, mask = self._values.use(x), f"{self._ir.masks} {self._values.mask}"
        if given.type == x.type:
            return given.name
        kind = "i32" if fits_32_bits(x.name, self._known) else x.type
        words, largest = self._ir.wide(kind), self._ir.intrinsic("vector.reduce.umax", kind)
        own = given.name if kind == x.type else self._emit(f"trunc {given} to {words}")
        own = self._emit(f"select {mask}, {words} {own}, {words} zeroinitializer")
        found = self._emit(f"call {kind} {largest}({words} {own})")
        return found if kind == x.type else self._emit(f"zext {kind} {found} to {x.type}")
