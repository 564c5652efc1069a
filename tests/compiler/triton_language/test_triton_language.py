"""Triton's operations: values against its interpreter, and derivatives against PyTorch's ops."""

import os
import subprocess
import sys

import pytest
import torch

import adbridge
import triton_kernels
from frameworks import assert_close
from referee import agrees
from triton_kernels import CASES, input_of

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore:tl.make_block_ptr")]


def op_of(case, **options):
    return adbridge.triton_kernel(
        case.kernel,
        inputs="x",
        outputs="y",
        out=lambda x: adbridge.Spec(case.shapes[1], x.dtype),
        values=case.values,
        grid=case.grid,
        **options,
    )


def test_values_match_the_interpreters_with_no_race(tmp_path):
    command = [sys.executable, triton_kernels.__file__, tmp_path / "results"]
    subprocess.run(command, env=os.environ | {"TRITON_INTERPRET": "1"}, check=True)
    results = torch.load(tmp_path / "results")
    assert len(results) == len(CASES) - 1
    for name, expected in results.items():
        found = op_of(CASES[name], checked=True)(input_of(CASES[name]))
        torch.testing.assert_close(found, expected, msg=lambda text, name=name: f"{name}: {text}")


@pytest.mark.parametrize("name", [name for name in CASES if CASES[name].reference])
def test_pullback(name):
    case = CASES[name]
    agrees(op_of(case), case.reference, input_of(case), only=["pullback"])


@pytest.mark.parametrize("name", ["softmax", "dot"])
def test_both_modes_second_order_and_the_gpus_compilers(name, device):
    case = CASES[name]
    agrees(op_of(case), case.reference, input_of(case), device=device)


@pytest.mark.parametrize("name, num_warps", [("softmax", 1), ("reductions", 16), ("dot", 2)])
def test_the_number_of_warps_changes_nothing(name, num_warps):
    case = CASES[name]
    assert_close(op_of(case, num_warps=num_warps)(input_of(case)), case.reference(input_of(case)))
