"""Prints each family's extra memory in a pullback on 2 cores, over that of its inputs and outputs.

These are the bounds that `explain` gives, with what the forward saves. A process's resident memory
would hide scratch that a launch uses again.
"""

import re
import sys
from pathlib import Path
from statistics import median

sys.path.append(str(Path(__file__).resolve().parent.parent / "examples"))

import adbridge
import families
from families.spelling import Spelling
from run import FAMILIES

_CORES, _GOAL = 2, 2


def extra_memory(spelling: Spelling) -> float:
    op, inputs = spelling.op(), spelling.inputs(1)
    text = adbridge.explain(op, *inputs).replace(",", "")
    once, each = map(int, *re.findall(r"extra memory: (\d+) bytes and (\d+) ", text))
    once += sum(map(int, re.findall(r"forward saves: .* in (\d+) bytes", text)))
    results = y if isinstance(y := op(*inputs), tuple) else [y]
    return (once + _CORES * each) / sum(x.nbytes for x in (*inputs, *results))


def main() -> None:
    print(f"| Family | Median | Worst | Over {_GOAL} |\n|---|---|---|---|")
    for family in FAMILIES:
        ratios = {name: extra_memory(x) for name, x in families.spellings(family).items()}
        figures = (f"{f(ratios.values()):.2f}" for f in (median, max))
        over = "; ".join(f"{name} ({x:.1f})" for name, x in ratios.items() if x > _GOAL)
        print(f"| {family} | {' | '.join(figures)} | {over} |", flush=True)


if __name__ == "__main__":
    main()
