"""A model, its data and its optimizer, one step at a time."""

import math
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

from stepforge.best.settings import wanted
from stepforge.core.fused import install_fused_back_pass
from stepforge.errors import ConfigError, DivergedError, StateError
from stepforge.factory import create_optimizer
from stepforge.lab.train import data, diffusion, resuming
from stepforge.lab.train.ranks import Ranks, copy_into
from stepforge.notices import note, note_once
from stepforge.options.training import TrainSettings
from stepforge.presets import Preset
from stepforge.utils.devices import choose_device

FORMAT_VERSION = 2  # a run in format 1 began with the defaults of release 0.1

# Multiples of an untrained model's loss. Runs at a high rate come back from 60, and are then worth saving again.
_WORTH_KEEPING = 10
_HOPELESS = 1000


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
        self.preset = preset
        self.settings = settings = preset.train_settings
        self.ranks = ranks or Ranks(choose_device(settings.device))
        optimizer_settings = preset.optimizer.settings()
        self._fused = bool(optimizer_settings.get("fused_back_pass"))
        self._scheduled = not optimizer_settings["no_schedule"]
        self._max_norm = _clipping(
            settings, fused=self._fused, optimizer_clips=bool(optimizer_settings.get("clip_grad_norm"))
        )
        self.model = diffusion.build(settings, self.ranks.device)
        self.ranks.shard(self.model.unet)
        shape = (self.model.side, self.model.channels)
        self.images = data.load_folder(settings.data, *shape) if settings.data else data.load_digits(*shape)
        self.optimizer = create_optimizer(self.model.unet, preset.optimizer)
        self.best_settings = wanted(self.optimizer)
        self._fingerprint = self.images.fingerprint  # before any are held out
        self._base_rates = [group["lr"] for group in self.optimizer.param_groups]
        self._adam_at_muons_rate = False
        groups = self.optimizer.param_groups
        self._unbounded = {key for group in groups for key in group if key != "params" and not _is_finite(group[key])}
        if self._fused:
            install_fused_back_pass(self.optimizer, settings.accumulation)
        self.losses: list[float] = []
        self._switch_mode("train")

    def keep_adam_at_muons_rate(self) -> None:
        """In release 0.1, Muon's auxiliary AdamW took Muon's own rate where it had none."""
        settings = self.preset.optimizer.settings()
        self._adam_at_muons_rate = not _gives_adam_a_rate(settings)
        for place, group in enumerate(self.optimizer.param_groups):
            if group.get("optim_type") == "adam" and self._adam_at_muons_rate:
                self._base_rates[place] = rate = settings["learning_rate"]
                note_once(f"This run began with AdamW at Muon's own rate, so AdamW goes on at {rate:g}.")

    def keep_diagnostics_in(self, folder: Path) -> None:
        """Write diagnostics into this folder, unless the config names one."""
        for group in self.optimizer.param_groups:
            if group.get("diagnostics") and not group["diagnostics_dir"]:
                group["diagnostics_dir"] = str(folder)

    @contextmanager
    def evaluating(self) -> Iterator[None]:
        """With an EMA or a schedule-free optimizer, the result is an average and not the weights being trained."""
        self._switch_mode("eval")
        yield
        self._switch_mode("train")

    def _switch_mode(self, mode: str) -> None:
        getattr(self.optimizer, mode, lambda: None)()

    @property
    def steps_done(self) -> int:
        return len(self.losses)

    def step(self) -> float:
        """Raises `DivergedError` if the loss shows that the run is beyond recovery."""
        settings, step = self.settings, self.steps_done
        for group, rate in zip(self.optimizer.param_groups, self._base_rates, strict=True):
            group["lr"] = rate * rate_factor(settings, step) if self._scheduled else rate
            if group.get("warmup_only"):  # so that the rate which it holds follows an edit
                group["initial_lr"] = rate
        losses = []
        for each in self._losses():
            (each / settings.accumulation).backward()
            losses.append(each.detach())
        if not self._fused:
            if self._max_norm:
                torch.nn.utils.clip_grad_norm_(self.model.unet.parameters(), self._max_norm)
            self.optimizer.step()
            self.optimizer.zero_grad()
        loss = self.ranks.mean(torch.stack(losses).mean().item())
        if not loss < _HOPELESS * self._untrained_loss(loss):
            raise DivergedError(f"The run diverged: the loss is {loss:.3g} at step {step + 1}.")
        self.losses.append(loss)
        return loss

    def _losses(self) -> Iterator[Tensor]:
        """The loss of each of this rank's passes in the coming step."""
        settings, step = self.settings, self.steps_done
        torch.manual_seed(data.seed_for(settings.seed, "dropout", step))
        passes = settings.accumulation * self.ranks.world
        for number in range(step * passes + self.ranks.rank, (step + 1) * passes, self.ranks.world):
            images, labels = self.images.draw(settings.seed, number * settings.batch_size, settings.batch_size)
            yield self.model.loss(images, labels, data.generator_for(settings.seed, "noise", number))

    def _untrained_loss(self, loss: float) -> float:
        """Predicting nothing at all scores about 1. A model that does not suit the images may start higher."""
        return max(1.0, self.losses[0] if self.losses else loss)

    @torch.no_grad()
    def check_weights(self) -> None:
        """Raise `DivergedError` if the last step ruined them, which its own loss was too early to show."""
        loss = self.ranks.mean(next(self._losses()).item())
        self.ranks.reshard(self.model.unet)
        if not loss < _WORTH_KEEPING * self._untrained_loss(loss):
            raise DivergedError(f"The run diverged: the loss is {loss:.3g} after step {self.steps_done}.")

    def check_finite(self, content: dict[str, Any]) -> None:
        """Raise `DivergedError` if a `state_dict` holds NaN or Inf, even where the loss does not show it yet."""
        optimizer = content["optimizer"]
        # A setting may be infinite, as growth_rate is.
        progress = [
            {key: value for key, value in group.items() if key not in self._unbounded}
            for group in optimizer["param_groups"]
        ]
        for name, part in (("weights hold", content["weights"]), ("optimizer holds", [optimizer["state"], progress])):
            if not all(map(_is_finite, tree_leaves(part))):
                raise DivergedError(f"The run diverged: its {name} NaN or Inf after step {self.steps_done}.")

    def whole_model(self) -> diffusion.Diffusion | None:
        """The model with its shards joined, for the leader alone. Every rank must ask."""
        if self.ranks.world == 1:
            return self.model
        weights = self.ranks.whole(self.model.trained_weights())
        if not self.ranks.leads:
            return None
        model = diffusion.build(self.settings, self.ranks.device)
        model.unet.load_state_dict(weights, strict=False)
        return model

    def state_dict(self) -> dict[str, Any]:
        """The run's checkpoint, with sharded tensors joined."""
        return {
            "stepforge_format": FORMAT_VERSION,
            "weights": self.ranks.whole(self.model.trained_weights()),
            "optimizer": self.ranks.whole(self.optimizer.state_dict()),
            "losses": self.losses,
            "images": self._fingerprint,
            "settings": resuming.settings_of(self.preset),
            "adam_at_muons_rate": self._adam_at_muons_rate,
        }

    def load_state_dict(self, saved: Any) -> None:
        """Take the progress from the checkpoint, and keep the session's own settings."""
        check_format(saved)
        weights = self.model.trained_weights()
        for name in sorted(weights.keys() | saved["weights"].keys()):
            if (
                name not in weights
                or name not in saved["weights"]
                or weights[name].shape != saved["weights"][name].shape
            ):
                raise StateError(f"The checkpoint is for another model or LoRA: {name} does not match.")
        edits = resuming.load_optimizer(self.optimizer, saved["optimizer"], self.preset.optimizer)
        for name, weight in weights.items():
            copy_into(weight, saved["weights"][name])
        if any(edits):
            with self.evaluating():  # where a schedule-free optimizer trains depends on its momentum
                for group, edit in zip(self.optimizer.param_groups, edits, strict=True):
                    group.update(edit)
        if saved.get("adam_at_muons_rate", not _gives_adam_a_rate(saved.get("settings", {}))):
            self.keep_adam_at_muons_rate()
        self.losses = list(saved["losses"])
        if saved["images"] != self._fingerprint:
            note("The images have changed since the checkpoint was saved.")


def _gives_adam_a_rate(settings: Mapping[str, Any]) -> bool:
    return bool(settings.get("MuonWithAuxAdam")) and settings["muon_adam_lr"] is not None


def check_format(saved: Any) -> None:
    if not isinstance(saved, dict) or saved.get("stepforge_format") not in (1, FORMAT_VERSION):
        raise StateError("This is not a training checkpoint that this release of stepforge can read.")


def _is_finite(value: Any) -> bool:
    if isinstance(value, Tensor):
        return bool(value.isfinite().all())
    return not isinstance(value, float) or math.isfinite(value)


def _clipping(settings: TrainSettings, *, fused: bool, optimizer_clips: bool) -> float:
    if optimizer_clips and settings.max_grad_norm:
        raise ConfigError("max_grad_norm and clip_grad_norm would both clip the gradients. Switch one off.")
    if fused and settings.max_grad_norm:
        raise ConfigError(
            "max_grad_norm needs all gradients at once, and fused_back_pass frees each as it comes. Switch one off."
        )
    if settings.max_grad_norm is None:
        return 0.0 if fused or optimizer_clips else 1.0
    return settings.max_grad_norm
