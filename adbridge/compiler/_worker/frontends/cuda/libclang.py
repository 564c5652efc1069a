"""libclang, which reads on past errors, and questions about its syntax tree."""

from __future__ import annotations

import ctypes
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from clang import cindex
from clang.cindex import CursorKind, TypeKind

from ...toolchain import preludes

FREE_FUNCTIONS = (CursorKind.FUNCTION_DECL, CursorKind.FUNCTION_TEMPLATE)
FUNCTIONS = (
    *FREE_FUNCTIONS,
    CursorKind.CXX_METHOD,
    CursorKind.CONSTRUCTOR,
    CursorKind.DESTRUCTOR,
    CursorKind.CONVERSION_FUNCTION,
)
SCOPES = (CursorKind.NAMESPACE, CursorKind.LINKAGE_SPEC)
CLASSES = (
    CursorKind.CLASS_DECL,
    CursorKind.STRUCT_DECL,
    CursorKind.UNION_DECL,
    CursorKind.CLASS_TEMPLATE,
    CursorKind.CLASS_TEMPLATE_PARTIAL_SPECIALIZATION,
)
_DEFINES = "/adbridge/defines.h"
_OPTIONS = (
    *("-std=c++17", "-nostdinc", "-fno-access-control", "-mlong-double-64", "-fno-spell-checking"),
    *("-w", "-Wno-everything", "-ferror-limit=0", "-ftemplate-backtrace-limit=0"),
)
_KEEP_GOING = 0x200  # past a missing header; the Python binding has no name for it
_SETTINGS = cindex.TranslationUnit.PARSE_DETAILED_PROCESSING_RECORD | _KEEP_GOING
_RECURSE = 2
_HARMLESS = "file not found", "loop to follow '#pragma"

for _number in 32, 39:  # _Float16 and __bf16, which the binding lacks
    if _number not in (kind.value for kind in filter(None, TypeKind._kinds)):
        setattr(TypeKind, f"FLOAT_{_number}", TypeKind(_number))


def read(
    name: str,
    files: Mapping[str, bytes],
    prelude: str,
    defines: str = "",
    include_dirs: Sequence[str] = (),
) -> Any:
    """`files` stand in for those on disk. `defines` follow the `prelude`."""

    def precompile(header: Path, result: Path) -> None:
        arguments = ["-xc++-header", *_OPTIONS, f"-I{header.parent}"]
        incomplete = cindex.TranslationUnit.PARSE_INCOMPLETE
        cindex.Index.create().parse(header, arguments, None, _SETTINGS | incomplete).save(result)

    first = preludes.options_for("#define ADBRIDGE_PARSING\n" + prelude, "libclang", precompile)
    return cindex.Index.create(excludeDecls=True).parse(
        name,
        ["-xc++", *_OPTIONS, *first, "-include", _DEFINES, *(f"-I{x}" for x in include_dirs)],
        [(_DEFINES, defines), *files.items()],
        _SETTINGS,
    )


def is_users(file: str) -> bool:
    return file != _DEFINES and not file.startswith(str(preludes.folder()))


def errors_of(unit: Any) -> list[Any]:
    errors = (d for d in unit.diagnostics if d.severity >= cindex.Diagnostic.Error)
    return [d for d in errors if not any(words in d.spelling for words in _HARMLESS)]


def is_marked(cursor: Any, *marks: str) -> bool:
    """With "global" for `__global__`, and so on."""
    children = cursor.get_children()
    return any(c.kind == CursorKind.ANNOTATE_ATTR and c.spelling in marks for c in children)


def children(cursor: Any, *kinds: Any) -> list[Any]:
    numbers = {kind.value for kind in kinds}
    return [c for c in cursor.get_children() if c._kind_id in numbers]


def descendants(cursor: Any, *kinds: Any) -> list[Any]:
    """By one call into libclang. `walk_preorder` makes one for each node, and is far slower."""
    numbers, found = {kind.value for kind in kinds}, []

    def visit(child: Any, _parent: Any, _data: Any) -> int:
        if child._kind_id in numbers:
            child._tu = cursor._tu
            found.append(child)
        return _RECURSE

    cindex.conf.lib.clang_visitChildren(cursor, cindex.callbacks["cursor_visit"](visit), None)
    return found


def scopes_of(cursor: Any) -> Iterator[Any]:
    """The namespaces that it is a member of, from the outside in."""
    if (parent := cursor.semantic_parent) is not None and parent.kind in SCOPES:
        yield from scopes_of(parent)
        yield from [parent] * (parent.kind == CursorKind.NAMESPACE)


def qualified(cursor: Any) -> str:
    return "::".join(filter(None, [c.spelling for c in (*scopes_of(cursor), cursor)]))


def _ask(function: str, cursor: Any, result: Any = ctypes.c_uint) -> Any:
    """For a function of libclang's that the binding lacks."""
    return ctypes.CFUNCTYPE(result, cindex.Cursor)((function, cindex.conf.lib))(cursor)


def is_inline_namespace(cursor: Any) -> bool:
    return bool(_ask("clang_Cursor_isInlineNamespace", cursor))


def is_anonymous_member(field: Any) -> bool:
    """A union or a struct whose members count as the enclosing class's."""
    return bool(_ask("clang_Cursor_isAnonymousRecordDecl", field.type.get_declaration()))


def has_initialiser(variable: Any) -> bool:
    """A default constructor's call, which stands at the name, does not count."""
    given = _ask("clang_Cursor_getVarDeclInitializer", variable, cindex.Cursor)
    if given == cindex.conf.lib.clang_getNullCursor():
        return False
    name_end = variable.location.offset + len(variable.spelling.encode())
    return given.kind != CursorKind.CALL_EXPR or given.extent.end.offset > name_end
