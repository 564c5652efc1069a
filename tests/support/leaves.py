"""Tensors to differentiate by, for the tests of host code."""

import torch

from frameworks import assert_close
from referee import random


def leaf(*shape, seed=0):
    return random(*shape, seed=seed).requires_grad_()


def second(f, x):
    """The second derivative of a cube. Another term keeps the graph whole where `f` cuts it."""
    (first,) = torch.autograd.grad(f(x).sum(), x, create_graph=True)
    assert_close(first, 3 * x * x)
    return torch.autograd.grad((first + x * x).sum(), x)[0] - 2 * x
