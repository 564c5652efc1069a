"""Derived pullbacks beside hand-written backward kernels."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import Any

import adbridge
import cuda_kernels
from harness import Contest, Peer, Run, kernel_module


def _derived(op: adbridge.Op, arrays: list[Any]) -> tuple[Any, ...]:
    gradients = op.vjp_op(*arrays)
    return gradients if isinstance(gradients, tuple) else (gradients,)


def contests(scale: float, device: str) -> Iterator[Contest]:
    for name in cuda_kernels.SIZES:
        op, arrays = cuda_kernels.op(name), cuda_kernels.inputs(name, scale, device)
        peer = Peer("hand-written", partial(cuda_kernels.by_hand(name), *arrays), 2)
        ours = partial(_derived, op, arrays)
        yield Contest(f"{name}, derived pullback", ours, [peer], cuda_kernels.tolerance(name))


def _replayed(run: Run, device: str) -> Run:
    """As a CUDA graph, so that Python's time does not count."""
    with kernel_module(device).cuda.Stream() as stream:
        run()  # this compiles it, and fills the stream's pool of memory
        stream.synchronize()
        stream.begin_capture()
        results = run()
        graph = stream.end_capture()

    def replay() -> Any:
        graph.launch(stream)
        return results

    return replay


def in_graphs(scale: float, device: str) -> Iterator[Contest]:
    for contest in contests(scale, device) if device == "cuda" else ():
        (peer,) = contest.peers
        peers = [replace(peer, run=_replayed(peer.run, device))]
        ours = _replayed(contest.ours, device)
        yield replace(contest, title=f"{contest.title}, in a graph", ours=ours, peers=peers)
