"""Arrays that a large launch zeroes, copies or converts a piece at a time."""

import pytest
import torch

from adbridge._ops.op import definition_of
from cuda_ops import loaded_codes, op_from
from forcing import as_if_large
from referee import C_TYPES, agrees, random

pytestmark = [pytest.mark.slow, pytest.mark.not_mirrored("only the CPU's launcher differs")]
FIRST_ORDER = "value", "pullback"


@pytest.fixture(autouse=True)
def forced():
    with as_if_large():
        yield


def by_rows(body, dtype, **options):
    source = f"""#include <cuda_fp16.h>
    #include <cuda_bf16.h>
    using T = {C_TYPES[dtype]};
    __global__ void k(const T* x, T* y, int rows, int width) {{
      const int row = blockIdx.x, t = threadIdx.x, at = row * width;
      {body}
    }}"""
    sizes = {"values": lambda x: {"rows": x.shape[0], "width": x.shape[1]}, "block": 32}
    return op_from(source, **{"grid": lambda x: x.shape[0]} | sizes | options)


def windows_of(op):
    families = definition_of(op).implementation.program._families.values()
    return [x.window for family in families for x in family._known[0].plan.entries if x.window]


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
def test_rows_of_which_only_a_part_is_touched(dtype):
    op = by_rows("y[at + t] = T(float(x[at + t]) * float(x[at + t / 2]));", dtype)

    def reference(x):
        return torch.cat([x[:, :32] * x[:, torch.arange(32) // 2], 0 * x[:, 32:]], 1)

    agrees(op, reference, random(37, 41, dtype=dtype), only=FIRST_ORDER)
    assert windows_of(op)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_rows_beyond_the_grid_are_zero(dtype):
    op = by_rows("y[at + t] = T(float(x[at + t]) * float(x[at + t]));", dtype, grid=20)
    is_written = torch.arange(33)[:, None] < 20
    agrees(op, lambda x: x * x * is_written, random(33, 32, dtype=dtype), only=FIRST_ORDER)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
def test_a_row_that_reaches_one_element_into_the_next(dtype):
    body = "y[at + t] = T(float(x[at + t]) * float(x[min(at + t + 1, rows * width - 1)]));"

    def reference(x):
        return x * torch.cat([x.ravel()[1:], x[-1, -1:]]).view_as(x)

    agrees(by_rows(body, dtype), reference, random(40, 32, dtype=dtype), only=FIRST_ORDER)


@pytest.mark.parametrize(("shift", "has_planes"), [("0", True), ("1", False), ("-1", False)])
@pytest.mark.parametrize("width", [128, 150])
def test_columns_through_all_rows(shift, has_planes, width):
    """Shifted, a block reaches into its neighbour's columns."""
    body = f"""const int c = blockIdx.x * 32 + t;
    if (c >= width) return;
    for (int r = 0; r < rows; ++r) {{
      const int from = r * width + c + {shift};
      y[r * width + c] = from >= 0 && from < rows * width ? x[from] * x[from] : 0;
    }}"""
    op = by_rows(body, torch.float64, grid=6)

    def reference(x):
        return (
            torch.nn.functional.pad(x.ravel(), (1, 1))[1 + int(shift) :][: x.numel()].view_as(x)
            ** 2
        )

    agrees(op, reference, random(7, width), only=FIRST_ORDER)
    families = definition_of(op).implementation.program._families
    planes = {
        x.plane for key, found in families.items() if key[1] for x in found._known[0].plan.entries
    }
    assert (width in planes) == has_planes


def test_a_sum_that_is_kept_in_the_output_is_not_taken_again():
    op = by_rows(
        "for (int j = 0; j < width; ++j) y[at + t] += x[at + j] * x[at + t];", torch.float64
    )
    agrees(op, lambda x: x * x.sum(1, keepdim=True), random(20, 32))
    assert all(1 not in code.used for steps, code in loaded_codes(op) if steps == ("vjp",))
