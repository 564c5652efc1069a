"""The runs in checked mode that one kind of launch needs on the CPU."""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from functools import partial
from itertools import pairwise

import numpy as np

from ...._base.errors import DeviceAssertionError, Error, OutOfBoundsError, RaceError
from ...._base.memory import address_of
from ..._abi.checks import Alarm, Guards, Place, Space, Summary, Use
from ..._abi.dtypes import FLOAT_DTYPES
from ..._abi.jobs import Code, Instance
from ..._abi.slots import Steps
from ..host import Outcome, out_of_memory
from ..launch import Launch
from . import messages
from .proofs import Verdict, for_steps, with_claims
from .trial import UNLIMITED, Argument, Fault, Operand, Trial, table_of_suspects

_FIRST_FUEL, _FUEL, _SAMPLE_HISTORY = 1 << 25, 1 << 21, 64 << 20
"""The accesses that a sample's first blocks may make, and all its blocks; a write counts five."""
_MOST_LOADS = 1 << 20
"""Outside their arrays, for each block. So many are a loop that has run away."""
_ODD_BYTES = 0xFF, 0x7B, 0xFB
"""In every float type they make a NaN, a large number, and a large negative one."""
_OTHER_FILLERS = 977, -983
Compiler = Callable[[tuple[Place, ...]], Code]
"""Gives checked mode's code, in lock step at these places."""


def check_strictly(
    owner: str, instance: Instance, code: Code, arguments: Sequence[Argument], launch: Launch
) -> None:
    """For `checked=True`: all blocks, and all that CUDA leaves undefined."""

    if code.is_cooperative:
        launch.require_resident(owner)

    def tried(filler: int) -> Trial:
        trial = Trial(code, arguments, launch, UNLIMITED, is_strict=1, most_loads=0, filler=filler)
        trial.run(range(launch.blocks))
        return trial

    _raise_fault(owner, instance, trial := tried(0))
    # Reading from a lane that takes no part is harmless, unless the value matters.
    if trial.found.blind_reads and not all(tried(x).has_results_of(trial) for x in _OTHER_FILLERS):
        raise messages.undefined_shuffle(owner, trial)


def _raise_fault(owner: str, instance: Instance, trial: Trial) -> None:
    if trial.fault:
        raise messages.error_of(owner, trial)
    if trial.outcome is Outcome.EXHAUSTED:
        raise out_of_memory(owner, instance)


def _sampled_blocks(launch: Launch) -> Iterator[range]:
    """The first and its neighbours, the last, and then ever more from both ends."""
    (columns, rows, _), count = launch.grid, launch.blocks
    first = [n for n in dict.fromkeys([0, 1, count - 1, columns, columns * rows]) if 0 <= n < count]
    yield from (range(n, n + 1) for n in first)
    low, high, length = 0, count, 4
    while low < high:
        middle = min(low + length, high)
        parts = range(low, middle), range(max(high - length, middle), high)
        for part in parts:
            cuts = [part.start - 1, *(n for n in sorted(first) if n in part), part.stop]
            yield from (range(a + 1, b) for a, b in pairwise(cuts) if a + 1 < b)
        low, high, length = middle, parts[1].start, 2 * length


