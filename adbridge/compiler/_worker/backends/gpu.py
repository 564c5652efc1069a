"""A thread's function, as a PTX kernel."""

from __future__ import annotations

import llvmlite.binding as llvm

from ..._abi.pins import NEWEST_TARGET
from ..._abi.refusals import NoDerivative
from ..analysis.objects import Objects
from ..intrinsics.threads import BARRIER, THREAD_ID, WARP_TABLE_BYTES
from ..ir import optimiser
from ..ir.function import Line
from ..ir.nodes import Instruction
from ..passes.lowering import lower_for_gpu, use_libdevice
from ..thread import Thread
from ..toolchain import nvidia
from .entry import call_thread, lift_limits

_ENTRY = "adbridge_kernel"
_HEAP_FUNCTIONS = {"malloc", "free"}
"""The driver supplies these."""
_KERNEL = """
@adbridge_shared = external addrspace(3) global [0 x i8], align 16
declare void @adbridge_release(ptr)

define ptx_kernel void @adbridge_kernel(ptr byval([{slots} x i64]) align 8 %slots) convergent {{
start:
  %votes = alloca i32
  %allocations = alloca ptr
  store ptr null, ptr %allocations
  %exhausted.at = getelementptr i64, ptr %slots, i64 {flag}
  %shared = addrspacecast ptr addrspace(3) @adbridge_shared to ptr
{zero}
{call}
  call void @adbridge_release(ptr %allocations)
  ret void
}}
"""
# A thread lists what it takes from the device's heap, and frees it all when it ends. If the heap is
# full, it sets the flag that the launch passes in its extra slot, and ends at once.
_HEAP = """
define internal void @adbridge_release(ptr %list) {
start:
  %first = load ptr, ptr %list
  br label %test
test:
  %one = phi ptr [ %first, %start ], [ %next, %release ]
  %last = icmp eq ptr %one, null
  br i1 %last, label %done, label %release
release:
  %next = load ptr, ptr %one
  call void @free(ptr %one)
  br label %test
done:
  ret void
}
define internal noalias ptr @adbridge_malloc(ptr %list, ptr %flag.at, i64 %bytes) {
start:
  %total = call i64 @llvm.uadd.sat.i64(i64 %bytes, i64 16)
  %one = call ptr @malloc(i64 %total)
  %failed = icmp eq ptr %one, null
  br i1 %failed, label %give.up, label %note
give.up:
  call void @adbridge_release(ptr %list)
  %flag = load ptr, ptr %flag.at
  store i32 1, ptr %flag
  call void asm sideeffect "exit;", "~{memory}"()
  unreachable
note:
  %next = load ptr, ptr %list
  store ptr %next, ptr %one
  store ptr %one, ptr %list
  %memory = getelementptr i8, ptr %one, i64 16
  ret ptr %memory
}
"""
_ZERO_SHARED = """
  {ids}
  %row = mul i32 %id2, %id7
  %row.y = add i32 %row, %id1
  %row.start = mul i32 %row.y, %id6
  %thread = add i32 %row.start, %id0
  %plane = mul i32 %id6, %id7
  %threads = mul i32 %plane, %id8
  %size.at = getelementptr i64, ptr %slots, i64 {size}
  %size = load i64, ptr %size.at
  %size32 = trunc i64 %size to i32
  %words = lshr i32 %size32, 2
  br label %zero.test
zero.test:
  %word = phi i32 [ %thread, %start ], [ %next, %zero.store ]
  %more = icmp ult i32 %word, %words
  br i1 %more, label %zero.store, label %zeroed
zero.store:
  %word.at = getelementptr i32, ptr %shared, i32 %word
  store i32 0, ptr %word.at
  %next = add i32 %word, %threads
  br label %zero.test
zeroed:
  call void @{barrier}(ptr null, i32 1)
"""


