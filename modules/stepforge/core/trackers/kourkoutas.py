"""Kourkoutas-beta's shared statistic: how far each layer's gradient norm stands above its usual level."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor

from stepforge.core.group_reader import Group
from stepforge.core.groups import Groups
from stepforge.core.results import StepResults
from stepforge.core.trackers.base import Tracker
from stepforge.engine.batch import Batch, Member, State
from stepforge.engine.numbers import to_device
from stepforge.errors import StateError
from stepforge.notices import note
from stepforge.stages.moments import KourkoutasSettings
from stepforge.stages.spikes import spike, warmed
from stepforge.stages.tags import UNTAGGED, tags_of

# The rows of the table, under their keys in a checkpoint.
STATE_KEYS = ("kourkoutas_r_ema", "kourkoutas_norm", "kourkoutas_steps")
_OF_SPIKES = ("ema_alpha", "tiny_spike", "k_warmup_steps", "k_gradual_warmup")


class Tuning(NamedTuple):
    """One group's settings for Kourkoutas-beta."""

    ema_alpha: float
    tiny_spike: float
    k_warmup_steps: float
    beta2: float
    beta2_min: float
    k_gradual_warmup: bool

    @property
    def of_spikes(self) -> dict[str, float]:
        return {name: getattr(self, name) for name in _OF_SPIKES}


def default_layer_key(param: Tensor) -> Hashable:
    """Tensors of one shape are one layer, but each textual-inversion embedding or tagged tensor is its own."""
    is_embedding = param.dim() == 2 and 1 <= param.shape[0] <= 10 and param.shape[1] in (768, 1280, 4096)
    return (id(param),) if is_embedding or tags_of(param) != UNTAGGED else tuple(param.shape)


