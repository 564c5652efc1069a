"""Each instruction as a function of a thread's registers.

It gives `None` to go on, a position to jump there, or a `Wait` to pause the thread.
"""

import functools
import struct
from typing import NamedTuple

from . import arithmetic, matrices
from .memory import WINDOWS, space_of
from .numbers import reader, width
from .parse import BASES, CARRY, JUNK, SINK, THREAD, Fault

_ADDRESSES = 2**64 - 1


class Wait(NamedTuple):
    opcode: str
    mask: int | None = None
    """The lanes to wait for."""
    value: object = None
    answer: object = None
    """`answer(registers, lane, values)` completes it, given each present lane's `value`."""


EXIT, POLL = Wait("exit"), Wait("ld.acquire")
"""After the second, other blocks get a turn."""


def prepare(x, position, program):
    name = x.words[0]
    step = _MAKERS[name](x, position, program) if name in _MAKERS else _computing(x)
    if not x.guard:
        return step
    guard, wanted = x.guard
    return lambda r: step(r) if r[guard] == wanted else None


def _computing(x):
    to, *given = x.operands
    if "cc" in x.words or x.words[0] in ("addc", "subc", "madc"):
        carrying = arithmetic.with_carry(x.words)

        def carry(r):
            r[to], r[CARRY] = carrying(r[CARRY], *[r[i] for i in given])

        return carry
    if list in map(type, x.operands):
        return _packing(to, given[0], width(x.words[-1]))
    f, (a, b, *_) = arithmetic.operation(x.words), given * 2

    def one(r):
        r[to] = f(r[a])

    def two(r):
        r[to] = f(r[a], r[b])

    def more(r):
        r[to] = f(*[r[i] for i in given])

    return {1: one, 2: two}.get(len(given), more)


def _packing(to, source, bits):
    """A `mov` between one register and several."""
    part = bits // len(to if type(to) is list else source)

    def step(r):
        if type(to) is list:
            for i, register in enumerate(to):
                r[register] = r[source] >> i * part & (1 << part) - 1
        else:
            r[to] = sum(r[x] % (1 << part) << i * part for i, x in enumerate(source))

    return step


def _space(x, address):
    space = next((word for word in x.words if word in BASES), None)
    if address.space not in (None, space):
        raise Fault(f"'{x.text}' names a variable in {address.space} memory")
    return space


def _access(x, position, program):
    is_load = x.words[0] == "ld"
    registers, address = x.operands if is_load else x.operands[::-1]
    registers = registers if type(registers) is list else [registers]
    space, (base, offset, _) = _space(x, address), address
    item, is_signed = width(x.words[-1]) // 8, x.words[-1][0] == "s"
    size, mask = item * len(registers), 256**item - 1
    may_race = space not in ("param", "local", "const") and not {"volatile", "acquire"} & {*x.words}

    def load(r):
        thread = r[THREAD]
        _, content, at = thread.memory.find(thread, space, r[base] + offset & _ADDRESSES, size)
        for register in registers:
            if may_race:
                thread.memory.order(thread, content, at, "load")
            value = int.from_bytes(content[at : (at := at + item)], "little", signed=is_signed)
            r[register] = value & _ADDRESSES
        return POLL if "acquire" in x.words else None

    def store(r):
        thread, where = r[THREAD], r[base] + offset & _ADDRESSES
        found, content, at = thread.memory.find(thread, space, where, size)
        if found == "const" or (found == "param" and not space):
            raise Fault(f"it stores to {found} memory")
        if found == "global":
            thread.log.stores.append((position, thread, where))
        for register in registers:
            new = (r[register] & mask).to_bytes(item, "little")
            if may_race and found != "local":
                thread.memory.order(thread, content, at, "store", content[at : at + item] != new)
            content[at : (at := at + item)] = new

    return load if is_load else store


