"""Threads made from IR text, for tests of single passes."""

import ctypes
import tempfile
from contextlib import closing
from pathlib import Path

import llvmlite.binding as llvm

from adbridge.compiler._abi.jobs import BoundArg, DeviceSource, GpuJob, Instance, KernelArg
from adbridge.compiler._worker.ir import optimiser
from adbridge.compiler._worker.ir.module import Module
from adbridge.compiler._worker.kernel.lower import lower
from adbridge.compiler._worker.optimise import lowering
from adbridge.compiler._worker.stages import Stages
from adbridge.compiler._worker.thread import Thread


def instance(dtype="float32", steps=(), roles="io"):
    """A letter in `roles` for each array: an input, an output, or both."""
    args = tuple(
        BoundArg(
            KernelArg(f"a{i}", i, "", dtype, False, 4, 1),
            dtype,
            True,
            role != "o",
            role != "i",
            True,
        )
        for i, role in enumerate(roles)
    )
    return Instance(DeviceSource("", "k", (), len(args), ()), (), args, steps)


def thread_after(body, *passes, parameters="ptr %x, ptr %y", more="", state=None, **options):
    """Runs passes as the pipeline does, on a function with this body. `state` makes what they take
    from the thread, if that is not the thread itself."""
    module = Module(f"{more}\ndefine void @k({parameters}) {{\nstart:\n{body}\nret void\n}}\n")
    kernel = instance(**options)
    with (
        tempfile.TemporaryDirectory() as folder,
        closing(Stages(GpuJob(kernel), Path(folder))) as stages,
    ):
        thread = Thread(module, "k", kernel, stages)
        thread.run_on(state(thread) if state else thread, *passes)
    return thread


def thread_of(kernel):
    """From the kernel IR."""

    def lowered(thread):
        lower(kernel, thread.function)

    return thread_after("", lowered, lowering.lower_primitives)


def lines(thread):
    """The function's instructions, less the final `ret void`."""
    return [str(x) for x in thread.function][:-1]


def after(body, *passes, **options):
    return lines(thread_after(body, *passes, **options))


def execute(thread, *arrays):
    """Call the function on NumPy arrays."""
    optimiser.host_machine()
    machine = llvm.Target.from_default_triple().create_target_machine(jit=True)
    with llvm.create_mcjit_compiler(llvm.parse_assembly(str(thread.module)), machine) as engine:
        engine.finalize_object()
        signature = ctypes.CFUNCTYPE(None, *[ctypes.c_void_p] * len(arrays))
        signature(engine.get_function_address(thread.entry))(*[x.ctypes.data for x in arrays])
