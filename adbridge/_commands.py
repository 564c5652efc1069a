"""`python -m adbridge check` and `doctor`."""

from __future__ import annotations

import importlib
import importlib.metadata
import itertools
import platform
from typing import Any

import numpy as np

from ._base.errors import ArgumentError, Error
from ._base.version import __version__
from ._frameworks.convert import convert
from ._frameworks.engine import host_function_of
from ._ops.op import Op, definition_of
from .compiler import cuda_kernel
from .tape import grad
from .testing import check_op
from .testing._places import places


def check(module: str) -> bool:
    """Check each of a module's ops and launchers that has `samples=`. Whether all passed."""
    found = [*vars(importlib.import_module(module)).values()]
    ops: list[Any] = [x for x in found if isinstance(x, Op) and not definition_of(x).parent]
    ops += filter(None, map(host_function_of, found))
    results = []
    for op in {id(x): x for x in ops}.values():
        if op.samples is None:
            print(f"skipped {op.name}: it has no samples=")
            continue
        for number, sample in enumerate(op.samples(), 1):
            sample = sample if isinstance(sample, tuple) else (sample,)
            paired = (
                len(sample) == 2 and isinstance(sample[0], tuple) and isinstance(sample[1], dict)
            )
            args, static = sample if paired else (sample, {})
            try:
                check_op(op, *args, **static)
            except AssertionError as error:
                print(f"FAILED  sample {number} of {error}", flush=True)
                results.append(False)
            else:
                print(f"ok      sample {number} of {op.name}", flush=True)
                results.append(True)
    if not results:
        raise ArgumentError(f"{module} has no op with samples to check. Give one samples=.")
    print(f"{sum(results)} passed, {len(results) - sum(results)} failed")
    return all(results)


def doctor() -> None:
    print(f"adbridge {__version__}, Python {platform.python_version()}")
    providers = importlib.metadata.packages_distributions()
    for name in "numpy", "torch", "jax", "cupy", "warp":
        found = [
            f"{d} {importlib.metadata.version(d)}" for d in dict.fromkeys(providers.get(name, []))
        ]
        print(f"{name:6} {', '.join(found) or 'not installed'}")
    working = list(places(("cpu", "cuda")))
    print(f"\nOps run in: {', '.join(map(str, working))}")
    print(f"Compiler: {_compiler()}\n\nExchanges, by adbridge.convert:")
    for source, target in itertools.permutations(working, 2):
        if source.device == target.device:
            try:
                convert(source.put([np.ones(64, np.float32)]), target.harness.library, copy=False)
                outcome = "zero-copy"
            except Error as error:
                reason = str(error).partition("memory: ")[2]
                outcome = f"copied: {reason.removesuffix(' Leave out copy=False.')}"
            names = f"{source.harness.library:5} -> {target.harness.library:5}"
            print(f"  {names} on {source.device}: {outcome}")


def _compiler() -> str:
    source = "__global__ void doctor(const double* x, double* y) { *y = *x * *x; }"
    try:
        slope = grad(cuda_kernel(source, "doctor", out=lambda x: x, grid=1, block=1))(3.0)
    except Error as error:
        return f"not working. {error}"
    return f"it gives {slope} for the slope of x * x at 3"
