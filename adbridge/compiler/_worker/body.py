"""One thread's work as a single IR function of pointers, and what is known about it.

`adbridge_body` has a parameter for each leaf, then one for the block's shared memory.
"""

from __future__ import annotations

import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import llvmlite.binding as llvm

from . import NoDerivative, Refusal, header, ir
from .toolchain import clang
from .wrapper import call_kernel, user_source

MATH = re.compile(
    r"(a?(sin|cos|tan)h?|atan2|exp(2|10|m1)?|log(2|10|1p)?|pow|sqrt|cbrt|hypot|fmod|erfc?"
    r"|[lt]gamma|ldexp|sincos|floor|ceil|trunc|round|rint|nearbyint)f?"
)
_OURS = re.compile(r"llvm\..*|adbridge_.*|__kmpc_barrier|malloc|free|printf|puts|putchar")
_SHARED_USE = re.compile(
    rf"(?:tail )?call [^@]*@llvm\.threadlocal\.address\.p0\([^@]*({ir.NAME})\).*"
)
_REGISTER = re.compile(r"^ .*@adbridge_register\((.*)\).*\n", re.M)


@dataclass
class Body:
    text: str
    static_shared: int
    barriers: bool
    read: set[int]
    """The leaves that may be read."""

    @property
    def function(self) -> str:
        return ir.definition(self.text, "adbridge_body")[0]


def compile_body(job: dict[str, Any], folder: Path) -> Body:
    steps, count = job["steps"], len(job["leaves"])
    text = _translate(job, folder, pad=False)
    barriers = "__kmpc_barrier" in ir.declared(text)
    if barriers and "vjp" in steps:
        text = _translate(job, folder, pad=True)
    rules = {tuple(re.findall(ir.NAME, found)) for found in _REGISTER.findall(text)}
    roots = ["adbridge_body", *(name[1:].strip('"') for rule in rules for name in rule)]
    text = ir.flatten(_REGISTER.sub("", text), roots, "sroa")
    for problem in _unsupported(text, roots):
        raise (NoDerivative if steps else Refusal)(
            f"{problem}. It can still run on a GPU, with a hand-written pullback."
        )
    for problem in _not_differentiable(ir.definition(text, "adbridge_body")[0]) if steps else ():
        raise NoDerivative(problem)
    read = _check_accesses(text, job["leaves"])
    text, static_shared = _place_shared(text, f"%adbridge.{count}")
    for number, rule in enumerate(sorted(rules)):
        table = {2: "derivative", 3: "gradient"}[len(rule)]
        entries = ", ".join(f"ptr {name}" for name in rule)
        text += f"@__enzyme_register_{table}_{number} = global [{len(rule)} x ptr] [{entries}]\n"
    return Body(text, static_shared, barriers, read)


def _translate(job: dict[str, Any], folder: Path, pad: bool) -> str:
    steps, count = job["steps"], len(job["leaves"])
    reverse = steps[:1] == ["vjp"]
    before, after = [header("rules.h")], []
    for i, parts in enumerate(job["rules"]):
        before.append(f"#define ADBRIDGE_RULE_{i}(...)")
        if reverse or (steps and len(parts) == 3):
            start = f"template <class Plain, class R, class... A> R adbridge_rule_{i}(A... a)"
            before[-1] += f" __VA_ARGS__\n{start};"
            methods = "".join(
                f"template <class... A> static auto {role}(A&&... a) {{ return ::{name}(a...); }}\n"
                for role, name in zip(("forward", "reverse", "tangent"), parts, strict=False)
            )
            run = f"return adbridge::Hook<adbridge_Rule{i}, Plain, R, A...>::run(a...);"
            after.append(f"struct adbridge_Rule{i} {{ {methods} }};\n{start} {{ {run} }}")
    parameters = ", ".join(f"void* adbridge_p{i}" for i in range(count + 1))
    # A thread that returns early would start its reverse pass while others still run forwards.
    # So it waits at barriers until all have ended, and the reverse pass mirrors those too.
    padding = "do __kmpc_barrier(nullptr, 0); while (adbridge_any_working());" if pad else ""
    source = "\n".join(
        [
            "#define ADBRIDGE_PRINTS" if not steps else "",
            "#define ADBRIDGE_REVERSE" if reverse else "",
            header("cuda.h") + header("common.h"),
            *before,
            user_source(job),
            '#line 1 "the call of the kernel"',
            *after,
            'extern "C" __attribute__((nothrow)) int adbridge_any_working();',
            f'extern "C" __attribute__((used)) void adbridge_body({parameters}) {{',
            call_kernel(job, "adbridge_p{}"),
            f"{padding}}}",
        ]
    )
    text, printed = clang(source, folder)
    if not text and re.search(r"error: .*\basm\b", printed):
        raise (NoDerivative if steps else Refusal)(
            f"{_ASSEMBLY}. It can still run on a GPU, with a hand-written pullback.\n{printed}"
        )
    if not text:
        raise Refusal(f"the source does not compile:\n{printed}")
    return ir.edit(
        text, "adbridge_body", lambda f: re.sub(r"%adbridge_p(\d+)\b", r"%adbridge.\1", f)
    )


