"""`cupy.cuda` for the stand-in: a device whose modules are run by the interpreter in tests/ptx.

It cannot run a cubin. So a forward runs as what adbridge prints when NVRTC refuses its source.
`Module.triton` says what becomes of Triton's functions.
"""

import contextlib
import dataclasses
import functools
import math
import types
import weakref
from typing import NamedTuple

import numpy as np

import ptx
from adbridge.compiler._abi.checks import NO_GUARDS
from adbridge.compiler._abi.jobs import GpuJob
from adbridge.compiler._driver.cache import compiled
from adbridge.compiler._driver.triton import Compiled, Declined, TritonFunction
from adbridge.compiler._runtime import gpu, gpu_steps
from adbridge.compiler._runtime.gpu_plan import GpuPlan
from adbridge.compiler._runtime.program import Program

launches = []
_lent = weakref.WeakValueDictionary()
"""The allocations whose addresses have been asked for. A kernel may touch no others."""
_load = functools.lru_cache(16)(gpu._load.__wrapped__)
"""Apart from what a real device has loaded."""
_in_triton = {}
"""By the text that stands for its code: a function, and what it takes to be aligned."""
_DEFAULT_SHARED, _STATIC, _DYNAMIC = 48 * 1024, 1, 8


class Launched(NamedTuple):
    text: str
    grid: tuple
    log: object


class CUDADriverError(RuntimeError):
    pass


class PooledMemory:
    pass


def lend(array):
    owner = array
    while isinstance(owner.base, np.ndarray):
        owner = owner.base
    _lent[id(owner)] = owner
    return array.ctypes.data


class Device(contextlib.nullcontext):
    id, compute_capability = 0, "90"
    attributes = {"MaxSharedMemoryPerBlockOptin": 227 * 1024, "MultiProcessorCount": 8}  # noqa: RUF012


class Stream:
    capturing = False

    def use(self):
        pass

    def synchronize(self):
        assert not self.capturing

    def record(self):
        return types.SimpleNamespace(done=True)

    def is_capturing(self):
        return self.capturing


class Module:
    diverges = True
    """Tests whose results depend on which lanes are active together turn it off."""
    most_jumps = math.inf
    architecture = "compute_90"
    """With "sm_90", NVRTC assembles the PTX too, which a later `warm` then finds in the cache."""
    triton = "interpreted"
    """By Triton's own interpreter. With "PTX" Triton compiles, and with "declined" it refuses."""

    def load(self, binary):
        self.text = binary.decode()

    def get_function(self, name):
        return (_InTriton if self.text in _in_triton else Function)(self.text, name)


class Function:
    def __init__(self, text, name):
        self.text, self.kernel, self.ptr = text, ptx.Kernel(text, name), self
        static = self.kernel.static_shared
        if static > _DEFAULT_SHARED:
            raise CUDADriverError("CUDA_ERROR_INVALID_PTX: too much static shared memory")
        self.attributes = {_STATIC: static, _DYNAMIC: _DEFAULT_SHARED - static}
        self.parameter_sizes = [x.size for x in self.kernel.entry.parameters]

    def __call__(self, grid, block, arguments, shared_mem=0, enable_cooperative_groups=False):
        assert all(isinstance(x, np.ndarray) and x.size == 1 for x in arguments)
        arrays = {x.ctypes.data: _bytes_of(x) for x in _lent.values() if x.size}
        given = [x.tobytes() for x in arguments]
        self.run(grid, block, given, shared_mem, arrays, enable_cooperative_groups)

    def run(self, grid, block, given, shared, arrays, is_cooperative):
        """`given` has each parameter's bytes, and `arrays` those of all memory, by address."""
        if shared > self.attributes[_DYNAMIC]:
            raise CUDADriverError("CUDA_ERROR_INVALID_VALUE: too much dynamic shared memory")
        assert [*map(len, given)] == self.parameter_sizes
        self.kernel.diverges = Module.diverges
        log = self.kernel.launch(
            grid, block, given, shared, arrays, Module.most_jumps, is_cooperative
        )
        launches.append(Launched(self.text, grid, log))


