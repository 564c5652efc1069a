"""A pullback as a kernel that stands alone, with the source's own names. It is for people."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from ..._abi.jobs import Code, Pullback
from ..intrinsics.guards import SLOT
from ..ir.nodes import Instruction
from ..kernel.nodes import Kernel, walk
from ..thread import Thread
from .backend import array_type
from .printer.statements import Printer, indented, unit
from .printer.syntax import Expression, call, cast

_WIDTH = 100


def emit(thread: Thread, kernel: Kernel, code: Code, name: str) -> Pullback:
    thread.stages.begin("print")
    printer = _Printer(thread, kernel)
    name = printer.name(f"{name}_pullback")
    names, declared = printer.arguments()
    start = [*printer.shared_variables()]
    if has_dynamic_shared := any(line.startswith("extern") for line in start):
        declared.append("int shared_bytes")
    declared += ["bool is_first_launch"] * thread.guards.runs_twice
    if code.footprint.allocations:
        declared += ["char* scratch", "size_t scratch_bytes"]
        start.append("Scratch storage(scratch, scratch_bytes);")
    head = [f'extern "C" __global__ void {name}(']
    for one in (f"{text}, " for text in declared):
        head += ["    "] * (len(head[-1] + one) > _WIDTH)
        head[-1] += one
    head = [*(line.rstrip() for line in head[:-1]), head[-1][:-2] + ") {"]
    text = unit(printer, [*head, *indented([*start, *printer.body()]), "}"])
    return Pullback(text, name, names, has_dynamic_shared, thread.needs_its_block, code)


class _Printer(Printer):
    def _with_shadow(self, position: int) -> list[str]:
        """The parameter, and its shadow if it has one."""
        names = self.kernel.parameter_names[position :: len(self.kernel.parameter_names) // 2]
        return names[: 1 + self.thread.activity.is_active[position]]

    def arguments(self) -> tuple[dict[int, str], list[str]]:
        """Each one's name by its slot, and the declarations."""
        instance, names, declared = self.thread.instance, {}, []
        for at, arg in enumerate(instance.args):
            kind = array_type(self.thread, self, at) + "*" * arg.is_array
            label, qualifier = arg.declared.name, "const " * (arg.is_array and not arg.is_output)
            for number, value in enumerate(self._with_shadow(at)):
                declared.append(self.parameter(value, label, qualifier + kind))
                label = names[instance.slots.slot(number, at)] = self.values[value].text
                label, qualifier = f"d_{label}", ""
        return names, declared

    def shared_variables(self) -> Iterator[str]:
        """A shadow is a sum, so it starts as zeros."""
        cleared, used = [], {name for node in walk(self.kernel.body) for name in node.uses}
        for at, variable in enumerate(self.thread.shared, len(self.thread.instance.args)):
            kind = self.element_type(*(values := self._with_shadow(at)))
            if used.isdisjoint(values):
                continue
            if variable.bytes is None:
                yield "extern __shared__ __align__(16) char shared_memory[];"
            for value, prefix in zip(values, ("", "d_"), strict=False):
                if variable.bytes is None:
                    start = f"(shared_memory{' + shared_bytes' * bool(prefix)})"
                    declared = self.parameter(value, prefix + variable.name, f"{kind}*")
                    yield f"{declared} = ({kind}*){start if prefix else start[1:-1]};"
                else:
                    declared = self.array(value, prefix + variable.name, kind, variable.bytes)
                    yield f"__shared__ {declared}"
            size = "shared_bytes" if variable.bytes is None else f"sizeof {self.values[values[-1]]}"
            cleared += [f"clear({self.values[value]}, {size});" for value in values[1:]]
        yield from [*cleared, "__syncthreads();"] if cleared else ()

    def call(self, x: Instruction, given: Sequence[Expression]) -> Expression:
        if x.callee == SLOT:
            return Expression("is_first_launch", "bool")
        if x.callee != "malloc":
            return super().call(x, given)
        self.kernel.labels.setdefault(x.name, "tape")
        return cast(call("storage.allocate", "char*", given[0]), f"{self.element_type(x.name)}*")
