"""A stand-in for CuPy on host memory, for machines with no GPU.

Like CuPy, it refuses to mix with NumPy arrays or to become one unasked. It also counts each read of
a value by the host, which on a GPU would wait for the device.
"""

import contextlib
import sys
import types

import numpy as np
import scipy.linalg
import scipy.sparse

from adbridge._base.containers import map_leaves

host_reads = []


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

    def get(self):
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
        return lifted(function)(*args, **options)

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


class Device(contextlib.nullcontext):
    id = 0


def install(monkeypatch):
    cupy = Wrapped(np)
    cupy.__name__, cupy.__spec__, cupy.ndarray = "cupy", None, ndarray
    stream = types.SimpleNamespace(
        use=lambda: None, record=lambda: types.SimpleNamespace(done=True)
    )
    cupy.cuda = types.SimpleNamespace(Device=Device, get_current_stream=lambda: stream)
    cupy.array = lambda x, *args: ndarray(np.array(getattr(x, "_host", x), *args))
    cupy.asarray = lambda x, *args: ndarray(np.asarray(getattr(x, "_host", x), *args))
    sparse = types.SimpleNamespace(
        csr_matrix=lifted(scipy.sparse.csr_matrix), csc_matrix=lifted(scipy.sparse.csc_matrix)
    )
    linalg = types.SimpleNamespace(
        solve_triangular=lifted(
            lambda *a, **k: scipy.linalg.solve_triangular(*a, **k, check_finite=False)
        )
    )
    for name, module in {
        "cupy": cupy,
        "cupyx": types.SimpleNamespace(),
        "cupyx.scipy": types.SimpleNamespace(sparse=sparse),
        "cupyx.scipy.linalg": linalg,
    }.items():
        monkeypatch.setitem(sys.modules, name, module)
    host_reads.clear()
    return cupy
