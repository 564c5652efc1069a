"""Scans and recurrences."""

from functools import partial
from typing import Any

import torch
import triton
import triton.language as tl

import irregular

from .spelling import Spelling, blocks, cuda, normal, tiles


@triton.jit
def _chain(
    first_factor: tl.tensor, first_sum: tl.tensor, factor: tl.tensor, total: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    return first_factor * factor, factor * first_sum + total


@triton.jit
def linear(x: tl.tensor, a: tl.tensor, y: tl.tensor, WIDTH: tl.constexpr) -> None:
    at = tl.program_id(0) * WIDTH + tl.arange(0, WIDTH)
    _, found = tl.associative_scan((tl.load(a + at), tl.load(x + at)), 0, _chain)
    tl.store(y + at, found)


def _two_poles(x: Any, poles: Any) -> Any:
    found: list[Any] = [0, 0]
    for term in x.flip(1).T:
        found.append(term + poles[:, 0] * found[-1] - poles[:, 1] * found[-2])
    return torch.stack(found[:1:-1], 1)


def _linear(x: Any, a: Any) -> Any:
    """Along the first axis."""
    state, rows = 0, []
    for term, factor in zip(x, a, strict=True):
        rows.append(state := factor * state + term)
    return torch.stack(rows)


def _matrix_state(query: Any, key: Any, value: Any, decay: Any) -> Any:
    states = _linear(key[..., None] * value[..., None, :], (-decay[..., None]).exp())
    return (query[..., None] * states).sum(2)


def _selective(u: Any, step: Any, rate: Any, into: Any, out: Any) -> Any:
    dt = step.exp().log1p()[..., None]
    return (_linear(dt * u[..., None] * into[:, None], (-dt * rate).exp()) * out[:, None]).sum(2)


def _rows(scale: float, dtype: torch.dtype) -> list[torch.Tensor]:
    shape = 4 * round(256 * scale), 1024
    return [torch.randn(shape, dtype=dtype), torch.rand(shape, dtype=dtype)]


SPELLINGS = {
    "gated recurrence": Spelling(
        cuda(
            __file__,
            "gated",
            values=lambda x, _: {"steps": x.shape[0], "channels": x.shape[1]},
            grid=lambda x, _: blocks(x.shape[1], 128),
            block=128,
        ),
        lambda scale: normal(*[(round(512 * scale), 2000)] * 2),
        lambda x, gate: _linear((-gate).sigmoid() * x, gate.sigmoid()).tanh(),
    ),
    "cumsum in shared memory": Spelling(
        cuda(
            __file__,
            "cumsum_in_shared",
            values=lambda x: {"width": x.shape[1]},
            grid=lambda x: x.shape[0],
            block=256,
        ),
        lambda scale: normal((round(512 * scale), 2000)),
        lambda x: x.cumsum(1),
    ),
    "linear scan by warps, bfloat16": Spelling(
        cuda(
            __file__,
            "linear_by_warps",
            values=lambda x, _: {"width": x.shape[1]},
            grid=lambda x, _: x.shape[0] // 4,
            block=(32, 4),
        ),
        lambda scale: _rows(scale, torch.bfloat16),
        lambda x, a: _linear(x.T, a.T).T,
    ),
    "matrix state": Spelling(
        partial(irregular.op, "recurrence"),
        lambda scale: [torch.rand(round(1024 * scale), 4, 64) for _ in range(4)],
        _matrix_state,
    ),
    "linear scan in Triton": Spelling(
        tiles(linear, "x a", values={"WIDTH": 1024}, grid=lambda x, _: x.shape[0]),
        lambda scale: _rows(scale, torch.float32),
        lambda x, a: _linear(x.T, a.T).T,
    ),
    "two poles, float64": Spelling(
        cuda(
            __file__,
            "two_poles",
            values=lambda x, _: {"rows": x.shape[0], "steps": x.shape[1]},
            grid=lambda x, _: blocks(x.shape[0], 64),
            block=64,
        ),
        lambda scale: [
            torch.rand(round(2048 * scale), n, dtype=torch.float64) / 2 for n in (500, 2)
        ],
        _two_poles,
    ),
    "selective scan": Spelling(
        cuda(
            __file__,
            "selective",
            template=[16],
            values=lambda u, *_: {"length": u.shape[0], "channels": u.shape[1]},
            grid=lambda u, *_: u.shape[1] // 64,
            block=64,
        ),
        lambda scale: [
            *normal(*[(length := round(256 * scale), 1024)] * 2),
            torch.rand(1024, 16),
            *normal(*[(length, 16)] * 2),
        ],
        _selective,
    ),
    "products by sweeps": Spelling(
        cuda(__file__, "products_by_sweeps", grid=lambda x: x.shape[0], block=256),
        lambda scale: [1 + torch.randn(round(1024 * scale), 512) / 50],
        lambda x: x.cumprod(1) / x,
    ),
}
