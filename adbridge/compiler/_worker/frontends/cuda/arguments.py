"""A kernel's parameters as a flat list of arguments. clang resolves their types, through typedefs,
macros and templates, in a *probe*: a few declarations that follow the device code."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

from clang.cindex import CursorKind, TypeKind

from ...._abi.dtypes import BY_BUILTIN, FLOAT_DTYPES
from ...._abi.jobs import ANY_DTYPE, DeviceSource, KernelArg
from ...._abi.refusals import Refusal
from . import libclang
from .wrapper import ACCESSOR_DATA, template_id, type_for

STAND_INS = ("long double", "__int128", "unsigned __int128", "wchar_t", "char32_t", "char16_t")
"""For template parameters that the arrays' dtypes will settle. No array has these types."""
_SCOPE = "adbridge_probe"


class Probe:
    """`names` are those of the kernel's parameters, and then of its variables. If a parameter's
    type `is_computed` from an open one, as `acc_type<T, true>` is, each float is tried for that."""

    def __init__(
        self,
        source: DeviceSource,
        open_types: Sequence[str],
        names: Sequence[str],
        is_computed: bool,
    ) -> None:
        self._source, self._names = source, names
        self._open = dict(zip(open_types, STAND_INS, strict=False))
        self._trials = [(n, dtype) for n in open_types for dtype in FLOAT_DTYPES if is_computed]

    def text(self) -> str:
        return '\n#line 1 "template="\n' + self._scope(_SCOPE, self._open)

    def trials(self) -> str:
        """More text, whose errors mean only that the kernel does not take that float."""
        return "".join(
            self._scope(f"{_SCOPE}{i}", self._open | {name: type_for(self._source, name, dtype)})
            for i, (name, dtype) in enumerate(self._trials)
        )

    def _scope(self, scope: str, types: Mapping[str, str]) -> str:
        variables = ", ".join(f"decltype(::{name})" for name in self._source.variables)
        return (
            f"namespace {scope} {{ {''.join(f'using {n} = {t};' for n, t in types.items())}\n"
            f"using Kernel = decltype({template_id(self._source)}); "
            f"using Variables = void({variables}); "
            "template <class... A> constexpr int complete(void (*)(A...)) "
            "{ return (0 + ... + sizeof(A)); } "
            "constexpr int size = complete((Kernel*)nullptr) + complete((Variables*)nullptr); }\n"
        )

    def arguments(self, unit: Any) -> tuple[KernelArg, ...]:
        scopes = {c.spelling: c for c in libclang.children(unit.cursor, CursorKind.NAMESPACE)}
        args = self._arguments_in(scopes[_SCOPE])
        found: dict[tuple[int, str], dict[str, str]] = {}
        for i, (name, dtype) in enumerate(self._trials):
            try:
                tried = self._arguments_in(scopes[f"{_SCOPE}{i}"])
            except Refusal:
                continue
            for at, arg in enumerate(tried if len(tried) == len(args) else ()):
                found.setdefault((at, name), {})[dtype] = arg.type
        for (at, name), dtypes in found.items():
            arg = args[at]
            if any(
                own != (dtype if arg.type == name else arg.type) for dtype, own in dtypes.items()
            ):
                args[at] = replace(arg, type=name, open=True, follows=tuple(dtypes.items()))
        return tuple(args)

    def _arguments_in(self, scope: Any) -> list[KernelArg]:
        aliases = {c.spelling: c for c in libclang.children(scope, CursorKind.TYPE_ALIAS_DECL)}
        found = (aliases.get(name) for name in ("Kernel", "Variables"))
        lists = [c.underlying_typedef_type.get_canonical() for c in found if c is not None]
        types = [t for x in lists if x.kind == TypeKind.FUNCTIONPROTO for t in x.argument_types()]
        if len(types) != len(self._names):
            raise Refusal(
                "the kernel has a pack of parameters. Call it from a kernel that lists them."
            )
        flatten = _Flatten({stand_in: name for name, stand_in in self._open.items()})
        names = [name or f"_{i}" for i, name in enumerate(self._names)]
        return [
            replace(arg, parameter=i)
            for i, (name, kind) in enumerate(zip(names, types, strict=True))
            for arg in flatten(kind, name, "")
        ]


