"""The implementation of an op made of CuPy's strings: it has a source for each kind of call."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, final

import numpy as np

from ..._base.dual import Dual
from ..._base.memory import namespace
from ..._base.signature import Signature
from ..._base.spec import Array, DType, Spec, spec_of
from ..._calls.call import Rows
from ..._calls.derivative import derivative_op_call
from ..._calls.forward import Forward
from ..._calls.layout import ResultSpecs
from ..._calls.results import Buffers
from ..._calls.rule_call import RuleCall
from .._abi.checks import Place, Space
from .._abi.jobs import FLUSH_SUBNORMALS
from .._driver.source import read_source
from .._languages.strings import parameters
from .._languages.strings.options import Options
from .._languages.strings.reduction import PARTS
from .._languages.strings.unit import ENTRY, Operand
from .._runtime.launch import Launch
from .._runtime.program import Program, Roles
from .compiled_kernel import CompiledKernel
from .invocation import Invocation, Strides
from .modes import Mode
from .native import forward_of
from .string_calls import Strings


def _is_our_tree(place: Place) -> bool:
    return place == Place(Space.SHARED, PARTS)


def _real(dtype: DType) -> DType:
    return np.finfo(dtype).dtype if dtype.kind == "c" else dtype


def _flat(size: int, dtype: DType) -> Spec:
    """A kernel takes a complex array as twice as many floats."""
    return Spec(size * (1 + (dtype.kind == "c")), _real(dtype))


@final
class _StringInvocation(Invocation):
    """The kernel gets a strided input twice: as all the memory that it spans, after the other
    inputs; and as a *ghost*, which has its derivatives but is never read."""

    operands: Sequence[Operand]

    def as_passed(self, arrays: Sequence[Array | None]) -> Sequence[Array | None]:
        return [None if x is None else x.reshape(-1).view(_real(x.dtype)) for x in arrays]

    def run(self, mode: Mode, *groups: Sequence[Array | None]) -> None:
        values = [*groups[0]]
        for at, operand in enumerate(self.operands):
            if operand.strides and (x := values[at]) is not None:
                corner = x[tuple(slice(-1, None) if s < 0 else slice(1) for s in operand.strides)]
                as_strided = namespace(x).lib.stride_tricks.as_strided
                whole = corner.view(f"u{x.itemsize}") if x.dtype.kind == "V" else corner
                values.append(as_strided(whole, (operand.reach[1],), (x.itemsize,)).view(x.dtype))
                values[at] = None if mode.steps else values[-1]
        super().run(mode, values, *groups[1:])


@final
class _StringCall(Forward):
    source: StringKernel

    def rows(self, inputs: Sequence[Spec]) -> Rows | None:
        if self.op.batched:
            return super().rows(inputs)
        is_derived = self.rules.are_all_default()
        return self.source.strings.rows(inputs, self.static) if is_derived else None


@final
class StringKernel(CompiledKernel):
    call_type = _StringCall

    def __init__(
        self,
        owner: str,
        place: str,
        result_specs: ResultSpecs,
        signature: Signature,
        checked: bool | None,
        strings: Strings,
        flags: Sequence[str],
    ) -> None:
        super().__init__(owner, place, result_specs, signature, checked)
        self.strings, self.batches = strings, strings.takes_more_axes
        self._options = Options.parse(flags)
        self._programs: dict[str, Program] = {}

    def flatten(
        self, args: Sequence[Any], keywords: Mapping[str, Any]
    ) -> tuple[Sequence[Any], Mapping[str, Any]]:
        is_list = isinstance(keywords.get("axis"), list)
        return args, {**keywords, "axis": tuple(keywords["axis"])} if is_list else keywords

    def number_dtype(self, index: int, number: Any, inputs: Sequence[Spec | None]) -> DType | None:
        declared = self.strings.inputs
        if index >= len(declared):
            return None
        dtype = parameters.dtype_of(declared[index], parameters.placeholders(declared, inputs))
        if (
            dtype is None
            and type(number) is float
            and all(x.dtype.itemsize < 4 for x in inputs if x)
        ):
            dtype = np.dtype(np.float32) if any(inputs) else None  # and not a 16-bit float
        return parameters.number_dtype(self.owner, declared[index], number, dtype)

    def strides_of(self, inputs: Sequence[Any]) -> Strides:
        def strides(x: Any) -> tuple[int, ...] | None:
            x = x.value if isinstance(x, Dual) else x
            if x is None or isinstance(x, Spec) or x.flags.c_contiguous or self.checked:
                return None
            fits = getattr(x.flags, "aligned", True) and not any(s % x.itemsize for s in x.strides)
            return tuple(s // x.itemsize for s in x.strides) if fits else None

        pairs = zip(self.strings.inputs, inputs, strict=True)
        found = tuple(None if p.is_raw or p.is_addressed else strides(x) for p, x in pairs)
        return found if any(found) else ()

    def new_invocation(
        self, inputs: Sequence[Spec | None], static: Mapping[str, Any], strides: Strides
    ) -> Invocation:
        strings = self.strings
        types, dtypes, shape, reduced, results = strings.settle(inputs, static)
        specs = [x for x in inputs if x is not None]
        given = [*map(Operand, strings.inputs, specs, dtypes, strides or [None] * len(specs))]
        outputs = [Operand(p, y, y.dtype) for p, y in zip(strings.outputs, results, strict=True)]
        source, numbers, grid, block = strings.text.launched(given, outputs, types, shape, reduced)
        read = {x.parameter.name: _flat(x.spec.size, x.spec.dtype) for x in given}
        spans = {
            f"_ab_memory_{x.parameter.name}": _flat(x.reach[1], x.dtype) for x in given if x.strides
        }
        written = {y.parameter.name: _flat(y.spec.size, y.dtype) for y in outputs}
        if source not in self._programs:
            defines, folders, flushes = self._options
            # As in CuPy. A CPU would flush doubles too, so a kernel that has those keeps all.
            reals = {_real(x.dtype) for x in (*given, *outputs)}
            if flushes and np.dtype(np.float32) in reals and np.dtype(float) not in reals:
                defines = {**defines, FLUSH_SUBNORMALS: "1"}
            parsed = read_source(source, ENTRY, defines, None, folders, owner=self.owner)
            roles = Roles((*read, *spans), (*written,), (*numbers,), nondiff=(*spans,))
            self._programs[source] = Program(parsed, self.owner, roles, self.checked, _is_our_tree)
        program, launch = self._programs[source], Launch.of(self.owner, grid, block, 0)
        kinds = program.types(read | spans | written)
        arrays = [*read.values(), *spans.values()], [*written.values()]
        invocation = _StringInvocation(program, kinds, launch, *arrays, numbers)
        invocation.operands = given
        return invocation

    def copies(self, call: RuleCall) -> Iterator[str]:
        yield from (f"{x.name}: unless it is contiguous" for x in self.strings.inputs if x.is_raw)
        yield from super().copies(call)

    def run_batch(self, call: RuleCall, inputs: Sequence[Array], outputs: Sequence[Array]) -> bool:
        """As one call on arrays with one more axis."""
        forward, path, count = forward_of(call), call.rules.path, len(self.strings.inputs)
        if not self.batches or len(path) > 1 or (path and not forward.rules.is_default(*path)):
            return False
        if forward.static.get("size") is not None:
            return False
        examples = [Spec(x.shape[1:], x.dtype) for x in inputs[:count]]
        settled, xp = self.strings.settle(examples, forward.static), namespace(inputs[0])
        dtypes = [*settled.dtypes]
        if path == ("pushforward",):
            dtypes += [d for d, has in zip(dtypes, forward.layout.inexact, strict=True) if has]
        args = [
            x.astype(dtype, copy=False)[(slice(None), *[None] * (len(settled.shape) + 1 - x.ndim))]
            for x, dtype in zip(inputs, dtypes, strict=False)
        ] + [*inputs[len(dtypes) :]]
        if path:  # each example has its own derivatives
            args = [xp.broadcast_to(x, (len(outputs[0]), *x.shape[1:])) for x in args]
        specs, static = [spec_of(x) for x in args[:count]], dict(forward.static)
        if "axis" in static:
            static["axis"] = tuple(axis + 1 for axis in settled.reduced)
        whole = self.specialise(forward.op, forward.rules, specs, static)
        if whole.layout.inexact != forward.layout.inexact:
            return False  # an integer stood for a float
        forward.related(("batch", whole), lambda: whole)  # which keeps it alive

        def allocate(index: int, spec: Spec) -> Array:
            own = outputs[index]
            return (
                own.reshape(spec.shape)
                if own.dtype == spec.dtype
                else xp.empty(spec.shape, spec.dtype)
            )

        found = (derivative_op_call(whole, path[0]) if path else whole).run(args, Buffers(allocate))
        for own, y in zip(outputs, found, strict=True):
            if own.dtype != y.dtype:
                own[...] = y.reshape(own.shape)
        return True
