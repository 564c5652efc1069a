"""Random Triton kernels. The reference runs the same text, with PyTorch's ops in `tl`'s place."""

import importlib.util
import random
import tempfile
from contextlib import nullcontext
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

import adbridge
import interpreted_gpu
import mirror
import ptx
from cuda_ops import loaded_codes
from forcing import as_if_large, in_segments
from frameworks import assert_close
from printed import printed_pullback
from referee import agrees

from .oracle import IllConditioned

INPUTS, ROOM, PROGRAMS = 300, 1024, 2
"""The elements of each input; those of an output that one store may take; and the grid."""
_LENGTHS = 1, 2, 4, 8, 16, 16, 32
_HEAD = """import triton
import triton.language as tl

@triton.jit
def compose(a, b, c, d):
    return a * c, b * c + d

@triton.jit
def rotate(a, b, c, d):
    return a * c - b * d, a * d + b * c

@triton.jit
def kernel(x, z, io, y, sums, n):
    pid = tl.program_id(0)
"""


class Kernel:
    def __init__(self, seed):
        self.rng, self.lines, self.names, self.stores = random.Random(seed), [], 0, 0
        self.tiles, self.counters, self.indent = {}, ["pid"], "    "
        self.statements(self.rng.randint(2, 4), depth=2)
        for name in [*self.tiles][-3:]:
            self.output(name)
        self.source = _HEAD + "\n".join(self.lines) + "\n"

    def shape(self):
        return self.rng.choice(_LENGTHS), self.rng.choice(_LENGTHS)

    def write(self, line):
        self.lines.append(self.indent + line)

    def indices(self, shape, steps=None):
        (rows, columns), (a, b) = shape, steps or (shape[1], 1)
        return f"(tl.arange(0, {rows})[:, None] * {a} + tl.arange(0, {columns})[None, :] * {b})"

    def load(self, shape):
        rng = self.rng
        at = self.indices(shape, rng.choice([None, None, (1, shape[0]), (3, 0), (5, 2)]))
        at, array = f"{at} + 7 * {rng.choice(self.counters)}", rng.choice("xxz")
        if rng.random() < 0.4:
            return f"tl.load({array} + ({at}) % {INPUTS})"
        other = rng.choice(["0.0", "0.5", "tl.load(z + 1)"])
        return f"tl.load({array} + {at}, {at} < {rng.choice([INPUTS, '11 * n'])}, {other})"

    def tile(self, shape, depth):
        rng, (rows, columns) = self.rng, shape
        if not depth:
            known = [name for name, own in self.tiles.items() if own == shape]
            return rng.choice(known) if known and rng.random() < 0.8 else self.load(shape)

        def of(*other):
            return self.tile(other or shape, rng.randrange(depth))

        def reduced(axis, length):
            name = rng.choice(["sum", "sum", "max", "min"])
            operand = of(rows, length) if axis else of(length, columns)
            return f"tl.{name}({operand}, {axis}, keep_dims=True) / 4"

        other = rng.choice([*self.tiles.values(), self.shape()])
        length, axis, turn = rng.choice(_LENGTHS), rng.randrange(2), rng.choice([True, False])
        forms = [
            lambda: f"tl.{rng.choice(['sin', 'cos', 'sigmoid'])}({of()})",
            lambda: f"({of()} {rng.choice('+-*')} {of()})",
            lambda: f"({of()} / (2 + tl.sin({of()})))",
            lambda: f"tl.maximum({of()}, {of()} + 0.125)",
            lambda: f"tl.where({of()} > 0.3, {of()}, {of()})",
            lambda: f"({of()} * {reduced(1, other[1])})",
            lambda: f"({of()} - {reduced(0, other[0])})",
            lambda: f"({of(rows, 1)} * {of(1, columns)})",
            lambda: f"({of()} * tl.sin(tl.{rng.choice(['sum', 'max'])}({of(*other)})))",
            lambda: f"tl.trans({of(columns, rows)})",
            lambda: f"tl.reshape({of(columns, rows)}, {shape})",
            lambda: f"tl.cumsum({of()}, {axis}, reverse={turn}) / 4",
            lambda: f"tl.split(tl.reshape({of(rows, 2 * columns)}, {(*shape, 2)}))[{axis}]",
            lambda: f"tl.sum(tl.permute(tl.join({of()}, {of()}), (2, 0, 1)), 0)",
            lambda: f"tl.gather({of(rows, length)}, {self.indices(shape, (1, 3))} % {length}, 1)",
            lambda: f"({of()} * tl.argmax({of(rows, length)}, 1, keep_dims=True) / {length})",
            *[lambda: f"tl.dot({of(rows, 16)}, {of(16, columns)}) / 4"] * 4 * (min(shape) >= 16),
        ]
        if rng.random() < 0.05:
            function = rng.choice(["compose"] * 4 + ["rotate"])  # that has no rule for tiles
            parts = f"(tl.cos({of()}) * 0.7, tl.sin({of()}) * 0.7)"
            return f"tl.associative_scan({parts}, {axis}, {function}, {turn})[1]"
        return rng.choice(forms)()

    def assign(self, name=None):
        shape = self.tiles[name] if name else self.rng.choice([*self.tiles.values(), self.shape()])
        value = self.tile(shape, self.rng.randint(1, 3))
        if name:
            form = self.rng.choice(["tl.sin({}) + {}", "tl.maximum({}, {})", "{} * 0.5 + {}"])
            value = form.format(name, value)
        else:
            name, self.names = f"v{self.names}", self.names + 1
        self.write(f"{name} = {value}")
        self.tiles[name] = shape

    def output(self, name):
        at = self.indices(self.tiles[name])
        if self.rng.random() < 0.3:
            self.write(f"tl.atomic_add(sums + {at} % 5, {name}, {at} != 3)")
        else:
            start = f"({self.stores} * {PROGRAMS} + pid) * {ROOM}"
            self.write(f"tl.store(y + {start} + {at}, {name}, {at} % 7 < n)")
            self.stores += 1

    def update(self, name):
        """Other threads read back what was stored."""
        shape = self.tiles[name]
        own = f"io + pid * {ROOM} + "
        self.write(f"tl.store({own}{self.indices(shape)}, {name}, {self.indices(shape)} % 3 > 0)")
        self.write(f"{name} = {name} * tl.load({own}{self.indices(shape, (1, shape[0]))})")

    def compound(self, head, depth, counter=None):
        outside, indent = dict(self.tiles), self.indent
        self.write(head)
        self.indent += "    "
        self.counters += [counter] * bool(counter)
        self.statements(self.rng.randint(0, 2), depth - 1)
        for name in self.rng.sample([*outside], min(2, len(outside))):
            self.assign(name)
        if head.startswith("while"):
            self.write(f"{counter} = {counter} * 2 + 1")
        self.counters = [name for name in self.counters if name != counter]
        self.tiles, self.indent = outside, indent

    def statements(self, count, depth):
        rng = self.rng
        for _ in range(count):
            kind = rng.choice(["new", "new", "for", "for", "while", "if", "if", "update"])
            counter, self.names = f"i{self.names}", self.names + 1
            if kind == "new" or not (self.tiles and depth):
                self.assign()
            elif kind == "for":
                bounds = rng.choice(["n", "pid, n, 2", "3", "n, 2"])
                self.compound(f"for {counter} in range({bounds}):", depth, counter)
            elif kind == "while":
                self.write(f"{counter} = pid")
                self.compound(f"while {counter} < n:", depth, counter)
            elif kind == "if":
                scalar = f"tl.sum({rng.choice([*self.tiles])}) > 0.1"
                self.compound(f"if {rng.choice([scalar, f'{self.counters[-1]} % 2 == 0'])}:", depth)
            else:
                self.update(rng.choice([*self.tiles]))


