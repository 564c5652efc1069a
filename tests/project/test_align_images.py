import re

import jax
import numpy as np
import pytest
import torch
from jax.scipy.ndimage import map_coordinates
from PIL import Image

import photos
from bilinear_warp import cuda_warp, warp
from frameworks import ROOT, assert_close, python

SCRIPT = ROOT / "examples/align_images.py"


def warp_inputs(seed):
    """Some points lie outside the image, and several share a pixel."""
    rng = np.random.default_rng(seed)
    return rng.normal(size=(2, 5, 7)), rng.uniform(-2, 8, (2, 9, 8)), rng.normal(size=(2, 9, 8))


def by_grid_sample(image, coords, cotangent):
    def sample(image, coords):
        grid = torch.stack([coords[1] / 3 - 1, coords[0] / 2 - 1], -1)
        return torch.nn.functional.grid_sample(image[None], grid[None], align_corners=True)[0]

    value, pull = torch.func.vjp(sample, torch.tensor(image), torch.tensor(coords))
    return value, pull(torch.tensor(cotangent))


def by_map_coordinates(image, coords, cotangent):
    sample = jax.vmap(lambda plane, at: map_coordinates(plane, list(at), order=1), (0, None))
    value, pull = jax.vjp(sample, image, coords)
    return value, pull(cotangent)


@pytest.mark.parametrize("reference", [by_grid_sample, by_map_coordinates])
@pytest.mark.parametrize("language", ["python", "cuda"])
def test_warp_matches_the_frameworks_own(fw, reference, language):
    op = warp if language == "python" else cuda_warp()
    image, coords, cotangent = inputs = warp_inputs(0)
    value, pull = fw.vjp(op, *fw.arrays(image, coords))
    assert_close((value, pull(fw.array(cotangent))), reference(*inputs))


def table(output):
    rows = [line for line in output.splitlines() if line.startswith(("PyTorch", "JAX", "tape"))]
    assert len(rows) == 3
    return [row[16:].split() for row in rows]


@pytest.mark.parametrize(
    ("settings", "said"),
    [
        ({}, "Kernel: bilinear_warp.cu"),
        ({"ADBRIDGE_COMPILE_TIMEOUT": "0", "ADBRIDGE_CACHE": "empty"}, "cannot run here.*NumPy"),
    ],
    ids=["compiled", "with no compiler"],
)
@pytest.mark.slow
def test_default_run_recovers_the_known_pose(settings, said, tmp_path):
    output = python(SCRIPT, cwd=tmp_path, env=settings).stdout
    assert re.search(said, output, re.S)
    for row in table(output):
        np.testing.assert_allclose(np.array(row[:4], float), [8, 13.4, -7.7, 1], atol=0.05)
        assert float(row[-1]) < 1e-4
    assert Image.open(tmp_path / "aligned.png").size == (1000, 560)


@pytest.fixture(scope="module")
def picture():
    return Image.fromarray((photos.sample_pair(0, 0, 0)[0][0] * 255).astype(np.uint8)).reduce(2)


@pytest.mark.slow
def test_users_files_of_different_kinds_and_sizes(picture, tmp_path):
    picture.convert("RGB").save(tmp_path / "fixed.jpg", quality=95)
    larger = picture.convert("RGBA").resize((picture.width * 3 // 2, picture.height * 3 // 2))
    moved = larger.rotate(-130, Image.Resampling.BICUBIC, translate=(12, -6))
    moved.save(tmp_path / "moving é.png")
    output = python(SCRIPT, "fixed.jpg", "moving é.png", "--kernel=numpy", cwd=tmp_path).stdout
    assert output.startswith("Kernel: the NumPy/CuPy rule")
    for row in table(output):
        np.testing.assert_allclose(np.array(row[:4], float), [130, 12, -6, 1.5], atol=0.1)


def test_ways_of_saving_a_photo_read_alike(picture, tmp_path):
    sideways = Image.Exif()
    sideways[0x0112] = 6
    for name, image, options in [
        ("grey.png", picture, {}),
        ("colour.bmp", picture.convert("RGB"), {}),
        ("alpha.png", picture.convert("LA"), {}),
        ("palette.gif", picture.convert("P"), {}),
        ("cmyk.tif", picture.convert("CMYK"), {}),
        ("deep.png", Image.fromarray(np.asarray(picture, np.uint16) * 257), {}),
        ("float.tif", Image.fromarray(np.asarray(picture, np.float32) / 255), {}),
        ("sideways.png", picture.rotate(90, expand=True), {"exif": sideways}),
        ("wrong extension.jpg", picture, {"format": "png"}),
    ]:
        image.save(tmp_path / name, **options)
        assert_close(photos.read(tmp_path / name), photos.read(tmp_path / "grey.png"), 1e-5)


def test_bad_files_are_named(picture, tmp_path):
    picture.save(tmp_path / "good.png")
    (tmp_path / "cut.png").write_bytes((tmp_path / "good.png").read_bytes()[:900])
    (tmp_path / "text.png").write_text("hello")
    Image.new("L", (40, 40), 9).save(tmp_path / "blank.png")
    picture.resize((4, 400)).save(tmp_path / "thin.png")
    for name in "cut.png", "text.png", "blank.png", "thin.png", "absent.png":
        with pytest.raises(photos.PhotoError, match=name):
            photos.read(tmp_path / name)
    done = python(SCRIPT, "good.png", "text.png", cwd=tmp_path, check=False)
    assert done.returncode == 1
    assert done.stderr.startswith("align_images: cannot read text.png")
    done = python(SCRIPT, "good.png", "good.png", "--output=good.png", cwd=tmp_path, check=False)
    assert "would overwrite" in done.stderr
