"""Blocks, warps and threads. They run in a random order, each until it must wait for others."""

import itertools
import math
import random
from collections import Counter, defaultdict
from dataclasses import dataclass, field

from .instructions import EXIT, POLL, prepare
from .memory import Heap, Memory
from .parse import BASES, FIRST_SPECIAL, SPECIAL, THREAD, Fault, parse

_MOST_JUMPS = 2_000_000
_WORKSPACE = 0x7C << 48
"""Of a cooperative launch. The driver passes its address in two registers."""
_MOST_POLLS = 100
_ACTIVEMASK = "activemask.b32"


class TooLong(Exception):
    """A launch has used up the jumps that it was allowed."""


@dataclass
class Log:
    """What one launch did."""

    jumps_left: float
    atomics: Counter = field(default_factory=Counter)
    """By state space."""
    stores: list = field(default_factory=list)
    """To global memory: the instruction's position, the thread and the address."""


class Thread:
    def __init__(self, warp, ids, position, program, spaces, memory, log):
        self.warp, self.ids, self.position, self.memory, self.log = warp, ids, position, memory, log
        self.spaces, self.calls, self.wait, self.jumps = spaces, [], None, 0
        self.registers = program.registers.copy()
        self.registers[THREAD] = self
        self.registers[FIRST_SPECIAL : FIRST_SPECIAL + len(SPECIAL)] = ids

    def __str__(self):
        return f"thread {self.ids[:3]} of block {self.ids[3:6]}"

    def run(self, steps, code):
        r, at, log = self.registers, self.position, self.log
        try:
            while True:
                outcome = steps[at](r)
                if outcome is None:
                    at += 1
                elif type(outcome) is int:
                    at, self.jumps = outcome, self.jumps + 1
                    log.jumps_left -= 1
                    if log.jumps_left < 0:
                        raise TooLong
                    if self.jumps > _MOST_JUMPS:
                        raise Fault("it does not end")
                else:
                    self.position, self.wait = at + 1, outcome
                    if outcome.mask is not None and not outcome.mask >> self.ids[-1] & 1:
                        raise Fault(f"its lane is not in its mask, {outcome.mask:#x}")
                    return
        except Fault as fault:
            raise Fault(f"{self}, at '{code[at].text}': {fault}") from None


def _complete(threads):
    """`threads` maps a number, such as the lane's, to each that takes part."""
    values = {number: thread.wait.value for number, thread in threads.items()}
    for number, thread in threads.items():
        if thread.wait.answer:
            thread.wait.answer(thread.registers, number, values)
        thread.wait = None


class Warp:
    def __init__(self, block):
        self.block, self.lanes, self.collectives, self.turns = block, {}, 0, 0

    def advance(self, kernel, rng):
        """Whether anything could happen."""
        ready = [thread for thread in self.lanes.values() if thread.wait is None]
        for thread in rng.sample(ready, len(ready)):
            thread.run(kernel.steps, kernel.program.code)
            if thread.wait is EXIT:
                del self.lanes[thread.ids[-1]]
        synced, asking = defaultdict(dict), defaultdict(dict)
        for lane, thread in self.lanes.items():
            if thread.wait.mask is not None:
                synced[thread.wait[:2]][lane] = thread
            elif thread.wait.opcode == _ACTIVEMASK:
                asking[thread.position][lane] = thread
        # An operation waits for all the lanes in its mask that have not exited.
        due = [
            group
            for (_, mask), group in synced.items()
            if all(lane in group for lane in self.lanes if mask >> lane & 1)
        ]
        self.collectives += bool(due)
        if asking and not due:
            due = [self._converged(asking, kernel.diverges, rng)]
        for group in due:
            _complete(group)
        return bool(ready or due)

    def _converged(self, asking, diverges, rng):
        """The lanes that are active together. Those that are behind go first; but not for ever, as
        they may be waiting for the others."""
        self.turns = self.turns + 1 if len(asking) > 1 else 0
        group = asking[min(asking) if self.turns < 50 else rng.choice([*asking])]
        if diverges and rng.random() < 0.2:
            return dict(rng.sample([*group.items()], rng.randint(1, len(group))))
        return group


