"""A thread's function for all lanes at once, under a mask of the active ones.

What passes between blocks goes through stack variables, which LLVM turns back into registers.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping, Sequence
from functools import partial

from ...intrinsics.guards import CLAIM, CLAIM_IN_LANES, WITHIN
from ...intrinsics.threads import (
    ACTIVEMASK,
    ALLOCATE,
    ANY_LANE,
    BARRIER,
    COLLECTIVES,
    JOIN,
    MOST_IN_LANES,
    PAUSE,
    SYNCWARP,
    THREAD_ID,
)
from ...ir.nodes import CASTS, UNDEFINED, Instruction, Value
from ...ir.types import size_of
from . import NotVectorizable, guards
from .collectives import Collectives
from .flow import Flow, first_lane
from .helpers import Helpers
from .mathematics import Mathematics
from .memory import UNUSED_SUMS, Memory, Write
from .offsets import Address, is_private
from .private import Private

DRIVER_PARAMETERS = "%touched", "%block", "%storage"
_ALL = "splat (i1 true)"
_DIVISIONS = ("udiv", "sdiv", "urem", "srem")


class Widener:
    def __init__(
        self,
        flow: Flow,
        addresses: Mapping[Instruction, Address],
        strides: Mapping[str, int],
        helpers: Helpers,
        mathematics: Mathematics,
        writes: Mapping[Instruction, Write],
        unread: Collection[str],
        taggable: Collection[str],
    ) -> None:
        """`writes` says how each atomic is done. Writes to the `unread` are left out.
        A launch may tag the `taggable`, as sums.py describes."""
        self.addresses, self.taggable = addresses, taggable
        self.flow, self.helpers, self.writes, self.unread = flow, helpers, writes, unread
        self.strides, self.mathematics, self.memory = strides, mathematics, Memory(helpers)
        self.private, self.collectives = Private(helpers), Collectives(helpers)
        self.wide, self.masks = helpers.wide, helpers.wide("i1")
        self.lines: list[str] = []
        self.variables: dict[str, tuple[str, str]] = {}
        self.labels = {block: f"%block{i}" for i, block in enumerate(flow.order)}
        self.defined = {x.name for code in flow.blocks.values() for x in code if x.name}
        code = (x for block in flow.blocks.values() for x in block)
        self.called_in_lanes = {x.callee for x in code if x.callee and x.name in flow.divergent}
        self.mask = ""
        self.unset: set[str] = set()
        """The variables that some edge gives no value."""

    def function(self, name: str, parameters: Sequence[str]) -> str:
        for block in self.flow.order:
            self._block(block)
        body, self.lines = self.lines, []
        for block in sorted(self.flow.guarded):
            self._set(f"mask {block}", self.masks, "zeroinitializer")
        for key, (_, kind) in [*self.variables.items()]:
            if key in self.unset:
                self._set(key, kind, "zeroinitializer")
        size = self._splat(Value("i32", self._emit(f"call i32 @{THREAD_ID}(i32 6)")))
        inside = self._emit(f"icmp ult {self.wide('i32')} {self._thread_index()}, {size}")
        self._set(f"mask {self.flow.order[0]}", self.masks, inside)
        for array in filter(is_private, parameters):
            self.lines.append(self.private.start(array, array in self.flow.by_lane))
        if any(x.callee in COLLECTIVES for code in self.flow.blocks.values() for x in code):
            # So that the function that starts the coroutine needs no copy of its body.
            self.lines.insert(0, f"  call void @{PAUSE}()")
        names = [*(p for p in parameters if not is_private(p)), *DRIVER_PARAMETERS]
        typed = ", ".join(f"ptr {name}" for name in names)
        return "\n".join(
            [
                f"define void @{name}({typed}) {{\nstart:",
                *(f"  {at} = alloca {kind}" for at, kind in self.variables.values()),
                *self.lines,
                "  br label %block0",
                *body,
                "end:\n  ret void\n}\n",
            ]
        )

    def _emit(self, operation: str) -> str:
        self.lines.append(f"  {(name := self.helpers.fresh())} = {operation}")
        return name

    def _variable(self, key: str, kind: str) -> str:
        return self.variables.setdefault(key, (self.helpers.fresh(), kind))[0]

    def _get(self, key: str, kind: str) -> str:
        return self._emit(f"load {kind}, ptr {self._variable(key, kind)}")

    def _set(self, key: str, kind: str, value: str) -> None:
        self.lines.append(f"  store {kind} {value}, ptr {self._variable(key, kind)}")

    def _type(self, name: str, kind: str) -> str:
        return self.wide(kind) if name in self.flow.divergent else kind

    def _use(self, x: Value, wide: bool = False) -> Value:
        kind = self._type(x.name, x.type)
        value = "zeroinitializer" if x.name in UNDEFINED else x.name
        if value in self.strides and (x.type == "i32" or self.flow.is_exact(value)):
            # From its first lane, so that no vector of it has to be kept.
            first = self._splat(self._use(Value(x.type, first_lane(value))))
            line = min(self.flow.patterns[value] or ())
            value = self._emit(f"add {kind} {first}, {self.helpers.ramp(line.stride, kind=x.type)}")
        elif value in self.defined:
            value = self._get(value, kind)
        if wide and kind == x.type:
            return Value(self.wide(kind), self._splat(Value(kind, value)))
        return Value(kind, value)

    def _splat(self, x: Value) -> str:
        if x.name[0] != "%":
            return f"splat ({x})"
        first = self._emit(f"insertelement {self.wide(x.type)} poison, {x}, i32 0")
        kind, zeros = self.wide(x.type), f"{self.wide('i32')} zeroinitializer"
        return self._emit(f"shufflevector {kind} {first}, {kind} poison, {zeros}")

    def _thread_index(self) -> str:
        first = self._splat(Value("i32", self._emit(f"call i32 @{THREAD_ID}(i32 0)")))
        return self._emit(f"add {self.wide('i32')} {first}, {self.helpers.ramp(1)}")

    def _label(self, block: str | None) -> str:
        return f"label {self.labels[block] if block else '%end'}"

    def _block(self, block: str) -> None:
        flow, label = self.flow, self.labels[block]
        self.lines.append(f"{label[1:]}:")
        self.mask = _ALL if flow.is_full(block) else self._get(f"mask {block}", self.masks)
        if block in flow.guarded:
            self._set(f"mask {block}", self.masks, "zeroinitializer")
            some = self._emit(self.helpers.some(self.mask))
            skip = self._label(flow.next(block, []))
            self.lines += [f"  br i1 {some}, label {label}.run, {skip}", f"{label[1:]}.run:"]
        *code, branch = flow.blocks[block]
        for x in code:
            value = self._collective(block, x) if x.callee in COLLECTIVES else self._instruction(x)
            if value and x.name:
                self._set(x.name, self._type(x.name, x.type), value)
        if flow.diverges(branch.operands):
            condition, none = self._use(branch.operands[0]), f"{self.masks} zeroinitializer"
            # A select, as an `and` would pass on the poison of idle lanes.
            taken = self._emit(f"select {self.masks} {self.mask}, {condition}, {none}")
            self._send(block, branch.labels[0], taken)
            self._send(
                block, branch.labels[1], self._emit(f"xor {self.masks} {self.mask}, {taken}")
            )
        elif branch.operands:
            condition = self._use(branch.operands[0])
            self.lines.append(f"  br {condition}, label {label}.0, label {label}.1")
            for side, target in enumerate(branch.labels):
                self.lines.append(f"{label[1:]}.{side}:")
                self._send(block, target, self.mask)
                self.lines.append(f"  br {self._label(flow.next(block, [target]))}")
            return
        elif branch.labels:
            self._send(block, branch.labels[0], self.mask)
        self.lines.append(f"  br {self._label(flow.next(block, branch.labels))}")

    def _send(self, block: str, target: str, mask: str) -> None:
        """The lanes in `mask` take an edge: they fill the target's phis, and wait their turn."""
        flow = self.flow
        for phi in flow.blocks[target]:
            if phi.opcode == "phi" and block in phi.labels:
                given = phi.operands[phi.labels.index(block)]
                if given.name in UNDEFINED:
                    self.unset.add(f"phi {phi.name}")
                    continue
                kind, value = self._use(given, phi.name in flow.divergent)
                if target in flow.joins and phi.name in flow.divergent:
                    others = self._get(f"phi {phi.name}", kind)
                    value = self._emit(
                        f"select {self.masks} {mask}, {kind} {value}, {kind} {others}"
                    )
                self._set(f"phi {phi.name}", kind, value)
        stop = flow.stop(block, target)
        if stop in flow.waiting[block]:
            mask = self._emit(f"or {self.masks} {mask}, {self._get(f'mask {stop}', self.masks)}")
        self._set(f"mask {stop}", self.masks, mask)

    def _collective(self, block: str, x: Instruction) -> str | None:
        collectives, masks = self.collectives, self.masks
        if x.callee == BARRIER:
            vote = self._emit(f"icmp ne {self._use(x.operands[0], True)}, zeroinitializer")
            none = f"{masks} zeroinitializer"
            self._pause(block, self._emit(f"select {masks} {self.mask}, {masks} {vote}, {none}"))
            return None
        is_full = self.flow.is_full(block)
        is_unanimous = is_full and not self.flow.diverges(x.operands[:1])
        if is_unanimous and x.callee in (JOIN, ACTIVEMASK, SYNCWARP):
            return "-1"
        operands = (x.operands[0], Value("i32", "1")) if x.callee == JOIN else x.operands
        given = ", ".join([f"{masks} {self.mask}", *(str(self._use(v, True)) for v in operands)])
        done = self._emit(f"call i1 @{collectives.request(x, is_unanimous)}(ptr %block, {given})")
        if not is_full:
            t = self._fresh()
            self._set("mask", masks, self.mask)
            self.lines += [f"  br i1 {done}, label %{t}.met, label %{t}.wait", f"{t}.wait:"]
            self._pause(block, "zeroinitializer")
            self._set("mask", masks, self.mask)
            self.lines += [f"  br label %{t}.met", f"{t}.met:"]
            self.mask = self._get("mask", masks)
        if not x.name:
            return None
        helper = collectives.result(x.type, x.name not in self.flow.divergent)
        kind = self._type(x.name, x.type)
        return self._emit(f"call {kind} @{helper}(ptr %block, {masks} {self.mask})")

    def _pause(self, block: str, voters: str) -> None:
        """Meanwhile the coroutine may be copied. Each copy keeps some of the lanes."""
        masks, t, ahead = self.masks, self._fresh(), "zeroinitializer"
        waiting = {b: self._get(f"mask {b}", masks) for b in sorted(self.flow.waiting[block])}
        for mask in waiting.values():
            ahead = self._emit(f"or {masks} {mask}, {ahead}")
        given = ", ".join(f"{masks} {mask}" for mask in (self.mask, ahead, voters))
        self.lines.append(f"  call void @{self.collectives.arrive()}(ptr %block, {given})")
        self.lines.append(f"  call void @{PAUSE}()")
        if self.flow.is_full(block):
            return
        own = self._emit(f"call {masks} @{self.collectives.own()}(ptr %block)")
        if not waiting:
            self.mask = own
            return
        for other, mask in waiting.items():
            self._set(f"mask {other}", masks, self._emit(f"and {masks} {mask}, {own}"))
        self.mask = self._emit(f"and {masks} {self.mask}, {own}")
        some, skip = self._emit(self.helpers.some(self.mask)), self.flow.next(block, [])
        self.lines += [f"  br i1 {some}, label %{t}, {self._label(skip)}", f"{t}:"]

    def _fresh(self) -> str:
        """A label."""
        return self.helpers.fresh()[1:]

    def _instruction(self, x: Instruction) -> str | None:
        wide, kind = x.name in self.flow.divergent, self._type(x.name, x.type)
        if x.opcode == "phi":
            return self._get(f"phi {x.name}", kind)
        if x.opcode == "getelementptr":  # its access takes the array and the offset themselves
            return None
        if x in self.addresses:
            return self._access(x, *self.addresses[x])
        if x.callee == ANY_LANE:
            holds, none = self._use(x.operands[0], True), f"{self.masks} zeroinitializer"
            working = self._emit(f"select {self.masks} {self.mask}, {holds}, {none}")
            some = self._emit(self.helpers.some(working))
            return self._emit(f"call i1 @llvm.expect.i1(i1 {some}, i1 false)")
        if x.callee == ALLOCATE:
            array, size = x.operands
            return self._emit(
                self.private.allocate(array.name in self.flow.by_lane, self._most(size))
            )
        if x.callee == MOST_IN_LANES:
            return self._most(x.operands[0])
        if wide and x.callee in WITHIN.values():
            return self._within(*x.operands)
        if x.callee == CLAIM:
            self._claim(*x.operands)
            return None
        if wide and x.callee == THREAD_ID:
            return None  # `_use` makes it from its first lane
        if wide and x.opcode in ("call", "frem"):
            callee = x.callee or "frem"
            given = [self._use(operand, operand.name[0] == "%") for operand in x.operands]
            return self._emit(self.mathematics.call(callee, x.type, given, self.mask))
        given = [self._use(operand, wide) for operand in x.operands]
        listed = ", ".join(map(str, given))
        if x.opcode == "call" and not x.name:
            self.lines.append(f"  call void @{x.callee}({listed})")
            return None
        if x.callee in self.called_in_lanes:
            return self._emit(self.mathematics.uniform_call(x.callee, kind, given))
        if x.opcode == "call":
            return self._emit(f"call {kind} @{x.callee}({listed})")
        if x.opcode in CASTS:
            return self._emit(f"{x.opcode} {listed} to {kind}")
        if x.opcode in ("fneg", "freeze", "select"):
            return self._emit(f"{x.opcode} {listed}")
        right = given[1].name
        if wide and x.opcode in _DIVISIONS and x.operands[1].name[0] == "%":
            # An idle lane may hold any divisor, and a zero would end the process.
            one = f"{kind} splat ({x.type} 1)"
            right = self._emit(f"select {self.masks} {self.mask}, {given[1]}, {one}")
        flag = x.operation or "contract" * ("contract" in x.flags)  # an idle lane keeps no others
        return self._emit(" ".join(filter(None, [x.opcode, flag, f"{given[0]}, {right}"])))

    def _within(self, base: Value, index: Value, step: Value, limit: Value) -> str:
        if self.flow.diverges([limit]):
            raise NotVectorizable("a pointer is chosen between arrays, or is null")
        is_row = index.name in self.strides and (
            index.type == "i32" or self.flow.is_exact(index.name)
        )
        if is_row and not self.flow.diverges([base]):
            stride = min(self.flow.patterns[index.name] or ()).stride
            helper = guards.row_within(self.helpers, index.type, stride)
            given = self._use(base), self._use(Value(index.type, first_lane(index.name)))
        else:
            given = self._use(base), self._use(index, True)
            helper = guards.within(self.helpers, *(x.type for x in given))
        listed = ", ".join(map(str, [*given, step, self._use(limit)]))
        return self._emit(f"call {self.masks} @{helper}({listed})")

    def _claim(self, table: Value, index: Value, ticket: Value) -> None:
        t, each = self.helpers.fresh(), [self._use(x, True) for x in (index, ticket)]
        given = ", ".join(map(str, [self._use(table), *each]))
        self.lines.append(self.helpers.word_of(t, self.mask))
        self.lines.append(f"  call void @{CLAIM_IN_LANES}({given}, i32 {t})")
        kinds = ", ".join(["i64", *(x.type for x in each), "i32"])
        self.helpers.definitions[CLAIM_IN_LANES] = f"declare void @{CLAIM_IN_LANES}({kinds})\n"

    def _most(self, x: Value) -> str:
        """The largest of the active lanes' unsigned numbers."""
        given = self._use(x)
        if given.type == x.type:
            return given.name
        own = self._emit(f"select {self.masks} {self.mask}, {given}, {given.type} zeroinitializer")
        largest = self.helpers.intrinsic("vector.reduce.umax", x.type)
        return self._emit(f"call {x.type} {largest}({given.type} {own})")

    def _access(self, x: Instruction, array: str, offset: Value) -> str | None:
        memory = self.memory
        is_uniform = not self.flow.diverges([offset])
        is_plain = array not in self.flow.by_lane if is_private(array) else x.opcode == "load"
        if is_uniform and is_plain:
            at = self._emit(f"getelementptr i8, ptr {array}, {self._use(offset)}")
            if x.stored:
                self.lines.append(f"  store {self._use(x.stored)}, ptr {at}, align 1")
                return None
            return self._emit(f"load {x.type}, ptr {at}, align 1")
        if array in self.unread:
            return None
        write, kind = self.writes.get(x), x.type
        choose: Callable[[str], str]
        if is_private(array):
            choose = partial(self.private.row if is_uniform else self.private.access, x.opcode)
            offset = self._use(offset)
        elif write in UNUSED_SUMS and is_uniform:
            choose = partial(memory.total, x.operation, kind, write=write)
            offset = self._use(offset)
        else:
            is_consecutive = self.strides.get(offset.name) == size_of(kind) and not (
                x.operation and write is Write.ATOMIC
            )
            way = memory.row if is_consecutive else memory.access
            choose = partial(way, x.operation or x.opcode, write=write)
            first = Value("i32", first_lane(offset.name))
            offset = self._use(first) if is_consecutive else self._use(offset, True)
        helper = choose(kind)
        if array in self.taggable and x.operation == "xchg":
            helper = memory.unless_tagged(helper, way("load", kind, None), kind, offset.type)
        elif array in self.taggable:
            helper = memory.either(helper, choose("double"), offset.type, converts=not is_uniform)
        value = self._use(x.stored, True) if x.stored else f"{self.wide(kind)} poison"
        given = f"ptr {array}, {offset}, {value}, {self.masks} {self.mask}, ptr %touched"
        return self._emit(f"call {self.wide(kind)} @{helper}({given})")