class _Flatten:
    """Gives the numbers and pointers in a type. `path` leads to it within the parameter."""

    def __init__(self, open_types: Mapping[str, str]) -> None:
        self._open = open_types

    def __call__(self, kind: Any, parameter: str, path: str) -> Iterator[KernelArg]:
        kind, name = kind.get_canonical(), parameter + path
        plain = " ".join(w for w in kind.spelling.split() if w not in ("const", "volatile"))
        if plain in self._open or plain in BY_BUILTIN:
            dtype = self._open.get(plain) or BY_BUILTIN[plain].name
            yield KernelArg(name, 0, path, dtype, plain in self._open, kind.get_size())
        elif kind.kind == TypeKind.ENUM:
            yield from self(kind.get_declaration().enum_type, parameter, path)
        elif kind.kind == TypeKind.CONSTANTARRAY:
            for i in range(kind.element_count):
                yield from self(kind.element_type, parameter, f"{path}[{i}]")
        elif kind.kind == TypeKind.RECORD and plain.startswith("at::") and "Accessor<" in plain:
            yield from self._accessor(kind, name, path)
        elif kind.kind == TypeKind.RECORD and (found := self._fields(kind, parameter, path)) != [
            None
        ]:
            yield from filter(None, found)
        elif kind.kind == TypeKind.POINTER and (array := self._array(kind.get_pointee(), name)):
            yield replace(array, path=path)
        else:
            raise Refusal(
                f"parameter '{name}' has the type {kind.spelling}. A kernel can take numbers, "
                "accessors, pointers to numbers, to void or to structs of like numbers, and plain "
                "structs of these."
            )

    def _fields(self, kind: Any, parameter: str, path: str) -> Sequence[KernelArg | None]:
        """`[None]` unless they account for all of it."""
        declaration, members = kind.get_declaration(), [*kind.get_fields()]
        bases = libclang.children(declaration, CursorKind.CXX_BASE_SPECIFIER)
        # libclang does not list the bases of a template's instance.
        is_whole = members[0].get_field_offsetof() == 0 if members else kind.get_size() == 1
        if any(m.is_bitfield() for m in members) or not (is_whole or bases):
            return [None]
        parts = [[*self(base.type, parameter, path)] for base in bases]
        for member in members:
            step = "" if libclang.is_anonymous_member(member) else f".{member.spelling}"
            parts.append([*self(member.type, parameter, path + step)])
        if declaration.kind == CursorKind.UNION_DECL:  # as of glm's x, r and s
            alike = len({(x.type, x.width) for part in parts for x in part}) == 1
            return max(parts, key=len) if alike else [None]
        args = [arg for part in parts for arg in part]
        return args if len({arg.path for arg in args}) == len(args) else [None]

    def _array(self, element: Any, name: str) -> KernelArg | None:
        """A pointer to this type, if it is made of numbers of one type."""
        const = element.is_const_qualified() or element.spelling.startswith("const ")
        if element.kind == TypeKind.VOID:
            return KernelArg(name, 0, "", ANY_DTYPE, False, 1, width=1, const=const)
        parts = [replace(arg, name=name, path="") for arg in self(element, name, "")]
        if not parts or any(part != parts[0] or part.width for part in parts):
            return None
        if parts[0].bytes * len(parts) != element.get_size():
            return None  # padded
        return replace(parts[0], width=len(parts), const=const, align=element.get_align())

    def _accessor(self, kind: Any, name: str, path: str) -> Iterator[KernelArg]:
        """Its array, and then the size of each axis."""
        element, index = (kind.get_template_argument_type(i) for i in (0, 3))
        rank = kind.get_declaration().get_template_argument_unsigned_value(1)
        if not (array := self._array(element.get_canonical(), name)):
            raise Refusal(f"'{name}' is an accessor of {element.spelling}, which is not a number.")
        yield replace(array, path=path + ACCESSOR_DATA, rank=rank)
        for axis in range(rank):
            (size,) = self(index, f"{name}.size({axis})", "")
            yield replace(size, path=f"{path}.adbridge_sizes[{axis}]", size_of=(name, axis))
