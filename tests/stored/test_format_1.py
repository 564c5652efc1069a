"""What users stored with the first release still opens. format_1/write.py made the files."""

import importlib
import pickle
from pathlib import Path

import numpy as np
import pytest

import adbridge
from frameworks import assert_close, python
from styles import square

FOLDER = Path(__file__).with_name("format_1")


def load(name):
    return pickle.loads((FOLDER / f"{name}.pickle").read_bytes())


def test_ops():
    assert load("op") is square
    assert load("vjp_op") is square.vjp_op
    assert load("built_in_rule") is adbridge.rules.cholesky
    transposed = load("linear")
    assert_close(transposed(np.array([1.0, 0])), [-2, 1, 0])
    assert_close(transposed.T(np.array([1.0, 5])), [3])


def test_values():
    assert load("spec") == adbridge.Spec((2, 3), "float32")
    assert load("pattern") == adbridge.Banded(1, 2)
    error = load("error")
    assert (type(error), str(error)) == (adbridge.NoRuleError, "square has no pushforward")


@pytest.mark.parametrize("name", sorted(path.stem for path in FOLDER.glob("*.pickle")))
def test_a_pickle_is_all_that_a_new_process_needs(name):
    python("-c", f"import pickle; pickle.load(open('{name}.pickle', 'rb'))", cwd=FOLDER)


@pytest.mark.parametrize("name", ["kernel", "launched_kernel"])
def test_a_bare_kernel(name):
    y = np.empty(2)
    load(name)(np.array([1.0, 2]), y, 4.0, grid=1, block=2)
    assert list(y) == [4, 8]


def test_every_public_name_is_there_and_loads_as_itself():
    names = load("public_names")
    assert len(names) == 96
    renamed = {"Primal": "RuleCall", "Tracer": "FrameworkOps"}
    for (module, name), stored in names.items():
        expected = getattr(importlib.import_module(module), renamed.get(name, name))
        assert pickle.loads(stored) == expected


@pytest.mark.slow
def test_exported_program():
    script = (
        "import adbridge_torch, styles, torch\n"
        "x = torch.tensor([1.0, 2, 3], dtype=torch.float64, requires_grad=True)\n"
        "ramp, slope, root = torch.export.load('program.pt2').module()(x)\n"
        "(ramp.sum() + root.sum()).backward()\n"
        "print([y.tolist() for y in (ramp, slope, root, x.grad)])"
    )
    # ramp(x, x) is (3, 4, 5) * x, and `difference` is y[1:] - 2 * y[:-1].
    expected = [[2.0, -1.0], [2.0, 8.0, 18.0], [1.0, 2.0, 3.0], [-5.0, -3.0, 6.0]]
    assert python("-c", script, cwd=FOLDER).stdout.strip() == str(expected)
