"""The functions that printed Triton may call. A text gets those that it mentions."""

from __future__ import annotations

_TEXT = '''
def product(a, b):
    """Zero times an infinity or a NaN is zero."""
    return tl.where((a == 0) | (b == 0), 0.0, a * b)

def recurrence(total, first_factor, term, factor):
    """Scans y[t] = term[t] + factor[t] * y[t - 1]."""
    is_cut = factor == 0
    later = tl.where(is_cut | (total == 0), term, term + total * factor)
    return later, tl.where(is_cut | (first_factor == 0), 0.0, first_factor * factor)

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

def strong_dot(a, b, PRECISION: tl.constexpr):
    """As tl.dot, but zero times an infinity or a NaN is zero."""
    found = tl.dot(a, b, input_precision=PRECISION)
    if tl.max((found != found).to(tl.int32)) > 0:
        # Term by term. More dots would be quicker, but take registers from the usual case.
        found, inner = tl.zeros_like(found), tl.arange(0, a.shape[-1])
        for k in range(a.shape[-1]):
            column = tl.sum(tl.where(inner == k, a, 0.0), -1, keep_dims=True)
            row = tl.sum(tl.where(inner[:, None] == k, b, 0.0), -2, keep_dims=True)
            found += product(column.to(found.dtype), row.to(found.dtype))
    return found
'''
HELPERS = {text.split()[1].partition("(")[0]: text.strip() for text in _TEXT.split("\n\n")}


def helpers_for(text: str) -> list[str]:
    """With those that they call in turn."""
    wanted = []
    for name, helper in reversed(HELPERS.items()):
        if any(name + end in text for end in "(),"):  # it is called, or passed to a scan
            wanted.append(f"@triton.jit\n{helper}")
            text += helper
    return wanted[::-1]
