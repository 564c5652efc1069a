"""Reading and tidying LLVM IR. llvmlite can parse, link and optimise but not edit, so edits are
made to its printed text, where every value has a name."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterable
from functools import cache, lru_cache
from typing import Any

import llvmlite.binding as llvm

NAME = r'[%@](?:[-\w.$]+|"[^"]*")'


@cache
def host_machine(cpu: str = "", features: str = "") -> Any:
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    target = llvm.Target.from_default_triple()
    return target.create_target_machine(cpu=cpu, features=features, opt=3, jit=True)


@lru_cache(1)
def _allow_copying(allowed: bool) -> None:
    """Whether LLVM may copy code into branches. Enzyme and lanes do best with plain diamonds."""
    llvm.set_option("adbridge", f"-jump-threading-threshold={6 * allowed}")
    llvm.set_option("adbridge", f"-enable-pre={allowed:d}")


def run_passes(module: Any, machine: Any, *passes: str) -> None:
    """A name is one of llvmlite's passes; "O3" is the whole pipeline; and "simplify" is that with
    no vectors and no copied code, for code that has more stages to go through."""
    for name in passes:
        options = llvm.create_pipeline_tuning_options(speed_level=3)
        options.loop_vectorization = options.slp_vectorization = name == "O3"
        options.loop_unrolling = options.loop_interleaving = name == "O3"
        builder = llvm.create_pass_builder(machine, options)
        _allow_copying(name != "simplify")
        if name in ("O3", "simplify"):
            manager = builder.getModulePassManager()
        else:
            manager = llvm.create_new_module_pass_manager()
            getattr(manager, f"add_{name}_pass")()
        manager.run(module, builder)


def parse(text: str) -> Any:
    """With the host's layout of types, which is a GPU's too."""
    layout = f'target datalayout = "{host_machine().target_data}"\n'
    module = llvm.parse_assembly(text if "target datalayout" in text else layout + text)
    module.triple = host_machine().triple
    return module


def transform(text: str, *passes: str) -> str:
    """The module after these passes, with a name for every value."""
    run_passes(module := parse(text), host_machine(), *passes, "instruction_namer")
    module.verify()
    return str(module)


def with_declarations(text: str, declarations: Iterable[str]) -> str:
    """Adds those that the module lacks."""
    for line in sorted(declarations):
        name = re.escape(re.findall(NAME, line)[0])
        if not re.search(rf"^de(clare|fine) [^@]*{name}\(", text, re.M):
            text += line
    return text


def flatten(text: str, roots: list[str], *passes: str) -> str:
    """Inline all that the `roots` call, but for each other, and drop everything else."""
    text = re.sub(r"^@llvm\.(compiler\.)?used = .*\n|^\$.* = comdat .*\n", "", text, flags=re.M)
    text = re.sub(r",? comdat(\([^)]*\))?", "", text)
    # Each target sets its own CPU; a mismatch here would also forbid inlining.
    text = re.sub(r' "(target-features|target-cpu|tune-cpu)"="[^"]*"', "", text)
    text = re.sub(
        r"^attributes .*",
        lambda m: re.sub(r" (noinline|optnone|cold|alwaysinline)\b", "", m[0]),
        text,
        flags=re.M,
    )
    module = parse(re.sub(r"^(attributes #\d+ = \{) \}", r"\1 nounwind }", text, flags=re.M))
    for function in module.functions:
        if not function.is_declaration:
            function.linkage = "external" if function.name in roots else "internal"
            function.add_function_attribute(
                "noinline" if function.name in roots else "alwaysinline"
            )
    run_passes(
        module,
        host_machine(),
        "always_inliner",
        "global_dead_code_eliminate",
        *passes,
        "strip_dead_prototype",
        "instruction_namer",
    )
    module.verify()
    return str(module)


def without_lines(text: str) -> str:
    """Drop the source positions."""
    text = re.sub(r",? !dbg !\d+|^!llvm\.(dbg\.cu|module\.flags) = .*", "", text, flags=re.M)
    return re.sub(r", !llvm\.loop !\d+", "", text)


def bytes_of(kind: str, text: str) -> int:
    """The size of any type of this module."""
    types = "".join(re.findall(rf"^{NAME} = type .*\n", text, re.M))
    module = parse(f"{types}@it = external global {kind}")
    size: int = host_machine().target_data.get_abi_size(
        module.get_global_variable("it").global_value_type
    )
    return size


def definition(text: str, name: str) -> re.Match[str]:
    found = re.search(rf"^define [^@]*@{re.escape(name)}\(.*\n(?:[^}}\n].*\n|\n)*}}$", text, re.M)
    assert found is not None, name
    return found


def parameters(head: str) -> list[str]:
    """The names in a definition's first line."""
    return re.findall(r"(%[-\w.$]+)[,)]", head)


def element_of(kind: str) -> str:
    """Of a vector or an array type."""
    return kind.partition(" x ")[2][:-1]


def edit(text: str, name: str, change: Callable[[str], str]) -> str:
    found = definition(text, name)
    return text[: found.start()] + change(found[0]) + text[found.end() :]


def replace(text: str, name: str, function: str) -> str:
    return edit(text, name, lambda _: function)


def declared(text: str) -> list[str]:
    """The functions that are called, and not defined."""
    return [
        n
        for n in re.findall(r"^declare [^@]*@([-\w.$]+)\(", text, re.M)
        if text.count(f"@{n}(") > 1
    ]


def size_of(kind: str) -> int:
    if vector := re.fullmatch(r"[<\[](\d+) x (.*)[>\]]", kind):
        return int(vector[1]) * size_of(vector[2])
    return {"half": 2, "float": 4, "double": 8, "ptr": 8}.get(kind) or (int(kind[1:]) + 7) // 8


class Origins:
    """For each pointer in a function, the parameters, allocas and globals that it may point into.

    "?" stands for any other source, such as a load.
    """

    def __init__(self, function: str) -> None:
        self._sources: dict[str, list[str]] = {}
        for name, opcode, rest in re.findall(
            rf"^ +({NAME}) = (?:tail )?(\w+) (.*)", function, re.M
        ):
            if opcode == "phi":
                self._sources[name] = re.findall(rf"\[ ({NAME}),", rest)
            elif opcode in ("getelementptr", "select", "freeze") or "@llvm.threadlocal" in rest:
                self._sources[name] = re.findall(
                    rf"\bptr (?:[a-z]\w*(?:\(\d+\))? |\d+ )*({NAME})", rest
                )[-2:]
            elif opcode != "alloca":
                self._sources[name] = ["?"]

    def __call__(self, pointer: str) -> set[str]:
        seen, due = set(), [pointer]
        while due:
            if (name := due.pop()) not in seen:
                seen.add(name)
                due += self._sources.get(name, [])
        return {
            name for name in seen if name not in self._sources and not name.startswith("@llvm.")
        }
