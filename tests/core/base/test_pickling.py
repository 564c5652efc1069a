"""New pickles name public paths, so that private modules stay free to move."""

import importlib
import pickle
import pickletools

import numpy as np
import pytest

import adbridge
from cuda_ops import SCALE
from styles import difference, square

PUBLIC = "adapter compiler foreign jacobians registry rules tape tape.extend testing".split()
PUBLIC = ["adbridge", *(f"adbridge.{name}" for name in PUBLIC)]
PUBLIC += ["adbridge_cupy", "adbridge_jax", "adbridge_torch"]


def modules_in(value):
    strings = (x for _, x, _ in pickletools.genops(pickle.dumps(value)) if isinstance(x, str))
    return {text for text in strings if text.startswith("adbridge")}


@pytest.mark.parametrize("path", PUBLIC)
def test_public_names(path):
    module = importlib.import_module(path)
    values = [*filter(callable, (getattr(module, name) for name in module.__all__))]
    assert modules_in(values) <= set(PUBLIC)
    assert pickle.loads(pickle.dumps(values)) == values


def test_values():
    values = [adbridge.Spec(2, "f"), adbridge.RuleError("no"), difference.T, square.vjp_op]
    assert modules_in(values) == {"adbridge"}


def test_a_kernel_that_has_run_stores_no_addresses():
    kernel, y = adbridge.kernel(SCALE, "k"), np.empty(2)
    before = pickle.dumps(kernel)
    kernel(np.ones(2), y, 2, 3.0, grid=1, block=2)
    assert pickle.dumps(kernel) == before
    assert modules_in(kernel) == {"adbridge.compiler"}
    pickle.loads(before)(np.array([1.0, 2]), y, 2, 5.0, grid=1, block=2)
    assert list(y) == [5, 20]
