"""What the CUDA sources of elementwise and reduction kernels have in common.

Our own names start with `_ab_`. Sizes and strides are C scalars, so a source serves all shapes that
broadcast alike.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from ...._base.spec import DType, Spec
from ..._abi.dtypes import DTYPES, FLOAT_DTYPES
from . import axes
from .axes import Axis
from .parameters import Parameter

ENTRY = "adbridge_strings"
_PARTS = {"complex64": "float", "complex128": "double"}
_LONG = {"int64": "long long", "uint64": "unsigned long long"}
_PRELUDE = """using namespace adbridge::strings;
namespace thrust { using adbridge::strings::complex; }
"""


class Operand(NamedTuple):
    parameter: Parameter
    spec: Spec
    dtype: DType
    """The parameter's, which only an input with no axes may not have."""
    strides: tuple[int, ...] | None = None
    """If it is not contiguous."""

    @property
    def reach(self) -> tuple[int, int]:
        """How many elements its memory has before its first, and in all."""
        spans = [(n - 1) * x for n, x in zip(self.spec.shape, self.strides or (), strict=True)]
        return -sum(x for x in spans if x < 0), 1 + sum(map(abs, spans))


class Launched(NamedTuple):
    source: str
    numbers: dict[str, int]
    grid: tuple[int, ...]
    block: tuple[int, ...]


def stored_type(dtype: DType) -> str:
    return _PARTS.get(dtype.name) or DTYPES[dtype.name].cuda


def seen_type(dtype: DType) -> str:
    """The strings compute with 16-bit floats in float32."""
    if dtype.name in _PARTS:
        return f"complex<{_PARTS[dtype.name]}>"
    narrow = dtype.name in FLOAT_DTYPES and FLOAT_DTYPES[dtype.name].summed_as
    return _LONG.get(dtype.name) or DTYPES[narrow or dtype.name].cuda


def quoted(role: str, text: str) -> str:
    """The user's text, so that an error gives its own line."""
    return f'\n#line 1 "{role}"\n{text}\n\n#line 1 "<adbridge>/around {role}"\n'


