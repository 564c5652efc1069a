"""The hand-written backwards of the spellings in Triton."""

from typing import TypeAlias

import triton
import triton.language as tl

T: TypeAlias = tl.tensor


@triton.jit
def layer_norm(
    x: T, gain: T, g: T, d_x: T, d_gain: T, d_bias: T, width: T, BLOCK: tl.constexpr
) -> None:
    columns = tl.arange(0, BLOCK)
    at, inside = tl.program_id(0) * width + columns, columns < width
    row, seed = tl.load(x + at, inside, 0), tl.load(g + at, inside, 0)
    centred = tl.where(inside, row - tl.sum(row) / width, 0)
    scale = tl.rsqrt(tl.sum(centred * centred) / width + 1e-5)
    normal, pull = centred * scale, seed * tl.load(gain + columns, inside, 0)
    tl.store(
        d_x + at, (pull - (tl.sum(pull) + normal * tl.sum(pull * normal)) / width) * scale, inside
    )
    tl.atomic_add(d_gain + columns, seed * normal, inside, sem="relaxed")
    tl.atomic_add(d_bias + columns, seed, inside, sem="relaxed")


@triton.jit
def _chain(first_factor: T, first_sum: T, factor: T, total: T) -> tuple[T, T]:
    return first_factor * factor, factor * first_sum + total


@triton.jit
def linear(a: T, y: T, g: T, d_x: T, d_a: T, WIDTH: tl.constexpr) -> None:
    time = WIDTH - 1 - tl.arange(0, WIDTH)
    at = tl.program_id(0) * WIDTH + time
    factors = tl.load(a + at + 1, time < WIDTH - 1, 0)
    _, pull = tl.associative_scan((factors, tl.load(g + at)), 0, _chain)
    tl.store(d_x + at, pull)
    tl.store(d_a + at, pull * tl.load(y + at - 1, time > 0, 0))


@triton.jit
def attention_for_queries(
    q: T, k: T, v: T, y: T, g: T, d_q: T, tape: T, n: T, TILE: tl.constexpr, WIDTH: tl.constexpr
) -> None:
    rows, own = tl.program_id(1) * n + tl.arange(0, TILE), tl.program_id(0) * TILE
    tile = rows[:, None] * WIDTH + tl.arange(0, WIDTH)[None, :]
    query, seed = tl.load(q + own * WIDTH + tile) * WIDTH**-0.5, tl.load(g + own * WIDTH + tile)
    dot = tl.sum(seed * tl.load(y + own * WIDTH + tile), 1)
    top, norm = tl.full((TILE,), -float("inf"), tl.float32), tl.zeros((TILE,), tl.float32)
    total = tl.zeros((TILE, WIDTH), tl.float32)
    for start in range(0, n, TILE):
        keys = tl.load(k + start * WIDTH + tile)
        scores = tl.dot(query, tl.trans(keys))
        higher = tl.maximum(top, tl.max(scores, 1))
        weights, shrink = tl.exp(scores - higher[:, None]), tl.exp(top - higher)
        pulls = tl.dot(seed, tl.trans(tl.load(v + start * WIDTH + tile))) - dot[:, None]
        total = tl.dot(weights * pulls, keys, total * shrink[:, None])
        norm, top = norm * shrink + tl.sum(weights, 1), higher
    tl.store(d_q + own * WIDTH + tile, total * WIDTH**-0.5 / norm[:, None])
    tl.store(tape + 2 * (own + rows), top + tl.log(norm))
    tl.store(tape + 2 * (own + rows) + 1, dot)


@triton.jit
def attention_for_keys(
    q: T, k: T, v: T, g: T, tape: T, d_k: T, d_v: T, n: T, TILE: tl.constexpr, WIDTH: tl.constexpr
) -> None:
    rows, own = tl.program_id(1) * n + tl.arange(0, TILE), tl.program_id(0) * TILE
    tile = rows[:, None] * WIDTH + tl.arange(0, WIDTH)[None, :]
    keys, values = tl.load(k + own * WIDTH + tile) * WIDTH**-0.5, tl.load(v + own * WIDTH + tile)
    of_keys, of_values = tl.zeros((TILE, WIDTH), tl.float32), tl.zeros((TILE, WIDTH), tl.float32)
    for start in range(0, n, TILE):
        query, seed = tl.load(q + start * WIDTH + tile), tl.load(g + start * WIDTH + tile)
        log_sum, dot = tl.load(tape + 2 * (start + rows)), tl.load(tape + 2 * (start + rows) + 1)
        weights = tl.exp(tl.dot(keys, tl.trans(query)) - log_sum[None, :])
        of_values = tl.dot(weights, seed, of_values)
        of_keys = tl.dot(weights * (tl.dot(values, tl.trans(seed)) - dot[None, :]), query, of_keys)
    tl.store(d_k + own * WIDTH + tile, of_keys * WIDTH**-0.5)
    tl.store(d_v + own * WIDTH + tile, of_values)


