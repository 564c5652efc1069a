"""One step of Enzyme. Its result has the GPU's form: threads add to a gradient atomically."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence

from ...._abi.dtypes import FLOATS, WIDER
from ...._abi.refusals import NoDerivative, enzyme_reasons
from ...analysis.objects import Objects
from ...intrinsics import formulas, shuffles
from ...intrinsics.table import call, primitive_of
from ...intrinsics.threads import FLOAT_SHUFFLES
from ...ir.function import Line
from ...ir.module import Module
from ...ir.nodes import Instruction, Parameter, Value
from ...ir.types import is_integer, is_scalar, number_of
from ...thread import KEEP_SIMPLE, Thread
from ...toolchain.clang import enzyme
from .step import ZERO, Step


def register_user_rules(thread: Thread) -> None:
    for number, rule in enumerate(thread.rules):
        kind = {2: "derivative", 3: "gradient"}[len(rule)]
        entries = ", ".join(f'ptr @"{part}"' for part in rule)
        thread.module.add(
            f"@__enzyme_register_{kind}_{number} = global [{len(rule)} x ptr] [{entries}]"
        )


def add_active_zeros(step: Step) -> None:
    step.function.parameters += [Parameter(kind, f"{ZERO}{kind}") for kind in FLOATS]


def hide_addresses(step: Step) -> None:
    """Enzyme's own trip counts may subtract addresses, which a next step would take as active."""
    hide = step.thread.opaque.hide
    step.function.rewrite(lambda x: [hide(x)] if x.opcode.startswith("ptrto") else None)


def annotate_types(step: Step) -> None:
    """Tell Enzyme what each access moves, which is what its type says. It reads that from alias
    tags; each type has a root of its own, so the tags say nothing about aliasing."""

    objects, stored = Objects(step.function), defaultdict(set)
    for x in step.function:
        for name in objects.touched(x) if x.opcode == "store" else ():
            stored[name].add(x.type)

    def tagged(x: Instruction) -> list[Line] | None:
        moved = x.type if x.opcode in ("load", "store") else ""
        if x.intrinsic == "memcpy" and step.number:  # an earlier step's tape, which grows
            kinds = {kind for name in objects.touched(x) for kind in stored[name]}
            moved = kinds.pop() if len(kinds) == 1 and objects.is_complete() else ""
        # Zero bits fit any type; Enzyme clears a struct's shadow with them, field by field.
        if not (moved and is_scalar(moved)) or moved in WIDER or x.operands[0].name == "0":
            return [x.but(metadata={})] if x.metadata else None
        name = "int" if is_integer(moved) else "any pointer" if moved == "ptr" else moved
        kind = f'!{{!"{name}", !{{!"root of {name}"}}, i64 0}}'
        return [x.but(metadata={"tbaa": f"!{{{kind}, {kind}, i64 0}}"})]

    step.function.rewrite(tagged)
    step.function.reset_attributes(KEEP_SIMPLE, [*_parameter_attributes(step)])


def _parameter_attributes(step: Step) -> Iterator[str]:
    """With `noalias`, Enzyme need not tape what it can load again."""
    thread, activity = step.thread, step.thread.activity
    for number in range(2**step.number):
        noalias = thread.noalias(number) + [False] * len(thread.shared)
        noalias += [True] * (len(activity.is_active) - len(noalias))  # the state of its rounds
        for unaliased, kind, on in zip(
            noalias, activity.float_types, activity.is_active, strict=True
        ):
            typed = f'"enzyme_type"="{{[-1]:Pointer, [-1,-1]:Float@{kind}}}"' if kind and on else ""
            yield f"{'noalias' * unaliased} {typed}".strip()


