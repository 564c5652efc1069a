"""A `ParseJob`: a kernel's device code, and its parameters as a flat list of arguments."""

from __future__ import annotations

import re
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

from clang.cindex import CursorKind, TypeKind

from ...._abi.dtypes import BY_BUILTIN
from ...._abi.jobs import DeviceSource, KernelArg, ParsedKernel, ParseJob
from ...._abi.refusals import Refusal
from ...stages import Stages
from ...toolchain.cpp import place_of_line
from .device_code import DeviceCode, errors_of, is_marked, qualified, translate
from .wrapper import template_id, without_rules

# Stand-ins for template parameters that the arrays' dtypes will settle. No array has these types.
_PROBES = ("long double", "__int128", "unsigned __int128", "wchar_t", "char32_t", "char16_t")
if 32 not in (kind.value for kind in filter(None, TypeKind._kinds)):
    TypeKind.FLOAT16 = TypeKind(32)  # libclang's Python binding lacks it
_PROBE_FILE = "/probe.cpp"


def parse(job: ParseJob, stages: Stages) -> ParsedKernel:
    stages.begin("parse")
    defines = "".join(f"#define {name} {value}\n" for name, value in job.defines)
    code = DeviceCode(job.path, job.text, [*job.include_dirs], dict(job.defines))
    kernel = _find(code, job.entry, "global")
    arguments, open_types = _template_arguments(kernel, dict(job.template))
    rules = []
    for number, (name, parts) in enumerate(job.rules):
        code.redirect(_find(code, name, "device"), number)
        rules.append(tuple(qualified(_find(code, part, "device")) for part in parts))
    code.keep(" ".join([kernel.spelling, *arguments, *(part for rule in rules for part in rule)]))
    for variable in code.set_by_host():
        at = variable.location
        raise Refusal(
            f"{Path(at.file.name).name}:{at.line}: host code sets '{variable.spelling}', and host "
            "code does not run here. Make it a parameter of the kernel."
        )
    text = defines + code.flatten()
    if code.missing:
        raise Refusal(f"{code.missing[0]} was not found. Add its folder to include_dirs=.")
    stages.dump(text, "cu")
    names = [c.spelling for c in kernel.get_children() if c.kind == CursorKind.PARM_DECL]
    source = DeviceSource(text, qualified(kernel), tuple(arguments), len(names), tuple(rules))
    args = _probe(source, open_types, names)
    return ParsedKernel(source, args, tuple(open_types), kernel.location.line, tuple(code.includes))


def _report(errors: list[Any], text: str) -> str:
    """The messages at the user's lines."""
    source, report = text.split("\n"), []
    for error in errors[:5]:
        for entry, level in (
            (error, "error"),
            *((note, "note") for note in list(error.children)[:2]),
        ):
            at = entry.location
            if at.file is None or at.file.name != _PROBE_FILE:
                report += [f"error: {entry.spelling}"] if entry is error else []
                continue
            place = place_of_line(text, at.line)
            report += [
                f"{place}:{at.column}: {level}: {entry.spelling}",
                f"  {source[at.line - 1].strip()}",
            ]
    return "\n".join(report)


def _find(code: DeviceCode, name: str, mark: str) -> Any:
    found = [cursor for cursor in code.functions(name) if is_marked(cursor, mark)]
    if len(found) == 1:
        return found[0]
    if found:
        raise Refusal(f"'{name}' is defined {len(found)} times. Give one a name of its own.")
    errors = [e for e in errors_of(code.unit) if "file not found" not in e.spelling]
    known = f" Its kernels are {code.kernels()}." if mark == "global" else ""
    report = "\n".join(error.format() for error in errors[:5])
    raise Refusal(f"the source has no __{mark}__ function '{name}'.{known}\n{report}".rstrip())


def _template_arguments(kernel: Any, listed: dict[str | int, str]) -> tuple[list[str], list[str]]:
    """The arguments as text, and the type parameters that are left open."""
    kinds = (CursorKind.TEMPLATE_TYPE_PARAMETER, CursorKind.TEMPLATE_NON_TYPE_PARAMETER)
    parameters = [c for c in kernel.get_children() if c.kind in kinds]
    names = [p.spelling for p in parameters]
    by_position: dict[str | int, str] = dict(enumerate(names))
    given = {
        key if isinstance(key, str) else by_position.get(key, f"argument {len(listed)}"): value
        for key, value in listed.items()
    }
    if extra := [name for name in given if name not in names]:
        raise Refusal(f"template= gives {extra}, but the kernel's template parameters are {names}.")
    arguments: list[str] = []
    free: list[str] = []
    for parameter in parameters:
        _, has_default, default = " ".join(t.spelling for t in parameter.get_tokens()).partition(
            "="
        )
        if parameter.spelling in given or has_default:
            arguments.append(given.get(parameter.spelling, default))
        elif parameter.kind == CursorKind.TEMPLATE_TYPE_PARAMETER and len(free) < len(_PROBES):
            free.append(parameter.spelling)
            arguments.append(parameter.spelling)
        else:
            raise Refusal(f"template parameter '{parameter.spelling}' needs a value in template=.")
    # A name that only the arguments use, as the T of "Functor<T>", is open too.
    if not free and "T" not in names and any(re.search(r"\bT\b", a) for a in arguments):
        free.append("T")
    return arguments, free


