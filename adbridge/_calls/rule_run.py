"""One run of a pullback or a pushforward: it hands out duals and collects the derivatives."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from types import ModuleType
from typing import Any

from .._base.dual import GradDual, TangentDual
from .._base.errors import RuleError
from .._base.flat import flat_function, listed, numbered
from .._base.memory import for_kernel, namespace, read_only
from .._base.spec import Array, Spec, is_inexact
from .activity import Activity
from .call import Runner
from .results import Buffers, as_list, blame, checked, fits
from .rule_call import RuleCall

_HELPERS = {"as_list": as_list, "fits": fits}


class PreparedRule:
    """What all runs of a rule on arrays of the same shapes have in common."""

    def __init__(self, base: RuleCall, activity: Activity, specs: Sequence[Spec]) -> None:
        self.base, self.activity, self.specs = base, activity, specs
        self.names = [*base.input_names, *base.result_names]
        self.rule = rule = base.rule(activity.kind)
        self.lend = for_kernel if base.op.strides == "contiguous" else read_only
        self.readable = [
            *(rule.reads_input(i) for i, present in enumerate(base.layout.present) if present),
            *(rule.reads_value(name.partition("[")[0]) for name in base.result_names),
        ]
        self.value_at = {i: at for i, at in activity.value_at.items() if self.readable[i]}
        constants = numbered("spec", specs) | {
            "self": self,
            "RuleRun": RuleRun,
            "dual": GradDual if activity.kind == "pullback" else TangentDual,
            "invoke": rule.signature.caller(rule.function, base.static),
        }
        self.run: Runner = flat_function("run(args, buffers)", self._lines(), constants | _HELPERS)

    def _lines(self) -> Iterator[str]:
        activity, count = self.activity, self.activity.input_count
        duals = [f"dual(run, {i}, spec{i}, {x})" for i, x in enumerate(activity.is_active)]
        yield from ("run = RuleRun(self, args, buffers)", "try:")
        yield f"    returned = {self.base.source_of_call(duals[:count], duals[count:], self.rule)}"
        yield from ("except Exception as error:", "    run.blame(error)", "    raise")
        yield "returned, used = as_list(returned), run.derivatives"
        unused = " and ".join(f"{i} not in used" for i in activity.targets)
        places = {i: at for at, i in enumerate(activity.returned) if i in activity.result_at}
        if places.keys() == activity.result_at.keys():  # what most rules that return do
            tests = (f" and fits(returned[{at}], spec{i}, args[0])" for i, at in places.items())
            yield f"if len(returned) == {len(activity.returned)} and {unused}{''.join(tests)}:"
            taken = (
                f"buffers.take({activity.result_at[i]}, spec{i}, returned, {at})"
                for i, at in places.items()
            )
            yield f"    return [{', '.join(taken)}]"
        yield "if len(returned) != 1 or returned[0] is not None: run.collect(returned)"
        yield f"elif {unused}: run.refuse_silence()"
        yield f"return [{listed('run.derivative({0})', activity.result_at)}]"


class RuleRun:
    """`Activity` numbers the arrays. None is copied, zeroed or recomputed until the rule asks."""

    __slots__ = ("activity", "args", "base", "buffers", "derivatives", "prepared", "values")

    def __init__(self, prepared: PreparedRule, args: Sequence[Array], buffers: Buffers) -> None:
        self.prepared = prepared
        self.activity = prepared.activity
        self.base = prepared.base
        self.args = args
        self.buffers = buffers
        self.values: dict[int, Array] = {}
        self.derivatives: dict[int, Array] = {}

    @property
    def xp(self) -> ModuleType:
        return namespace(self.args[0])

    def blame(self, error: Exception) -> None:
        lent = ["every .value", *(self._name(i) for i in self.activity.seed_at)]
        cure = "Work on a copy; to overwrite out.grad, say @op.pullback(consumes=True)."
        blame(error, self._who(), lent, cure)

    def value(self, index: int) -> Array:
        found = self.values.get(index)
        if found is None:
            prepared = self.prepared
            at = prepared.value_at.get(index)
            found = prepared.lend(self._recompute(index) if at is None else self.args[at])
            self.values[index] = found
        return found

    def _recompute(self, index: int) -> Array:
        activity, count = self.activity, self.activity.input_count
        name = self.prepared.names[index]
        if not self.prepared.readable[index]:
            raise RuleError(
                f"{self._who()} read {name}.value, which its reads= leaves out. Add it there."
            )
        if not all(activity.saved_inputs):
            raise RuleError(
                f"{self._who()} read {name}.value, which was not kept: either the reads= of the "
                "op's pullback leaves it out, or the op was transposed and is not linear in it."
            )
        results = self.base.run(self.args[:count], Buffers.plain(self.xp))
        self.values.update(enumerate(map(read_only, results), count))
        return results[index - count]

    def derivative(self, index: int) -> Array:
        found = self.derivatives.get(index)
        if found is not None:
            return found
        activity, prepared = self.activity, self.prepared
        if index in activity.seed_at:
            seed = self.args[activity.seed_at[index]]
            found = seed.copy(order="C") if prepared.rule.consumes else prepared.lend(seed)
        elif index in activity.result_at:
            found = self.buffers.new(activity.result_at[index], prepared.specs[index], True)
        else:
            found = self._scratch(index)
        self.derivatives[index] = found
        return found

    def _scratch(self, index: int) -> Array:
        activity, spec = self.activity, self.prepared.specs[index]
        if index >= activity.input_count + self.base.layout.outputs:
            raise RuleError(
                f"{self._who()} used {self._name(index)}, but residuals have no derivative. "
                "Use their .value."
            )
        # An integer gets float scratch, so that `x.grad += ...` needs no check in the rule.
        dtype = spec.dtype if is_inexact(spec.dtype) else self.args[-1].dtype
        zeros = self.xp.zeros(spec.shape, dtype)
        return (
            zeros if index in activity.targets or self.prepared.rule.consumes else read_only(zeros)
        )

    def assign(self, index: int, array: Array) -> None:
        if index in self.derivatives and array is self.derivatives[index]:
            return  # the store that ends `x.grad += ...`
        if index not in self.activity.targets and not self.prepared.rule.consumes:
            raise RuleError(
                f"{self._who()} assigned to {self._name(index)}, which it is given to read. "
                "Use a local name."
            )
        buffer = self.derivative(index)
        spec = Spec(buffer.shape, buffer.dtype)
        what = f"{self._who()}: the array assigned to {self._name(index)}"
        buffer[...] = checked(array, spec, self.args[0], what, cast=True)

    def collect(self, returned: list[Any]) -> None:
        activity = self.activity
        if len(returned) != (count := len(activity.returned)):
            expected = (
                self.base.parameters if activity.kind == "pullback" else self.base.result_names
            )
            raise RuleError(
                f"{self._who()} returned {len(returned)} values for {count}: "
                f"{', '.join(expected[:count])}. Return a tuple with one for each, "
                "and None where there is no derivative."
            )
        for position, index in enumerate(activity.returned):
            if index is None:
                continue
            if index in self.derivatives:
                if returned[position] is not self.derivatives[index]:
                    raise RuleError(
                        f"{self._who()} used {self._name(index)} and also returned something "
                        "else for it. Accumulate into it or return a derivative, not both."
                    )
            elif returned[position] is not None and index in activity.result_at:
                spec = self.prepared.specs[index]
                if not fits(returned[position], spec, self.args[0]):
                    what = f"{self._who()}: what it returned for {self._name(index)}"
                    returned[position] = checked(returned[position], spec, self.args[0], what)
                self.derivatives[index] = self.buffers.take(
                    activity.result_at[index], spec, returned, position
                )

    def refuse_silence(self) -> None:
        activity = self.activity
        if all(
            any(self.prepared.specs[i].size for i in side)
            for side in (activity.seed_at, activity.result_at)
        ):
            name = self._name(next(iter(activity.result_at)))
            raise RuleError(
                f"{self._who()} neither wrote nor returned a derivative. Use `{name} += ...`, or "
                f"return it. Where it is zero, say `{name}[...] = 0`."
            )

    def _name(self, index: int) -> str:
        attribute = "grad" if self.activity.kind == "pullback" else "tangent"
        return f"{self.prepared.names[index]}.{attribute}"

    def _who(self) -> str:
        return f"the {self.activity.kind} of {self.base.op.name} ({self.prepared.rule.place})"
