"""keep_best in the built-in trainer."""

from pathlib import Path

import torch
from torch import Tensor

from stepforge.best.keeper import LEVELS, KeepBest
from stepforge.diagnostics.scores import BEST_IN_RUN
from stepforge.lab.train.data import HELD_OUT_SHARE, Images, generator_for
from stepforge.lab.train.session import Session
from stepforge.notices import note

_MOST_IMAGES = 256
_FEWEST_DRAWS = 32  # small images have few pixels to average over, so a few get more timesteps
_BATCHES_AT_ONCE = 4  # without a backward pass, a larger batch takes no more memory


def keep_best(session: Session, folder: Path) -> KeepBest | None:
    """Hold out some images and start scoring, if the config asks for that."""
    if not session.best_settings.keep_best:
        return None
    total = len(session.images.pixels)
    session.images, held_out = session.images.split(HELD_OUT_SHARE)
    note(f"keep_best holds out {len(held_out.pixels):,} of the {total:,} images, which are not trained on.")

    def save(path: Path) -> None:
        if model := session.whole_model():
            model.save(path)

    best = KeepBest(
        session.optimizer,
        lambda: _losses(session, held_out),
        save,
        folder / BEST_IN_RUN,
        steps=session.settings.steps,
        models=[session.model.unet],
        held_out=f"{held_out.fingerprint} {session.settings.precision}",
    )
    best.start(session.steps_done, folder)
    return best


def _losses(session: Session, held_out: Images) -> Tensor:
    count = min(len(held_out.pixels), _MOST_IMAGES)
    images, labels = held_out.draw(0, 0, count)
    steps = max(len(LEVELS), _FEWEST_DRAWS // count)
    levels = ((torch.arange(steps) + 0.5) / steps).repeat(count)
    picks = torch.arange(count).repeat_interleave(steps)
    noise = torch.randn(len(picks), *images.shape[1:], generator=generator_for(0, "held-out noise", 0))
    losses = [
        session.model.losses_at(
            images[picks[rows]], None if labels is None else labels[picks[rows]], noise[rows], levels[rows]
        )
        for rows in torch.arange(len(picks)).split(_BATCHES_AT_ONCE * session.settings.batch_size)
    ]
    return torch.cat(losses).view(count, steps).mean(1)
