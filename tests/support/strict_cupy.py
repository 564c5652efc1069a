"""A stand-in for CuPy on host memory, for machines with no GPU.

Like CuPy, it refuses to mix with NumPy arrays or to become one unasked. It also counts each read of
a value by the host, which on a GPU would wait for the device. New arrays hold junk, and functions
refuse what CuPy's refuse. interpreted_gpu.py runs its kernels.
"""

import sys
import types

import numpy as np
import scipy.linalg
import scipy.sparse

import interpreted_gpu
from adbridge._base.containers import map_leaves

host_reads = []
_OF_SCIPY = "special", "ndimage", "signal"


def wrap(tree):
    def one(x, _):
        if isinstance(x, np.ndarray | np.generic):
            return ndarray(np.asarray(x))
        return Sparse(x) if scipy.sparse.issparse(x) else x

    return map_leaves(one, tree)


def unwrap(tree):
    def one(x, _):
        if isinstance(x, np.ndarray):
            raise TypeError("a NumPy array was mixed with device arrays")
        return x._host if isinstance(x, Wrapped) else x

    return map_leaves(one, tree)


def lifted(function):
    return lambda *args, **options: wrap(function(*unwrap(args), **unwrap(options)))


class Wrapped:
    def __init__(self, host):
        self._host = host

    def __getattr__(self, name):
        if name.startswith("__") and name != "__name__":
            raise AttributeError(name)
        found = getattr(self._host, name)
        if isinstance(found, np.ufunc):
            return Wrapped(found)
        if isinstance(found, types.ModuleType):
            return Wrapped(found)
        return lifted(found) if callable(found) and not isinstance(found, type) else wrap(found)

    def __call__(self, *args, **options):
        return lifted(self._host)(*args, **options)


class Sparse(Wrapped):
    def __matmul__(self, other):
        return lifted(self._host.__matmul__)(other)


class ndarray(Wrapped):
    __module__ = "cupy"
    __hash__ = None
    device = types.SimpleNamespace(id=0)
    base = None

    memory = interpreted_gpu.PooledMemory()

    @property
    def data(self):
        return types.SimpleNamespace(ptr=interpreted_gpu.lend(self._host), mem=self.memory)

    def get(self):
        if sys.modules["cupy"].cuda.get_current_stream().is_capturing():
            raise RuntimeError("a capturing stream cannot be waited for")
        host_reads.append("get")
        return self._host.copy()

    def tolist(self):
        return self.get().tolist()

    def item(self):
        return self.get().item()

    def __array__(self, *args, **options):
        raise TypeError("implicit conversion to a NumPy array is not allowed")

    def __array_ufunc__(self, ufunc, method, *args, **options):
        if any(hasattr(x, "_trace") for x in args):
            return NotImplemented
        return lifted(getattr(ufunc, method))(*args, **options)

    def __array_function__(self, function, kinds, args, options):
        if any(hasattr(kind, "_trace") for kind in kinds):
            return NotImplemented
        cupy = sys.modules["cupy"]
        own = vars(cupy.linalg if "linalg" in function.__module__ else cupy).get(function.__name__)
        return (own or lifted(function))(*args, **options)

    def __len__(self):
        return len(self._host)

    def __iter__(self):
        return (self[i] for i in range(len(self)))


def operator(name):
    def method(self, *args):
        if any(hasattr(x, "_trace") for x in args):
            return NotImplemented
        result = lifted(getattr(self._host, name))(*args)
        return self if name[2] == "i" and name != "__invert__" else result

    return method


for word in "add sub mul truediv floordiv mod pow matmul and or".split():
    for prefix in "", "r", "i":
        setattr(ndarray, f"__{prefix}{word}__", operator(f"__{prefix}{word}__"))
for word in "neg pos abs invert eq ne lt le gt ge getitem setitem".split():
    setattr(ndarray, f"__{word}__", operator(f"__{word}__"))
for kind in bool, int, float:
    setattr(ndarray, f"__{kind.__name__}__", lambda self, kind=kind: kind(self.get()))


def _empty(shape, dtype=float, order="C"):
    """Aligned as CuPy's pool is, and with no slack in which a stray access could go unseen."""
    size = int(np.prod(shape)) * np.dtype(dtype).itemsize
    raw = np.full(size + 512, 0xFF, np.uint8)  # a NaN in every float type
    start = -raw.ctypes.data % 512
    return np.frombuffer(raw.data[start : start + size], dtype).reshape(shape, order=order)


def _solve(a, b):
    if b.shape[: a.ndim - 2] != a.shape[:-2] or b.ndim not in (a.ndim, a.ndim - 1):
        raise ValueError("CuPy's solve does not broadcast batches")
    return np.linalg.solve(a, b)


def _repeat(a, repeats, axis=None):
    if not isinstance(repeats, int | list | tuple | ndarray):
        raise ValueError("CuPy's repeat takes no NumPy array")
    return lifted(np.repeat)(a, repeats, axis)


def _take(a, indices, axis=None):
    """It has no `mode`, and wraps an index that is out of bounds."""
    return np.take(a, indices, axis, mode="wrap")


def install(monkeypatch):
    cupy = Wrapped(np)
    cupy.__name__, cupy.__spec__, cupy.ndarray = "cupy", None, ndarray
    cupy.cuda, cupy.linalg = interpreted_gpu.install(monkeypatch), Wrapped(np.linalg)
    cupy.empty, cupy.linalg.solve, cupy.take = map(lifted, (_empty, _solve, _take))
    cupy.empty_like, cupy.repeat = (
        lambda x, dtype=None: cupy.empty(x.shape, dtype or x.dtype),
        _repeat,
    )
    cupy.array = lambda x, *args: ndarray(np.array(getattr(x, "_host", x), *args))
    cupy.asarray = lambda x, *args: ndarray(np.asarray(getattr(x, "_host", x), *args))
    sparse = types.SimpleNamespace(
        csr_matrix=lifted(scipy.sparse.csr_matrix), csc_matrix=lifted(scipy.sparse.csc_matrix)
    )
    linalg = types.SimpleNamespace(
        __name__="cupyx.scipy.linalg",
        solve_triangular=lifted(
            lambda *a, **k: scipy.linalg.solve_triangular(*a, **k | {"check_finite": False})
        ),
    )
    for name, module in {
        "cupy": cupy,
        "cupyx": types.SimpleNamespace(),
        "cupyx.scipy": types.SimpleNamespace(sparse=sparse),
        "cupyx.scipy.linalg": linalg,
        **{f"cupyx.scipy.{name}": Wrapped(getattr(scipy, name)) for name in _OF_SCIPY},
    }.items():
        monkeypatch.setitem(sys.modules, name, module)
    host_reads.clear()
    return cupy
