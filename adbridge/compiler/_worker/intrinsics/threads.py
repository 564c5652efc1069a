"""The intrinsics through which a thread learns who it is, meets other threads, and allocates.

On the CPU a thread that meets others is a coroutine. It writes what it wants into its `Lane` of
include/scheduler.h, pauses, and finds the result there.
"""

from __future__ import annotations

import enum

from ..._abi import marks
from ..._abi.dtypes import FLOATS
from ..ir.nodes import Instruction
from ..ir.types import size_of, suffix_of
from .entry import Form, Intrinsic, lines_form

THREAD_ID = "adbridge_id"
"""Its operand counts through threadIdx, blockIdx, blockDim and gridDim, each as x, y and z."""
BARRIER = "adbridge_barrier"
"""A block's. Its operand is the thread's vote."""
VOTES = "adbridge_votes"
"""How many threads voted at the last barrier."""
ANY_LANE = "adbridge_any"
"""Whether a condition holds in any SIMD lane. Only the vectoriser sees it."""
MOST_IN_LANES = "adbridge_most"
"""The largest of the SIMD lanes' unsigned numbers."""
ALLOCATE = "adbridge_allocate_in_lanes"
"""A `malloc` that gives an offset in the private array that it names, the same in all lanes."""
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
The second operand is as for `ACTIVEMASK`. On a GPU, include/gpu_warps.h defines it."""
JOIN_SITES = 1 << 20
"""The numbers below this are for those operands, so that a source's `ACTIVEMASK` waits for them."""
SHARED_ADDRESS = "adbridge_shared"
"""Gives the address of the shared variable with a given number, until those become parameters."""
SITE = "adbridge_site"
"""Tells checked mode the number of the warp operation that follows."""
WARP_TABLE = "adbridge_warp_table"
"""The address of a GPU block's memory for include/gpu_warps.h."""
WARP_TABLE_BYTES = 5 * 1024
SHUFFLES = {
    kind: f"adbridge_shuffle_{suffix_of(kind)}" for kind in ("i32", "i64", "float", "double")
}
"""The operands are a mask, the value, the lane to read from, and a guess at this lane's reader."""
UNSHUFFLES = {kind: f"adbridge_unshuffle_{suffix_of(kind)}" for kind in ("float", "double")}
"""The transpose of a shuffle: each lane gets the sum of the values of those that name it."""
FLOAT_SHUFFLES = {*UNSHUFFLES.values(), *(SHUFFLES[kind] for kind in UNSHUFFLES)}
MASKED = {SYNCWARP, BALLOT, *SHUFFLES.values()}
"""A source's operations whose first operand is a mask of lanes."""
WARP_SUMS = {kind: f"adbridge_warp_sum_{suffix_of(kind)}" for kind in UNSHUFFLES}
"""include/gpu_sums.h defines them."""
SET_MARK, FREE_TO_MARK = "adbridge_mark_storage", "adbridge_reuse_storage"
"""The second frees all that was allocated after the first. On the CPU a block's threads share their
storage, so barriers must stand around it."""
OVERRUN = "adbridge_overrun"
"""Fails the launch: a loop has made more passes than the launch worked out."""
STOP_IF_ASKED = "adbridge_stop_if_asked"
"""Ends a GPU's thread if the storage of another in its block has run out."""
COLLECTIVES = {BARRIER, ACTIVEMASK, JOIN, *MASKED, *UNSHUFFLES.values()}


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
_REGISTERS = [f"{name}.{axis}" for name in ("tid", "ctaid", "ntid", "nctaid") for axis in "xyz"]
_STOP_PTX = (
    "{{ .reg .pred p; .reg .u32 stop; ld.volatile.shared.u32 stop, [$0]; setp.ne.u32 p, stop, 0; "
    f"@p exit; }}}} {marks.IF_STORAGE_MAY_RUN_OUT}"
)
_STOP_FLAG = "ptr addrspace(3) @adbridge_stop"
_PAUSE = (
    "{t}.paused = call i8 @llvm.coro.suspend(token none, i1 false)",
    "switch i8 {t}.paused, label %coro.pause [ i8 0, label {t} i8 1, label %coro.free ]",
    "{t}:",
)
_LANE = {"value": 0, "result": 8, "request": 16, "mask": 20, "source": 24, "site": 28}
"""The offsets of its fields."""


