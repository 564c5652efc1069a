"""One face for every framework, so that a test is written once."""

import os
import subprocess
import sys
from pathlib import Path

import autograd
import autograd.builtins
import autograd.numpy as anp
import jax
import jax.numpy as jnp
import ml_dtypes
import numpy as np
import pytest
import torch

from adbridge import tape

ROOT = Path(__file__).parents[2]


def _has_gpu():
    try:
        import cupy

        return cupy.cuda.runtime.getDeviceCount() > 0
    except (ImportError, RuntimeError):
        return False


HAS_GPU = _has_gpu()
needs_gpu = pytest.mark.gpu
needs_a_recent_dynamo = pytest.mark.skipif(
    torch.__version__ < "2.13", reason="an older Dynamo cannot trace this"
)
DEVICES = {"cpu": (), "cuda": needs_gpu}


def as_tuple(x):
    return tuple(x) if isinstance(x, tuple | list) else (x,)


def host(x):
    """As NumPy arrays, by the frameworks' own means."""
    if isinstance(x, tuple | list):
        return [host(item) for item in x]
    if isinstance(x, torch.Tensor):
        x = x.float() if x.dtype == torch.bfloat16 else x
        return x.numpy(force=True)
    return x.get() if hasattr(x, "get") else np.asarray(x)


def assert_close(actual, expected, tol=1e-10):
    if isinstance(expected, tuple):
        assert len(actual) == len(expected)
        for a, e in zip(actual, expected, strict=True):
            assert_close(a, e, tol)
        return
    actual, expected = np.asarray(host(actual)), np.asarray(host(expected))
    assert actual.shape == expected.shape
    np.testing.assert_allclose(actual.astype(complex), expected.astype(complex), tol, tol)


def address(x):
    if isinstance(x, tape.Variable):
        x = x.value
    if isinstance(x, torch.Tensor):
        return x.data_ptr()
    if isinstance(x, jax.Array):
        return x.unsafe_buffer_pointer()
    return x.ctypes.data if isinstance(x, np.ndarray) else x.data.ptr


def python(*args, cwd=None, env=(), check=True):
    """Run a fresh interpreter that sees this checkout."""
    path = os.pathsep.join(str(ROOT / part) for part in (".", "adapters", "tests", "tests/support"))
    path = os.pathsep.join(filter(None, [path, os.environ.get("PYTHONPATH")]))
    env = {**os.environ, "PYTHONPATH": path, **dict(env)}
    done = subprocess.run(
        [sys.executable, *map(str, args)], cwd=cwd, env=env, capture_output=True, text=True
    )
    assert not check or done.returncode == 0, done.stdout + done.stderr
    return done


class Framework:
    conjugates = False
    """Its complex gradients are the conjugates of PyTorch's."""
    devices = tuple(DEVICES)

    @property
    def vmap(self):
        pytest.skip(f"{self.name} has no vmap")

    def __init__(self, device):
        self.device = device

    def __repr__(self):
        return f"{self.name}-{self.device}"

    def arrays(self, *values):
        return [self.array(v) for v in values]

    def raises(self, kind, match):
        return pytest.raises(kind, match=match)


class Torch(Framework):
    name, xp = "torch", torch
    vmap = staticmethod(torch.func.vmap)

    def array(self, value):
        value = np.array(value)
        if value.dtype == ml_dtypes.bfloat16:
            return torch.tensor(value.astype("f"), dtype=torch.bfloat16, device=self.device)
        return torch.tensor(value, device=self.device)

    def memory_owner(self, x):
        """For an array that is being differentiated, the object that keeps its values alive."""
        return x.untyped_storage()

    def vjp(self, f, *args):
        args = [x if x.requires_grad else x.detach().requires_grad_() for x in args]
        value = f(*args)

        def pull(cotangent):
            return torch.autograd.grad(
                value,
                args,
                cotangent,
                retain_graph=True,
                materialize_grads=True,
            )

        return value, pull

    def grad(self, f, argnum=0):
        return torch.func.grad(f, argnum)

    def jvp(self, f, primals, tangents):
        return torch.func.jvp(f, tuple(primals), tuple(tangents))


class Jax(Framework):
    name, xp, conjugates = "jax", jnp, True
    vmap = staticmethod(jax.vmap)

    def array(self, value):
        return jax.device_put(np.array(value), jax.devices(self.device)[0])

    def memory_owner(self, x):
        return x.primal

    def vjp(self, f, *args):
        return jax.vjp(f, *args)

    def grad(self, f, argnum=0):
        return jax.grad(f, argnum)

    def jvp(self, f, primals, tangents):
        return jax.jvp(f, tuple(primals), tuple(tangents))

    def raises(self, kind, match):
        """Compiled code, which is all code on a GPU, raises JAX's type with our message."""
        compiled = self.device == "cuda" or self.name == "jit"
        return pytest.raises((kind, jax.errors.JaxRuntimeError) if compiled else kind, match=match)


class Jit(Jax):
    name = "jit"

    def vjp(self, f, *args):
        value, pull = jax.block_until_ready(jax.vjp(jax.jit(f), *args))
        return value, lambda cotangent: jax.block_until_ready(pull(cotangent))

    def grad(self, f, argnum=0):
        return jax.jit(jax.grad(f, argnum))

    def jvp(self, f, primals, tangents):
        return jax.block_until_ready(jax.jvp(jax.jit(f), tuple(primals), tuple(tangents)))


class Tape(Framework):
    name, xp = "tape", np
    vmap = staticmethod(tape.vmap)

    def array(self, value):
        if self.device == "cuda":
            import cupy

            return cupy.array(value)
        return np.array(value)

    def memory_owner(self, x):
        return x._inner

    def vjp(self, f, *args):
        return tape.vjp(f, *args)

    def grad(self, f, argnum=0):
        return tape.grad(f, argnum)

    def jvp(self, f, primals, tangents):
        return tape.jvp(f, primals, tangents)


class Autograd(Framework):
    """HIPS autograd, whose adapter is no part of adbridge: see fourth_adapter/."""

    name, xp, conjugates, devices = "autograd", anp, True, ("cpu",)

    def array(self, value):
        return np.array(value)

    def vjp(self, f, *args):
        if len(args) == 1:  # for a tuple of arguments, autograd itself copies the gradients
            pull, value = autograd.make_vjp(lambda x: self._boxed(f)((x,)))(*args)
            return value, lambda cotangent: (pull(cotangent),)
        return autograd.make_vjp(self._boxed(f))(args)[::-1]

    def memory_owner(self, x):
        return autograd.tracer.getval(x)

    def grad(self, f, argnum=0):
        return autograd.grad(f, argnum)

    def jvp(self, f, primals, tangents):
        return autograd.make_jvp(self._boxed(f))(tuple(primals))(tuple(tangents))

    def _boxed(self, f):
        """It follows a tuple of results only if that is built by its own `tuple`."""

        def of_tuple(args):
            found = f(*args)
            return autograd.builtins.tuple(found) if isinstance(found, tuple) else found

        return of_tuple


anp.numpy_boxes.ArrayBox.conj = anp.conj  # the styles' native twins call it as a method
FRAMEWORKS = [Torch, Jax, Jit, Tape]
OUTSIDE_FRAMEWORKS = [Autograd]
"""They take only the conformance suite, which needs nothing that is optional in an adapter."""
