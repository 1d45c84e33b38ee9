"""A model, its data and its optimizer, one step at a time."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch

from stepforge.devices import choose_device
from stepforge.errors import ConfigError, StateError
from stepforge.factory import create_optimizer
from stepforge.fused import install_fused_back_pass
from stepforge.notices import note
from stepforge.optimizers import CoreOptimizer
from stepforge.options.training import TrainSettings
from stepforge.presets import Preset
from stepforge.trainer import data, diffusion
from stepforge.trainer.ranks import Ranks, copy_into
from stepforge.wrappers import innermost

FORMAT_VERSION = 1


def rate_factor(settings: TrainSettings, step: int) -> float:
    """What the rate is multiplied by in the step after `step` earlier ones."""
    warmup = settings.steps // 20 if settings.warmup_steps is None else settings.warmup_steps
    if step < warmup:
        return (step + 1) / warmup
    progress = (step - warmup) / max(1, settings.steps - warmup)
    return {"constant": 1.0, "linear": 1 - progress, "cosine": (1 + math.cos(math.pi * progress)) / 2}[
        settings.schedule
    ]


class Session:
    def __init__(self, preset: Preset, ranks: Ranks | None = None) -> None:
        self.settings = settings = preset.train_settings
        self.ranks = ranks or Ranks(choose_device(settings.device))
        optimizer_settings = preset.optimizer.settings()
        self._fused = bool(optimizer_settings.get("fused_back_pass"))
        self._scheduled = not optimizer_settings["no_schedule"]
        self._max_norm = _clipping(settings, fused=self._fused)
        self.model = diffusion.build(settings, self.ranks.device)
        self.ranks.shard(self.model.unet)
        shape = (self.model.side, self.model.channels)
        self.images = data.load_folder(settings.data, *shape) if settings.data else data.load_digits(*shape)
        self.optimizer = create_optimizer(self.model.unet, preset.optimizer)
        self._base_rates = [group["lr"] for group in self.optimizer.param_groups]
        if self._fused:
            install_fused_back_pass(self.optimizer, settings.accumulation)
        self.losses: list[float] = []
        self._switch_mode("train")

    @contextmanager
    def evaluating(self) -> Iterator[None]:
        """A schedule-free optimizer trains at other weights than its result."""
        self._switch_mode("eval")
        yield
        self._switch_mode("train")

    def _switch_mode(self, mode: str) -> None:
        getattr(self.optimizer, mode, lambda: None)()

    @property
    def steps_done(self) -> int:
        return len(self.losses)

    def step(self) -> float:
        settings, step = self.settings, self.steps_done
        for group, rate in zip(self.optimizer.param_groups, self._base_rates, strict=True):
            group["lr"] = rate * rate_factor(settings, step) if self._scheduled else rate
        torch.manual_seed(data.seed_for(settings.seed, "dropout", step))
        losses = []
        passes = settings.accumulation * self.ranks.world
        for number in range(step * passes + self.ranks.rank, (step + 1) * passes, self.ranks.world):
            images, labels = self.images.draw(settings.seed, number * settings.batch_size, settings.batch_size)
            loss = self.model.loss(images, labels, data.generator_for(settings.seed, "noise", number))
            (loss / settings.accumulation).backward()
            losses.append(loss.detach())
        if not self._fused:
            if self._max_norm:
                torch.nn.utils.clip_grad_norm_(self.model.unet.parameters(), self._max_norm)
            self.optimizer.step()
            self.optimizer.zero_grad()
        self.losses.append(self.ranks.mean(torch.stack(losses).mean().item()))
        return self.losses[-1]

    def state_dict(self) -> dict[str, Any]:
        """Whole, whatever the number of ranks."""
        return {
            "stepforge_format": FORMAT_VERSION,
            "weights": self.ranks.whole(self.model.trained_weights()),
            "optimizer": self.ranks.whole(self.optimizer.state_dict()),
            "losses": self.losses,
            "images": self.images.fingerprint,
        }

    def load_state_dict(self, saved: Any) -> None:
        if not isinstance(saved, dict) or saved.get("stepforge_format") != FORMAT_VERSION:
            raise StateError("This is not a training checkpoint that this release of stepforge can read.")
        weights = self.model.trained_weights()
        for name in sorted(weights.keys() | saved["weights"].keys()):
            if (
                name not in weights
                or name not in saved["weights"]
                or weights[name].shape != saved["weights"][name].shape
            ):
                raise StateError(f"The checkpoint is for another model or LoRA: {name} does not match.")
        # The run's config, with any overrides, is the authority on settings.
        keep = {"keep_settings": True} if isinstance(innermost(self.optimizer), CoreOptimizer) else {}
        self.optimizer.load_state_dict(saved["optimizer"], **keep)
        for name, weight in weights.items():
            copy_into(weight, saved["weights"][name])
        self.losses = list(saved["losses"])
        if saved["images"] != self.images.fingerprint:
            note("The images have changed since the checkpoint was saved.")


def _clipping(settings: TrainSettings, *, fused: bool) -> float:
    if fused and settings.max_grad_norm:
        raise ConfigError(
            "max_grad_norm needs all gradients at once, and fused_back_pass frees each as it comes. Switch one off."
        )
    if settings.max_grad_norm is None:
        return 0.0 if fused else 1.0
    return settings.max_grad_norm
