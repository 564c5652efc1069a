"""Count what each derived pullback asks of a GPU, beside a hand-written one. No GPU is needed."""

import argparse
import importlib.metadata
import re
import subprocess
import sys
import tempfile
from pathlib import Path

from cupy.cuda import nvrtc

sys.path.append(str(Path(__file__).resolve().parent.parent / "examples"))

import adbridge
import cuda_kernels
from adbridge._ops.op import definition_of
from adbridge.compiler._ops.compiled_kernel import CompiledKernel
from adbridge.compiler._ops.modes import PULLBACK

HEADER = (
    "| Pullback of | Atomics, global | Atomics, shared | Registers | Spilled bytes | "
    "Loop storage, bytes a thread |\n" + "|---" * 6 + "|"
)


def hand_written_ptx(name: str, capability: int) -> str:
    """By NVRTC. The version is lowered to that of the assembler which serves both sides."""
    source = cuda_kernels.BACKWARD.read_text()
    program, entry = nvrtc.createProgram(source, "backward.cu", (), ()), f"{name}_backward"
    folder = cuda_kernels.BACKWARD.parent
    options = [f"-arch=compute_{capability}", f"-I{folder}", "-DINFINITY=(1.f / 0.f)"]
    nvrtc.compileProgram(program, options)
    head, *kernels = nvrtc.getPTX(program).decode().rstrip("\0").split(".visible .entry")
    own = next(kernel for kernel in kernels if entry in kernel.partition("(")[0])
    return re.sub(r"\.version \S+", ".version 8.8", f"{head}.visible .entry{own}")


def counts(ptx: str, capability: int) -> list[int]:
    package = importlib.metadata.distribution("nvidia-cuda-nvcc-cu12")
    ptxas = str(package.locate_file("nvidia/cuda_nvcc/bin/ptxas"))
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "kernel.ptx").write_text(ptx)
        command = [ptxas, "-v", f"-arch=sm_{capability}", "kernel.ptx"]
        log = subprocess.run(command, cwd=folder, capture_output=True, text=True, check=True).stderr
    atomics = re.findall(r"^\s*(?:atom|red)\.\S*(?:add|exch)\S*", ptx, re.M)
    shared = sum(".shared" in opcode for opcode in atomics)
    registers, spills = (
        [*map(int, re.findall(rf"(\d+) {words}", log))]
        for words in ("registers", "bytes spill stores")
    )
    return [len(atomics) - shared, shared, max(registers), sum(spills)]


def line(name: str, capability: int) -> str:
    op, (*inputs, _) = cuda_kernels.op(name), cuda_kernels.inputs(name, 1, "cpu")
    derived = adbridge.compiler.warm(op, *inputs, arch=f"sm_{capability}")[1].decode()
    kernel = definition_of(op).implementation
    assert isinstance(kernel, CompiledKernel)
    stored = kernel.invocation(inputs, {}).gpu_plan(PULLBACK, capability).most_stored
    ours = [*counts(derived, capability), stored or 0]
    theirs = [*counts(hand_written_ptx(name, capability), capability), 0]
    return f"| {name} | " + " | ".join(map("{} / {}".format, ours, theirs)) + " |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--capability", type=int, default=90, help="default: %(default)s")
    capability = parser.parse_args().capability
    print("Each cell has the derived pullback's count, and then the hand-written one's.\n")
    print(HEADER, *(line(name, capability) for name in cuda_kernels.SIZES), sep="\n")


if __name__ == "__main__":
    main()
