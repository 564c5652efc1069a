"""The loop itself, and whether its steps can be run again."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import closing, nullcontext
from contextvars import ContextVar
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.autograd import forward_ad

from adbridge import ArgumentError
from adbridge.adapter import Leaves, Loop

from .._donation import Donor
from .carries import bytes_of, copied, has_graph, is_differentiating
from .replay import Replay

_is_inside = ContextVar("is_inside", default=False)
"""To a loop around it, a whole loop is part of one step."""


def scan(loop: Loop) -> tuple[Leaves, Leaves]:
    device = next((x.device for x in (*loop.init, *loop.xs) if isinstance(x, Tensor)), None)

    def admitted(x: Any) -> Any:
        return torch.tensor(x, device=device) if isinstance(x, np.ndarray | np.generic) else x

    def stack(rows: Sequence[Any]) -> Tensor:
        tensors = [y if isinstance(y, Tensor) else torch.tensor(y, device=device) for y in rows]
        return torch.stack(tensors)[: loop.length]

    carry, xs = copied([*map(admitted, loop.init)], Tensor.clone), [*map(admitted, loop.xs)]
    loop.carry.begin_with(carry)
    loop.require_room([*map(bytes_of, carry)])
    if not loop.length:  # one step shows the shapes
        y = loop.step(copied(carry, Tensor.clone), [x.new_zeros(x.shape[1:]) for x in xs])[1]
        return carry, loop.stacked([y], stack)
    rows = [[*row] for row in zip(*(x.unbind() for x in xs), strict=True)]
    (donor := Donor()).own(carry)

    def step(at: int, carry: Leaves, function: Any = None) -> tuple[Leaves, Leaves]:
        token = _is_inside.set(True)
        try:
            with donor.in_step():
                return loop.step(carry, rows[at] if rows else [], function)
        finally:
            _is_inside.reset(token)

    is_recorded = torch.is_grad_enabled() and not _is_inside.get()
    obstacle, ys = is_recorded and _obstacle(), []
    replay = Replay(loop, step, carry, xs) if is_recorded and not obstacle else None
    with closing(donor), replay.saving() if replay else nullcontext():
        for at in loop.steps():
            carry, y = replay.first_run(at, carry) if replay else step(at, carry)
            ys.append(copied(y, Tensor.clone))  # a view would keep its whole field alive
            if obstacle and any(map(has_graph, carry)):
                _require_room_for_all(loop, carry, obstacle)
                obstacle = False
    stacked = loop.stacked(ys, stack)
    if replay:
        replay.finish([*carry, *stacked])
    return carry, stacked


def _obstacle() -> str:
    if is_differentiating():
        return "under torch.func's derivatives"
    return "in forward mode with a graph" * (forward_ad._current_level >= 0)


def _require_room_for_all(loop: Loop, carry: Leaves, obstacle: str) -> None:
    if (needed := loop.length * sum(map(bytes_of, carry))) > loop.memory:
        raise ArgumentError(
            f"adbridge.scan: PyTorch cannot run a step again {obstacle}, and the carries of all "
            f"{loop.length:,} steps exceed memory={loop.memory:,}. Use backward() or "
            f"torch.autograd.grad, or give memory={needed}."
        )
