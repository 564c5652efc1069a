"""Triton's control flow, and a whole kernel as CUDA C++. All of a block's threads branch alike."""

from __future__ import annotations

import re
from collections import ChainMap
from collections.abc import Callable, Collection, Mapping, Sequence
from functools import partial
from typing import NamedTuple, TypeAlias

from ...._base.errors import CompileError
from ..._abi.dtypes import DTYPES
from ..._abi.jobs import WARP
from . import arithmetic, collectives, movement, ttir
from .arithmetic import Unsupported, c_type, converted, unsigned
from .block import Base, Block, Tensor, Variables, uniform
from .memory import Memory
from .ttir import BasicBlock, Operation, Type

ENTRY = "adbridge_triton"
_HINTS = ("llvm.intr.assume",)
_BARRIERS = "gpu.barrier", "ttg.barrier"
_NAMES = {"tt.elementwise_inline_asm": "inline assembly", "tt.print": "tl.device_print"}
_NAMES |= dict.fromkeys(["tt.int_to_ptr", "tt.ptr_to_int"], "a cast between pointers and integers")
_NAMES |= {f"tt.{name}": f"tl.{name}" for name in ("histogram", "dot_scaled", "map_elementwise")}
_Handler: TypeAlias = Callable[[Operation, Sequence[Tensor]], Sequence[Tensor]]


class Translated(NamedTuple):
    source: str
    threads: int
    written: frozenset[str]


def translate(
    owner: str,
    functions: Mapping[str, Operation],
    types: Mapping[str, str],
    num_warps: int,
    outputs: Collection[str] = (),
    may_overlap: bool = False,
) -> Translated:
    """`types` are as `Function.split` gives them. The `outputs`, and all that the kernel writes,
    are not const. With `may_overlap`, two arguments may be one array."""
    sizes = (kind.size for f in functions.values() for x in f.walk() for kind in x.types)
    threads = min(WARP * num_warps, max([WARP, *sizes]))
    # The first pass only finds out which arrays are read and written.
    trial = _Translator(owner, functions, Block(threads), (), ())
    trial.kernel(types)
    read, written = (trial.with_merged({*x}) for x in (trial.memory.read, trial.memory.written))
    twice = trial.with_merged({name for name, count in trial.memory.written.items() if count > 1})
    changing, revisited = (
        (read | written,) * 2 if may_overlap else (written, read & written | twice)
    )
    final = _Translator(owner, functions, Block(threads), changing, revisited)
    final.kernel(types)
    declared = (
        "const " * (name not in {*written, *outputs})
        + f"{DTYPES[kind.lstrip('*')].cuda}{'*' * (kind[0] == '*')} p{i}"
        for i, (name, kind) in enumerate(types.items())
    )
    head = f"__global__ void {ENTRY}({', '.join(declared)}) {{\nconst unsigned t = threadIdx.x;"
    lines = [head, *final.block.shared_declarations(), *final.block.lines, "}"]
    return Translated("\n".join(lines), threads, frozenset(written))


