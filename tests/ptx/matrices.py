"""The operations in which a warp holds small matrices together. Each function here gives a lane's
result, from all lanes' values. Lane 4 g + t has parts of row g, and of column t."""

import re

import ml_dtypes
import numpy as np

_DTYPES = {"f16": np.float16, "bf16": ml_dtypes.bfloat16, "f32": np.float32, "f64": np.float64}
_DTYPES["tf32"] = np.float32


def _numbers(registers, kind):
    """One row for each register."""
    bits = [x & ~0x1FFF if kind == "tf32" else x for x in registers]
    words = np.array([x % 2**64 for x in bits], np.uint64).astype("u8" if kind == "f64" else "u4")
    return words.view(_DTYPES[kind]).astype(float).reshape(len(bits), -1)


def product(words, lane, values):
    """Of `mma`. A lane's value is its registers of A, B and C."""
    height = int(re.match(r"m(\d+)", words[3])[1]) // 8
    (group, column), (result, factor, _, _) = divmod(lane, 4), words[-4:]

    def line(side, group, part=slice(None)):
        return np.stack([_numbers(values[4 * group + t][side][part], factor) for t in range(4)])

    rows = [line(0, group, slice(half, None, height)) for half in range(height)]
    columns = [line(1, 2 * column + at) for at in range(2)]
    with np.errstate(all="ignore"):
        sums = np.array([(a * b).sum() for a in rows for b in columns])
        total = (sums + _numbers(values[lane][2], result).ravel()).astype(_DTYPES[result])
    return total.view("u8" if result == "f64" else "u4").tolist()


def _place(is_transposed, lane, half):
    """The row and the column of a lane's 16-bit element."""
    place = lane // 4, 2 * (lane % 4) + half
    return place[::-1] if is_transposed else place


def loaded(is_transposed, count, lane, rows):
    """Of `ldmatrix`. Lane 8 i + r has read row r of matrix i, as eight numbers."""
    places = [_place(is_transposed, lane, half) for half in range(2)]
    return [
        sum(rows[8 * matrix + r][c] << 16 * half for half, (r, c) in enumerate(places))
        for matrix in range(count)
    ]


def stored(is_transposed, lane, registers):
    """Of `stmatrix`: the row that this lane writes."""
    matrix, row = divmod(lane, 8)
    parts = {
        _place(is_transposed, other, half): own[matrix] >> 16 * half & 0xFFFF
        for other, own in registers.items()
        for half in range(2)
    }
    return [parts[row, column] for column in range(8)]
