"""Kernels with barriers, shuffles and shared memory, beside PyTorch's own ops."""

from collections.abc import Iterator
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F

import adbridge
import cuda_kernels
from cuda_kernels import Sizes
from harness import Contest, Peer, random
from large_arrays import value_and_gradient

SOURCE = Path(__file__).with_suffix(".cu")
_TILES = Sizes(lambda a, b: {"n": a.shape[0]}, lambda a, b: (-(-a.shape[0] // 16),) * 2, (16, 16))
_ROWS = Sizes(
    lambda x, *_: {"rows": x.shape[0], "width": x.shape[1]}, lambda x, *_: -(-x.shape[0] // 8), 256
)


def _ssim(p: Any, q: Any) -> Any:
    a, b, squares, products = F.avg_pool2d(torch.stack([p, q, p * p + q * q, p * q]), 7, 1, 3)
    variances, covariance = squares - a * a - b * b, products - a * b
    agreement = (2 * a * b + 1e-4) * (2 * covariance + 9e-4)
    return agreement / ((a * a + b * b + 1e-4) * (variances + 9e-4))


IN_TORCH: dict[str, Any] = {
    "softmax": lambda x: x.softmax(1),
    "layer_norm": lambda x, gain, bias: F.layer_norm(x, gain.shape, gain, bias),
    "matmul": torch.matmul,
    "ssim": _ssim,
}


def op(name: str, checked: bool | None = None) -> adbridge.Op:
    if name == "softmax":
        return cuda_kernels.op(name, checked)
    sizes = (_ROWS if name == "layer_norm" else _TILES)._asdict()
    return adbridge.cuda_kernel(SOURCE, name, out=lambda x, *_: x, checked=checked, **sizes)


def inputs(name: str, scale: float, device: str) -> list[Any]:
    """The inputs, then a cotangent. The work is in proportion to `scale`."""
    if name == "softmax":
        return cuda_kernels.inputs(name, scale, device)
    if name == "layer_norm":
        shape = round(4096 * scale), 768
        return random(device, shape, 768, 768, shape)
    n = round(256 * scale ** (1 / 3) if name == "matmul" else 512 * scale**0.5)
    return random(device, *[(n, n)] * 3)


def contests(name: str, scale: float, device: str) -> Iterator[Contest]:
    ours, arrays = op(name), inputs(name, scale, device)

    def run(f: Any) -> Any:
        *given, g = adbridge.convert(arrays, "torch")
        return value_and_gradient("torch", f, given, g)

    is_tiled = name in ("matmul", "ssim")
    peers = [Peer("PyTorch's own ops", run(IN_TORCH[name]), None if is_tiled else 1.25)]
    if is_tiled and find_spec("warp"):
        import warp_tiles

        in_warp = warp_tiles.value_and_gradient(name, arrays[:-1], arrays[-1])
        peers.append(Peer("Warp's tiles", in_warp, 1 / 2))
    yield Contest(f"{name}, in PyTorch", run(ours), peers, cuda_kernels.tolerance(name))
    forward = Peer("its forward", lambda: ours(*arrays[:-1]), 4, comparable=False)
    yield Contest(f"{name}, derived pullback", lambda: ours.vjp_op(*arrays), [forward])
