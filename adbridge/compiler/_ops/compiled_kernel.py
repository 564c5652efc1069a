"""The implementation of an op whose forward is compiled: how a call becomes a launch."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from typing import Any

import numpy as np

from ..._base.errors import CompileError, Error, MissingDependencyError
from ..._base.masks import pick, spread
from ..._base.memory import for_kernel
from ..._base.signature import Signature
from ..._base.spec import Array, Spec, spec_of
from ..._base.static import remember, static_key
from ..._calls.activity import Activity
from ..._calls.call import HOST, CustomCall, OpOptions, Target, Varying
from ..._calls.forward import Forward
from ..._calls.layout import ResultSpecs
from ..._calls.results import as_list
from ..._calls.rule import KINDS, Rule
from ..._calls.rule_call import RuleCall
from ..._calls.rule_table import RuleTable
from ..._frameworks.convert import convert
from ..._ops.implementation import Implementation
from .._abi.jobs import Residuals
from .._runtime.affine import ENDLESS
from .._runtime.checks.in_place import on_the_host
from .._runtime.checks.trial import Operand
from .._runtime.cpu import scratch_bytes
from .._runtime.cpu_plan import Choice, threads_at_once
from .._runtime.gpu_plan import GpuPlan
from .._runtime.saving import Saving
from .custom_calls import custom_call
from .derived_rules import DerivedRules
from .invocation import Invocation, Positions, Strides
from .modes import FORWARD, PULLBACK, SKIPPING, Mode, mode_of
from .native import forward_of, launch_of
from .options import as_checked
from .saving import CompiledCall, are_concrete
from .varying import VaryingLaunch


class CompiledKernel(Implementation):
    """A subclass for each language makes the invocations. `place` is where the source stands."""

    call_type: type[Forward] = CompiledCall

    def __init__(
        self,
        owner: str,
        place: str,
        result_specs: ResultSpecs,
        signature: Signature,
        checked: bool | None,
    ) -> None:
        super().__init__(Rule(self._forward, signature, place), result_specs, signature)
        self.owner, self.checked = owner, as_checked(owner, checked)
        self._invocations: dict[Any, Invocation] = {}
        derived = f"derived from {place}"
        self.derived_rules = DerivedRules(self.invocation, signature, derived, bool(self.checked))

    def specialise(
        self,
        op: OpOptions,
        rules: RuleTable,
        inputs: Sequence[Spec | None],
        static: Mapping[str, Any],
    ) -> RuleCall:
        if are_concrete(inputs):
            self.invocation(inputs, static)  # so that a bad call is refused before JAX compiles it
        return super().specialise(op, rules, inputs, static)

    def invocation_of(self, call: RuleCall, inputs: Sequence[Any]) -> Invocation:
        return self.invocation(spread(inputs, call.layout.present), call.static)

    def _launch_of(
        self, call: RuleCall, activity: Activity | None, args: Sequence[Spec]
    ) -> tuple[Invocation, tuple[Mode, Positions, bool]] | None:
        """The forward and the derived rules. The buffers are `args`, then the results."""
        if self.checked or not (launch := launch_of(call, activity, len(args))):
            return None
        forward, (path, positions) = forward_of(call), launch
        invocation = self.invocation_of(forward, args[: len(forward.input_names)])
        return invocation, (
            invocation.mode(path),
            positions,
            activity is not None or call.op.zeroed,
        )

    def custom_call(
        self, call: RuleCall, activity: Activity | None, args: Sequence[Spec], target: Target
    ) -> CustomCall | None:
        launch = self._launch_of(call, activity, args)
        return launch and custom_call(launch[0], *launch[1], target)

    def varying(
        self, call: RuleCall, activity: Activity | None, args: Sequence[Spec]
    ) -> Varying | None:
        launch = self._launch_of(call, activity, args)
        if not (launch and launch[0].free and self.custom_call(call, activity, args, HOST)):
            return None
        return VaryingLaunch(launch[0], launch[0].family(*launch[1]), call.static)

    def _forward(self, *inputs: Array, out: Any, saved: Any = (), **static: Any) -> None:
        invocation, outputs = self.invocation(inputs, static), as_list(out) + as_list(saved)
        if self.checked:
            self._check(invocation, inputs, outputs)
        invocation.run(FORWARD, inputs, outputs)

    def _check(self, invocation: Invocation, inputs: Sequence[Any], outputs: Sequence[Any]) -> None:
        given = [None if x is None else for_kernel(x) for x in inputs]
        values = invocation.in_kernel_order(
            invocation.as_passed(given), invocation.as_passed(outputs)
        )
        arrays = on_the_host(values, invocation.types.args)
        arguments = [Operand.of(x) if isinstance(x, np.ndarray) else x for x in arrays]
        invocation.program.check_strictly(invocation.types, arguments, invocation.launch)

    def check_kernel(self, call: RuleCall, arrays: Sequence[Array]) -> None:
        if call.rules.path:
            return
        given = [np.require(x, requirements="C") for x in convert([*arrays], "numpy")]
        invocation = self.invocation_of(call, given)
        outputs = [np.zeros(y.shape, y.dtype) for y in invocation.outputs]
        with suppress(CompileError, MissingDependencyError):  # it may run only on a GPU
            self._check(invocation, spread(given, call.layout.present), outputs)

    def describe(self, call: RuleCall, inputs: Sequence[Spec]) -> Iterator[str]:
        if call.rules.path or not are_concrete(inputs):
            return
        invocation = self.invocation_of(call, inputs)
        modes = {"forward": FORWARD} | {k: mode_of((k,)) for k in KINDS if call.rules.is_default(k)}
        yield "SIMD lanes on the CPU:"
        for role, mode in modes.items():
            try:
                yield f"  {role}: {_lanes(invocation.cpu_choice(mode))}"
            except Error as error:
                yield f"  {role}: it cannot be compiled. {str(error).splitlines()[0]}"
        with suppress(Error):
            if "pullback" in modes:
                saving = invocation.saving if call.saving(inputs) is not call else None
                yield f"for the pullback, the forward saves: {_saved(saving)}"
                yield from _read_for_each(call, inputs, invocation.active_inputs())
                invocation = (saving and invocation.with_saving) or invocation
                choice = invocation.cpu_choice(mode := SKIPPING if saving else PULLBACK)
                yield f"the pullback's loop storage: {_storage(choice)}"
                yield f"the pullback's extra memory: {_memory(invocation, mode, choice)}"
                yield from _residuals(choice.code.residuals)
                if invocation.program.source.parsed.source.triton:
                    reason = choice.code.why_not_as_tiles
                    level = f"thread by thread, as {reason}" if reason else "on whole tiles"
                    yield f"the pullback is derived {level}"
        if invocation.program.source.triton:
            yield "on a GPU such as the H100:"
            yield from (f"  {role}: {_language(invocation, mode)}" for role, mode in modes.items())

    def copies(self, call: RuleCall) -> Iterator[str]:
        if call.rules.is_default("pullback"):
            yield "out.grad: where the derived pullback overwrites it"

    def invocation(self, inputs: Sequence[Any], static: Mapping[str, Any]) -> Invocation:
        """The inputs may be arrays, duals or Specs."""
        shapes = tuple([None if x is None else (x.shape, x.dtype) for x in inputs])
        strides = self.strides_of(inputs)
        key = shapes, strides, static_key(self.owner, static)
        if found := self._invocations.get(key):
            return found
        specs = [None if x is None else spec_of(x) for x in inputs]
        return remember(self._invocations, key, self.new_invocation(specs, static, strides))

    def strides_of(self, inputs: Sequence[Any]) -> Strides:
        return ()

    @abstractmethod
    def new_invocation(
        self, inputs: Sequence[Spec | None], static: Mapping[str, Any], strides: Strides
    ) -> Invocation:
        """It raises if the inputs do not fit."""


def _language(invocation: Invocation, mode: Mode) -> str:
    try:
        planned = invocation.gpu_plan(mode, 90)
    except Error as error:
        return f"it cannot be compiled. {str(error).splitlines()[0]}"
    return f"CUDA C++, as {planned.why_not_triton}" if isinstance(planned, GpuPlan) else "Triton"


def _lanes(choice: Choice) -> str:
    reason = choice.why_not_lanes
    return f"no, as {reason}" if reason else f"{choice.code.lanes} threads at a time"


def _rarely_stored(choice: Choice) -> str:
    return "what its searches store" * any(x.is_rare for x in choice.code.footprint.allocations)


def _storage(choice: Choice) -> str:
    most, checkpoints = choice.most_stored, choice.form.checkpoints
    rare = _rarely_stored(choice)
    if not most:
        return f"only {rare}" if rare else "none"
    size = f"at most {most:,} bytes for each thread that is running"
    lengths = " and ".join(str(x.length) for x in checkpoints.loops) if checkpoints else ""
    reason = choice.code.footprint.why_no_checkpoints
    return (
        ("it depends on data" if most >= ENDLESS else size)
        + (rare and f", beside {rare}")
        + (lengths and f", with a checkpoint every {lengths} iterations")
        + (reason and f"; it cannot take checkpoints, as {reason}")
    )


def _saved(saving: Saving | None) -> str:
    if not saving:
        return "its inputs"
    finds = " and ".join(saving.finds)
    return f"its inputs; and on the CPU {finds}, in {4 * saving.spec.size:,} bytes"


def _read_for_each(call: RuleCall, inputs: Sequence[Spec], active: Sequence[bool]) -> Iterator[str]:
    names = call.input_names
    for name in pick(names, pick(active, call.layout.present)):
        unread = call.forgetting(inputs, tuple(other == name for other in names))[1]
        if dropped := pick(names, unread):
            yield f"  the gradient of '{name}' does not need: {', '.join(map(repr, dropped))}"


def _memory(invocation: Invocation, mode: Mode, choice: Choice) -> str:
    plan = invocation.descriptor(mode, invocation.all_positions(mode), True).plan
    once, each = scratch_bytes(plan)
    stored = choice.most_stored * threads_at_once(choice.code, plan.launch)
    is_known, rare = choice.most_stored < ENDLESS, _rarely_stored(choice)
    return f"{once:,} bytes, and {each + stored * is_known:,} for each core" + (
        (f", beside {rare}" if rare else " at most") if is_known else ", beside its loop storage"
    )


def _residuals(found: Residuals) -> Iterator[str]:
    yield "the pullback runs again what it needs of the kernel. In its loops:"
    yield f"  it saves: {', '.join(found.saved) or 'nothing'}"
    yield f"  it recomputes: {', '.join(found.recomputed) or 'nothing'}"
    if found.restored:
        yield f"  it restores the earlier contents of: {', '.join(map(repr, found.restored))}"
    if found.searches:
        yield f"  it reverses only the iterations that matter, in searches: {found.searches}"
    if found.has_stabilisers:
        yield "it takes no derivative through a maximum that cancels"
