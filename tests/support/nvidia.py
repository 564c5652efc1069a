"""What NVIDIA's compiler makes of a kernel, run by the interpreter in tests/ptx."""

import numpy as np
from cuda.pathfinder import find_nvidia_header_directory
from cupy.cuda import nvrtc

import ptx


def nvrtc_ptx(source, *options):
    folders = filter(None, map(find_nvidia_header_directory, ("cudart", "nvcc")))
    program = nvrtc.createProgram(source, "kernel.cu", (), ())
    options = [
        "--std=c++17",
        "-arch=compute_90",
        "--device-int128",
        "-w",
        *options,
        *(f"-I{x}" for x in folders),
    ]
    try:
        nvrtc.compileProgram(program, options)
    except nvrtc.NVRTCError:
        raise AssertionError(nvrtc.getProgramLog(program)) from None
    text = nvrtc.getPTX(program)
    return (text.decode() if isinstance(text, bytes) else text).rstrip("\0")


def run_as_nvidias(source, *arrays, threads):
    """Its kernel is `extern "C"`, is named `k`, and takes just these arrays, which it changes."""
    memory = {x.ctypes.data: memoryview(x.reshape(-1).view(np.uint8)) for x in arrays}
    addresses = [address.to_bytes(8, "little") for address in memory]
    ptx.Kernel(nvrtc_ptx(source), "k").launch((threads, 1, 1), (1, 1, 1), addresses, 0, memory)
