import re

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from PIL import Image

import seismic_inversion as example
from frameworks import ROOT, assert_close, python

SCRIPT = ROOT / "examples/seismic_inversion.py"
pytestmark = [pytest.mark.slow]


def in_torch_ops(now, before, c, d, pulse, sources):
    u, shots = F.pad(now, (1, 1, 1, 1)), torch.arange(len(now))
    laplacian = u[:, 1:-1, :-2] + u[:, 1:-1, 2:] + u[:, :-2, 1:-1] + u[:, 2:, 1:-1] - 4 * now
    laplacian[shots, example.MARGIN, sources] += pulse
    return (2 * now - (1 - d) * before + c * c * laplacian) / (1 + d)


@pytest.mark.parametrize("framework", [example.in_torch, example.in_jax])
def test_the_gradient_is_that_of_pytorchs_ops(framework, monkeypatch):
    speed, pulse = example.true_speeds(), example.ricker(28)[:90]
    heard = example.echoes(np, speed * np.float32(1.1), pulse)
    value, slope = framework(2 << 20)(speed, pulse, heard)
    monkeypatch.setattr(example, "wave_step", in_torch_ops)
    expected = example.in_torch(None)(speed, pulse, heard)
    assert float(value) == pytest.approx(expected[0], rel=1e-3)
    assert_close(slope / (scale := float(expected[1].abs().max())), expected[1] / scale, 1e-3)


def test_the_error_falls(tmp_path):
    printed = python(SCRIPT, "jax", "--iterations=6", cwd=tmp_path).stdout
    first, *_, last = map(float, re.findall(r"error (\S+)%", printed))
    assert last < 0.7 * first
    assert Image.open(tmp_path / "seismic.png").size == (1100, 190)


@pytest.mark.parametrize("option", ["--iterations=0", "--memory=0", "--output=no/such.png"])
def test_bad_options(option, tmp_path):
    done = python(SCRIPT, option, cwd=tmp_path, check=False)
    assert done.returncode == 2
    assert option.partition("=")[0] in done.stderr.splitlines()[-1]
