"""What is decided for a whole kernel before its tiles are shared out."""

from __future__ import annotations

from collections import defaultdict

from ..analysis.objects import Objects, accesses
from ..autodiff.policy import Forward
from ..intrinsics.entry import Simd
from ..intrinsics.table import INTRINSICS, primitive_of
from ..intrinsics.tiles import DOTS, Kind, tile_operation
from ..ir.nodes import Instruction
from ..ir.types import float_in
from ..kernel.nodes import If, Kernel, Loop, Node, is_pure, walk
from ..kernel.tiles import TileSizes

_ANY_ARGUMENT = "an argument"
_MOST_REPEATED = 4
"""Operations on floats, for each element of a tile that several loops need."""


class Plan:
    def __init__(self, kernel: Kernel, may_overlap: bool) -> None:
        """With `may_overlap`, two arguments may be one array."""
        self._objects, self._may_overlap = Objects(kernel), may_overlap
        self._private, self._forward = self._objects.private(), Forward(kernel, self._objects, ())
        self.sizes = self._forward.sizes or TileSizes(kernel, self._objects)
        self.users: dict[str, list[Node]] = defaultdict(list)
        for node in walk(kernel.body):
            for name in node.uses:
                self.users[name].append(node)
        self._accesses: dict[str, list[Instruction]] = defaultdict(list)
        for x in kernel:
            for name in self._arrays(x):
                self._accesses[name].append(x)
        self._readers: dict[str, set[Node]] = {}
        self.kept: set[str] = set()
        """The tiles that cost too much to be computed again in each loop that needs them, or that
        must have the same bits in all."""
        self._work: dict[str, int] = defaultdict(int)
        """For a tile of floats, the operations that an element of it takes."""
        for x in (x for x in kernel if self.sizes[x.name] > 1 and float_in(x.type) and is_pure(x)):
            if not (tile_operation(x) or _is_costly(x)):
                self._work[x.name] = 1 + sum(self._work[name] for name in {*x.uses})
        for x in reversed([*kernel]):
            self._note_readers(x)

    def _arrays(self, x: Instruction) -> set[str]:
        """Those of the arguments, in any set."""
        found = self._objects.touched(x) - self._private
        return {_ANY_ARGUMENT} if found and self._may_overlap else found

    def is_steady(self, x: Instruction) -> bool:
        """Whether it is a load that may as well happen later."""
        others = (y for name in self._arrays(x) for y in self._accesses[name])
        is_written = any(access.writes for y in others for access in accesses(y))
        return x.opcode == "load" and not is_written and self._forward.inputs(x.name) is not None

    def needs_barrier(self, x: Instruction) -> bool:
        """Whether another access of the program may come to one of its elements, from another
        thread, such that their order matters."""
        own = self._commutes_as(x)
        others = (y for name in self._arrays(x) for y in self._accesses[name] if y is not x)
        return any(not own or self._commutes_as(y) != own for y in others)

    def _commutes_as(self, x: Instruction) -> str:
        if x.opcode == "atomicrmw" and x.operation != "xchg" and not self.users[x.name]:
            return x.operation
        return "load" * (x.opcode == "load")

    def is_only_added(self, x: Instruction) -> bool:
        """Whether it is only added to an element of an argument, so its parts can be instead."""
        users = self.users[x.name]
        if len(users) != 1 or not isinstance(user := users[0], Instruction):
            return False
        return (
            self._commutes_as(user) == "fadd"
            and self.sizes.of(user) == 1
            and bool(self._arrays(user))
        )

    def is_only_a_factor(self, x: Instruction) -> bool:
        """Whether it is a transposed matrix that only products use, which can then do without."""
        swap = tile_operation(x)
        assert swap

        def takes_it(user: Node) -> bool:
            dot = tile_operation(user) if isinstance(user, Instruction) else None
            if not dot or dot.kind not in DOTS:
                return False
            batch, rows, length, columns = dot.numbers
            shapes = (batch, length, rows, 1), (batch, columns, length, 1)
            pairs = zip(dot.operands, shapes, strict=True)
            return all(shape == swap.numbers for v, shape in pairs if v.name == x.name)

        return swap.kind is Kind.SWAP and all(map(takes_it, self.users[x.name]))

    def _is_lazy(self, x: Instruction) -> bool:
        if x.opcode == "phi":
            owner = self._forward.owners[x.name]
            return isinstance(owner, If) and self.sizes[owner.condition] > 1
        if operation := tile_operation(x):
            return operation.kind is Kind.MAP
        return x.name not in self.kept and (is_pure(x) or self.is_steady(x))

    def _note_readers(self, x: Instruction) -> None:
        """Those are the nodes in whose loops its elements would be computed."""
        readers: set[Node] = set()
        for user in self.users[x.name] if x.name else ():
            if isinstance(user, Instruction) and self._is_lazy(user):
                readers |= self._readers.get(user.name, set())
            else:
                readers.add(self._forward.owners.get(getattr(user, "name", ""), user))
        self._readers[x.name] = readers
        is_repeated = len(readers) > 1 or any(self._repeats(y, x) for y in readers)
        users = self.users[x.name]
        is_long = len(readers) > 2 and len(users) > 1 and self._work[x.name] >= _MOST_REPEATED
        if is_long or (is_repeated and (_is_costly(x) or any(map(_picks_an_element, users)))):
            self.kept.add(x.name)

    def _repeats(self, reader: Node, x: Instruction) -> bool:
        operation = tile_operation(reader) if isinstance(reader, Instruction) else None
        loops = sum(isinstance(node, Loop) for node, _ in self._forward.places[reader])
        is_deeper = loops + isinstance(reader, Loop) > len(self._forward.loops(x.name))
        return is_deeper or bool(operation and operation.kind is Kind.REPEAT)


def _picks_an_element(node: Node) -> bool:
    """Others may be compared with that one. But two loops may fuse their arithmetic differently."""
    operation = tile_operation(node) if isinstance(node, Instruction) else None
    return bool(operation and operation.kind in (Kind.MAX, Kind.MIN, Kind.REDUCE))


def _is_costly(x: Instruction) -> bool:
    operation, name = tile_operation(x), primitive_of(x) or ""
    is_in_library = bool(name) and INTRINSICS[name].simd is Simd.LIBRARY
    return (
        is_in_library
        or name.startswith(("fast_", "div"))
        or bool(operation and operation.kind is Kind.MAP)
    )
