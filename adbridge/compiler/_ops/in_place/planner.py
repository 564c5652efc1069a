"""From a launch's pointers and numbers to its windows, its machine code and its op."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, NamedTuple

from ...._base.errors import ArgumentError, Error
from ...._base.spec import Spec
from ...._base.static import remember
from ...._calls.call import Call
from ...._ops.op import Op, definition_of
from ..._abi.dtypes import DTYPES
from ..._abi.jobs import ANY_DTYPE, LayoutJob
from ..._driver.cache import laid_out
from ..._driver.source import Source
from ..._runtime.affine import Range
from ..._runtime.bare import BareLaunch
from ..._runtime.gpu import current_capability
from ..._runtime.launch import Launch
from ..._runtime.plan import bits_of
from ..._runtime.program import Program, Roles, Types
from ..saving import SavingCall
from . import variants
from .derived import LAUNCH, op_for
from .windows import Span, Usage, Window, usages, windows_for


class SavingLaunch(NamedTuple):
    plan: InPlaceLaunch
    """Its last buffer, after those of the windows, is so many `words` of int32 zeros."""
    call: Call
    """Its last result is those."""
    words: int


@dataclass(eq=False)
class InPlaceLaunch:
    kernel: InPlaceKernel
    windows: list[Window]
    """In the order of the launch's buffers."""
    bare: BareLaunch
    again: Callable[[Mapping[int, Range]], InPlaceLaunch] = field(repr=False)
    """Plans it anew, given what some of its pointers touch."""
    decisive: frozenset[str]
    """The scalars that its windows depend on."""
    _saving: dict[tuple[bool, ...], SavingLaunch | None] = field(default_factory=dict, repr=False)

    @cached_property
    def written(self) -> list[int]:
        """The arguments that point into a window which it writes."""
        return [at for x in self.windows if x.is_written for at in x.members]

    def narrowed(self, addresses: Sequence[int]) -> InPlaceLaunch:
        """On the CPU, where data decides which small part of a large window it writes. Its
        `bare` launch must be worth trying."""
        touched = {}
        for at, found in self.bare.tried(addresses).items():
            window = self.windows[at]
            if len(window.members) == 1 and 2 * len(found) < window.size:
                end = min(found.stop, window.size)
                touched[window.members[0]] = window.start + found.start, window.start + end
        return self.again(touched) if touched else self

    def saving(self, are_given: tuple[bool, ...]) -> SavingLaunch | None:
        """On the CPU, if it is worth saving what its long loops find. See `as_call`."""
        if are_given not in self._saving:
            specs = [x.spec for x, on in zip(self.windows, are_given, strict=True) if on]
            call, found = self.as_call(are_given)[0].saving(specs), None
            if isinstance(call, SavingCall):
                own, count = call.own, len(self.bare.specs)
                given = [*self.bare.specs, own.outputs[-1], *own.numbers[count + 1 :]]
                bare = BareLaunch(own.program, own.types, own.launch, given, True)
                found = SavingLaunch(replace(self, bare=bare), call, own.outputs[-1].size)
            self._saving[are_given] = found
        return self._saving[are_given]

    def as_call(self, are_given: tuple[bool, ...]) -> tuple[Call, list[int | None]]:
        """The launch as a function of the old contents of the windows that `are_given`. The others
        are only written, and start as zeros. Also gives each result's window."""
        bare = self.bare
        names = [
            a.name
            for a, x in zip(bare.program.args, bare.specs, strict=True)
            if isinstance(x, Spec)
        ]
        inputs = {n: x.spec for n, x, on in zip(names, self.windows, are_given, strict=True) if on}
        definition, key = definition_of(self.kernel.op(bare, (*inputs,))), bare
        call = definition.bound.get(key) or remember(
            definition.bound, key, definition.specialise([*inputs.values()], {LAUNCH: bare})
        )
        return call, [names.index(x) if x in names else None for x in bare.program.roles.outputs]


