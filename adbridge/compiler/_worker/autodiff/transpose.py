"""Reverse mode: the linear part of a linearised kernel, run backwards.

The result mirrors the kernel's branches and loops. It still names primal values that are not
visible in it, which partial evaluation then supplies. Memory has the GPU's form: a load becomes an
atomic sum, and a store an atomic exchange with zero, so that of several threads that stored one
value, only one takes its cotangent.
"""

from __future__ import annotations

from collections.abc import Collection, Iterator, Mapping

from ..._abi.refusals import NoDerivative
from ..analysis.objects import Objects
from ..intrinsics.table import call, primitive_of
from ..intrinsics.threads import BARRIER, REDUCTIONS, SHUFFLES, SYNCWARP, UNSHUFFLES
from ..intrinsics.tiles import tile_operation
from ..ir.nodes import Instruction, Value
from ..ir.syntax import sequence_parts, split
from ..ir.types import integer_of
from ..kernel.induction import note_last
from ..kernel.nodes import (
    Builder,
    If,
    Kernel,
    Loop,
    Region,
    defined_in,
    instructions,
    phi,
    remove,
    walk,
    zero,
)
from ..kernel.tiles import has_tiles
from . import tile_rules
from .extremes import compare_with_final_extremes

_SHORT, _BLOCK = 256, 64
"""So many float32 terms can be summed in float32; and so many of a longer sum, at a time."""


def transpose(
    kernel: Kernel,
    linear: set[Instruction],
    rules: Collection[str] = (),
    restores: Mapping[Instruction, Region] | None = None,
    sums_in_blocks: bool = False,
) -> tuple[Region, dict[Loop, Loop]]:
    """Gives the reverse sweep, and for each of its loops the one that it mirrors. The linear
    instructions leave the kernel, whose rest is the forward sweep.

    `restores` has code for the places of some stores. With `sums_in_blocks`, a long sum takes its
    terms in float32 for a while, before it adds them to its float64.
    """
    transposer = _Transposer(kernel, linear, Objects(kernel, rules))
    transposer.restores, transposer.sums_in_blocks = restores or {}, sums_in_blocks
    reverse: Region = []
    transposer.region(kernel.body, reverse)
    remove(kernel.body, linear)
    return reverse, transposer.mirrored


