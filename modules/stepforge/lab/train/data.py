"""Training images, and the order in which they are drawn."""

import hashlib
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from PIL import Image, ImageOps
from torch import Tensor

from stepforge.errors import ConfigError
from stepforge.utils.files import user_path

DIGIT_SIDE = 8
DIGIT_CLASSES = 10
HELD_OUT_SHARE = 0.1
_IMAGE_SUFFIXES = (".png", ".jpg", ".jpeg", ".webp", ".bmp", ".tif", ".tiff")


@dataclass(frozen=True)
class Images:
    pixels: Tensor  # uint8, [count, channels, side, side]
    labels: Tensor | None = None

    @property
    def fingerprint(self) -> str:
        return hashlib.sha256(self.pixels.numpy().tobytes()).hexdigest()

    def split(self, share: float) -> tuple["Images", "Images"]:
        """The images to train on and those that are held out. The split is the same for every seed."""
        if len(self.pixels) < 2:
            raise ConfigError("data: at least two images are needed, so that one can be held out.")
        order = torch.randperm(len(self.pixels), generator=generator_for(0, "held out", 0))
        count = max(1, int(len(order) * share))
        kept, held = (
            Images(self.pixels[picks], None if self.labels is None else self.labels[picks])
            for picks in (order[count:], order[:count])
        )
        return kept, held

    def draw(self, seed: int, start: int, count: int) -> tuple[Tensor, Tensor | None]:
        """Images `start` onwards of an endless series of shuffled epochs, scaled to [-1, 1]."""
        total = len(self.pixels)
        epochs = range(start // total, (start + count - 1) // total + 1)
        order = torch.cat([torch.randperm(total, generator=generator_for(seed, "epoch", epoch)) for epoch in epochs])
        picks = order[start % total :][:count]
        return self.pixels[picks].float() / 127.5 - 1, None if self.labels is None else self.labels[picks]


def seed_for(seed: int, purpose: str, number: int) -> int:
    """A seed that depends only on its place in the run, so that a checkpoint needs no generator's state."""
    return int.from_bytes(hashlib.blake2b(f"{seed}/{purpose}/{number}".encode(), digest_size=7).digest(), "little")


def generator_for(seed: int, purpose: str, number: int) -> torch.Generator:
    return torch.Generator().manual_seed(seed_for(seed, purpose, number))


def load_digits(side: int, channels: int) -> Images:
    """The UCI handwritten digits that ship inside scikit-learn."""
    from sklearn import datasets

    digits = datasets.load_digits()
    pictures = [Image.fromarray((image * 255 / 16).round().astype(np.uint8)) for image in digits.images]
    return Images(
        torch.stack([_fitted(each, side, channels) for each in pictures]), torch.from_numpy(digits.target).long()
    )


def load_folder(folder: str, side: int, channels: int) -> Images:
    """Every image in or below `folder`, cropped to a centred square."""
    root = user_path(folder)
    if not root.is_dir():
        raise ConfigError(f"data: there is no folder {folder!r}.")
    paths = [
        path
        for path in sorted(root.rglob("*"), key=Path.as_posix)
        if path.suffix.casefold() in _IMAGE_SUFFIXES
        and path.is_file()
        and not any(part.startswith(".") for part in path.relative_to(root).parts)
        and not path.stem.endswith("-masklabel")  # OneTrainer keeps its masks beside the images
    ]
    if not paths:
        raise ConfigError(f"data: {folder!r} holds no images ({', '.join(_IMAGE_SUFFIXES)}).")
    pixels = []
    for path in paths:
        try:
            with Image.open(path) as picture:
                pixels.append(_fitted(ImageOps.exif_transpose(picture), side, channels))
        except (OSError, ValueError, SyntaxError, Image.DecompressionBombError) as error:
            raise ConfigError(f"data: {path} is not a readable image: {error}") from None
    return Images(torch.stack(pixels))


def _fitted(picture: Image.Image, side: int, channels: int) -> Tensor:
    if picture.mode.startswith("I"):  # converting would clip 16-bit values instead of scaling them
        picture = Image.fromarray((np.asarray(picture) >> 8).astype(np.uint8))
    if picture.has_transparency_data:
        picture = Image.alpha_composite(Image.new("RGBA", picture.size, "white"), picture.convert("RGBA"))
    picture = ImageOps.fit(picture.convert("L" if channels == 1 else "RGB"), (side, side), Image.Resampling.LANCZOS)
    return torch.from_numpy(np.array(picture)).view(side, side, channels).permute(2, 0, 1)