def _probe(source: DeviceSource, open_types: list[str], names: list[str]) -> tuple[KernelArg, ...]:
    """Have clang resolve the parameters' types, through typedefs, macros and templates."""
    probes = dict(zip(_PROBES, open_types, strict=False))
    text = (
        without_rules(source)
        + f'#line 1 "defines="\n{source.text}#line 1 "template="\nnamespace adbridge_probe {{\n'
        + "".join(f"using {name} = {probe};" for probe, name in probes.items())
        + f"\nusing Kernel = decltype({template_id(source)});\n"
        "template <class... A> constexpr int complete(void (*)(A...)) "
        "{ return (0 + ... + sizeof(A)); }\n"
        "constexpr int size = complete((Kernel*)nullptr);\n}\n"
    )
    unit = translate(_PROBE_FILE, [], {_PROBE_FILE: text})
    # Inline PTX is for the GPU's compiler to judge; the CPU's refuses it later, by name.
    if errors := [e for e in errors_of(unit) if " asm" not in e.spelling]:
        raise Refusal(f"the source does not compile:\n{_report(errors, text)}")
    scope = next(c for c in unit.cursor.get_children() if c.spelling == "adbridge_probe")
    alias = next(c for c in scope.get_children() if c.spelling == "Kernel")
    types = alias.underlying_typedef_type.get_canonical().argument_types()
    return tuple(
        replace(arg, name=(name or f"_{i}") + arg.path, parameter=i)
        for i, (name, kind) in enumerate(zip(names, types, strict=True))
        for arg in _args_in(kind, "", probes, name)
    )


def _args_in(kind: Any, path: str, probes: dict[str, str], owner: str) -> Iterator[KernelArg]:
    """The numbers and pointers in a type. `_probe` fills in their names and parameters."""
    kind = kind.get_canonical()
    plain = " ".join(w for w in kind.spelling.split() if w not in ("const", "volatile"))
    if plain in probes or plain in BY_BUILTIN:
        dtype = probes.get(plain) or BY_BUILTIN[plain].name
        yield KernelArg("", 0, path, dtype, plain in probes, kind.get_size())
    elif kind.kind == TypeKind.ENUM:
        yield from _args_in(kind.get_declaration().enum_type, path, probes, owner)
    elif kind.kind == TypeKind.CONSTANTARRAY:
        for i in range(kind.element_count):
            yield from _args_in(kind.element_type, f"{path}[{i}]", probes, owner)
    elif kind.kind == TypeKind.RECORD and _is_plain_struct(kind):
        for member in kind.get_fields():
            yield from _args_in(member.type, f"{path}.{member.spelling}", probes, owner)
    elif kind.kind == TypeKind.POINTER and (
        array := _array(kind.get_pointee(), probes, owner + path)
    ):
        yield replace(array, path=path)
    else:
        raise Refusal(
            f"parameter '{owner}{path}' has the type {kind.spelling}. A kernel can take numbers, "
            "pointers to numbers or to vectors like float4, and plain structs of these."
        )


def _is_plain_struct(kind: Any) -> bool:
    """Fields alone must account for it: a base class's would be left unset."""
    members = list(kind.get_fields())
    if kind.get_declaration().kind == CursorKind.UNION_DECL or any(
        m.is_bitfield() for m in members
    ):
        return False
    return members[0].get_field_offsetof() == 0 if members else kind.get_size() == 1


def _array(element: Any, probes: dict[str, str], owner: str) -> KernelArg | None:
    """A pointer to this type, if it is made of numbers of one type."""
    parts = [replace(arg, path="") for arg in _args_in(element, "", probes, owner)]
    if not parts or any(part != parts[0] or part.width for part in parts):
        return None
    if parts[0].bytes * len(parts) != element.get_size():
        return None  # padded
    const = element.is_const_qualified() or element.spelling.startswith("const ")
    return replace(parts[0], width=len(parts), const=const, align=element.get_align())