_ASSEMBLY = "it has inline PTX, which the CPU cannot run and Enzyme cannot differentiate"


def _unsupported(text: str, roots: list[str]) -> Iterator[str]:
    if re.search(r"call .* asm ", text):
        yield _ASSEMBLY
    for constant in re.findall(rf"call [^@]*@adbridge_gpu_only\([^@]*({ir.NAME})", text):
        name = re.findall(rf'^{re.escape(constant)} = .* c"(\w+)', text, re.M)[0]
        yield f"it calls {name}, which the CPU cannot run and Enzyme cannot differentiate"
    if re.search(r"\b(load|store) volatile\b", text):
        yield "it uses volatile memory, which counts on a warp's threads running in step"
    for name in ir.declared(text):
        if not (MATH.fullmatch(name) or _OURS.fullmatch(name)):
            plain = re.match(r"_Z\w*?(\d+)", name)
            name = name[plain.end() :][: int(plain[1])] if plain else name
            yield f"it calls '{name}', which has no body in this source"
    if "llvm.trap" in ir.declared(text) or re.match(
        r".*\n.*:\n +unreachable", ir.definition(text, "adbridge_body")[0]
    ):
        yield "its behaviour is undefined on every path, as from a missing return"
    if len(re.findall(r"^define ", text, re.M)) > len(set(roots)) or re.search(
        r"call [^@(]*%[-\w.]+\(", text
    ):
        yield "it has recursion, or calls through a pointer"
    for name in re.findall(
        rf"^({ir.NAME}) = (?:dso_local |internal |\w*unnamed_addr )*global ", text, re.M
    ):
        yield f"it uses the global variable {name[1:]}; make that constant, or a parameter"


def _not_differentiable(function: str) -> Iterator[str]:
    for name, operation in re.findall(rf"({ir.NAME}) = (cmpxchg|atomicrmw \w+)", function):
        if len(re.findall(rf"{re.escape(name)}(?![-\w.$])", function)) > 1:
            yield (
                "it uses the value that an atomic operation returns. That depends on the order "
                "of the threads, which the backward pass cannot repeat"
            )
        if operation == "atomicrmw xchg":
            yield "it uses atomicExch, whose winner depends on the order of the threads"
    if re.search(r"= bitcast i(32|64) \S+ to (float|double)", function):
        yield "it builds a float from the bits of an integer, and a derivative would be lost there"


def _check_accesses(text: str, leaves: list[dict[str, Any]]) -> set[int]:
    function = ir.definition(text, "adbridge_body")[0]
    origins, read = ir.Origins(function), set()
    numbers = {f"%adbridge.{i}": i for i in range(len(leaves))}
    # A function with a rule, or a pointer that was stored, can reach any of them.
    opaque = len(re.findall(r"^define ", text, re.M)) > 1 or re.search(r"store ptr ", function)
    for line in function.split("\n"):
        for access in ir.accesses(line):
            found = origins(access.pointer)
            reached = [numbers[name] for name in found if name in numbers]
            if access.reads:
                read |= set(reached) if "?" not in found else set(numbers.values())
            if (
                access.writes
                and len(reached) == len(found)
                and reached
                and not any(leaves[i]["written"] for i in reached)
            ):
                raise Refusal(
                    f"it writes to '{leaves[reached[0]]['name']}', which is an input. "
                    "Name it in inout= or outputs=."
                )
    return set(numbers.values()) if opaque else read


def _place_shared(text: str, base: str) -> tuple[str, int]:
    """Lay the __shared__ variables out in one block, with the dynamic ones at its end."""
    module, layout = llvm.parse_assembly(text), ir.host_machine().target_data
    variables = {variable.name: variable for variable in module.global_variables}
    offsets, end = {}, 0
    for name in dict.fromkeys(_SHARED_USE.findall(text)):
        variable = variables[name[1:].strip('"')]
        if not variable.is_declaration:
            offsets[name] = end
            end += -(-layout.get_abi_size(variable.global_value_type) // 16) * 16

    def place(function: str) -> str:
        return _SHARED_USE.sub(
            lambda m: f"getelementptr inbounds i8, ptr {base}, i64 {offsets.get(m[1], end)}",
            function,
        )

    text = ir.edit(text, "adbridge_body", place)
    if _SHARED_USE.search(text):
        raise NoDerivative("a function with a rule names __shared__ memory; pass it a pointer")
    return text, end
