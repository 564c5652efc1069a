"""How a thread adds to gradients, starting from the GPU's form, in which every sum is atomic.

A float32 sum of millions of terms stalls. So a launch may give a gradient as float64;
_runtime/sums.py decides, from what is found here. On the CPU it then *tags* the gradient, by
setting the lowest bit of its address. A tagged cotangent is one that must only be read.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection

from ..._abi.jobs import Instance, LongSum
from ..analysis.objects import UNKNOWN, Objects, accesses
from ..intrinsics.threads import OWN_IDS, THREAD_ID
from ..ir import cfg, parser
from ..ir.cfg import closure
from ..ir.function import Function, Line
from ..ir.nodes import Instruction
from ..ir.syntax import words_in
from ..ir.types import number_of
from ..thread import Thread


def is_sum(x: Instruction) -> bool:
    return x.opcode == "atomicrmw" and x.operation in ("fadd", "fsub")


def is_sum_or_exchange(x: Instruction) -> bool:
    return is_sum(x) or (x.opcode == "atomicrmw" and x.operation == "xchg")


def takes_cotangent(x: Instruction) -> bool:
    """Whether it reads one, and leaves zero."""
    return x.operation == "xchg" and number_of(x.operands[1].name) == 0


def without_atomic(x: Instruction, fresh: str) -> list[str]:
    """A sum or an exchange, as a load and a store."""
    pointer, term = x.operands
    lines = [f"{x.name} = load {x.type}, {pointer}"]
    if x.operation == "xchg":
        return [*lines, f"store {term}, {pointer}"]
    lines.append(f"{fresh} = {x.operation} contract {x.type} {x.name}, {term.name}")
    return [*lines, f"store {x.type} {fresh}, {pointer}"]


def gradient_slots(instance: Instance) -> list[int]:
    """The adjoints of the pure inputs. They are only added to."""
    adjoints = filter(instance.slots.is_adjoint, range(instance.slots.count))
    return [slot for slot in adjoints if not instance.arg_at(slot).is_output]


def simple_atomics(thread: Thread) -> dict[Instruction, int]:
    """The sums and exchanges that go to one adjoint, each with its slot."""
    function, slots = thread.function, thread.instance.slots
    objects, users, names = Objects(function), function.users(), function.parameter_names
    adjoints = {names[slot]: slot for slot in range(slots.count) if slots.is_adjoint(slot)}
    return {
        x: adjoints[min(reached)]
        for x in function
        if is_sum_or_exchange(x) and x.type in ("float", "double")
        if not (is_sum(x) and users[x.name])
        if len(reached := objects(x.operands[0].name)) == 1 and reached <= adjoints.keys()
    }


def slots_by_use(thread: Thread) -> tuple[frozenset[int], frozenset[int]]:
    """The adjoints that are only added to, and those that are only exchanged."""
    function, objects, marked = thread.function, Objects(thread.function), simple_atomics(thread)
    if thread.activity.needs_runtime_activity or not objects.is_complete():
        return frozenset(), frozenset()
    other = {
        o for x in function if x not in marked for a in accesses(x) for o in objects(a.pointer)
    }
    added, exchanged = (
        frozenset(slot for x, slot in marked.items() if is_sum(x) is sums) for sums in (True, False)
    )
    unclear = {slot for slot, name in enumerate(function.parameter_names) if name in other}
    return added - exchanged - unclear, exchanged - added - unclear


def read_only_names(thread: Thread) -> set[str]:
    """The cotangents that a launch on the CPU may tag."""
    slots, names = slots_by_use(thread)[1], thread.function.parameter_names
    return {names[slot] for slot in slots if not thread.instance.arg_at(slot).is_input}


def spare_tagged_cotangents(thread: Thread) -> None:
    """The zero that would follow the read goes to a local variable instead."""
    function, objects, arrays = thread.function, Objects(thread.function), read_only_names(thread)
    spare = function.fresh()

    def spared(x: Instruction) -> list[Line] | None:
        if x.operation != "xchg" or not (found := objects.touched(x) & arrays):
            return None
        t, (pointer, zero) = function.fresh(), x.operands
        return [
            f"{t}.start = ptrtoint ptr {min(found)} to i64",
            f"{t}.tag = trunc i64 {t}.start to i1",
            f"{t}.back = sext i1 {t}.tag to i64",
            f"{t}.at = getelementptr i8, {pointer}, i64 {t}.back",
            f"{x.name} = load {x.type}, ptr {t}.at",
            f"{t}.to = select i1 {t}.tag, ptr {spare}, ptr {t}.at",
            f"store {zero}, ptr {t}.to",
        ]

    function.rewrite(spared)
    function.entry.insert(0, parser.instruction(f"{spare} = alloca i64"))


def note_doubles(thread: Thread) -> None:
    """Before any pass brings in float64 of its own."""
    types = (
        kind for x in thread.function for kind in (x.type, x.element, *(v.type for v in x.operands))
    )
    thread.has_doubles = bool(thread.rules) or any("double" in words_in(t) for t in set(types))


def find_long_sums(thread: Thread) -> None:
    """The float32 gradients that are only added to, each with why its terms may be many."""
    function, names = thread.function, thread.function.parameter_names
    gradients = {names[slot]: slot for slot in gradient_slots(thread.instance)}
    if not gradients:
        return
    objects, known = Objects(function), function.definitions()
    looping = cfg.looping_blocks(function)
    reasons: dict[str, list[tuple[bool, bool, bool]]] = defaultdict(list)
    other: set[str] = set()
    for block, code in function.blocks.items():
        for x, access in [(y, a) for y in code for a in accesses(y)]:
            reached = objects(access.pointer)
            if not (is_sum(x) and x.type == "float" and len(reached) == 1):
                other |= reached
                continue
            used = closure([access.pointer], lambda n: known[n].uses if n in known else [])
            inputs = [known[name] for name in used if name in known]
            ids = {y.operands[0].name for y in inputs if y.callee == THREAD_ID}
            # A C scalar is loaded from its parameter's own address.
            is_indirect = any(y.address in known for y in inputs if y.opcode == "load")
            is_taped = any(y.opcode == "alloca" or y.callee == "malloc" for y in inputs)
            is_uniform = not (ids & OWN_IDS or is_taped)
            reasons[min(reached)].append((is_uniform, is_indirect, block in looping))
    thread.long_sums = tuple(
        LongSum(gradients[name], *map(any, zip(*found, strict=True)))
        for name, found in reasons.items()
        if name in gradients and name not in other
    )


def long_sum_names(thread: Thread) -> list[str]:
    return [thread.function.parameters[one.slot].name for one in thread.long_sums]


def check_tags_in_place(thread: Thread) -> None:
    """Each sum tests its gradient's tag."""
    _check_each_tag(thread.function, long_sum_names(thread))