class Block:
    def __init__(self, size):
        self.barriers, self.warps = 0, [Warp(self) for _ in range(0, size, 32)]
        self.releases = self.polls = 0

    def run(self, kernel, rng):
        """True if it waits for other blocks."""
        while True:
            running = self.warps.copy()
            while running:
                if not (warp := rng.choice(running)).advance(kernel, rng):
                    running.remove(warp)
            left = [thread for warp in self.warps for thread in warp.lanes.values()]
            if not left:
                return False
            if polling := [thread for thread in left if thread.wait is POLL]:
                _complete(dict(enumerate(polling)))
                self.polls += 1
                if self.polls > _MOST_POLLS:
                    raise Fault(f"{polling[0]} waits for ever at the grid's barrier")
                return True
            for thread in left:
                if thread.wait.mask is not None:
                    text = kernel.program.code[thread.position - 1].text
                    raise Fault(f"{thread} waits for ever at '{text}', for {thread.wait.mask:#x}")
            if len({thread.wait.opcode for thread in left}) > 1:
                raise Fault("threads meet at barriers of different kinds")
            for warp in self.warps if ".red" in left[0].wait.opcode else ():
                if len({thread.position for thread in warp.lanes.values()}) > 1:
                    raise Fault(
                        "a warp's lanes count at different barriers, which ptxas gets wrong"
                    )
            _complete(dict(enumerate(left)))
            self.barriers, self.polls = self.barriers + 1, 0


class Kernel:
    """With `diverges`, lanes that could be active together sometimes are not, as the ISA allows."""

    def __init__(self, text, entry, seed=0, diverges=True):
        self.program, self.rng, self.diverges = parse(text), random.Random(seed), diverges
        self.entry, self.heap, self.steps = self.program.functions[entry], Heap(), []
        self.static_shared = len(self.program.images["shared"])
        for position, x in enumerate(self.program.code):
            try:
                self.steps.append(prepare(x, position, self.program))
            except (KeyError, ValueError) as error:
                raise NotImplementedError(f"the interpreter lacks '{x.text}'") from error

    def launch(
        self, grid, block, arguments, shared_bytes, arrays, most_jumps=math.inf, together=False
    ):
        """`arguments` are bytes. `arrays` has the bytes of each live allocation, by address."""
        program, log, size = self.program, Log(most_jumps), math.prod(block)
        if not 0 < size <= program.most_threads or not math.prod(grid):
            raise Fault(f"it cannot be launched as {grid} blocks of {block}")
        parameters = program.images["param"].copy()
        for variable, given in zip(self.entry.parameters, arguments, strict=True):
            if len(given) != variable.size:
                raise Fault(f"an argument has {len(given)} bytes, not {variable.size}")
            at = variable.address - BASES["param"]
            parameters[at : at + variable.size] = given
        arrays, waiting = arrays | {_WORKSPACE: bytearray(8)}, []
        environment = divmod(_WORKSPACE * together, 2**32)
        memory, blocks, kept = Memory(program, arrays, self.heap), _indices(grid), []
        for index in self.rng.sample(blocks, len(blocks)):
            running, shared = Block(size), program.images["shared"] + b"\xff" * shared_bytes
            kept.append(shared)  # races are tracked by its identity
            for number, own in enumerate(_indices(block)):
                warp = running.warps[number // 32]
                ids = *own, *index, *block, *grid, *environment, number % 32
                local = program.images["local"].copy()
                spaces = {"shared": shared, "local": local, "param": parameters.copy()}
                thread = Thread(warp, ids, self.entry.start, program, spaces, memory, log)
                warp.lanes[number % 32] = thread
            waiting += [running] * running.run(self, self.rng)
        while waiting:
            waiting = [x for x in self.rng.sample(waiting, len(waiting)) if x.run(self, self.rng)]
        if self.heap:
            raise Fault(f"it leaks {sum(map(len, self.heap.values()))} bytes of the device's heap")
        return log

    # CPython keeps frames in chunks, and maps a new one for each call that crosses a chunk's end.
    # At an unlucky depth that takes far longer. A frame this large leaves room after it.
    launch.__code__ = launch.__code__.replace(co_stacksize=2**16 + 1)


def _indices(sizes):
    return [index[::-1] for index in itertools.product(*map(range, sizes[::-1]))]
