# mypy: disable-error-code="attr-defined,index,misc,operator,call-overload,arg-type,assignment"
"""The three kernels in Warp, whose annotations are values."""

from typing import Any

import warp as wp

from harness import Run

wp.config.log_level = wp.LOG_WARNING
wp.init()


@wp.func
def pixel(image: wp.array3d[float], channel: int, row: int, column: int) -> float:
    if row < 0 or row >= image.shape[1] or column < 0 or column >= image.shape[2]:
        return 0.0
    return image[channel, row, column]


@wp.kernel(module="unique")
def bilinear(image: wp.array3d[float], coords: wp.array3d[float], out: wp.array3d[float]) -> None:
    i, j = wp.tid()
    top, left = wp.floor(coords[0, i, j]), wp.floor(coords[1, i, j])
    down, right = coords[0, i, j] - top, coords[1, i, j] - left
    row, column = int(top), int(left)
    for c in range(image.shape[0]):
        above = wp.lerp(pixel(image, c, row, column), pixel(image, c, row, column + 1), right)
        below = wp.lerp(
            pixel(image, c, row + 1, column), pixel(image, c, row + 1, column + 1), right
        )
        out[c, i, j] = wp.lerp(above, below, down)


@wp.kernel(module="unique")
def stencil(u: wp.array2d[float], v: wp.array2d[float]) -> None:
    y, x = wp.tid()
    if x < 1 or y < 1 or x >= u.shape[1] - 1 or y >= u.shape[0] - 1:
        return
    c = u[y, x]
    v[y, x] = c * c + 0.25 * (u[y, x - 1] + u[y, x + 1] + u[y - 1, x] + u[y + 1, x] - 4.0 * c)


@wp.kernel(module="unique")
def all_pairs(p: wp.array[wp.vec3], mass: wp.array[float], force: wp.array[wp.vec3]) -> None:
    i = wp.tid()
    mine, total = p[i], wp.vec3()
    for j in range(p.shape[0]):
        d = p[j] - mine
        r = 1.0 / wp.sqrt(wp.dot(d, d) + 0.01)
        total += d * (mass[j] * r * r * r)
    force[i] = total


def value_and_gradient(name: str, inputs: Any, g: Any) -> Run:
    def launch(arrays: Any, out: Any) -> None:
        wp.launch(globals()[name], out.shape[-2:], arrays, [out], device=out.device)

    return differentiated(globals()[name], launch, inputs, g)


def differentiated(kernel: Any, launch: Any, inputs: Any, g: Any) -> Run:
    """On arrays that are allocated once, as Warp's users do."""
    kinds = [argument.type.dtype for argument in kernel.adj.args]
    *arrays, seed = (wp.from_dlpack(x, kind) for x, kind in zip([*inputs, g], kinds, strict=True))
    arrays = [wp.clone(x, requires_grad=True) for x in arrays]
    out = wp.zeros_like(seed, requires_grad=True)

    def run() -> Any:
        for x in arrays:
            x.grad.zero_()
        with wp.Tape() as tape:
            launch(arrays, out)
        tape.backward(grads={out: seed})
        return out, *(x.grad for x in arrays)

    return run


@wp.kernel(module="unique")
def wave(
    now: wp.array2d[float], before: wp.array2d[float], c: wp.array2d[float], v: wp.array2d[float]
) -> None:
    y, x = wp.tid()
    u = now[y, x]
    laplacian = -4.0 * u
    if x > 0:
        laplacian += now[y, x - 1]
    if x + 1 < now.shape[1]:
        laplacian += now[y, x + 1]
    if y > 0:
        laplacian += now[y - 1, x]
    if y + 1 < now.shape[0]:
        laplacian += now[y + 1, x]
    v[y, x] = 2.0 * u - before[y, x] + c[y, x] * c[y, x] * laplacian


def wave_and_gradient(start: Any, speed: Any, steps: int) -> Run:
    """The last field, and the gradient of half its squares by the speeds."""

    def run() -> Any:
        c, fields = wp.array(speed, requires_grad=True), [wp.array(start)] * 2
        with wp.Tape() as tape:
            for _ in range(steps):
                new = wp.empty_like(c, requires_grad=True)
                wp.launch(wave, c.shape, [*fields, c], [new])
                fields = [new, fields[0]]
        tape.backward(grads={new: new})
        return new, c.grad

    return run