class InPlaceKernel:
    def __init__(self, source: Source, checked: bool | None) -> None:
        self.source, self.owner, self.args, self._checked = (
            source,
            source.entry,
            source.args,
            checked,
        )
        self._programs: dict[Hashable, Program] = {}
        self._types: dict[Hashable, Types] = {}
        self._ops: dict[Program, Op] = {}
        self._usages: dict[Hashable, list[Usage]] = {}
        self._bare: dict[Hashable, BareLaunch] = {}
        self._plans: dict[Hashable, InPlaceLaunch] = {}

    def _program(self, source: Source, roles: Roles) -> Program:
        triton = source.parsed.source.triton
        if (key := (source.args, bool(triton and triton.is_serial), roles)) not in self._programs:
            self._programs[key] = Program(source, self.owner, roles, self._checked)
        return self._programs[key]

    def types(self, arrays: Mapping[str, Spec]) -> Types:
        """It raises unless the kernel's parameters have just these arrays' dtypes."""
        if found := self._types.get(key := tuple(arrays.items())):
            return found
        types = self._program(self.source, Roles((), ())).types(arrays)
        for arg, dtype in zip(self.args, types.args, strict=True):
            if (x := arrays.get(arg.name)) and x.dtype.name != dtype:
                raise ArgumentError(
                    f"{self.owner}: '{arg.name}' is {x}, but must be {dtype}. Cast it."
                )
        return remember(self._types, key, types)

    def layout(self) -> tuple[int, ...]:
        """Where each argument lies in its parameter, in bytes. No type may be left open."""
        if not any(arg.path for arg in self.args):
            return (0,) * len(self.args)
        instance = self._program(self.source, Roles((), ())).instance(self.types({}), ())
        return laid_out(self.owner, LayoutJob(instance))

    def plan(
        self,
        values: Sequence[Any],
        sizes: tuple[Any, Any, Any],
        device: str,
        has_derivative: bool,
        types: Types | None = None,
    ) -> InPlaceLaunch:
        """`values` has a Span, a number or `None` for each argument; a number may be a Span too.
        `types` are needed where the source leaves some open."""
        # The text of a zero has its sign.
        key = *[x or repr(x) for x in values], sizes, device, has_derivative
        try:
            found = self._plans.get(key)
        except TypeError:  # a list for a size, or a value that the checks below refuse
            return self._planned(values, sizes, device, has_derivative, types, {})
        return found or remember(
            self._plans, key, self._planned(values, sizes, device, has_derivative, types, {})
        )

    def _planned(
        self,
        given: Sequence[Any],
        sizes: tuple[Any, Any, Any],
        device: str,
        has_derivative: bool,
        own: Types | None,
        touched: Mapping[int, Range],
    ) -> InPlaceLaunch:
        launch, own = Launch.of(self.owner, *sizes), own or self.types({})
        spans = {at: x for at, x in enumerate(given) if isinstance(x, Span)}
        dynamic = tuple(self.args[at].name for at in spans if not self.args[at].width)
        declared = [
            ANY_DTYPE if x.type == ANY_DTYPE else t
            for x, t in zip(self.args, own.args, strict=True)
        ]
        source, strides = variants.for_pointers(self.source, declared, spans)
        source, launch, grid = variants.in_turn(source, launch, has_derivative, device == "cpu")
        values = [*given, *strides, *grid]

        def typed(
            source: Source, values: Sequence[Any], roles: Roles
        ) -> tuple[Program, Types, list[Any]]:
            """With each number in its C type."""
            program, dtypes, found = self._program(source, roles), [], []
            for at, (arg, x) in enumerate(zip(source.args, values, strict=True)):
                is_array = isinstance(x, Span | Spec)
                dtypes.append(
                    str(x.dtype) if is_array else arg.type if arg.type in DTYPES else own.args[at]
                )
                found.append(x if is_array or arg.width else program.number(arg, dtypes[-1], x))
            return program, Types(own.template, tuple(dtypes)), found

        writable = tuple(arg.name for arg in source.args if arg.width and not arg.const)
        first = typed(source, values, Roles((), writable, (), dynamic))
        used, summary = [*self._used(*first, launch, device)], first[0].summary(first[1])
        decisive = frozenset(source.args[at].name for at in (summary.scalars if summary else ()))
        for at in sorted(summary.loaded & spans.keys()) if summary and has_derivative else ():
            if used[at].is_written and not used[at].is_read:
                used[at] = used[at]._replace(is_read=_is_read_by_derivative(*first[:2], at))
        for at, x in touched.items():
            used[at] = used[at]._replace(touched=x)
        windows = windows_for(spans, used, has_derivative)
        for i, window in enumerate(windows):
            if not self.args[window.members[0]].width:
                windows[i] = window._replace(spec=Spec((), window.spec.dtype))
        source, values, positions = variants.in_windows(source, values, spans, windows)
        ordered = sorted(zip(positions, windows, strict=True))
        written = {at for at, window in ordered if window.is_written}
        written |= {at for at, x in enumerate(given) if x is None and used[at].is_written}
        roles = Roles((), tuple(source.args[at].name for at in sorted(written)), (), dynamic)
        program, types, specs = typed(source, values, roles)
        bits = (x if isinstance(x, Spec | None) else bits_of(x) for x in specs)
        key = program, types, launch, has_derivative, *bits
        bare = self._bare.get(key) or remember(
            self._bare, key, BareLaunch(program, types, launch, specs, has_derivative)
        )

        def again(touched: Mapping[int, Range]) -> InPlaceLaunch:
            return self._planned(given, sizes, device, has_derivative, own, touched)

        return InPlaceLaunch(self, [window for _, window in ordered], bare, again, decisive)

    def _used(
        self, program: Program, types: Types, values: Sequence[Any], launch: Launch, device: str
    ) -> list[Usage]:
        if device != "cpu" and "__CUDA_ARCH__" in self.source.parsed.source.text:
            types = program.on_gpu(types, current_capability())
        summary, numbers = (
            program.summary(types),
            [None if isinstance(x, Span) else x for x in values],
        )
        key = (
            program,
            types,
            launch,
            *(bits_of(numbers[at]) for at in (summary.scalars if summary else ())),
        )
        return self._usages.get(key) or remember(
            self._usages, key, usages(summary, program.args, launch, numbers)
        )

    def op(self, bare: BareLaunch, inputs: tuple[str, ...]) -> Op:
        program = self._program(bare.program.source, bare.program.roles._replace(inputs=inputs))
        if program not in self._ops:
            self._ops[program] = op_for(program)
        return self._ops[program]


def _is_read_by_derivative(program: Program, types: Types, at: int) -> bool:
    """A load that changes no value may still decide a slope."""
    try:
        return bool(program.readers(types)[at])
    except Error:  # no derivative, or no compiler
        return True
