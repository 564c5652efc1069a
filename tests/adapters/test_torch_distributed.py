"""Two gloo processes on loopback, against the same work on one device."""

import os
import sys

import jax
import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Replicate, Shard, distribute_tensor
from torch.distributed.tensor.debug import CommDebugMode

from adbridge import from_jax
from adbridge_torch import as_module
from frameworks import assert_close, python
from styles import difference, weighted


class Layer(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.w = torch.nn.Parameter(torch.tensor([1.0, 2.0], dtype=torch.float64))

    def forward(self, x):
        return weighted(x, self.w)


def check_data_parallel(rank, data):
    model = torch.nn.parallel.DistributedDataParallel(Layer())
    for _ in range(2):
        model.zero_grad()
        model(data[2 * rank : 2 * rank + 2]).sum().backward()
        assert_close(model.module.w.grad, (data[:4] ** 2).sum(0) / 2)


def check_foreign_module(rank, data):
    """The key, which is a buffer, comes from rank 0."""

    def noisy(p, x):
        return x * x * p["w"] * jax.random.uniform(p["key"], dtype="float32")

    params = {"w": torch.ones(2), "key": jax.random.key(rank)}
    model = torch.nn.parallel.DistributedDataParallel(as_module(from_jax(noisy), params))
    model(data[2 * rank : 2 * rank + 2].float()).sum().backward()
    expected = (data[:4] ** 2).sum(0) / 2 * float(jax.random.uniform(jax.random.key(0)))
    assert_close(model.module.w.grad, expected, 1e-6)


def check_dtensor(data):
    mesh, w = init_device_mesh("cpu", (2,)), Layer().w.detach()

    def spread(tensor, placement):
        return distribute_tensor(tensor, mesh, [placement]).requires_grad_()

    for rows in data[:4], data, data[:1]:  # even shards, uneven ones, an empty one
        x, shared = spread(rows, Shard(0)), spread(w, Replicate())
        with CommDebugMode() as log:
            y = weighted(x, shared)
            y.backward(y.detach())
        if len(rows) > 1:
            assert not any("gather" in str(name) for name in log.get_comm_counts())
            assert y.placements == x.grad.placements == (Shard(0),)
        assert_close(y.full_tensor(), rows**2 * w)
        assert_close(x.grad.full_tensor(), 2 * rows**3 * w**2)
        assert_close(shared.grad.full_tensor(), (rows**4 * w).sum(0))

    for placement in Shard(0), Shard(1):  # rows that depend on each other are gathered
        x, whole = spread(data, placement), data.clone().requires_grad_()
        (difference(x) ** 2).sum().backward()
        ((whole[1:] - 2 * whole[:-1]) ** 2).sum().backward()
        assert_close(x.grad.full_tensor(), whole.grad)


def worker(rank, store):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    dist.init_process_group("gloo", f"file://{store}", rank=rank, world_size=2)
    data = torch.arange(10, dtype=torch.float64).reshape(5, 2)
    check_data_parallel(rank, data)
    check_foreign_module(rank, data)
    check_dtensor(data)
    dist.barrier()
    dist.destroy_process_group()
    print("agrees", flush=True)


@pytest.mark.slow
def test_gradients_equal_the_single_device_ones(tmp_path):
    assert python(__file__, tmp_path / "store").stdout.count("agrees") == 2


if __name__ == "__main__":
    torch.multiprocessing.spawn(worker, (sys.argv[1],), nprocs=2)
