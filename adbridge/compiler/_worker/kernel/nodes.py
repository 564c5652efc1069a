"""A region is a list of LLVM's instructions, branches and loops.

A value is visible only in its own region, and in those inside it. It leaves through a *result* of
the branch or the loop. Results and carried values are `phi` instructions with no labels.
"""

from __future__ import annotations

from collections.abc import Callable, Container, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import TypeAlias

from ..._abi.dtypes import FLOATS
from ..intrinsics import table
from ..intrinsics.entry import PURE
from ..intrinsics.opaque import is_opaque
from ..intrinsics.threads import THREAD_ID
from ..ir import parser
from ..ir.nodes import BINARY, CASTS, COMPARISONS, Instruction, Value
from ..ir.types import is_integer, is_scalar

LABEL = ".var"
"""In a value's name, it follows that of the source's variable."""
_PURE = BINARY | CASTS | COMPARISONS
_PURE |= {"fneg", "select", "freeze", "getelementptr", "extractvalue", "insertvalue"}
_PURE |= {"extractelement", "insertelement", "shufflevector"}


@dataclass(eq=False)
class If:
    condition: str
    then: Region
    otherwise: Region
    results: list[Instruction] = field(default_factory=list)
    """Each has its value from `then`, and its value from `otherwise`."""

    @property
    def regions(self) -> tuple[Region, ...]:
        return self.then, self.otherwise

    @property
    def uses(self) -> list[str]:
        return [self.condition]


@dataclass(eq=False)
class Loop:
    """The body runs at least once."""

    index: str
    """An i64 that counts the iterations from 0."""
    body: Region
    carried: list[Instruction] = field(default_factory=list)
    """Each has its initial value, and its value in the next iteration."""
    results: list[Instruction] = field(default_factory=list)
    """Each has a value of the last iteration."""
    again: str = ""
    """Whether another iteration follows. Without it, `count` decides."""
    count: str = ""
    """The trip count, an i64, if that is known before the loop starts."""
    is_reversed: bool = False
    """The index falls from `count` - 1."""
    is_search: bool = False
    """It is a part of a search that has been split."""

    @property
    def regions(self) -> tuple[Region, ...]:
        return (self.body,)

    @property
    def uses(self) -> list[str]:
        return [*filter(None, [self.again, self.count])]


Node: TypeAlias = "Instruction | If | Loop"
Region: TypeAlias = "list[Node]"


@dataclass
class Kernel:
    parameter_names: list[str]
    """All are pointers."""
    body: Region
    fresh: Callable[[], str]
    """Gives a new name."""
    labels: dict[str, str] = field(default_factory=dict)
    """What a person would call some of the values: the source's name, or "d_" and that."""

    def __iter__(self) -> Iterator[Instruction]:
        return instructions(self.body)


def label_in(name: str) -> str:
    """The source's name for a value, if it has one."""
    return name.partition(LABEL)[0].rpartition(".")[2].lstrip("%") * (LABEL in name)


def named_after(fresh: str, other: object) -> str:
    """A `fresh` name, with any label that the other has."""
    label = label_in(other) if isinstance(other, str) else ""
    return f"{fresh}.{label}{LABEL}" if label else fresh


def phi(name: str, kind: str, *values: str) -> Instruction:
    return Instruction(name, "phi", kind, tuple(Value(kind, value) for value in values))


def zero(kind: str) -> str:
    if not is_scalar(kind):
        return "zeroinitializer"
    return "0.0" if kind in FLOATS else {"ptr": "null", "i1": "false"}.get(kind, "0")


def walk(region: Region) -> Iterator[Node]:
    """Every node at any depth, with the carried values and results, in the order of the text."""
    due = region[::-1]
    while due:
        yield (node := due.pop())
        if not isinstance(node, Instruction):
            due += reversed(node.results)
            due += (x for inner in reversed(node.regions) for x in reversed(inner))
            due += reversed(node.carried) if isinstance(node, Loop) else ()


def instructions(region: Region) -> Iterator[Instruction]:
    return (x for x in walk(region) if isinstance(x, Instruction))


def defined_in(region: Region) -> set[str]:
    named = (
        x.name if isinstance(x, Instruction) else getattr(x, "index", "") for x in walk(region)
    )
    return {*filter(None, named)}


