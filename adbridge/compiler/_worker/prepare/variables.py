"""Variables at file level, other than `__shared__` ones."""

from __future__ import annotations

from ..._abi.refusals import Refusal
from ..analysis.objects import Objects, accesses
from ..ir import parser
from ..ir.nodes import Global, Instruction
from ..thread import Thread

_TAG = "B8adbridge"
"""In the mangled name of a variable that has become a parameter."""
_PLAIN_LINKAGE = {"dso_local", "internal", "linkonce_odr", "unnamed_addr", "local_unnamed_addr"}


def _variable_of(x: Instruction) -> str | None:
    is_ours = x.intrinsic == "threadlocal.address" and _TAG in x.operands[0].name
    return x.operands[0].name if is_ours else None


def localise_variables(thread: Thread) -> None:
    """One that has become a parameter is set by the entry point, so it can be a local there."""
    if not thread.instance.source.variables:
        return
    thread.inline([thread.entry, *thread.rule_functions])
    module, function = thread.module, thread.function
    places = {name: function.fresh() for name in module.globals if _TAG in name}
    function.substitute({x.name: places[name] for x in function if (name := _variable_of(x))})
    lines = (f"{at} = alloca {module.globals[name].type}" for name, at in places.items())
    function.entry[:0] = map(parser.instruction, lines)
    if any(_variable_of(x) for other in module.definitions() for x in other):
        raise Refusal(
            "a function that is recursive or has a rule reads a __constant__ or __device__ "
            "variable. Pass that to it as an argument."
        )


def find_constants(thread: Thread) -> None:
    """A variable with an initialiser is a constant, unless the kernel may write to it."""
    module = thread.module
    mutable = {name for name, variable in module.globals.items() if is_mutable(variable)}
    if not mutable:
        return
    thread.inline([thread.entry, *thread.rule_functions], "sroa")
    for function in thread.module.definitions():
        objects = Objects(function)
        mutable -= {
            o for x in function for a in accesses(x) if a.writes for o in objects(a.pointer)
        }
    for name in mutable & thread.module.globals.keys():
        thread.module.globals[name] = thread.module.globals[name]._replace(kind="constant")


def is_mutable(variable: Global) -> bool:
    is_plain = _PLAIN_LINKAGE.issuperset(variable.qualifiers)
    return variable.kind == "global" and bool(variable.initialiser) and is_plain
