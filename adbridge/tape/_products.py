"""Rules for products of arrays."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from string import ascii_letters, ascii_lowercase, ascii_uppercase
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_tuple

from .._base.spec import Array, accumulator
from ._forms import Function, adjoint, arrays, conj, like, operand, to_dtype, xp_of
from ._shapes import stack

_STRETCH = 1 << 14


def _long_product(p: Array, q: Array) -> Array:
    """In stretches of the inner axis, as BLAS adds in the operands' own precision."""
    if p.shape[-1] <= _STRETCH or p.dtype.char in "dD":
        return p @ q
    stretches = (slice(i, i + _STRETCH) for i in range(0, p.shape[-1], _STRETCH))
    parts = (p[..., inner] @ q[..., inner, :] for inner in stretches)
    return sum(to_dtype(part, np.promote_types(part.dtype, float)) for part in parts)


def product_like(p: Array, q: Array, x: Array) -> Array:
    """`like(p @ q, x)`. The axes that `x` is shared along join the inner one, so that there is no
    product for each of their indices."""
    batch = np.broadcast_shapes(p.shape[:-2], q.shape[:-2])
    own = (1,) * (len(batch) + 2 - x.ndim) + x.shape[:-2]
    shared = [i for i, n in enumerate(batch) if n != own[i]]
    if not shared:
        return like(_long_product(p, q), x)

    def folded(m: Array) -> Array:
        """The inner axis is the last."""
        m = m[(None,) * (len(batch) + 2 - m.ndim)]
        rest = [n for i, n in enumerate(m.shape[:-1]) if i not in shared]
        inner = math.prod(batch[i] for i in shared) * m.shape[-1]
        return np.moveaxis(m, shared, range(-len(shared) - 1, -1)).reshape(*rest, inner)

    found = _long_product(folded(p), np.swapaxes(folded(np.swapaxes(q, -1, -2)), -1, -2))
    return to_dtype(found.reshape(x.shape), x.dtype)


def _pull_product(i: int, g: Array, out: Array, a: Array, b: Array) -> Array:
    return product_like(adjoint(a), g, b) if i else product_like(g, adjoint(b), a)


_product: Function = Function(
    lambda a, b: a @ b,
    _pull_product,
    lambda i, t, out, a, b: _long_product(*((a, t) if i else (t, b))),
)


def matmul(a: Array, b: Array, /) -> Array:
    a, b = operand(a), operand(b)
    if not (np.ndim(a) and np.ndim(b)):
        raise ValueError("matmul: a scalar has no matrix product. Use *.")
    result = _product(a[None] if a.ndim == 1 else a, b[:, None] if b.ndim == 1 else b)
    return result[..., 0 if a.ndim == 1 else slice(None), 0 if b.ndim == 1 else slice(None)]


def tensordot(a: Array, b: Array, /, axes: Any = 2) -> Array:
    a, b = operand(a), operand(b)
    left, right = (range(-axes, 0), range(axes)) if isinstance(axes, int) else axes
    left, right = normalize_axis_tuple(left, a.ndim), normalize_axis_tuple(right, b.ndim)
    if (inner := [a.shape[i] for i in left]) != [b.shape[i] for i in right]:
        raise ValueError(f"tensordot: axes {axes} of {a.shape} and {b.shape} differ in size.")
    a, b = np.moveaxis(a, left, range(-len(left), 0)), np.moveaxis(b, right, range(len(right)))
    rows, columns, size = a.shape[: a.ndim - len(left)], b.shape[len(right) :], math.prod(inner)
    flat = _product(a.reshape(math.prod(rows), size), b.reshape(size, math.prod(columns)))
    return to_dtype(flat, a.dtype if a.dtype == b.dtype else flat.dtype).reshape(rows + columns)


def dot(a: Array, b: Array, /) -> Array:
    if not (np.ndim(a) and np.ndim(b)):
        return np.multiply(a, b)
    return tensordot(a, b, (-1, -min(2, np.ndim(b))))


def vecdot(a: Array, b: Array, /, *, axis: int = -1) -> Array:
    return matmul(
        conj(np.moveaxis(a, axis, -1))[..., None, :], np.moveaxis(b, axis, -1)[..., None]
    )[..., 0, 0]


def inner(a: Array, b: Array, /) -> Array:
    return tensordot(a, b, (-1, -1)) if np.ndim(a) and np.ndim(b) else np.multiply(a, b)


def kron(a: Array, b: Array) -> Array:
    a, b = arrays(a, b)
    left, right = ((1,) * (max(a.ndim, b.ndim) - x.ndim) + x.shape for x in (a, b))
    spread = a.reshape([n for size in left for n in (size, 1)])
    spread = spread * b.reshape([n for size in right for n in (1, size)])
    return spread.reshape([m * n for m, n in zip(left, right, strict=True)])


def cross(
    a: Array, b: Array, axisa: int = -1, axisb: int = -1, axisc: int = -1, axis: int | None = None
) -> Array:
    axisa, axisb, axisc = (axisa, axisb, axisc) if axis is None else (axis,) * 3
    u, v = ([*np.moveaxis(x, at, 0)] for x, at in zip(arrays(a, b), (axisa, axisb), strict=True))
    if not {len(u), len(v)} <= {2, 3}:
        raise ValueError("cross: the vectors need 2 or 3 components.")
    if len(u) == len(v) == 2:
        return u[0] * v[1] - u[1] * v[0]
    u, v = [*u, 0][:3], [*v, 0][:3]
    return stack([u[i - 2] * v[i - 1] - u[i - 1] * v[i - 2] for i in range(3)], axisc)


