"""Random Triton kernels whose programs read the same tiles, in orders that a gather may or may not
be able to follow. Their indices are the same text in Triton and in Python."""

import itertools
import math
import random

import numpy as np
import pytest
import torch

import adbridge
import strict_cupy
from adbridge.compiler._driver.triton import function_in
from adbridge.compiler._runtime import tile_gathers, triton_plan
from frameworks import assert_close

_TILE = 8


def _integer(choose, grid):
    """Of the program, and never negative."""
    axis, by = choose.choice("xyz"), choose.choice([2, 2, 3, 4])
    length = dict(zip("xyz", grid, strict=True))[axis]
    return choose.choice(
        [
            *[axis, "0", f"{axis} // {by}", f"{axis} % {by}"] * 2,
            f"{axis} // {by * 2} * {by} + {axis} % {by}",
            f"{axis} % {by * 2} // {by}",
            f"(x + y * {grid[0]}) // {by}",
            f"({length - 1} - {axis}) >> 1",
            f"({axis} + n) % {by}",
            f"({axis} ^ 1) & {by}",
            f"y * {grid[2]} + z",
        ]
    )


def _index(choose, grid, loops):
    stride = choose.choice([_TILE] * 4 + [_TILE // 2, _TILE + 1])
    terms = [f"({_integer(choose, grid)}) * {stride * choose.choice([1, 4, 16, 16, 16])}"]
    for name, scale in zip(loops, (1, 4), strict=False):
        terms.append(f"{name} * {stride * choose.choice([scale] * 4 + [0, 1])}")
    return " + ".join([*terms, "e"])


_START = """import triton
import triton.language as tl
@triton.jit
def orders(a, b, out, n):
 x, y, z, e = tl.program_id(0), tl.program_id(1), tl.program_id(2), tl.arange(0, 8)
"""
_END = " tl.store(out + ((z * tl.num_programs(1) + y) * tl.num_programs(0) + x) * 8 + e, found)\n"
_GRIDS = (8, 1, 1), (16, 1, 1), (12, 1, 1), (4, 4, 1), (2, 6, 1), (2, 4, 2)


class Kernel:
    def __init__(self, seed):
        choose = random.Random(seed)
        self.grid, self.n = (grid := choose.choice(_GRIDS)), choose.randint(1, 3)
        loops = choose.choice(["", "j", "j", "jk"])
        test = choose.choice(["n > 0"] * 3 + ["n > 1", f"({_integer(choose, grid)}) % 3 != 1"])
        lines = ["total = tl.zeros((8,), tl.float64)", f"if {test}:"]
        for depth, name in enumerate(loops, 1):
            count = choose.choice(["n", "n", "3", f"({_integer(choose, grid)}) % 4"])
            lines.append(f"{' ' * depth}for {name} in range({count}):")
        first, second, third = (_index(choose, grid, loops) for _ in range(3))
        mask = choose.choice(["e >= 0", "e < n + 4", f"e + ({_integer(choose, grid)}) % 5 < 8"])
        term = choose.choice(["u * v", "u * v + w", "u * tl.sin(v) - w * u", "u * tl.sum(v, 0)"])
        result = choose.choice(["total", "tl.sin(total)", "total * tl.sum(total, 0)"])
        self.lines = [
            *lines,
            f"   u = tl.load(a + {first}, {mask}, 0.0)",
            f"   v, w = tl.load(b + {second}), tl.load({choose.choice('ab')} + {third})",
            f"   total = total + ({term})",
            f"found = {result}",
        ]
        self.source = "".join([_START, *(f" {x}\n" for x in self.lines), _END])

    def op(self):
        return adbridge.triton_kernel(
            function_in(self.source, "orders"),
            inputs=("a", "b"),
            outputs="out",
            out=lambda a, b: adbridge.Spec(math.prod(self.grid) * _TILE, a.dtype),
            values={"n": self.n},
            grid=self.grid,
        )

    def reference(self, a, b):
        rows, names = [], {"a": _Array(a), "b": _Array(b), "n": self.n, "tl": _InTorch}
        for z, y, x in itertools.product(*map(range, self.grid[::-1])):
            names |= {"x": x, "y": y, "z": z, "e": torch.arange(_TILE)}
            exec("\n".join(self.lines), names)
            rows.append(names["found"] + 0 * (a[0] + b[0]))
        return torch.cat(rows)


class _Array:
    def __init__(self, values, at=0):
        self.values, self.at = values, at

    def __add__(self, offset):
        return _Array(self.values, self.at + offset)


class _InTorch:
    float64, sin, sum = torch.float64, torch.sin, torch.sum

    def zeros(shape, dtype):
        return torch.zeros(shape, dtype=dtype)

    def load(x, mask=True, other=0.0):
        return torch.where(torch.as_tensor(mask), x.values[x.at], other)


def check(seed, cupy=None):
    """Gives the forms that the sums took. By default, Triton's interpreter stands in for a GPU."""
    kernel, inputs = Kernel(seed), np.random.default_rng(seed).normal(size=(2, 2600))
    y, pull = torch.func.vjp(kernel.reference, *map(torch.tensor, inputs))
    forms = set()

    def gathering(*given):
        if found := tile_gathers.gathering(*given):
            forms.update(
                ["gathered"], ["saving"] * found.saved_bytes, ["stored"] * len(found.stored)
            )
        return found

    with pytest.MonkeyPatch.context() as patch:
        cupy = cupy or strict_cupy.install(patch)
        patch.setattr(tile_gathers, "_FEWEST_MEMBERS", 2)
        patch.setattr(tile_gathers, "_ENOUGH_PROGRAMS", 8 * (seed % 2))
        patch.setattr(triton_plan, "gathering", gathering)
        found = kernel.op().vjp_op(*map(cupy.array, (*inputs, y.cos().numpy())))
        assert_close(tuple(x.get() for x in found), pull(y.cos()))
    return forms
