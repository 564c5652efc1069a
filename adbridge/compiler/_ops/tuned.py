"""A call of an autotuned Triton kernel. On a GPU, its forward times the configurations."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from contextlib import suppress
from typing import Any, final

from ..._base.errors import Error
from .._runtime.gpu import GpuLaunch, current_capability
from .._runtime.gpu_plan import GpuPlan
from .._runtime.plan import Executor
from .._runtime.triton_plan import TritonPlan
from .._runtime.tuning import Tuning
from .invocation import Invocation, Positions
from .modes import Mode


@final
class TunedInvocation(Invocation):
    """It is that of the first configuration, which the CPU and all derivatives use."""

    configs: Sequence[Any]
    rival: Callable[[Any], Invocation | None]
    """The same call with another configuration, unless that might compute something else."""
    winners: dict[Hashable, Any]
    key: Hashable
    """The op's, and this call's among them: its dtypes, and the arguments in Triton's `key=`."""

    def _candidates(
        self, mode: Mode, positions: Positions, capability: int, zero_results: bool
    ) -> list[tuple[Any, GpuPlan | TritonPlan]]:
        """As in Triton, a configuration that cannot be compiled is left out."""
        (own,) = super().gpu_plans(mode, positions, capability, zero_results)
        if mode.steps or own.first or self.program.checked:
            return [(self.configs[0], own)]
        known, found = self.winners.get((self.key, capability)), []
        for config in [known] if any(x is known for x in self.configs) else self.configs:
            with suppress(Error):
                if rival := self.rival(config):
                    (planned,) = rival.gpu_plans(mode, positions, capability, zero_results)
                    found += [(config, planned)] if isinstance(planned, TritonPlan) else []
        return [*found] or [(self.configs[0], own)]

    def gpu_plans(
        self, mode: Mode, positions: Positions, capability: int, zero_results: bool
    ) -> list[GpuPlan | TritonPlan]:
        return [x for _, x in self._candidates(mode, positions, capability, zero_results)]

    def _executor(self, mode: Mode, device: str, positions: Positions) -> Executor:
        if device == "cpu" or mode.steps:
            return super()._executor(mode, device, positions)
        found = self._candidates(mode, positions, capability := current_capability(), False)

        def note(best: int) -> None:
            self.winners[self.key, capability] = found[best][0]

        results = {at for group in positions[len(mode.given) :] for at in group if at is not None}
        return Tuning([GpuLaunch(x) for _, x in found], results, note)
