"""That the benchmarks run, and refuse results that differ. Nothing here judges a time."""

import importlib
import re
import runpy

import numpy as np
import pytest
import torch

import adbridge
from frameworks import ROOT, python
from referee import agrees

harness = runpy.run_path(ROOT / "benchmarks" / "harness.py")


@pytest.mark.slow
def test_the_command_prints_ratios_and_saves_a_plot(tmp_path):
    cases = "torch", "jax", "tape", "scan", "stencil", "triton-softmax"
    done = python(ROOT / "benchmarks" / "run.py", *cases, "--rounds=1", "--quick", cwd=tmp_path)
    for peer in (
        "autograd.Function",
        "JAXbind",
        "HIPS autograd",
        "buffer_callback",
        "Warp",
        "jax.jit",
        "Triton's interpreter",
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


@pytest.mark.slow
def test_hand_written_backward_kernels_agree_with_the_derived_ones(cupy, monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "benchmarks")
    for contest in importlib.import_module("backward_kernels").contests(0.001, "cuda"):
        harness["require_agreement"](contest.title, contest.ours(), contest.peers[0].run(), 1e-4)


@pytest.mark.slow
def test_the_counts_in_the_docs_are_current_and_meet_their_limits():
    table = python(ROOT / "benchmarks" / "ptx_counts.py").stdout.partition("\n\n")[2]
    assert table.count("\n") > 5
    assert table in (ROOT / "docs" / "performance.md").read_text()
    rows = [re.findall(r"(\d+) / (\d+)", line) for line in table.splitlines() if " / " in line]
    family = python(ROOT / "benchmarks" / "ptx_counts.py", "rows").stdout.splitlines()
    softmaxes = (x for x in family if x.startswith(("| softmax by blocks", "| log-softmax")))
    rows += [re.findall(r"(\d+) / (\d+)", line) for line in softmaxes]
    assert len(rows) == 7
    for row in rows:
        limits = zip(row, [1, 1, 1.5, 1, 1], strict=True)
        assert all(int(ours) <= most * int(theirs) for (ours, theirs), most in limits), row


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "title"),
    [
        ("rows", "layer norm in Triton"),
        ("products", "dense layer"),
        ("scans", "linear scan by warps, bfloat16"),
    ],
)
def test_a_spelling_agrees_with_its_hand_written_backward(family, title, monkeypatch):
    """A run of the benchmark compares all of them."""
    monkeypatch.syspath_prepend(ROOT / "benchmarks")
    families = importlib.import_module("families")
    contest = next(families.contests_of(family, title, families.spellings(family)[title], 0.05))
    harness["require_agreement"](title, contest.ours(), contest.peers[1].run(), contest.tolerance)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["softmax", "layer_norm", "matmul", "ssim", "deformable"])
def test_real_kernels_agree_with_pytorchs_ops(name, monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "benchmarks")
    module = importlib.import_module("irregular" if name == "deformable" else "cooperative")
    monkeypatch.setattr(module, "find_spec", lambda _: None, raising=False)  # Warp compiles slowly
    contest = next(module.contests(name, 0.15, "cpu"))
    ours, theirs = contest.ours(), contest.peers[0].run()
    harness["require_agreement"](contest.title, ours, theirs, contest.tolerance)


@pytest.mark.slow
def test_the_recurrence_with_checkpoints_agrees_with_pytorchs_ops(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "benchmarks")
    irregular = importlib.import_module("irregular")
    op, (*inputs, _) = irregular.op("recurrence"), irregular.inputs("recurrence", 0.3, "cpu")

    def reference(*arrays):
        state, rows = 0, []
        for query, key, value, decay in zip(*arrays, strict=True):
            state = state * (-decay[..., None]).exp() + key[..., None] * value[:, None]
            rows.append((query[..., None] * state).sum(1))
        return torch.stack(rows)

    assert "with a checkpoint every" in str(adbridge.explain(op, *inputs))
    agrees(op, reference, *map(torch.tensor, inputs), only=["pullback"])


@pytest.mark.slow
def test_the_python_kernels_agree_with_cuda_cpp(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "benchmarks")
    pairs = [*importlib.import_module("python_kernels").pairs(0.05)]
    assert len(pairs) == 5
    for title, own, theirs, arrays in pairs:
        harness["require_agreement"](title, [own(*arrays)], [theirs(*arrays)], 1e-4)


@pytest.mark.slow
def test_the_waves_agree_with_jaxs_ops_and_warp(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "benchmarks")
    contests = importlib.import_module("simulation").contests(0.05, "cpu")
    pairs = [(x, peer) for x in contests for peer in x.peers if peer.comparable]
    assert len(pairs) == 6
    for contest, peer in pairs:
        harness["require_agreement"](contest.title, contest.ours(), peer.run(), 1e-3)
