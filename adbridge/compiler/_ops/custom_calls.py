"""An invocation's launch in the form that a framework's compiler can run with no Python."""

from __future__ import annotations

from ..._base.errors import MissingDependencyError
from ..._calls.call import HOST, CustomCall, Target
from .._runtime.cpu import LaunchDescriptor
from .._runtime.custom_calls import ExportedCall, GpuCall
from .._runtime.gpu import current_capability, function_for
from .._runtime.gpu_plan import GpuPlan
from .._runtime.gpu_steps import Steps
from .._runtime.storage import budget
from .invocation import Invocation, Positions
from .modes import Mode

_EXPORTED_CAPABILITY = 80
"""An exported program has PTX for this, which the driver compiles for any later GPU."""


def custom_call(
    invocation: Invocation, mode: Mode, positions: Positions, zero_results: bool, target: Target
) -> CustomCall | None:
    if target.platform != "cpu":
        try:
            return _for_gpu(invocation, mode, positions, zero_results, target.is_exported)
        except (MissingDependencyError, OSError):  # Python can launch it with no handler
            if target.is_exported:
                raise
            return None
    if target == HOST:
        found = invocation.descriptor(mode, positions, zero_results)
        return None if found.plan.code.extrema else found  # that takes two launches
    invocation.sample_on_zeros()
    plan = invocation.careful_plan(mode, positions, zero_results)
    return None if plan.code.extrema else ExportedCall(LaunchDescriptor(plan))


def _for_gpu(
    invocation: Invocation, mode: Mode, positions: Positions, zero_results: bool, is_exported: bool
) -> GpuCall | None:
    capability = _EXPORTED_CAPABILITY if is_exported else current_capability()
    plans = invocation.gpu_plans(mode, positions, capability, zero_results)
    first, room = plans[0], budget(owner := invocation.program.owner)
    if first.plan.code.extrema or (isinstance(first, GpuPlan) and not first.fits(room)):
        return None  # Python must launch it again
    scratch = 1 + max(at for group in positions for at in group if at is not None)
    tried = plans if first.plan.can_repeat else [first]
    found = [Steps(planned, scratch, room, capability) for planned in tried]
    choices = [x.steps for x in found]
    if is_exported:
        choices = [
            [x._replace(image=x.image and x.image._replace(cubin=b"")) for x in own]
            for own in choices
        ]
    elif first.plan.launch.blocks:  # a launch that the device cannot take gets Python's error
        for planned in filter(None, [first.first, first]):
            function_for(planned.plan, planned.schedule(room).image)
    return GpuCall(owner, choices, scratch + 1, max(x.scratch_bytes for x in found))
