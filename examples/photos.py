"""Reading, resizing and drawing the photographs of align_images.py.

A photo is a float32 array (2, height, width): brightness times opacity, and opacity.
"""

import math
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib import cbook
from matplotlib.figure import Figure
from PIL import Image, ImageOps
from scipy import ndimage

SMALLEST = 16


class PhotoError(Exception):
    """A file cannot serve as a photo."""


def read(path: Path) -> Any:
    try:
        with Image.open(path) as stored:
            image = ImageOps.exif_transpose(stored)
            if image.mode.startswith(("I", "F")):  # more than 8 bits, which convert would clip
                grey: Any = np.asarray(image, np.float32)
                alpha = np.isfinite(grey).astype(np.float32)
            else:
                rgba = image.convert("RGBA")
                grey = np.asarray(rgba.convert("F"), np.float32)
                alpha = np.asarray(rgba.getchannel("A"), np.float32) / 255
    except (OSError, ValueError, Image.DecompressionBombError) as error:
        raise PhotoError(f"cannot read {path} as an image: {error}") from None
    if min(grey.shape) < SMALLEST:
        raise PhotoError(
            f"{path} is {image.width} x {image.height}; {SMALLEST} a side is the least."
        )
    visible = grey[alpha > 0]
    if visible.size == 0 or visible.min() == visible.max():
        raise PhotoError(f"{path} is blank or wholly transparent, so there is nothing to align.")
    grey = (grey - visible.min()) / (visible.max() - visible.min())
    return np.stack([np.where(alpha > 0, grey, 0) * alpha, alpha])


def sample_pair(degrees: float, right: float, down: float) -> tuple[Any, Any]:
    """A photo of Grace Hopper (US Navy, public domain, shipped with Matplotlib), and a moved copy.

    SciPy's cubic splines move it, so the answer owes nothing to the kernel under test.
    """
    photo = read(Path(str(cbook.get_sample_data("grace_hopper.jpg", asfileobj=False))))
    cos, sin = math.cos(math.radians(degrees)), math.sin(math.radians(degrees))
    back = np.array([[cos, -sin], [sin, cos]])
    centre = (np.array(photo.shape[1:]) - 1) / 2
    offset = centre - back @ (centre + np.array([down, right]))
    moved = np.stack([ndimage.affine_transform(photo[0], back, offset), photo[1]])
    return photo[:, 64:-64, 64:-64].copy(), moved[:, 64:-64, 64:-64].copy()


def shrink(photo: Any, factor: float) -> Any:
    """A smooth copy with pixels at least `factor` times as far apart. The centre stays put."""
    if factor <= 1:
        return photo
    size = [max(2, int(n / factor)) for n in photo.shape[:0:-1]]
    planes = [
        Image.fromarray(plane).resize((size[0], size[1]), Image.Resampling.BILINEAR)
        for plane in photo
    ]
    return np.array(planes)


def draw(path: Path, fixed: Any, before: Any, after: Any) -> None:
    """The fixed photo in green and the moving one in magenta: grey is where they agree."""
    figure = Figure(figsize=(10, 5.6), layout="constrained")
    for axes, title, moving in zip(
        figure.subplots(1, 2), ("before", "after"), (before, after), strict=True
    ):
        axes.imshow(np.stack([moving[0], fixed[0], moving[0]], axis=-1).clip(0, 1))
        axes.set(title=title, xticks=[], yticks=[])
    figure.supxlabel("fixed photo in green, moving photo in magenta; grey where they agree")
    try:
        figure.savefig(path)
    except (OSError, ValueError) as error:
        raise PhotoError(f"cannot write {path}: {error}") from None