def substitute(region: Region, values: Mapping[str, str]) -> None:
    """Replace each use of these names, in place."""
    for at, node in enumerate(region):
        if isinstance(node, Instruction):
            region[at] = node.renamed(values)
            continue
        for inner in node.regions:
            substitute(inner, values)
        substitute_own(node, values)


def substitute_own(node: If | Loop, values: Mapping[str, str]) -> None:
    """As `substitute`, for the node's own operands and not those in its regions."""
    node.results = [x.renamed(values) for x in node.results]
    if isinstance(node, If):
        node.condition = values.get(node.condition, node.condition)
    else:
        node.carried = [x.renamed(values) for x in node.carried]
        node.again, node.count = (values.get(name, name) for name in (node.again, node.count))


def copied(kernel: Kernel, region: Region, names: dict[str, str], renames: bool = True) -> Region:
    """If it `renames`, all that it defines gets a new name, which is added to the `names`."""

    def copy(x: Instruction) -> Instruction:
        return x.renamed(names).but(name=names.get(x.name, x.name))

    def visit(region: Region) -> Iterator[Node]:
        for node in region:
            if isinstance(node, Instruction):
                yield copy(node)
                continue
            inner, results = [[*visit(x)] for x in node.regions], [*map(copy, node.results)]
            if isinstance(node, If):
                yield If(names.get(node.condition, node.condition), inner[0], inner[1], results)
                continue
            again, count = (names.get(name, name) for name in (node.again, node.count))
            carried = [*map(copy, node.carried)]
            index = names.get(node.index, node.index)
            yield Loop(index, inner[0], carried, results, again, count, node.is_reversed)

    for name in sorted(defined_in(region)) if renames else ():
        names[name] = kernel.fresh()
        if name in kernel.labels:
            kernel.labels[names[name]] = kernel.labels[name]
    return [*visit(region)]


def remove(region: Region, unwanted: Container[Node]) -> None:
    """At any depth, in place."""
    region[:] = [node for node in region if node not in unwanted]
    for node in region:
        if not isinstance(node, Instruction):
            node.results = [x for x in node.results if x not in unwanted]
            for inner in node.regions:
                remove(inner, unwanted)
        if isinstance(node, Loop):
            node.carried = [x for x in node.carried if x not in unwanted]


def replace(region: Region, code: Mapping[Instruction, Region]) -> None:
    """Some instructions by their `code`: at any depth, in place."""
    nodes, region[:] = [*region], []
    for node in nodes:
        if isinstance(node, Instruction):
            region += code.get(node, [node])
            continue
        for inner in node.regions:
            replace(inner, code)
        region.append(node)


def is_pure(x: Instruction) -> bool:
    """Whether its operands alone decide its value, and it has no effect."""
    if not x.callee:
        return x.opcode in _PURE
    if not x.name or any(operand.type == "ptr" for operand in x.operands):
        return False
    if x.intrinsic or x.callee == THREAD_ID or is_opaque(x):
        return True
    return PURE in (table.declaration(x.callee) or "")


def is_index_arithmetic(x: Instruction) -> bool:
    """Whether it is cheap, is about integers or addresses, and may run where it did not before."""
    kinds = x.type, *(operand.type for operand in x.operands)
    is_discrete = all(kind == "ptr" or is_integer(kind) for kind in kinds)
    return is_discrete and is_pure(x) and not x.opcode.endswith(("div", "rem"))


class Builder:
    """Appends instructions to a region."""

    def __init__(self, kernel: Kernel, region: Region) -> None:
        self.kernel, self.fresh, self.region = kernel, kernel.fresh, region
        self.metadata: Mapping[str, str] = {}
        """The source position of what it writes."""

    @contextmanager
    def inside(self, region: Region) -> Iterator[None]:
        outer, self.region = self.region, region
        yield
        self.region = outer

    def effect(self, text: str) -> Instruction:
        self.region.append(x := parser.instruction(text, self.metadata))
        return x

    def add(self, text: str) -> Instruction:
        """With a new name for its value."""
        return self.effect(f"{self.fresh()} = {text}")

    def value(self, text: str) -> str:
        return self.add(text).name

    def thread_id(self, which: int) -> str:
        return self.value(f"call i32 @{THREAD_ID}(i32 {which})")

    def copy(self, x: Instruction) -> str:
        """With a new name, if it has one."""
        self.region.append(x.but(name=(name := x.name and self.fresh())))
        return name
