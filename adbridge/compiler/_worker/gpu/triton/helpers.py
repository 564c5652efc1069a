"""The functions that printed Triton may call. A text gets those that it mentions."""

from __future__ import annotations

_TEXT = '''
def product(a, b):
    """Zero times an infinity or a NaN is zero."""
    return tl.where(a == 0, 0.0, tl.where(b == 0, 0.0, a * b))

def sign(x):
    return tl.where(x > 0, 1.0, tl.where(x < 0, -1.0, x))

def larger(a, b):
    """The part of the slope of maximum(a, b) that `a` gets. A tie splits it, and a NaN has none."""
    part = tl.where(a < b, 0.0, tl.where(a == b, 0.5, 1.0))
    return tl.where(a == a, part, 0.0).to(a.dtype)

def smaller(a, b):
    return larger(-a, -b)

def bits_set(x):
    """Right only up to 2."""
    return (x != 0).to(x.dtype) + ((x & (x - 1)) != 0).to(x.dtype)

def copy_tape(to, source, size):
    tl.debug_barrier()
    for start in range(0, size, 1024):
        at = start + tl.arange(0, 1024)
        tl.store(to + at, tl.load(source + at, at < size), at < size)

def finite(x):
    return tl.where(tl.abs(x) < float("inf"), x, 0.0).to(x.dtype)

def severity(x):
    """A product of two reaches 1 only for an infinity or a NaN, times what is not zero."""
    return tl.where(x == 0, 0.0, tl.where(tl.abs(x) < float("inf"), 2.0**-10, 2.0**10)).to(x.dtype)

def strong_dot(a, b, PRECISION: tl.constexpr):
    """As tl.dot, but zero times an infinity or a NaN is zero."""
    plain = tl.dot(a, b, input_precision=PRECISION)
    if tl.max((plain != plain).to(tl.int32)) > 0:
        stays = tl.dot(severity(a), severity(b), input_precision=PRECISION) >= 1
        plain = tl.where(stays, plain, tl.dot(finite(a), finite(b), input_precision=PRECISION))
    return plain
'''
HELPERS = {text.split()[1].partition("(")[0]: text.strip() for text in _TEXT.split("\n\n")}


def helpers_for(text: str) -> list[str]:
    """With those that they call in turn."""
    wanted = []
    for name, helper in reversed(HELPERS.items()):
        if f"{name}(" in text:
            wanted.append(f"@triton.jit\n{helper}")
            text += helper
    return wanted[::-1]