def _special_register(x: Instruction, t: str) -> list[str]:
    reads = [f"call i32 @llvm.nvvm.read.ptx.sreg.{name}()" for name in _REGISTERS]
    if (which := x.operands[0].name).isdigit():
        return [f"{x.name} = {reads[int(which)]}"]
    lines, chosen = [], "0"  # the optimiser may have merged the calls of two branches
    for i, read in enumerate(reads):
        lines += [f"{t}.read{i} = {read}", f"{t}.is{i} = icmp eq i32 {which}, {i}"]
        lines.append(f"{t}.id{i} = select i1 {t}.is{i}, i32 {t}.read{i}, i32 {chosen}")
        chosen = f"{t}.id{i}"
    return [*lines, f"{x.name} = freeze i32 {chosen}"]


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


def _shuffle_on_gpu(kind: str) -> Form:
    """The hardware moves 32 bits at a time."""
    words, whole = f"<{size_of(kind) // 4} x i32>", "poison"
    lines = [f"{{t}} = bitcast {kind} {{b}} to {words}"]
    for i in range(size_of(kind) // 4):
        given = f"i32 {{a}}, i32 {{t}}.own{i}, i32 {{c}}, i32 31"
        lines += [
            f"{{t}}.own{i} = extractelement {words} {{t}}, i32 {i}",
            f"{{t}}.got{i} = call i32 @llvm.nvvm.shfl.sync.idx.i32({given})",
            f"{{t}}.with{i} = insertelement {words} {whole}, i32 {{t}}.got{i}, i32 {i}",
        ]
        whole = f"{{t}}.with{i}"
    return lines_form(*lines, f"{{y}} = bitcast {words} {whole} to {kind}")


def _collective(
    name: str, result: str, operands: str, cpu: Form, gpu: Form | None
) -> dict[str, Intrinsic]:
    """To LLVM it may change any memory, as other lanes may."""
    line = f"declare {result} @{name}({operands}) nounwind convergent nomerge"
    return {name: Intrinsic(cpu=cpu, gpu=gpu, declaration=line)}


def _shuffles(names: dict[str, str]) -> dict[str, Intrinsic]:
    found: dict[str, Intrinsic] = {}
    for kind, name in names.items():
        request = REQUESTS[name]
        cpu = _asking(request, kind, mask="i32 {a}", value=f"{kind} {{b}}", source="i32 {c}")
        gpu = _shuffle_on_gpu(kind) if names is SHUFFLES else None
        found |= _collective(name, kind, f"i32, {kind}, i32, i32", cpu, gpu)
    return found


THREADS = {
    THREAD_ID: Intrinsic(
        cpu=lines_form("{t} = getelementptr i32, ptr %ids, i32 {a}", "{y} = load i32, ptr {t}"),
        gpu=_special_register,
        declaration=f"declare i32 @{THREAD_ID}(i32) nounwind memory(none)",
    ),
    BARRIER: Intrinsic(
        cpu=lines_form(
            "{t}.voted = load i32, ptr %block",
            "{t}.votes = add i32 {t}.voted, {a}",
            "store i32 {t}.votes, ptr %block",
            *_PAUSE,
        ),
        # Not `.aligned`: threads that have returned come from another place in the code.
        gpu=lines_form('call void asm sideeffect "barrier.sync 0;", "~{{memory}}"() convergent'),
        declaration=f"declare void @{BARRIER}(i32) nounwind",
    ),
    VOTES: Intrinsic(
        cpu=lines_form("{y} = load i32, ptr %votes"),
        gpu=lines_form("{y} = load i32, ptr %votes"),
        declaration=f"declare i32 @{VOTES}() nounwind",
    ),
    **_collective(
        *(SYNCWARP, "void", "i32"),
        _asking(Request.SYNCWARP, mask="i32 {a}"),
        lines_form("call void @llvm.nvvm.bar.warp.sync(i32 {a})"),
    ),
    **_collective(
        *(BALLOT, "i32", "i32, i32"),
        _asking(Request.BALLOT, "i32", mask="i32 {a}", source="i32 {b}"),
        lines_form(
            "{t} = icmp ne i32 {b}, 0",
            "{y} = call i32 @llvm.nvvm.vote.ballot.sync(i32 {a}, i1 {t})",
        ),
    ),
    **_collective(
        *(ACTIVEMASK, "i32", "i32"),
        _asking(Request.ACTIVEMASK, "i32", mask="i32 {a}"),
        lines_form("{y} = call i32 @llvm.nvvm.activemask()"),
    ),
    **_collective(
        JOIN,
        "i32",
        "i32, i32",
        _asking(Request.BALLOT, "i32", mask="i32 {a}", source="i32 1"),
        None,
    ),
    **_shuffles(SHUFFLES),
    **_shuffles(UNSHUFFLES),
    SITE: Intrinsic(
        cpu=lines_form(*_write_lane(site="i32 {a}")),
        declaration=f"declare void @{SITE}(i32) nounwind",
    ),
    WARP_TABLE: Intrinsic(
        gpu=lines_form("{y} = addrspacecast ptr addrspace(3) @adbridge_warps to ptr"),
    ),
    MOST_IN_LANES: Intrinsic(declaration=f"declare i64 @{MOST_IN_LANES}(i64) nounwind"),
    ALLOCATE: Intrinsic(declaration=f"declare i32 @{ALLOCATE}(ptr, i64) nounwind"),
    PAUSE: Intrinsic(cpu=lines_form(*_PAUSE), declaration=f"declare void @{PAUSE}() nounwind"),
    ANY_LANE: Intrinsic(declaration=f"declare i1 @{ANY_LANE}(i1) nounwind willreturn memory(none)"),
    **{
        name: Intrinsic(declaration=f"declare {kind} @{name}(ptr, {kind}) nounwind convergent")
        for kind, name in WARP_SUMS.items()
    },
    "adbridge_match": Intrinsic(
        gpu=lines_form(
            "{t} = ptrtoint ptr {b} to i64",
            "{y} = call i32 @llvm.nvvm.match.any.sync.i64(i32 {a}, i64 {t})",
        )
    ),
    "adbridge_storage": Intrinsic(gpu=lines_form("{y} = getelementptr i8, ptr %storage, i64 0")),
    "adbridge_give_up": Intrinsic(
        gpu=lines_form(
            f"store volatile i32 1, {_STOP_FLAG}",
            'call void asm sideeffect "membar.cta; exit;", "~{{memory}}"()',
        )
    ),
    STOP_IF_ASKED: Intrinsic(
        gpu=lines_form(
            f'call void asm sideeffect "{_STOP_PTX}", "l,~{{{{memory}}}}"({_STOP_FLAG})'
        ),
        declaration=f"declare void @{STOP_IF_ASKED}() nounwind",
    ),
    "malloc": Intrinsic(
        cpu=lines_form("{y} = call ptr @adbridge_malloc(ptr %storage, i64 {a})"),
        declaration="declare noalias ptr @malloc(i64)",
    ),
    **{
        name: Intrinsic(
            cpu=lines_form(line), gpu=gpu, declaration=f"declare void @{name}() nounwind"
        )
        for name, line, gpu in [
            (SET_MARK, "call void @adbridge_set_mark(ptr %storage)", None),
            (FREE_TO_MARK, "call void @adbridge_free_to_mark(ptr %storage)", None),
            (
                OVERRUN,
                "{t} = call ptr @adbridge_malloc(ptr %storage, i64 -1)",
                lines_form("call void @llvm.trap()"),
            ),
        ]
    },
    "free": Intrinsic(
        cpu=lines_form(),  # a thread's storage lasts until it ends
        declaration="declare void @free(ptr)",
    ),
}
