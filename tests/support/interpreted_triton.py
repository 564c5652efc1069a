"""Runs `@triton.jit` functions in Triton's interpreter, in a process that also compiles some."""

import contextlib
import itertools
import math
import sys
import types
from unittest import mock

import numpy as np
import triton
import triton.language as tl
from triton.runtime import interpreter

_IN_NUMPY = {"tgamma": np.vectorize(math.gamma), "lgamma": np.vectorize(math.lgamma)}
_IN_NUMPY |= {"erfc": np.vectorize(math.erfc), "exp10": lambda x: 10**x, "nearbyint": np.rint}


class _Libdevice:
    """The interpreter has none."""

    def __getattr__(self, name):
        def function(*given):
            found = (_IN_NUMPY.get(name) or getattr(np, name))(*(x.handle.data for x in given))
            like = max(given, key=lambda x: x.numel.value)
            handle = interpreter.TensorHandle(found.astype(like.handle.data.dtype), like.dtype)
            return tl.tensor(handle, like.type)

        return function


def _guarded(name, mask_at, arrays):
    """The interpreter follows any address."""
    usual = getattr(interpreter.interpreter_builder, name)

    def access(*given):
        pointers = given[name == "create_atomic_rmw"]
        size = max(pointers.get_element_ty().primitive_bitwidth // 8, 1)
        used = pointers.data[np.broadcast_to(given[mask_at].data, pointers.data.shape)]
        inside = [(start <= used) & (used + size <= start + len(x)) for start, x in arrays.items()]
        assert np.any(inside, 0).all(), "an access is outside all arrays"
        return usual(*given)

    return mock.patch.object(interpreter.interpreter_builder, name, access)


def _exchange(usual):
    """The interpreter exchanges only integers. It also ignores the strides of what it adds, such as
    those of a sum that ran backwards."""

    def atomic(operation, pointers, values, mask, *rest):
        values = interpreter.TensorHandle(np.ascontiguousarray(values.data), values.dtype)
        if operation.name != "XCHG" or values.data.dtype.kind != "f":
            return usual(operation, pointers, values, mask, *rest)
        bits = interpreter.TensorHandle(values.data.view(f"u{values.data.itemsize}"), values.dtype)
        found = usual(operation, pointers, bits, mask, *rest)
        return interpreter.TensorHandle(found.data.view(values.data.dtype), values.dtype)

    return atomic


def _with_booleans(usual):
    """The interpreter gives a comparison's result the dtype of its operands."""

    def binary(*given):
        found = usual(*given)
        return interpreter.TensorHandle(found.data, tl.int1) if found.data.dtype == bool else found

    return binary


def _assert(condition, message):
    assert condition.data.all(), message


def _call(function, *args, **keywords):
    return interpreter.InterpretedFunction(function.fn).rewrite()(*args, **keywords)


def tensor(kind, content):
    """From a type such as "*fp32", and the bytes of its value."""
    own = tl.str_to_ty(kind, None)
    dtype = np.uint64 if kind[0] == "*" else interpreter._get_np_dtype(own)
    return tl.tensor(interpreter.TensorHandle(np.frombuffer(content, dtype).copy(), own), own)


def launch(function, grid, arguments, arrays):
    """`arrays` has the bytes of all memory that it may use, by their addresses."""
    builder, module = interpreter.interpreter_builder, sys.modules[function.fn.__module__]
    with contextlib.ExitStack() as stack, np.errstate(all="ignore"):
        both = types.SimpleNamespace(__globals__={"tl": tl, "core": tl.core})
        stack.callback(interpreter._patch_lang(both).restore)
        for patch in (
            mock.patch.object(triton.JITFunction, "__call__", _call),
            mock.patch.object(module, "libdevice", _Libdevice(), create=True),
            mock.patch.object(tl.tensor, "__index__", lambda x: int(x.handle.data.item())),
            mock.patch.object(builder, "create_assert", _assert),
            mock.patch.object(builder, "binary_op", _with_booleans(builder.binary_op)),
            mock.patch.object(builder, "create_atomic_rmw", _exchange(builder.create_atomic_rmw)),
        ):
            stack.enter_context(patch)
        for name, mask_at in ("masked_load", 1), ("masked_store", 2), ("atomic_rmw", 3):
            stack.enter_context(_guarded(f"create_{name}", mask_at, arrays))
        stack.enter_context(
            mock.patch.dict(vars(builder.options), debug=True, sanitize_overflow=False)
        )
        builder.set_grid_dim(*grid)
        for index in itertools.product(*map(range, grid)):
            builder.set_grid_idx(*index)
            function(*arguments)
