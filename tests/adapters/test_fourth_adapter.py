"""An adapter from outside takes part in everything. tests/conformance runs on it too."""

import textwrap

import numpy as np
import pytest

import adbridge_autograd
from adbridge.testing import check_op
from frameworks import ROOT, python
from styles import complex_product, passed_in

X = np.array([1.0, 2.0, 3.0])


def test_the_core_does_not_name_it():
    sources = [*(ROOT / "adbridge").rglob("*.py")]
    assert len(sources) > 100
    assert not [path for path in sources if "autograd" in path.read_text().lower()]


@pytest.mark.slow
def test_check_op_notices_a_fault_that_only_it_has(monkeypatch):
    check_op(passed_in, X, X + 1)
    check_op(complex_product, X + 1j, X - 2j)
    apply = adbridge_autograd.adapter.apply

    def doubling_the_slope(call, args):
        return [2 * y - adbridge_autograd.getval(y) for y in apply(call, args)]

    monkeypatch.setattr(adbridge_autograd.adapter, "apply", doubling_the_slope)
    with pytest.raises(AssertionError, match="failed in autograd on cpu"):
        check_op(passed_in, X, X + 1)


def test_a_framework_that_traces_bytecode_intercepts_calls(tmp_path):
    (tmp_path / "toy-1.dist-info").mkdir()
    (tmp_path / "toy-1.dist-info/METADATA").write_text("Name: toy\nVersion: 1\n")
    (tmp_path / "toy-1.dist-info/entry_points.txt").write_text(
        "[adbridge.adapters]\ntoy = toy:adapter\n"
    )
    source = """
        from adbridge.adapter import Adapter, live_ops

        class Array: pass

        class Toy(Adapter):
            name, traces_bytecode, tracing = "toy", True, False
            def owns(self, kind): return kind is Array
            def is_tracing(self): return self.tracing
            def trace_call(self, token, args, keywords): return live_ops[token].name, args, keywords

        adapter = Toy()
    """
    (tmp_path / "toy.py").write_text(textwrap.dedent(source))
    script = (
        "import adbridge.adapter, styles, toy; adbridge.adapter.adapter_of(toy.Array());"
        "print(styles.square(3.0)); toy.adapter.tracing = True; print(styles.ramp(1, 2, start=3))"
    )
    printed = python("-c", script, cwd=tmp_path).stdout.splitlines()
    assert printed == ["9.0", "('styles.ramp', (1, 2), {'start': 3})"]


def test_a_pytorch_too_old_for_its_adapter_does_not_stop_other_arrays(tmp_path):
    (tmp_path / "torch.py").write_text("__version__ = '1.0'")
    script = "import torch, styles; print(styles.square(3.0))"
    assert python("-c", script, cwd=tmp_path).stdout == "9.0\n"
