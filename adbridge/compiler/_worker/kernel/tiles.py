"""Which values are tiles, and of how many elements. intrinsics/tiles.py says what a tile is."""

from __future__ import annotations

from collections import defaultdict

from ..analysis.objects import Objects, is_block_move
from ..intrinsics.tiles import Kind, is_tile_operation, tile_operation
from ..ir.nodes import Instruction
from .nodes import Kernel, Loop, Region
from .verify import InvalidKernel


def has_tiles(kernel: Kernel) -> bool:
    return any(map(is_tile_operation, kernel))


class TileSizes:
    """A least fixed point: all is a scalar, of size 1, until it is found to be computed from a
    tile. A tape, or any other memory of the program's own, has a whole tile in each place."""

    def __init__(self, kernel: Kernel, objects: Objects) -> None:
        self._objects, self._private = objects, objects.private()
        self._values: dict[str, int] = defaultdict(lambda: 1)
        self._held: dict[str, int] = defaultdict(lambda: 1)
        self._effects: dict[Instruction, int] = {}
        known = None
        while known != (known := (dict(self._values), dict(self._held))):
            self._visit(kernel.body, 1)

    def __getitem__(self, name: str) -> int:
        return self._values.get(name, 1)

    def of(self, x: Instruction) -> int:
        """How many times it is carried out."""
        return self._effects.get(x) or self[x.name]

    def held(self, pointer: str) -> int:
        """In each place of the program's own memory there; 0 for other memory."""
        return max((self._held[o] for o in self._objects(pointer) & self._private), default=0)

    def _note(self, x: Instruction, least: int = 1) -> int:
        size = max([least, self[x.name], *(self[name] for name in x.uses)])
        if x.name:
            self._values[x.name] = size
        return size

    def _instruction(self, x: Instruction, mask: int) -> None:
        if (operation := tile_operation(x)) and operation.kind is not Kind.MAP:
            if mask > 1:
                raise InvalidKernel(f"{x.name} needs all of a tile's elements, but is masked")
            self._values[x.name] = operation.size
            return
        pointers = [v.name for v in x.operands if v.type == "ptr"]
        held = max(map(self.held, pointers), default=0)
        if x.address:
            held = self.held(x.address)
            held = self._effects[x] = self._note(x, max(mask, held))
            pointers = [x.address]
        elif not x.name and not is_block_move(x):
            self._effects[x] = self._note(x, mask)
        else:
            self._note(x)
        for pointer in pointers:  # objects that one pointer may lead to are laid out alike
            size = held if x.address or is_block_move(x) else self.held(pointer)
            self._held |= dict.fromkeys(self._objects(pointer) & self._private, size)

    def _visit(self, region: Region, mask: int) -> None:
        for node in region:
            if isinstance(node, Instruction):
                self._instruction(node, mask)
                continue
            own = max(self[name] for name in node.uses)
            if isinstance(node, Loop):
                if own > 1:
                    raise InvalidKernel(f"a tile decides how long the loop over {node.index} is")
                for x in node.carried:
                    self._note(x)
            for inner in node.regions:
                self._visit(inner, max(mask, own))
            for x in node.results:
                self._note(x, own)