class KourkoutasHelper:
    """Keeps a running norm, the last norm and a step count for each parameter, all on one device.

    The spike is last / (last + running + tiny). A step uses the previous step's, so it needs no other tensor.
    """

    def __init__(self) -> None:
        self.layer_key_fn: Callable[[Tensor], Hashable] = default_layer_key
        self.table = torch.zeros(len(STATE_KEYS), 0, dtype=torch.float32, device="cpu")
        self.members: list[int] = []
        self._layers: list[list[int]] = []
        self._groups: list[tuple[Tuning, list[int]]] = []
        self._vectors: dict[str, Tensor] = {}
        self._spikes: dict[torch.device, Tensor] = {}
        self._last_spike: Tensor | None = None
        self._steps = 0

    def arrange(self, groups: Sequence[tuple[Tuning, Sequence[Member]]], count: int) -> None:
        """Sort into layers those of the optimizer's `count` parameters whose beta2 adapts."""
        layers: dict[Hashable, list[int]] = defaultdict(list)
        for _, members in groups:
            for member in members:
                layers[self.layer_key_fn(member.owner)].append(member.index)
        self._layers = list(layers.values())
        self.members = [index for layer in self._layers for index in layer]
        self._groups = [(tuning, [member.index for member in members]) for tuning, members in groups]
        self.renumber({index: index for index in self.members}, count)

    def renumber(self, moves: Mapping[int, int], count: int) -> None:
        """Move each column to its parameter's new index. Every other column starts at 0."""
        width = self.table.shape[1]
        sources = {new: old for old, new in moves.items() if old < width}
        columns = torch.tensor([sources.get(index, width) for index in range(count)], dtype=torch.int64, device="cpu")
        self.table = torch.nn.functional.pad(self.table, (0, 1)).index_select(1, to_device(columns, self.table.device))
        self._last_spike = None
        self.forget_derived()

    def retune(self, tunings: Sequence[Tuning]) -> None:
        """Take edited or scheduled settings, for the groups that `arrange` was given."""
        if any(new.of_spikes != old.of_spikes for new, (old, _) in zip(tunings, self._groups, strict=True)):
            self.forget_derived()
        self._groups = [(tuning, indices) for tuning, (_, indices) in zip(tunings, self._groups, strict=True)]

    def spikes(self, device: torch.device) -> Tensor:
        """Each parameter's spike, as [parameters, 1, 1]."""
        if device not in self._spikes:
            if self.table.device not in self._spikes:
                running, last, steps = self.table
                vectors = self._derived()
                share = warmed(steps, vectors["k_warmup_steps"], vectors["k_gradual_warmup"])
                self._spikes[self.table.device] = (spike(last, running, vectors["tiny_spike"]) * share).view(-1, 1, 1)
            self._spikes[device] = to_device(self._spikes[self.table.device], device)
        return self._spikes[device]

    def advance(self, results: StepResults, log_interval: int) -> None:
        """Take in the step's gradient norms, without waiting for the device."""
        home, count = results.home, self.table.shape[1]
        if home != self.table.device:
            self.table = to_device(self.table, home)
            self.forget_derived()
        self._last_spike = self.spikes(home)
        vectors = self._derived()
        # Rows padded with an extra zero: a scatter-add would sum in a different order on each run.
        last = results.table("grad_sq", count + 1, home)[vectors["layers"]].sum(1).sqrt()[vectors["layer_of"]]
        running, _, steps = self.table
        advanced = torch.stack([running.lerp(last, 1 - vectors["ema_alpha"]), last, steps + vectors["adapts"]])
        self.table = torch.where(results.table("ok", count, home).sum() > 0, advanced, self.table)
        self._spikes = {}
        self._steps += 1
        if log_interval and self._steps % log_interval == 0:
            stats = self.last_beta2_stats
            note(f"Kourkoutas beta2: mean {stats['mean']:.4f}, min {stats['min']:.4f}, max {stats['max']:.4f}")

    @property
    def last_beta2_stats(self) -> dict[str, float]:
        """The layers' beta2 in the latest step. Reading it waits for the device."""
        if self._last_spike is None:
            return {}
        spikes = self._last_spike.view(-1).tolist()
        tunings = {index: tuning for tuning, indices in self._groups for index in indices}
        firsts = [(tunings[layer[0]], spikes[layer[0]]) for layer in self._layers]
        betas = [tuning.beta2 - (tuning.beta2 - tuning.beta2_min) * height for tuning, height in firsts]
        return {"mean": sum(betas) / len(betas), "min": min(betas), "max": max(betas)}

    def export(self, started: set[int]) -> dict[int, dict[str, Tensor]]:
        """The table's columns as entries of a checkpoint, by parameter index."""
        columns, adapting = self.table.T.cpu(), started.intersection(self.members)
        return {
            index: {key: value.clone() for key, value in zip(STATE_KEYS, columns[index], strict=True)}
            for index, steps in enumerate(columns[:, -1].tolist())
            if steps > 0 or index in adapting  # torch.distributed.checkpoint loads only keys that are there
        }

    def restore(self, saved: Mapping[int, Mapping[str, Any]], count: int) -> None:
        """Fill the table from what `export` gave."""
        rows = [[float(saved.get(index, {}).get(key, 0)) for index in range(count)] for key in STATE_KEYS]
        self.table = torch.tensor(rows, dtype=torch.float32, device="cpu")
        self._last_spike = None
        self.forget_derived()

    def forget_derived(self) -> None:
        self._vectors, self._spikes = {}, {}

    def _derived(self) -> dict[str, Tensor]:
        if not self._vectors:
            count = self.table.shape[1]
            widest = max(map(len, self._layers))
            layers = [layer + [count] * (widest - len(layer)) for layer in [*self._layers, []]]
            layer_of = {index: number for number, layer in enumerate(self._layers) for index in layer}
            tunings = {index: tuning for tuning, indices in self._groups for index in indices}
            vectors = {
                "layers": torch.tensor(layers, device="cpu"),
                "adapts": torch.tensor([index in layer_of for index in range(count)], device="cpu"),
                "layer_of": torch.tensor([layer_of.get(i, len(self._layers)) for i in range(count)], device="cpu"),
            }
            for name in _OF_SPIKES:
                values = [getattr(tunings[index], name) if index in tunings else 0 for index in range(count)]
                vectors[name] = torch.tensor(values, dtype=torch.float32, device="cpu")
            self._vectors = {name: to_device(vector, self.table.device) for name, vector in vectors.items()}
        return self._vectors


