"""Count what each derived pullback asks of a GPU, beside a hand-written one. No GPU is needed."""

import argparse
import re
import sys
from pathlib import Path

from cupy.cuda import nvrtc

sys.path.append(str(Path(__file__).resolve().parent.parent / "examples"))

import cuda_kernels
from adbridge._ops.op import definition_of
from adbridge.compiler._ops.compiled_kernel import CompiledKernel
from adbridge.compiler._ops.modes import PULLBACK
from adbridge.compiler._runtime.fit import fitted
from adbridge.compiler._runtime.storage import budget

HEADER = (
    "| Pullback of | Atomics, global | Atomics, shared | Registers | Spilled bytes | "
    "Loop storage, bytes a thread |\n" + "|---" * 6 + "|"
)


def counts(source: str, entry: str, capability: int, *options: str) -> list[int]:
    """Of the kernel whose name has `entry` in it."""
    program = nvrtc.createProgram(source, "kernel.cu", (), ())
    usual = [f"-arch=sm_{capability}", "--std=c++17", "--device-int128", "--ptxas-options=-v"]
    nvrtc.compileProgram(program, [*usual, *options])
    ptx, log = (
        next(part for part in text.split(start)[1:] if entry in part.splitlines()[0])
        for text, start in [
            (nvrtc.getPTX(program).decode(), ".visible .entry"),
            (nvrtc.getProgramLog(program), "Compiling entry function"),
        ]
    )
    atomics = re.findall(r"^\s*(?:atom|red)\.\S*(?:add|exch)\S*", ptx, re.M)
    shared = sum(".shared" in opcode for opcode in atomics)
    registers, spills = (
        [*map(int, re.findall(rf"(\d+) {words}", log))]
        for words in ("registers", "bytes spill stores")
    )
    return [len(atomics) - shared, shared, max(registers), sum(spills)]


def line(name: str, capability: int) -> str:
    op, (*inputs, _) = cuda_kernels.op(name), cuda_kernels.inputs(name, 1, "cpu")
    kernel = definition_of(op).implementation
    assert isinstance(kernel, CompiledKernel)
    plan = kernel.invocation(inputs, {}).gpu_plan(PULLBACK, capability)
    derived = fitted(plan.plan.code, plan.fit._replace(storage_is_known=plan.fits(budget(name))))
    ours = [*counts(derived, "adbridge_kernel", capability), plan.most_stored or 0]
    options = f"-I{cuda_kernels.BACKWARD.parent}", "-DINFINITY=(1.f / 0.f)"
    theirs = counts(cuda_kernels.BACKWARD.read_text(), f"{name}_backward", capability, *options)
    return f"| {name} | " + " | ".join(map("{} / {}".format, ours, [*theirs, 0])) + " |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--capability", type=int, default=90, help="default: %(default)s")
    capability = parser.parse_args().capability
    print("Each cell has the derived pullback's count, and then the hand-written one's.\n")
    print(HEADER, *(line(name, capability) for name in cuda_kernels.SIZES), sep="\n")


if __name__ == "__main__":
    main()
