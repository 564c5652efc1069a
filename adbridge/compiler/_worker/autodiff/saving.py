"""Has a kernel save what its long loops find, and its pullback read that in their place.

Both start from one prepared function, so they agree on the loops. _abi/saving.py has the layout.
"""

from __future__ import annotations

import zlib
from collections.abc import Iterator, Sequence

from ..._abi.dtypes import FLOATS
from ..._abi.saving import ARGUMENTS, Savable, SavableLoop
from ..analysis.indices import Slicer
from ..intrinsics.entry import Simd
from ..intrinsics.table import INTRINSICS, primitive_of
from ..ir.nodes import Instruction
from ..ir.types import is_vector, size_of
from ..kernel import simplify
from ..kernel.induction import count_iterations
from ..kernel.lower import lower
from ..kernel.nodes import Builder, If, Kernel, Loop, Region, phi, walk
from ..kernel.structurise import structurise
from ..legalise import atomics, control, pieces
from ..thread import KEEP_SIMPLE, Thread
from .long_loops import LongLoop, Sum, long_loops

_CALL = 16
_MIXER = 0x61C88647
"""An odd number whose multiples lie far apart."""


def _found(thread: Thread) -> tuple[Kernel, list[LongLoop]]:
    """A kernel that is prepared for a derivative has lost its prints and fences. Counters need the
    kernel and its derivative to be the same code."""
    if any(x.opcode == "phi" and is_vector(x.type) for x in thread.function):  # as for a float4
        thread.run(pieces.find_floats_in_integers)
    thread.run(control.lower_switches, control.give_loops_one_entry, control.zero_undefined_values)
    kernel = structurise(thread.function)
    if thread.has_lost_effects or atomics.counters(thread):
        return kernel, []
    simplify.remove_dead_code(kernel)
    count_iterations(kernel)
    return kernel, long_loops(thread, kernel)


def _words(results: Sequence[Instruction]) -> int:
    return 1 + sum(1 + (size_of(x.type) > 4) for x in results)


def describe_long_loops(thread: Thread) -> Savable:
    kernel, found = _found(thread)
    if not found:
        return Savable()
    own_words = {x.splitter.loop: _words(x.splitter.loop.results) for x in found}
    for x in found:
        _split(kernel, x, keeps_results=False)
    lower(kernel, function := thread.function)
    slicer = Slicer(thread.module, function, thread.scalar_parameters)

    def described(x: LongLoop) -> SavableLoop:
        loops = [node for node in walk([x.splitter.loop]) if isinstance(node, Loop)]
        paths = tuple(slicer.path(slicer.known[one.index]) for one in loops)
        finds = "a sum" if isinstance(x.splitter, Sum) else "the winners of a search"
        lengths, words = tuple(_length(one.body) for one in loops), _words(loops[0].results)
        return SavableLoop(paths, lengths, words, words - own_words[loops[0]], finds)

    loops = tuple(map(described, found))
    return Savable(tuple(slicer.nodes), loops)


def _length(region: Region) -> int:
    """A function's call counts as several instructions."""
    arms = (arm for node in region if isinstance(node, If) for arm in node.regions)
    names = [primitive_of(x) for x in region if isinstance(x, Instruction)]
    calls = sum(INTRINSICS[name].simd is Simd.LIBRARY for name in names if name)
    return len(names) + _CALL * calls + sum(map(_length, arms))


def _split(kernel: Kernel, x: LongLoop, keeps_results: bool) -> list[Instruction]:
    """Gives the results to save. Where it `keeps_results`, the loop still gives its own too."""
    loop, after = x.splitter.loop, Builder(kernel, [])
    before = [*loop.results]
    x.splitter.split(after)
    saved, at = [*loop.results], x.region.index(loop) + 1
    if keeps_results:
        loop.results += [result for result in before if result not in saved]
    else:
        x.region[at:at] = after.region
    return saved


def save_or_skip_long_loops(thread: Thread) -> None:
    """The former in the kernel itself, and the latter in its pullback."""
    instance = thread.instance
    digest = zlib.crc32(f"{thread.function}{instance.saved_loops}".encode())
    kernel, found = _found(thread)
    column = _Column(kernel, kernel.parameter_names[len(instance.args) - len(ARGUMENTS) :])
    for number in (n for n in instance.saved_loops if n < len(found)):
        (region, around, splitter), build = found[number], Builder(kernel, [])
        results, loop = _split(kernel, found[number], not instance.steps), splitter.loop
        at, tag = region.index(loop), _tag(build, (digest + number) % 2**31, around)
        row, fits = column.advance(build, _words(results))
        if instance.steps:
            build.region.append(_unless_saved(loop, build, column, row, fits, tag))
        else:
            build.region += loop, (branch := If(fits, [], []))
            inside = Builder(kernel, branch.then)
            words = [tag, *(word for x in results for word in _as_words(inside, x))]
            for word, place in zip(words, column.places(inside, row, len(words)), strict=True):
                inside.effect(f"store i32 {word}, ptr {place}, align 4")
        region[at : at + 1] = build.region
    kernel.body[:0] = column.start
    simplify.remove_dead_code(kernel)
    lower(kernel, thread.function)
    thread.function.reset_attributes(KEEP_SIMPLE)
    thread.function.rewrite(lambda x: [thread.opaque.hide(x)] if x.opcode == "fcmp" else None)
    thread.optimise("sroa")