class Unit:
    """`shape` is what the inputs broadcast to."""

    def __init__(
        self,
        inputs: Sequence[Operand],
        outputs: Sequence[Operand],
        shape: Sequence[int],
        reduced: Sequence[int] = (),
    ) -> None:
        self.inputs, self.outputs = inputs, outputs
        self.numbers: dict[str, int] = {}
        self._walked = [x for x in inputs if x.spec.ndim and not x.parameter.is_raw]
        self._strided = [x for x in self._walked if x.strides]
        steps = [(x, axes.contiguous(x.spec.shape)) for x in self._walked]
        steps += [(x, [*x.strides]) for x in self._walked if x.strides]
        walks = [axes.stretched(x.spec.shape, strides, len(shape)) for x, strides in steps]
        self.axes = axes.merged(shape, reduced, walks)
        sizes = [Spec(tuple(shape), bool).size, *(x.reach[1] for x in self._strided)]
        sizes += [x.spec.size for x in (*inputs, *outputs)]
        self._index = "int" if max(sizes) < 2**30 else "long"

    def number(self, value: int) -> str:
        self.numbers[name := f"_ab_n{len(self.numbers)}"] = value
        return name

    def shape(self, sizes: Sequence[int]) -> str:
        return f"Shape<{len(sizes)}>{{{{{', '.join(map(self.number, sizes))}}}}}"

    def coordinates(self, flat: str, chosen: Sequence[Axis]) -> Iterator[str]:
        """Declares the coordinate along each of these axes, from an index that runs over all."""
        for axis in reversed(chosen):
            at = next(i for i, x in enumerate(self.axes) if x is axis)
            size = "" if axis is chosen[0] else self.number(axis.size)
            yield f"const _ab_Index _ab_c{at} = {flat}{size and f' % {size}'};"
            flat += f" / {size}"

    def _offset(self, walk: int) -> str:
        strides = (axis.strides[walk] for axis in self.axes)
        terms = (
            f"_ab_c{i} * {x if x == 1 else self.number(x)}" for i, x in enumerate(strides) if x
        )
        return " + ".join(terms) or "0"

    def _element(self, x: Operand, method: str, *arguments: str) -> str:
        given = ", ".join([f"_ab_at_{x.parameter.name}", *arguments])
        return f"Element<{seen_type(x.spec.dtype)}>::{method}({given})"

    def _declared(self, x: Operand, value: str) -> str:
        return f"const {seen_type(x.dtype)} {x.parameter.name} = {value};"

    def loads(self) -> Iterator[str]:
        """Declares each input's element, at the coordinates."""
        for walk, x in enumerate(self._walked):
            value = self._element(x, "load", place := self._offset(walk))
            if x.strides:
                own = len(self._walked) + [y is x for y in self._strided].index(True)
                at, name = f"{self.number(x.reach[0])} + {self._offset(own)}", x.parameter.name
                given = f"_ab_memory_{name}, {at}, _ab_at_{name}, {place}"
                value = f"Element<{seen_type(x.dtype)}>::load({given})"
            if x.parameter.is_addressed and seen_type(x.dtype) != "float" * (x.dtype.itemsize == 2):
                kind, name = f"const {seen_type(x.dtype)}", x.parameter.name
                yield f"{kind}& {name} = (({kind}*)_ab_at_{name})[{place}];"
            else:
                yield self._declared(x, value)

    def with_outputs(self, role: str, text: str, at: str) -> Iterator[str]:
        """Runs the user's statements, which may `continue` or `return`, and stores the outputs."""
        own = [y for y in self.outputs if not y.parameter.is_raw]
        yield from (f"{seen_type(y.dtype)} {y.parameter.name} = 0;" for y in own)
        yield f"[&] {{ do {{{quoted(role, text)}; }} while (false); }}();"
        yield from (f"{self._element(y, 'store', at, y.parameter.name)};" for y in own)

    def _constants(self) -> Iterator[str]:
        """Declares the numbers and the raw arrays."""
        for x in (*self.inputs, *self.outputs):
            name, is_input = x.parameter.name, any(x is y for y in self.inputs)
            if x.parameter.is_raw and (x.spec.ndim or x.parameter.is_indexed or not is_input):
                seen, const = seen_type(x.dtype), "const " * is_input
                is_narrow = x.dtype.itemsize == 2 and seen == "float"
                stored = const + (stored_type(x.dtype) if is_narrow else seen)
                item = seen if is_narrow and is_input else f"{stored}&"
                kind = f"Raw<{item}, {stored}, {x.spec.ndim}>"
                yield f"const {kind} {name}({self.shape(x.spec.shape)}, _ab_at_{name});"
            elif is_input and not x.spec.ndim:
                yield self._declared(x, self._element(x, "load", "0"))

    def source(self, types: Mapping[str, DType], preamble: str, body: Sequence[str]) -> str:
        constants = [*self._constants()]
        arrays = [(f"const {stored_type(x.spec.dtype)}", x.parameter.name) for x in self.inputs]
        arrays += [(stored_type(y.dtype), y.parameter.name) for y in self.outputs]
        declared = [f"{kind}* {name}" for kind, name in arrays]
        declared += [
            f"const {stored_type(x.dtype)}* _ab_memory_{x.parameter.name}" for x in self._strided
        ]
        declared += [f"_ab_Index {name}" for name in self.numbers]
        return "\n".join(
            [
                f"{_PRELUDE}typedef {self._index} _ab_Index;",
                *(f"typedef {seen_type(dtype)} {name};" for name, dtype in sorted(types.items())),
                quoted("preamble", preamble),
                f"__global__ void {ENTRY}({', '.join(declared)}) {{",
                *(f"const auto _ab_at_{name} = {name};" for _, name in arrays),
                *("{", *constants, *body, "}}"),
            ]
        )
