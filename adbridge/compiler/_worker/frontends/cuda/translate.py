"""One thread's work as a function of pointers, one for each of the kernel's arguments."""

from __future__ import annotations

import re

from ...._abi.jobs import Instance, Layout
from ...._abi.refusals import Refusal
from ...ir import optimiser
from ...ir.module import Module
from ...stages import Stages
from ...thread import Thread
from ...toolchain.clang import clang
from ...toolchain.cpp import header
from . import inline_ptx, libraries
from .wrapper import call_kernel, open_types, template_id, user_source

_ENTRY = "adbridge_body"
_UNROLL = re.compile(r"^[ \t]*#[ \t]*pragma[ \t]+(no)?unroll\b.*", re.M)
"""Only a hint, which clang is stricter about than nvcc."""


def translate(instance: Instance, stages: Stages) -> Thread:
    stages.begin("clang")
    prelude, source = _unit(instance)
    stages.dump(prelude + source, "cpp")
    text, printed = clang(source, prelude, lines=True)
    if not text:
        omitted = (
            x
            for name, x in instance.source.omitted
            if re.search(f"'{re.escape(name)}['<]", printed)
        )
        raise Refusal("\n".join(["the source does not compile:", printed, *omitted]))
    module = optimiser.optimised(text)  # this names its values
    stages.dump(str(module))
    return Thread(module, _ENTRY, instance, stages)


def lay_out(instance: Instance, stages: Stages) -> Layout:
    stages.begin("clang")
    source = instance.source
    kernel = f"decltype({template_id(source)})"
    types = [f"adbridge::Parameter<{i}, {kernel}>::type" for i in range(source.parameter_count)]
    types += [f"decltype(::{name})" for name in source.variables]
    declared = (arg.declared for arg in instance.args)
    offsets = (
        x.path and f"__builtin_offsetof(adbridge_{x.parameter}, {x.path[1:]})" for x in declared
    )
    lines = [
        "namespace adbridge_layout {",
        *open_types(instance),
        *(f"using adbridge_{i} = {kind};" for i, kind in enumerate(types)),
        *(f'extern "C" {{ long adbridge_at{i} = {x or 0}; }}' for i, x in enumerate(offsets)),
        "}",
    ]
    prelude, code = _unit(instance)
    text, printed = clang("\n".join([code, *lines]), prelude, lines=True)
    if not text:
        raise Refusal(f"the source does not compile:\n{printed}")
    found = Module(text).globals
    return tuple(int(found[f"@adbridge_at{i}"].initialiser) for i in range(len(instance.args)))


def _unit(instance: Instance) -> tuple[str, str]:
    """A prelude, and the source that follows it."""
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
    source = "\n".join(
        [
            inline_ptx.as_cpp(_UNROLL.sub("", user_source(instance.source))),
            '#line 1 "<adbridge>/the call of the kernel"',
            *after,
            f'extern "C" __attribute__((used)) void {_ENTRY}({parameters}) {{',
            call_kernel(instance, "adbridge_p{}"),
            "}",
        ]
    )
    prelude, source = libraries.for_clang(source), "\n".join([*before, source])
    # Where nothing tests these, the kernel and its derivatives share one run of clang.
    macros = {"ADBRIDGE_DERIVATIVE": bool(steps), "ADBRIDGE_REVERSE": reverse}
    tested = (name for name, on in macros.items() if on and name in prelude + source)
    return "".join(f"#define {name}\n" for name in tested) + prelude, source
