"""One run of a pullback or a pushforward: it hands out duals and collects the derivatives."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import repeat
from types import ModuleType
from typing import TYPE_CHECKING, Any

from ._call import spread
from ._dual import Dual, GradDual, TangentDual
from ._errors import RuleError
from ._memory import for_kernel, namespace, read_only
from ._results import Buffers, as_list, blame, checked, fits
from ._spec import Array, Spec, is_inexact

if TYPE_CHECKING:
    from ._derivative import Derivative


class PreparedRule:
    """What all runs of a rule on arrays of the same shapes have in common."""

    def __init__(self, call: Derivative, specs: Sequence[Spec]) -> None:
        base = call.base
        self.call, self.specs = call, specs
        self.rule = rule = base.rule(call.kind)
        self.invoke = rule.signature.caller(rule.function, base.static)
        self.dual = GradDual if call.kind == "pullback" else TangentDual
        self.indices = range(len(specs))
        self.lend = for_kernel if call.op._contiguous else read_only
        self.present = None if all(base.layout.present) else base.layout.present
        self.readable = [
            *(rule.reads_input(i) for i, present in enumerate(base.layout.present) if present),
            *(rule.reads_value(name.partition("[")[0]) for name in base.result_names),
        ]

    def run(self, args: Sequence[Array], buffers: Buffers) -> list[Array]:
        call, run = self.call, RuleRun(self, args, buffers)
        duals: list[Dual] = [*map(self.dual, repeat(run), self.indices, self.specs, call.active)]
        inputs = duals[: len(call.held)]
        named = call.base.pack_buffers(duals[len(inputs) :], self.rule.signature.buffers)
        try:
            returned = as_list(
                self.invoke(*(spread(inputs, self.present) if self.present else inputs), **named)
            )
        except Exception as error:
            run.blame(error)
            raise
        if len(returned) != 1 or returned[0] is not None:
            run.collect(returned)
        elif run.derivatives.keys().isdisjoint(call.targets):
            run.refuse_silence()
        return [*map(run.derivative, call.result_at)]


class RuleRun:
    """Arrays are numbered as the base call's inputs, then its results.

    A *seed* is a derivative that the rule is given; a *target* is one that it computes.
    Nothing is copied, zeroed or recomputed until the rule asks for it.
    """

    __slots__ = ("args", "buffers", "call", "derivatives", "prepared", "values")

    def __init__(self, prepared: PreparedRule, args: Sequence[Array], buffers: Buffers) -> None:
        self.prepared = prepared
        self.call = prepared.call
        self.args = args
        self.buffers = buffers
        self.values: dict[int, Array] = {}
        self.derivatives: dict[int, Array] = {}

    @property
    def xp(self) -> ModuleType:
        return namespace(self.args[0])

    def blame(self, error: Exception) -> None:
        lent = ["every .value", *(self._name(i) for i in self.call.seed_at)]
        cure = "Work on a copy; to overwrite out.grad, say @op.pullback(consumes=True)."
        blame(error, self._who(), lent, cure)

    def value(self, index: int) -> Array:
        if index not in self.values:
            at, prepared = self.call.value_at.get(index), self.prepared
            if at is not None and prepared.readable[index]:
                self.values[index] = prepared.lend(self.args[at])
            else:
                self.values[index] = prepared.lend(self._recompute(index))
        return self.values[index]

    def _recompute(self, index: int) -> Array:
        call, count = self.call, len(self.call.held)
        name = call.names[index]
        if not self.prepared.readable[index]:
            raise RuleError(
                f"{self._who()} read {name}.value, which its reads= leaves out. Add it there."
            )
        if not all(call.held):
            raise RuleError(
                f"{self._who()} read {name}.value, which was not kept: either the reads= of the "
                "op's pullback leaves it out, or the op was transposed and is not linear in it."
            )
        results = call.base.run(self.args[:count], Buffers.plain(self.xp))
        self.values.update(enumerate(map(read_only, results), count))
        return results[index - count]

    def derivative(self, index: int) -> Array:
        found = self.derivatives.get(index)
        if found is not None:
            return found
        call, prepared = self.call, self.prepared
        if index in call.seed_at:
            seed = self.args[call.seed_at[index]]
            found = seed.copy(order="C") if prepared.rule.consumes else prepared.lend(seed)
        elif index in call.result_at:
            found = self.buffers.new(call.result_at[index], prepared.specs[index], True)
        else:
            found = self._scratch(index)
        self.derivatives[index] = found
        return found

    def _scratch(self, index: int) -> Array:
        call, spec = self.call, self.prepared.specs[index]
        if index >= len(call.held) + call.base.layout.outputs:
            raise RuleError(
                f"{self._who()} used {self._name(index)}, but residuals have no derivative. "
                "Use their .value."
            )
        # An integer gets float scratch, so that `x.grad += ...` needs no check in the rule.
        dtype = spec.dtype if is_inexact(spec.dtype) else self.args[-1].dtype
        zeros = self.xp.zeros(spec.shape, dtype)
        return zeros if index in call.targets or self.prepared.rule.consumes else read_only(zeros)

    def assign(self, index: int, array: Array) -> None:
        if index in self.derivatives and array is self.derivatives[index]:
            return  # the store that ends `x.grad += ...`
        if index not in self.call.targets and not self.prepared.rule.consumes:
            raise RuleError(
                f"{self._who()} assigned to {self._name(index)}, which it is given to read. "
                "Use a local name."
            )
        buffer = self.derivative(index)
        spec = Spec(buffer.shape, buffer.dtype)
        what = f"{self._who()}: the array assigned to {self._name(index)}"
        buffer[...] = checked(array, spec, self.args[0], what, cast=True)

    def collect(self, returned: list[Any]) -> None:
        call = self.call
        if len(returned) != len(call.slots):
            expected = call.base.parameters if call.kind == "pullback" else call.base.result_names
            raise RuleError(
                f"{self._who()} returned {len(returned)} values for {len(call.slots)}: "
                f"{', '.join(expected[: len(call.slots)])}. Return a tuple with one for each, "
                "and None where there is no derivative."
            )
        for position, index in enumerate(call.slots):
            if index is None:
                continue
            if index in self.derivatives:
                if returned[position] is not self.derivatives[index]:
                    raise RuleError(
                        f"{self._who()} used {self._name(index)} and also returned something "
                        "else for it. Accumulate into it or return a derivative, not both."
                    )
            elif returned[position] is not None and index in call.result_at:
                spec = self.prepared.specs[index]
                if not fits(returned[position], spec, self.args[0]):
                    what = f"{self._who()}: what it returned for {self._name(index)}"
                    returned[position] = checked(returned[position], spec, self.args[0], what)
                self.derivatives[index] = self.buffers.take(
                    call.result_at[index], spec, returned, position
                )

    def refuse_silence(self) -> None:
        call = self.call
        if all(
            any(self.prepared.specs[i].size for i in side)
            for side in (call.seed_at, call.result_at)
        ):
            name = self._name(next(iter(call.result_at)))
            raise RuleError(
                f"{self._who()} neither wrote nor returned a derivative. Use `{name} += ...`, or "
                f"return it. Where it is zero, say `{name}[...] = 0`."
            )

    def _name(self, index: int) -> str:
        return f"{self.call.names[index]}.{'grad' if self.call.kind == 'pullback' else 'tangent'}"

    def _who(self) -> str:
        return f"the {self.call.kind} of {self.call.op.name} ({self.prepared.rule.place})"
