"""That the benchmarks run, and refuse results that differ. Nothing here judges a time."""

import runpy

import numpy as np
import pytest

from frameworks import ROOT, python

harness = runpy.run_path(ROOT / "benchmarks" / "harness.py")


@pytest.mark.slow
def test_the_command_prints_ratios_and_saves_a_plot(tmp_path):
    cases = "torch", "jax", "tape", "scan", "stencil"
    done = python(ROOT / "benchmarks" / "run.py", *cases, "--rounds=1", "--quick", cwd=tmp_path)
    for peer in (
        "autograd.Function",
        "JAXbind",
        "HIPS autograd",
        "buffer_callback",
        "Warp",
        "jax.jit",
    ):
        assert f"| {peer} |" in done.stdout
    assert (tmp_path / "benchmarks.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize("theirs", [[1, 2.001], [1, np.nan], [[1, 2]]])
@pytest.mark.slow
def test_a_peer_that_disagrees_stops_the_run(theirs):
    peer = harness["Peer"]("peer", lambda: (np.array(theirs),))
    contest = harness["Contest"]("case", lambda: (np.array([1.0, 2.0]),), [peer])
    with pytest.raises(AssertionError, match=r"case, beside peer: .* differ"):
        harness["measure"](contest, 1, 1e-3, lambda: None)
