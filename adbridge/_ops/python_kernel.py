"""`adbridge.op`: an op whose forward is a Python function of NumPy or CuPy arrays."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any, final

from .._base.errors import RuleError
from .._calls.derivative import derivative_op_call
from .._calls.rule import Kind, Rule
from .._calls.rule_call import RuleCall
from .._frameworks.dispatch import kernel_adapter
from .declaration import Declaration
from .engine_rules import derived_rule, traceable
from .implementation import Implementation
from .op import Op, document
from .options import DEVICES


@final
class PythonKernel(Implementation):
    def __init__(self, kernel: Rule, declaration: Declaration) -> None:
        super().__init__(kernel, declaration.result_specs, kernel.signature)
        self.derives = declaration.derive

    def derive_rule(self, call: RuleCall, kind: Kind) -> Rule:
        tape = kernel_adapter().engine()
        assert tape is not None
        derivative = traceable(derivative_op_call(call, kind), tape)
        return derived_rule(call, kind, lambda args: derivative(*args), "the tape")


def op(
    function: None = None,
    /,
    *,
    out: Callable[..., Any] | None = None,
    saved: Callable[..., Any] | None = None,
    zeroed: bool = True,
    strides: str = "contiguous",
    devices: Iterable[str] = DEVICES,
    batched: bool | Iterable[str] = False,
    derive: bool = False,
    name: str | None = None,
    override: bool = False,
    samples: Callable[[], Iterable[Any]] | None = None,
) -> Callable[[Callable[..., Any]], Op]:
    """Make a NumPy/CuPy kernel an op of PyTorch, JAX and the tape. See docs/rules.md."""
    if function is not None or out is None:
        raise RuleError(
            "adbridge.op needs the result's shape and dtype, as in @adbridge.op(out=lambda x: x)."
        )

    def make(kernel: Callable[..., Any]) -> Op:
        inner = getattr(kernel, "func", kernel)  # a functools.partial has no name of its own
        module = getattr(inner, "__module__", None) or "__main__"
        qualname = getattr(inner, "__qualname__", type(inner).__name__)
        forward = Rule.of(kernel, name or qualname)
        declaration = Declaration(
            module,
            qualname,
            out=out,
            saved=saved,
            zeroed=zeroed,
            strides=strides,
            devices=devices,
            batched=batched,
            derive=derive,
            name=name,
            override=override,
            samples=samples,
        )
        made = declaration.make(PythonKernel(forward, declaration))
        document(made, inner.__doc__)
        return made

    return make
