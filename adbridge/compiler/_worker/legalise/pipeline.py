"""Runs the passes on an optimised thread, and refuses what they cannot make safe."""

from __future__ import annotations

import re
from dataclasses import dataclass, field
from typing import Any

from .. import NoDerivative, ir, ssa
from ..body import NAME, Body
from . import control, halves, moves
from .objects import Objects, scalars_of
from .verify import Verifier

_HINTS = "llvm.lifetime", "llvm.assume", "llvm.experimental.noalias", "llvm.stack", "llvm.dbg"
_FLOATS = {"float16": "half", "float32": "float", "float64": "double"}


@dataclass
class Legal:
    """What Enzyme and the launch need to know about a legalised body. Numbers are parameters'."""

    active: list[bool] = field(default_factory=list)
    """Which have a shadow."""
    floats: list[str | None] = field(default_factory=list)
    """The type of each that holds nothing but floats."""
    read: set[int] = field(default_factory=set)
    widened: list[int] = field(default_factory=list)
    """Those whose halves are held in 32 bits."""
    runtime_activity: bool = False
    """Whether a pointer is chosen at run time between memory with a shadow and memory without.
    Enzyme then takes a shadow at its array's own address to mean that there is none."""
    dropped: list[str] = field(default_factory=list)
    """The `nondiff` outputs that carry a derivative from one part of the kernel to another."""


def legalise(body: Body, job: dict[str, Any]) -> Legal:
    """Changes the body's text, and the sizes of its shared variables."""
    leaves, text = job["leaves"], ir.transform(body.text, "lower_switch")
    function, source = ssa.functions(text)[NAME], ssa.Source(text)
    parameters, rules = function.parameters, body.roots[1:]
    function.rewrite(_without_hints)
    control.drop_endless(function)
    moves.restore_pointers(function)
    declared = _declared(function, body, leaves, text)
    moves.retype(Objects(function, rules), declared)

    objects = Objects(function, rules)
    sources = {name for name, leaf in zip(parameters, leaves, strict=False) if leaf["varies"]}
    verifier, legal = Verifier(objects, declared, sources, rules), Legal()
    for x, problem in verifier.problems():
        raise NoDerivative(source.first_place(x, *verifier.users.get(x.name, [])) + problem)
    read = objects.read()
    legal.dropped = _dropped(verifier, leaves, source)
    legal.read = {i for i, name in enumerate(parameters) if name in read}
    shared = [name for name in parameters[len(leaves) :] if name in verifier.active]
    legal.active = [name in sources or name in shared for name in parameters]
    constant = any(
        leaf["dtype"] in _FLOATS and leaf["pointer"] and not leaf["varies"] for leaf in leaves
    )
    legal.runtime_activity = (bool(rules) and constant) or any(
        found & verifier.active and not found <= {*sources, *shared} for found in objects.choices()
    )
    wide = _to_widen(objects, declared, verifier)
    legal.widened = [i for i, name in enumerate(parameters) if name in wide]
    for name, variable in zip(parameters[len(leaves) :], body.shared, strict=True):
        variable.bytes = variable.bytes and variable.bytes * (1 + (name in wide))
    for name in parameters:
        kind, *others = declared.get(name) or [""]
        kind = "float" if kind == "half" and name in wide else kind
        legal.floats.append(kind if kind in ssa.FLOATS and not others else None)

    hidden = {str(x): verifier.hiding(x) for x in function}
    if wide or not any("half" in verifier.floats[name] for name in objects.in_rules):
        halves.widen(objects, wide)
    function.rewrite(
        lambda x: None if (how := hidden.get(str(x))) is None else [body.opaque.hide(x, how)]
    )
    text = ir.replace(text, NAME, str(function))
    body.text = _structured(body.declare(text))
    text = ir.transform(body.text, "loop_simplify", "lcssa")
    function = ssa.functions(text)[NAME]
    control.hide_exit_tests(function, body.opaque)
    if "vjp" in job["steps"]:
        control.keep_results(function, body.opaque)
        moves.blur_stores(Objects(function, rules), body.opaque)
        moves.admit_aliases(Objects(function, rules), body.opaque)
    body.text = body.declare(ir.replace(text, NAME, str(function)))
    return legal


