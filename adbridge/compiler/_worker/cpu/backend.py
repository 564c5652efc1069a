"""A thread's function, as an object file that runs blocks of threads on the host."""

from __future__ import annotations

from contextlib import ExitStack

from ..._abi.checks import Space
from ..._abi.jobs import CpuJob, Host, Variant
from ..analysis.objects import is_block_move
from ..checks import claims
from ..intrinsics.guards import ALARM
from ..intrinsics.threads import FOR_THE_GRID, Request
from ..ir import optimiser
from ..ir.module import Module
from ..ir.nodes import Instruction
from ..optimise.lowering import lower_for_cpu, round_to_bfloat
from ..stages import Stages
from ..thread import Thread
from ..toolchain.clang import DEVICE_TRIPLE, clang
from ..toolchain.cpp import header, macros
from .entry import call_thread, lift_limits
from .lanes.widen import DRIVER_PARAMETERS
from .permutes import permute_function

_STEP = "adbridge_step"
"""include/cpu_driver.h calls it for each thread, or for each vector of them."""
_PLAIN = """
define ptr @adbridge_step({parameters}) {{
start:
{call}
  ret ptr null
}}
"""
_COROUTINE = """
define ptr @adbridge_step({parameters}) presplitcoroutine {{
begin:
  %coro.id = call token @llvm.coro.id(i32 16, ptr null, ptr null, ptr null)
  %coro.size = call i64 @llvm.coro.size.i64()
  %coro.align = call i64 @llvm.coro.align.i64()
  %coro.memory = call ptr @adbridge_frame(ptr %storage, i64 %coro.size, i64 %coro.align)
  %coro = call ptr @llvm.coro.begin(token %coro.id, ptr %coro.memory)
  %ids = alloca [12 x i32]
  call void @llvm.memcpy.p0.p0.i64(ptr %ids, ptr %given.ids, i64 48, i1 false)
  %votes = getelementptr i8, ptr %block, i64 4
  %running = getelementptr i8, ptr %block, i64 8
{call}
  %coro.last = call i8 @llvm.coro.suspend(token none, i1 true)
  switch i8 %coro.last, label %coro.pause [ i8 1, label %coro.free ]
coro.free:
  br label %coro.pause
coro.pause:
  call void @llvm.coro.end(ptr %coro, i1 false, token none)
  ret ptr %coro
}}
"""
_DRIVER = """
declare void @adbridge_set_mark(ptr)
declare void @adbridge_free_to_mark(ptr)
declare void @adbridge_raise_alarm(ptr, ptr, i32) cold
declare zeroext i1 @adbridge_mark_row(ptr, i64, i64, i32)
declare void @adbridge_claim_elements(ptr, ptr, i64, ptr, ptr, i32)
"""
_CONTROL = """
define void @adbridge_resume(ptr %thread) {
  call void @llvm.coro.resume(ptr %thread)
  ret void
}
define zeroext i1 @adbridge_release_if_done(ptr %thread) {
  %done = call i1 @llvm.coro.done(ptr %thread)
  br i1 %done, label %release, label %end
release:
  call void @llvm.coro.destroy(ptr %thread)
  br label %end
end:
  ret i1 %done
}
"""
# Code generation calls these to round to bfloat16, and libgcc has had them only since GCC 13.
_BFLOAT = """
define bfloat @__truncsfbf2(float %x) {
  %bits = bitcast float %x to i32
  %high = lshr i32 %bits, 16
  %odd = and i32 %high, 1
  %half = add i32 %odd, 32767
  %sum = add i32 %bits, %half
  %rounded = lshr i32 %sum, 16
  %is.nan = fcmp uno float %x, 0.0
  %chosen = select i1 %is.nan, i32 32767, i32 %rounded
  %short = trunc i32 %chosen to i16
  %y = bitcast i16 %short to bfloat
  ret bfloat %y
}
define bfloat @__truncdfbf2(double %x) {
  %narrow = fptrunc double %x to float
  %y = call bfloat @__truncsfbf2(float %narrow)
  ret bfloat %y
}
"""
# macOS has these for doubles only.
_BESSEL = "".join(
    f"""declare double @{name}(i32, double)
    define float @{name}f(i32 %n, float %x) {{
      %wide = fpext float %x to double
      %found = call double @{name}(i32 %n, double %wide)
      %y = fptrunc double %found to float
      ret float %y
    }}"""
    for name in ("jn", "yn")
)


