"""Keeps the names of the source's variables through the optimiser, for code that people read."""

from __future__ import annotations

from collections.abc import Collection, Mapping

from ..ir.function import Function, Line
from ..ir.nodes import Instruction
from ..ir.positions import position_of
from ..ir.syntax import plain_name
from ..ir.types import is_scalar
from ..kernel.nodes import LABEL
from ..thread import Thread
from ..toolchain import cpp

_MARK = "adbridge_label"


def label_variables(thread: Thread) -> None:
    """clang names only a variable's memory. So each value that is stored there is marked, until
    the variables have become values."""
    written, labels = cpp.identifiers(thread.instance.source.text) - {"this"}, list[str]()
    for function in thread.module.definitions():
        if any(position_of(thread.module, x) for x in function):
            _mark(function, written, labels)
    thread.module.declare(f"declare void @{_MARK}(...) nounwind")
    thread.inline([thread.entry, *thread.rule_functions], "sroa")
    for function in thread.module.definitions():
        names, known = dict[str, str](), function.definitions()
        for x in (x for x in function if x.callee == _MARK):
            number, (_, value) = x.operands
            if value in known and LABEL not in value:
                names.setdefault(value, f"%{labels[int(number.name)]}{LABEL}.of{len(names)}")
        function.rewrite(lambda x: [] if x.callee == _MARK else None)
        _rename(function, names)


def _rename(function: Function, names: Mapping[str, str]) -> None:
    function.rewrite(lambda x: [x.renamed(names).but(name=names.get(x.name, x.name))])


def _mark(function: Function, written: Collection[str], labels: list[str]) -> None:
    own = {}
    for x in (x for x in function.entry if x.opcode == "alloca"):
        name = plain_name(x.name).removesuffix(".addr")
        # clang numbers a second variable of the same name.
        shorter = (name[:n] for n in range(len(name), len(name.rstrip("0123456789")) - 1, -1))
        if label := next((word for word in shorter if word in written), ""):
            own[x.name] = label

    def marked(x: Instruction) -> list[Line] | None:
        if not (x.stored and x.address in own and is_scalar(x.type)):
            return None
        labels.append(own[x.address])
        return [x, f"call void (...) @{_MARK}(i32 {len(labels) - 1}, {x.stored})"]

    function.rewrite(marked)
    _rename(function, {old: f"%{label}{LABEL}{n}" for n, (old, label) in enumerate(own.items())})
