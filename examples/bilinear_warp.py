"""A bilinear warp and its pullback, written once for every framework and device."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import adbridge


def corners(coords: Any, height: int, width: int) -> Iterator[tuple[Any, Any, Any, Any]]:
    """For each of a point's four neighbours: its flat index, its weight, the weight's slopes."""
    xp = adbridge.namespace(coords)
    whole = xp.floor(coords)
    fraction = coords - whole

    def sides(axis: int, size: int) -> Iterator[tuple[Any, Any, Any]]:
        for step, share in (0, 1 - fraction[axis]), (1, fraction[axis]):
            at = whole[axis] + step
            inside = (at >= 0) & (at < size)
            sign = inside.astype(coords.dtype) * (2 * step - 1)
            yield xp.where(inside, at, 0).astype(xp.intp), share * inside, sign

    columns = list(sides(1, width))
    for row, row_weight, row_sign in sides(0, height):
        for column, weight, sign in columns:
            yield row * width + column, row_weight * weight, row_sign * weight, row_weight * sign


def warped(image: adbridge.Spec, coords: adbridge.Spec) -> adbridge.Spec:
    return adbridge.Spec((image.shape[0], *coords.shape[1:]), image.dtype)


@adbridge.op(out=warped)
def warp(image: Any, coords: Any, out: Any) -> None:
    """Sample `image` (channels, height, width) at `coords` (2, ...): rows, then columns.

    The image is zero outside its bounds.
    """
    pixels = image.reshape(len(image), -1)
    for index, weight, _, _ in corners(coords, *image.shape[1:]):
        out += weight * pixels.take(index, axis=1)


@warp.pullback(reads=("image", "coords"))
def _(image: Any, coords: Any, out: Any) -> None:
    xp = adbridge.namespace(image.value)
    pixels = image.value.reshape(image.shape[0], -1)
    for index, weight, by_row, by_column in corners(coords.value, *image.shape[1:]):
        if image.active:
            for plane, cotangent in zip(image.grad, out.grad, strict=True):
                xp.add.at(plane.reshape(-1), index.ravel(), (weight * cotangent).ravel())
        if coords.active:
            pull = (out.grad * pixels.take(index, axis=1)).sum(axis=0)
            coords.grad[0] += by_row * pull
            coords.grad[1] += by_column * pull


def cuda_warp(checked: bool | None = None) -> adbridge.Op:
    """The same op from CUDA C++, with no pullback. It needs adbridge's `compile` extra."""
    return adbridge.cuda_kernel(
        Path(__file__).with_suffix(".cu"),
        "warp",
        out=warped,
        values=lambda image, coords: {
            **dict(zip(("channels", "height", "width"), image.shape, strict=True)),
            "points": coords.size // 2,
        },
        grid=lambda image, coords: -(-coords.size // 2 // 256),
        block=256,
        zeroed=False,
        checked=checked,
    )
