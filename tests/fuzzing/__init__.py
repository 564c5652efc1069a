"""A differential fuzzer for derived kernels: `python -m fuzzing FIRST_SEED COUNT`, from tests/.

grammar   a random kernel, as CUDA C++ and as a flat program for the oracle
searches  more of them, with searches and sums whose results the forward saves
oracle    runs that program on hyper-dual numbers, with no compiler
compare   the op's values and derivatives, in each form of its code, against the oracle's
faults    the same kernels with a fault planted, which the default checks must catch
"""

import sys
from pathlib import Path

sys.path.append(str(Path(__file__).parent.parent / "support"))
