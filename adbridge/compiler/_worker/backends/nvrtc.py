"""An `NvrtcJob`: the kernel itself for a GPU, by NVIDIA's compiler, which knows all of CUDA."""

from __future__ import annotations

from pathlib import Path

from ..._abi.jobs import Code, Instance, NvrtcJob
from ..._abi.refusals import GRID_SYNC, Refusal
from ..frontends.cuda import libraries
from ..frontends.cuda.wrapper import call_kernel, user_source, without_rules
from ..stages import Stages


def compile_kernel(job: NvrtcJob, stages: Stages) -> Code:
    import cupy
    from cuda.pathfinder import find_nvidia_header_directory
    from cupy.cuda import nvrtc

    stages.begin("nvrtc")
    args, unit = job.instance.args, _unit(job.instance)
    source = libraries.for_nvrtc(unit) + unit
    options = ["--std=c++17", f"--gpu-architecture=sm_{job.capability}", "-default-device", "-w"]
    if "#include" in source:
        cccl = Path(cupy.__file__).parent / "_core" / "include" / "cupy" / "_cccl"
        options += [f"-I{cccl / name}" for name in ("libcudacxx", "cub", "thrust")]
        options += [f"-I{x}" for x in map(find_nvidia_header_directory, ("cudart", "nvcc")) if x]
    stages.dump(source, "cu")
    program = nvrtc.createProgram(source, "kernel.cu", (), ())
    try:
        nvrtc.compileProgram(program, options)
    except nvrtc.NVRTCError:
        log = nvrtc.getProgramLog(program)
        omitted = (report for name, report in job.instance.source.omitted if name in log)
        raise Refusal("\n".join(["NVRTC cannot compile it:", log, *omitted])) from None
    # A grid's barrier traps unless a cooperative launch has set these registers.
    if all(word in str(nvrtc.getPTX(program)) for word in ("%envreg", "trap;")):
        raise Refusal(GRID_SYNC)
    written = frozenset(slot for slot, arg in enumerate(args) if arg.is_output)
    # No `static_shared`: NVRTC places those variables itself.
    return Code(nvrtc.getCUBIN(program), used=frozenset(range(len(args))), written=written)


def _unit(instance: Instance) -> str:
    pointers = ", ".join(
        f"{'' if arg.is_array else '&'}adbridge_slots.at[{i}]"
        for i, arg in enumerate(instance.args)
    )
    return (
        without_rules(instance.source)
        + "#define private public\n#define protected public\n"
        + user_source(instance.source)
        + f"struct adbridge_Slots {{ void* at[{instance.slots.total}]; }};\n"
        'extern "C" __attribute__((global)) void adbridge_kernel(adbridge_Slots adbridge_slots) {\n'
        f"void* adbridge_args[] = {{{pointers}}};\n"
        f"{call_kernel(instance, 'adbridge_args[{}]')}\n}}\n"
    )