@triton.jit
def nearest(p: T, q: T, g: T, d_p: T, d_q: T, m: T, TILE: tl.constexpr) -> None:
    own = tl.program_id(0) * TILE + tl.arange(0, TILE)
    least, where = tl.full((TILE,), float("inf"), tl.float32), tl.zeros((TILE,), tl.int32)
    for start in range(0, m, TILE):
        others, squares = start + tl.arange(0, TILE), tl.zeros((TILE, TILE), tl.float32)
        for axis in tl.static_range(3):
            gap = tl.load(p + own * 3 + axis)[None, :] - tl.load(q + others * 3 + axis)[:, None]
            squares += gap * gap
        best, at = tl.min(squares, 0, return_indices=True)
        least, where = tl.minimum(least, best), tl.where(best < least, start + at, where)
    for axis in tl.static_range(3):
        pull = 2 * tl.load(g + own) * (tl.load(p + own * 3 + axis) - tl.load(q + where * 3 + axis))
        tl.store(d_p + own * 3 + axis, pull)
        tl.atomic_add(d_q + where * 3 + axis, -pull, sem="relaxed")


@triton.jit
def bag(
    table: T, weights: T, tokens: T, g: T, d_table: T, d_weights: T, length: T, WIDTH: tl.constexpr
) -> None:
    row, features = tl.program_id(0), tl.arange(0, WIDTH)
    seed = tl.load(g + row * WIDTH + features)
    for at in range(row * length, (row + 1) * length):
        places = tl.load(tokens + at) * WIDTH + features
        tl.store(d_weights + at, tl.sum(seed * tl.load(table + places)))
        tl.atomic_add(d_table + places, seed * tl.load(weights + at), sem="relaxed")


@triton.jit
def combine(
    results: T,
    weights: T,
    slots: T,
    g: T,
    d_results: T,
    d_weights: T,
    width: T,
    TOP: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Its author knows that no slot is used twice."""
    token, features = tl.program_id(0), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    chosen, inside = token * TOP + tl.arange(0, TOP), (features < width)[None, :]
    places = tl.load(slots + chosen)[:, None] * width + features[None, :]
    seed = tl.load(g + token * width + features[None, :], inside, 0).to(tl.float32)
    tl.store(d_results + places, seed * tl.load(weights + chosen)[:, None], inside)
    dots = tl.sum(seed * tl.load(results + places, inside, 0).to(tl.float32), 1)
    tl.atomic_add(d_weights + chosen, dots, sem="relaxed")


@triton.jit
def render(
    density: T,
    colour: T,
    g: T,
    d_density: T,
    d_colour: T,
    RAYS: tl.constexpr,
    SAMPLES: tl.constexpr,
) -> None:
    rays = tl.program_id(0) * RAYS + tl.arange(0, RAYS)
    at = rays[:, None] * SAMPLES + tl.arange(0, SAMPLES)[None, :]
    sigma, tint = tl.load(density + at), tl.load(colour + at)
    clear = tl.load(g + rays)[:, None] * tl.exp(-tl.cumsum(sigma, 1))
    weights = clear * (tl.exp(sigma) - 1)
    tl.store(d_colour + at, weights)
    tl.store(d_density + at, (clear + weights) * tint - tl.cumsum(weights * tint, 1, reverse=True))


@triton.jit
def causal(
    x: T, w: T, g: T, d_x: T, d_w: T, length: T, TAPS: tl.constexpr, BLOCK: tl.constexpr
) -> None:
    """Each element works out the cotangents of all the sums that it is in."""
    channel, time = tl.program_id(1), tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    at, pull = channel * length + time, tl.zeros((BLOCK,), tl.float32)
    own = tl.load(x + at, time < length, 0).to(tl.float32)
    for ahead in tl.static_range(TAPS):
        total = tl.zeros((BLOCK,), tl.float32)
        for tap in tl.static_range(TAPS):
            then = time + ahead - (TAPS - 1) + tap
            seen = tl.load(x + channel * length + then, (then >= 0) & (then < length), 0)
            total += seen.to(tl.float32) * tl.load(w + channel * TAPS + tap).to(tl.float32)
        gate, weight = tl.sigmoid(total), (channel + 1) * TAPS - 1 - ahead
        seed = tl.load(g + at + ahead, time + ahead < length, 0) * gate * (1 + total * (1 - gate))
        pull += seed * tl.load(w + weight).to(tl.float32)
        tl.atomic_add(d_w + weight, tl.sum(seed * own), sem="relaxed")
    tl.store(d_x + at, pull, time < length)
