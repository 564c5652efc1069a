"""Triton kernels that the tests share. Under TRITON_INTERPRET=1 this is a program too: it saves
what Triton's own interpreter makes of the `CASES`."""

import sys
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from triton.language.extra import libdevice

import adbridge


def op_from(function, **options):
    usual = {"inputs": "x", "outputs": "y", "out": lambda x, *_: x, "grid": 1}
    return adbridge.triton_kernel(function, **usual | options)


@triton.jit
def cubes(x, y):
    at = tl.program_id(0) * 32 + tl.arange(0, 32)
    tl.store(y + at, tl.load(x + at) * tl.load(x + at) * tl.load(x + at))


@triton.jit
def softmax(x, y, n, BLOCK: tl.constexpr):
    at = tl.program_id(0) * n + tl.arange(0, BLOCK)
    inside = tl.arange(0, BLOCK) < n
    row = tl.load(x + at, mask=inside, other=-float("inf"))
    weights = tl.exp(row - tl.max(row, axis=0))
    tl.store(y + at, weights / tl.sum(weights, axis=0), mask=inside)


@triton.jit
def gram(x, y, n, TILE: tl.constexpr = 16):
    """Pointers that move through a loop, and `dot` with a transpose."""
    rows, inner = tl.arange(0, TILE), tl.arange(0, TILE)
    at = x + rows[:, None] * n + inner[None, :]
    total = tl.zeros((TILE, TILE), x.dtype.element_ty)
    for start in range(0, n, TILE):
        tile = tl.load(at, mask=inner[None, :] < n - start, other=0.0)
        total = tl.dot(tile, tl.trans(tl.sin(tile)), total, "ieee", out_dtype=total.dtype)
        at += TILE
    tl.store(y + rows[:, None] * TILE + rows[None, :], total)


@triton.jit
def online_attention(x, y, n):
    """Carried tensors that are broadcast, and reductions along rows."""
    rows, width = tl.arange(0, 4), tl.arange(0, 8)
    query = tl.load(x + rows[:, None] * 8 + width[None, :])
    top = tl.full((4,), -float("inf"), query.dtype)
    norm, total = tl.zeros((4,), query.dtype), tl.zeros((4, 8), query.dtype)
    for start in range(0, n, 16):
        keys = tl.load(x + start + tl.arange(0, 2)[:, None] * 8 + width[None, :])
        scores = tl.sum(query[:, None, :] * keys[None, :, :], 2)
        higher = tl.maximum(top, tl.max(scores, 1))
        weights, shrink = tl.exp(scores - higher[:, None]), tl.exp(top - higher)
        total = total * shrink[:, None] + tl.sum(weights[:, :, None] * keys[None, :, :], 1)
        norm, top = norm * shrink + tl.sum(weights, 1), higher
    tl.store(y + rows[:, None] * 8 + width[None, :], total / norm[:, None])


@triton.jit
def _compose(a, b, c, d):
    return a * c, b * c + d


@triton.jit
def scans(x, y):
    at = tl.arange(0, 4)[:, None] * 16 + tl.arange(0, 16)[None, :]
    v = tl.load(x + at)
    _, state = tl.associative_scan((tl.cos(v), v), 1, _compose)
    tl.store(y + at, state + tl.cumsum(v * v, 0, reverse=True))


@triton.jit
def reductions(x, y):
    rows, columns = tl.arange(0, 8), tl.arange(0, 64)
    v = tl.load(x + rows[:, None] * 64 + columns[None, :])
    least, where = tl.min(v, 1, return_indices=True)
    tl.store(y + rows, least * where + tl.sum(v * v))
    tl.store(y + 8 + columns, tl.max(v * least[:, None], 0))


