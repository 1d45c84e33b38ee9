"""The loss plot and the sample grid."""

import math
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure
from PIL import Image
from torch import Tensor

from stepforge.utils.files import atomic_writer

_LEAST_TILE = 64
_GAP = 4


def save_loss_plot(losses: Sequence[float], title: str, path: Path) -> None:
    figure = Figure(figsize=(7, 4), layout="constrained")
    axes = figure.subplots()
    steps = np.arange(1, len(losses) + 1)
    window = max(1, len(losses) // 40)
    axes.plot(steps, losses, color="tab:blue", alpha=0.25 if window > 1 else 1, linewidth=0.8, label="each step")
    if window > 1:
        smooth = np.convolve(losses, np.ones(window) / window, mode="valid")
        axes.plot(steps[window - 1 :], smooth, color="tab:blue", label=f"mean of {window} steps")
    axes.set(
        title=title, xlabel="step", ylabel="training loss", yscale="log" if np.isfinite(losses).any() else "linear"
    )
    axes.legend()
    with atomic_writer(path) as stream:
        figure.savefig(stream, format="png", dpi=110)


def save_sample_grid(samples: Tensor, columns: int | None, path: Path) -> None:
    """Small images are enlarged, so that they can be seen."""
    pixels = ((samples.nan_to_num().clamp(-1, 1) + 1) * 127.5).round().byte().permute(0, 2, 3, 1).squeeze(3).numpy()
    columns = min(len(pixels), columns or math.ceil(math.sqrt(len(pixels))))
    side = pixels.shape[1] * math.ceil(_LEAST_TILE / pixels.shape[1])
    pitch = side + _GAP
    grid = Image.new("RGB", (columns * pitch + _GAP, math.ceil(len(pixels) / columns) * pitch + _GAP), "gray")
    for number, each in enumerate(pixels):
        tile = Image.fromarray(each).resize((side, side), Image.Resampling.NEAREST)
        grid.paste(tile, (number % columns * pitch + _GAP, number // columns * pitch + _GAP))
    with atomic_writer(path) as stream:
        grid.save(stream, format="png")
