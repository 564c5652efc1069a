"""Makes Dynamo compile again when a static value changes.

Its own guards compare functions by their code alone, take -0.0 for 0.0, and take a NumPy scalar for
a tensor whose value may vary. A graph that kept the first value would then be silently wrong.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from torch._dynamo.comptime import comptime
from torch._dynamo.guards import install_guard
from torch._dynamo.source import NumpyTensorSource
from torch._dynamo.variables import NumpyNdarrayVariable

from adbridge import ArgumentError
from adbridge.adapter import static_key


def pin(value: Any) -> None:
    """Call this in traced code."""
    comptime(_guard)


def _guard(context: Any) -> None:
    """Dynamo runs this while it traces `pin`."""
    variable = context.get_local("value")._i_will_not_complain_if_bc_breaks_VariableTracker()
    sources = [variable.source]
    if variable.source is None and isinstance(variable, NumpyNdarrayVariable):
        sources = [*_inputs(variable.as_proxy().node)]
    for source in filter(None, sources):
        original = source.base if isinstance(source, NumpyTensorSource) else source
        install_guard(original.make_guard(_same_static_value))


def _inputs(node: Any) -> Iterator[Any]:
    """The sources of what the traced code computed this node from."""
    if node.op == "placeholder":
        yield node.meta["grapharg"].source
    for earlier in node.all_input_nodes:
        yield from _inputs(earlier)


def _key(value: Any) -> Any:
    try:
        return static_key("", {"": value})
    except ArgumentError:  # an array that a static value was computed from, or a call's mistake
        return type(value), repr(value.tolist() if hasattr(value, "tolist") else value)


def _same_static_value(builder: Any, guard: Any) -> None:
    key, manager = _key(builder.get(guard)), builder.get_guard_manager(guard)
    stack = [guard.user_stack] * (
        "arg2" in manager.add_lambda_guard.__doc__
    )  # it varies by release
    manager.add_lambda_guard(lambda new: _key(new) == key, [f"{guard.name} is static"], *stack)
