"""Which rate to try next, until the best has a worse one on either side."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace

from stepforge.config import OptimizerConfig
from stepforge.errors import ConfigError
from stepforge.presets import Preset

_NO_CHANGE = 1e-3  # a share of the loss before training
_AUXILIARY_RATES = ("muon_adam_lr", "muon_te1_adam_lr", "muon_te2_adam_lr")


def rate_key(config: OptimizerConfig) -> str:
    """The setting that scales the steps. Prodigy's learning_rate belongs at 1, and Automagic's is only a start."""
    settings = config.settings()
    if settings.get("relative_step"):
        raise ConfigError(f"{config.optimizer} takes no rate while relative_step is on, so there is none to search.")
    key = next(key for key in ("d_coef", "max_lr", "learning_rate") if key in settings)
    if not settings[key]:
        raise ConfigError(f"A search starts from the config's {key}, which must be above 0.")
    return key


def with_rate(preset: Preset, rate: float, *, keeps_ratios: bool = False) -> Preset:
    config = preset.optimizer
    values = rate_settings(config, rate) if keeps_ratios else {rate_key(config): rate}
    return replace(preset, optimizer=OptimizerConfig.from_settings(config.optimizer, config.named_settings() | values))


def rate_settings(config: OptimizerConfig, rate: float) -> dict[str, float]:
    """The rate, and those of Muon's AdamW in their old proportion to it."""
    key, settings = rate_key(config), config.settings()
    others = {name: settings[name] * rate / settings[key] for name in _AUXILIARY_RATES if settings.get(name)}
    return {key: rate} | {name: float(f"{value:.6g}") for name, value in others.items()}


def has_fallen(loss: float, first_loss: float) -> bool:
    return loss < first_loss * (1 - _NO_CHANGE)


@dataclass(frozen=True)
class Tried:
    """The loss at each rate so far, which is NaN where a run diverged."""

    losses: Mapping[float, float]
    first_loss: float

    @property
    def best(self) -> float:
        return min(sorted(self.losses), key=self._rank)

    @property
    def has_learnt(self) -> bool:
        return has_fallen(self._rank(self.best), self.first_loss)

    def next_rate(self, factor: float) -> float | None:
        """None once the search is over."""
        lowest, highest = min(self.losses), max(self.losses)
        if self.has_learnt:
            rises, falls = self.best == highest, self.best == lowest
        else:  # among rates that do nothing, the best is chance
            rises, falls = not self._harms(highest), self._harms(lowest)
        if not (rises or falls):
            return None
        return float(f"{highest * factor if rises else lowest / factor:.2g}")

    def _rank(self, rate: float) -> float:
        return self.losses[rate] if math.isfinite(self.losses[rate]) else math.inf

    def _harms(self, rate: float) -> bool:
        return self._rank(rate) > self.first_loss * (1 + _NO_CHANGE)
