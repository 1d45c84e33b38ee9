"""Measures, for diagnostics, how far training has changed the model. Weight decay does not count."""

import math
import statistics
from collections.abc import Collection, Iterable, Mapping, Sequence
from itertools import chain
from typing import Any

import torch
from torch import Tensor

from stepforge.model_map import Adapter, ModelMap, Role, change_norms
from stepforge.model_map.bases import is_readable

_LEAST_COLUMNS, _SAMPLED = 64, 2**16  # of an embedding, so that a whole table of tokens takes little RAM
# How many adapters are measured. Most methods need the whole changed matrix for it, so those get few, and small ones.
_MOST_MEASURED, _MOST_OF_OTHERS, _LEAST_IN_GROUP = {"lora": 100, "lokr": 100}, 4, 3
_GOLDEN = (math.sqrt(5) - 1) / 2
_ROUNDING = 1e-6  # of a row, when a trainer restores its length


def described(adapter: Adapter | None) -> dict[str, Any]:
    settings = {} if adapter is None else {"scale": adapter.scale, "alpha": adapter.alpha, "rank": adapter.rank}
    return {key: value for key, value in settings.items() if value is not None}


class ModelChange:
    """An adapter's change is relative to the weight under it, and an embedding's to its first recorded value."""

    def __init__(self) -> None:
        self._starts: dict[tuple[int, torch.Size], Tensor] = {}
        self._sampled: dict[Adapter, list[int]] = {}  # with the ids of each one's tensors

    def choose(self, groups: Collection[Sequence[Tensor]], model_map: ModelMap) -> None:
        """Pick the adapters that every record measures."""
        params = [param for group in groups for param in group]
        adapters = {id(param): adapter for param in params if (adapter := model_map.adapter_of(param))}
        chosen = (_sample(group, adapters, len(group) / len(params)) for group in groups if group)
        self._sampled = {adapter: [] for adapter in chain.from_iterable(chosen)}
        for key, adapter in adapters.items():
            self._sampled.get(adapter, []).append(key)

    def measure(self, params: Iterable[Tensor], model_map: ModelMap) -> tuple[dict[int, float], dict[int, int]]:
        """By a tensor's id, its change if that is measured, and an embedding's count of unused rows if it has some."""
        changes, unused = dict[int, float](), {}
        for (adapter, keys), norm in zip(self._sampled.items(), change_norms(list(self._sampled)), strict=True):
            if norm is not None and (base := adapter.base_norm()):
                changes |= dict.fromkeys(keys, norm / base)
        for param in params:
            if model_map.role_of(param) is Role.EMBEDDING and is_readable(param):
                rows = torch.atleast_2d(param.detach()).flatten(1)
                now = rows[:, : max(_LEAST_COLUMNS, _SAMPLED // len(rows))].to("cpu", copy=True)
                start = self._starts.setdefault((id(param), now.shape), now)
                changes[id(param)], unused[id(param)] = _learnt(start, now)
        finite = {key: float(f"{value:.4g}") for key, value in changes.items() if math.isfinite(value)}
        return finite, {key: count for key, count in unused.items() if count}


def _sample(group: Sequence[Tensor], adapters: Mapping[int, Adapter], share: float) -> list[Adapter]:
    """The golden ratio spreads them over the blocks, and over each block's layers."""
    found = list(dict.fromkeys(adapters[id(param)] for param in group if id(param) in adapters))
    most = min((_MOST_MEASURED.get(each.method, _MOST_OF_OTHERS) for each in found), default=0)
    if most == _MOST_OF_OTHERS:
        sizes = {each: sum(map(torch.numel, each.tensors)) for each in found}
        usual = statistics.median_high(sizes.values())
        found = [each for each in found if sizes[each] <= usual]
    kept = max(_LEAST_IN_GROUP, most * share)
    return [each for place, each in enumerate(found) if place * _GOLDEN % 1 * len(found) < kept]


def _learnt(start: Tensor, now: Tensor) -> tuple[float, int]:
    """The median change of the rows that have learnt, and how many of the new tokens have not.

    Decay makes no large value larger, however it is rounded, and a change of length alone is no learning either.
    A trainer that trains a whole table for a few new tokens puts the other rows back after each step.
    """
    count, places = len(now), (now != start).any(1).nonzero().flatten()
    start, now = start[places].float(), now[places].float()
    sizes, lengths = start.abs(), start.norm(dim=1, keepdim=True)
    direction = start / lengths.clamp(min=1e-30)
    turned = (now - direction * (now * direction).sum(1, keepdim=True)).norm(dim=1, keepdim=True)
    change = (turned / torch.where(lengths > 0, lengths, turned)).flatten()  # a row that began at zero is all new
    has_learnt = ((now.abs() > sizes) & (sizes >= sizes.mean(1, keepdim=True))).any(1) & (change > _ROUNDING)
    if not has_learnt.any():
        return 0.0, 0
    are_new = len(places) < count / 2 and int(places[-1] - places[0]) < len(places)
    return float(change[has_learnt].median()), int((~has_learnt).sum()) if are_new else 0