class _Pointer(SimpleNamespace):
    def __add__(self, offsets):
        return _Pointer(array=self.array, offsets=self.offsets + offsets)


class _Language:
    """What the kernels use of `triton.language`."""

    def __init__(self, **arrays):
        self.arrays, self.program = arrays, 0

    def __getattr__(self, name):
        if name not in ("sum", "max", "min", "argmax"):
            return getattr(torch, name)
        function = getattr(torch, {"max": "amax", "min": "amin"}.get(name, name))
        return lambda x, axis=(), keep_dims=False: function(x, axis, keep_dims)

    def program_id(self, axis):
        return self.program

    def load(self, pointer, mask=None, other=None):
        if mask is None:
            return self.arrays[pointer.array][pointer.offsets]
        return torch.where(mask, self.arrays[pointer.array][pointer.offsets * mask], other)

    def store(self, pointer, x, mask, adds=False):
        array, offsets = self.arrays[pointer.array], pointer.offsets[mask]
        self.arrays[pointer.array] = array.index_put((offsets,), x[mask], adds)

    def atomic_add(self, pointer, x, mask):
        self.store(pointer, x, mask, adds=True)

    def dot(self, a, b):
        return a @ b

    def trans(self, x):
        return x.T

    def cumsum(self, x, axis, reverse):
        return x.flip(axis).cumsum(axis).flip(axis) if reverse else x.cumsum(axis)

    def split(self, x):
        return x.unbind(-1)

    def join(self, *parts):
        return torch.stack(parts, -1)

    def gather(self, x, indices, axis):
        return x.gather(axis, indices)

    def associative_scan(self, parts, axis, combine, reverse):
        totals, parts = [], [x.flip([axis] * reverse) for x in parts]
        for pair in zip(*(x.unbind(axis) for x in parts), strict=True):
            totals.append(combine(*totals[-1], *pair) if totals else pair)
        return [torch.stack(x, axis).flip([axis] * reverse) for x in zip(*totals, strict=True)]


