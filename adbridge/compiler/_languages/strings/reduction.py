"""The source and the launch of a reduction kernel.

Several threads share out each result's elements, and a tree in shared memory joins their parts.
Each starts from an element, so the identity is used once, and never meets itself: -inf would give
NaN in a log-sum-exp.
"""

from __future__ import annotations

import math
import re
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from ...._base.spec import DType
from ..._abi.jobs import SMALL_BLOCK, WARP
from .unit import Launched, Operand, Unit, quoted, seen_type

PARTS = "_ab_parts"
_TREE = """__shared__ _ab_Reduced _ab_parts[{threads}];
const int _ab_own = threadIdx.y * blockDim.x + threadIdx.x;
if (_ab_is_inside) _ab_parts[_ab_own] = _ab_total;
for (int _ab_step = {parts} / 2; _ab_step > 0; _ab_step /= 2) {{
  __syncthreads();
  if (_ab_is_inside && _ab_part < _ab_step)
    _ab_parts[_ab_own] = _ab_total = _ab_join(_ab_total, _ab_parts[_ab_own + _ab_step * {apart}]);
}}"""


_TIES = """
#ifdef ADBRIDGE_DERIVATIVE
{{ __shared__ Ties<_ab_Reduced> _ab_ties[{threads}];
const int _ab_own = threadIdx.y * blockDim.x + threadIdx.x;
_ab_Reduced _ab_best = adbridge::detach(_ab_total);
#if {parts} > 1
__syncthreads();
if (_ab_is_inside) _ab_best = adbridge::detach(_ab_parts[_ab_own - _ab_part * {apart}]);
#endif
Ties<_ab_Reduced> _ab_tied{{0, 0}};
if (_ab_is_inside)
  for (_ab_Index _J = _ab_part; _J < {count}; _J += {parts}) {{
    const _ab_Reduced _ab_one = _ab_map(_J), _ab_alone = _ab_join(_ab_one, _ab_one);
    if (_ab_alone == _ab_best) _ab_tied.sum += _ab_alone, _ab_tied.count += 1;
  }}
if ({parts} > 1) _ab_ties[_ab_own] = _ab_tied;
for (int _ab_step = {parts} / 2; _ab_step > 0; _ab_step /= 2) {{
  __syncthreads();
  if (_ab_part < _ab_step) {{
    const Ties<_ab_Reduced> _ab_more = _ab_ties[_ab_own + _ab_step * {apart}];
    _ab_tied.sum += _ab_more.sum, _ab_tied.count += _ab_more.count, _ab_ties[_ab_own] = _ab_tied;
  }}
}}
if ({selects})
  _ab_total = adbridge::carry(_ab_best, _ab_tied.sum / ::fmax(_ab_tied.count, 1)); }}
#endif
"""
"""The derivative of an extreme is the mean of those of the elements that equal it. Pair by pair,
three that tie would get 1/4, 1/4 and 1/2."""
_SELECTS = "_ab_join(3, 3) == 3 && (_ab_join(2, 3) == 2 || _ab_join(2, 3) == 3)"
_SURELY_SELECTS = re.compile(r"(\s|[(),?:<>=!|&]|\b(a|b|isnan|f?(max|min|abs)f?)\b)*")


class Reduction(NamedTuple):
    map_expr: str
    reduce_expr: str
    post_map_expr: str
    identity: str
    reduce_type: str
    preamble: str

    @property
    def outside_elements(self) -> str:
        """The text that sees only the numbers and the raw arrays."""
        return f"{self.reduce_expr} {self.post_map_expr} {self.identity}"

    def _sharing_ties(
        self, types: Mapping[str, DType], kind: str, count: str, parts: int, apart: int
    ) -> str:
        """If the reduction looks like a maximum or a minimum of floats. A function of the
        preamble's is tried on a few numbers, as it might be a smooth one."""
        kind, text = kind.strip(), self.reduce_expr
        is_float = (seen_type(types[kind]) if kind in types else kind) in ("float", "double")
        if not is_float or not re.search(r"(?i)max|min|\?", text) or re.search(r"[-+*/]", text):
            return ""
        selects = "true" if _SURELY_SELECTS.fullmatch(text) else _SELECTS
        sizes = {"threads": SMALL_BLOCK, "parts": parts, "apart": apart, "count": count}
        return _TIES.format(selects=selects, **sizes)

    def launched(
        self,
        inputs: Sequence[Operand],
        outputs: Sequence[Operand],
        types: Mapping[str, DType],
        shape: Sequence[int],
        reduced: Sequence[int],
    ) -> Launched:
        unit = Unit(inputs, outputs, shape, reduced)
        kept, gone = ([x for x in unit.axes if x.is_reduced is flag] for flag in (False, True))
        results, count = (math.prod(axis.size for axis in side) for side in (kept, gone))
        # Neighbouring threads read neighbours: parts of one result, or else different results.
        is_along = count >= WARP and (results < WARP or unit.axes[-1].is_reduced)
        if is_along:
            parts = SMALL_BLOCK if count >= 4 * SMALL_BLOCK > 4 * results else WARP
        else:
            parts = SMALL_BLOCK // WARP if count >= SMALL_BLOCK else 1
        each = SMALL_BLOCK // parts
        part, result = ("x", "y") if is_along else ("y", "x")
        m, n = unit.number(results), unit.number(count)
        kind = self.reduce_type or seen_type(outputs[0].dtype)
        body = [
            f"typedef {quoted('reduce_type', kind)} _ab_Reduced;",
            f"const Shape<1> _out_ind{{{{{m}}}}}, _in_ind{{{{{m} * {n}}}}};",
            f"const _ab_Index _ab_part = {f'threadIdx.{part}' if parts > 1 else 0};",
            f"const _ab_Index _ab_result = _ab_Index(blockIdx.x) * {each} + threadIdx.{result};",
            f"const ptrdiff_t _i = _ab_result;\nconst bool _ab_is_inside = _ab_result < {m};",
            "const auto _ab_join = [&](_ab_Reduced a, _ab_Reduced b) -> _ab_Reduced {",
            f"return ({quoted('reduce_expr', self.reduce_expr)}); }};",
            "const auto _ab_map = [&](_ab_Index _J) {",
            f"const ptrdiff_t _j = _J * {m} + _ab_result;",
            *unit.coordinates("_ab_result", kept),
            *unit.coordinates("_J", gone),
            *unit.loads(),
            f"return static_cast<_ab_Reduced>({quoted('map_expr', self.map_expr)}); }};",
            f"_ab_Reduced _ab_total = _ab_Reduced({quoted('identity', self.identity)});",
            f"if (_ab_is_inside && {n} > 0) {{",
            "const _ab_Reduced _ab_first = _ab_map(_ab_part);",
            "_ab_total = _ab_part ? _ab_first : _ab_join(_ab_total, _ab_first);",
            f"for (_ab_Index _J = _ab_part + {parts}; _J < {n}; _J += {parts})",
            "_ab_total = _ab_join(_ab_total, _ab_map(_J)); }",
            _TREE.format(threads=SMALL_BLOCK, parts=parts, apart=1 if is_along else each)
            * (parts > 1),
            self._sharing_ties(types, kind, n, parts, 1 if is_along else each),
            "if (_ab_is_inside && !_ab_part) { _ab_Reduced a = _ab_total;",
            *unit.with_outputs("post_map_expr", self.post_map_expr, "_ab_result"),
            "}",
        ]
        block = (parts, each) if is_along else (each, parts)
        source = unit.source(types, self.preamble, body)
        return Launched(source, unit.numbers, (-(-results // each),), block)
