"""Seven families of kernels, each written in several unlike ways, so that no pass can fit them all.

A module has one family: its kernels in the `.cu` file of that name, and its `SPELLINGS`.
`by_hand` has their hand-written backwards.
"""

from collections.abc import Iterator
from functools import partial
from importlib import import_module

import torch

import adbridge
from harness import Contest, Peer, require_agreement
from large_arrays import value_and_gradient

from .by_hand import Backward
from .spelling import Spelling


def spellings(family: str) -> dict[str, Spelling]:
    return import_module(f"{__name__}.{family}").SPELLINGS


def contests_of(family: str, title: str, spelling: Spelling, scale: float) -> Iterator[Contest]:
    """It first compares the value and the gradients with those of PyTorch's own ops."""
    torch.manual_seed(0)
    op, inputs = spelling.op(), spelling.inputs(scale)
    given = [x.detach().requires_grad_(x.is_floating_point()) for x in inputs]
    floats = [x for x in given if x.requires_grad]

    def results(f: object, *arrays: torch.Tensor) -> torch.Tensor:
        assert callable(f)
        return y[0] if isinstance(y := f(*arrays), tuple) else y

    y = results(op, *given)
    g = torch.randn_like(y)

    def backward() -> tuple[torch.Tensor, ...]:
        return torch.autograd.grad(y, floats, g, retain_graph=True)

    wide = [x.double() if x.requires_grad else x for x in given]
    expected = results(spelling.reference, *wide)
    exact = expected, *torch.autograd.grad(expected, floats, g.double())
    ours, theirs = ([x.double() for x in side] for side in ((y, *backward()), exact))
    tolerance = 1e-4 if y.element_size() > 2 else 2e-2
    require_agreement(f"{title}, beside PyTorch's ops", ours, theirs, tolerance)
    del wide, expected, exact, ours, theirs
    found = op(*inputs)
    by_hand = partial(
        Backward(family, op, inputs), g, found if isinstance(found, tuple) else [found]
    )
    peers = [
        Peer("its forward", lambda: op(*inputs), 4, comparable=False),
        Peer("hand-written", by_hand, 2),
    ]
    yield Contest(f"{title}, backward", backward, peers, tolerance)
    if "forward saves: its inputs;" in adbridge.explain(op, *inputs):
        plain = Peer("one that does not", peers[0].run, comparable=False)
        yield Contest(f"{title}, a forward that saves", lambda: op(*given), [plain])
    if spelling.goal:
        both = (value_and_gradient("torch", f, inputs, g) for f in (op, spelling.reference))
        yield Contest(title, next(both), [Peer("PyTorch's own op", next(both), spelling.goal)], 0.1)


def contests(family: str, scale: float, device: str) -> Iterator[Contest]:
    for name, spelling in spellings(family).items():
        yield from contests_of(family, name, spelling, scale)
