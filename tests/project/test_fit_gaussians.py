import re

import numpy as np
import pytest
import torch
from PIL import Image

import fit_gaussians
from cuda_ops import loaded_codes
from frameworks import ROOT, assert_close, python
from referee import agrees

SCRIPT = ROOT / "examples/fit_gaussians.py"
pytestmark = pytest.mark.slow


@pytest.mark.parametrize(
    ("count", "height", "width", "size"),
    [(300, 12, 20, 4), (60, 70, 90, 5)],
    ids=["two batches in a tile", "in lanes"],
)
def test_the_rasteriser_matches_dense_compositing(count, height, width, size):
    def dense(centre, conic, colour, *_):
        dx = torch.arange(width)[:, None] - centre[:, 0]
        dy = torch.arange(height)[:, None, None] - centre[:, 1]
        power = (conic[:, 0] * dx**2 + conic[:, 2] * dy**2) / 2 + conic[:, 1] * dx * dy
        alpha = colour[:, 3] * (-power).exp() * (power <= 4.5)
        return alpha * (1 - alpha).cumprod(-1) / (1 - alpha) @ colour[:, :3]

    drawn = torch.rand(count, 9, generator=torch.Generator().manual_seed(0))
    centre, colour = drawn[:, :2] * torch.tensor([width, height]), drawn[:, 5:] / 2
    conic = (drawn[:, 2:5] + torch.tensor([1, -0.5, 1])) / size**2
    given = centre, conic, colour, *fit_gaussians.tile_lists(centre, conic, height, width)
    op = fit_gaussians.rasteriser()
    agrees(op, dense, *given, tol=1e-4, only=["value", "pullback"], height=height, width=width)
    assert {code.lanes for _, code in loaded_codes(op)} == {16 if height > 16 else 1}


def test_the_fit_improves(tmp_path):
    printed = python(SCRIPT, "--steps=60", "--count=300", "--side=96", cwd=tmp_path).stdout
    first, *_, last = map(float, re.findall(r"PSNR (\S+) dB", printed))
    assert last > first + 5
    assert Image.open(tmp_path / "gaussians.png").size == (1000, 420)


def test_ways_of_saving_a_photo_read_alike(tmp_path):
    grey = np.linspace(0, 255, 600).astype(np.uint8).reshape(20, 30)
    for name, image in {
        "alpha.png": Image.fromarray(grey).convert("LA"),
        "palette.gif": Image.fromarray(grey).convert("P"),
        "deep.png": Image.fromarray(grey.astype(np.uint16) * 257),
    }.items():
        image.save(tmp_path / name)
        assert_close(fit_gaussians.read(tmp_path / name, 64)[..., 1], np.float32(grey / 255))


def test_a_bad_file_is_named(tmp_path):
    (tmp_path / "text.png").write_text("hello")
    assert "cannot read text.png" in python(SCRIPT, "text.png", cwd=tmp_path, check=False).stderr