@triton.jit
def rearranged(x, y):
    at = tl.arange(0, 64)
    v = tl.load(x + at)
    for _ in range(2):  # so that it is in registers
        v = tl.sin(v)
    turned = tl.permute(tl.reshape(v, (2, 4, 8)), (2, 0, 1))
    even, odd = tl.split(tl.reshape(turned, (32, 2)))
    mixed = tl.interleave(odd * even, even)
    tl.store(y + at, mixed * tl.gather(v, at * 5 % 64, 0))


@triton.jit(noinline=True)
def _gain(x, program):
    if program == 0:
        return tl.load(x) * 2
    return tl.load(x + 1)


@triton.jit
def branches(x, y):
    program, at = tl.program_id(0), tl.arange(0, 8)
    if program == tl.num_programs(0) - 1:
        return
    source = x if program == 1 else x + 8
    v, passes = tl.load(source + at), 0
    while tl.sum(v * v) < 100:
        v, passes = 1.5 * v + tl.sin(v), passes + 1
    if program % 2 == 0:  # noqa: SIM108
        v = tl.where(v > 0, tl.sqrt(v), v)
    else:
        v = v * passes
    tl.store(y + program * 8 + at, v * _gain(x, program))


@triton.jit
def sums(x, y):
    at = tl.program_id(0) * 8 + tl.arange(0, 8)
    v = tl.load(x + at)
    tl.atomic_add(y + at % 3, v * v, mask=at != 5)
    tl.atomic_add(y + 3, tl.sum(v))


@triton.jit
def read_back(x, y):
    at = tl.arange(0, 64)
    tl.store(y + at, tl.sin(tl.load(x + at)))
    before = tl.load(y + 63 - at)
    tl.store(y + at, before * tl.load(y + 5))
    tl.store(y + 64 + at, before)


@triton.jit
def overwritten(x, y):
    at = tl.arange(0, 64)
    tl.store(y + at, tl.load(x + at))
    tl.store(y + 50, tl.sin(tl.load(x)))


@triton.jit
def described(x, y, n):
    source = tl.make_tensor_descriptor(x, [3, n], [n, 1], [4, 8])
    target = tl.make_tensor_descriptor(y, [3, n], [n, 1], [4, 8])
    tile = source.load([0, tl.program_id(0) * 8])
    target.store([0, tl.program_id(0) * 8], tile * tl.sum(tile, 1)[:, None])


@triton.jit
def block_pointers(x, y, n):
    source = tl.make_block_ptr(x, (3, n), (n, 1), (0, 0), (4, 8), (1, 0))
    total = tl.zeros((4, 8), x.dtype.element_ty)
    for _ in range(0, n, 8):
        total += tl.sin(tl.load(source, boundary_check=(0, 1), padding_option="zero"))
        source = tl.advance(source, (0, 8))
    target = tl.make_block_ptr(y, (3, 8), (8, 1), (0, 0), (4, 8), (1, 0))
    tl.store(target, total, boundary_check=(0,))


@triton.jit
def library(x, y):
    v = tl.load(x + tl.arange(0, 8))
    found = libdevice.tanh(v) + libdevice.pow(tl.abs(v), v) + libdevice.atan2(v, v * v + 1)
    tl.store(y + tl.arange(0, 8), found + tl.erf(v) * tl.sigmoid(v) + tl.clamp(v, -0.5, 0.5))


