"""An op's implementation: where its forward comes from, and the rules that nobody wrote."""

from __future__ import annotations

from collections.abc import Hashable, Iterable, Mapping, Sequence
from typing import Any
from weakref import WeakValueDictionary

from .._base.signature import Signature
from .._base.spec import Array, DType, Spec
from .._base.static import static_key
from .._calls.call import OpOptions
from .._calls.forward import Forward
from .._calls.layout import ResultSpecs
from .._calls.rule import Rule
from .._calls.rule_call import RuleCall, RuleSource
from .._calls.rule_table import RuleTable
from .._frameworks.engine import Guest


class Implementation(RuleSource):
    """The base of `PythonKernel`, `LinearMap`, `ForeignFunction` and `CompiledKernel`.

    It serves one op, and that op's derivative ops. `signature` is how the op is called.
    """

    call_type: type[Forward] = Forward
    nondiff: tuple[str, ...] = ()
    """Float inputs that are declared to have no derivative."""
    guest: Guest | None = None
    """The framework that a foreign function comes from."""

    def __init__(self, kernel: Rule, result_specs: ResultSpecs, signature: Signature) -> None:
        self.kernel, self.result_specs, self.signature = kernel, result_specs, signature
        self._calls: WeakValueDictionary[Hashable, Forward] = WeakValueDictionary()

    def flatten(
        self, args: Sequence[Any], keywords: Mapping[str, Any]
    ) -> tuple[Sequence[Any], Mapping[str, Any]]:
        """For an op that takes containers: their leaves, and their structure as a static value."""
        return args, keywords

    def number_dtype(self, index: int, number: Any, inputs: Sequence[Spec | None]) -> DType | None:
        """For an input that is a Python number, beside these arrays. `None` is the usual float."""
        return None

    def specialise(
        self,
        op: OpOptions,
        rules: RuleTable,
        inputs: Sequence[Spec | None],
        static: Mapping[str, Any],
    ) -> RuleCall:
        """The call for inputs like these. It raises if they do not fit."""
        key = static_key(op.name, static)
        layout, _ = self.result_specs(inputs, static)
        names = self.signature.names(len(inputs))
        new = self.call_type(op, static, layout, names, rules, self)
        call = self._calls.setdefault((key, layout), new)
        call.rows([x for x in inputs if x is not None])  # a wrong batched= shows at once
        return call

    def keyword_defaults(self) -> Mapping[str, Any]:
        """For `help`: what it supplies for keywords that a call leaves out."""
        return {}

    def reduce(self) -> tuple[Any, ...] | None:
        """How pickle makes the op again. `None` stores it by reference."""
        return None

    def check_kernel(self, call: RuleCall, arrays: Sequence[Array]) -> None:
        """For `check_op`: raise if the kernel itself misbehaves on this call."""

    def describe(self, call: RuleCall, inputs: Sequence[Spec]) -> Iterable[str]:
        """For `explain`: more lines on how the call would run on the CPU."""
        return ()

    def copies(self, call: RuleCall) -> Iterable[str]:
        """For `explain`: what the implementation itself copies, and why."""
        return ()
