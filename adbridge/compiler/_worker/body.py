"""One thread's work as a single IR function of pointers, and what is known about it.

`adbridge_body` has a parameter for each leaf, then one for each `__shared__` variable.
"""

from __future__ import annotations

import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from . import NoDerivative, Refusal, header, ir, primitives, shared_memory, ssa
from .legalise import arithmetic
from .legalise.objects import Objects, accesses
from .legalise.opaque import Opaque
from .thread import HEAP
from .toolchain import clang
from .wrapper import call_kernel, user_source

NAME = "adbridge_body"
MATH = re.compile(
    r"(a?(sin|cos|tan)h?|atan2|exp(2|10|m1)?|log(2|10|1p)?|pow|sqrt|cbrt|hypot|fmod|erfc?"
    r"|[lt]gamma|ldexp|sincos|floor|ceil|trunc|round|rint|nearbyint)f?"
)
# Until a target is known: no vector instructions, no copied loops, and no new library calls.
KEEP_SIMPLE = 'nounwind noimplicitfloat optsize "no-builtins"'
_MOST_LOCAL_BYTES = 512 * 1024
"""CUDA's limit for one thread."""
_OURS = re.compile(r"llvm\..*|adbridge_.*|__kmpc_barrier|malloc|free|printf|puts|putchar")
_REGISTER = re.compile(r"^ .*@adbridge_register\((.*)\).*\n", re.M)
_ASSEMBLY = "it has inline PTX, which the CPU cannot run and Enzyme cannot differentiate"
_BY_HAND = "It can still run on a GPU, with a hand-written pullback."


@dataclass
class Body:
    text: str
    shared: list[shared_memory.Shared]
    barriers: bool
    rules: list[tuple[str, ...]]
    """For each function with a rule, its own name and those of the rule's parts."""
    opaque: Opaque = field(default_factory=Opaque)

    @property
    def roots(self) -> list[str]:
        return [NAME, *(name for rule in self.rules for name in rule)]

    def declare(self, text: str) -> str:
        """With declarations for the primitives and the opaque functions that it calls."""
        return self.opaque.declare(primitives.declare(text))

    def shared_layout(self) -> tuple[list[int], int]:
        """Each variable's offset in one block, and the size of the static ones, which lead."""
        sizes = [-(-(variable.bytes or 0) // 16) * 16 for variable in self.shared]
        starts = [
            sum(sizes[: i if v.bytes is not None else None]) for i, v in enumerate(self.shared)
        ]
        return starts, sum(sizes)


def compile_body(job: dict[str, Any], folder: Path) -> Body:
    """For a derivative, its arithmetic is in primitives."""
    body = _optimised(job, folder, pad=False)
    if body.barriers and "vjp" in job["steps"]:
        body = _optimised(job, folder, pad=True)
    for problem in _unsupported(body):
        raise (NoDerivative if job["steps"] else Refusal)(f"{problem}. {_BY_HAND}")
    source = ssa.Source(body.text)

    def finish(function: ssa.Function) -> None:
        body.shared = shared_memory.as_parameters(function, body.shared)
        function.head = function.plain_head(after=KEEP_SIMPLE)
        _check_locals(function, body.text)
        _check_writes(Objects(function), job["leaves"], source)

    body.text = ssa.edit_functions(body.text, finish, NAME)
    body.text = ir.with_declarations(body.text, HEAP)
    if "@adbridge_shared(i32 " in body.text:
        raise NoDerivative("a function with a rule names __shared__ memory; pass it a pointer")
    return body


def _optimised(job: dict[str, Any], folder: Path, pad: bool) -> Body:
    text = ir.transform(_translate(job, folder, pad))
    found = {tuple(re.findall(ir.NAME, call)) for call in _REGISTER.findall(text)}
    rules = sorted(tuple(name[1:].strip('"') for name in rule) for rule in found)
    body, source = Body("", [], "__kmpc_barrier" in ir.declared(text), rules), ssa.Source(text)
    text = shared_memory.name_uses(_REGISTER.sub("", text), body.shared)
    if "@llvm.global_ctors" in text:  # work out `sqrt(2.0)` and the like, while LLVM still can
        text = ir.flatten(text, body.roots, "sroa", "sccp", "global_opt")
        source = ssa.Source(text)

    def prepare(function: ssa.Function) -> None:
        arithmetic.as_on_a_gpu(function)
        if job["steps"]:
            arithmetic.copy_by_field(function, source)
            arithmetic.abstract(function, body.opaque)
        if function.name == NAME:
            attributes = ["noalias" * flag for flag in unaliased(job, body.barriers)]
            function.head = function.plain_head(attributes, KEEP_SIMPLE)

    text = ssa.edit_functions(text, prepare)
    text = body.declare(text) if job["steps"] else primitives.lower(text)
    body.text = ir.flatten(text, body.roots, "simplify", "always_inliner")
    body.barriers = "__kmpc_barrier" in ir.declared(body.text)
    return body


def unaliased(job: dict[str, Any], barriers: bool) -> list[bool]:
    """For each leaf, whether only this thread's own pointer changes it. A bare launch may pass one
    array twice; and across a barrier, other threads change the outputs."""
    return [bool(job["steps"]) and not (barriers and leaf["written"]) for leaf in job["leaves"]]


def _translate(job: dict[str, Any], folder: Path, pad: bool) -> str:
    steps, count = job["steps"], len(job["leaves"])
    reverse = steps[:1] == ["vjp"]
    before, after = [header("rules.h")] if job["rules"] else [], []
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
    parameters = ", ".join(f"void* adbridge_p{i}" for i in range(count))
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
            '#line 1 "<adbridge>/the call of the kernel"',
            *after,
            'extern "C" __attribute__((nothrow)) int adbridge_any_working();',
            f'extern "C" __attribute__((used)) void {NAME}({parameters}) {{',
            call_kernel(job, "adbridge_p{}"),
            f"{padding}}}",
        ]
    )
    text, printed = clang(source, folder, lines=True)
    if not text and re.search(r"error: .*\basm\b", printed):
        raise (NoDerivative if steps else Refusal)(f"{_ASSEMBLY}. {_BY_HAND}\n{printed}")
    if not text:
        raise Refusal(f"the source does not compile:\n{printed}")
    return text