def _atomic(x, position, program):
    to, address, *given = x.operands if x.words[0] == "atom" else (None, *x.operands)
    space, kind = _space(x, address), x.words[-1]
    size, read = width(kind) // 8, reader(kind)
    own = {
        "exch": lambda old, new: new,
        "cas": lambda old, expected, new: new if old == read(expected) else old,
        "inc": lambda old, most: 0 if old >= most else old + 1,
        "dec": lambda old, most: most if old == 0 or old > most else old - 1,
    }
    (name,) = {*own, "add", "min", "max", "and", "or", "xor"} & set(x.words)
    f = own.get(name) or arithmetic.operation([name, kind])

    def step(r):
        thread, where = r[THREAD], r[address.register] + address.offset & _ADDRESSES
        found, content, at = thread.memory.find(thread, space, where, size)
        if found not in ("global", "shared"):
            raise Fault(f"an atomic operation on {found} memory")
        old = int.from_bytes(content[at : at + size], "little")
        new = f(old, *[r[i] for i in given]) % 256**size
        thread.memory.order(thread, content, at, "cas" if name == "cas" else "atomic", new != old)
        content[at : at + size] = new.to_bytes(size, "little")
        thread.log.atomics[found] += 1
        thread.warp.block.releases += "release" in x.words  # it has come to the grid's barrier
        if to is not None:
            r[to] = old

    return step


def _between_spaces(x, position, program):
    (to, source), (space,) = x.operands, WINDOWS.keys() & x.words

    def step(r):
        if x.words[0] == "isspacep":
            r[to] = int(space_of(r[source]) == space)
        else:
            r[to] = r[source] + WINDOWS[space] * (-1 if "to" in x.words else 1) & _ADDRESSES

    return step


def _copy(memory, sources, targets):
    for source, target in zip(sources, targets, strict=True):
        start, to = source.address - BASES["param"], target.address - BASES["param"]
        memory[to : to + target.size] = memory[start : start + target.size]


def _call(x, position, program):
    results, name, arguments = x.operands if len(x.operands) == 3 else ([], *x.operands)
    function = program.functions[name]

    def call(r):
        _copy(r[THREAD].spaces["param"], arguments, function.parameters)
        r[THREAD].calls.append((position + 1, function.results, results))
        return function.start

    def call_driver(r):
        memory, parameters = r[THREAD].memory, r[THREAD].spaces["param"]
        at, *result = (one.address - BASES["param"] for one in arguments + results)
        found = {"malloc": memory.allocate, "free": memory.free}[name](
            int.from_bytes(parameters[at : at + 8], "little")
        )
        for at in result:
            parameters[at : at + 8] = found.to_bytes(8, "little")

    def fail_assertion(r):
        parameters, at = r[THREAD].spaces["param"], arguments[0].address - BASES["param"]
        address = int.from_bytes(parameters[at : at + 8], "little")
        _, content, start = r[THREAD].memory.find(r[THREAD], None, address, 1)
        text = bytes(content[start:]).partition(b"\0")[0]
        raise Fault(f"a device-side assert: {text.decode()}")

    if name == "__assertfail":
        return fail_assertion
    return call_driver if function.start is None else call


def _return(r):
    if not r[THREAD].calls:
        return EXIT
    position, sources, targets = r[THREAD].calls.pop()
    _copy(r[THREAD].spaces["param"], sources, targets)
    return position


def _trap(r):
    raise Fault("a trap")


def _collective(x, position, program):
    """A barrier, or a warp operation."""
    name, operands, opcode = x.words[0], x.operands, ".".join(x.words)

    target, validity = operands[0] if type(operands[0]) is list else (operands[0], SINK)

    def waiting(mask, value, result):
        def answer(r, lane, values):
            r[target] = result(r, lane, values)

        def step(r):
            lanes = None if mask is None else r[mask] & 0xFFFF_FFFF
            return Wait(opcode, lanes, value is not None and r[value], result and answer)

        return step

    def lanes_with(values, wanted):
        return sum(1 << lane for lane, value in values.items() if value == wanted)

    def shuffled(r, lane, values):
        by, clamp, segment = r[operands[2]] & 31, r[operands[3]] & 31, r[operands[3]] >> 8 & 31
        first, last = lane & segment, lane & segment | clamp & ~segment
        source = {"up": lane - by, "down": lane + by, "bfly": lane ^ by}.get(
            x.words[2], first | by & ~segment
        )
        is_valid = source >= last if x.words[2] == "up" else source <= last
        r[validity] = int(is_valid)
        return values.get(source if is_valid else lane, JUNK) & 0xFFFF_FFFF

    if name == "redux":
        f = arithmetic.operation(x.words[2:])
        return waiting(operands[2], operands[1], lambda r, _, v: functools.reduce(f, v.values()))
    if name == "shfl":
        return waiting(operands[4], operands[1], shuffled)
    return {
        "bar.sync": lambda: waiting(None, None, None),
        "barrier.sync": lambda: waiting(None, None, None),
        "barrier.red.popc.u32": lambda: waiting(None, operands[2], lambda r, _, v: sum(v.values())),
        "bar.warp.sync": lambda: waiting(operands[0], None, None),
        "activemask.b32": lambda: waiting(None, None, lambda r, _, v: lanes_with(v, False)),
        "vote.sync.ballot.b32": lambda: waiting(
            operands[2], operands[1], lambda r, _, v: lanes_with(v, 1)
        ),
        "match.any.sync.b32": lambda: waiting(
            operands[2], operands[1], lambda r, lane, v: lanes_with(v, v[lane])
        ),
        "match.any.sync.b64": lambda: waiting(
            operands[2], operands[1], lambda r, lane, v: lanes_with(v, v[lane])
        ),
    }[opcode]()


