"""Enzyme's part. Each step doubles a function's pointers: all values, then all their shadows."""

from __future__ import annotations

import re
from pathlib import Path
from typing import Any

from . import NoDerivative, ir
from .body import Body
from .toolchain import clang, configure_enzyme

_DECLARATIONS = """
extern "C" {
extern int enzyme_dup, enzyme_dupnoneed, enzyme_const, enzyme_runtime_activity;
void __enzyme_autodiff(void*, ...);
void __enzyme_fwddiff(void*, ...);
}
"""
_TYPES = {
    f"float{bits}": f'"enzyme_type"="{{[-1]:Pointer, [-1,-1]:Float@{name}}}"'
    for bits, name in ((16, "half"), (32, "float"), (64, "double"))
}
_REASON = re.compile(r"(?:[Cc]annot (?:handle|deduce)|No \w+ (?:pass|mode)|Illegal|Mismatched).*")
_INACTIVE = 'nofree "enzyme_inactive" "enzyme_no_escaping_allocation"'


def differentiate(body: Body, job: dict[str, Any], folder: Path, atomic: bool) -> tuple[str, str]:
    """The IR, and the name of the function that has every step applied.

    With `atomic`, threads that run at once may add to the same gradient.
    """
    name, leaves, steps = "adbridge_body", job["leaves"], job["steps"]

    def activity(i: int, leaf: dict[str, Any]) -> str:
        if not leaf["varies"]:
            return "enzyme_const"
        unneeded = steps == ["vjp"] and leaf["written"] and i not in body.read
        return "enzyme_dupnoneed" if unneeded else "enzyme_dup"

    activities = [*(activity(i, leaf) for i, leaf in enumerate(leaves)), "enzyme_dup"]
    # Across a barrier, other threads change the outputs and every shadow.
    alone = [not (body.barriers and leaf["written"]) for leaf in leaves] + [False]
    types = [_TYPES.get(leaf["dtype"], "") if leaf["varies"] else "" for leaf in leaves] + [""]
    text = _declare(body.text, name, alone, types)
    exchange = atomic and "vjp" in steps
    if exchange:
        text = ir.edit(text, name, _mark_stores)
    for number, step in enumerate(steps):
        configure_enzyme()
        inner, name = name, f"adbridge_step{number}"
        alone += [not body.barriers and flag for flag in alone]
        source = _step(inner, name, activities * 2**number, alone, step, job["mixes"])
        text = re.sub(
            r"^declare .*@adbridge_(id|any_working)\(.*", rf"\g<0> {_INACTIVE}", text, flags=re.M
        )
        text, printed = clang(source, folder, text, gpu=atomic)
        if not text:
            reasons = _REASON.findall(printed) or printed.strip().splitlines()[-1:]
            raise NoDerivative(f"Enzyme says: {'; '.join(reasons[:2])[:400]}")
        text = _declare(ir.flatten(text, [name], "sroa"), name, alone, types)
    return ir.edit(text, name, _exchange_marked) if exchange else text, name


def _mark_stores(function: str) -> str:
    """The reverse of a store reads the shadow and zeroes it. Where a warp's threads all store the
    same value, each would read it first, and count the gradient again. `volatile`, which no kernel
    here has of its own, passes on to those two steps, so that they can be found and made one."""
    origins = ir.Origins(function)

    def mark(store: re.Match[str]) -> str:
        local = all(
            name[0] == "%" and not name.startswith("%adbridge.") for name in origins(store[2])
        )
        return store[0] if local else f"  store volatile {store[1]}"

    return re.sub(
        rf"^ +store ((?:half|float|double) \S+, ptr ({ir.NAME}))", mark, function, flags=re.M
    )


def _exchange_marked(function: str) -> str:
    pair = re.compile(
        rf"= load volatile (\w+), ptr ({ir.NAME}), (align \d+).*\n((?: .*\n)*?)"
        r" +store volatile \1 (0\.0+e\+00|0xH0000), ptr \2,.*\n"
    )
    while pair.search(function):
        function = pair.sub(r"= atomicrmw xchg ptr \2, \1 \5 monotonic, \3\n\4", function)
    if "load volatile" in function:
        raise NoDerivative("the reverse of one of its stores cannot be made atomic")
    return function.replace("store volatile", "store")


def _declare(text: str, name: str, alone: list[bool], types: list[str]) -> str:
    """Say what cannot alias, so that Enzyme need not store what it can load again. And say which
    arrays hold floats, so that it refuses a kernel that moves them about as integers."""

    def declare(function: str) -> str:
        head, rest = function.split("\n", 1)
        names = ir.parameters(head)
        typed = ", ".join(
            f"ptr {'noalias' * flag} {types[i % len(types)]} {parameter}"
            for i, (parameter, flag) in enumerate(zip(names, alone, strict=True))
        )
        return f"define void @{name}({typed}) nounwind noimplicitfloat optsize {{\n{rest}"

    return ir.edit(text, name, declare)


def _step(
    inner: str, outer: str, activities: list[str], alone: list[bool], step: str, mixed: bool
) -> str:
    count = len(activities)
    typed = [f"void* {'__restrict' * flag} p{i}" for i, flag in enumerate(alone)]
    given = ["enzyme_runtime_activity"] if mixed else []
    for i, activity in enumerate(activities):
        given += [activity, f"p{i}"] + ([] if activity == "enzyme_const" else [f"p{count + i}"])
    mode = "__enzyme_autodiff" if step == "vjp" else "__enzyme_fwddiff"
    # `cold` keeps loops rolled, so that the real target's vectoriser can still take them.
    return (
        f'{_DECLARATIONS}extern "C" void {inner}({", ".join(typed[:count])});\n'
        f'extern "C" __attribute__((used, cold)) void {outer}({", ".join(typed)}) {{\n'
        f"  {mode}((void*){inner}, {', '.join(given)});\n}}\n"
    )