class Kourkoutas(Tracker):
    """Gives `SecondMoment` each tensor's spike, and keeps the helper in line with the groups."""

    supplies = "spike"
    switch: ClassVar[str] = "kourkoutas_beta"

    def __init__(self) -> None:
        self.helper = KourkoutasHelper()
        self._arrangement: list[Any] = []  # what the layers were last worked out from

    def start(self, groups: Groups) -> None:
        self.helper.layer_key_fn = getattr(groups.optimizer, "layer_key_fn", None) or default_layer_key

    def settings_of(self, groups: Groups, group: Group) -> KourkoutasSettings:
        settings: KourkoutasSettings = groups.settings_of(group)
        return settings

    def adapting(self, groups: Groups, group: Group) -> list[Member]:
        """The group's parameters whose beta2 adapts."""
        return [groups.index.member_of(param) for param in dict.fromkeys(group["params"])]

    def choice(self, groups: Groups, group: Group) -> Hashable:
        """Whatever `adapting` depends on besides the group's parameters."""
        return None

    def switched_on(self, groups: Groups) -> list[Group]:
        return [group for group in groups if group.get(self.switch)]

    def begin_step(self, groups: Groups) -> None:
        listed = [(group, self.settings_of(groups, group)) for group in self.switched_on(groups)]
        tuned = [(group, _tuning(settings)) for group, settings in listed if settings.kourkoutas_beta]
        count = len(groups.index.members)
        arrangement = [count, *((id(group), self.choice(groups, group)) for group, _ in tuned)]
        if arrangement != self._arrangement:
            self._arrangement = arrangement
            self.helper.arrange([(tuning, self.adapting(groups, group)) for group, tuning in tuned], count)
        self.helper.retune([tuning for _, tuning in tuned])

    def supply(self, groups: Groups, batch: Batch, steps_done: Callable[[], Tensor]) -> Tensor:
        return batch.rows_of(self.helper.spikes(batch.device))

    def end_step(self, groups: Groups, results: StepResults) -> None:
        if self.helper.members:
            self.helper.advance(results, max((self.settings_of(groups, each).k_logging for each in groups), default=0))

    def renumber(self, moves: Mapping[int, int], count: int) -> None:
        self.helper.renumber(moves, count)
        self._arrangement = []

    def saved_entries(self, started: set[int]) -> Mapping[int, State]:
        return self.helper.export(started)

    def read(self, state: State, remark: str) -> dict[str, float]:
        return {name: _number(state.pop(name)) for name in STATE_KEYS if name in state}

    def load(self, groups: Groups, found: Mapping[Tensor, Any]) -> None:
        saved = {groups.index.member_of(param).index: numbers for param, numbers in found.items()}
        self.helper.restore(saved, len(groups.index.members))
        self._arrangement = []

    def pickled(self) -> KourkoutasHelper:
        return self.helper

    def unpickle(self, groups: Groups, pickled: KourkoutasHelper) -> None:
        self.helper = pickled
        self.helper.forget_derived()  # its cache is keyed by device, and torch.load may have moved the tensors


def _tuning(settings: KourkoutasSettings) -> Tuning:
    return Tuning(*(getattr(settings, name) for name in Tuning._fields))


def _number(value: Any) -> float:
    try:
        return float(value)
    except (TypeError, ValueError, RuntimeError):
        raise StateError(f"it holds {value!r} where Kourkoutas-beta needs a number") from None
