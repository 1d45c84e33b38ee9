"""The learning rates in a trainer's file: the main model's, and those of other parts that may change with it."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

from stepforge.errors import ConfigError
from stepforge.notices import note, warn
from stepforge.options import OPTIONS
from stepforge.registry.classic import LEAST_PAIRS_RATE


@dataclass(frozen=True)
class Rate:
    """One rate, with the function that stores a new value in the file's data."""

    key: str
    value: float
    store: Callable[[float], object]
    is_in_file: bool = True


@dataclass(frozen=True)
class Rates:
    """All of a file's rates. The main part's `own` rate wins over `base`, and `others` are those of other parts."""

    base: Rate
    own: Rate | None = None
    others: Sequence[Rate] = ()
    shares_base: bool = False  # another trained part has no rate of its own
    scale: float = 1.0
    scaled_by: str = ""
    by_block: str | None = None  # a key whose text gives blocks their own rates

    @property
    def main(self) -> Rate:
        return self.own or self.base

    @property
    def effective(self) -> float:
        """The main part's rate as the optimizer gets it."""
        return self.main.value * self.scale

    def without_own_embeddings(self) -> "Rates":
        """Without the rates that an optimizer of pairs hands to the embeddings' AdamW as they are."""
        others = [each for each in self.others if "embedding" not in each.key or each.value >= LEAST_PAIRS_RATE]
        return replace(self, others=others)

    def explain(self) -> None:
        """Tell the user of the rates that differ from the one that is read."""
        others = [f"{rate.key} = {rate.value:g}" for rate in self._others if rate.value != self.main.value]
        if others:
            note(f"The rate is the main part's, from {self.main.key}. Other parts have {', '.join(others[:10])}.")
        if self.scale != 1:
            note(f"{self.scaled_by} multiplies the file's rate of {self.main.value:g} by {self.scale:g} on one GPU.")
        if self.by_block:
            warn(f"{self.by_block} gives blocks their own rates, which win over the one that is read here.")

    def set(self, effective: float, *, finds_own: bool, rescales: bool) -> None:
        """Set the main part's rate.

        Other parts keep theirs, unless the optimizer `finds_own` step size and needs them equal, or `rescales` changes
        them in proportion.
        """
        old, new = self.main.value, effective if self.scale == 1 else _tidy(effective / self.scale)
        is_new = not math.isclose(old, new, rel_tol=1e-12)
        if is_new or rescales:
            self._refuse_block_rates()
        for rate in self._others:
            follows = rate.value == old and (finds_own or rate is self.base)
            if follows or (rescales and finds_own):
                _store(rate, new)
            elif rescales:
                _store(rate, _tidy(rate.value * new / old) if old else new)
            elif is_new:
                note(f"{rate.key} stays {rate.value:g}, since it is another part's rate.")
        if is_new:
            self.main.store(new)
        if self.own and self.base.is_in_file and self.base.value and not self.shares_base and (is_new or rescales):
            _store(self.base, new)

    @property
    def other_values(self) -> list[float]:
        """The other parts' rates as the optimizer gets them."""
        return [rate.value * self.scale for rate in self._others]

    def convert(self, new: Callable[[float], float]) -> None:
        """Change each of the file's rates by a function of what the optimizer gets. A frozen part stays so."""
        self._refuse_block_rates()
        idle_base = [self.base] if self.own and self.base.is_in_file and not self.shares_base else []
        for rate in (self.main, *self._others, *idle_base):
            if rate.value and (wanted := new(rate.value * self.scale)) != rate.value * self.scale:
                rate.store(_tidy(wanted / self.scale))

    def _refuse_block_rates(self) -> None:
        if self.by_block:
            raise ConfigError(f"the rates in {self.by_block} would win over a new rate. Remove them first.")

    @property
    def _others(self) -> list[Rate]:
        """The other parts' rates, without those of 0, which freeze their parts."""
        shared = [self.base] if self.own and self.shares_base else []
        return [rate for rate in (*self.others, *shared) if rate.value]


def rate_from(key: str, value: Any, store: Callable[[float], object]) -> Rate | None:
    return None if value in (None, "") else Rate(key, OPTIONS["learning_rate"].check(value, key), store)


def count_from(key: str, value: Any, default: int = 1) -> int:
    """Check a positive whole number, such as a batch size."""
    return default if value in (None, "") else int(OPTIONS["ns_steps"].check(value, key))


def _store(rate: Rate, value: float) -> None:
    if value != rate.value:
        rate.store(value)


def _tidy(value: float) -> float:
    """Round away the error that a division leaves in the last digits."""
    return float(f"{value:.12g}")