def emit(thread: Thread, job: CpuJob, lanes: int, has_warps: bool, in_step: bool = False) -> bytes:
    """With `lanes`, the thread's function runs that many threads. They may be `in_step` at every
    collective."""
    is_checked, guards = job.form.variant is Variant.CHECKED, thread.guards
    has_alarms = ALARM in thread.module.callees() or bool(guards.claims)
    thread.run(inline_into_cpu_entry)
    allocates = any(n == "malloc" or "adbridge_allocate" in n for n in thread.function.callees())
    thread.run(
        bind_to_driver, distrust_alignment, round_to_bfloat, *[forbid_fusion] * thread.takes_slots
    )
    thread.stages.begin("cpu_driver")
    settings = macros(
        BARRIERS=int(thread.has_barriers),
        FOR_THE_GRID=FOR_THE_GRID * thread.is_cooperative,
        CHECKS_GRID=int(guards.has_assertions),
        WARPS=int(has_warps),
        REQUESTS=", ".join(f"{request.name} = {request:d}" for request in Request),
        LANES=lanes,
        FLUSHES=int(thread.instance.source.flushes_subnormals),
        IN_STEP=int(in_step),
        ALLOCATES=int(allocates),
        MAY_STOP=int(is_checked or has_alarms),
        SHARED_GRANULE=guards.granule * any(x.space is Space.SHARED for x in guards.claims),
        SHARED_SLOT=thread.instance.slots.extra,
        SLOTS=thread.instance.slots.total + thread.guard_slots.total,
    )
    headers = ["outcome.h", "storage.h", *["alarms.h"] * has_alarms]
    if guards.claims:
        settings += macros(
            THREAD_BITS=claims.THREAD_BITS,
            EPOCH_BITS=claims.CPU_EPOCH_BITS,
            DIGEST_BITS=claims.DIGEST_BITS,
            ORDERED_LANES=31 * thread.has_warp_barriers,
        )
        headers.append("claims.h")
    headers += [*["checks.h"] * is_checked, "scheduler.h"]
    headers += [*["vectors.h"] * (thread.has_barriers and lanes > 1), "blocks.h", "cpu_driver.h"]
    driver = compile_headers(settings + "".join(map(header, headers)), job.host.triple)
    parts = [driver, str(thread.module), _CONTROL]
    parts += [permute_function(job.host)] * (has_warps and lanes > 1)
    entries = ["adbridge_run", "adbridge_xla"]
    return link(parts, entries, job.host, thread.stages, thread.has_barriers and lanes > 1)


def _add_entry(thread: Thread) -> None:
    """With barriers it is a coroutine, which outlives the driver's array of indices."""
    slots = thread.instance.slots
    # In lanes and in checked mode, the function has more parameters.
    count = len(thread.function.parameters) - slots.count - slots.sets
    more = [f"ptr {name}" for name in DRIVER_PARAMETERS[:count]]
    shared = (
        f"  %shared.at = getelementptr ptr, ptr %slots, i64 {slots.extra}\n"
        "  %shared = load ptr, ptr %shared.at\n"
    )
    if thread.guards.claims:
        shared += "  %claim.indices = alloca [32 x i64]\n  %claim.tickets = alloca [32 x i64]\n"
    template, ids = (_COROUTINE, "%given.ids") if thread.has_barriers else (_PLAIN, "%ids")
    parameters = f"ptr {ids}, ptr %slots, ptr %block, ptr %touched, ptr %storage"
    lift_limits(thread.module)
    thread.module.declare("declare noalias ptr @adbridge_frame(ptr, i64, i64) nounwind")
    thread.module.add(
        template.format(parameters=parameters, call=shared + call_thread(thread, *more))
    )
    thread.entry = _STEP


