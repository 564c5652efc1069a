"""Enzyme's part. Each step doubles a function's pointers: all values, then all their shadows."""

from __future__ import annotations

import re
from pathlib import Path
from typing import Any

from . import NoDerivative, ir
from .body import Body
from .toolchain import clang

_DECLARATIONS = """
extern "C" {
extern int enzyme_dup, enzyme_dupnoneed, enzyme_const, enzyme_runtime_activity;
void __enzyme_autodiff(void*, ...);
void __enzyme_fwddiff(void*, ...);
}
"""
_INACTIVE = 'nofree "enzyme_inactive" "enzyme_no_escaping_allocation"'


def differentiate(body: Body, job: dict[str, Any], folder: Path) -> tuple[str, str]:
    """The IR, and the name of the function that has every step applied."""
    name, leaves, steps = "adbridge_body", job["leaves"], job["steps"]

    def activity(i: int, leaf: dict[str, Any]) -> str:
        if not leaf["varies"]:
            return "enzyme_const"
        unneeded = steps == ["vjp"] and leaf["written"] and i not in body.read
        return "enzyme_dupnoneed" if unneeded else "enzyme_dup"

    activities = [*(activity(i, leaf) for i, leaf in enumerate(leaves)), "enzyme_dup"]
    # A pointer may be chosen at run time between floats with a shadow and floats without.
    mixed = any(x["array"] and "float" in x["dtype"] and not x["varies"] for x in leaves)
    # Across a barrier, other threads change the outputs and every shadow.
    alone = [not (body.barriers and leaf["written"]) for leaf in leaves] + [False]
    text = _declare(body.text, name, alone)
    for number, step in enumerate(steps):
        inner, name = name, f"adbridge_step{number}"
        alone += [not body.barriers and flag for flag in alone]
        source = _step(inner, name, activities * 2**number, alone, step, mixed)
        text = re.sub(r"^declare .*@adbridge_(id|any_working)\(.*", rf"\g<0> {_INACTIVE}", text, flags=re.M)
        text, printed = clang(source, folder, text, gpu=job["atomic"])
        if not text:
            lines = [line for line in printed.splitlines() if "error" in line] or [printed]
            raise NoDerivative(f"Enzyme cannot differentiate it ({lines[0][:400]})")
        text = _declare(ir.flatten(text, [name], "sroa"), name, alone)
    return text, name


def _declare(text: str, name: str, alone: list[bool]) -> str:
    """Say what cannot alias: Enzyme then loads a value again, and need not store it."""

    def declare(function: str) -> str:
        head, rest = function.split("\n", 1)
        names = re.findall(r"(%[-\w.$]+)[,)]", head)
        typed = ", ".join(f"ptr {'noalias ' * a}{n}" for n, a in zip(names, alone, strict=True))
        return f"define void @{name}({typed}) nounwind noimplicitfloat optsize {{\n{rest}"

    return ir.edit(text, name, declare)


def _step(inner: str, outer: str, activities: list[str], alone: list[bool], step: str, mixed: bool) -> str:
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
