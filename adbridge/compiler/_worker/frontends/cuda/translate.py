"""One thread's work as a function of pointers, one for each of the kernel's arguments."""

from __future__ import annotations

from ...._abi.jobs import Instance
from ...._abi.refusals import INLINE_PTX, Refusal, not_portable
from ...intrinsics.table import ANY_WORKING, BARRIER
from ...ir import optimiser
from ...stages import Stages
from ...thread import Thread
from ...toolchain.clang import clang, rejects_assembly
from ...toolchain.cpp import header
from .wrapper import call_kernel, user_source

_ENTRY = "adbridge_body"


def translate(instance: Instance, stages: Stages, pads_barriers: bool) -> Thread:
    """With `pads_barriers`, a thread that has returned keeps meeting the others at their barriers.
    Otherwise its reverse pass would start while they still run forwards."""
    stages.begin("clang")
    stages.dump(source := _unit(instance, pads_barriers), "cpp")
    text, printed = clang(source, stages.folder, lines=True)
    if not text and rejects_assembly(printed):
        raise not_portable(INLINE_PTX, bool(instance.steps), f"\n{printed}")
    if not text:
        raise Refusal(f"the source does not compile:\n{printed}")
    module = optimiser.optimised(text)  # this names its values
    stages.dump(str(module))
    return Thread(module, _ENTRY, instance, stages, has_barriers=BARRIER in module.externals())


def mentions_barriers(instance: Instance) -> bool:
    """A guess from the text, which saves translating twice when it is right."""
    return "__syncthreads" in instance.source.text


def has_own_barriers(thread: Thread) -> bool:
    """Other than the padding, at which a thread does not vote."""
    code = (x for function in thread.module.definitions() for x in function)
    return any(x.callee == BARRIER and x.operands[1].name != "0" for x in code)


def _unit(instance: Instance, pads_barriers: bool) -> str:
    steps, rules = instance.steps, instance.source.rules
    reverse = steps[:1] == ("vjp",)
    before, after = [header("rules.h")] if rules else [], []
    for i, parts in enumerate(rules):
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
    parameters = ", ".join(f"void* adbridge_p{i}" for i in range(len(instance.args)))
    padding = f"do {BARRIER}(nullptr, 0); while ({ANY_WORKING}());" if pads_barriers else ""
    return "\n".join(
        [
            "#define ADBRIDGE_PRINTS" if not steps else "",
            "#define ADBRIDGE_REVERSE" if reverse else "",
            header("cuda.h") + header("common.h"),
            *before,
            user_source(instance.source),
            '#line 1 "<adbridge>/the call of the kernel"',
            *after,
            f'extern "C" __attribute__((nothrow)) int {ANY_WORKING}();',
            f'extern "C" __attribute__((used)) void {_ENTRY}({parameters}) {{',
            call_kernel(instance, "adbridge_p{}"),
            f"{padding}}}",
        ]
    )
