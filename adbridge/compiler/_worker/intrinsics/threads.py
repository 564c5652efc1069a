"""The intrinsics through which a thread learns who it is, synchronises with others, and allocates.

On the CPU a thread that synchronises is a coroutine. It writes what it wants into its `Lane` of
include/scheduler.h, pauses, and finds the result there.
"""

from __future__ import annotations

import enum
from itertools import cycle

from ..._abi.dtypes import FLOATS
from ..._abi.jobs import HANDED_DEPTH
from ..ir.nodes import Instruction, Value
from ..ir.types import suffix_of
from .entry import Form, Intrinsic, lines_form

THREAD_ID = "adbridge_id"
"""Its operand counts through threadIdx, blockIdx, blockDim and gridDim, each as x, y and z."""
OWN_IDS = frozenset("012345")
"""Those operands for threadIdx and blockIdx."""
BARRIER = "adbridge_barrier"
"""A block's. Its operand is the thread's vote: 0, 1, or `FOR_THE_GRID`."""
FOR_THE_GRID = 1 << 11
"""If any of a block's threads votes so, the block waits for all others, as in `grid.sync()`. It is
more than all ordinary votes add up to. The headers have the same number."""
VOTES = "adbridge_votes"
"""How many threads voted at the last barrier."""
ANY_LANE = "adbridge_any"
"""Whether a condition holds in any SIMD lane. Only the vectoriser sees it."""
MOST_IN_LANES = "adbridge_most"
"""The largest of the SIMD lanes' unsigned numbers."""
USUALLY_UNIFORM = "adbridge_usually_uniform"
"""Its operand, which the SIMD lanes may guess to be the same in all; or, for an index from a tape,
to have the stride that it had before."""
ALLOCATE = "adbridge_allocate_in_lanes"
"""A `malloc` that gives an offset in the private array that it names, the same in all lanes."""
COPY_TAPE = "adbridge_copy_tape"
"""In a private array: to an offset that has just been allocated, from another, so many bytes."""
RARE = '"adbridge-rare"'
"""Marks a `malloc` for the few iterations of a search that matter."""
DOUBLING = '"adbridge-doubling"'
"""An attribute of a `malloc` in a loop, which runs only where the index is a power of 2."""
PAUSE = "adbridge_pause"
"""Where the coroutine of a vector of threads lets others run."""
SYNCWARP, BALLOT = "adbridge_syncwarp", "adbridge_ballot"
ACTIVEMASK = "adbridge_activemask"
"""Its operand is the call's place in the order of the code. On the CPU, lanes that are behind catch
up before it returns."""
JOIN = "adbridge_join"
"""Gives the lanes of a mask that really come, and not those that have ended or are at a barrier.
The second operand is as for `ACTIVEMASK`."""
JOIN_SITES = 1 << 20
"""The numbers below this are for those operands, so that a source's `ACTIVEMASK` waits for them."""
SHARED_ADDRESS = "adbridge_shared"
"""Gives the address of the shared variable with a given number, until those become parameters."""
SITE = "adbridge_site"
"""Tells checked mode the number of the warp operation that follows."""
SHUFFLES = {
    kind: f"adbridge_shuffle_{suffix_of(kind)}" for kind in ("i32", "i64", "float", "double")
}
"""The operands are a mask, the value, the lane to read from, and a guess at this lane's reader."""
UNSHUFFLES = {kind: f"adbridge_unshuffle_{suffix_of(kind)}" for kind in ("float", "double")}
"""The transpose of a shuffle: each lane gets the sum of the values of those that name it."""
FLOAT_SHUFFLES = {*UNSHUFFLES.values(), *(SHUFFLES[kind] for kind in UNSHUFFLES)}
REDUCTIONS = {
    f"adbridge_reduce_{operation}_{suffix_of(kind)}": operation
    for operation in ("fadd", "maxnum", "minnum")
    for kind in UNSHUFFLES
}
"""The operands are a float and a width. All lanes of a warp come together, and each gets the result
for its group of that many neighbours. A width over a warp's is the whole block's."""
MASKED = {SYNCWARP, BALLOT, *SHUFFLES.values()}
"""A source's operations whose first operand is a mask of lanes."""
WARP_SUMS = {kind: f"adbridge_warp_sum_{suffix_of(kind)}" for kind in UNSHUFFLES}
"""For a GPU: of the lanes that come with one address, the first gets the sum of their terms."""
PAIR_SUMS, PARK, COLLECT = (
    {kind: f"adbridge_{name}_{suffix_of(kind)}" for kind in UNSHUFFLES}
    for name in ("pair_sums", "park", "collect")
)
SUMS_BY_WARPS = "adbridge_sums_by_warps"
"""These four are for gpu/sum_groups.py, and include/printed.h explains them."""
SUMS_FUSE = "adbridge_sums_fuse"
"""Whether a GPU's launch meets the conditions of the code's `Fusion`."""
HAND_OVER, TAKE_OVER = (
    {kind: f"adbridge_{verb}_over_{suffix_of(kind)}" for kind in SHUFFLES}
    for verb in ("hand", "take")
)
"""Write and read the table for a gather. They take the value's number, and its loops' indices."""
SET_MARK, FREE_TO_MARK = "adbridge_mark_storage", "adbridge_reuse_storage"
"""The second frees all that was allocated after the first. On the CPU a block's threads share their
storage, so barriers must stand around it."""
OVERRUN = "adbridge_overrun"
"""Fails the launch: a loop has made more iterations than the launch worked out."""
COLLECTIVES = {BARRIER, ACTIVEMASK, JOIN, *MASKED, *UNSHUFFLES.values(), *REDUCTIONS}


