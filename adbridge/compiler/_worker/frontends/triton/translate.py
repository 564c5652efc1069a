"""Triton's control flow, and a whole kernel."""

from __future__ import annotations

import re
from collections import ChainMap
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import TypeAlias
from urllib.parse import unquote

from ...._abi.dtypes import DTYPES
from ...._abi.jobs import DeviceSource, Instance, KernelArg, ParsedKernel
from ...._abi.refusals import Refusal
from ...._abi.ttir import STRING, BasicBlock, Operation, Type, names_in
from ...analysis.objects import Objects, accesses
from ...intrinsics.threads import BARRIER
from ...ir.module import Module
from ...kernel import simplify
from ...kernel.lower import lower
from ...kernel.nodes import LABEL, Kernel, zero
from ...stages import Stages
from ...thread import ASSERTION_FAILED, Thread
from . import arithmetic, choices, memory, shapes
from .exchanges import Exchanges
from .library import Helpers, is_in_libdevice
from .writer import FLOATS, Positions, Tensor, Unsupported, Writer, escaped, held_as

_ENTRY = "adbridge_body"
_HINTS = ("llvm.intr.assume",)
_BARRIERS = "gpu.barrier", "ttg.barrier"
_NAMES = {"tt.elementwise_inline_asm": "inline assembly"}
_NAMES |= dict.fromkeys(["tt.int_to_ptr", "tt.ptr_to_int"], "a cast between pointers and integers")
_NAMES |= {f"tt.{name}": f"tl.{name}" for name in ("dot_scaled", "map_elementwise")}
_HOISTED = "tt.splat", *(f"arith.{name}" for name in "constant addi subi muli extsi".split())
_MOST_TRIES = 1 << 16
"""Of a loop that spins on an atomic, where no other program is running."""
_WAITS_IN_VAIN = "it waits for a later program, but programs that take locks run in turn"
_PROGRAM_ID, _PROGRAMS = 3, 9
_REGISTERS = {"tt.get_program_id": _PROGRAM_ID, "tt.get_num_programs": _PROGRAMS}
"""The operands of `THREAD_ID` for their x axes."""
_Handler: TypeAlias = Callable[[Writer, Operation, Sequence[Tensor]], Sequence[Tensor]]
_HANDLERS: dict[str, _Handler] = {**shapes.OPERATIONS}
_HANDLERS |= {f"tt.{f.__name__}": f for f in (memory.addptr, memory.load, memory.store)}
_HANDLERS |= dict.fromkeys(["tt.atomic_rmw", "tt.atomic_cas"], memory.atomic)


def translate(instance: Instance, stages: Stages, keeps_names: bool = False) -> Thread:
    """The thread's function has tiles in it, until they are shared out among the threads."""
    stages.begin("translate")
    translator = _Translator(instance.source, keeps_names, bool(instance.steps))
    kernel = translator.kernel([arg.declared for arg in instance.args])
    thread = Thread(translator.module, _ENTRY, instance, stages)
    lower(kernel, thread.function)
    thread.helpers = translator.helpers.module()
    thread.finish_stage()
    return thread


def find_outputs(parsed: ParsedKernel) -> ParsedKernel:
    """The arrays that it never writes become const."""
    objects = Objects(kernel := _Translator(parsed.source).kernel(parsed.args))
    written = {o for x in kernel for a in accesses(x) if a.writes for o in objects(a.pointer)}
    named = zip(parsed.args, kernel.parameter_names, strict=True)
    args = (replace(arg, const=name not in written) for arg, name in named)
    return replace(parsed, args=tuple(args))


