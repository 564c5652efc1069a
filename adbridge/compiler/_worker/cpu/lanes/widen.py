"""A thread's function for all lanes at once.

The general copy of a block runs under a mask of the active lanes. coherence.py explains the other.
Control passes between the two after a block's phis, and after any instruction with an effect.
"""

from __future__ import annotations

from collections.abc import Sequence

from ...intrinsics.threads import COLLECTIVES, PAUSE, THREAD_ID
from ...ir.cfg import LATCH
from ...ir.nodes import UNDEFINED, Instruction, Value
from . import guesses
from .coherence import Coherence
from .collectives import Collectives
from .flow import first_lane, is_rare
from .interleaving import Interleaving
from .offsets import is_private
from .operations import Operations
from .values import ALL, Values

DRIVER_PARAMETERS = "%touched", "%block", "%storage"
_USUALLY = '!prof !{!"branch_weights", i32 12, i32 1}'
_SELDOM_DEFAULT = '!prof !{!"branch_weights", i32 1, i32 8, i32 8}'
_MOST_MASKED = 100
"""Instructions, in a block that a coherent vector runs for some of its lanes."""


def _has_effect(x: Instruction) -> bool:
    return bool(x.stored or (x.callee and not x.intrinsic and x.callee != THREAD_ID))


class Widener:
    def __init__(self, values: Values, operations: Operations, coherence: Coherence | None) -> None:
        self._values, self._operations, self._coherence = values, operations, coherence
        self._flow, self._masks, self._emit = values.flow, values.ir.masks, values.emit
        self._collectives = Collectives(values, lambda block: self._general(block))
        self._labels = {block: f"block{i}" for i, block in enumerate(self._flow.order)}
        code = {x.name: x for block in self._flow.blocks.values() for x in block}
        self._interleaving = Interleaving(code, operations.accesses.where)
        rare = (code for block, code in self._flow.blocks.items() if is_rare(block))
        self._after_rare = {label for code in rare for label in code[-1].labels}
        self._unset: set[str] = set()
        """The variables that some edge gives no value."""

    def function(self, name: str, parameters: Sequence[str], is_coroutine: bool) -> str:
        values, flow, emit = self._values, self._flow, self._emit
        for block in flow.order:
            if self._coherence and not (block.startswith(LATCH) or is_rare(block)):
                self._coherent_block(block, self._coherence)
            self._general_block(block)
        body, values.lines = values.lines, []
        for block in sorted(flow.guarded):
            values.set(f"mask {block}", self._masks, "zeroinitializer")
        for key, (_, kind) in values.variables.items():
            if key in self._unset:
                values.set(key, kind, "zeroinitializer")
        # With two copies, a value has a phi wherever they meet, and a coroutine would save each of
        # those anew. A volatile access keeps its variable in memory, and so in one place.
        for value in sorted(self._coherence.live_at_pauses()) if self._coherence else ():
            for key in values.variables.keys() & {value, first_lane(value), f"coherent {value}"}:
                at, kind = values.variables[key]
                emit(f"load volatile {kind}, ptr {at}")
        first, size = (Value("i32", emit(f"call i32 @{THREAD_ID}(i32 {n})")) for n in (0, 6))
        inside = emit(f"icmp ult {values.line(first, 1)}, {values.splat(size)}")
        values.set(f"mask {flow.order[0]}", self._masks, inside)
        private = self._operations.accesses.private
        values.lines += (private.start(x, x in flow.by_lane) for x in parameters if is_private(x))
        if is_coroutine:
            # So that the function that starts it needs no copy of its body. The driver counts on
            # this pause, even if the optimiser has left no other.
            values.lines.insert(0, f"  call void @{PAUSE}()")
        names = [*(p for p in parameters if not is_private(p)), *DRIVER_PARAMETERS]
        return "\n".join(
            [
                f"define void @{name}({', '.join(f'ptr {name}' for name in names)}) {{\nstart:",
                *(f"  {at} = alloca {kind}" for at, kind in values.variables.values()),
                *values.lines,
                "  br label %block0",
                *body,
                "end:\n  ret void\n}\n",
            ]
        )

    def _general(self, block: str | None) -> str:
        return f"label %{self._labels[block] if block else 'end'}"

    def _begin(self, label: str) -> None:
        self._values.lines.append(f"{label}:")

    def _go_on_if(self, condition: str, otherwise: str, weights: str = "") -> None:
        label, weights = self._values.ir.fresh(), weights and f", {weights}"
        self._values.lines.append(f"  br i1 {condition}, label {label}, {otherwise}{weights}")
        self._begin(label[1:])

    def _jump(self, label: str) -> None:
        self._values.lines.append(f"  br label %{label}")

    def _parts(self, block: str) -> tuple[list[Instruction], dict[int, int]]:
        """The block's phis. And for the position of each guess, where the general copy would take
        over: it repeats what has no effect."""
        code, guessed = self._flow.blocks[block], self._coherence.guesses if self._coherence else ()
        phis = [x for x in code if x.opcode == "phi"]
        start, starts = len(phis), {}
        for at, x in enumerate(code):
            if x.name in guessed:
                starts[at] = start
            start = at + 1 if _has_effect(x) else start
        return phis, starts

    def _instruction(self, block: str, x: Instruction) -> None:
        is_collective = x.callee in COLLECTIVES
        value = self._collectives.write(block, x) if is_collective else self._operations.write(x)
        if value and x.name:
            self._values.define(x.name, x.type, value)

    # The general copy

    def _general_block(self, block: str) -> None:
        values, flow, label = self._values, self._flow, self._labels[block]
        (phis, starts), (*code, branch) = self._parts(block), flow.blocks[block]
        values.is_coherent, values.ir.is_cold = False, bool(self._coherence)
        self._begin(label)
        values.mask = ALL if flow.is_full(block) else values.get(f"mask {block}", self._masks)
        if block in flow.guarded:
            values.set(f"mask {block}", self._masks, "zeroinitializer")
            some = self._emit(values.ir.some(values.mask))
            self._go_on_if(some, self._general(flow.next(block, [])))
        for x in phis:
            if not values.stride(x.name):
                values.define(x.name, x.type, values.get(f"phi {x.name}", self._held(x)))
        if self._coherence and not (block.startswith(LATCH) or is_rare(block)):
            self._rejoin(block, phis, self._coherence)
        for at, x in [*enumerate(code)][len(phis) :]:
            if at in starts.values():
                values.set("mask", self._masks, values.mask)
                self._jump(f"{label}.at{at}")
                self._begin(f"{label}.at{at}")
                values.mask = ALL if flow.is_full(block) else values.get("mask", self._masks)
                values.set(f"is coherent {block}", "i1", "false")
            self._instruction(block, x)
        self._general_branch(block, branch)

    def _held(self, x: Instruction) -> str:
        return self._values.held_as(x.name, x.type)

    def _general_branch(self, block: str, branch: Instruction) -> None:
        values, flow = self._values, self._flow
        if values.diverges(*branch.operands):
            taken = values.active(values.use(branch.operands[0]))
            self._send(block, branch.labels[0], taken)
            others = self._emit(f"xor {self._masks} {values.mask}, {taken}")
            self._send(block, branch.labels[1], others)
        elif branch.operands:
            t = values.ir.fresh()
            values.lines.append(f"  br {values.use(branch.operands[0])}, label {t}.0, label {t}.1")
            for side, target in enumerate(branch.labels):
                self._begin(f"{t[1:]}.{side}")
                self._send(block, target, values.mask)
                values.lines.append(f"  br {self._general(flow.next(block, [target]))}")
            return
        elif branch.labels:
            self._send(block, branch.labels[0], values.mask)
        values.lines.append(f"  br {self._general(flow.next(block, branch.labels))}")

    def _incoming(self, block: str, target: str) -> list[tuple[Instruction, Value]]:
        """But for a phi with a known stride, whose first lane has a phi of its own."""
        values, phis = self._values, (x for x in self._flow.blocks[target] if block in x.labels)
        return [
            (x, x.operands[x.labels.index(block)])
            for x in phis
            if x.opcode == "phi" and (values.is_guessed(x.name) or not values.stride(x.name))
        ]

    def _send(self, block: str, target: str, mask: str) -> None:
        """The lanes in `mask` take an edge: they fill the target's phis, and wait their turn."""
        values, flow, masks = self._values, self._flow, self._masks
        for phi, given in self._incoming(block, target):
            if given.name in UNDEFINED:
                self._unset.add(f"phi {phi.name}")
                continue
            kind, value = values.use(given, phi.name in flow.divergent)
            if target in flow.joins and phi.name in flow.divergent:
                others = values.get(f"phi {phi.name}", kind)
                value = self._emit(f"select {masks} {mask}, {kind} {value}, {kind} {others}")
            values.set(f"phi {phi.name}", kind, value)
        stop = flow.stop(block, target)
        if stop in flow.waiting[block]:
            mask = self._emit(f"or {masks} {mask}, {values.get(f'mask {stop}', masks)}")
        values.set(f"mask {stop}", masks, mask)

    # From one copy to the other

    def _rejoin(self, block: str, phis: Sequence[Instruction], coherence: Coherence) -> None:
        """Where lanes meet or a loop starts over, all may be here. A phi may have its stride again,
        and any other value has it if the coherent copy computed that."""
        values, flow, label = self._values, self._flow, self._labels[block]
        values.set(f"has coherent phis {block}", "i1", "false")
        live = coherence.live_at(block, len(phis))
        is_certain = flow.is_full(block) and not live
        is_meeting = block in flow.guarded or block in self._after_rare
        if is_certain or is_meeting or LATCH + block in flow.blocks or label == "block0":
            own, stays = [x for x in phis if (x.type, x.name) in live], f"label %{label}.general"
            flags = {self._flag(x.name, coherence) for x in live} - {f"has coherent phis {block}"}
            tests = [self._emit(values.ir.every(values.mask))]
            tests += (values.get(flag, "i1") for flag in sorted(flags))
            self._go_on_if(values.all_of(tests), stays)
            for x in own:
                vector, stride = values.use(Value(x.type, x.name)), coherence.strides[x.name]
                has_it, first = guesses.has_stride(values, vector, x.type, stride)
                self._go_on_if(has_it, stays)
                values.set(f"coherent {x.name}", x.type, first)
            for x in (x for x in phis if not values.stride(x.name)):  # so that they take no room
                values.set(f"phi {x.name}", self._held(x), "zeroinitializer")
            self._jump(f"{label}.coherent.body")
            self._begin(f"{label}.general")
        values.set(f"is coherent {block}", "i1", "false")

    def _flag(self, name: str, coherence: Coherence) -> str:
        block = coherence.home[name]
        is_phi = any(x.name == name and x.opcode == "phi" for x in self._flow.blocks[block])
        return f"{'has coherent phis' if is_phi else 'is coherent'} {block}"

    def _leave(self, block: str, position: int, coherence: Coherence) -> None:
        """Readies what the general copy needs to go on from there."""
        values, live = self._values, coherence.live_at(block, position)
        values.is_coherent = True
        vectors = [values.use(x, True) for x in live]
        values.is_coherent, values.mask = False, ALL
        for x, vector in zip(live, vectors, strict=True):
            values.define(x.name, x.type, vector.name)
        for other in sorted(self._flow.waiting[block]):
            values.set(f"mask {other}", self._masks, "zeroinitializer")

    # The coherent copy

    def _coherent_block(self, block: str, coherence: Coherence) -> None:
        values, label = self._values, self._labels[block]
        (phis, starts), (*code, branch) = self._parts(block), self._flow.blocks[block]
        values.is_coherent, values.ir.is_cold, values.mask = True, False, ALL
        self._begin(f"{label}.coherent")
        for x in phis:
            if values.is_guessed(x.name) or not values.stride(x.name):
                values.define(x.name, x.type, values.get(f"coherent phi {x.name}", self._held(x)))
        self._jump(f"{label}.coherent.body")
        self._begin(f"{label}.coherent.body")
        values.set(f"has coherent phis {block}", "i1", "true")
        values.set(f"is coherent {block}", "i1", "true")
        accesses = self._operations.accesses
        found = self._interleaving.groups(code, values.stride, coherence.guesses)
        groups = {x: group for group in found if accesses.may_join(group) for x in group}
        for at, x in [*enumerate(code)][len(phis) :]:
            if at in starts:
                fails = f"label %{label}.leaves{starts[at]}"
                self._go_on_if(guesses.holds(values, x), fails, _USUALLY)
            if x not in groups:
                self._instruction(block, x)
            elif x is (min if x.opcode == "load" or x.operation == "xchg" else max)(
                groups[x], key=code.index
            ):
                accesses.together(groups[x], x)
        self._coherent_branch(block, branch, coherence)
        for start in sorted({*starts.values()}):
            self._begin(f"{label}.leaves{start}")
            self._leave(block, start, coherence)
            values.set("mask", self._masks, ALL)
            self._jump(f"{label}.at{start}")

    def _coherent_branch(self, block: str, branch: Instruction, coherence: Coherence) -> None:
        values, t = self._values, self._values.ir.fresh()
        may_part, sides = values.diverges(*branch.operands), f"label {t}.0, label {t}.1"
        if not branch.operands:
            self._jump(f"{t[1:]}.0" if branch.labels else "end")
        else:
            own = {x.name: x for x in self._flow.blocks[block] if x.opcode != "phi"}
            if found := guesses.decision(values, branch.operands[0], own):
                self._go_on_if(found[0], f"label {t}.lanes", _USUALLY)
                values.lines.append(f"  br i1 {found[1]}, {sides}")
                self._begin(f"{t[1:]}.lanes")
            bits = values.ir.bits
            word = self._emit(f"bitcast {values.use(branch.operands[0], True)} to {bits}")
            cases = f"[ {bits} -1, label {t}.0 {bits} 0, label {t}.1 ], {_SELDOM_DEFAULT}"
            switch = f"  switch {bits} {word}, label {t}.parts {cases}"
            values.lines.append(switch if may_part else "  unreachable")
        for side, target in enumerate(branch.labels):
            self._begin(f"{t[1:]}.{side}")
            if is_rare(target):  # it has only a general copy
                self._leave(block, len(self._flow.blocks[block]) - 1, coherence)
                self._general_branch(block, branch)
                values.is_coherent = True
                continue
            for phi, value in self._coherent_incoming(block, target).items():
                values.set(f"coherent phi {phi.name}", *value)
            self._jump(f"{self._labels[target]}.coherent")
        if may_part:
            self._begin(f"{t[1:]}.parts")
            if any(self._run_masked(block, side, coherence) for side in (0, 1)):
                return
            self._leave(block, len(self._flow.blocks[block]) - 1, coherence)
            self._general_branch(block, branch)

    def _coherent_incoming(self, block: str, target: str) -> dict[Instruction, Value]:
        values = self._values
        return {
            phi: values.first(given) if self._held(phi) == phi.type else values.use(given, True)
            for phi, given in self._incoming(block, target)
        }

    def _run_masked(self, block: str, side: int, coherence: Coherence) -> bool:
        """If lanes part only for one short block, the vector stays coherent and keeps its strides.
        Gives whether that is so."""
        values, branch = self._values, self._flow.blocks[block][-1]
        arm, join = branch.labels[:: -1 if side else 1]
        *code, end = self._flow.blocks[arm]
        is_simple = not any(
            x.opcode == "phi" or x.callee in COLLECTIVES or x.name in coherence.guesses
            for x in code
        )
        phis = (x for x in self._flow.blocks[join] if x.opcode == "phi")
        is_short = end.labels == (join,) and len(code) <= _MOST_MASKED
        is_short &= not is_rare(join)
        if not (is_simple and is_short) or any(values.is_guessed(x.name) for x in phis):
            return False
        condition, skipped = values.use(branch.operands[0]), self._coherent_incoming(block, join)
        values.mask = self._emit(f"xor {condition}, splat (i1 {str(bool(side)).lower()})")
        for x in code:
            self._instruction(arm, x)
        for phi, value in self._coherent_incoming(arm, join).items():
            if phi.name in self._flow.divergent:
                chosen = self._emit(f"select {self._masks} {values.mask}, {value}, {skipped[phi]}")
            else:  # it has only one value that is defined
                is_defined = phi.operands[phi.labels.index(arm)].name not in UNDEFINED
                chosen = (value if is_defined else skipped[phi]).name
            values.set(f"coherent phi {phi.name}", value.type, chosen)
        self._jump(f"{self._labels[join]}.coherent")
        return True