def inline_into_cpu_entry(thread: Thread) -> None:
    """All but the vectoriser's helpers for rare cases."""
    _add_entry(thread)
    helpers = (f for f in thread.module.definitions() if f.name.startswith("lanes."))
    thread.inline([_STEP, *(f.name for f in helpers if "noinline" in f.attributes)])


def bind_to_driver(thread: Thread) -> None:
    """The entry gets its indices and storage from the driver, and is to be inlined into it."""
    lower_for_cpu(thread)
    thread.module.declare("declare noalias ptr @adbridge_malloc(ptr, i64) nounwind")
    thread.module.add(_DRIVER)
    if thread.has_barriers:
        helpers = [f for f in thread.module.definitions() if f.name.startswith("lanes.")]
        thread.module.remove_attributes(["noinline"])
        for helper in helpers:
            helper.attributes.append("noinline")
    else:
        thread.function.attributes = ["alwaysinline"]


def distrust_alignment(thread: Thread) -> None:
    """A source's `alignas(16)` holds for a GPU's arrays. The host's promise no more than their
    elements' alignment, and its vector instructions would fault."""

    def lowered(x: Instruction) -> list[Instruction] | None:
        if x.opcode in ("load", "store") and not x.ordering:
            return [x.but(options=("align 1",))]
        return [x.but(operand_attributes=())] if is_block_move(x) else None

    thread.function.rewrite(lowered)


def forbid_fusion(thread: Thread) -> None:
    """Whether a product is fused with a sum depends on what else uses it, as a derivative may."""
    thread.function.rewrite(
        lambda x: [x.but(flags=tuple(flag for flag in x.flags if flag != "contract"))]
    )


def compile_headers(source: str, triple: str = DEVICE_TRIPLE) -> str:
    """C++ of our own, as IR that is ready to link."""
    text, printed = clang(source, triple=triple)
    assert text, printed
    lift_limits(module := Module(text))
    optimiser.release_unused(module)
    return str(module)


def link(
    parts: list[str], entries: list[str], host: Host, stages: Stages, is_frame_private: bool = False
) -> bytes:
    """An optimised object file for the host's processor, which exports only the `entries`.

    Nothing points into a private frame of a coroutine. Told that, LLVM keeps its values in
    registers through a loop, and does not load them again after every store.
    """
    stages.begin("generate_host_code")
    if any("bfloat" in part for part in parts):
        parts, entries = [*parts, _BFLOAT], [*entries, "__truncsfbf2", "__truncdfbf2"]
    if "apple" in host.triple:
        parts = [*parts, _BESSEL]
    machine = optimiser.host_machine(host.cpu, host.features, host.triple)
    with ExitStack() as stack:
        module, *others = stack.enter_context(optimiser.parsed(*parts))
        for other in others:
            module.link_in(other)
        for function in module.functions:
            if not function.is_declaration and function.name not in entries:
                function.linkage = "internal"
        module.triple, module.data_layout = machine.triple, str(machine.target_data)
        module.verify()
        if is_frame_private:
            before = "sroa", "instruction_combine", "simplify_cfg"
            # Splitting leaves the whole body in each of three functions, and only one runs it.
            optimiser.run_passes(module, machine, *before, "O0", "simplify_cfg")
            resume = (split := Module(str(module))).functions[f"{_STEP}.resume"]
            resume.parameters = [x._replace(attributes="noalias") for x in resume.parameters]
            (module,) = stack.enter_context(optimiser.parsed(str(split)))
        optimiser.run_passes(module, machine, "O3", follows_all_uses=is_frame_private)
        if stages.dumps:
            stages.dump(str(module))
        return bytes(machine.emit_object(module))
