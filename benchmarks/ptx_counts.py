"""Count what each derived pullback asks of a GPU, beside a hand-written one. No GPU is needed."""

import argparse
import io
import re
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from elftools.elf.elffile import ELFFile

sys.path.append(str(Path(__file__).resolve().parent.parent / "examples"))

import adbridge
import cuda_kernels
import families
import triton_tiles
from adbridge import Spec
from adbridge._ops.op import definition_of
from adbridge.compiler._ops.compiled_kernel import CompiledKernel
from adbridge.compiler._ops.invocation import Invocation
from adbridge.compiler._ops.modes import FORWARD, PULLBACK
from adbridge.compiler._runtime.gpu_plan import GpuPlan
from adbridge.compiler._runtime.storage import budget
from adbridge.compiler._runtime.triton_plan import TritonPlan
from families.by_hand import Backward

_TITLES = "Atomics, global", "Atomics, shared", "Registers", "Local bytes", "Loop storage"
_FAMILIES = "rows scans products neighbours gathers compositing stencils".split()
_REGISTERS, _FRAME = 0x2F, 0x11


class Counts(NamedTuple):
    in_global: int
    in_shared: int
    registers: int
    local: int
    storage: int | None = 0
    """For each thread, or for each program of Triton's. `None` if it depends on data."""
    form: str = ""


def counts(ptx: bytes, cubin: bytes) -> Counts:
    atomics = re.findall(rb"\b(?:atom|red)\.\S*(?:add|exch|cas)\S*", ptx)
    shared = sum(b".shared" in opcode for opcode in atomics)
    # Each attribute there has its form, its kind, its size, a function and a number.
    (about,) = (
        x.data() for x in ELFFile(io.BytesIO(cubin)).iter_sections() if x.name == ".nv.info"
    )
    registers, local = (
        max(
            int.from_bytes(x, "little")
            for x in re.findall(b"\4%c\10\0.{4}(.{4})" % kind, about, re.S)
        )
        for kind in (_REGISTERS, _FRAME)
    )
    return Counts(
        len(atomics) - shared, shared, registers, local, 0, "tensor cores" * (b"mma" in ptx)
    )


def by_hand(path: Path, entry: str, capability: int) -> Counts:
    source = adbridge.kernel(path, entry)
    instance = source._instance({x.name: None for x in source._source.args})
    code = instance[0].compile_for_gpu(instance[1], (), capability, 0)
    return counts(code.ptx, code.binary)


def _invocation(op: adbridge.Op, inputs: Sequence[Any]) -> Invocation:
    kernel = definition_of(op).implementation
    assert isinstance(kernel, CompiledKernel)
    return kernel.invocation(inputs, {})


def _together(launches: Sequence[Counts]) -> Counts:
    """All their atomics, and the most of the rest."""
    in_global, in_shared, *others, forms = zip(*launches, strict=True)
    registers, local, storage = map(max, others)
    return Counts(sum(in_global), sum(in_shared), registers, local, storage, forms[0])


def _of_plan(op: adbridge.Op, planned: GpuPlan | TritonPlan) -> Counts:
    if isinstance(planned, TritonPlan):
        found = counts((made := planned.compiled()).ptx, made.cubin)
        form = ", ".join(filter(None, ["Triton", found.form, "gathers" * bool(planned.parts)]))
        return found._replace(storage=planned.most_stored or 0, form=form)
    fits = planned.fits(budget(op.name))
    table = planned.fit.table
    stored = (planned.most_stored or 0) + (-(-table.bytes // table.threads) if table else 0)
    images = (x.image(fits) for x in (planned, planned.first) if x)
    return _together([counts(x.ptx, x.cubin) for x in images])._replace(
        storage=stored if fits else None, form="gathers" * planned.gathers
    )


def derived(op: adbridge.Op, inputs: Sequence[Any], capability: int) -> Counts:
    return _of_plan(op, _invocation(op, inputs).gpu_plan(PULLBACK, capability))


def line(name: str, ours: Counts, theirs: Counts | None = None) -> str:
    """What passes a limit is bold."""
    cells = ["by data" if x is None else f"{x:,}" for x in ours[:5]]
    if theirs:
        has_none = [not y and x != 0 for x, y in zip(ours, theirs, strict=True)]
        misses = ours[0] > theirs[0], has_none[1], ours[2] > 1.5 * theirs[2], *has_none[3:5]
        pairs = (f"{x} / {y:,}" for x, y in zip(cells, theirs, strict=False))
        cells = [f"**{x}**" if missed else x for x, missed in zip(pairs, misses, strict=True)]
    return f"| {name} | {' | '.join(cells)} | {ours.form} |"


def beside_hand_written(capability: int) -> Iterator[str]:
    for name in cuda_kernels.SIZES:
        ours = derived(cuda_kernels.op(name), cuda_kernels.inputs(name, 1, "cpu")[:-1], capability)
        yield line(name, ours, by_hand(cuda_kernels.BACKWARD, f"{name}_backward", capability))
    for name, shape in ("matmul", (2048, 2048)), ("attention", (1, 8, 1024, 64)):
        inputs = [adbridge.Spec(shape, np.float16 if name == "matmul" else np.float32)] * len(shape)
        yield line(f"{name} in Triton", derived(triton_tiles.op(name), inputs[:3], capability))


def of_steps(
    backward: Backward, results: Sequence[Spec], inputs: Sequence[Spec], capability: int
) -> Counts:
    arrays = {**dict(zip(("y", "y1"), results, strict=False)), "g": results[0]}
    arrays |= zip(backward.names, inputs, strict=True)
    found = []
    for op, reads, writes, storage in backward.steps:
        invocation = _invocation(op, [arrays[name.removesuffix(".T")] for name in reads])
        arrays |= zip(writes, invocation.outputs, strict=True)
        planned = invocation.gpu_plan(FORWARD, capability)
        found.append(_of_plan(op, planned)._replace(storage=storage))
    return _together(found)


def of_family(family: str, capability: int) -> Iterator[str]:
    for title, spelling in families.spellings(family).items():
        op, tensors = spelling.op(), spelling.inputs(1)
        inputs = [Spec(x.shape, x.dtype) for x in adbridge.convert([*tensors], "numpy")]
        results = _invocation(op, inputs).outputs
        theirs = of_steps(Backward(family, op, tensors), results, inputs, capability)
        yield line(title, derived(op, inputs, capability), theirs)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("families", nargs="*", help=f"in place of the usual rows: {_FAMILIES}")
    parser.add_argument("--capability", type=int, default=90, help="default: %(default)s")
    options = parser.parse_args()
    print("After a stroke comes the hand-written backward's count.\n")
    print(f"| Pullback of | {' | '.join(_TITLES)} | Form |\n{'|---' * (len(_TITLES) + 2)}|")
    parts = [of_family(name, options.capability) for name in options.families]
    for part in parts or [beside_hand_written(options.capability)]:
        for text in part:
            print(text, flush=True)


if __name__ == "__main__":
    main()