def _dropped(verifier: Verifier, leaves: list[dict[str, Any]], source: ssa.Source) -> list[str]:
    """The outputs with no shadow in which active floats are stored, and that are read again."""
    objects = verifier.objects
    found: dict[str, tuple[ssa.Instruction, dict[str, Any]]] = {}
    read = objects.read()
    named = zip(objects.function.parameters, leaves, strict=False)
    plain = {name: leaf for name, leaf in named if name in read and not leaf["varies"]}
    for x in objects.function:
        if x.stored and x.address and x.stored.name in verifier.active:
            found |= {
                plain[name]["name"]: (x, plain[name]) for name in objects(x.address) & plain.keys()
            }
    for name, (x, leaf) in found.items():
        if leaf["dtype"] not in _FLOATS:
            raise NoDerivative(
                f"{source.first_place(x)}it keeps floats in '{name}', an array of integers, which "
                "has no derivative. Make that a float array"
            )
    return sorted(found)


def _without_hints(x: ssa.Instruction) -> list[str] | None:
    if x.callee.startswith(_HINTS):
        return []
    if x.opcode == "unreachable":
        return ["ret void"]
    return None


def _declared(
    function: ssa.Function, body: Body, leaves: list[dict[str, Any]], text: str
) -> dict[str, set[str]]:
    """The scalar types of each object that has a declaration to go by."""
    kinds = [{_FLOATS.get(leaf["dtype"], "integer")} for leaf in leaves]
    found = dict(zip(function.parameters, kinds + [v.scalars for v in body.shared], strict=True))
    found |= {x.name: scalars_of(x.type, text) for x in function if x.opcode == "alloca"}
    for name, rest in re.findall(rf"^({ir.NAME}) = [\w ]*constant (.*)", text, re.M):
        found[name] = scalars_of(ssa.typed(rest).type, text)
    return {name: scalars for name, scalars in found.items() if scalars}


def _to_widen(objects: Objects, declared: dict[str, set[str]], verifier: Verifier) -> set[str]:
    """The objects with halves. None if a rule gets one, as the rule expects 16 bits."""
    wide = {name for name, kinds in verifier.floats.items() if "half" in kinds and name[0] == "%"}
    if wide & objects.in_rules:
        return set()
    wide -= {name for name in wide if declared.get(name) == {"integer"}}
    if any(found & wide and not found <= wide for found in objects.choices()):
        raise NoDerivative(
            "a pointer is chosen between halves and other memory. Choose between the values"
        )
    for x in objects.function:
        pointers = {o for v in x.operands if v.type == "ptr" for o in objects(v.name)}
        whole = (
            ssa.is_integer(x.type)
            and x.address
            and all(declared.get(name) == {"half"} for name in pointers)
        )
        if pointers & wide and (x.opcode.startswith("ptrto") or x.callee or whole):
            raise NoDerivative("it handles an array of halves as bytes. Index it as __half")
    return wide


def _structured(text: str) -> str:
    function = ssa.functions(text)[NAME]
    if not all(control.is_simple(function, loop) for loop in control.loops(function)):
        text = ssa.edit_functions(ir.transform(text, "register_to_memory"), control.structure, NAME)
        text = ir.transform(text, "sroa", "dead_code_elimination")
    return ssa.edit_functions(text, lambda f: f.rewrite(_defined), NAME)


def _defined(x: ssa.Instruction) -> list[ssa.Instruction] | None:
    """Zero for each undefined value: the reverse pass computes with it, though to no effect."""
    if x.opcode == "shufflevector":
        return None
    text = re.sub(r"(?<![\w.%])(undef|poison)\b", "zeroinitializer", x.text)
    return [ssa.Instruction(x.name, x.opcode, text, x.metadata)]