class _Translator:
    def __init__(
        self, source: DeviceSource, keeps_names: bool = False, is_for_derivative: bool = False
    ) -> None:
        assert source.triton
        self._keeps_names, self._is_for_derivative = keeps_names, is_for_derivative
        self.module = Module(f"define void @{_ENTRY}() {{\nstart:\n  ret void\n}}")
        self.helpers, self._positions = Helpers(), Positions(self.module, _ENTRY)
        self._functions = {x.symbol: x for x in source.triton.functions}
        self._kernel = Kernel([], [], self.module.functions[_ENTRY].fresh)
        self._build = self._main = Writer(self._kernel, self._kernel.body)
        self._values: ChainMap[str, Tensor] = ChainMap()
        self._place: tuple[str, int] | None = None
        self._handlers = _HANDLERS | dict.fromkeys(["tt.reduce", "tt.scan"], self._combined)
        self._handlers |= {"scf.if": self._if, "scf.for": self._for, "scf.while": self._while}
        self._handlers |= {"tt.call": self._call, "tt.assert": self._assert}
        self._handlers |= {"tt.print": self._print}
        self._is_serial, self._exchanges = source.triton.is_serial, Exchanges()
        self._ids: dict[int, str] = {}
        """In place of `THREAD_ID`, by its operands, where the programs run in turn."""

    def kernel(self, args: Sequence[KernelArg]) -> Kernel:
        def argument(arg: KernelArg, name: str) -> Tensor:
            scalar = DTYPES[arg.type]
            element = getattr(scalar, "suffix", "i1" if scalar.name == "bool" else scalar.llvm)
            if arg.width:
                return Tensor(Type((), f"!tt.ptr<{element}>"), "0", name)
            number = self._build.typed(scalar.llvm, f"load {scalar.llvm}, ptr {name}")
            return memory.from_memory(self._build, number, Type((), element))

        names = self._kernel.parameter_names = [f"%adbridge_p{i}" for i in range(len(args))]
        values = {arg.name: argument(arg, name) for arg, name in zip(args, names, strict=True)}
        entry = next(iter(self._functions.values()))
        pointees = iter(re.findall(r"!tt\.ptr<\w+>", entry.text))
        given = []
        for arg in (arg for arg in args if arg.parameter >= 0):
            given.append(values[arg.name])
            if arg.into:
                array = values[arg.into]._replace(name=given[-1].name)
                given[-1] = memory.rebased(self._build, array)
            if arg.width or arg.into:
                given[-1] = given[-1]._replace(type=Type((), next(pointees)))
        if self._is_serial:
            sizes = [values[arg.name] for arg in args if arg.parameter < 0 and not arg.width]
            self._in_turn(partial(self._function, entry, given), sizes)
        else:
            self._function(entry, given)
        simplify.remove_dead_code(self._kernel)
        return self._kernel

    def _in_turn(self, program: Callable[[], object], sizes: Sequence[Tensor]) -> None:
        """A loop for each of the grid's `sizes`, around the program."""
        build, axis = self._build, len(sizes) - 1

        def iteration(carried: list[Tensor]) -> tuple[str, list[Tensor], list[Tensor]]:
            (at,), size = carried, sizes[axis].name
            self._ids |= {_PROGRAM_ID + axis: at.name, _PROGRAMS + axis: size}
            if axis:
                self._in_turn(program, sizes[:axis])
            else:
                program()
                build.effect(f"call void @{BARRIER}(i32 1)")
            later = at._replace(name=build.value(f"add nsw {at.value}, 1"))
            return build.value(f"icmp slt {later.value}, {size}"), [later], []

        build.loop([sizes[axis]._replace(name="0")], iteration)

    def _id(self, which: int) -> str:
        return self._ids.get(which) or self._build.thread_id(which)

    def _fresh(self, x: Operation) -> str:
        """Triton names a value after the variable of its statement, and then a number."""
        named = re.fullmatch(r"%([a-zA-Z]\w*?)(_\d+)?", "".join(x.results[:1]), re.ASCII)
        is_labelled = self._keeps_names and named and not x.regions
        return self._kernel.fresh() + (f".{named[1]}{LABEL}" if named and is_labelled else "")

    def _run(self, code: BasicBlock, arguments: Sequence[Tensor] = ()) -> list[Tensor]:
        """All but its terminator. Gives that one's operands."""
        self._values.update(zip(code.arguments, arguments, strict=True))
        for x in code.operations:
            given = [self._values[name] for name in x.operands]
            if x.name.endswith((".yield", ".return", ".condition", ".br", ".cond_br")):
                return given
            self._place = x.place or self._place
            if self._place and self._build is self._main:
                self._build.metadata = self._positions.of(*self._place)
                self._build.fresh = partial(self._fresh, x)
            try:
                results = self._exchanges.raised(self._build, x, given) or self._results(x, given)
                self._exchanges.note(x, given, results)
                self._values.update(zip(x.results, results, strict=True))
            except Unsupported as refusal:
                place = "{}:{}: ".format(*self._place) if self._place else ""
                raise Refusal(
                    f"{place}{_NAMES.get(str(refusal), refusal)} is not supported. "
                    "docs/triton.md lists what is."
                ) from None
        return []

    def _results(self, x: Operation, given: Sequence[Tensor]) -> Sequence[Tensor]:
        build, held = self._build, [*map(held_as, x.types)]
        if self._is_serial and x.is_scalar_integer_atomic:
            return memory.update_alone(build, x, given)
        if x.name in self._handlers:
            return self._handlers[x.name](build, x, given)
        if x.name in _BARRIERS:
            build.effect(f"call void @{BARRIER}(i32 1)")
        if x.name in (*_HINTS, *_BARRIERS):
            return []
        if x.name in _NAMES or len(x.results) != 1:
            raise Unsupported(x.name)
        (kind,) = x.types
        if x.name == "arith.constant":
            return [Tensor(kind, arithmetic.constant(x))]
        if x.name == "ub.poison":
            return [Tensor(kind, zero(held[0]), kind.pointee and "null")]
        if x.name in _REGISTERS:
            return [Tensor(kind, self._id(_REGISTERS[x.name] + "xyz".index(x.keyword)))]
        if x.name == "tt.bitcast" and kind.pointee:
            return [memory.cast(build, x, given[0])]
        if is_in_libdevice(x):
            return [Tensor(kind, self.helpers.call(build, x, given))]
        if not given:
            raise Unsupported(x.name)
        return [Tensor(kind, arithmetic.elementwise(build, x, given), self._chosen_base(given))]

    def _chosen_base(self, given: Sequence[Tensor]) -> str:
        """For a `select` between pointers."""
        one, other = given[-2:][0].base, given[-1].base
        if not (one and other) or one == other:
            return one and other
        if given[0].type.shape:
            raise Unsupported("tl.where between tensors of pointers into different arrays")
        return self._build.value(f"select {given[0].value}, ptr {one}, ptr {other}")

    def _combined(self, build: Writer, x: Operation, given: Sequence[Tensor]) -> list[Tensor]:
        def body(inner: Writer, operands: list[Tensor]) -> list[Tensor]:
            self._build, self._values = inner, self._values.new_child()
            outer = {name: y for name, y in self._values.items() if y.name[0] == "%"}
            own = {n for y in x.walk() for n in y.results}
            own |= {n for y in x.walk() for r in y.regions for b in r for n in b.arguments}
            if any(n in outer.keys() - own for y in x.walk() if y is not x for n in y.operands):
                raise Unsupported("a combining function that uses a value from outside itself")
            found = self._function(x, operands)
            self._build, self._values = build, self._values.parents
            return found

        kinds = [Type((), y.type.element) for y in given]
        is_reduction = self._is_for_derivative and x.name == "tt.reduce"
        chosen = choices.chosen_results(kinds, body) if is_reduction else []
        whole = Type(given[0].type.shape, "i32")
        more = [Tensor(whole, shapes.positions(build, whole.size)) for _ in chosen]
        kinds += [choices.POSITION] * len(chosen)
        helper = partial(self.helpers.define, kinds, choices.with_positions(body, chosen))
        found = shapes.combined(build, x, [*given, *more], helper)
        axis = shapes.sizes_around(whole.shape, int(x.attribute("axis")))
        for at, winners in zip(chosen, found[len(given) :], strict=True):
            found[at] = found[at]._replace(name=choices.element_at(build, given[at], winners, axis))
        return found[: len(given)]

    def _string(self, text: str) -> str:
        name, size = f"@text{len(self.module.globals)}", len(text.encode()) + 1
        self.module.add(f'{name} = private constant [{size} x i8] c"{escaped(text)}\\00"')
        return name

    def _print(self, build: Writer, x: Operation, given: Sequence[Tensor]) -> list[Tensor]:
        """A line for each element, as Triton has them."""
        if build is not self._main:
            raise Unsupported("tl.device_print in a combining function")
        self.module.declare("declare i32 @printf(ptr, ...)")
        quoted = re.findall(STRING, x.text)[0][1:-1].replace("%", "%25").replace("\\\\", "%5C")
        prefix = unquote(quoted.replace("\\", "%")).replace("%", "%%")
        ids = [f"i32 {self._id(_PROGRAM_ID + axis)}" for axis in range(3)]
        signs = x.attribute("isSigned").split(", ")
        lines = [] if given else [(prefix, list[str](), 1)]
        for y, is_signed in zip(given, signs, strict=False):
            indices = [f"i32 {at}" for at in shapes.indices(build, y.type)]
            if y.type.element in FLOATS:
                form, number = "%f", build.cast("fpext", y.value, "double")
            else:
                number = build.cast("sext" if is_signed == "1" else "zext", y.value, "i64")
                form = "0x%llx" if x.attribute("hex") == "true" else "%lld"
            index = f" idx ({', '.join(['%u'] * len(indices))})"
            lines.append((index + prefix + form, [*indices, str(number)], y.type.size))

        def write(text: str, values: Sequence[str]) -> list[Tensor]:
            line = self._string(f"pid (%u, %u, %u){text}\n")
            build.effect(
                f"call i32 (ptr, ...) @printf({', '.join([f'ptr {line}', *ids, *values])})"
            )
            return []

        for text, values, size in lines:
            if size > 1:
                write(text, values)
            else:  # every thread has a scalar, so it counts as the first element of a tile
                (at,) = shapes.indices(build, Type((2,), "i32"))
                build.branch(
                    build.value(f"icmp eq i32 {at}, 0"), partial(write, text, values), list
                )
        return []

    def _assert(self, build: Writer, x: Operation, given: Sequence[Tensor]) -> list[Tensor]:
        if build is not self._main:
            raise Unsupported("tl.device_assert in a combining function")
        message = re.search(r'"(.*?)(?<!\\)"', x.text)
        text = re.sub(r"[^\w ,.:;<>=!+*/()-]", "_", message[1] if message else "", flags=re.ASCII)
        return self._require(given[0].name, f"the assertion `{text or 'tl.device_assert'}` fails")

    def _require(self, condition: str, message: str) -> list[Tensor]:
        build, name = self._main, self._string(message)
        self.module.declare(f"declare void @{ASSERTION_FAILED}(ptr) nounwind")

        def fails() -> list[Tensor]:
            build.effect(f"call void @{ASSERTION_FAILED}(ptr {name})")
            return []

        return build.branch(condition, list, fails)

    def _call(self, build: Writer, x: Operation, given: Sequence[Tensor]) -> list[Tensor]:
        outside, self._values = self._values, ChainMap()
        found = self._function(self._functions[x.symbol], given)
        self._values = outside
        return found

    def _function(self, x: Operation, given: Sequence[Tensor]) -> list[Tensor]:
        """An early return makes several basic blocks, with no cycle. Each path is written out."""
        first, *others = x.regions[0]
        labelled = {code.label: code for code in others}

        def follow(code: BasicBlock, arguments: Sequence[Tensor]) -> list[Tensor]:
            passed = self._run(code, arguments)
            arms = [
                partial(follow, labelled[label], [self._values[n] for n in names_in(names)])
                for label, names in re.findall(r"(\^\w+)(\([^)]*\))?", code.operations[-1].text)
            ]
            if len(arms) == 2:
                return self._build.branch(passed[0].name, *arms)
            return arms[0]() if arms else passed

        return follow(first, given)

    def _if(self, build: Writer, x: Operation, given: Sequence[Tensor]) -> list[Tensor]:
        arms = [partial(self._run, code) for (code,) in x.regions]
        return build.branch(given[0].name, arms[0], arms[1] if arms[1:] else list)

    def _while(self, build: Writer, x: Operation, given: Sequence[Tensor]) -> list[Tensor]:
        """The test comes once before the loop, and then at its end. So a counter can be counted."""
        (test,), (body,) = x.regions

        def iteration(carried: list[Tensor]) -> tuple[str, list[Tensor], list[Tensor]]:
            goes_on, *passed = self._run(test, self._run(body, carried))
            return goes_on.name, passed, passed

        def counted(carried: list[Tensor]) -> tuple[str, list[Tensor], list[Tensor]]:
            tries, *own = carried
            is_due = build.value(f"icmp ult {tries.value}, {_MOST_TRIES}")
            self._require(is_due, _WAITS_IN_VAIN)
            goes_on, later, passed = iteration(own)
            tries = tries._replace(name=build.value(f"add {tries.value}, 1"))
            return build.value(f"and i1 {goes_on}, {is_due}"), [tries, *later], passed

        is_due, *first = self._run(test, given)
        if self._is_serial and x.spins:
            loop = partial(build.loop, [Tensor(Type((), "i32"), "0"), *first], counted)
        else:
            loop = partial(build.loop, first, iteration)
        return build.branch(is_due.name, loop, lambda: first)

    def _hoisted(self, body: BasicBlock, name: str) -> Tensor | None:
        """A value of a loop's, if it can be computed beforehand. A pullback then need not store
        what is added up from it."""
        if not (x := next((x for x in body.operations if name in x.results), None)):
            return None if name in body.arguments else self._values[name]
        if x.name not in _HOISTED:
            return None
        given = [y for operand in x.operands if (y := self._hoisted(body, operand))]
        return self._results(x, given)[0] if len(given) == len(x.operands) else None

    def _for(self, build: Writer, x: Operation, given: Sequence[Tensor]) -> list[Tensor]:
        """Where a tensor only gains a scalar in each iteration, as pointers do, the loop carries
        the sum of those scalars instead."""
        ((body,),), (first, end, step), starts = x.regions, given[:3], given[3:]
        steps = {at: name for at in range(len(starts)) if (name := _step(body, at))}
        sums = {at: Type((), "i64" if starts[at].base else starts[at].type.element) for at in steps}
        initial = [Tensor(sums[at], "0") if at in sums else y for at, y in enumerate(starts)]
        steady = {at: self._hoisted(body, name) for at, name in steps.items()}
        gains = {at: build.cast("sext", y.value, sums[at].element) for at, y in steady.items() if y}
        sign = "u" if x.text.startswith(" unsigned") else "s"

        def is_due(counter: Tensor) -> str:
            return build.value(f"icmp {sign}lt {counter.value}, {end.name}")

        def whole(carried: Sequence[Tensor]) -> list[Tensor]:
            return [
                start._replace(name=build.value(f"add {start.value}, {y.name}"))
                if at in sums
                else y
                for at, (start, y) in enumerate(zip(starts, carried, strict=True))
            ]

        def iteration(carried: list[Tensor]) -> tuple[str, list[Tensor], list[Tensor]]:
            counter, *others = carried
            passed = self._run(body, [counter, *whole(others)])
            for at, name in steps.items():
                gain = gains.get(at) or build.cast(
                    "sext", self._values[name].value, sums[at].element
                )
                passed[at] = Tensor(sums[at], build.value(f"add {others[at].value}, {gain.name}"))
            later = build.value(f"add n{sign}w {counter.value}, {step.name}")
            return is_due(counter := counter._replace(name=later)), [counter, *passed], passed

        loop = partial(build.loop, [first, *initial], iteration)
        return whole(build.branch(is_due(first), loop, lambda: initial))


def _step(body: BasicBlock, at: int) -> str | None:
    """The tensor of like elements that each iteration adds to this carried one, if it does only
    that."""
    later = body.operations[-1].operands[at]
    x = next((x for x in body.operations if later in x.results), None)
    if not x or x.name not in ("tt.addptr", "arith.addi") or not x.types[0].shape:
        return None
    is_uniform = x.makers[1] in ("tt.splat", "arith.constant")
    return x.operands[1] if is_uniform and x.operands[0] == body.arguments[1 + at] else None
