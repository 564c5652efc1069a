"""The `parse` job: a kernel's device code, and its parameters as a flat list of leaves."""

from __future__ import annotations

import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from clang.cindex import CursorKind, TypeKind

from . import Refusal, place_of_line
from .device_code import DeviceCode, errors_of, is_marked, qualified, translate

# Stand-ins for template parameters that the arrays' dtypes will settle. No array has these types.
_PROBES = ("long double", "__int128", "unsigned __int128", "wchar_t", "char32_t", "char16_t")
if 32 not in (kind.value for kind in filter(None, TypeKind._kinds)):
    TypeKind.FLOAT16 = TypeKind(32)  # libclang's Python binding lacks it
_PROBE_FILE = "/probe.cpp"
_DTYPES = {
    "bool": "bool",
    "char": "int8",
    "signed char": "int8",
    "unsigned char": "uint8",
    "short": "int16",
    "unsigned short": "uint16",
    "int": "int32",
    "unsigned int": "uint32",
    "long": "int64",
    "long long": "int64",
    "unsigned long": "uint64",
    "unsigned long long": "uint64",
    "_Float16": "float16",
    "float": "float32",
    "double": "float64",
}


def run(job: dict[str, Any], folder: Path) -> dict[str, Any]:
    defines = "".join(f"#define {name} {value}\n" for name, value in job["defines"].items())
    code = DeviceCode(job["path"], job["text"], job["include_dirs"], job["defines"])
    kernel = _find(code, job["entry"], "global")
    arguments, free = _template_arguments(kernel, job["template"])
    rules = {}
    for number, (name, parts) in enumerate(job["rules"].items()):
        code.redirect(_find(code, name, "device"), number)
        rules[name] = [qualified(_find(code, part, "device")) for part in parts]
    names = [part for parts in rules.values() for part in parts]
    code.keep(" ".join([kernel.spelling, *arguments, *names]))
    for variable in code.set_by_host():
        at = variable.location
        raise Refusal(
            f"{Path(at.file.name).name}:{at.line}: host code sets '{variable.spelling}', and host "
            "code does not run here. Make it a parameter of the kernel."
        )
    source = defines + code.flatten()
    if code.missing:
        raise Refusal(f"{code.missing[0]} was not found. Add its folder to include_dirs=.")
    found: dict[str, Any] = {
        "name": qualified(kernel),
        "arguments": arguments,
        "free": free,
        "source": source,
    }
    found["rules"] = list(rules.values())
    parameters = [c.spelling for c in kernel.get_children() if c.kind == CursorKind.PARM_DECL]
    found |= {"parameters": len(parameters), "line": kernel.location.line}
    return found | {"headers": code.headers, "leaves": _probe(found, parameters)}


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


def _template_arguments(kernel: Any, given: Any) -> tuple[list[str], list[str]]:
    """The arguments as text, and the type parameters that are left open."""
    kinds = (CursorKind.TEMPLATE_TYPE_PARAMETER, CursorKind.TEMPLATE_NON_TYPE_PARAMETER)
    parameters = [c for c in kernel.get_children() if c.kind in kinds]
    names = [p.spelling for p in parameters]
    if isinstance(given, list):
        given = dict(zip(names + [f"argument {len(given)}"] * len(given), given, strict=False))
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


def _probe(found: dict[str, Any], names: list[str]) -> list[dict[str, Any]]:
    """Have clang resolve the parameters' types, through typedefs, macros and templates."""
    probes = dict(zip(_PROBES, found["free"], strict=False))
    arguments = f"<{', '.join(found['arguments'])}>" if found["arguments"] else ""
    text = (
        "".join(f"#define ADBRIDGE_RULE_{i}(...)\n" for i in range(len(found["rules"])))
        + f'#line 1 "defines="\n{found["source"]}#line 1 "template="\nnamespace adbridge_probe {{\n'
        + "".join(f"using {name} = {probe};" for probe, name in probes.items())
        + f"\nusing Kernel = decltype(::{found['name']}{arguments});\n"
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
    return [
        {"name": (name or f"_{i}") + path, "parameter": i, "path": path} | leaf
        for i, (name, kind) in enumerate(zip(names, types, strict=True))
        for path, leaf in _leaves(kind, "", probes, name)
    ]


def _leaves(
    kind: Any, path: str, probes: dict[str, str], owner: str
) -> Iterator[tuple[str, dict[str, Any]]]:
    kind = kind.get_canonical()
    plain = " ".join(w for w in kind.spelling.split() if w not in ("const", "volatile"))
    if plain in probes or plain in _DTYPES:
        yield (
            path,
            {
                "type": probes.get(plain) or _DTYPES[plain],
                "open": plain in probes,
                "bytes": kind.get_size(),
            },
        )
    elif kind.kind == TypeKind.ENUM:
        yield from _leaves(kind.get_declaration().enum_type, path, probes, owner)
    elif kind.kind == TypeKind.CONSTANTARRAY:
        for i in range(kind.element_count):
            yield from _leaves(kind.element_type, f"{path}[{i}]", probes, owner)
    elif kind.kind == TypeKind.RECORD and _is_plain_struct(kind):
        for member in kind.get_fields():
            yield from _leaves(member.type, f"{path}.{member.spelling}", probes, owner)
    elif kind.kind == TypeKind.POINTER and (
        array := _array(kind.get_pointee(), probes, owner + path)
    ):
        yield path, array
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


def _array(element: Any, probes: dict[str, str], owner: str) -> dict[str, Any] | None:
    parts = [leaf for _, leaf in _leaves(element, "", probes, owner)]
    if not parts or any(part != parts[0] or "width" in part for part in parts):
        return None
    if parts[0]["bytes"] * len(parts) != element.get_size():
        return None  # padded
    const = element.is_const_qualified() or element.spelling.startswith("const ")
    return parts[0] | {"width": len(parts), "const": const, "align": element.get_align()}
