"""Calls on DTensors: each rank runs the kernel on what it holds."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch.distributed.tensor import DTensor, Partial, Placement, Replicate, Shard

from adbridge import ArgumentError
from adbridge.adapter import Call, FrameworkOps, Rows, pick


def apply_to_shards(torch_ops: FrameworkOps, call: Call, args: Sequence[Any]) -> list[DTensor]:
    """Rows stay where they are. Any other sharding is gathered for the kernel."""
    mesh = next(x.device_mesh for x in args if isinstance(x, DTensor))
    if not all(x.device_mesh == mesh if isinstance(x, DTensor) else x.ndim == 0 for x in args):
        raise ArgumentError(
            f"{call.op.name}: the inputs must all be DTensors on one device mesh. "
            "Use torch.distributed.tensor.distribute_tensor on the others."
        )
    whole = [Replicate()] * mesh.ndim
    args = [x if isinstance(x, DTensor) else DTensor.from_local(x, mesh, whole) for x in args]
    specs = [torch_ops.spec(x) for x in args]
    results = call.specs(specs)
    rows = call.rows(specs) or Rows((False,) * len(args), (False,) * len(results))
    split = [
        any(r and x.placements[axis] == Shard(0) for x, r in zip(args, rows.inputs, strict=True))
        for axis in range(mesh.ndim)
    ]

    shards = math.prod(size for size, s in zip(mesh.shape, split, strict=True) if s)
    if (
        shards > 1
        and -(-(count := pick(specs, rows.inputs)[0].shape[0]) // shards) * (shards - 1) >= count
    ):
        # In PyTorch 2.11, a rank with an empty shard starts a collective that the others do not.
        split = [False] * mesh.ndim

    def placed(has_rows: bool, otherwise: Placement) -> list[Placement]:
        return [(Shard(0) if has_rows else otherwise) if s else Replicate() for s in split]

    local = [
        x.redistribute(mesh, placed(r, Replicate())).to_local(grad_placements=placed(r, Partial()))
        for x, r in zip(args, rows.inputs, strict=True)
    ]
    return [
        DTensor.from_local(
            y,
            mesh,
            placed(r, Partial()),
            shape=torch.Size(spec.shape),  # shards may be uneven
            stride=torch.empty(spec.shape, device="meta").stride(),
        )
        for y, spec, r in zip(torch_ops.apply(call, local), results, rows.outputs, strict=True)
    ]
