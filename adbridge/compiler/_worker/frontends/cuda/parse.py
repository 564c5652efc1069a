"""A `ParseJob`: a kernel's device code, and its parameters as a flat list of arguments."""

from __future__ import annotations

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from clang.cindex import CursorKind

from ...._abi.jobs import DeviceSource, ParsedKernel, ParseJob
from ...._abi.refusals import Refusal
from ...stages import Stages
from . import libclang, libraries, macros, variables
from .arguments import STAND_INS, Probe
from .device_code import DeviceCode, Fault
from .files import Files, FlatText, Place
from .libclang import errors_of, is_marked, qualified
from .wrapper import without_rules

_PROBE_FILE = "/adbridge/probe.cpp"
_UNKNOWN_NAME = re.compile(r"(?:undeclared identifier|type name|named) '(\w+)'")
_TEMPLATE_PARAMETERS = (
    CursorKind.TEMPLATE_TYPE_PARAMETER,
    CursorKind.TEMPLATE_NON_TYPE_PARAMETER,
    CursorKind.TEMPLATE_TEMPLATE_PARAMETER,
)


def parse(job: ParseJob, stages: Stages) -> ParsedKernel:
    stages.begin("parse")
    defines = "".join(f"#undef {name}\n#define {name} {value}\n" for name, value in job.defines)
    content = Path(job.path).read_bytes() if job.text is None else job.text.encode()
    text = defines + content.decode(errors="replace") + " ".join(x for _, x in job.template)
    prelude = libraries.for_clang(None if "include" in text else text)

    def read(given: Mapping[str, bytes]) -> tuple[DeviceCode, list[Fault]]:
        unit = libclang.read(job.path, given, prelude, defines, job.include_dirs)
        code = DeviceCode(unit, Files(unit, job.path, given, job.include_dirs))
        return code, [_fault(error, code.files, code.files.place) for error in errors_of(unit)]

    code, faults = read({job.path: content})
    if uses := macros.broken_uses(code, faults):
        code, faults = read({job.path: content} | macros.expanded(code, uses, defines))
    kernel = _find(code, job.entry, "global", faults, job)
    arguments, open_types = _template_arguments(code, kernel, dict(job.template))
    rules, ruled = [], []
    for number, (name, parts) in enumerate(job.rules):
        ruled += [_find(code, part, "device", faults) for part in (name, *parts)]
        code.redirect(ruled[-len(parts) - 1], number)
        rules.append(tuple(map(qualified, ruled[-len(parts) :])))
    named = [*arguments, *(function.spelling for function in ruled)]
    is_chosen = bool(job.overload) and _fits(job, kernel)
    words = code.words(" ".join(named).encode())
    code.keep_kernel(kernel, words, lambda other: not is_chosen or _fits(job, other))
    source = DeviceSource("", qualified(kernel), tuple(arguments), 0, tuple(rules))
    return _Pruning(code, kernel, ruled).finish(source, defines, open_types, faults, stages)


