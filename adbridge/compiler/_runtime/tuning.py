"""Chooses the fastest of several launches on a GPU that compute the same, as Triton's autotuner."""

from __future__ import annotations

import time
from collections.abc import Callable, Collection, Sequence

from ..._base.memory import namespace
from ..._base.spec import Array
from .._abi.jobs import TIMED_RUNS
from .gpu import GpuLaunch


class Tuning:
    def __init__(
        self, launches: Sequence[GpuLaunch], results: Collection[int], note: Callable[[int], None]
    ) -> None:
        """`results` are the positions of the buffers that they write. `note` is told the winner."""
        self._launches, self._results, self._note = launches, results, note
        self.plan = launches[0].plan

    def run(self, buffers: Sequence[Array]) -> None:
        """The first call waits for the device, unless a CUDA graph is being captured."""
        stream = namespace(buffers[0]).cuda.get_current_stream()
        if len(launches := self._launches) > 1 and not stream.is_capturing():
            times = [self._timed(x, buffers, stream.synchronize) for x in launches]
            self._note(best := times.index(min(times)))
            self._launches = [launches[best]]
        self._launches[0].run(buffers)

    def _timed(
        self, launch: GpuLaunch, buffers: Sequence[Array], wait: Callable[[], None]
    ) -> float:
        def seconds(runs: int) -> float:
            began = time.perf_counter()
            for _ in range(runs):
                launch.run([x.copy() if at in self._results else x for at, x in enumerate(buffers)])
            wait()
            return time.perf_counter() - began

        seconds(1)  # which loads the code
        return seconds(TIMED_RUNS)