def einsum(*args: Any, optimize: Any = False, dtype: Any = None) -> Array:
    if isinstance(args[0], str):
        text, operands = args[0].replace(" ", ""), arrays(*args[1:])
    else:  # each operand is followed by the numbers of its axes
        letters = ascii_uppercase + ascii_lowercase
        lists = [*args[1::2], *args[-1:] * (len(args) % 2)]
        terms = ["".join("..." if n is ... else letters[n] for n in each) for each in lists]
        operands = arrays(*args[: len(args) // 2 * 2 : 2])
        text = "->".join([",".join(terms[: len(operands)]), *terms[len(operands) :]])
    terms, result = _explicit(text, operands)
    for i, x in enumerate(operands):  # a repeated letter is a diagonal
        while repeated := next((c for c in terms[i] if terms[i].count(c) > 1), ""):
            first, last = terms[i].index(repeated), terms[i].rindex(repeated)
            if x.shape[first] != x.shape[last]:
                raise ValueError(f"einsum: in {text!r}, the axes '{repeated}' differ in size.")
            x = np.diagonal(x, 0, first, last)
            terms[i] = "".join(c for at, c in enumerate(terms[i]) if at not in (first, last))
            terms[i] += repeated
        operands[i] = x if dtype is None else x.astype(dtype)
    return _contraction(terms, result, optimize)(*operands)


def _explicit(text: str, operands: Sequence[Array]) -> tuple[list[str], str]:
    """The operands' letters and the result's, with letters for the ellipses too."""
    given, arrow, result = text.partition("->")
    terms = given.split(",")
    counts = [x.ndim - len(t.replace("...", "")) for t, x in zip(terms, operands, strict=False)]
    fits = all(n == 0 or (n > 0 and "..." in t) for t, n in zip(terms, counts, strict=False))
    if len(terms) != len(operands) or not fits:
        raise ValueError(f"einsum: {text!r} does not fit the shapes {[x.shape for x in operands]}.")
    spare = "".join(c for c in ascii_letters if c not in text)[: max(counts)]
    if not arrow:
        result = "..." + "".join(sorted(c for c in given if c.isalpha() and given.count(c) == 1))
    if spare and "..." not in result:
        raise ValueError(f"einsum: the result in {text!r} needs an ellipsis.")
    filled = [t.replace("...", spare[len(spare) - n :]) for t, n in zip(terms, counts, strict=True)]
    return filled, result.replace("...", spare)


def _contraction(terms: Sequence[str], result: str, optimize: Any) -> Function:
    """No term has a letter twice."""

    def evaluate(*xs: Array) -> Array:
        return xp_of(*xs).einsum(f"{','.join(terms)}->{result}", *xs, optimize=optimize)

    def pull(i: int, g: Array, out: Array, *xs: Array) -> Array:
        others = [result, *terms[:i], *terms[i + 1 :]]
        sizes = zip(terms[i], xs[i].shape, strict=True)
        shared = "".join(c for c, n in sizes if c in "".join(others) and n != 1)
        found = _exactly(others, shared, bool(optimize), g, *map(conj, xs[:i] + xs[i + 1 :]))
        found = found[tuple(slice(None) if c in shared else None for c in terms[i])]
        return like(np.broadcast_to(found, np.broadcast_shapes(found.shape, xs[i].shape)), xs[i])

    def push(i: int, t: Array, out: Array, *xs: Array) -> Array:
        return _exactly(terms, result, optimize, *xs[:i], t, *xs[i + 1 :])

    def batched(xs: Sequence[Array], mapped: Sequence[bool]) -> Array:
        new = next(c for c in ascii_letters if c not in "".join(terms))
        longer = [new * is_mapped + t for t, is_mapped in zip(terms, mapped, strict=True)]
        return _contraction(longer, new + result, optimize)(*xs)

    return Function(evaluate, pull, push, batched)


def _exactly(terms: Sequence[str], result: str, optimize: Any, *xs: Array) -> Array:
    """NumPy's `einsum` adds its terms one by one."""
    sizes: dict[str, int] = {}
    for letter, n in zip("".join(terms), (n for x in xs for n in x.shape), strict=True):
        sizes[letter] = max(n, sizes.get(letter, 1))
    count = math.prod(n for letter, n in sizes.items() if letter not in result)
    dtype = functools.reduce(np.promote_types, (x.dtype for x in xs))
    wide = accumulator(dtype, count)
    return _contraction(terms, result, optimize)(*(to_dtype(x, wide) for x in xs))


FUNCTIONS: dict[str, Callable[..., Any]] = {
    **{f.__name__: f for f in (matmul, tensordot, dot, vecdot, inner, kron, cross, einsum)},
    **{f"linalg.{f.__name__}": f for f in (matmul, tensordot, vecdot, cross)},
    **dict.fromkeys(("outer", "linalg.outer"), lambda a, b: np.ravel(a)[:, None] * np.ravel(b)),
    "linalg.multi_dot": lambda factors: functools.reduce(dot, factors),
    "vdot": lambda a, b: vecdot(np.ravel(a), np.ravel(b)),
    "trace": lambda a, *args, **options: np.diagonal(a, *args, **options).sum(-1),
}
