"""The `nvrtc` job: the kernel itself for a GPU, by NVIDIA's compiler, which knows all of CUDA."""

from __future__ import annotations

from pathlib import Path
from typing import Any

from . import Refusal, header
from .wrapper import call_kernel, user_source


def run(job: dict[str, Any], folder: Path) -> dict[str, Any]:
    from cuda.pathfinder import find_nvidia_header_directory
    from cupy.cuda import nvrtc

    leaves = job["leaves"]
    pointers = ", ".join(
        f"{'' if leaf['array'] else '&'}adbridge_slots.at[{i}]" for i, leaf in enumerate(leaves)
    )
    options = ["--std=c++17", f"--gpu-architecture={job['target']}", "-default-device", "-w"]
    half = "half" in job["source"] or any(leaf["dtype"] == "float16" for leaf in leaves)
    if half and (include := find_nvidia_header_directory("cudart")):
        options.append(f"-I{include}")
    source = (
        ("#include <cuda_fp16.h>\n" if half else "")
        + header("nvrtc.h")
        + header("common.h")
        + "".join(f"#define ADBRIDGE_RULE_{i}(...)\n" for i in range(len(job["rules"])))
        + "#define private public\n#define protected public\n"
        + user_source(job)
        + f"struct adbridge_Slots {{ void* at[{len(leaves) + 2}]; }};\n"
        'extern "C" __attribute__((global)) void adbridge_kernel(adbridge_Slots adbridge_slots) {\n'
        f"void* adbridge_leaves[] = {{{pointers}}};\n"
        f"{call_kernel(job, 'adbridge_leaves[{}]')}\n}}\n"
    )
    program = nvrtc.createProgram(source, "kernel.cu", (), ())
    try:
        nvrtc.compileProgram(program, options)
    except nvrtc.NVRTCError:
        raise Refusal(f"NVRTC cannot compile it:\n{nvrtc.getProgramLog(program)}") from None
    (folder / "code").write_bytes(nvrtc.getCUBIN(program))
    return {"static_shared": 0}  # NVRTC places these itself