def _tag(build: Builder, first: int, around: Sequence[Loop]) -> str:
    """It is never 0, and tells the iterations of the loops `around` apart."""
    tag = str(first)
    for loop in around:
        index = build.value(f"trunc i64 {loop.index} to i32")
        tag = build.value(f"add i32 {build.value(f'mul i32 {tag}, {_MIXER}')}, {index}")
    return build.value(f"or i32 {tag}, {-(2**31)}")


def _unless_saved(loop: Loop, build: Builder, column: _Column, row: str, fits: str, tag: str) -> If:
    look = If(fits, [], [])
    with build.inside(look.then):
        found = build.value(f"load i32, ptr {column.places(build, row, 1)[0]}, align 4")
    look.results.append(phi(seen := build.fresh(), "i32", found, "0"))
    build.region.append(look)
    branch, results = If(build.value(f"icmp eq i32 {seen}, {tag}"), [], [loop]), loop.results
    loop.results = [x.but(name=build.fresh()) for x in results]
    with build.inside(branch.then):
        places = column.places(build, row, _words(results))[1:]
        words = iter([build.value(f"load i32, ptr {place}, align 4") for place in places])
        for x, own in zip(results, loop.results, strict=True):
            branch.results.append(phi(x.name, x.type, _from_words(build, x.type, words), own.name))
    return branch


def _bits(kind: str) -> int:
    return 8 * size_of(kind) if kind in FLOATS else int(kind[1:])


def _resized(build: Builder, name: str, old: int, new: int) -> str:
    opcode = "zext" if new > old else "trunc"
    return name if old == new else build.value(f"{opcode} i{old} {name} to i{new}")


def _as_words(build: Builder, x: Instruction) -> Iterator[str]:
    whole = build.value(f"bitcast {x.type} {x.name} to i{(bits := _bits(x.type))}")
    for shift in range(0, bits, 32):
        yield _resized(build, build.value(f"lshr i{bits} {whole}, {shift}"), bits, 32)


def _from_words(build: Builder, kind: str, words: Iterator[str]) -> str:
    whole = _resized(build, next(words), 32, bits := _bits(kind))
    if bits > 32:
        high = build.value(f"shl i{bits} {_resized(build, next(words), 32, bits)}, 32")
        whole = build.value(f"or i{bits} {whole}, {high}")
    return build.value(f"bitcast i{bits} {whole} to {kind}") if kind in FLOATS else whole


class _Column:
    """A thread's own part of the saved words."""

    def __init__(self, kernel: Kernel, parameters: Sequence[str]) -> None:
        self.start: Region = []
        self._words, *sizes = parameters[: len(ARGUMENTS)]
        build = Builder(kernel, self.start)
        self._next = build.value("alloca i32")
        build.effect(f"store i32 0, ptr {self._next}")
        *box, self._rows = (build.value(f"load i32, ptr {name}") for name in sizes)
        ids = [build.thread_id(which) for which in range(9)]
        self._thread, self._threads = "0", "1"
        for own, size in reversed([*zip(ids[:6], [*ids[6:], *box], strict=True)]):
            self._thread = build.value(
                f"add i32 {build.value(f'mul i32 {self._thread}, {size}')}, {own}"
            )
            self._threads = build.value(f"mul i32 {self._threads}, {size}")
        for own, size in zip(ids[3:6], box, strict=True):
            is_inside = build.value(f"icmp ult i32 {own}, {size}")
            self._rows = build.value(f"select i1 {is_inside}, i32 {self._rows}, i32 0")

    def advance(self, build: Builder, words: int) -> tuple[str, str]:
        """Gives the first of so many rows, and whether they exist."""
        row = build.value(f"load i32, ptr {self._next}")
        end = build.value(f"add i32 {row}, {words}")
        limited = build.value(f"call i32 @llvm.umin.i32(i32 {end}, i32 {self._rows})")
        build.effect(f"store i32 {limited}, ptr {self._next}")
        return row, build.value(f"icmp ule i32 {end}, {self._rows}")

    def places(self, build: Builder, row: str, count: int) -> list[str]:
        def place(number: int) -> str:
            start = build.value(
                f"mul i32 {build.value(f'add i32 {row}, {number}')}, {self._threads}"
            )
            at = build.value(f"sext i32 {build.value(f'add i32 {start}, {self._thread}')} to i64")
            return build.value(f"getelementptr inbounds i32, ptr {self._words}, i64 {at}")

        return [*map(place, range(count))]
