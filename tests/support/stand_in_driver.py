"""A stand-in for the CUDA driver, whose kernels run in the interpreters; and a way to have XLA, on
the CPU, call the handler for GPUs. So the buffers, the scratch and the frames are XLA's own."""

import ctypes
import math
import struct
import types
from ctypes import CFUNCTYPE, POINTER, c_char_p, c_int, c_size_t, c_ubyte, c_uint, c_void_p
from functools import cache

import jax

import adbridge_jax._native
import adbridge_jax._primitive
import interpreted_gpu
from adbridge.adapter import Target
from adbridge.compiler._runtime import handlers

STREAM, CONTEXT = 0x57EA, 0xC0
_INVALID_VALUE, _OUT = 1, POINTER(c_void_p)
_LAUNCH = c_void_p, *[c_uint] * 7, c_void_p, _OUT
_SIGNATURES = {
    "cuStreamGetCtx": (c_void_p, _OUT),
    "cuCtxPushCurrent_v2": (c_void_p,),
    "cuCtxPopCurrent_v2": (_OUT,),
    "cuModuleLoadData": (_OUT, c_char_p),
    "cuModuleGetFunction": (_OUT, c_void_p, c_char_p),
    "cuFuncSetAttribute": (c_void_p, c_int, c_int),
    "cuLaunchKernel": (*_LAUNCH, c_void_p),
    "cuLaunchCooperativeKernel": _LAUNCH,
    "cuMemsetD8Async": (c_size_t, c_ubyte, c_size_t, c_void_p),
    "cuMemcpyDtoDAsync_v2": (c_size_t, c_size_t, c_size_t, c_void_p),
    "cuStreamSynchronize": (c_void_p,),
    "cuGetErrorString": (c_int, POINTER(c_char_p)),
}
_ITEM_BYTES = {1: 1, 2: 1, 3: 2, 4: 4, 5: 8, 6: 1, 7: 2, 8: 4, 9: 8, 10: 2, 11: 4, 12: 8, 16: 2}
"""By XLA's numbers for the dtypes."""
_API, _ARGUMENTS, _RESULTS, _GET_STREAM = 2, 5, 10, 10
"""In words: the first three of a frame, and the last of its API."""


class Driver:
    """`calls` has the name of each function that was called. A handler keeps what it has loaded for
    each context, so each driver has its own."""

    made = 0

    def __init__(self):
        Driver.made += 1
        self.context, self.calls, self.arrays = CONTEXT + Driver.made, [], {}
        self.depth, self.failure, self._loaded = 0, b"", [None]
        self.library = types.SimpleNamespace(
            **{n: CFUNCTYPE(c_int, *kinds)(self._noting(n)) for n, kinds in _SIGNATURES.items()}
        )

    def _noting(self, name):
        def function(*given):
            self.calls.append(name)
            try:
                assert self.depth or name in (
                    "cuStreamGetCtx",
                    "cuCtxPushCurrent_v2",
                    "cuGetErrorString",
                )
                getattr(self, name)(*given)
            except Exception as error:
                self.failure = f"{type(error).__name__}: {error}".encode()
                return _INVALID_VALUE
            return 0

        return function

    def _handle(self, thing):
        self._loaded.append(thing)
        return len(self._loaded) - 1

    def _memory(self, start, size, stream):
        assert stream == STREAM
        ((first, array),) = (
            x for x in self.arrays.items() if 0 <= start - x[0] <= len(x[1]) - size
        )
        return array[start - first :][:size]

    def cuStreamGetCtx(self, stream, context):
        assert stream == STREAM
        context[0] = self.context

    def cuCtxPushCurrent_v2(self, context):
        assert context == self.context
        self.depth += 1

    def cuCtxPopCurrent_v2(self, context):
        self.depth -= 1

    def cuModuleLoadData(self, module, image):
        (made := interpreted_gpu.Module()).load(image)
        module[0] = self._handle(made)

    def cuModuleGetFunction(self, function, module, name):
        function[0] = self._handle(self._loaded[module].get_function(name.decode()))

    def cuFuncSetAttribute(self, function, attribute, value):
        interpreted_gpu.set_attribute(attribute, self._loaded[function], value)

    def cuLaunchKernel(self, handle, *given, is_cooperative=False):
        function, (shared, stream, parameters) = self._loaded[handle], given[6:9]
        assert stream == STREAM
        values = [
            ctypes.string_at(parameters[i], n) for i, n in enumerate(function.parameter_sizes)
        ]
        function.run(given[:3], given[3:6], values, shared, self.arrays, is_cooperative)

    def cuLaunchCooperativeKernel(self, *given):
        self.cuLaunchKernel(*given, is_cooperative=True)

    def cuMemsetD8Async(self, to, value, size, stream):
        self._memory(to, size, stream)[:] = bytes([value]) * size

    def cuMemcpyDtoDAsync_v2(self, to, source, size, stream):
        self._memory(to, size, stream)[:] = self._memory(source, size, stream)

    def cuStreamSynchronize(self, stream):
        assert stream == STREAM

    def cuGetErrorString(self, error, text):
        text[0] = self.failure


def _words(address, count):
    return [*struct.unpack(f"{count}Q", ctypes.string_at(address, 8 * count))]


def _buffers(frame, first):
    *_, count, _, items = _words(frame, first + 5)
    for buffer in _words(items, count) if count else ():
        _, _, dtype, data, rank, sizes = _words(buffer, 6)
        size = _ITEM_BYTES[dtype & 0xFF] * math.prod(_words(sizes, rank) if rank else ())
        if size:
            yield data, memoryview((ctypes.c_char * size).from_address(data)).cast("B")


@CFUNCTYPE(c_void_p, POINTER(c_size_t))
def _get_stream(question):
    question[3] = STREAM


_drivers = []


@CFUNCTYPE(c_void_p, POINTER(c_size_t))
def _with_a_stream(frame):
    """XLA's CPU has no streams. New results get junk, which is NaN in every float type."""
    handler = CFUNCTYPE(c_void_p, c_void_p)(handlers.xla_handlers()["cuda"][1])
    if frame[1]:  # it is being registered
        return handler(frame)
    start, theirs = ctypes.addressof(frame.contents), frame[_API]
    given, results = (  # of two buffers at one address, the longer stays
        dict(sorted(_buffers(start, first), key=lambda x: len(x[1])))
        for first in (_ARGUMENTS, _RESULTS)
    )
    for address in results.keys() - given.keys():
        results[address][:] = b"\xff" * len(results[address])
    before = {address: bytes(x) for address, x in given.items() if address not in results}
    _drivers[-1].arrays = given | results
    api = (c_size_t * (_GET_STREAM + 1))(*_words(theirs, _GET_STREAM))
    api[_GET_STREAM] = ctypes.cast(_get_stream, c_void_p).value
    frame[_API] = ctypes.addressof(api)
    failure, frame[_API] = handler(frame), theirs
    _drivers[-1].calls += ["an input was changed" for at, x in before.items() if given[at] != x]
    return failure


@cache
def _register(name):
    jax.ffi.register_ffi_target(name, jax.ffi.pycapsule(_with_a_stream), platform="cpu")


def install(monkeypatch):
    """After the stand-in for CuPy. From now on, what JAX compiles for the CPU has a GPU's calls."""
    _register(handlers.xla_handlers()["cuda"][0])
    _drivers.append(driver := Driver())
    handlers.use_driver(driver.library)
    monkeypatch.setattr(
        adbridge_jax._primitive, "Target", lambda _, exported: Target("cuda", exported)
    )
    monkeypatch.setattr(adbridge_jax._native, "_register", lambda *_: None)
    return driver