def _unsupported(body: Body) -> Iterator[str]:
    text, source = body.text, ssa.Source(body.text)
    functions, declared = ssa.functions(text), ir.declared(text)
    for x in (x for function in functions.values() for x in function):
        problem = None
        if x.opcode == "call" and re.search(r"\basm ", x.text):
            problem = _ASSEMBLY
        elif x.callee == "adbridge_gpu_only":
            names = (re.findall(rf'^{re.escape(n)} = .* c"(\w+)', text, re.M) for n in x.uses)
            name = next(filter(None, names), ["a warp intrinsic"])[0]
            problem = f"it calls {name}, which the CPU cannot run and Enzyme cannot differentiate"
        elif x.address and re.match(r"(atomic )?volatile ", x.text):
            problem = "it uses volatile memory, which counts on a warp's threads running in step"
        elif x.callee in declared and not (MATH.fullmatch(x.callee) or _OURS.fullmatch(x.callee)):
            plain = re.match(r"_Z\w*?(\d+)", x.callee)
            name = x.callee[plain.end() :][: int(plain[1])] if plain else x.callee
            problem = f"it calls '{name}', which has no body in this source"
        elif x.callee.startswith("%") or (x.callee in functions and x.callee not in body.roots):
            problem = "it has recursion, or calls through a pointer"
        if problem:
            yield source.first_place(x) + problem
    if "llvm.trap" in declared or functions[NAME].entry[0].opcode == "unreachable":
        yield "its behaviour is undefined on every path, as from a missing return"
    for name in re.findall(
        rf"^({ir.NAME}) = (?:dso_local |internal |\w*unnamed_addr )*global ", text, re.M
    ):
        yield f"it uses the global variable {name[1:]}; make that constant, or a parameter"


def _check_locals(function: ssa.Function, text: str) -> None:
    """An array whose length is known only at run time goes on the heap, which can say no."""
    sizes = {x: ir.bytes_of(x.type, text) for x in function if x.opcode == "alloca"}

    def placed(x: ssa.Instruction) -> list[str] | None:
        if x not in sizes or not x.operands:
            return None
        if x.operands[0].name.isdigit():
            sizes[x] *= int(x.operands[0].name)
            return None
        t = function.fresh()
        return [f"{t} = mul {x.operands[0]}, {sizes[x]}", f"{x.name} = call ptr @malloc(i64 {t})"]

    function.rewrite(placed)
    if (total := sum(sizes.values())) > _MOST_LOCAL_BYTES:
        name = re.sub(r"(\.\w+)+$", "", max(sizes, key=sizes.__getitem__).name[1:])
        raise Refusal(
            f"its local arrays take {total} bytes, the most in '{name}'. A GPU gives a thread "
            f"{_MOST_LOCAL_BYTES}. Make the array smaller, or pass a workspace in saved=."
        )


def _check_writes(objects: Objects, leaves: list[dict[str, Any]], source: ssa.Source) -> None:
    named = zip(objects.function.parameters, leaves, strict=False)
    inputs = {parameter: leaf["name"] for parameter, leaf in named if not leaf["written"]}
    for x in objects.function:
        for found in (objects(access.pointer) for access in accesses(x) if access.writes):
            if found and found <= inputs.keys():
                raise Refusal(
                    f"{source.first_place(x)}it writes to '{inputs[min(found)]}', which is an "
                    "input. Name it in inout= or outputs=."
                )