def check_tags_once(thread: Thread) -> None:
    """As `check_tags_in_place`; but a launch that tags nothing runs a copy that tests nothing.
    Unless the kernel has doubles of its own, that copy keeps its running totals in float32 too."""
    function, gradients = thread.function, long_sum_names(thread)
    if not gradients:
        return
    mixed, plain = (function.copy(f"{thread.entry}.{label}") for label in ("mixed", "plain"))
    _check_each_tag(mixed, gradients)
    if not thread.has_doubles:
        plain.rewrite(_in_float32)
    given = ", ".join(f"ptr {name}" for name in function.parameter_names)
    lines, tagged = [f"define void @{thread.entry}({given}) {{", "start:"], "false"
    for n, array in enumerate(gradients):
        lines += [
            f"%address{n} = ptrtoint ptr {array} to i64",
            f"%tag{n} = trunc i64 %address{n} to i1",
        ]
        lines.append(f"%some{n} = or i1 %tag{n}, {tagged}")
        tagged = f"%some{n}"
    lines.append(f"br i1 {tagged}, label %mixed, label %plain")
    for label, copy in ("mixed", mixed), ("plain", plain):
        lines += [f"{label}:", f"call void @{copy.name}({given})", "ret void"]
        thread.module.functions[copy.name] = copy
    thread.module.add("\n".join([*lines, "}"]))


def has_wide_totals(thread: Thread) -> bool:
    """Whether it keeps running totals in float64, which only a launch with a long sum needs."""
    has_any = any("double" in words_in(x.type) for x in thread.function)
    return has_any and bool(thread.long_sums) and not thread.has_doubles


def narrow_totals(thread: Thread) -> None:
    thread.function.rewrite(_in_float32)


def _in_float32(x: Instruction) -> list[Line]:
    y = x.with_words(lambda word: "float" if word == "double" else word)
    if y is not x and y.opcode in ("fpext", "fptrunc") and y.operands[0].type == y.type:
        return [y.but(opcode="bitcast", flags=())]
    if y is not x and y.callee:
        return [y.but(callee=y.callee.replace("f64", "f32"))]
    return [y]


def _check_each_tag(function: Function, gradients: Collection[str]) -> None:
    objects = Objects(function)

    def either(x: Instruction) -> list[Line] | None:
        if not is_sum(x) or not (found := objects(x.operands[0].name) & set(gradients)):
            return None
        t, (pointer, term), (array,) = function.fresh(), x.operands, found
        return [
            f"{t}.start = ptrtoint ptr {array} to i64",
            f"{t}.tag = trunc i64 {t}.start to i1",
            f"br i1 {t}.tag, label {t}.wide, label {t}.narrow",
            f"{t}.wide:",
            f"{t}.address = ptrtoint {pointer} to i64",
            f"{t}.offset = sub i64 {t}.address, {t}.start",
            f"{t}.more = sub i64 {t}.offset, 1",
            f"{t}.at = getelementptr i8, {pointer}, i64 {t}.more",
            f"{t}.term = fpext {term} to double",
            f"{t}.old = atomicrmw {x.operation} ptr {t}.at, double {t}.term monotonic",
            f"br label {t}.done",
            f"{t}.narrow:",
            x,
            f"br label {t}.done",
            f"{t}.done:",
        ]

    function.rewrite(either)


def is_contended(thread: Thread, slot: int) -> bool:
    """Whether several cores may come to one element of an output's adjoint. A cooperative pullback
    has only one, as any block may read any element, and atomics would cost more than cores gain."""
    if thread.is_cooperative:
        return False
    arg, place = (
        thread.instance.arg_at(slot),
        thread.argument_place(slot % len(thread.instance.args)),
    )
    return arg.is_output and (arg.is_input or place in thread.guards.contended)


def drop_private_atomics(thread: Thread) -> None:
    """On the CPU, plain loads and stores do for an adjoint: each core has its own copy of an
    input's, and one block comes to each element of an output's. An inout's is both read and added
    to, so it keeps its atomics, as do the kernel's own arrays."""
    instance = thread.instance
    contended = {
        name
        for slot, name in enumerate(thread.function.parameter_names[: instance.slots.count])
        if not instance.slots.is_adjoint(slot) or is_contended(thread, slot)
    }
    for function in thread.module.definitions():
        _without_atomics(function, contended)


def _without_atomics(function: Function, contended: Collection[str]) -> None:
    objects = Objects(function)

    def plain(x: Instruction) -> list[str] | None:
        if not is_sum_or_exchange(x) or objects(x.operands[0].name) & {*contended, UNKNOWN}:
            return None
        return without_atomic(x, function.fresh())

    function.rewrite(plain)