class _Transposer:
    def __init__(self, kernel: Kernel, linear: set[Instruction], objects: Objects) -> None:
        self._kernel, self._linear, self._objects = kernel, linear, objects
        self._private, self._has_tiles = objects.private(), has_tiles(kernel)
        self._types = {x.name: x.type for x in linear if x.name}
        """Of the tangents."""
        self._cotangents: dict[str, Value] = {}
        """By the tangent's name. One that is not here is 0. A float's may be summed in float64."""
        self.mirrored: dict[Loop, Loop] = {}
        self.restores: Mapping[Instruction, Region] = {}
        self.sums_in_blocks = False

    def _add(self, build: Builder, tangent: Value, term: Value | None) -> None:
        if not term or tangent.name not in self._types:
            return
        if total := self._cotangents.get(tangent.name):
            summed = f"fadd contract {total}, {_converted(build, term, total.type).name}"
            term = Value(total.type, build.value(summed))
        self._cotangents[tangent.name] = term

    def _take(self, build: Builder, x: Instruction) -> Value | None:
        if found := self._cotangents.pop(x.name, None):
            self._label(found.name, x.name)
        return found and _converted(build, found, x.type)

    def _label(self, cotangent: str, tangent: str) -> None:
        if label := self._kernel.labels.get(tangent):
            self._kernel.labels.setdefault(cotangent, label)

    def region(self, region: Region, reverse: Region) -> None:
        build = Builder(self._kernel, reverse)
        for node in reversed(region):
            if isinstance(node, If):
                self._branch(node, build)
            elif isinstance(node, Loop):
                self._loop(node, build)
            elif node in self._linear:
                for tangent, term in self._terms(node, self._take(build, node), build):
                    self._add(build, tangent, Value(tangent.type, term))
            elif node in self.restores:
                reverse += self.restores[node]
            elif node.callee in (BARRIER, SYNCWARP):
                build.copy(node)

    def _terms(
        self, x: Instruction, seed: Value | None, build: Builder
    ) -> Iterator[tuple[Value, str]]:
        """What each operand's cotangent gains. `seed` is that of the result."""
        kind, operands, nothing = x.type, x.operands, Value(x.type, zero(x.type))
        if x.address:
            yield from self._access(x, seed, build)
        elif kind == "void":  # the reverse part of a user's rule, or the zeroing of a shadow
            build.copy(x)
        elif x.callee in (SHUFFLES.get(kind), UNSHUFFLES.get(kind)):
            other = UNSHUFFLES[kind] if x.callee == SHUFFLES[kind] else SHUFFLES[kind]
            moved = x.but(callee=other, flags=(), operand_attributes=())
            yield operands[1], build.copy(moved.with_operand(1, (seed or nothing).name))
        elif x.callee in REDUCTIONS:  # a sum that all lanes get is its own transpose
            yield operands[0], build.copy(x.with_operand(0, (seed or nothing).name))
        elif not seed:
            return
        elif operation := tile_operation(x):
            yield tile_rules.transposed(operation, seed, self._types, build)
        elif name := primitive_of(x):  # a product by a slope, or a watch
            yield operands[0], build.value(call(name, [seed, operands[1]]))
        elif x.opcode in ("fadd", "fsub", "fneg", "freeze"):
            for at, operand in enumerate(operands):
                is_negated = (x.opcode, at) in (("fsub", 1), ("fneg", 0))
                yield operand, build.value(f"fneg {seed}") if is_negated else seed.name
        elif x.opcode in ("fpext", "fptrunc"):
            opposite = "fptrunc" if x.opcode == "fpext" else "fpext"
            yield operands[0], build.value(f"{opposite} {seed} to {operands[0].type}")
        elif x.opcode == "select":
            yield operands[1], build.value(f"select {operands[0]}, {seed}, {nothing}")
            yield operands[2], build.value(f"select {operands[0]}, {nothing}, {seed}")
        else:
            yield from _vector_terms(x, seed, build)

    def _access(
        self, x: Instruction, seed: Value | None, build: Builder
    ) -> Iterator[tuple[Value, str]]:
        kind, pointer = x.type, f"ptr {x.address}"
        is_private = self._objects(x.address or "") <= self._private
        if x.opcode == "store" and is_private:
            yield x.operands[0], build.value(f"load {kind}, {pointer}")
            build.effect(f"store {kind} 0.0, {pointer}")
        elif x.stored and x.operation in ("", "xchg"):
            left = seed or Value(kind, "0.0")
            yield x.stored, build.value(f"atomicrmw xchg {pointer}, {left} monotonic")
        elif x.stored:
            if seed:
                raise NoDerivative("it uses the value that an atomic operation returns")
            found = build.value(f"load {kind}, {pointer}")
            yield x.stored, build.value(f"fneg {kind} {found}") if x.operation == "fsub" else found
        elif seed and is_private:
            total = build.value(f"fadd contract {seed}, {build.value(f'load {kind}, {pointer}')}")
            build.effect(f"store {kind} {total}, {pointer}")
        elif seed:
            build.value(f"atomicrmw fadd {pointer}, {seed} monotonic")

    def _branch(self, branch: If, build: Builder) -> None:
        seeds = [(x, self._take(build, x)) for x in branch.results]
        reverse, before, arms = If(branch.condition, [], []), self._cotangents, []
        for side, arm in enumerate(reverse.regions):
            self._cotangents = dict(before)
            for x, seed in seeds:
                self._add(Builder(self._kernel, arm), x.operands[side], seed)
            self.region(branch.regions[side], arm)
            arms.append(self._cotangents)
        self._cotangents = before
        for name, (kind, _) in (arms[0] | arms[1]).items():
            one, other = (arm.get(name, Value(kind, zero(kind))).name for arm in arms)
            if one != other:
                reverse.results.append(merged := phi(build.fresh(), kind, one, other))
                self._label(one := merged.name, name)
            before[name] = Value(kind, one)
        build.region.append(reverse)

    def _loop(self, loop: Loop, build: Builder) -> None:
        reverse = Loop(build.fresh(), [], is_reversed=True)
        self.mirrored[reverse], inner = loop, Builder(self._kernel, reverse.body)
        compare_with_final_extremes(loop, self._linear, build)
        count = self._only_the_last_choice(loop, build)
        reverse.count, reverse.again = count or _trip_count(self._kernel, loop), count and "false"
        last: dict[str, Value] = {}  # the cotangents of the last iteration's values
        for x in loop.results:
            if seed := self._take(build, x):
                if earlier := last.get(name := x.operands[0].name):
                    seed = Value(x.type, build.value(f"fadd contract {earlier}, {seed.name}"))
                last[name] = seed
        inside, is_long = defined_in([loop]), _is_long_sum(loop)
        used = (name for x in instructions(loop.body) if x in self._linear for name in x.uses)
        passed_on = [x.operands[-1].name for x in (*loop.carried, *loop.results)]
        outer = [
            n for n in dict.fromkeys([*used, *passed_on]) if n in self._types and n not in inside
        ]
        totals, widened, summed_as = {}, {}, "float" if self.sums_in_blocks else "double"
        for name in outer:
            kind = self._types[name]
            start = self._cotangents.get(name, Value(kind, zero(kind)))
            if is_long and start.type == "float":
                widened[name], start = self._cotangents.get(name), Value(summed_as, "0.0")
            totals[name] = start, build.fresh()
            self._label(totals[name][1], name)
            self._cotangents[name] = Value(start.type, totals[name][1])
        carried = []
        for x in (x for x in loop.carried if x in self._linear):
            start = last.pop(x.operands[1].name, Value(x.type, zero(x.type)))
            carried.append((x, start, own := build.fresh()))
            self._label(own, x.name)
            self._add(inner, x.operands[1], Value(x.type, own))
        for name, seed in last.items():  # only the first reversed iteration has it
            reverse.carried.append(
                once := phi(build.fresh(), seed.type, seed.name, zero(seed.type))
            )
            self._add(inner, Value(seed.type, name), Value(seed.type, once.name))
        self.region(loop.body, reverse.body)

        def carry(own: str, start: Value, end: Value | None) -> Value:
            later = end.name if end else zero(start.type)
            reverse.carried.append(phi(own, start.type, start.name, later))
            reverse.results.append(result := phi(build.fresh(), start.type, later))
            return Value(start.type, result.name)

        initial = [(x, carry(own, start, self._take(inner, x))) for x, start, own in carried]
        blocks = {name: build.fresh() for name in widened if self.sums_in_blocks}
        ends = self._flush(reverse, blocks) if blocks else {}
        wide = {
            name: carry(own, Value("double", "0.0"), ends[name]) for name, own in blocks.items()
        }
        for name, (start, own) in totals.items():
            self._cotangents[name] = carry(own, start, self._cotangents[name])
        build.region.append(reverse)
        for name, earlier in widened.items():
            if name in wide:
                self._add(build, Value("float", name), _converted(build, wide[name], "float"))
            self._cotangents[name] = _converted(build, self._cotangents[name], "float")
            self._add(build, Value("float", name), earlier)
        for x, cotangent in initial:
            self._add(build, x.operands[0], cotangent)

    def _flush(self, reverse: Loop, totals: Mapping[str, str]) -> dict[str, Value]:
        """Now and then, these tangents' cotangents move to their float64 `totals`. Gives those."""
        build, ends = Builder(self._kernel, reverse.body), {}
        every = 1 if any(isinstance(node, Loop) for node in walk(reverse.body)) else _BLOCK
        place = build.value(f"and i64 {reverse.index}, {every - 1}")
        branch = If(build.value(f"icmp eq i64 {place}, {every - 1}"), [], [])
        arm = Builder(self._kernel, branch.then)
        for name, total in totals.items():
            part = self._cotangents[name]
            more = arm.value(f"fadd {_converted(arm, part, 'double')}, {total}")
            wide = phi(build.fresh(), "double", more, total)
            branch.results += [wide, narrow := phi(build.fresh(), "float", "0.0", part.name)]
            ends[name], self._cotangents[name] = (
                Value("double", wide.name),
                Value("float", narrow.name),
            )
        reverse.body.append(branch)
        return ends

    def _only_the_last_choice(self, loop: Loop, build: Builder) -> str:
        """A running minimum, like any tangent that a loop either keeps or replaces, depends on just
        the last iteration that replaced it. So the forward sweep notes that iteration's index, and
        no condition is saved. If nothing else in the loop is linear, only that iteration need be
        reversed: the result is then its index plus 1."""
        known = {x.name: x for x in loop.body if isinstance(x, Instruction)}
        uses = [name for x in instructions(loop.body) for name in x.uses]
        uses += [x.operands[1].name for x in loop.carried]
        carried, leaving = [x for x in loop.carried if x in self._linear], loop.results
        choices: dict[tuple[str, int], list[Instruction]] = {}
        for x in carried:
            choice = known.get(x.operands[1].name)
            if not choice or choice.opcode != "select" or choice.operands[0].type != "i1":
                continue
            is_private = uses.count(x.name) == uses.count(choice.name) == 1
            if is_private and x.name in choice.uses and all(x.name not in y.uses for y in leaving):
                kept = 1 if choice.operands[1].name == x.name else 2
                choices.setdefault((choice.operands[0].name, kept), []).append(choice)
        forward, found = Builder(self._kernel, loop.body), ""
        for (condition, kept), selects in choices.items():
            found = note_last(loop, condition, kept == 2, build, -1)
            # It reads the loop's own result, so only the reverse sweep can compute it.
            test = forward.value(f"icmp {'ne' if kept == 1 else 'eq'} i64 {loop.index}, {found}")
            for x in selects:
                self._linear.add(changed := x.with_operand(0, test))
                loop.body[loop.body.index(x)] = changed
        chosen = {x.name for selects in choices.values() for x in selects}
        results = {x.operands[0].name for x in leaving if x in self._linear}
        has_effects = any(
            (x in self._linear and (x.stored or not x.name)) or x.callee in _SYNCHRONISING
            for x in instructions(loop.body)
        )
        is_all = len(choices) == 1 and len(chosen) == len(carried) and results <= chosen
        if not is_all or has_effects or self._has_tiles:  # whose elements each have their own
            return ""
        index = build.value(f"call i64 @llvm.smax.i64(i64 {found}, i64 0)")
        return build.value(f"add i64 {index}, 1")