def is_for_whole_warp(x: Instruction) -> bool:
    return x.callee in REDUCTIONS or (x.callee in MASKED and x.operands[0].name == "-1")


def reduction(operation: str, value: Value, width: int | str) -> str:
    """The text of a call."""
    name = f"adbridge_reduce_{operation}_{suffix_of(value.type)}"
    return f"call {value.type} @{name}({value}, i32 {width})"


class Request(enum.IntEnum):
    """What a lane asks of the scheduler, which gets these names as macros."""

    BARRIER = 0
    SYNCWARP = enum.auto()
    BALLOT = enum.auto()
    ACTIVEMASK = enum.auto()
    SHUFFLE_INTEGER = enum.auto()
    SHUFFLE_FLOAT = enum.auto()
    SHUFFLE_DOUBLE = enum.auto()
    UNSHUFFLE_FLOAT = enum.auto()
    UNSHUFFLE_DOUBLE = enum.auto()


REQUESTS = {
    SYNCWARP: Request.SYNCWARP,
    BALLOT: Request.BALLOT,
    JOIN: Request.BALLOT,
    ACTIVEMASK: Request.ACTIVEMASK,
    **{
        name: Request[f"{verb}_{kind.upper() if kind in FLOATS else 'INTEGER'}"]
        for verb, names in (("SHUFFLE", SHUFFLES), ("UNSHUFFLE", UNSHUFFLES))
        for kind, name in names.items()
    },
}
_PAUSE = (
    "{t}.paused = call i8 @llvm.coro.suspend(token none, i1 false)",
    "switch i8 {t}.paused, label %coro.pause [ i8 0, label {t} i8 1, label %coro.free ]",
    "{t}:",
)
_LANE = {"value": 0, "result": 8, "request": 16, "mask": 20, "source": 24, "site": 28}
"""The offsets of its fields."""


def _write_lane(**fields: str) -> list[str]:
    lines = ["{t}.lane = load ptr, ptr %running"]
    for name, value in fields.items():
        lines.append(f"{{t}}.{name} = getelementptr i8, ptr {{t}}.lane, i64 {_LANE[name]}")
        lines.append(f"store {value}, ptr {{t}}.{name}")
    return lines


def _asking(request: Request, result: str = "", **fields: str) -> Form:
    read = [
        "{t}.again = load ptr, ptr %running",
        f"{{t}}.result = getelementptr i8, ptr {{t}}.again, i64 {_LANE['result']}",
        f"{{y}} = load {result}, ptr {{t}}.result",
    ]
    asked = _write_lane(request=f"i32 {request:d}", **fields)
    return lines_form(*asked, *_PAUSE, *(read if result else []))


def _collective(
    name: str, result: str, operands: str, cpu: Form, cuda: str
) -> dict[str, Intrinsic]:
    """To LLVM it may change any memory, as other lanes may."""
    line = f"declare {result} @{name}({operands}) nounwind convergent nomerge"
    return {name: Intrinsic(cpu=cpu, cuda=cuda, declaration=line)}


def _shuffles(names: dict[str, str]) -> dict[str, Intrinsic]:
    found: dict[str, Intrinsic] = {}
    for kind, name in names.items():
        request = REQUESTS[name]
        cpu = _asking(request, kind, mask="i32 {a}", value=f"{kind} {{b}}", source="i32 {c}")
        cuda = (
            "__shfl_sync({0}, {1}, {2})" if names is SHUFFLES else "unshuffle({0}, {1}, {2}, {3})"
        )
        found |= _collective(name, kind, f"i32, {kind}, i32, i32", cpu, cuda)
    return found


