"""Fit 2-D Gaussians to a photograph, through a tiled rasteriser that has no hand-written backward.

With no file, it uses Matplotlib's photo of Grace Hopper (US Navy, public domain).
"""

import argparse
import sys
import time
from pathlib import Path

import numpy as np
import torch
from matplotlib import cbook
from matplotlib.figure import Figure
from PIL import Image, ImageOps
from torch import Tensor

import adbridge

TILE = 16


def rasteriser() -> adbridge.Op:
    return adbridge.cuda_kernel(
        Path(__file__).with_name("gaussians.cu"),
        "rasterise",
        out=lambda *_, height, width: adbridge.Spec((height, width, 3), "float32"),
        grid=lambda *_, height, width: (-(-width // TILE), -(-height // TILE)),
        block=(TILE, TILE),
    )


def tile_lists(centre: Tensor, conic: Tensor, height: int, width: int) -> tuple[Tensor, Tensor]:
    """The kernel's `starts` and `members`, by each Gaussian's box of three standard deviations."""
    xx, xy, yy = conic.detach().unbind(1)
    reach = 3 * (torch.stack([yy, xx], 1) / (xx * yy - xy * xy)[:, None]).sqrt()
    low, high = centre.detach() - reach, centre.detach() + reach
    columns, rows = (
        (low[:, axis] < edges + TILE) & (high[:, axis] >= edges)
        for axis, edges in enumerate(torch.arange(0, n, TILE)[:, None] for n in (width, height))
    )
    touches = (rows[:, None] & columns).flatten(0, 1)
    starts = torch.nn.functional.pad(touches.sum(1).cumsum(0), (1, 0))
    return starts.int(), touches.nonzero()[:, 1].int()


class Gaussians(torch.nn.Module):
    """They start round, at random places, with the photo's colours there."""

    def __init__(self, photo: Tensor, count: int) -> None:
        super().__init__()
        self.height, self.width, _ = photo.shape
        self.spacing = (self.height * self.width / count) ** 0.5
        self.rasterise = rasteriser()
        at = torch.rand(count, 2) * torch.tensor([self.width - 1, self.height - 1])
        found = photo[at[:, 1].long(), at[:, 0].long()]
        self.centre = torch.nn.Parameter(at / self.spacing)
        self.log_size = torch.nn.Parameter(torch.zeros(count, 2))
        self.angle = torch.nn.Parameter(torch.rand(count) * torch.pi)
        self.logits = torch.nn.Parameter(torch.cat([found.logit(0.02), torch.zeros(count, 1)], 1))

    def forward(self) -> Tensor:
        a, b = ((self.spacing * self.log_size.clamp(-3, 2).exp()) ** -2).unbind(1)
        cos, sin = self.angle.cos(), self.angle.sin()
        entries = a * cos**2 + b * sin**2, (a - b) * cos * sin, a * sin**2 + b * cos**2
        centre, conic = self.centre * self.spacing, torch.stack(entries, 1)
        size = {"height": self.height, "width": self.width}
        lists = tile_lists(centre, conic, **size)
        picture: Tensor = self.rasterise(centre, conic, self.logits.sigmoid(), *lists, **size)
        return picture


def read(path: Path, side: int) -> Tensor:
    """In colour from 0 to 1, on white, with at most `side` pixels a side."""
    with Image.open(path) as stored:
        image = ImageOps.exif_transpose(stored)
        if image.mode.startswith(("I", "F")):  # more than 8 bits, which convert would clip
            grey = np.nan_to_num(np.asarray(image, np.float32))
            image = Image.fromarray(grey * 255 / (grey.max() or 1))
        image = image.convert("RGBA")
    image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image).convert("RGB")
    image.thumbnail((side, side))
    return torch.tensor(np.asarray(image, np.float32) / 255)


def fit(photo: Tensor, count: int, steps: int) -> dict[str, Tensor]:
    """Gives the first picture and the last, by their titles."""
    torch.manual_seed(0)
    print("Compiling gaussians.cu and its derivative", flush=True)
    model, pictures, times = Gaussians(photo, count), {}, []
    optimiser = torch.optim.Adam(model.parameters(), 0.08)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimiser, steps + 1)
    for step in range(steps + 1):
        started = time.perf_counter()
        optimiser.zero_grad()
        loss = ((picture := model()) - photo).square().mean()
        loss.backward()
        optimiser.step()
        schedule.step()
        times.append(time.perf_counter() - started)
        report = f"step {step}: PSNR {-10 * loss.detach().log10():.1f} dB"
        if step % 20 == 0 or step == steps:
            print(report, flush=True)
        if step in (0, steps):
            pictures[report] = picture.detach()
    print(f"A step takes {1000 * np.median(times[1:]):.0f} ms.")
    return pictures


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    sample = cbook.get_sample_data("grace_hopper.jpg", asfileobj=False)
    parser.add_argument("file", nargs="?", type=Path, default=sample)
    parser.add_argument("--output", type=Path, default="gaussians.png", help="the picture")
    parser.add_argument("--count", type=int, default=2000, help="of Gaussians; default: 2000")
    parser.add_argument("--steps", type=int, default=200, help="default: 200")
    parser.add_argument("--side", type=int, default=256, help="the most pixels; default: 256")
    options = parser.parse_args()
    for name, most in ("count", 100_000), ("steps", 1_000_000), ("side", 1024):
        if not 1 <= getattr(options, name) <= most:
            parser.error(f"--{name} must be from 1 to {most}")
    if not options.output.parent.is_dir() or options.output.suffix.lower() != ".png":
        parser.error("--output must be a .png file in a folder that exists")
    if options.output.resolve() == options.file.resolve():
        parser.error(f"the picture would overwrite {options.output}; choose another --output")
    try:
        photo = read(options.file, options.side)
    except (OSError, ValueError, Image.DecompressionBombError) as error:
        parser.error(f"cannot read {options.file} as an image: {error}")
    pictures = fit(photo, options.count, options.steps) | {"the photo": photo}
    figure = Figure(figsize=(10, 4.2), layout="constrained")
    for axes, (title, picture) in zip(figure.subplots(1, 3), pictures.items(), strict=True):
        axes.imshow(picture.clamp(0, 1))
        axes.set(title=title, xticks=[], yticks=[])
    figure.savefig(options.output)
    print(f"Saved {options.output}")


if __name__ == "__main__":
    try:
        main()
    except (adbridge.Error, OSError) as error:
        sys.exit(f"fit_gaussians: {error}")
