"""What the default checks cost: each kernel's value and gradient, beside `checked=False`."""

import os
import tempfile
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np

import adbridge
import cooperative
import cuda_kernels
import irregular
import strings
import triton_forms
from harness import Contest, Peer, Run, random

SOURCE = Path(__file__).with_name("scattered.cu")
_WIDTH, _IN_A_ROW = 256, 16
_GOAL = 1.3
Maker = Callable[..., adbridge.Op]
"""It takes `checked=`."""


def _scattered(scale: float) -> Iterator[tuple[str, Maker, list[Any]]]:
    rng, n = np.random.default_rng(0), round(16384 * scale)
    make = partial(adbridge.cuda_kernel, SOURCE, block=_WIDTH)
    x, g = random("cpu", *[(n, _WIDTH)] * 2)
    for name in "gather", "scatter":
        by_rows = partial(make, name, out=lambda x, _: x, values={"width": _WIDTH}, grid=n)
        yield name, by_rows, [x, rng.permutation(n).astype("i"), g]
    n *= _IN_A_ROW
    values, x, g = random("cpu", n * _IN_A_ROW, n, n)
    starts = _IN_A_ROW * np.arange(n + 1, dtype="i")
    csr = partial(make, "csr", out=lambda *given: given[-1], values={"n": n}, grid=-(-n // _WIDTH))
    yield "csr", csr, [values, rng.integers(0, n, values.size, "i"), starts, x, g]


def _kernels(scale: float) -> Iterator[tuple[str, Maker, list[Any]]]:
    """Each with its inputs, and then a cotangent."""
    for module, names in [
        (cuda_kernels, "swish stencil bilinear all_pairs"),
        (cooperative, "softmax layer_norm matmul ssim"),
        (irregular, "deformable nearest recurrence"),
    ]:
        for name in names.split():
            yield name, partial(module.op, name), module.inputs(name, scale, "cpu")
    for name in "softmax", "layer_norm":
        arrays = cooperative.inputs(name, scale, "cpu")
        yield f"{name} in Triton", partial(triton_forms.op, name), arrays
    yield "elementwise", strings.op, random("cpu", *[round(10_000_000 * scale)] * 3)
    yield from _scattered(scale)


def _both_passes(op: adbridge.Op, arrays: list[Any]) -> Run:
    def run() -> tuple[Any, ...]:
        y, gradients = op(*arrays[:-1]), op.vjp_op(*arrays)
        return y, *(gradients if isinstance(gradients, tuple) else [gradients])

    return run


def contests(scale: float, device: str) -> Iterator[Contest]:
    for name, make, arrays in _kernels(scale):
        ours, unchecked = (_both_passes(make(checked=x), arrays) for x in (None, False))
        yield Contest(f"{name}, checked", ours, [Peer("checked=False", unchecked, _GOAL)], 1e-4)


def first_calls(scale: float, device: str) -> Iterator[Contest]:
    """From an empty cache, of a kernel that is proven safe, one that is sampled, and one that is
    guarded. The compiler's process is already running."""

    def first(make: Maker, arrays: list[Any], checked: bool | None) -> Any:
        with tempfile.TemporaryDirectory() as empty, mock.patch.dict(os.environ):
            os.environ["ADBRIDGE_CACHE"] = empty
            return _both_passes(make(checked=checked), arrays)()

    for name, make, arrays in _kernels(scale):
        if name in ("all_pairs", "softmax", "scatter"):
            ours, unchecked = (partial(first, make, arrays, x) for x in (None, False))
            yield Contest(f"{name}, first call", ours, [Peer("checked=False", unchecked)], 1e-4)