def _shared_row(r, address, content=None):
    """Reads or writes 16 bytes."""
    thread, where = r[THREAD], r[address.register] + address.offset & _ADDRESSES
    _, memory, at = thread.memory.find(thread, "shared", where, 16)
    if content:
        memory[at : at + 16] = content
    return struct.unpack_from("8H", memory, at)


def _matrices(x, position, program):
    name, is_transposed = x.words[0], "trans" in x.words
    first, *others = ([y] if type(y) is int else y for y in x.operands)

    def answer(r, lane, values):
        if name == "stmatrix":
            if lane < 8 * len(others[0]):
                _shared_row(
                    r, first, struct.pack("8H", *matrices.stored(is_transposed, lane, values))
                )
            return
        if name == "mma":
            found = matrices.product(x.words, lane, values)
        else:
            found = matrices.loaded(is_transposed, len(first), lane, values)
        for register, value in zip(first, found, strict=True):
            r[register] = value

    def step(r):
        if name == "ldmatrix":
            value = r[THREAD].ids[-1] < 8 * len(first) and _shared_row(r, others[0])
        else:
            value = [[r[i] for i in own] for own in others]
        return Wait(name, 0xFFFF_FFFF, value[0] if name == "stmatrix" else value, answer)

    return step


def _copy_to_shared(x, position, program):
    """`cp.async` is done at once, so there is nothing to wait for."""

    def step(r):
        thread, (to, source, size, *read) = r[THREAD], x.operands
        wanted, part = r[read[0] if read else size] & 0xFF, b""
        if wanted:
            where = r[source.register] + source.offset & _ADDRESSES
            _, content, at = thread.memory.find(thread, "global", where, wanted)
            part = bytes(content[at : at + wanted])
        where = r[to.register] + to.offset & _ADDRESSES
        _, content, at = thread.memory.find(thread, "shared", where, r[size])
        content[at : at + r[size]] = part.ljust(r[size], b"\0")

    return step if "global" in x.words else lambda r: None


def _jump(x, position, program):
    target = program.labels[x.operands[0]]
    return lambda r: target


def _jump_by_table(x, position, program):
    index, targets = x.operands[0], [program.labels[name] for name in program.tables[x.operands[1]]]

    def step(r):
        if r[index] & 0xFFFF_FFFF >= len(targets):
            raise Fault("the index is outside the table")
        return targets[r[index] & 0xFFFF_FFFF]

    return step


_MAKERS = {
    **dict.fromkeys(["ld", "st"], _access),
    **dict.fromkeys(["atom", "red"], _atomic),
    **dict.fromkeys(["cvta", "isspacep"], _between_spaces),
    **dict.fromkeys(
        ["bar", "barrier", "shfl", "vote", "match", "redux", "activemask"], _collective
    ),
    **dict.fromkeys(["mma", "ldmatrix", "stmatrix"], _matrices),
    "cp": _copy_to_shared,
    **dict.fromkeys(["fence", "membar"], lambda *_: lambda r: None),
    "bra": _jump,
    "brx": _jump_by_table,
    "call": _call,
    "ret": lambda *_: _return,
    "exit": lambda *_: lambda r: EXIT,
    "trap": lambda *_: _trap,
}
