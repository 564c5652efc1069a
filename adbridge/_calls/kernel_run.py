"""Running a forward on arrays of known shapes. All that those settle is worked out once."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any

from .._base.errors import RuleError
from .._base.flat import flat_function, listed, numbered
from .._base.masks import mask_of
from .._base.memory import for_kernel, read_only
from .._base.spec import Array, Spec, spec_of
from .call import Runner
from .results import Buffers, as_list, blame, checked, fits
from .rule import Rule
from .rule_call import RuleCall


def run_batch(call: RuleCall, inputs: Sequence[Array], outputs: Sequence[Array]) -> bool:
    """By the op's batching rule, or else by its implementation. False if neither can."""
    rule = call.rules.find("batching")
    if rule is None:
        return call.source.run_batch(call, inputs, outputs)
    specs = [spec_of(y) for y in outputs]
    KernelRun(call, rule, "batching rule", specs).run(inputs, Buffers(lambda i, _: outputs[i]))
    return True


class KernelRun:
    """`kernel` has the forward's parameters."""

    def __init__(self, call: RuleCall, kernel: Rule, role: str, specs: Sequence[Spec]) -> None:
        self.call, self.role, self.specs, self.outputs = call, role, specs, call.layout.outputs
        constants = numbered("spec", specs) | {
            "self": self,
            "op": call.op,
            "invoke": kernel.signature.caller(kernel.function, call.static),
            "lend": for_kernel if call.op.strides == "contiguous" else read_only,
            "as_list": as_list,
            "fits": fits,
        }
        self.run: Runner = flat_function("run(inputs, buffers)", self._lines(kernel), constants)

    def _lines(self, kernel: Rule) -> Iterator[str]:
        given, outputs = range(len(self.call.input_names)), range(self.outputs)
        results, is_passed_in = range(len(self.specs)), "out" in kernel.signature.buffers
        for i in results[0 if is_passed_in else self.outputs :]:
            yield f"y{i} = buffers.new({i}, spec{i}, op.zeroed)"
        lent = [f"lend(inputs[{i}])" for i in given]
        yield "try:"
        yield f"    returned = {self.call.source_of_call(lent, [f'y{i}' for i in results], kernel)}"
        yield from ("except Exception as error:", "    self._blame(error)", "    raise")
        if is_passed_in:
            yield "if returned is not None:"
            yield f"    self._require_own(as_list(returned), [{listed('y{0}', outputs)}])"
        else:
            yield "returned = as_list(returned)"
            yield f"if len(returned) != {self.outputs}: raise self._miscount(returned)"
            for i in outputs:
                yield f"if not fits(returned[{i}], spec{i}, inputs[0]):"
                yield f"    returned[{i}] = self._checked(returned, {i}, inputs[0])"
                yield f"y{i} = buffers.take({i}, spec{i}, returned, {i})"
        yield f"return [{listed('y{0}', results)}]"

    def _blame(self, error: Exception) -> None:
        who = f"the {self.role} of {self.call.op.name}"
        blame(error, who, self.call.input_names, "Work on a copy.")

    def _checked(self, returned: Sequence[Any], index: int, like: Array) -> Array:
        if not all(mask_of(returned)):
            raise self._miscount(returned)
        name = self.call.result_names[index]
        what = f"{self.call.op.name}: the {self.role}'s result '{name}', by out=,"
        return checked(returned[index], self.specs[index], like, what)

    def _require_own(self, returned: Sequence[Array], outputs: Sequence[Array]) -> None:
        if [*map(id, returned)] not in ([*map(id, outputs)], [id(None)]):
            raise RuleError(
                f"{self.call.op.name}: the {self.role} takes `out` but returned something else. "
                "Write with `out[...] = ...` and return nothing, or drop the `out` parameter."
            )

    def _miscount(self, returned: Sequence[Array]) -> RuleError:
        return RuleError(
            f"{self.call.op.name}: the {self.role} returned {sum(mask_of(returned))} results, but "
            f"out= declares {self.outputs}. Return them all, or write them to a parameter named "
            "`out`."
        )
