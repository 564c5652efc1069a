"""Plants one fault in a random kernel. The default checks must catch it, or else it must not show.

Where a barrier or an atomic is dropped, the only other right answer is the sound kernel's, which is
also what a warp in lock step gives. An index that is off by one may stay inside its array.
"""

import random
import re
from unittest import mock

import numpy as np

from adbridge import OutOfBoundsError, RaceError

from . import compare, oracle
from .grammar import Kernel

_INDEX = re.compile(r"\b(x|z|w|v|table|fixed|sums)\[([^][]*) % (n|4)\]")
_DROPPED = {
    "barrier": (r"__syncthreads\(\);", ""),
    "atomic": (r"atomicAdd\(&(\w+\[.*? % [nB]\]), (.*)\);", r"\1 += \2;"),
}


class _OffByOne(Kernel):
    """At the `chosen` one of the places that allow it. It counts those in `places`."""

    def __init__(self, seed, chosen=None):
        self.chosen, self.places = chosen, 0
        super().__init__(seed)

    def add(self, text):
        ours, theirs = ([*_INDEX.finditer(code)] for code in (text.c, text.python))
        found = [x[0] for x in ours]  # each only once, as Python puts a choice in another order
        is_alike = found == [x[0] for x in theirs] and 0 < len(found) == len({*found})
        # A store to a local array may be dead, and then has no fault to show.
        if is_alike and not re.search(r"swap|\b[wv]\[[^;]*\] = ", text.c):
            if self.places == self.chosen:
                text.c = _replaced(ours[-1], r"\1[\2 % \3 + 1]")
                text.python = _replaced(theirs[-1], r"\1[after(\2 % \3, \3)]")
            self.places += 1
        super().add(text)


def _replaced(found, template):
    return found.string[: found.start()] + found.expand(template) + found.string[found.end() :]


def planted(seed):
    """The kind of fault, and the kernel."""
    choose, kernel = random.Random(f"fault {seed}"), _OffByOne(seed)
    places = {kind: [*re.finditer(x, kernel.source)] for kind, (x, _) in _DROPPED.items()}
    kinds = [kind for kind in places if places[kind]] * 2 + ["index"] * bool(kernel.places)
    if not kinds:
        raise oracle.IllConditioned
    if (kind := choose.choice(kinds)) == "index":
        return kind, _OffByOne(seed, choose.randrange(kernel.places))
    kernel.source = _replaced(choose.choice(places[kind]), _DROPPED[kind][1])
    return kind, kernel


def check(seed):
    """Raises if a fault shows. Gives what became of it in each launch."""
    (kind, kernel), rng, outcomes = planted(seed), np.random.default_rng(seed), set()
    op, outside = compare.op_of(kernel, None), []
    expected = OutOfBoundsError if kind == "index" else RaceError

    def after(index, size):
        outside.extend([index] * (index + 1 == size))
        return (index + 1) % size

    for block in 5, 40:
        with mock.patch.dict(oracle.FUNCTIONS, after=after):
            launch = compare.Launch(kernel, rng, block, 21 if block == 5 else 40)
        try:
            for mode in "value", "pullback", "pushforward":
                launch.compare(op, mode, np)
        except expected as error:
            if kind == "index" and not outside:
                raise AssertionError(f"a false alarm: {error}") from None
            outcomes.add(f"{kind}, caught")
        else:
            outcomes.add(f"{kind}, harmless")
    return outcomes
