"""Running a forward on arrays of known shapes. All that those settle is worked out once."""

from __future__ import annotations

from collections.abc import Sequence

from .._base.errors import RuleError
from .._base.masks import mask_of, spread
from .._base.memory import for_kernel, read_only
from .._base.spec import Array, Spec, spec_of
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
        self.call, self.role, self.specs = call, role, specs
        self.invoke = kernel.signature.caller(kernel.function, call.static)
        self.wanted, self.outputs = kernel.signature.buffers, call.layout.outputs
        self.passed_in = "out" in self.wanted
        self.allocated = range(0 if self.passed_in else self.outputs, len(specs))
        self.lend = for_kernel if call.op.strides == "contiguous" else read_only
        self.present = None if all(call.layout.present) else call.layout.present

    def run(self, inputs: Sequence[Array], buffers: Buffers) -> list[Array]:
        call, specs = self.call, self.specs
        op, results = call.op, [None] * len(specs)
        for i in self.allocated:
            results[i] = buffers.new(i, specs[i], op.zeroed)
        args = [*map(self.lend, inputs)]
        named = call.pack_buffers(results, self.wanted) if self.wanted else {}
        try:
            returned = as_list(
                self.invoke(*(spread(args, self.present) if self.present else args), **named)
            )
        except Exception as error:
            blame(error, f"the {self.role} of {op.name}", call.input_names, "Work on a copy.")
            raise
        if self.passed_in:
            if len(returned) != 1 or returned[0] is not None:
                self._require_own(returned, results[: self.outputs])
            return results
        if len(returned) != self.outputs:
            raise self._miscount(returned)
        for i in range(self.outputs):
            if not fits(returned[i], specs[i], inputs[0]):
                if not all(mask_of(returned)):
                    raise self._miscount(returned)
                what = f"{op.name}: the {self.role}'s result '{call.result_names[i]}', by out=,"
                returned[i] = checked(returned[i], specs[i], inputs[0], what)
            results[i] = buffers.take(i, specs[i], returned, i)
        return results

    def _require_own(self, returned: Sequence[Array], outputs: Sequence[Array]) -> None:
        if [*map(id, returned)] != [*map(id, outputs)]:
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
