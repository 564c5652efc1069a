"""All that a plan does on a GPU, as a list of steps that need no Python. gpu.py does the same with
CuPy. Here an address refers to a call's buffers, of which the last is scratch."""

from __future__ import annotations

import enum
from collections.abc import Iterator
from typing import NamedTuple

from ..._base.spec import DType, Spec
from .._abi.jobs import SMALL_BLOCK, CubinJob
from .._driver.cache import compiled
from .gpu_plan import GpuPlan
from .plan import NONE, ZERO, Origin
from .schedule import Address, Image, Parameter
from .triton_plan import TritonPlan

_ALIGNMENT, _MOST_BLOCKS = 256, 1 << 16
_CONVERSION = """
struct float16 {
  unsigned short bits;
  __device__ float16(float x) { asm("cvt.rn.f16.f32 %0, %1;" : "=h"(bits) : "f"(x)); }
  __device__ operator float() const { float x; asm("cvt.f32.f16 %0, %1;" : "=f"(x) : "h"(bits)); return x; }
};
struct bfloat16 {
  unsigned short bits;
  __device__ bfloat16(float x) {  // to the nearest, and at a tie to the even one
    const unsigned word = __float_as_uint(x);
    bits = x != x ? 0x7fff : (word + 0x7fff + (word >> 16 & 1)) >> 16;
  }
  __device__ operator float() const { return __uint_as_float(unsigned(bits) << 16); }
};
typedef float float32; typedef double float64; typedef int int32; typedef long long int64;
typedef unsigned uint32; typedef unsigned long long uint64;
extern "C" __global__ void convert(TO* to, const FROM* from, size_t count) {
  for (size_t i = blockIdx.x * blockDim.x + threadIdx.x; i < count; i += gridDim.x * blockDim.x)
    to[i] = TO(from[i]);
}
"""  # noqa: E501


class Kind(enum.IntEnum):
    """include/handlers.h has the same numbers."""

    END = 0
    ZERO = 1
    COPY = 2
    LAUNCH = 3
    COOPERATIVE_LAUNCH = 4


class Step(NamedTuple):
    kind: Kind
    grid: tuple[int, ...]
    parameters: tuple[Parameter, ...]
    image: Image | None = None


def _bytes_of(spec: Spec) -> int:
    return spec.size * spec.dtype.itemsize


class Steps:
    """Of a plan that `fits` the `budget`."""

    def __init__(
        self, planned: GpuPlan | TritonPlan, scratch: int, budget: int, capability: int
    ) -> None:
        """`scratch` is that buffer's position."""
        self._scratch, self._budget, self._capability = scratch, budget, capability
        self._owner, self._tables = planned.plan.owner, list[Address]()
        self.scratch_bytes = 0
        first = [*self._of(planned.first)] if planned.first else []
        self.steps = [*first, *self._of(planned)]

    def _allocate(self, size: int) -> Address:
        found = Address(self._scratch, self.scratch_bytes)
        self.scratch_bytes += -(-size // _ALIGNMENT) * _ALIGNMENT
        return found

    def _of(self, planned: GpuPlan | TritonPlan) -> Iterator[Step]:
        plan, arrays, tables = planned.plan, list[Address](), self._tables
        for entry in plan.entries:
            if entry.is_table and tables:
                arrays.append(tables.pop(0))
                continue
            if entry.spec and entry.origin is Origin.SCRATCH:
                arrays.append(self._allocate(_bytes_of(entry.spec)))
            else:  # with no Spec it is never followed
                arrays.append(Address(entry.value if entry.spec else 0))
            if entry.spec and entry.spec.size and entry.fill == ZERO:
                yield Step(Kind.ZERO, (), (Parameter.of([arrays[-1], _bytes_of(entry.spec)]),))
            elif entry.spec and entry.spec.size and entry.fill != NONE:
                dtypes = entry.spec.dtype, entry.buffer_dtype or entry.spec.dtype
                yield self._copy(arrays[-1], Address(entry.fill), entry.spec.size, *dtypes)
        self._tables = [x for entry, x in zip(plan.entries, arrays, strict=True) if entry.is_table]
        if plan.launch.blocks:
            image, runs, storage = planned.schedule(self._budget)
            places = [*arrays, self._allocate(storage)]
            kind = Kind.COOPERATIVE_LAUNCH if image.is_cooperative else Kind.LAUNCH
            for grid, parameters in runs:
                yield Step(kind, grid, tuple(x.moved(places) for x in parameters), image)
        for entry, array in zip(plan.entries, arrays, strict=True):
            if entry.spec and entry.spec.size and entry.store != NONE:
                dtypes = entry.buffer_dtype or entry.spec.dtype, entry.spec.dtype
                yield self._copy(Address(entry.store), array, entry.spec.size, *dtypes)

    def _copy(self, to: Address, source: Address, count: int, new: DType, old: DType) -> Step:
        if new == old:
            return Step(Kind.COPY, (), (Parameter.of([to, source, count * new.itemsize]),))
        text = f"#define TO {new.name}\n#define FROM {old.name}\n{_CONVERSION}"
        code = compiled(self._owner, CubinJob(text, f"sm_{self._capability}", False))
        image = Image(code.binary, code.ptx, "convert", (SMALL_BLOCK, 1, 1), 0)
        grid = min(-(-count // SMALL_BLOCK), _MOST_BLOCKS), 1, 1
        return Step(Kind.LAUNCH, grid, tuple(Parameter.of([x]) for x in (to, source, count)), image)
