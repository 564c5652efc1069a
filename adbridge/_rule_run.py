"""One run of a pullback or a pushforward: it hands out duals and collects the derivatives."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from ._call import mask_of, spread
from ._dual import Dual, GradDual, TangentDual
from ._errors import RuleError
from ._memory import for_kernel, namespace, read_only
from ._results import Buffers, as_list, blame, checked
from ._spec import Array, Spec, is_inexact

if TYPE_CHECKING:
    from ._derivative import Derivative


class RuleRun:
    """Arrays are numbered as the base call's inputs, then its results.

    A *seed* is a derivative that the rule is given; a *target* is one that it computes.
    Nothing is copied, zeroed or recomputed until the rule asks for it.
    """

    def __init__(
        self, call: Derivative, args: Sequence[Array], specs: Sequence[Spec], buffers: Buffers
    ) -> None:
        self.call = call
        self.rule = call.base.rule(call.kind)
        self.args = args
        self.specs = specs
        self.buffers = buffers
        self.xp = namespace(args[0])
        self.values: dict[int, Array] = {}
        self.derivatives: dict[int, Array] = {}

    def run(self) -> list[Array]:
        call, base, signature = self.call, self.call.base, self.rule.signature
        dual = GradDual if call.kind == "pullback" else TangentDual
        duals: list[Dual] = [
            dual(self, i, spec, call.active[i]) for i, spec in enumerate(self.specs)
        ]
        count = len(call.held)
        try:
            returned = as_list(
                signature.invoke(
                    self.rule.function,
                    spread(duals[:count], base.layout.present),
                    base.pack_buffers(duals[count:], signature.buffers),
                    signature.select(base.static),
                )
            )
        except Exception as error:
            lent = ["every .value", *(self._name(i) for i in call.seed_at)]
            cure = "Work on a copy; to overwrite out.grad, say @op.pullback(consumes=True)."
            blame(error, self._who(), lent, cure)
            raise
        if mask_of(returned) != (False,):
            self._collect(returned)
        elif not any(i in self.derivatives for i in call.targets):
            self._refuse_silence()
        return [self.derivative(i) for i in call.result_at]

    def value(self, index: int) -> Array:
        if index not in self.values:
            self.values[index] = for_kernel(self._find_value(index), self.call.op._contiguous)
        return self.values[index]

    def _find_value(self, index: int) -> Array:
        call, count = self.call, len(self.call.held)
        name = call.names[index]
        if index < count:
            allowed = self.rule.reads_input(call.base.parameters.index(name))
        else:
            allowed = self.rule.reads_value(name.partition("[")[0])
        if not allowed:
            raise RuleError(
                f"{self._who()} read {name}.value, which its reads= leaves out. Add it there."
            )
        if index in call.value_at:
            return self.args[call.value_at[index]]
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
        if found is None:
            found = self.derivatives[index] = self._make_derivative(index)
        return found

    def _make_derivative(self, index: int) -> Array:
        call, spec = self.call, self.specs[index]
        if index in call.seed_at:
            seed = self.args[call.seed_at[index]]
            if self.rule.consumes:
                return seed.copy(order="C")
            return for_kernel(seed, call.op._contiguous)
        if index in call.result_at:
            buffer = self.buffers.allocate(call.result_at[index], spec)
            buffer.fill(0)
            return buffer
        if index >= len(call.held) + call.base.layout.outputs:
            raise RuleError(
                f"{self._who()} used {self._name(index)}, but residuals have no derivative. "
                "Use their .value."
            )
        # An integer gets float scratch, so that `x.grad += ...` needs no check in the rule.
        dtype = spec.dtype if is_inexact(spec.dtype) else self.args[-1].dtype
        zeros = self.xp.zeros(spec.shape, dtype)
        return zeros if index in call.targets or self.rule.consumes else read_only(zeros)

    def assign(self, index: int, array: Array) -> None:
        if index in self.derivatives and array is self.derivatives[index]:
            return  # the store that ends `x.grad += ...`
        if index not in self.call.targets and not self.rule.consumes:
            raise RuleError(
                f"{self._who()} assigned to {self._name(index)}, which it is given to read. "
                "Use a local name."
            )
        buffer = self.derivative(index)
        spec = Spec(buffer.shape, buffer.dtype)
        what = f"{self._who()}: the array assigned to {self._name(index)}"
        buffer[...] = checked(array, spec, self.args[0], what, cast=True)

    def _collect(self, returned: list[Any]) -> None:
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
                spec = self.specs[index]
                what = f"{self._who()}: what it returned for {self._name(index)}"
                returned[position] = checked(returned[position], spec, self.args[0], what)
                self.derivatives[index] = self.buffers.take(
                    call.result_at[index], spec, returned, position
                )

    def _refuse_silence(self) -> None:
        call = self.call
        if all(any(self.specs[i].size for i in side) for side in (call.seed_at, call.result_at)):
            name = self._name(next(iter(call.result_at)))
            raise RuleError(
                f"{self._who()} neither wrote nor returned a derivative. Use `{name} += ...`, or "
                f"return it. Where it is zero, say `{name}[...] = 0`."
            )

    def _name(self, index: int) -> str:
        return f"{self.call.names[index]}.{'grad' if self.call.kind == 'pullback' else 'tangent'}"

    def _who(self) -> str:
        return f"the {self.call.kind} of {self.call.op.name} ({self.rule.place})"