def _require_conditioning(reference, args):
    """Repeated sines of large numbers are chaotic, and rounding then decides the derivatives."""

    def curvatures(*xs):
        gradient = torch.func.grad(lambda *x: sum(y.sum() for y in reference(*x)), (0, 1, 2))
        return torch.cat([y for ys in torch.func.jvp(gradient, xs, xs) for y in ys])

    one, other = curvatures(*args), curvatures(*(x * (1 + 1e-14) for x in args))
    if not (one - other).abs().max() < 1e-9 * (1 + one.abs().max()):
        raise IllConditioned


def _built_unless_cuda(plan, storage_is_known, built=interpreted_gpu._as_ptx):
    """A derivative that falls back to CUDA C++ can take NVRTC minutes, so the mirror leaves it."""
    if plan.plan.code.source:
        raise ptx.TooLong
    return built(plan, storage_is_known)


def check(seed, prints=False):
    """Raises if anything differs. Gives how the pullback was derived. With `prints`, its printed
    source is launched too."""
    kernel, choose = Kernel(seed), random.Random(f"forms {seed}")
    sizes, n = {"y": max(kernel.stores, 1) * PROGRAMS * ROOM, "sums": 5}, choose.choice([3, 4])
    names = {}
    exec(kernel.source.partition("\n\n")[2].replace("@triton.jit", ""), names)

    def reference(x, z, io):
        zeros = {name: x.new_zeros(size) for name, size in sizes.items()}
        names["tl"] = tl = _Language(x=x, z=z, io=io, **zeros)
        for tl.program in range(PROGRAMS):
            names["kernel"](*(_Pointer(array=name, offsets=0) for name in tl.arrays), n)
        return tl.arrays["io"], tl.arrays["y"], tl.arrays["sums"]

    with tempfile.TemporaryDirectory() as folder:  # Triton reads a function's source from its file
        (path := Path(folder, "random_tiles.py")).write_text(kernel.source)
        spec = importlib.util.spec_from_file_location(path.stem, path)
        spec.loader.exec_module(module := importlib.util.module_from_spec(spec))
    op = adbridge.triton_kernel(
        module.kernel,
        inputs=("x", "z", "io"),
        outputs=("io", "y", "sums"),
        inout="io",
        out=lambda x, z, io: (io, *(adbridge.Spec(size, x.dtype) for size in sizes.values())),
        values={"n": n},
        grid=PROGRAMS,
        num_warps=choose.choice([1, 1, 2, 4]),
    )
    generator = torch.Generator().manual_seed(seed)
    args = [
        torch.randn(size, generator=generator, dtype=torch.float64)
        for size in (INPUTS, INPUTS, PROGRAMS * ROOM)
    ]
    _require_conditioning(reference, args)
    only = ["value", "pullback", choose.choice(["pullback", "pushforward", "Hessian"])]
    with (
        as_if_large() if choose.random() < 0.5 else nullcontext(),
        in_segments(choose.choice([1, 2])) if choose.random() < 0.4 else nullcontext(),
        pytest.MonkeyPatch.context() as patch,
    ):
        patch.setattr(mirror, "TRITONS_FORMS", ["interpreted"])
        patch.setattr(interpreted_gpu, "_as_ptx", _built_unless_cuda)
        mirror.install(patch, has_gpu=False)
        agrees(op, reference, *args, only=only, tol=1e-8)
    if prints:
        results, pull = torch.func.vjp(reference, *args)
        seeds = dict(zip(("io", "y", "sums"), (y.cos().numpy() for y in results), strict=True))
        given = dict(zip(("x", "z", "io"), (x.numpy() for x in args), strict=True))
        found = printed_pullback(op, {k: 0 * y for k, y in seeds.items()} | given, seeds, *args)
        expected = pull(tuple(map(torch.from_numpy, seeds.values())))
        assert_close(tuple(found[name] for name in given), expected, 1e-8)
    derived = loaded_codes(op)
    return {"threads" if code.why_not_as_tiles else "tiles" for steps, code in derived if steps}