class Checker:
    """It serves the kernel and all of its derivatives, for launches that differ only in data."""

    def __init__(
        self,
        owner: str,
        instance: Instance,
        launch: Launch,
        summary: Summary,
        verdict: Verdict,
        compiler: Compiler,
    ) -> None:
        self.owner, self.instance, self.launch, self.summary = owner, instance, launch, summary
        self._guards, self.may_race, self.most_stores, self._compiler = *verdict, compiler
        self.needs_sample = bool(self.may_race)
        self._compiling: threading.Thread | None = None

    def guards(self, steps: Steps, instead: Guards | None = None) -> Guards:
        """A sample may add to them."""
        guards = self._guards
        if instead:
            guards = instead._replace(lock_step=guards.lock_step, contended=guards.contended)
        return for_steps(guards, self.summary, self.instance, steps)

    def compile_ahead(self) -> None:
        """On another core, while the launch's own code compiles."""

        def work() -> None:
            with suppress(Error):  # the sample asks again, and raises in the caller's thread
                self._compiler(())

        if self.needs_sample and not self._compiling:
            self._compiling = threading.Thread(target=work)
            self._compiling.start()

    def _trial(self, arguments: Sequence[Argument], history: int = 0, **settings: int) -> Trial:
        """Of the kernel as it was written, though the launch may save words for its pullback."""
        if self._compiling:
            self._compiling.join()
        code, own = self._compiler(self._guards.lock_step), arguments[: len(self.instance.args)]
        return Trial(code, own, self.launch, history, **settings)

    # Races at addresses that follow from the launch

    def sample(self, arguments: Sequence[Argument]) -> None:
        """Raises at a race, unless lock step mends it. Any other fault is left to the guards."""
        trial = self._sampled(arguments)
        if trial.fault is Fault.RACE_IN_WARP and not _is_collision(trial):
            before, self._guards = self._guards, self._guards._replace(lock_step=self.may_race)
            trial = self._sampled(arguments)
            self._guards = before if trial.fault else self._guards
        if trial.fault in (Fault.RACE, Fault.RACE_IN_WARP):
            raise messages.error_of(self.owner, trial)
        if trial.found.far_repeats:
            self.note_repeats()
        if trial.found.repeats and not trial.fault:
            self._claim_chance_agreements(arguments, trial.code)
        self.needs_sample = bool(trial.fault)

    def note_repeats(self) -> bool:
        """Several blocks may have stored one value to one element. Gives whether that is news."""
        places = tuple(x for x in self.may_race if x.space is Space.ARGUMENT)
        before, self._guards = self._guards, self._guards._replace(contended=places)
        return before != self._guards

    def _run_sample(self, arguments: Sequence[Argument], **settings: int) -> Trial:
        trial = self._trial(arguments, _SAMPLE_HISTORY, fuel=_FIRST_FUEL, **settings)
        whole = [range(self.launch.blocks)] * self.summary.is_cooperative
        for count, blocks in enumerate(whole or _sampled_blocks(self.launch), 1):
            if not trial.run(blocks):
                break
            trial.found.fuel -= (_FIRST_FUEL - _FUEL) * (count == 3)
        return trial

    def _sampled(self, arguments: Sequence[Argument]) -> Trial:
        """A read may race with a store if its value is never used, as where an unrolled loop clamps
        its last indices. It is unused if no other value changes the result."""
        first = self._run_sample(arguments)
        uses = {side.use for side in first.found.sides}
        if first.fault not in (Fault.RACE, Fault.RACE_IN_WARP) or uses != {Use.READ, Use.STORE}:
            return first
        suspects = address_of(table := table_of_suspects())
        tolerant = self._run_sample(arguments, suspects=suspects)
        if tolerant.fault or not any(first.found.block in part for part in tolerant.finished):
            return first

        def again(**settings: int) -> Trial:
            given = {"fuel": 2 * _FIRST_FUEL, "suspects": suspects, **settings}
            trial = self._trial(arguments, _SAMPLE_HISTORY, **given)
            trial.found.suspect_count = np.count_nonzero(table[:, 0])
            all(map(trial.run, tolerant.finished))
            return trial

        plain, spoilt = again(), (again(spoils_reads=1, odd_byte=x) for x in (*_ODD_BYTES, 0))
        return tolerant if all(x.has_results_of(plain) for x in spoilt) else first

    def _claim_chance_agreements(self, arguments: Sequence[Argument], code: Code) -> None:
        """Threads have stored the same float to one element. If they need not with other data,
        every launch must look."""
        rng = np.random.default_rng(0)

        def disturbed(x: Argument, dtype: str, is_read: bool) -> Argument:
            if not (isinstance(x, Operand) and x.memory is not None and is_read):
                return x
            if dtype not in FLOAT_DTYPES or x.extent != x.memory.size:
                return x
            values = x.memory.view(dtype)
            noise = np.resize(rng.uniform(0, 0.25, 1009).astype(dtype), values.size)
            return Operand.of(values + noise)

        known = zip(arguments, self.instance.args, code.watched, strict=False)
        with np.errstate(all="ignore"):
            other = self._sampled([disturbed(x, arg.dtype, w.is_read) for x, arg, w in known])
        if other.fault in (Fault.RACE, Fault.RACE_IN_WARP):
            self._guards = with_claims(self._guards, self.summary, self.may_race)

    # After an alarm

    def is_clean(self, arguments: Sequence[Argument], fuel: int) -> bool:
        """Whether all blocks run on so much fuel, and no guard would raise an alarm."""
        history = UNLIMITED * bool(self._guards.claims)
        trial = self._trial(arguments, history, fuel=fuel, most_loads=0)
        return trial.run(range(self.launch.blocks))

    def diagnose(self, arguments: Sequence[Argument], alarm: Alarm, blocks: range) -> bool:
        """Raises at a fault in these `blocks`. Gives whether they load what they never use."""
        everything = range(self.launch.blocks)
        is_whole = self.summary.reads_atomics or self.summary.is_cooperative
        parts = [everything] if is_whole else _doubling(blocks)
        has_unused_loads = any([self._check_bounds(arguments, part) for part in parts])
        if alarm is Alarm.CLAIM:
            (trial := self._trial(arguments, UNLIMITED)).run(everything)
            _raise_fault(self.owner, self.instance, trial)
        return has_unused_loads

    def is_fault_anyway(self, alarm: Alarm, steps: Steps, has_unused_loads: bool) -> bool:
        """Where the diagnosis found none. A claim only suggests a race. A derivative may keep a
        load that the kernel itself drops, and it adds zeros where that load was."""
        if steps:
            return bool(self.instance.source.rules) and not has_unused_loads
        return alarm > Alarm.CLAIM or (alarm is Alarm.LOAD and not has_unused_loads)

    def unexplained(self, alarm: Alarm, block: int, steps: Steps) -> Error:
        cause = "Check the functions in rules=" if steps and self.instance.source.rules else (
            "A second run did not, so it depends on rounding or on the order of the threads"
        )  # fmt: skip
        kind, what = {
            Alarm.CLAIM: (RaceError, "stored to an element that another thread did"),
            Alarm.ASSERTION: (DeviceAssertionError, "failed an assertion"),
        }.get(alarm, (OutOfBoundsError, "reached outside an array"))
        where = messages.block_name(block, self.launch)
        return kind(f"{self.owner}: {where} {what}. {cause}. {messages.WAY_OUT}")

    def _check_bounds(self, arguments: Sequence[Argument], blocks: range) -> bool:
        """Whether any load was out of bounds. It is unused if no other value changes the result."""

        def tried(**settings: int) -> Trial:
            (trial := self._trial(arguments, **settings)).run(blocks)
            return trial

        plain = tried(most_loads=_MOST_LOADS * len(blocks))
        if plain.fault is Fault.OUT_OF_BOUNDS and plain.found.loads == plain.found.most_loads:
            plain = tried(most_loads=0)
        fuel = 4 * (UNLIMITED - plain.found.fuel) + _FUEL

        def matter(byte: int, loads: int) -> bool:
            odd = tried(fuel=fuel, odd_byte=byte, odd_loads=loads)
            if plain.fault:  # it may only follow from such a load
                return (odd.fault, odd.found.offset) != (plain.fault, plain.found.offset)
            return not odd.has_results_of(plain)

        has_run = plain.outcome is not Outcome.EXHAUSTED
        for byte in _ODD_BYTES if plain.found.loads and has_run else ():
            if matter(byte, plain.found.loads):
                harmless = _last_false(partial(matter, byte), plain.found.loads)
                _raise_fault(self.owner, self.instance, tried(most_loads=harmless))
        _raise_fault(self.owner, self.instance, plain)
        return bool(plain.found.loads)


def _is_collision(trial: Trial) -> bool:
    """Two lanes store different values by one statement, which no order of statements mends."""
    one, other = trial.found.sides
    return one.use == other.use == Use.STORE and one.line == other.line


def _doubling(blocks: range) -> Iterator[range]:
    start = 0
    while start < len(blocks):
        yield blocks[start : (start := 2 * start + 1)]


def _last_false(holds: Callable[[int], bool], high: int) -> int:
    """Where `holds` turns true, between 0 and `high`. Most often that is at once."""
    low = 0
    while high - low > 1:
        middle = min(2 * low + 1, (low + high) // 2)
        low, high = (low, middle) if holds(middle) else (middle, high)
    return low