def settle_activity(step: Step) -> None:
    """Enzyme mishandles a rule of which only some operands are active. So a call of a primitive is
    either marked inactive, or an active zero is added to each of its operands.
    The optimiser removes those sums later."""
    function, active = step.function, step.active

    def settled(x: Instruction) -> Sequence[Line] | None:
        if x.callee in FLOAT_SHUFFLES:
            if x.name not in active:
                return [x.but(attributes=('"enzyme_inactive"',))]
            # Even a constant: the lane that reads it may be at another call, with a derivative.
            value = function.fresh()
            return [f"{value} = fadd {x.operands[1]}, {ZERO}{x.type}", x.with_operand(1, value)]
        if not (name := primitive_of(x)):
            return None
        if x.name not in active:
            return [f'{x.name} = {call(name, x.operands)} "enzyme_inactive"']
        given = [Value(x.type, function.fresh()) for _ in x.operands]
        lines = []
        for new, old in zip(given, x.operands, strict=True):
            if math.isnan(number_of(old.name) or 0):  # the sum would be folded to it
                lines.append(f"{new.name}.nan = {call('sign', [old])}")
                old = Value(old.type, f"{new.name}.nan")
            lines.append(f"{new.name} = fadd {old}, {ZERO}{x.type}")
        return [*lines, f"{x.name} = {call(name, given)}"]

    function.rewrite(settled)


def run_enzyme(step: Step) -> None:
    """The thread's entry becomes the derivative."""
    thread, module = step.thread, step.module
    thread.opaque.redeclare(module)
    if rules := formulas.declare_rules(module) + shuffles.declare_rules(module):
        # The linker would drop a function that only metadata names.
        listed = f"[{len(rules)} x ptr] [{', '.join(f'ptr @{rule}' for rule in rules)}]"
        module.add(f'@llvm.compiler.used = appending global {listed}, section "llvm.metadata"')
    name = f"adbridge_step{step.number}"
    module.add(_request(step, name))
    text, printed = enzyme(str(module), thread.stages.folder)
    if not text:
        raise NoDerivative(enzyme_reasons(printed))
    thread.module, thread.entry = Module(text), name


def inline_rules(step: Step) -> None:
    formulas.define_rules(step.module)
    shuffles.define_rules(step.module)
    step.thread.inline([step.thread.entry], "sroa", "aggressive_dce")
    step.thread.opaque.redeclare(step.module)


def reveal_opaque(thread: Thread) -> None:
    thread.opaque.define(thread.module)


def _activity_of(thread: Thread, position: int) -> str:
    """In Enzyme's words. With "noneed", it leaves out the stores to an output that nobody reads."""
    activity, args = thread.activity, thread.instance.args
    if not activity.is_active[position]:
        return "enzyme_const"
    is_unread = position < len(args) and args[position].is_output and position not in activity.read
    unneeded = (
        is_unread and thread.instance.steps == ("vjp",) and not activity.needs_runtime_activity
    )
    return "enzyme_dupnoneed" if unneeded else "enzyme_dup"


def _request(step: Step, name: str) -> str:
    """A function that asks Enzyme for the derivative of the thread's."""
    thread = step.thread
    activities = [_activity_of(thread, i) for i in range(len(thread.activity.is_active))]
    count = len(activities) << step.number
    given = ['metadata !"enzyme_runtime_activity"'] * thread.activity.needs_runtime_activity
    for i, activity in enumerate(activities * 2**step.number):
        given += [f'metadata !"{activity}"', f"ptr %p{i}"]
        given += [] if activity == "enzyme_const" else [f"ptr %p{count + i}"]
    for kind in FLOATS:
        zero = f"{kind} -0.0"
        given += [zero] if step.is_reverse else ['metadata !"enzyme_dup"', zero, zero]
    mode = "__enzyme_autodiff" if step.is_reverse else "__enzyme_fwddiff"
    return f"""
declare void @{mode}(...)
@llvm.used = appending global [1 x ptr] [ptr @{name}], section "llvm.metadata"
define void @{name}({", ".join(f"ptr %p{i}" for i in range(2 * count))}) {{
  call void (...) @{mode}(ptr @{thread.entry}, {", ".join(given)})
  ret void
}}
"""