class _Pruning:
    """Parses what is kept, and removes what is broken in it, until the rest is sound."""

    def __init__(self, code: DeviceCode, kernel: Any, ruled: Sequence[Any]) -> None:
        self.code, self.kernel = code, kernel
        self.needed = [*map(code.declaration_of, [kernel, *ruled])]
        self.parameters = libclang.children(kernel, CursorKind.PARM_DECL)
        self.written: set[str] = set()
        """The `__device__` variables that device code changes. They are not parameters."""

    def finish(
        self,
        source: DeviceSource,
        defines: str,
        open_types: Sequence[str],
        faults: Sequence[Fault],
        stages: Stages,
    ) -> ParsedKernel:
        code = self.code
        # What specialises the standard library is sound only once it has moved to libcu++'s scope.
        moved = filter(code.specialises_std, code.kept)
        code.remove(faults, [*self.needed, *moved])
        is_computed = any(
            re.search("[<:]", p.type.get_canonical().spelling) for p in self.parameters
        )
        while True:
            bound = [c for c in variables.from_host(code) if c.spelling not in self.written]
            variables.redeclare(code, bound)
            flat = code.flatten()
            if flat.missing:
                raise Refusal(f"{flat.missing[0]} was not found. Add its folder to include_dirs=.")
            source = replace(
                source,
                text=defines + flat.content.decode(errors="replace"),
                parameter_count=len(self.parameters),
                variables=tuple(map(qualified, bound)),
                omitted=tuple(code.omitted.items()),
            )
            stages.dump(source.text, "cu")
            names = [c.spelling for c in (*self.parameters, *bound)]
            probe = Probe(source, open_types, names, is_computed)
            unit, faults = self._read(source, defines, flat, probe)
            if not faults:
                break
            if source.name == qualified(self.kernel) and any(map(_is_overloaded, faults)):
                source = replace(source, name=code.rename_kernel(self.kernel))
            elif not self._mend(faults, bound):
                raise self._refusal([fault.report for fault in self._blocking(faults)], flat)
        if report := code.broken_callee(self.kernel):
            raise self._refusal([report], flat)
        self._check_variables(bound, names)
        line, includes = self.kernel.location.line, tuple(flat.includes)
        return ParsedKernel(source, probe.arguments(unit), tuple(open_types), line, includes)

    def _read(
        self, source: DeviceSource, defines: str, flat: FlatText, probe: Probe
    ) -> tuple[Any, list[Fault]]:
        head = (without_rules(source) + defines).encode()
        checked = head + flat.content + probe.text().encode()
        whole = checked + probe.trials().encode()
        prelude = libraries.for_clang(whole.decode(errors="replace"))
        unit = libclang.read(_PROBE_FILE, {_PROBE_FILE: whole}, prelude)

        def is_probed(at: Any) -> bool:
            return bool(at.file and at.file.name == _PROBE_FILE)

        def place(at: Any) -> Place | None:
            return flat.origin(at.offset - len(head)) if is_probed(at) else None

        def is_in_trial(error: Any) -> bool:
            places = (x.location for x in (error, *error.children))
            return any(is_probed(at) and at.offset >= len(checked) for at in places)

        errors = [error for error in errors_of(unit) if not is_in_trial(error)]
        return unit, [_fault(error, self.code.files, place) for error in errors]

    def _mend(self, faults: Sequence[Fault], bound: Sequence[Any]) -> bool:
        """False if nothing more can be tried."""
        unknown = [name for fault in faults for name in _UNKNOWN_NAME.findall(fault.message)]
        if any([self.code.keep_named(name) for name in unknown]):
            return True
        # A variable that is a parameter is const, so a write to it is an error.
        about_const = " ".join(fault.report for fault in faults if "const" in fault.message)
        words = self.code.words(about_const.encode())
        if written := {c.spelling for c in bound if not is_marked(c, "constant")} & words:
            self.written |= written
            return True
        is_own = any(d.has(fault.place) for d in self.needed for fault in faults)
        return not is_own and self.code.remove(faults, self.needed)

    def _blocking(self, faults: Sequence[Fault]) -> Sequence[Fault]:
        """Those in the kernel itself, if it has any. The others may lie in code that it skips."""
        return [x for x in faults if any(d.has(x.place) for d in self.needed)][:5] or faults[:5]

    def _refusal(self, reports: Sequence[str], flat: FlatText) -> Refusal:
        lines, omitted = [*reports], self.code.omitted
        for report in lines:  # which grows, as one removal leads to another
            names = [name for name in _UNKNOWN_NAME.findall(report) if name in omitted]
            causes = (f"'{name}' does not compile:\n{omitted[name]}" for name in names)
            lines += [cause for cause in dict.fromkeys(causes) if cause not in lines]
        if flat.skipped and _UNKNOWN_NAME.search(" ".join(lines)):
            headers = ", ".join(f"<{name}>" for name in dict.fromkeys(flat.skipped))
            lines.append(f"If a name is from {headers}, add that header's folder to include_dirs=.")
        return Refusal("\n".join(["the source does not compile:", *lines]))

    def _check_variables(self, bound: Sequence[Any], names: Sequence[str]) -> None:
        variables.refuse_sizes(self.code, bound)
        for name in sorted(self.written and self.written & variables.set_by_host(self.code)):
            raise Refusal(
                f"both host code and the kernel write to '{name}', and host code does not run "
                "here. Make it a parameter of the kernel."
            )
        for variable in bound:
            if names.count(variable.spelling) > 1:
                raise Refusal(
                    f"the variable '{qualified(variable)}' becomes a parameter, and another has "
                    "its name. Rename one."
                )


def _fault(error: Any, files: Files, place_of: Callable[[Any], Place | None]) -> Fault:
    """It is reported at the user's line that is nearest to it, even if it arose in a library."""
    notes = [(note.spelling, place_of(note.location)) for note in error.children]
    requests = [at for text, at in notes if text.endswith(("requested here", "required here"))]
    own = place_of(error.location) or next(filter(None, requests), None)

    def line(at: Place | None, level: str, text: str) -> str:
        if at is None:
            return f"{level}: {text}"
        position, quoted = files.position(at)
        return f"{position}: {level}: {text}\n  {quoted}"

    shown = [line(at, "note", text) for text, at in notes[:2] if at and at != own]
    report = "\n".join([line(own, "error", error.spelling), *shown])
    return Fault(requests[-1] if requests else own, error.spelling, report)


