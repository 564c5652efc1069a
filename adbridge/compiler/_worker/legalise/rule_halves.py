"""The functions in `rules=`, for arrays of halves that the kernel's derivative holds in 32 bits.

include/rules.h marks each pointer to halves that a rule gets. The rule still computes in 16 bits,
but what it adds to a derivative is added in float32.
"""

from __future__ import annotations

from ..._abi.dtypes import WIDER
from ..._abi.refusals import NoDerivative
from ..intrinsics.table import call, primitive_of
from ..ir import cfg
from ..ir.function import Function, Line
from ..ir.nodes import Instruction, Value
from ..ir.positions import message_prefix
from ..thread import Thread

VALUES, DERIVATIVES = "adbridge_half_values", "adbridge_half_derivatives"
"""Each returns the pointer that it is given."""
_PASSED_ON = "getelementptr", "phi", "select"


def widen_halves_in_rules(thread: Thread) -> None:
    functions = [thread.module.functions[name] for name in thread.rule_functions]
    marked = [f for f in functions if not f.callees().isdisjoint([VALUES, DERIVATIVES])]
    reached, wide = thread.objects().in_rules, thread.activity.wide_objects
    # What is cast on its way to a rule might be taken for halves on one side only.
    shared = thread.function.parameter_names[len(thread.instance.args) :]
    untyped = {name for name, x in zip(shared, thread.shared, strict=False) if x.bytes is None}
    untyped |= {name for name in reached if name[0] == "@"}
    if bool(marked) != bool(reached & wide) or (marked and reached & untyped - wide):
        raise NoDerivative(
            "a function in rules= gets 16-bit floats in a constant table, in a struct or under "
            "another type. Pass it a pointer to the kernel's own halves, or floats"
        )
    for function in marked:
        _widen(thread, function)


def _widen(thread: Thread, function: Function) -> None:
    users, known = function.users(), function.definitions()

    def reached_from(mark: str) -> set[str]:
        roots = (x.name for x in function if x.callee == mark)
        return cfg.closure(roots, lambda n: (x.name for x in users[n] if x.opcode in _PASSED_ON))

    derivatives = reached_from(DERIVATIVES)
    pointers = reached_from(VALUES) | derivatives
    loads = {x.name for x in function if x.opcode == "load" and x.address in pointers}

    def unrounded(value: Value) -> Value | None:
        narrowed = known.get(value.name)
        if not narrowed or narrowed.opcode != "fptrunc":
            return None
        rounded = known.get(narrowed.operands[0].name)
        is_ours = rounded and primitive_of(rounded) == f"round_to_{value.type}"
        return rounded.operands[0] if rounded and is_ours and rounded.type == "float" else None

    def widened(x: Instruction) -> list[Line] | None:
        if x.callee in (VALUES, DERIVATIVES):
            return [f"{x.name} = getelementptr i8, {x.operands[0]}, i64 0"]
        if x.opcode == "fpext" and x.operands[0].name in loads and x.type == "float":
            return [f"{x.name} = {call('identity', [Value('float', f'{x.uses[0]}.wide')])}"]
        if pointers.isdisjoint(x.uses) or x.opcode == "icmp":
            return None
        if x.opcode == "getelementptr":
            halfway = x.but(name=function.fresh(), flags=())  # the offset is added twice
            return [halfway, x.but(flags=()).with_operand(0, halfway.name)]
        if x.opcode in _PASSED_ON and all(
            v.name in pointers for v in x.operands if v.type == "ptr"
        ):
            return None
        if x.address not in pointers or x.type not in WIDER:
            raise NoDerivative(
                f"{message_prefix(thread.module, x)}a function in rules= handles 16-bit floats as "
                "bytes, or keeps a pointer to them. Index them under their own type"
            )
        lines: list[Line] = []
        y = x.but(name=x.name and f"{x.name}.wide", type="float", options=("align 4",), metadata={})
        if x.stored:
            value = unrounded(x.stored) if x.address in derivatives else None
            if value is None:
                value = Value("float", function.fresh())
                lines.append(f"{value.name} = fpext {x.stored} to float")
            y = y.but(operands=tuple(value if v is x.stored else v for v in x.operands))
        return [*lines, y, *[f"{x.name} = fptrunc float {y.name} to {x.type}"] * bool(x.name)]

    function.rewrite(widened)
