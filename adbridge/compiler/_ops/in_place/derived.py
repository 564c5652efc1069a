"""A launch as an op: from what its windows held, to what those that it writes hold afterwards."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, final

from ...._base.masks import Mask
from ...._base.signature import REQUIRED, Signature
from ...._base.spec import Spec
from ...._calls.layout import ResultSpecs
from ...._calls.rule_table import RuleTable
from ...._ops.op import Op
from ...._ops.options import DEVICES, Options
from ..._runtime.bare import BareLaunch
from ..._runtime.plan import Binding
from ..._runtime.program import Program
from ..compiled_kernel import CompiledKernel
from ..invocation import Invocation, Positions, Strides
from ..modes import Mode

LAUNCH = "adbridge_launch"
"""The op's one static argument, a `BareLaunch`."""


def op_for(program: Program) -> Op:
    """It has no name in the registry, as no saved program could find it again."""
    owner, inputs = program.owner, program.roles.inputs

    def results(*_: Any, **static: Any) -> tuple[Spec, ...]:
        return tuple(_specs(program, static[LAUNCH], program.roles.outputs))

    signature = Signature(dict.fromkeys(inputs, REQUIRED), {LAUNCH: REQUIRED}, ("out",))
    kernel = _Launched(
        owner, program.source.place, ResultSpecs(owner, results), signature, program.checked
    )
    kernel.program = program
    options = Options(owner, __name__, owner, True, "contiguous", DEVICES, False, None)
    return Op(options, kernel, RuleTable(owner, kernel.derived_rules))


def _specs(program: Program, launch: BareLaunch, names: Sequence[str]) -> list[Spec]:
    """An output that is a null pointer is an empty result."""
    triples = zip(program.args, launch.specs, launch.types.args, strict=True)
    specs = {arg.name: Spec(0, dtype) if x is None else x for arg, x, dtype in triples}
    return [specs[name] for name in names]


@final
class _Launched(CompiledKernel):
    program: Program

    def new_invocation(
        self, inputs: Sequence[Spec | None], static: Mapping[str, Any], strides: Strides
    ) -> Invocation:
        program, bare = self.program, static[LAUNCH]
        pairs = [*zip(program.args, bare.specs, strict=True)]
        numbers = {arg.name: x for arg, x in pairs if not isinstance(x, Spec | None)}
        outputs = _specs(program, bare, program.roles.outputs)
        made = _WithNulls(program, bare.types, bare.launch, inputs, outputs, numbers)
        made.nulls = {at for at, (_, x) in enumerate(pairs) if x is None}
        return made


class _WithNulls(Invocation):
    nulls: set[int]

    def unread_inputs(self, active: Sequence[bool]) -> Mask:
        """Its arguments may be one buffer, which the summary does not know."""
        return (False,) * len(active)

    def _bindings(self, mode: Mode, positions: Positions) -> list[Binding]:
        count, found = len(self.program.args), super()._bindings(mode, positions)
        return [Binding() if slot % count in self.nulls else x for slot, x in enumerate(found)]