def _is_overloaded(fault: Fault) -> bool:
    """The probe cannot take the type of a kernel that shares its name, as with CUDA's `norm`."""
    return fault.place is None and "overloaded function" in fault.message


def _fits(job: ParseJob, kernel: Any) -> bool:
    """Whether a launch with the job's types may mean it. A template's parameter has any type."""

    def words(text: str) -> set[str]:
        return {*re.findall(r"\w+|\*", text)} - {"const", "restrict", "__restrict"}

    parameters = libclang.children(kernel, CursorKind.PARM_DECL)
    own = [p.type.get_canonical().spelling for p in parameters]
    pairs = zip(own, job.overload, strict=False)
    return (
        (kernel.kind == CursorKind.FUNCTION_TEMPLATE) == bool(job.template)
        and len(own) == len(job.overload)
        and all("type-parameter" in a or words(a) == words(b) for a, b in pairs)
    )


def _find(
    code: DeviceCode, name: str, mark: str, faults: Sequence[Fault], job: ParseJob | None = None
) -> Any:
    """Templates of one name may exclude each other, so the compiler chooses among those."""
    found = code.functions(name, mark)
    found = [c for c in found if qualified(c) == name] or found
    found = [c for c in found if job and job.overload and _fits(job, c)] or found
    are_templates = mark == "global" and all(c.kind == CursorKind.FUNCTION_TEMPLATE for c in found)
    signatures = {
        (qualified(c), *(p.spelling for p in libclang.children(c, CursorKind.PARM_DECL)))
        for c in found
    }
    if len(found) == 1 or (are_templates and len(signatures) == 1):
        return found[0]
    if found:
        listed = sorted({qualified(c) for c in found})
        cure = f"Name one of {listed}" if listed[1:] else "Give one a name of its own"
        raise Refusal(f"'{name}' is defined {len(found)} times. {cure}.")
    # If the name is in the text, an error may have kept the parser from seeing its definition.
    near = []
    for file in code.files.names:
        for use in re.finditer(
            rf"\b{name.rpartition('::')[2]}\s*\(".encode(), code.files[file].text
        ):
            before = [
                x
                for x in faults
                if x.place and x.place.file == file and x.place.offset <= use.end()
            ]
            is_seen = any(d.has(Place(file, use.start())) for d in code.declarations)
            near += [] if is_seen else [fault.report for fault in before[-1:]]
    known = f" Its kernels are {code.kernels()}." if mark == "global" else ""
    raise Refusal("\n".join([f"the source has no __{mark}__ function '{name}'.{known}", *near[:3]]))


def _template_arguments(
    code: DeviceCode, kernel: Any, listed: dict[str | int, str]
) -> tuple[list[str], list[str]]:
    """The arguments as text, and the type parameters that are left open."""
    parameters = libclang.children(kernel, *_TEMPLATE_PARAMETERS)
    names = [p.spelling or f"_{i}" for i, p in enumerate(parameters)]
    by_position: dict[str | int, str] = dict(enumerate(names))
    given = {
        key if isinstance(key, str) else by_position.get(key, f"argument {len(listed)}"): value
        for key, value in listed.items()
    }
    if extra := [name for name in given if name not in names]:
        raise Refusal(f"template= gives {extra}, but the kernel's template parameters are {names}.")
    arguments: list[str] = []
    free: list[str] = []
    stated = 0
    for name, parameter in zip(names, parameters, strict=True):
        _, has_default, default = " ".join(t.spelling for t in parameter.get_tokens()).partition(
            "="
        )
        if name in given or has_default:
            arguments.append(given.get(name, default))
        elif parameter.kind == CursorKind.TEMPLATE_TYPE_PARAMETER and len(free) < len(STAND_INS):
            free.append(name)
            arguments.append(name)
        else:
            raise Refusal(f"template parameter '{name}' needs a value in template=.")
        stated = len(arguments) if name in given or not has_default else stated
    del arguments[stated or 1 :]  # a default may not mean the same outside the kernel's namespace
    # A name that only the arguments use, as the T of "Functor<T>", is open too.
    for name in "T", "scalar_t":
        is_used = any(re.search(rf"\b{name}\b", argument) for argument in arguments)
        if not free and name not in names and is_used and (name == "T" or not code.declares(name)):
            free.append(name)
    return arguments, free
