"""State spaces, with the checks of bounds, alignment and races."""

import itertools
from typing import NamedTuple

from .parse import BASES, Fault

WINDOWS = {"shared": 0x71 << 48, "local": 0x72 << 48, "const": 0x73 << 48, "global": 0}
WINDOWS["param"] = 0x74 << 48
"""What `cvta` adds to an address in a space, to make it generic."""
_SPACE_AT = {start >> 48: space for space, start in WINDOWS.items()}
_HEAP = 0x7D << 48


def space_of(generic):
    return _SPACE_AT.get(generic >> 48, "global")


class Change(NamedTuple):
    """The last one at an address."""

    block: object
    releases: int
    barriers: int
    warp: object
    collectives: int
    writers: set
    """With the threads that stored the same value since."""
    access: str
    """ "store", "atomic", or "cas", whose loop may start with a plain load."""


class Memory:
    """One launch's. `arrays` has the bytes of each live allocation, by address."""

    def __init__(self, program, arrays, heap):
        self.const, self.heap, self.changes = program.images["const"], heap, {}
        self.arrays = [*arrays.items(), (BASES["global"], program.images["global"])]
        self.recent, self.freed = (0, b""), []
        self._known = {}  # the few arrays that this launch has come to

    def allocate(self, size):
        """The driver's `malloc`."""
        address = _HEAP + (self.heap.count << 32)
        self.heap.count += 1
        self.heap[address] = bytearray(b"\xff" * size)
        return address

    def free(self, address):
        if address and address not in self.heap:
            raise Fault(f"free({address:#x}) is not of a live allocation")
        self.freed.append(self.heap.pop(address, None))  # races are tracked by its identity
        self.recent = 0, b""

    def find(self, thread, space, address, size):
        """The space, the bytes that hold the address, and its place in them."""
        if space is None:
            space = space_of(address)
            address -= WINDOWS[space]
        if address % size:
            raise Fault(f"the {space} address {address:#x} is not aligned to {size} bytes")
        if space == "global":
            start, content = self.recent
            if not 0 <= address - start <= len(content) - size:
                start, content = self.recent = self._allocation(address, size)
        else:
            start, content = BASES[space], thread.spaces.get(space, self.const)
            if not 0 <= address - start <= len(content) - size:
                raise Fault(f"the address {address:#x} is outside {space} memory")
        return space, content, address - start

    def _allocation(self, address, size):
        for start, content in itertools.chain(self._known.items(), self.arrays, self.heap.items()):
            if 0 <= address - start <= len(content) - size:
                if start not in self.heap:
                    self._known[start] = content
                return start, content
        raise Fault(f"the address {address:#x} is outside every allocation")

    def order(self, thread, content, at, access, changes=False):
        """Raises if another thread changed this place, and the two have not met since. A race in
        which the read comes first shows when the threads run in another order."""
        key, warp, block = (id(content), at), thread.warp, thread.warp.block
        last = self.changes.get(key)
        is_ordered = (
            last is None
            or thread in last.writers
            or last.releases < block.releases
            or (last.block is block and last.barriers < block.barriers)
            or (last.warp is warp and last.collectives < warp.collectives)
        )
        if not is_ordered:
            kinds = {access, last.access}
            if kinds == {"store"} and not changes:
                last.writers.add(thread)
            elif not (kinds <= {"atomic", "cas"} or kinds == {"load", "cas"}):
                raise Fault(f"a race: {min(map(str, last.writers))} changed what it uses")
        if changes:
            self.changes[key] = Change(
                block, block.releases, block.barriers, warp, warp.collectives, {thread}, access
            )


class Heap(dict):
    """The device's, which outlives a launch. What is in it has not been freed."""

    count = 0
