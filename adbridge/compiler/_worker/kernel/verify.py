"""What a pass may assume of the kernel IR: each name is defined once, and is used only where it is
visible, with its own type. No instruction jumps."""

from __future__ import annotations

from collections.abc import Iterable

from ..ir.nodes import Instruction, Value
from .nodes import If, Kernel, Region


class InvalidKernel(Exception):
    """A pass has a fault."""


def verify(kernel: Kernel) -> None:
    _Verifier(kernel).region(kernel.body)


class _Verifier:
    def __init__(self, kernel: Kernel) -> None:
        self._visible = dict.fromkeys(kernel.parameter_names, "ptr")
        """Each name's type, in the order of their definitions."""
        self._defined = set(kernel.parameter_names)

    def _define(self, name: str, kind: str) -> None:
        if name in self._defined:
            raise InvalidKernel(f"{name} is defined twice")
        self._defined.add(name)
        self._visible[name] = kind

    def _use(self, values: Iterable[Value]) -> None:
        for kind, name in values:
            if name[:1] == "%" and (found := self._visible.get(name)) != kind:
                raise InvalidKernel(f"{name} is used as {kind}, but is {found or 'not visible'}")

    def _inner(self, region: Region, first: Iterable[Value], last: Iterable[Value]) -> None:
        """It starts by defining the `first` values, and ends by using the `last`."""
        outer = len(self._visible)
        for kind, name in first:
            self._define(name, kind)
        self.region(region)
        self._use(last)
        while len(self._visible) > outer:
            self._visible.popitem()

    def region(self, region: Region) -> None:
        for node in region:
            if isinstance(node, Instruction):
                if node.labels or node.opcode in ("phi", "ret", "unreachable"):
                    raise InvalidKernel(f"a region has LLVM's '{node.opcode}'")
                self._use(node.operands)
                if node.name:
                    self._define(node.name, node.result_type)
                continue
            if isinstance(node, If):
                self._use([Value("i1", node.condition)])
                for side, arm in enumerate(node.regions):
                    self._inner(arm, (), [x.operands[side] for x in node.results])
            else:
                if not (node.count or (node.again and not node.is_reversed)):
                    raise InvalidKernel(f"the loop over {node.index} needs a count")
                self._use([Value("i64", node.count), *(x.operands[0] for x in node.carried)])
                first = [Value("i64", node.index), *(Value(x.type, x.name) for x in node.carried)]
                last = [x.operands[-1] for x in (*node.carried, *node.results)]
                self._inner(node.body, first, [Value("i1", node.again), *last])
            for x in node.results:
                self._define(x.name, x.type)