@triton.jit
def integers(x, y):
    at = tl.arange(0, 16)
    whole = (tl.load(x + at) * 1000).to(tl.int32)
    small, bits = whole.to(tl.int8), whole.to(tl.uint32)
    tl.store(y + at, whole * 40000037 + whole // 7 - whole % 5 + (whole >> 2))
    tl.store(y + 16 + at, (bits // 3 + (bits >> 30) + tl.umulhi(bits, bits)) % 1000)
    tl.store(y + 32 + at, small * small + small.to(tl.uint8) // 3 + (small < 0) + tl.abs(small))
    tl.store(y + 48 + at, tl.rand(7, at) + tl.sort(whole) + tl.argmax(whole, 0))


class Case(NamedTuple):
    kernel: object
    shapes: tuple
    """Of x and y."""
    reference: object
    values: dict | None = None
    grid: int = 1


def _scans(x):
    state, states = 0, []
    for column in x.T:
        states.append(state := state * column.cos() + column)
    return torch.stack(states, 1) + (x * x).flip(0).cumsum(0).flip(0)


def _reductions(x):
    least, where = x.min(1)
    return torch.cat([least * where + (x * x).sum(), (x * least[:, None]).amax(0)])


def _rearranged(x):
    v = x.sin().sin()
    even, odd = v.view(2, 4, 8).permute(2, 0, 1).reshape(32, 2).T
    return torch.stack([odd * even, even], 1).flatten() * v[torch.arange(64) * 5 % 64]


def _branches(x):
    rows = []
    for program in range(3):
        v, passes = x[:8] if program == 1 else x[8:], 0
        while (v * v).sum() < 100:
            v, passes = 1.5 * v + v.sin(), passes + 1
        v = v * passes if program % 2 else torch.where(v > 0, v.abs().sqrt(), v)
        rows.append(v * (x[1] if program else 2 * x[0]))
    return torch.cat([*rows, 0 * x[:8]])


def _sums(x):
    at = torch.arange(16)
    return torch.cat([x.new_zeros(3).index_add(0, at % 3, x * x * (at != 5)), x.sum()[None]])


def _described(x):
    return torch.cat([tile * tile.sum(1, keepdim=True) for tile in x.split(8, 1)], 1)


def _library(x):
    found = x.tanh() + x.abs() ** x + x.atan2(x * x + 1)
    return found + x.erf() * x.sigmoid() + x.clamp(-0.5, 0.5)


CASES = {
    "softmax": Case(softmax, ((3, 300),) * 2, lambda x: x.softmax(1), {"n": 300, "BLOCK": 512}, 3),
    "dot": Case(gram, ((16, 20), (16, 16)), lambda x: x @ x.sin().T, {"n": 20}),
    "attention": Case(
        online_attention, ((6, 8), (4, 8)), lambda x: (x[:4] @ x.T).softmax(1) @ x, {"n": 48}
    ),
    "scans": Case(scans, ((4, 16),) * 2, _scans),
    "reductions": Case(reductions, ((8, 64), (72,)), _reductions),
    "rearranged": Case(rearranged, ((64,),) * 2, _rearranged),
    "branches": Case(branches, ((16,), (32,)), _branches, grid=4),
    "atomics": Case(sums, ((16,), (4,)), _sums, grid=2),
    "read back": Case(
        read_back,
        ((64,), (128,)),
        lambda x: torch.cat([x.flip(0).sin() * x[5].sin(), x.flip(0).sin()]),
    ),
    "overwritten": Case(
        overwritten, ((64,),) * 2, lambda x: torch.where(torch.arange(64) == 50, x[0].sin(), x)
    ),
    "descriptors": Case(described, ((3, 12),) * 2, _described, {"n": 12}, 2),
    "block pointers": Case(
        block_pointers,
        ((3, 12), (3, 8)),
        lambda x: torch.nn.functional.pad(x.sin(), (0, 4)).view(3, 2, 8).sum(1),
        {"n": 12},
    ),
    "libdevice": Case(library, ((8,),) * 2, _library),
    "integers": Case(integers, ((16,), (64,)), None),
}
if triton.__version__.startswith("3.9"):  # which has no block pointers
    del CASES["block pointers"]


def input_of(case):
    return torch.randn(case.shapes[0], generator=torch.Generator().manual_seed(0)).double()


if __name__ == "__main__":
    results = {}
    for name in CASES.keys() - {"libdevice"}:  # which the interpreter lacks
        case = CASES[name]
        results[name] = torch.zeros(case.shapes[1], dtype=torch.float64)
        case.kernel[case.grid,](input_of(case), results[name], **case.values or {})
    torch.save(results, sys.argv[1])
