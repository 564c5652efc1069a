"""Which of a source's declarations a kernel reaches, by the references in the syntax tree.

Published files mix kernels with host code that needs PyTorch's or CUDA's headers, and with other
kernels that need what adbridge lacks. A reference in a template is not resolved until that is
instantiated, so a name reaches all its overloads and specialisations. A broken one among them
loses its body, and is refused only if the compiled kernel calls it.
"""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import count
from typing import Any, NamedTuple

from clang import cindex
from clang.cindex import CursorKind

from ...._abi.refusals import Refusal
from . import libclang
from .files import Edit, Files, FlatText, Place
from .libclang import CLASSES, FREE_FUNCTIONS, FUNCTIONS, SCOPES, is_marked, qualified

_REFERENCES = (
    CursorKind.DECL_REF_EXPR,
    CursorKind.TYPE_REF,
    CursorKind.TEMPLATE_REF,
    CursorKind.OVERLOADED_DECL_REF,
)
_UNNAMED_USE = CursorKind.USING_DIRECTIVE, CursorKind.NAMESPACE_ALIAS
_WORD = re.compile(rb"[A-Za-z_]\w*")
_TO_SEMICOLON = re.compile(rb"(\s*__(attribute|align)__\s*\([^;{}#]*)?\s*;")
_HEAD = re.compile(rb"\b(template\s*<|alignas\s*\()")
_DEVICE_FUNCTION = re.compile(rb"__device__[^;{}()]*\b(\w+)\s*\(")
_SPECIALISATION = re.compile(rb"\b(struct|class)\s+\w+\s*<")
_BOUNDS = re.compile(rb"(?is)(?:launch_bounds|maxnreg)\w*\s*\((.*?)\)\s*\w")
"""Only NVRTC reads these, so the syntax tree lacks their references."""
_UNPARSED = re.compile(rb"\b_*asm_*\b|__CUDA_ARCH__")
"""In such code, the syntax tree lacks references that a GPU's compiler will see."""


class Fault(NamedTuple):
    """An error of the parser's."""

    place: Place | None
    """The code to blame. For a template's instance, that is the code that asked for it."""
    message: str
    report: str


@dataclass(eq=False)
class Declaration:
    """A stretch of a file at namespace level. It may declare several things, as `int a, b;`."""

    file: str
    start: int
    end: int
    cursors: list[Any]
    scopes: tuple[Any, ...]
    edits: list[Edit] = field(default_factory=list)
    is_dropped: bool = False

    def has(self, place: Place | None) -> bool:
        return place is not None and place.file == self.file and self.start <= place[1] <= self.end

    @cached_property
    def names(self) -> set[str]:
        """A member that is defined outside its class goes by the class's name."""
        found = set()
        for cursor in self.cursors:
            while cursor.semantic_parent is not None and cursor.semantic_parent.kind in CLASSES:
                cursor = cursor.semantic_parent
            found.add(cursor.spelling.removeprefix("<deduction guide for ").removesuffix(">"))
            found.update(
                c.spelling for c in libclang.children(cursor, CursorKind.ENUM_CONSTANT_DECL)
            )
        return found

    @cached_property
    def references(self) -> list[Any]:
        """The declarations that it refers to, but for local ones."""
        uses = (r for cursor in self.cursors for r in libclang.descendants(cursor, *_REFERENCES))
        found = {target.hash: target for use in uses if (target := use.referenced) is not None}
        return [target for target in found.values() if not _is_local(target)]


def _is_local(target: Any) -> bool:
    if target.kind == CursorKind.OVERLOADED_DECL_REF:
        return False
    return target.semantic_parent is not None and target.semantic_parent.kind in FUNCTIONS