_SYNCHRONISING = {BARRIER, SYNCWARP, *REDUCTIONS, *SHUFFLES.values(), *UNSHUFFLES.values()}


def _trip_count(kernel: Kernel, loop: Loop) -> str:
    if loop.count:
        return loop.count
    done = Builder(kernel, loop.body).value(f"add nuw nsw i64 {loop.index}, 1")
    loop.results.append(count := phi(kernel.fresh(), "i64", done))
    return count.name


def _is_long_sum(loop: Loop) -> bool:
    """Whether the cotangent of a float32 from outside the loop must be summed in float64. A loop
    that stores no float is a float32 sum of that length itself."""
    nodes = [*walk(loop.body)]
    is_short = (integer_of(loop.count) or _SHORT + 1) <= _SHORT
    if is_short and not any(isinstance(node, Loop) for node in nodes):
        return False
    return any(isinstance(x, Instruction) and x.stored and x.type == "float" for x in nodes)


def _converted(build: Builder, x: Value, kind: str) -> Value:
    """Between float32 and float64."""
    if x.type == kind:
        return x
    return Value(kind, build.value(f"{'fpext' if kind == 'double' else 'fptrunc'} {x} to {kind}"))


def _vector_terms(x: Instruction, seed: Value, build: Builder) -> Iterator[tuple[Value, str]]:
    vector, *_, index = x.operands
    length, lane = sequence_parts(vector.type) or (0, "")
    empty = f"{vector.type} zeroinitializer"
    if x.opcode == "extractelement":
        yield vector, build.value(f"insertelement {empty}, {seed}, {index}")
    elif x.opcode == "insertelement":
        yield vector, build.value(f"insertelement {seed}, {lane} 0.0, {index}")
        yield x.operands[1], build.value(f"extractelement {seed}, {index}")
    else:
        count = (sequence_parts(x.type) or (0, ""))[0]
        mask = split(index.name[1:-1]) if index.name[0] == "<" else ["i32 0"] * count
        for at, chosen in enumerate(integer_of(item.split()[1]) for item in mask):
            if chosen is not None:
                term = build.value(f"extractelement {seed}, i32 {at}")
                placed = f"insertelement {empty}, {lane} {term}, i32 {chosen % length}"
                yield x.operands[chosen // length], build.value(placed)