class _InTriton(Function):
    def __init__(self, text, name):
        self.text, self.ptr, self.attributes = text, self, {_STATIC: 0, _DYNAMIC: 0}
        self.function, self.multiples = _in_triton[text]
        self.kinds = [x for x in self.function.signature.values() if x != "constexpr"]
        self.parameter_sizes = [
            8 if x[0] == "*" else max(int(x.lstrip("fpbiu")) // 8, 1) for x in self.kinds
        ]

    def run(self, grid, block, given, shared, arrays, is_cooperative):
        import interpreted_triton

        assert all(given[at][0] % 16 == 0 for at in self.multiples), "it is no multiple of 16"
        function, passed = self.function, map(interpreted_triton.tensor, self.kinds, given)
        values = [
            function.constants[at,] if kind == "constexpr" else next(passed)
            for at, kind in enumerate(function.signature.values())
        ]
        interpreted_triton.launch(function.jit, grid, values, arrays)
        launches.append(Launched(self.text, grid, None))


def _by_triton(function, multiples, capability, compiled=TritonFunction.compiled):
    if Module.triton == "declined" or function.obstacle:
        raise Declined("the test wants CUDA C++")
    if Module.triton == "PTX" or any(isinstance(x, tuple) for x in function.signature.values()):
        made = compiled(function, multiples, capability)
        return made._replace(cubin=made.ptx)
    text = f"{function.jit.module}.{function.jit.src} {function[1:]} {multiples}"
    _in_triton[text] = function, multiples
    return Compiled(text.encode(), text.encode(), "kernel", 32, 0, 0, len(function.paths))


def _bytes_of(array):
    return memoryview(array.ravel("K").view(np.uint8))


def set_attribute(attribute, function, value):
    if value + function.attributes[_STATIC] > Device.attributes["MaxSharedMemoryPerBlockOptin"]:
        raise CUDADriverError("CUDA_ERROR_INVALID_VALUE")
    function.attributes[attribute] = value


def _as_ptx(plan, storage_is_known, built=GpuPlan.built):
    code = built(plan._replace(architecture=Module.architecture), storage_is_known)
    return dataclasses.replace(code, binary=code.ptx)


def _conversion(owner, job):
    code = compiled(owner, dataclasses.replace(job, architecture=Module.architecture))
    return dataclasses.replace(code, binary=code.ptx)


def install(monkeypatch):
    def compile_for_gpu(
        program, types, steps, capability, threads, checkpoints=None, guards=NO_GUARDS, gathered=()
    ):
        guards = guards if steps else guards._replace(has_assertions=True)  # as under NVRTC
        job = GpuJob(program.instance(types, steps), checkpoints, guards, gathered)
        return compiled(program.owner, job)

    monkeypatch.setattr(Program, "compile_for_gpu", compile_for_gpu)
    monkeypatch.setattr(GpuPlan, "built", _as_ptx)
    monkeypatch.setattr(TritonFunction, "compiled", _by_triton)
    monkeypatch.setattr(gpu_steps, "compiled", _conversion)
    monkeypatch.setattr(gpu, "_load", _load)
    launches.clear()
    stream = Stream()
    driver = types.SimpleNamespace(
        funcGetAttribute=lambda attribute, function: function.attributes[attribute],
        funcSetAttribute=lambda function, attribute, n: set_attribute(attribute, function, n),
        occupancyMaxActiveBlocksPerMultiprocessor=lambda _, threads, shared: (
            2048 // max(threads, 64)
        ),
        CU_FUNC_ATTRIBUTE_SHARED_SIZE_BYTES=_STATIC,
        CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES=_DYNAMIC,
    )
    return types.SimpleNamespace(
        Device=Device,
        Module=Module,
        memory=types.SimpleNamespace(PooledMemory=PooledMemory),
        driver=driver,
        get_current_stream=lambda: stream,
    )