class DeviceCode:
    def __init__(self, unit: Any, files: Files) -> None:
        self.unit, self.files = unit, files
        self.declarations: list[Declaration] = []
        self._namespaces: list[Declaration] = []
        self._collect(unit.cursor, ())
        self._by_name: dict[str, list[Declaration]] = defaultdict(list)
        for declaration in self.declarations:
            for name in declaration.names:
                self._by_name[name].append(declaration)
        self.kept: dict[Declaration, None] = {}
        self._reached: set[str] = set()
        self.omitted: dict[str, str] = {}
        """The report for each name whose definition was removed."""
        self._without_body: dict[str, str] = {}
        """The same for functions, by libclang's identifier."""

    def _collect(self, parent: Any, scopes: tuple[Any, ...]) -> None:
        for cursor in parent.get_children():
            if cursor.kind.is_preprocessing() or not (at := self.files.place(cursor.extent.start)):
                continue
            if cursor.kind in SCOPES:
                self._namespaces.append(Declaration(*at, at.offset, [], (*scopes, cursor)))
                self._collect(cursor, (*scopes, cursor))
                continue
            start, end = self._start_of(at), self._end_of(cursor)
            around = scopes
            if scopes and not self._is_braced(scopes[-1], end):  # extern "C" before one declaration
                start, around = scopes[-1].extent.start.offset, scopes[:-1]
            around = tuple(s for s in around if self.files.place(s.extent.start) != at)  # a macro's
            made = Declaration(at.file, start, end, [cursor], around)
            while self.declarations and _overlap(last := self.declarations[-1], made):
                made.start, made.end = min(last.start, made.start), max(last.end, made.end)
                made.cursors[:0] = self.declarations.pop().cursors
            self.declarations.append(made)

    def _is_braced(self, scope: Any, end: int) -> bool:
        return scope.kind == CursorKind.NAMESPACE or scope.extent.end.offset > end

    def _start_of(self, at: Place) -> int:
        """An extent leaves out the outer of two template heads, and a leading `alignas`."""
        text = self.files[at.file].text
        boundary = max(text.rfind(mark, 0, at.offset) for mark in (b";", b"{", b"}", b"#"))
        if text[boundary : boundary + 1] == b"#":
            boundary = text.find(b"\n", boundary)
        head = _HEAD.search(text, boundary + 1, at.offset)
        return head.start() if head else at.offset

    def _end_of(self, cursor: Any) -> int:
        end, text = cursor.extent.end, self.files[cursor.extent.start.file.name].text
        offset: int = end.offset
        if _WORD.match(text, offset):  # an end in a macro's argument is given as the macro's start
            macro = cindex.Cursor.from_location(self.unit, end)
            if macro.kind == CursorKind.MACRO_INSTANTIATION:
                offset = macro.extent.end.offset
        return rest.end() if (rest := _TO_SEMICOLON.match(text, offset)) else offset

    def text_of(self, declaration: Declaration) -> bytes:
        return self.files[declaration.file].text[declaration.start : declaration.end]

    def declaration_of(self, cursor: Any) -> Declaration:
        return next(d for d in self._by_name[cursor.spelling] if cursor in d.cursors)

    def functions(self, name: str, mark: str) -> list[Any]:
        """The definitions of that name, which may be qualified, but for specialisations."""
        named = (c for d in self._by_name[name.rpartition("::")[2]] for c in d.cursors)
        return [
            c
            for c in named
            if c.kind in FREE_FUNCTIONS and f"::{qualified(c)}".endswith(f"::{name}")
            if c.get_num_template_arguments() <= 0 and is_marked(c, mark)
            if c.is_definition() or b"{" in self.text_of(self.declaration_of(c))
        ]

    def declares(self, name: str) -> bool:
        return bool(self._by_name.get(name))

    def kernels(self) -> list[str]:
        found = (c.spelling for d in self.declarations for c in d.cursors if is_marked(c, "global"))
        return [*dict.fromkeys(found)]

    def keep_kernel(self, kernel: Any, names: Iterable[str], fits: Callable[[Any], bool]) -> None:
        """Keep the kernel, what these other names stand for, and all that those refer to. Of the
        kernel's overloads, it keeps each that `fits`."""
        own = self._by_name[kernel.spelling]
        roots = [d for d in own if any(qualified(c) == qualified(kernel) for c in d.cursors)]
        roots = [d for d in roots if any(is_marked(c, "global") and fits(c) for c in d.cursors)]
        heads = (self.text_of(d).partition(b"{")[0] for d in roots)
        bounds = self.words(b" ".join(x for head in heads for x in _BOUNDS.findall(head)))
        roots += [d for d in self.declarations if d.cursors[0].kind in _UNNAMED_USE]
        self._keep(roots, [*names, *bounds])
        self._keep_for_other_gpus()

    def _keep_for_other_gpus(self) -> None:
        """A GPU's compiler may take other branches of an `#if __CUDA_ARCH__`, which the parser has
        not seen. One that defines a function that is reached is kept as it stands."""
        for file in self.files.names:
            text = self.files[file].text
            for start, end in self.files[file].branches_on(b"__CUDA_ARCH__"):
                scopes = [
                    d.scopes
                    for d in self._namespaces
                    if d.file == file and _covers(d.scopes[-1], start)
                ]
                branch = Declaration(file, start, end, [], scopes[-1] if scopes else ())
                defined = {name.decode() for name in _DEVICE_FUNCTION.findall(text, start, end)}
                if defined & self._reached and not any(
                    _overlap(branch, d) for d in [*self.declarations, *self.kept]
                ):
                    self._keep([branch], self.words(text[start:end]))

    def keep_named(self, name: str) -> bool:
        """For a reference that the tree does not show, as in an attribute. False if nothing new."""
        new = [d for d in self._by_name.get(name, ()) if d not in self.kept]
        self._keep(new, ())
        return bool(new)

    def _keep(self, due: list[Declaration], names: Iterable[str]) -> None:
        due = [*due, *self._named(names)]
        while due or (due := [*self._operators()]):
            if (declaration := due.pop()) not in self.kept:
                self.kept[declaration] = None
                self._reached |= declaration.names & self._types
                due += self._named(self._names_used(declaration))

    @cached_property
    def _types(self) -> set[str]:
        return {c.spelling for d in self.declarations for c in d.cursors if c.kind in CLASSES}

    def _named(self, names: Iterable[str]) -> Iterator[Declaration]:
        for name in set(names) - self._reached:
            if not _is_operator(name):
                self._reached.add(name)
                yield from filter(self._is_for_device, self._by_name.get(name, ()))

    def _operators(self) -> Iterator[Declaration]:
        """They are used without being named: all count whose operands' classes may occur."""
        for name in filter(_is_operator, [*self._by_name]):
            for declaration in self._by_name[name]:
                if declaration not in self.kept and self._is_for_device(declaration):
                    classes = {n for c in declaration.cursors for n in _operand_classes(c)}
                    if not classes or classes - (self._types - self._reached):
                        yield declaration

    def _is_for_device(self, declaration: Declaration) -> bool:
        def is_on_host(cursor: Any) -> bool:
            if cursor.kind not in FREE_FUNCTIONS or cursor.semantic_parent.kind in CLASSES:
                return False
            head = self.text_of(declaration).partition(b"(")[0]
            return not is_marked(cursor, "device") and b"constexpr" not in head

        return not all(map(is_on_host, declaration.cursors))

    def _names_used(self, declaration: Declaration) -> set[str]:
        names = {target.spelling for target in declaration.references}
        is_opaque = any(c.kind == CursorKind.UNEXPOSED_DECL for c in declaration.cursors)
        if is_opaque or _UNPARSED.search(self.text_of(declaration)):
            names |= self.words(self.text_of(declaration))
        return names

    def words(self, text: bytes) -> set[str]:
        """The names in code that has no syntax tree, and in the macros that it uses."""
        found: set[bytes] = set()
        while new := set(_WORD.findall(text)) - found:
            found |= new
            text = b" ".join(self.files.macros.get(word, b"") for word in new)
        return {word.decode() for word in found}

    def remove(self, faults: Sequence[Fault], needed: Sequence[Declaration]) -> bool:
        """Take out the code that has these faults, but for the `needed`. False if none could go."""
        by_part: dict[tuple[Declaration, int, int], tuple[Any, list[Fault]]] = {}
        for fault in faults:
            owner = next((d for d in self.kept if d.has(fault.place)), None)
            if owner and fault.place and owner not in needed and not owner.is_dropped:
                function, *span = self._part_at(owner, fault.place.offset)
                by_part.setdefault((owner, span[0], span[1]), (function, []))[1].append(fault)
        return any([self._remove_part(*part, *found) for part, found in by_part.items()])

    def _part_at(self, owner: Declaration, offset: int) -> tuple[Any, int, int]:
        """The function around a place, if any, and the least text that can go with it."""
        inside, start, end = owner.cursors, owner.start, owner.end
        if len(inside) == 1 and inside[0].kind in FUNCTIONS:
            return inside[0], start, end
        while outer := [c for c in inside if c.kind in CLASSES and _covers(c, offset)]:
            inside = [c for c in outer[0].get_children() if c.kind.is_declaration()]
            for member in (c for c in inside if _covers(c, offset)):
                is_friend = member.kind == CursorKind.FRIEND_DECL
                functions = libclang.children(member, *FUNCTIONS) if is_friend else [member]
                if functions and functions[0].kind in FUNCTIONS:
                    return functions[0], member.extent.start.offset, self._end_of(member)
            if not any(_covers(c, offset) for c in inside):  # the parser gave this member up
                text = self.files[owner.file].text
                ends = [self._end_of(c) for c in inside if c.extent.end.offset <= offset]
                starts = [c.extent.start.offset for c in inside if c.extent.start.offset > offset]
                opening = text.find(b"{", outer[0].location.offset) + 1
                gap = max([opening, *ends]), min([outer[0].extent.end.offset - 1, *starts])
                if gap[0] <= offset and b"(" in text[gap[0] : gap[1]]:
                    return None, *gap
        return None, start, end

    def _remove_part(
        self, owner: Declaration, start: int, end: int, function: Any, faults: list[Fault]
    ) -> bool:
        report = "\n".join(fault.report for fault in faults[:3])
        offsets = [fault.place.offset for fault in faults if fault.place]
        body = None if function is None else self._body_start(owner, function)
        edit = Edit(start, end)
        if body and min(offsets) >= body:
            self._without_body[function.get_usr()] = report
            is_declared = function.semantic_parent != function.lexical_parent
            edit = edit if is_declared and function in owner.cursors else Edit(body, end, ";")
        elif function is not None and function in owner.cursors:
            # Where its parameters are sound, calls might silently go to another overload.
            has_rivals = len([*filter(self._is_for_device, self._by_name[function.spelling])]) > 1
            is_sound = max(offsets) <= function.location.offset
            if is_sound and (has_rivals or any("redefinition" in x.message for x in faults)):
                return False
        if edit in owner.edits:
            return False
        for name in [function.spelling] if function is not None else owner.names:
            self.omitted.setdefault(re.sub(r"<.*>$", "", name), report)
        owner.edits = [x for x in owner.edits if not edit.start <= x.start <= edit.end] + [edit]
        owner.is_dropped = edit == Edit(owner.start, owner.end)
        return True

    def _body_start(self, owner: Declaration, function: Any) -> int | None:
        """With a constructor's initialisers. `None` if a macro wrote the function."""
        text, name = self.files[owner.file].text, function.location.offset
        bodies = libclang.children(function, CursorKind.COMPOUND_STMT)
        start: int = bodies[0].extent.start.offset if bodies else text.find(b"{", name, owner.end)
        if start <= name or text[start : start + 1] != b"{":
            return None
        initialisers = re.compile(rb"\)(\s*noexcept)?\s*:(?!:)").search(text, name, start)
        return initialisers.end() - 1 if initialisers else start

    def broken_callee(self, kernel: Any) -> str | None:
        """The report for a function that has lost its body, and that is called for certain."""
        due, seen = [kernel], set()
        while due:
            if (usr := (function := due.pop()).get_usr()) in self._without_body:
                return self._without_body[usr]
            if usr not in seen and function.kind == CursorKind.FUNCTION_DECL:
                seen.add(usr)
                uses = libclang.descendants(function, CursorKind.DECL_REF_EXPR)
                definitions = (use.get_definition() for use in uses)
                due += [d for d in definitions if d is not None and self.files.place(d.location)]
        return None

    def redirect(self, function: Any, number: int) -> None:
        """Wrap the body in macros, which a build may define to send its calls to a rule."""
        owner = self.declaration_of(function)
        names = [c.spelling for c in libclang.children(function, CursorKind.PARM_DECL)]
        body = self._body_start(owner, function)
        if not all(names) or body is None:
            raise Refusal(
                f"'{function.spelling}' has a rule, so its parameters need names, and its body "
                "cannot come from a macro."
            )
        macro, given = f"ADBRIDGE_RULE_{number}", ", ".join(names)
        result = f"decltype({function.spelling}({given}))"
        parameters = ", ".join(f"decltype({name}) {name}" for name in names)
        types = ", ".join(["decltype(adbridge_plain)", result, *(f"decltype({n})" for n in names)])
        opening = f"{macro}(auto adbridge_plain = []({parameters}) -> {result} {{)"
        closing = f"{macro}(}}; return adbridge_rule_{number}<{types}>({given});)"
        end = function.extent.end.offset - 1
        owner.edits += [Edit(body + 1, body + 1, opening), Edit(end, end, closing)]

    def rename_kernel(self, kernel: Any) -> str:
        """Give the kernel and its specialisations a name that no other function has."""
        old = kernel.spelling
        taken = self.words(b" ".join(map(self.text_of, self.kept)))
        new = next(name for n in count(1) if (name := old + "_" * n) not in taken)
        owners = {  # an explicit instantiation has its template's place
            (owner.file, cursor.location.offset): owner
            for owner in reversed(self._by_name[old])
            for cursor in owner.cursors
            if qualified(cursor) == qualified(kernel) and is_marked(cursor, "global")
        }
        for (file, at), owner in owners.items():
            word = _WORD.match(self.files[file].text, at)
            if not word or word[0].decode() != old:
                raise Refusal(
                    f"a macro names the kernel '{old}', and another function has that name too. "
                    "Rename the kernel."
                )
            owner.edits.append(Edit(at, word.end(), new))
        return qualified(kernel).removesuffix(old) + new

    def flatten(self) -> FlatText:
        """Each declaration stands in scopes of its own, whatever macros opened the original ones.
        Every namespace stays, as a using-directive may name it."""
        kept: dict[str, list[tuple[int, int]]] = defaultdict(list)
        edits: dict[str, list[Edit]] = defaultdict(list)
        chosen = [d for d in self.kept if not d.is_dropped]
        for d in sorted([*self._namespaces, *chosen], key=lambda d: (d.start, d.end)):
            kept[d.file].append((d.start, d.end))
            scopes = (
                ["namespace cuda::std {"] if self.specialises_std(d) else map(_opening, d.scopes)
            )
            opening = Edit(d.start, d.start, "".join(scopes))
            closing = Edit(d.end, d.end, ";" * bool(d.cursors) + "}" * len(d.scopes))
            edits[d.file] += [opening, *self._made_public(d), *d.edits, closing]
        return self.files.flatten(kept, edits)

    def specialises_std(self, declaration: Declaration) -> bool:
        """Such a declaration moves to the scope of libcu++, which has the template."""
        if [scope.spelling for scope in declaration.scopes] != ["std"] or not declaration.cursors:
            return False
        namesakes = (d for name in declaration.names for d in self._by_name[name])
        return all(_SPECIALISATION.search(self.text_of(d).partition(b"{")[0]) for d in namesakes)

    def _made_public(self, declaration: Declaration) -> Iterator[Edit]:
        """The entry point fills a struct's fields."""
        text = self.files[declaration.file].text
        for cursor in declaration.cursors:
            if cursor.kind in CLASSES and text.startswith(b"}", cursor.extent.end.offset - 1):
                brace = text.find(b"{", cursor.location.offset, declaration.end) + 1
                yield from [Edit(brace, brace, "public:")] * bool(brace)


def _opening(scope: Any) -> str:
    if scope.kind == CursorKind.LINKAGE_SPEC:
        return 'extern "C" {'
    return f"{'inline ' * libclang.is_inline_namespace(scope)}namespace {scope.spelling} {{"


def _overlap(a: Declaration, b: Declaration) -> bool:
    return a.file == b.file and a.start < b.end and b.start < a.end


def _covers(cursor: Any, offset: int) -> bool:
    return bool(cursor.extent.start.offset <= offset < cursor.extent.end.offset)


def _is_operator(name: str) -> bool:
    return bool(re.match(r"operator\b", name))


def _operand_classes(function: Any) -> Iterator[str]:
    for parameter in libclang.children(function, CursorKind.PARM_DECL):
        kind = parameter.type.get_canonical()
        kind = kind.get_pointee() if kind.get_pointee().spelling else kind
        if name := kind.get_declaration().spelling:
            yield name
