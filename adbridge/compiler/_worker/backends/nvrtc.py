"""An `NvrtcJob`: the kernel itself for a GPU, by NVIDIA's compiler, which knows all of CUDA."""

from __future__ import annotations

from ..._abi.dtypes import FLOAT_DTYPES
from ..._abi.jobs import Code, Instance, NvrtcJob
from ..._abi.refusals import Refusal
from ..frontends.cuda.wrapper import call_kernel, user_source, without_rules
from ..stages import Stages
from ..toolchain.cpp import header


def compile_kernel(job: NvrtcJob, stages: Stages) -> Code:
    from cuda.pathfinder import find_nvidia_header_directory
    from cupy.cuda import nvrtc

    stages.begin("nvrtc")
    args, headers = job.instance.args, _cuda_headers(job.instance)
    options = ["--std=c++17", f"--gpu-architecture=sm_{job.capability}", "-default-device", "-w"]
    if headers and (include := find_nvidia_header_directory("cudart")):
        options.append(f"-I{include}")
    source = "".join(f"#include <{name}>\n" for name in headers) + _unit(job.instance)
    stages.dump(source, "cu")
    program = nvrtc.createProgram(source, "kernel.cu", (), ())
    try:
        nvrtc.compileProgram(program, options)
    except nvrtc.NVRTCError:
        raise Refusal(f"NVRTC cannot compile it:\n{nvrtc.getProgramLog(program)}") from None
    written = frozenset(slot for slot, arg in enumerate(args) if arg.is_output)
    # No `static_shared`: NVRTC places those variables itself.
    return Code(nvrtc.getCUBIN(program), used=frozenset(range(len(args))), written=written)


def _cuda_headers(instance: Instance) -> list[str]:
    """For the float types that the kernel may use. They are slow to compile."""
    dtypes = {arg.dtype for arg in instance.args}
    return [
        scalar.cuda_header
        for scalar in FLOAT_DTYPES.values()
        if scalar.cuda_header
        if scalar.name in dtypes or scalar.cuda.lstrip("_") in instance.source.text
    ]


def _unit(instance: Instance) -> str:
    pointers = ", ".join(
        f"{'' if arg.is_array else '&'}adbridge_slots.at[{i}]"
        for i, arg in enumerate(instance.args)
    )
    return (
        header("nvrtc.h")
        + header("common.h")
        + without_rules(instance.source)
        + "#define private public\n#define protected public\n"
        + user_source(instance.source)
        + f"struct adbridge_Slots {{ void* at[{instance.slots.total}]; }};\n"
        'extern "C" __attribute__((global)) void adbridge_kernel(adbridge_Slots adbridge_slots) {\n'
        f"void* adbridge_args[] = {{{pointers}}};\n"
        f"{call_kernel(instance, 'adbridge_args[{}]')}\n}}\n"
    )
