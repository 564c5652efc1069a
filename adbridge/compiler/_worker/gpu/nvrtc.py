"""NVIDIA's compiler: for the kernel itself, as it knows all of CUDA; and for what we print."""

from __future__ import annotations

from contextlib import suppress
from pathlib import Path

from ..._abi.jobs import SMALL_BLOCK, Code, CubinJob, Instance, NvrtcJob
from ..._abi.refusals import Refusal
from ..frontends.cuda import libraries
from ..frontends.cuda.wrapper import call_kernel, kernel_by_name, user_source, without_rules
from ..stages import Stages
from ..toolchain import nvidia


def compile_kernel(job: NvrtcJob, stages: Stages) -> Code:
    from cupy.cuda import nvrtc

    stages.begin("nvrtc")
    args = job.instance.args
    program = _compiled(job, _unit(job.instance, _bounds(job, stages)), stages)
    # A grid's barrier traps unless a cooperative launch has set these registers.
    ptx = nvrtc.getPTX(program).rstrip(b"\0")
    is_cooperative = b"%envreg" in ptx and b"trap;" in ptx
    written = frozenset(slot for slot, arg in enumerate(args) if arg.is_output)
    # No `static_shared`: NVRTC places those variables itself. Any array may be read as vectors.
    arrays = frozenset(slot for slot, arg in enumerate(args) if arg.is_array)
    used = frozenset(range(len(args)))
    binary = nvrtc.getCUBIN(program)
    return Code(binary, used, written, ptx=ptx, aligned=arrays, is_cooperative=is_cooperative)


def compile_printed(job: CubinJob, stages: Stages) -> Code:
    from cupy.cuda import nvrtc

    stages.begin("nvrtc")
    options = ["--std=c++17", f"--gpu-architecture={job.architecture}", "--device-int128", "-w"]
    options += _search_path(job.source)
    program = nvrtc.createProgram(job.source, "derivative.cu", (), ())
    try:
        nvrtc.compileProgram(program, options + ["--ftz=true"] * job.flushes_subnormals)
    except nvrtc.NVRTCError:
        raise Refusal(
            f"NVRTC cannot compile what adbridge made of it:\n{nvrtc.getProgramLog(program)}"
        ) from None
    stages.dump((ptx := nvrtc.getPTX(program).rstrip(b"\0")).decode(), "ptx")
    return Code(nvrtc.getCUBIN(program) if job.architecture.startswith("sm_") else b"", ptx=ptx)


def _search_path(source: str) -> list[str]:
    """The options that find NVIDIA's headers."""
    import cupy
    from cuda.pathfinder import find_nvidia_header_directory

    if "#include" not in source:
        return []
    cccl = Path(cupy.__file__).parent / "_core" / "include" / "cupy" / "_cccl"
    own = [cccl / name for name in ("libcudacxx", "cub", "thrust")]
    return [f"-I{x}" for x in (*own, *map(find_nvidia_header_directory, ("cudart", "nvcc"))) if x]


def _compiled(job: NvrtcJob, unit: str, stages: Stages, name: str = "") -> int:
    """With a `name`, the source's kernels stay kernels, and that one is instantiated."""
    from cupy.cuda import nvrtc

    source = libraries.for_nvrtc(unit) + unit
    options = ["--std=c++17", f"--gpu-architecture=sm_{job.capability}", "-default-device", "-w"]
    options += ["-DADBRIDGE_AS_WRITTEN"] * bool(name)
    options += ["--ftz=true"] * job.instance.source.flushes_subnormals
    options += _search_path(source)
    stages.dump(source, "cu")
    program: int = nvrtc.createProgram(source, "kernel.cu", (), ())
    if name:
        nvrtc.addNameExpression(program, name)
    try:
        nvrtc.compileProgram(program, options)
    except nvrtc.NVRTCError:
        log = nvrtc.getProgramLog(program)
        omitted = (report for name, report in job.instance.source.omitted if name in log)
        raise Refusal("\n".join(["NVRTC cannot compile it:", log, *omitted])) from None
    return program


def _bounds(job: NvrtcJob, stages: Stages) -> str:
    """For our entry. The kernel's own may be any constant expressions, so NVRTC evaluates them.
    They give way to a block that they would not allow."""
    from cupy.cuda import nvrtc

    source, own = job.instance.source, {}
    if source.may_limit_registers:
        aliases, name = kernel_by_name(job.instance)
        unit = without_rules(source) + user_source(source) + aliases
        with suppress(Refusal):  # they may need a header that is not there
            program = _compiled(job, unit, stages, name)
            own = nvidia.ptx_bounds(str(nvrtc.getPTX(program)), nvrtc.getLoweredName(program, name))
    if "maxntid" in own and own["maxntid"] + 32 > job.threads:  # those come in whole warps
        blocks = f", {own['minnctapersm']}" if "minnctapersm" in own else ""
        return f"__attribute__((launch_bounds({max(own['maxntid'], job.threads)}{blocks})))"
    if "maxnreg" in own and own["maxnreg"] * job.threads <= SMALL_BLOCK * 255:
        return f"__attribute__((maxnreg({own['maxnreg']})))"
    return f"__attribute__((launch_bounds({job.threads})))" * (job.threads > SMALL_BLOCK)


def _unit(instance: Instance, bounds: str) -> str:
    pointers = ", ".join(
        f"{'' if arg.is_array else '&'}adbridge_slots.at[{i}]"
        for i, arg in enumerate(instance.args)
    )
    return (
        without_rules(instance.source)
        + "#define private public\n#define protected public\n"
        + user_source(instance.source)
        + f"struct adbridge_Slots {{ void* at[{instance.slots.total}]; }};\n"
        f'extern "C" __attribute__((global)) {bounds} '
        "void adbridge_kernel(adbridge_Slots adbridge_slots) {\n"
        f"void* adbridge_args[] = {{{pointers}}};\n"
        f"{call_kernel(instance, 'adbridge_args[{}]')}\n}}\n"
    )
