"""A hand-written backward for each spelling. Its forward stays as it is, and saves nothing.

A backward is a kernel with the forward's name and launch, unless `_LAUNCHES` says otherwise. Its
parameters are bound by name: the forward's inputs and scalars; its results `y` and `y1`; the
cotangent `g`; `d_x` for the gradient of `x`; and `tape` for scratch.
"""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch

import adbridge
from adbridge import Spec
from adbridge._ops.op import definition_of

from ..spelling import blocks
from . import tiles


class _Launch(NamedTuple):
    """Its functions take the forward's inputs."""

    entry: str = ""
    grid: Callable[..., Any] | None = None
    block: int | None = None
    tape: Callable[..., int] | None = None
    """In floats."""


def _two_for_each_row(q: Spec, *_: Spec) -> int:
    return 2 * q.size // q.shape[-1]


_ATTENTION = [
    _Launch("attention_for_queries", tape=_two_for_each_row),
    _Launch("attention_for_keys"),
]
_LAUNCHES = {
    "gated": [_Launch(tape=lambda x, _: x.size)],
    "recurrence": [_Launch(tape=lambda query, *_: 64 * query.size)],
    "selective": [_Launch(tape=lambda u, *_: 16 * u.size)],
    "products_by_sweeps": [_Launch(block=512)],
    "attention_by_queries": _ATTENTION,
    "attention": _ATTENTION,
    "product_by_warps": [
        _Launch(grid=lambda a, b: (blocks(a.shape[1], 256), a.shape[0] + b.shape[0]))
    ],
    "correlate": [_Launch(grid=lambda one, _: (5, 5, one.shape[0]))],
    "dense": [
        _Launch("dense_activation", tape=lambda x, w, _: x.shape[0] * w.shape[1]),
        _Launch("dense_products", grid=lambda x, *_: sum(x.shape) + 1),
    ],
    "convolve_directly": [_Launch(grid=lambda x, _: x.size // 256)],
}
_SQUARE_PRODUCTS = "product_by_elements", "product_in_tiles", "product_in_registers", "matmul"
"""Their backward is the forward, twice."""
_ROUNDED = "log_softmax_by_warps", "linear_by_warps"
"""These write 16-bit gradients. The others write float32."""


class Step(NamedTuple):
    op: adbridge.Op
    reads: Sequence[str]
    """After a name, `.T` asks for its transpose."""
    writes: Sequence[str]
    storage: int = 0
    """Its tape, in bytes for each thread or Triton program."""


class Backward:
    def __init__(self, family: str, forward: adbridge.Op, inputs: Sequence[torch.Tensor]) -> None:
        kernel: Any = definition_of(forward).implementation
        self._kernel = kernel
        self._specs = [Spec(x.shape, x.dtype) for x in adbridge.convert([*inputs], "numpy")]
        self._inputs = dict(zip(self._kernel.roles.inputs, inputs, strict=True))
        self.names = [*self._inputs]
        self._entry = forward.name.rpartition(".")[2]
        self._path = Path(__file__).with_name(f"{family}.cu")
        if self._entry in _SQUARE_PRODUCTS:
            self.steps = [
                Step(forward, ["g", "b.T"], ["d_a"]),
                Step(forward, ["a.T", "g"], ["d_b"]),
            ]
        else:
            self.steps = [*map(self._step, _LAUNCHES.get(self._entry, [_Launch()]))]

    def _step(self, launch: _Launch) -> Step:
        entry, specs = launch.entry or self._entry, self._specs
        if function := getattr(tiles, entry, None) if self._is_triton() else None:
            names = function.arg_names
        else:
            names = [x.name for x in adbridge.kernel(self._path, entry)._source.args]
        results = {
            f"d_{name}": Spec(x.shape, "float32" if self._is_widened(x) else x.dtype)
            for name, x in zip(self._inputs, specs, strict=True)
        } | ({"tape": Spec(launch.tape(*specs), "float32")} if launch.tape else {})
        values = {n: x for n, x in self._size("values").items() if n in names}
        writes = [name for name in names if name in results]
        reads = [name for name in names if name not in results and name not in values]
        grid = launch.grid(*specs) if launch.grid else self._size("grid")
        out = tuple(results[name] for name in writes)
        options = {"out": lambda *_: out, "values": values, "grid": grid, "outputs": writes}
        if function:
            op, block = adbridge.triton_kernel(function, inputs=reads, **options), 1
        else:
            block = launch.block or self._size("block")
            op = adbridge.cuda_kernel(self._path, entry, block=block, **options)
        threads = math.prod(n for x in (grid, block) for n in (x if isinstance(x, tuple) else [x]))
        return Step(op, reads, writes, 4 * results["tape"].size // threads if launch.tape else 0)

    def _is_triton(self) -> bool:
        return "block" not in self._kernel._sizes

    def _is_widened(self, x: Spec) -> bool:
        return x.dtype.itemsize == 2 and self._entry not in _ROUNDED

    def _size(self, option: str) -> Any:
        return self._kernel.size(option, self._specs, {})

    def __call__(self, g: torch.Tensor, results: Sequence[torch.Tensor]) -> list[torch.Tensor]:
        """The gradients of the floats among the inputs."""
        arrays = {**self._inputs, **dict(zip(("y", "y1"), results, strict=False)), "g": g}
        for op, reads, writes, _ in self.steps:
            found = op(*_read(arrays, reads))
            arrays |= zip(writes, found if isinstance(found, tuple) else [found], strict=True)
        floats = {name: x for name, x in self._inputs.items() if x.is_floating_point()}
        return [arrays[f"d_{name}"].to(x.dtype) for name, x in floats.items()]


def _read(arrays: Mapping[str, torch.Tensor], names: Sequence[str]) -> Iterator[torch.Tensor]:
    return (arrays[x[:-2]].T.contiguous() if x.endswith(".T") else arrays[x] for x in names)
