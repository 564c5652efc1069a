"""Kernels for Numba, each with a launch. Its simulator imports this too, to give the reference."""

import math

import numpy as np
from numba import cuda, float32, float64, int32

TILE, WEIGHTS = 8, np.array([0.25, 0.5, 0.25])


@cuda.jit(device=True)
def turned(x, y, by=0.5):
    return x * math.cos(by) - y * math.sin(by), x * math.sin(by) + y * math.cos(by)


@cuda.jit(device=True)
def total(row):
    found = 0.0
    for i, v in enumerate(row):
        found += v / (i + 1)
    return found


@cuda.jit
def language(x, y, scale, limits):
    """Device functions, tuples, slices, indices from the end, a table and a local array."""
    i = cuda.grid(1)
    if i >= x.shape[0]:
        return
    a, b = turned(x[i, 0], x[i, -1])
    own = cuda.local.array(3, float64)
    for k in range(len(own)):
        own[k] = WEIGHTS[k] * x[(i - k) % len(x), 1]
    low, high = limits
    y[i, 0] = scale * total(x[i, 1:]) + total(own) + total(x[::2, i % 4])
    y[i, 1] = min(max(a, low), high) ** 2 + abs(b) ** 1.5 + x[i - 1, i // 3]
    z = complex(a, b)
    y[i, 2] = (z * z / (1 + abs(z))).imag + math.atan2(a, b) + math.erf(a) + math.log1p(b * b)


@cuda.jit
def product(a, b, c):
    left = cuda.shared.array((TILE, TILE), float32)
    right = cuda.shared.array((TILE, TILE), float32)
    col, row = cuda.grid(2)
    tx, ty, found = cuda.threadIdx.x, cuda.threadIdx.y, float32(0)
    for start in range(0, a.shape[1], TILE):
        left[ty, tx] = a[row, start + tx] if row < a.shape[0] and start + tx < a.shape[1] else 0
        right[ty, tx] = b[start + ty, col] if col < b.shape[1] and start + ty < b.shape[0] else 0
        cuda.syncthreads()
        for k in range(TILE):
            found += left[ty, k] * right[k, tx]
        cuda.syncthreads()
    if row < c.shape[0] and col < c.shape[1]:
        c[row, col] = found


@cuda.jit
def bins(x, which, sums, peaks, counts):
    for i in range(cuda.grid(1), x.size, cuda.gridsize(1)):
        cuda.atomic.add(sums, (which[i], 0), x[i] ** 2)
        cuda.atomic.sub(sums, (which[i], 1), math.tanh(x[i]))
        cuda.atomic.max(peaks, which[i], x[i] ** 2)
        cuda.atomic.add(counts, which[i], 1)


@cuda.jit
def norms(x, y):
    """Dynamic shared memory, which is cut in two."""
    t, both = cuda.threadIdx.x, cuda.shared.array(0, float64)
    squares, own = both[: cuda.blockDim.x], both[cuda.blockDim.x :]
    own[t] = x[cuda.blockIdx.x, t]
    squares[t] = own[t] ** 2
    by = cuda.blockDim.x // 2
    cuda.syncthreads()
    while by:
        if t < by:
            squares[t] += squares[t + by]
        cuda.syncthreads()
        by >>= 1
    y[cuda.blockIdx.x, t] = own[t] / math.sqrt(squares[0])


@cuda.jit
def heat(u, spare, rate, steps):
    i, grid = cuda.grid(1), cuda.cg.this_grid()
    if i >= len(u):
        return
    for _ in range(steps):
        right = u[i + 1] if i + 1 < len(u) else 0.0
        spare[i] = u[i] + rate * math.tanh(u[i - 1] - 2 * u[i] + right)
        grid.sync()
        u, spare = spare, u


@cuda.jit
def softmax(x, y):
    """The simulator has no warps."""
    v = top = x[cuda.blockIdx.x, cuda.laneid]
    for by in (16, 8, 4, 2, 1):
        top = max(top, cuda.shfl_xor_sync(0xFFFFFFFF, top, by))
    found = e = math.exp(v - top)
    by = cuda.warpsize // 2
    while by > 0:
        found += cuda.shfl_down_sync(0xFFFFFFFF, found, by)
        by //= 2
    positive = cuda.popc(int32(cuda.ballot_sync(0xFFFFFFFF, v > 0)))
    y[cuda.blockIdx.x, cuda.laneid] = positive * e / cuda.shfl_sync(0xFFFFFFFF, found, 0)


def launches():
    """Each kernel's grid, block, dynamic shared bytes and arguments."""
    normal = np.random.default_rng(0).standard_normal
    matrices = [normal(shape, "f") for shape in ((5, 11), (11, 9))]
    binned = normal(50), np.arange(50, dtype="i") * 7 % 5
    return {
        "language": (2, 8, 0, [normal((10, 4)), np.zeros((10, 3)), 1.5, (-0.5, 1)]),
        "product": ((2, 1), (TILE, TILE), 0, [*matrices, np.zeros((5, 9), "f")]),
        "bins": (2, 8, 0, [*binned, np.zeros((5, 2)), np.zeros(5), np.zeros(5, "i")]),
        "norms": (2, 16, 256, [normal((2, 16)), np.zeros((2, 16))]),
        "heat": (1, 16, 0, [normal(16), np.zeros(16), 0.3, 4]),
    }


if __name__ == "__main__":
    import pickle
    import sys

    done = launches()
    for name, (grid, block, shared, args) in done.items():
        globals()[name][grid, block, 0, shared](*args)
    sys.stdout.buffer.write(pickle.dumps({name: x[3] for name, x in done.items()}))
