"""A thread's function, as a PTX kernel."""

from __future__ import annotations

import llvmlite.binding as llvm

from ..._abi.pins import NEWEST_TARGET
from ..._abi.refusals import NoDerivative
from ..intrinsics.threads import BARRIER, THREAD_ID, VOTES, WARP_TABLE_BYTES
from ..ir import optimiser
from ..ir.nodes import Instruction
from ..passes import gpu_atomics, gpu_storage
from ..passes.checks import assertions
from ..passes.lowering import lower_for_gpu, use_libdevice
from ..thread import Thread
from ..toolchain import nvidia
from . import gpu_headers
from .entry import call_thread, lift_limits

_ENTRY = "adbridge_kernel"
_KERNEL = """
@adbridge_shared = external addrspace(3) global [0 x i8], align 16

define ptx_kernel void @adbridge_kernel(ptr byval([{slots} x i64]) align 8 %slots{wave}) \
convergent {{
start:
  %votes = alloca i32
  %storage = alloca [9 x i64]
  store i32 0, ptr %votes
  %shared = addrspacecast ptr addrspace(3) @adbridge_shared to ptr
{prologue}
{call}
  ret void
}}
"""
_WAVE_SLOTS = 6
_WAVE = f", ptr byval([{_WAVE_SLOTS} x i64]) align 8 %wave"
"""This and `%storage` are the structs of include/gpu_storage.h."""
_VARIABLES = f"""
@adbridge_warps = internal addrspace(3) global [{WARP_TABLE_BYTES} x i8] undef, align 4
@adbridge_stop = internal addrspace(3) global i32 undef, align 4
"""
_COUNTING_BARRIER = """
define internal i32 @adbridge_count(i32 %vote) noinline noduplicate convergent nounwind {
start:
  %count = call i32 asm sideeffect "{ .reg .pred p; setp.ne.u32 p, $1, 0; \
barrier.red.popc.u32 $0, 0, p; }", "=r,r,~{memory}"(i32 %vote) convergent
  ret i32 %count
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
"""


def emit(thread: Thread, capability: int) -> bytes:
    parameter_bytes = 8 * (thread.instance.slots.total + thread.guard_slots.total + _WAVE_SLOTS)
    if parameter_bytes > nvidia.MOST_PARAMETER_BYTES:
        raise NoDerivative(
            f"its derivative has {parameter_bytes} bytes of parameters, and a GPU takes "
            f"{nvidia.MOST_PARAMETER_BYTES}. Pass its largest struct as an array"
        )
    if thread.footprint.allocations:
        thread.run(gpu_storage.interleave_storage)
    thread.run(gpu_atomics.mark_atomics, gpu_headers.define_reverse_operations)
    if thread.footprint.allocations:
        thread.run(gpu_storage.stop_with_the_block, gpu_headers.define_storage)
    thread.run(
        gpu_headers.define_warp_sums,
        inline_into_gpu_entry,
        gpu_atomics.use_device_scope,
        assertions.assert_on_device,
        count_votes_in_one_place,
        lower_for_gpu,
        use_libdevice,
    )
    thread.stages.begin("generate_ptx")
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    cpu = f"sm_{min(capability, NEWEST_TARGET)}"
    machine = llvm.Target.from_triple(nvidia.GPU_TRIPLE).create_target_machine(
        cpu, nvidia.ptx_features(parameter_bytes), opt=3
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
    ptx = nvidia.without_truncating_stores(machine.emit_assembly(module))
    thread.stages.dump(ptx, "ptx")
    for unknown in nvidia.ptx_externals(ptx) - {assertions.DEVICE_ASSERT}:
        raise NoDerivative(f"its derivative needs '{unknown}', which a GPU does not have")
    return ptx.encode()


def count_votes_in_one_place(thread: Thread) -> None:
    """Where a warp's lanes come to different `barrier.red` instructions, ptxas has them all run one
    of those, and its result goes to the wrong register in the other lanes. So they call one."""
    if VOTES not in thread.function.callees():
        return

    def counting(x: Instruction) -> list[str] | None:
        if x.callee != BARRIER:
            return None
        t = thread.function.fresh()
        return [f"{t} = call i32 @adbridge_count({x.operands[0]})", f"store i32 {t}, ptr %votes"]

    thread.function.rewrite(counting)
    thread.module.add(_COUNTING_BARRIER)


def _add_entry(thread: Thread) -> None:
    """It zeroes the block's shared memory first, since the shadows in it are sums."""
    slots, allocates = thread.instance.slots, bool(thread.footprint.allocations)
    ids = "\n  ".join(f"%id{i} = call i32 @{THREAD_ID}(i32 {i})" for i in range(9))
    meeting = [_ZERO_SHARED.format(ids=ids, size=slots.shared_bytes)] * bool(thread.shared)
    if allocates and thread.has_barriers:
        meeting.append("store volatile i32 0, ptr addrspace(3) @adbridge_stop")
    prologue = [*meeting, f"call void @{BARRIER}(i32 1)"] if meeting else []
    prologue += ["call void @adbridge_begin_wave(ptr %wave)"] * allocates
    lift_limits(thread.module)
    thread.module.add(
        _KERNEL.format(
            slots=slots.total + thread.guard_slots.total,
            wave=_WAVE * allocates,
            prologue="\n".join(f"  {line}" for line in prologue),
            call=call_thread(thread),
        )
    )
    thread.entry = _ENTRY


def inline_into_gpu_entry(thread: Thread) -> None:
    _add_entry(thread)
    thread.module.add(_VARIABLES)
    thread.inline([_ENTRY, "adbridge_copy"])
    thread.function.attributes.remove("noinline")
    if thread.instance.source.flushes_subnormals:
        thread.function.attributes.append('"denormal-fp-math-f32"="preserve-sign"')
    thread.module.add(_VARIABLES)  # those that nothing names yet have been dropped
