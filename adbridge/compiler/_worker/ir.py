"""Reading and tidying LLVM IR. llvmlite can parse, link and optimise but not edit, so edits are
made to its printed text, where every value has a name."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cache
from typing import Any

import llvmlite.binding as llvm

NAME = r'[%@](?:[-\w.$]+|"[^"]*")'
_ACCESS = re.compile(
    rf"^ +(?:{NAME} = )?(?:(load) (?:atomic )?(?:volatile )?([^,]+), ptr ({NAME})"
    rf"|(store) (?:atomic )?(?:volatile )?(<[^>]*>|\S+) .*?, ptr ({NAME})"
    rf"|(atomicrmw|cmpxchg) (?:volatile |weak )*(?:\w+ )?ptr ({NAME}), (\S+))"
)
_MEMORY_CALL = re.compile(r"call void @llvm\.mem(?:set|cpy|move)\.")
_POINTER_ARGUMENT = re.compile(rf"ptr [^%@]*?({NAME})")


@cache
def host_machine(cpu: str = "", features: str = "") -> Any:
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    target = llvm.Target.from_default_triple()
    return target.create_target_machine(cpu=cpu, features=features, opt=3, jit=True)


def run_passes(module: Any, machine: Any, *passes: str) -> None:
    """With no names, the whole O3 pipeline."""
    options = llvm.create_pipeline_tuning_options(speed_level=3)
    options.loop_vectorization = options.slp_vectorization = True
    builder = llvm.create_pass_builder(machine, options)
    manager = llvm.create_new_module_pass_manager() if passes else builder.getModulePassManager()
    for name in passes:
        getattr(manager, f"add_{name}_pass")()
    manager.run(module, builder)


def flatten(text: str, roots: list[str], *passes: str) -> str:
    """Inline all that the `roots` call, but for each other, and drop everything else."""
    text = re.sub(r"^@llvm\.(compiler\.)?used = .*\n|^\$.* = comdat .*\n", "", text, flags=re.M)
    text = re.sub(r",? comdat(\([^)]*\))?", "", text)
    # Each target sets its own CPU; a mismatch here would also forbid inlining.
    text = re.sub(r' "(target-features|target-cpu|tune-cpu)"="[^"]*"', "", text)
    text = re.sub(
        r"^attributes .*",
        lambda m: re.sub(r" (noinline|optnone|cold)\b", "", m[0]),
        text,
        flags=re.M,
    )
    module = llvm.parse_assembly(
        re.sub(r"^(attributes #\d+ = \{) \}", r"\1 nounwind }", text, flags=re.M)
    )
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
        *passes,
        "global_dead_code_eliminate",
        "strip_dead_prototype",
        "instruction_namer",
    )
    module.verify()
    return str(module)


def definition(text: str, name: str) -> re.Match[str]:
    found = re.search(rf"^define [^@]*@{re.escape(name)}\(.*?^}}$", text, re.M | re.S)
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


@dataclass(frozen=True)
class Access:
    pointer: str
    size: str
    """A number of bytes, or the value that holds it."""
    reads: bool
    writes: bool


def accesses(line: str) -> Iterator[Access]:
    if found := _ACCESS.match(line):
        if found[1]:
            yield Access(found[3], str(size_of(found[2])), True, False)
        elif found[4]:
            yield Access(found[6], str(size_of(found[5])), False, True)
        else:
            yield Access(found[8], str(size_of(found[9])), found[7] == "cmpxchg", True)
    elif _MEMORY_CALL.search(line):
        size = re.findall(r"i64 (?:[a-z]\w*(?:\([^)]*\))? )*(\d+|%[-\w.$]+), i1", line)[-1]
        for position, pointer in enumerate(_POINTER_ARGUMENT.findall(line)):
            yield Access(pointer, size, position > 0, position == 0)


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