def emit(thread: Thread, capability: int) -> tuple[bytes, bool]:
    """The PTX, and whether it uses the device's heap."""
    thread.run(
        inline_into_gpu_entry,
        guard_local_atomics,
        use_device_scope,
        lower_for_gpu,
        use_libdevice,
    )
    thread.stages.begin("generate_ptx")
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    cpu = f"sm_{min(capability, NEWEST_TARGET)}"
    machine = llvm.Target.from_triple(nvidia.GPU_TRIPLE).create_target_machine(
        cpu, nvidia.PTX_FEATURES, opt=3
    )
    module, library = (
        llvm.parse_assembly(str(thread.module)),
        llvm.parse_bitcode(nvidia.libdevice()),
    )
    for part in module, library:
        part.triple, part.data_layout = nvidia.GPU_TRIPLE, str(machine.target_data)
    module.link_in(library)
    for function in module.functions:
        if not function.is_declaration and function.name != _ENTRY:
            function.linkage = "internal"
    optimiser.run_passes(module, machine, "global_dead_code_eliminate", "O3")
    ptx: str = machine.emit_assembly(module)
    thread.stages.dump(ptx, "ptx")
    externals = nvidia.ptx_externals(ptx)
    for unknown in externals - _HEAP_FUNCTIONS:
        raise NoDerivative(f"its derivative needs '{unknown}', which a GPU does not have")
    return ptx.encode(), "malloc" in externals


def _add_entry(thread: Thread) -> None:
    """It zeroes the block's shared memory first, since the shadows in it are sums."""
    slots = thread.instance.slots
    ids = "\n  ".join(f"%id{i} = call i32 @{THREAD_ID}(i32 {i})" for i in range(9))
    zero = _ZERO_SHARED.format(ids=ids, size=slots.shared_bytes, barrier=BARRIER)
    lift_limits(thread.module)
    thread.module.add(
        _KERNEL.format(
            slots=slots.total,
            flag=slots.extra,
            zero=zero if thread.shared else "",
            call=call_thread(thread),
        )
    )
    thread.entry = _ENTRY


def inline_into_gpu_entry(thread: Thread) -> None:
    _add_entry(thread)
    thread.inline([_ENTRY])
    thread.module.remove_attributes(["noinline"])
    table = f"@adbridge_warps = internal addrspace(3) global [{WARP_TABLE_BYTES} x i8] undef"
    thread.module.add(f"{_HEAP}{table}, align 4")


def guard_local_atomics(thread: Thread) -> None:
    """A GPU has no atomics on local memory. Where a pointer may lead there, test it."""
    function = thread.function
    objects = Objects(function)
    local = {x.name for x in function if x.opcode == "alloca"}

    def guarded(x: Instruction) -> list[Line] | None:
        if x.opcode != "atomicrmw" or x.operation not in ("fadd", "fsub", "xchg"):
            return None
        (pointer, term), t = x.operands, function.fresh()
        if local.isdisjoint(objects(pointer.name)):
            return None
        plain = f"{x.operation} {x.type} {t}.old, {term.name}"
        return [
            f"{t} = call i1 @llvm.nvvm.isspacep.local({pointer})",
            f"br i1 {t}, label {t}.local, label {t}.global",
            f"{t}.local:",
            f"{t}.old = load {x.type}, {pointer}",
            f"{t}.new = {f'freeze {term}' if x.operation == 'xchg' else plain}",
            f"store {x.type} {t}.new, {pointer}",
            f"br label {t}.done",
            f"{t}.global:",
            x.but(name=f"{t}.found", metadata={}),
            f"br label {t}.done",
            f"{t}.done:",
            f"{x.name} = phi {x.type} [ {t}.old, {t}.local ], [ {t}.found, {t}.global ]",
        ]

    function.rewrite(guarded)


def use_device_scope(thread: Thread) -> None:
    """The threads of one GPU need no more, and it has a native instruction."""
    ordering = 'syncscope("device") monotonic'
    thread.function.rewrite(
        lambda x: [x.but(ordering=ordering)] if x.opcode == "atomicrmw" else None
    )
