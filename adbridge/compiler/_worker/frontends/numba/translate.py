"""One thread's work, as for CUDA C++: the kernel that calls Numba's function, linked with that."""

from __future__ import annotations

from dataclasses import replace

from ...._abi.jobs import Instance
from ...._abi.refusals import Refusal
from ...ir import optimiser
from ...stages import Stages
from ...thread import Thread
from ..cuda import translate as cuda
from .rewrite import OWN_FILE, rewritten
from .structs import split_struct_accesses


def translate(instance: Instance, stages: Stages) -> Thread:
    stages.begin("rewrite_numba")
    module, shims = rewritten(instance.source.numba)
    stages.dump(module)
    source = replace(instance.source, text=f"{instance.source.text}\n{shims}")
    try:
        thread = cuda.translate(replace(instance, source=source), stages)
    except Refusal as refusal:
        raise Refusal(str(refusal).replace(OWN_FILE, "")) from None
    thread.instance, thread.module = instance, optimiser.linked(thread.module, module)
    # Numba passes its arrays around as structs. Inlining folds the parts that are taken from those.
    thread.optimise("sroa")
    thread.run(split_struct_accesses)
    return thread
