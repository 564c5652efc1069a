"""A strict interpreter for the PTX that adbridge and Triton emit, written from NVIDIA's PTX ISA.

What the ISA leaves undefined raises `Fault`, or gives junk if it is only a value. It says nothing
about speed, nor about what NVIDIA's assembler makes of the code.

parse        text, to instructions with their names resolved
numbers      the float formats and their roundings
arithmetic   the instructions that only compute
matrices     what tensor cores compute, and how a warp loads their operands
memory       state spaces, with the checks of bounds, alignment and races
instructions those that access memory, jump or meet other threads
machine      blocks, warps and threads, in a random order
"""

from .machine import Kernel, TooLong
from .parse import Fault

__all__ = ["Fault", "Kernel", "TooLong"]