THREADS = {
    THREAD_ID: Intrinsic(
        cpu=lines_form("{t} = getelementptr i32, ptr %ids, i32 {a}", "{y} = load i32, ptr {t}"),
        declaration=f"declare i32 @{THREAD_ID}(i32) nounwind memory(none)",
    ),
    BARRIER: Intrinsic(
        cpu=lines_form(
            "{t}.voted = load i32, ptr %block",
            "{t}.votes = add i32 {t}.voted, {a}",
            "store i32 {t}.votes, ptr %block",
            *_PAUSE,
        ),
        declaration=f"declare void @{BARRIER}(i32) nounwind",
    ),
    VOTES: Intrinsic(
        cpu=lines_form("{y} = load i32, ptr %votes"),
        cuda="barriers.votes",
        declaration=f"declare i32 @{VOTES}() nounwind",
    ),
    **_collective(
        *(SYNCWARP, "void", "i32"),
        _asking(Request.SYNCWARP, mask="i32 {a}"),
        "__syncwarp({0})",
    ),
    **_collective(
        *(BALLOT, "i32", "i32, i32"),
        _asking(Request.BALLOT, "i32", mask="i32 {a}", source="i32 {b}"),
        "__ballot_sync({0}, {1})",
    ),
    **_collective(
        *(ACTIVEMASK, "i32", "i32"),
        _asking(Request.ACTIVEMASK, "i32", mask="i32 {a}"),
        "__activemask()",
    ),
    **_collective(
        JOIN,
        "i32",
        "i32, i32",
        _asking(Request.BALLOT, "i32", mask="i32 {a}", source="i32 1"),
        "barriers.join({0})",
    ),
    **{
        name: Intrinsic(
            cuda=f"warp_{operation.removesuffix('num').replace('fadd', 'sum')}<{{1}}>({{0}})",
            declaration=f"declare {kind} @{name}({kind}, i32) nounwind convergent nomerge",
        )
        for (name, operation), kind in zip(REDUCTIONS.items(), cycle(UNSHUFFLES))
    },
    **_shuffles(SHUFFLES),
    **_shuffles(UNSHUFFLES),
    SITE: Intrinsic(
        cpu=lines_form(*_write_lane(site="i32 {a}")),
        declaration=f"declare void @{SITE}(i32) nounwind",
    ),
    **{
        name: Intrinsic(declaration=f"declare i64 @{name}(i64) nounwind")
        for name in (MOST_IN_LANES, USUALLY_UNIFORM)
    },
    ALLOCATE: Intrinsic(declaration=f"declare i32 @{ALLOCATE}(ptr, i64) nounwind"),
    COPY_TAPE: Intrinsic(declaration=f"declare void @{COPY_TAPE}(ptr, i32, i32, i64) nounwind"),
    PAUSE: Intrinsic(cpu=lines_form(*_PAUSE), declaration=f"declare void @{PAUSE}() nounwind"),
    ANY_LANE: Intrinsic(declaration=f"declare i1 @{ANY_LANE}(i1) nounwind willreturn memory(none)"),
    **{
        name: Intrinsic(
            cuda="sum_by_address({0}, {1})",
            declaration=f"declare {kind} @{name}(ptr, {kind}) nounwind convergent",
        )
        for kind, name in WARP_SUMS.items()
    },
    **{
        name: Intrinsic(
            cuda=cuda.replace("T", kind),
            declaration=f"declare {head.replace('T', kind).format(name)} nounwind convergent",
        )
        for names, head, cuda in [
            (PAIR_SUMS, "T @{}(i1, i32, i32, T, T)", "pair_sums<T>({0}, {1}, {2}, {3}, {4})"),
            (PARK, "void @{}(i32, T)", "park<{0}, T>({1})"),
            (COLLECT, "T @{}(i32)", "collect<{0}, T>()"),
        ]
        for kind, name in names.items()
    },
    SUMS_FUSE: Intrinsic(cuda="SUMS_FUSE", declaration=f"declare i1 @{SUMS_FUSE}() nounwind"),
    SUMS_BY_WARPS: Intrinsic(
        cuda="sums_by_warps<{0}, {1}, {2}>({3})",
        declaration=f"declare i1 @{SUMS_BY_WARPS}(i32, i32, i1, ptr) nounwind convergent",
    ),
    **{
        name: Intrinsic(declaration=f"declare {result} @{name}({given}) nounwind")
        for kind in SHUFFLES
        for place in ["i32" + ", i64" * HANDED_DEPTH]
        for name, result, given in [
            (HAND_OVER[kind], "void", f"{place}, {kind}"),
            (TAKE_OVER[kind], kind, place),
        ]
    },
    "malloc": Intrinsic(
        cpu=lines_form("{y} = call ptr @adbridge_malloc(ptr %storage, i64 {a})"),
        declaration="declare noalias ptr @malloc(i64)",
    ),
    **{
        name: Intrinsic(
            cpu=lines_form(line), cuda=cuda, declaration=f"declare void @{name}() nounwind"
        )
        for name, line, cuda in [
            (
                SET_MARK,
                "call void @adbridge_set_mark(ptr %storage)",
                "storage.marked = storage.left",
            ),
            (
                FREE_TO_MARK,
                "call void @adbridge_free_to_mark(ptr %storage)",
                "storage.left = storage.marked",
            ),
            (
                OVERRUN,
                "{t} = call ptr @adbridge_malloc(ptr %storage, i64 -1)",
                "__trap()",
            ),
        ]
    },
    "free": Intrinsic(
        cpu=lines_form(),  # a thread's storage lasts until it ends
        declaration="declare void @free(ptr)",
    ),
}