class _Translator:
    def __init__(
        self,
        owner: str,
        functions: Mapping[str, Operation],
        block: Block,
        changing: Collection[str],
        revisited: Collection[str],
    ) -> None:
        self._owner, self._functions, self.block = owner, functions, block
        self.memory = memory = Memory(block, changing, revisited)
        self._values: ChainMap[str, Tensor] = ChainMap()
        self._merged: list[frozenset[str]] = []
        self._handlers: dict[str, _Handler] = {
            **{name: partial(f, block) for name, f in movement.OPERATIONS.items()},
            **{"tt.addptr": memory.addptr, "tt.load": memory.load, "tt.store": memory.store},
            **{"tt.atomic_rmw": memory.atomic, "tt.atomic_cas": memory.atomic},
            **{"scf.if": self._if, "scf.for": self._for, "scf.while": self._while},
            "tt.call": self._call,
            "tt.assert": self._assert,
            "tt.dot": partial(collectives.dot, block),
            "tt.reduce": lambda x, given: collectives.reduce(
                block, x, given, self._combine(x, given)
            ),
            "tt.scan": lambda x, given: collectives.scan(block, x, given, self._combine(x, given)),
        }

    def with_merged(self, arrays: set[str]) -> set[str]:
        """These, and all that share a pointer with one."""
        more = arrays.union(*(group for group in self._merged if group & arrays))
        return arrays if more == arrays else self.with_merged(more)

    def kernel(self, types: Mapping[str, str]) -> None:
        def argument(number: int, name: str) -> Tensor:
            scalar = DTYPES[types[name].lstrip("*")]
            element = getattr(scalar, "suffix", "i1" if scalar.name == "bool" else scalar.llvm)
            if types[name][0] != "*":
                return self.block.lazy(Type((), element), lambda _: f"({c_type(element)})p{number}")
            variable = self.block.let("auto", f"({scalar.cuda}*)p{number}")
            base = Base(variable, scalar.name, frozenset([name]))
            return uniform(Type((), f"!tt.ptr<{element}>"), "0", base)

        self._function(
            next(iter(self._functions.values())), [*map(argument, range(len(types)), types)]
        )

    def _variables(self) -> Variables:
        return Variables(self.block, self._merged.append)

    def _run(self, code: BasicBlock, arguments: Sequence[Tensor] = ()) -> list[Tensor]:
        """All but its terminator. Gives that one's operands."""
        self._values.update(zip(code.arguments, arguments, strict=True))
        for x in code.operations:
            given = [self._values[name] for name in x.operands]
            if x.name.endswith((".yield", ".return", ".condition", ".br", ".cond_br")):
                return given
            self.block.place = x.place or self.block.place
            try:
                self._values.update(zip(x.results, self._results(x, given), strict=True))
            except Unsupported as refusal:
                place = "{}:{}: ".format(*self.block.place) if self.block.place else ""
                raise CompileError(
                    f"{self._owner}: {place}{_NAMES.get(str(refusal), refusal)} is not supported. "
                    "docs/triton.md lists what is."
                ) from None
        return []

    def _results(self, x: Operation, given: Sequence[Tensor]) -> Sequence[Tensor]:
        block = self.block
        for kind in x.types:
            c_type(kind.element)
        if x.name in self._handlers:
            return self._handlers[x.name](x, given)
        if x.name in _BARRIERS:
            block.barrier()
        if x.name in (*_HINTS, *_BARRIERS):
            return []
        if x.name in _NAMES or len(x.results) != 1:
            raise Unsupported(x.name)
        if x.name in ("arith.constant", "ub.poison"):
            value = arithmetic.constant(x) if x.name == "arith.constant" else "0"
            return [uniform(x.types[0], value)]
        if x.name in ("tt.get_program_id", "tt.get_num_programs"):
            register = "blockIdx" if x.name.endswith("id") else "gridDim"
            return [block.lazy(x.types[0], lambda _: f"{register}.{x.keyword}")]
        if x.name == "tt.bitcast" and given[0].base:
            return [self.memory.cast(x, given[0])]
        elements = [y.element for y in given]
        arithmetic.expression(x, ["0"] * len(given), elements)  # to refuse it now, and not lazily

        def at(index: str) -> str:
            return arithmetic.expression(x, [block.get(y, index) for y in given], elements)

        return [block.lazy(x.types[0], at, given, self._chosen_base(given))]

    def _chosen_base(self, given: Sequence[Tensor]) -> Base | None:
        """For a `select` between pointers."""
        one, other = given[-2:][0].base, given[-1].base
        if not (one and other) or one == other:
            return other
        if given[0].type.shape:
            raise Unsupported("tl.where between tensors of pointers into different arrays")
        chosen = f"{self.block.get(given[0])} ? {one.variable} : {other.variable}"
        return Base(self.block.let("auto", chosen), one.dtype, one.arrays | other.arrays)

    def _combine(self, x: Operation, given: Sequence[Tensor]) -> collectives.Combine:
        def combine(values: Sequence[str]) -> list[str]:
            self._values = self._values.new_child()
            kinds = (Type((), y.element) for y in [*given, *given])
            copies = (self.block.let("auto", value) for value in values)
            operands = [*map(uniform, kinds, copies)]
            found = self._function(x, operands)
            self._values = self._values.parents
            return [*map(self.block.get, found)]

        return combine

    def _assert(self, x: Operation, given: Sequence[Tensor]) -> list[Tensor]:
        (holds,), message = given, re.search(r'"(.*?)(?<!\\)"', x.text)
        text = re.sub(r"[^\w ,.:;<>=!+*/()-]", "_", message[1] if message else "", flags=re.ASCII)
        with self.block.each(holds.type.size, once=True) as index:
            test = self.block.get(holds, index)
            self.block.write(f'ADBRIDGE_ASSERT("{text or "tl.device_assert"}", {test});')
        return []

    def _call(self, x: Operation, given: Sequence[Tensor]) -> list[Tensor]:
        outside, self._values = self._values, ChainMap()
        found = self._function(self._functions[ttir.symbol(x)], given)
        self._values = outside
        return found

    def _function(self, x: Operation, given: Sequence[Tensor]) -> list[Tensor]:
        """An early return makes several basic blocks, with no cycle. Each path is written out."""
        first, *others = x.regions[0]
        if not others:
            return self._run(first, given)
        block, results, labelled = self.block, self._variables(), {b.label: b for b in others}

        def follow(code: BasicBlock, arguments: Sequence[Tensor]) -> None:
            passed, last = self._run(code, arguments), code.operations[-1]
            targets = re.findall(r"(\^\w+)(\([^)]*\))?", last.text)
            heads = [f"if ({block.get(passed[0])})", "else"] if len(targets) == 2 else [""]
            for head, (label, names) in zip(heads, targets, strict=False):
                with block.within(head):
                    follow(labelled[label], [self._values[name] for name in ttir.names_in(names)])
            if not targets:
                results.assign(passed)

        follow(first, given)
        return results.read()

    def _if(self, x: Operation, given: Sequence[Tensor]) -> list[Tensor]:
        results, heads = self._variables(), [f"if ({self.block.get(given[0])})", "else"]
        for head, (code,) in zip(heads, x.regions, strict=False):
            with self.block.within(head):
                results.assign(self._run(code))
        return results.read()

    def _while(self, x: Operation, given: Sequence[Tensor]) -> list[Tensor]:
        ((test,), (body,)), carried, results = x.regions, self._variables(), self._variables()
        carried.assign(given)
        with self.block.within("while (true)"):
            goes_on, *passed = self._run(test, carried.read())
            results.assign(passed)
            self.block.write(f"if (!{self.block.get(goes_on)}) break;")
            carried.assign(self._run(body, results.read()))
        return results.read()

    def _for(self, x: Operation, given: Sequence[Tensor]) -> list[Tensor]:
        """A tensor that only gains a scalar in each iteration, as pointers do, stays lazy. The loop
        then carries the sum of those."""
        block, ((body,),), starts = self.block, x.regions, given[3:]
        (first, end, step), counter, element = (
            map(block.get, given[:3]),
            block.name(),
            given[0].element,
        )
        steps = {at: name for at in range(len(starts)) if (name := _step(body, at))}
        gained = {at: block.variable("i64") for at in steps}
        carried = self._variables()
        carried.assign([y for at, y in enumerate(starts) if at not in steps])

        def current() -> list[Tensor]:
            others = iter(carried.read())
            return [
                _shifted(block, y, gained[at]) if at in steps else next(others)
                for at, y in enumerate(starts)
            ]

        view = unsigned if x.text.startswith(" unsigned") else lambda name, _: name
        test = f"{view(counter, element)} < {view(end, element)}"
        with block.within(
            f"for ({c_type(element)} {counter} = {first}; {test}; {counter} += {step})"
        ):
            passed = self._run(body, [block.lazy(given[0].type, lambda _: counter), *current()])
            carried.assign([y for at, y in enumerate(passed) if at not in steps])
            for at, name in steps.items():
                block.write(f"{gained[at]} += {block.get(self._values[name])};")
        return current()


def _step(body: BasicBlock, at: int) -> str | None:
    """The tensor of like elements that each iteration adds to this carried one, if it does only
    that."""
    new = body.operations[-1].definitions[at]
    if not new or new.name not in ("tt.addptr", "arith.addi") or not new.types[0].shape:
        return None
    is_uniform = new.definitions[1] and new.definitions[1].name in ("tt.splat", "arith.constant")
    return new.operands[1] if is_uniform and new.operands[0] == body.arguments[1 + at] else None


def _shifted(block: Block, start: Tensor, gained: str) -> Tensor:
    now = block.let("long long", gained)

    def at(index: str) -> str:
        total = f"{block.get(start, index)} + {now}"
        return total if start.base else converted(total, start.element)

    return block.lazy(start.type, at, [start], start.base)
