"""What a loaded extension adds to its kernels: a launch, and a load from the cache."""

import subprocess
import sys
from collections.abc import Iterator
from functools import partial
from typing import Any

import torch

from adbridge_torch import load_inline
from harness import Contest, Peer, child_environment

_LAUNCHES = 100
_SOURCE = """
__global__ void square(const float* x, float* y, int n) {
  int i = blockIdx.x * blockDim.x + threadIdx.x;
  if (i < n) y[i] = x[i] * x[i];
}
torch::Tensor squared(torch::Tensor x, int times) {
  auto y = torch::empty_like(x);
  while (times--) square<<<1, 32>>>(x.data_ptr<float>(), y.data_ptr<float>(), x.numel());
  return y;
}"""
_ARGUMENTS = "squares", "torch::Tensor squared(torch::Tensor, int);", _SOURCE, None, "squared"


def _python(program: str) -> None:
    command = [sys.executable, "-c", f"import adbridge_torch; {program}"]
    subprocess.run(command, check=True, env=child_environment())


def contests(scale: int, device: str) -> Iterator[Contest]:
    squared, x = load_inline(*_ARGUMENTS).squared, torch.rand(16, device=device)

    def with_gradient(f: Any) -> Any:
        return torch.autograd.grad(f(leaf := x.detach().requires_grad_()), leaf, x)

    yield Contest(
        f"{_LAUNCHES} launches in a call",
        lambda: (squared(x, _LAUNCHES),),
        [Peer("as many of PyTorch's ops", lambda: [x * x for _ in range(_LAUNCHES)][:1])],
    )
    leaf = x.detach().requires_grad_()
    peer = Peer("as many of PyTorch's ops", lambda: [(leaf * leaf) for _ in range(_LAUNCHES)][:1])
    yield Contest(
        f"{_LAUNCHES} launches that autograd records", lambda: (squared(leaf, _LAUNCHES),), [peer]
    )
    peer = Peer("PyTorch's op", lambda: (x * x,))
    yield Contest("A call with one launch", lambda: (squared(x, 1),), [peer])
    peer = Peer("PyTorch's op", partial(with_gradient, lambda x: x * x))
    yield Contest(
        "The same, with its gradient", partial(with_gradient, lambda x: squared(x, 1)), [peer]
    )
    peer = Peer("the import alone", partial(_python, ""), comparable=False)
    load = f"adbridge_torch.load_inline(*{_ARGUMENTS})"
    yield Contest("A process that loads it again", partial(_python, load), [peer])
