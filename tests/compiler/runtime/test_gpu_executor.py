"""The GPU's executor of a launch plan, on the stand-in for CuPy.

The "PTX" that it loads is the host code of the same derivative in the GPU's atomic form. So this
tests what a launch holds, fills and stores, and not the GPU's own code.
"""

import ctypes
import dataclasses
from types import SimpleNamespace

import numpy as np
import pytest

import adbridge
import strict_cupy
from adbridge import tape
from adbridge.compiler._abi.jobs import Code, Variant
from adbridge.compiler._runtime import host
from adbridge.compiler._runtime.program import Program
from frameworks import as_tuple, assert_close
from kernels import CASES, THREAD
from small_kernels import kernel


class Module:
    def load(self, binary):
        pointer, index = ctypes.c_void_p, ctypes.c_int64
        signature = ctypes.CFUNCTYPE(ctypes.c_bool, pointer, pointer, index, index, pointer, index)
        self.run, self.ptr = signature(host.load_kernel(Code(binary)).run), 0

    def get_function(self, name):
        return self

    def __call__(self, grid, block, arguments, shared_bytes):
        slots, shared = arguments[0].view(np.uint64).copy(), np.empty(shared_bytes, np.uint8)
        assert slots[-1] == shared_bytes
        slots[-2], sizes = shared.ctypes.data, np.uint32([*block, *grid])
        assert self.run(slots.ctypes.data, sizes.ctypes.data, 0, int(np.prod(grid)), None, 1 << 30)


class Device(strict_cupy.Device):
    compute_capability = "90"
    attributes = {"MaxSharedMemoryPerBlockOptin": 100_000}  # noqa: RUF012


@pytest.fixture
def cupy(monkeypatch):
    def compile_for_gpu(program, types, steps, capability):
        return program.compile_for_cpu(types, steps, Variant.ATOMIC)

    monkeypatch.setattr(Program, "compile_for_gpu", compile_for_gpu)
    cupy = strict_cupy.install(monkeypatch)
    address = property(lambda x: SimpleNamespace(ptr=x._host.ctypes.data))
    monkeypatch.setattr(strict_cupy.ndarray, "data", address, raising=False)
    cupy.cuda.Module, cupy.cuda.Device = Module, Device
    cupy.cuda.driver = SimpleNamespace(
        funcGetAttribute=lambda *_: 0,
        funcSetAttribute=lambda *_: None,
        CU_FUNC_ATTRIBUTE_SHARED_SIZE_BYTES=1,
        CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES=8,
    )
    return cupy


def derivatives(op, xp, inputs, static):
    """The value, and each of the four derivatives that Enzyme gives."""
    rng, inputs = np.random.default_rng(0), [xp.asarray(x) for x in inputs]

    def noise(arrays):
        floats = (x for x in as_tuple(arrays) if x.dtype.kind == "f")
        return tuple(xp.asarray(rng.normal(size=x.shape).astype(x.dtype)) for x in floats)

    value = op(*inputs, **static)
    g, v, w = noise(value), noise(inputs), noise(inputs)
    return (
        value,
        op.vjp_op(*inputs, *g, **static),
        op.jvp_op(*inputs, *v, **static),
        op.vjp_op.vjp_op(*inputs, *g, *v, **static),
        op.jvp_op.jvp_op(*inputs, *v, *w, *v, **static),
    )


@pytest.mark.slow
@pytest.mark.parametrize("case", CASES, ids=lambda case: case.name)
def test_it_gives_what_the_cpus_executor_gives(case, cupy):
    """test_enzyme_rules.py compares the CPU's results with PyTorch's."""
    op = dataclasses.replace(case).op
    found, expected = (derivatives(op, xp, case.inputs(), case.static) for xp in (cupy, np))
    assert_close(found, expected, 1e-8)


def test_halves_are_widened_and_a_long_sum_is_tagged(cupy):
    op = kernel("y[i] = x[0] + x[i];", dtype="float16", block=256)
    x, g = cupy.ones(50_000, "e"), cupy.full(50_000, 2**-4, "e")
    grad = tape.vjp(op, x)[1](g)[0].get()
    assert grad[0] == np.float16(50_001 * 2**-4)  # a sum in half would stall at 128
    assert (grad[1:] == 2**-4).all()


def test_a_bare_launch_copies_a_misaligned_input_and_refuses_such_an_output(cupy):
    copy = adbridge.kernel(
        f"__global__ void k(const float4* x, float4* y) {{ {THREAD} y[i] = x[i]; }}", "k"
    )
    flat, y = cupy.arange(9, dtype="f"), cupy.zeros((2, 4), "f")
    copy(flat[1:].reshape(2, 4), y, grid=1, block=2)
    assert_close(y, np.arange(1, 9).reshape(2, 4))
    with pytest.raises(adbridge.ArgumentError, match=r"'y' .* not aligned for vectors"):
        copy(y, flat[1:].reshape(2, 4), grid=1, block=2)
    assert_close(flat, np.arange(9))


def test_too_much_shared_memory_is_refused(cupy):
    op = kernel("extern __shared__ T s[]; s[i] = x[i]; y[i] = s[i];", shared=60_000)
    value, pull = tape.vjp(op, cupy.ones(4))
    with pytest.raises(adbridge.ArgumentError, match="120000 bytes of shared memory"):
        pull(value)
