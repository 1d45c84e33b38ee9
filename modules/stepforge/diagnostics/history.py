"""Reads diagnostics files into one table of layers by steps."""

import json
import math
import statistics
from bisect import bisect_left
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import pairwise
from pathlib import Path
from typing import Any

from stepforge.diagnostics.journal import (
    DEFAULT_FOLDER,
    FORMAT_KEY,
    FORMAT_VERSION,
    IN_RUN,
    RANK_MARK,
    SCORES_KEY,
    SUFFIX,
)
from stepforge.errors import ConfigError, naming

FIGURES = ("grad", "weight", "update", "lost", "beta2", "learnt", "change")
_COUNTS = ("skipped", "unused")
_ADAPTER_ROLES = ("down", "up", "factor", "rotation", "added")
_MOST_TOKENS = 32
_LARGEST = 1e45  # beyond any sum of fp32 values in a record. NaN is not below it either
_SWITCH_ON = "Train with diagnostics=true, which records from the first step, or with keep_best=true."


@dataclass(eq=False)
class Group:
    name: str
    takes_pairs: bool = False  # its rate is then about a step's change to a layer, whatever the adapter's alpha
    rates: dict[int, dict[str, float]] = field(default_factory=dict)  # by step: lr, and any d with its settings

    def series(self, key: str) -> dict[int, float]:
        return {step: rates[key] for step, rates in self.rates.items() if key in rates}

    def highest(self, key: str) -> float:
        """0 for a setting that it lacks."""
        return max(self.series(key).values(), default=0.0)

    @property
    def is_warming_up(self) -> bool:
        """By the trainer's schedule, or by the optimizer's own."""
        rates = self.series("lr")
        is_rising = all(before < after for before, after in pairwise(rates.values()))
        return is_rising or max(rates) < self.highest("warmup_steps")

    @property
    def warm_steps(self) -> float:
        """How many steps the run has taken, with those of a warm-up counting half."""
        rates = self.series("lr")
        return max(rates) - (max(rates, key=rates.__getitem__) + self.highest("warmup_steps")) / 2

    @property
    def full_steps(self) -> float:
        """How many steps at its highest rate the run is worth. The rate is taken to rise to the first record."""
        points, highest = [(0, 0.0), *self.series("lr").items()], self.highest("lr")
        area = sum((end - start) * (before + after) / 2 for (start, before), (end, after) in pairwise(points))
        return max(1.0, area / highest - self.highest("warmup_steps") / 2) if highest > 0 else 1.0


@dataclass(eq=False)
class Layer:
    """Each figure is by step, and lacks the steps in which the layer had no good gradient."""

    name: str
    shape: tuple[int, ...]
    dtype: str
    is_adapter: bool
    group: Group
    role: str = ""  # as in the map of the model. Format 1 has none
    adapter: dict[str, float] = field(default_factory=dict)  # its scale, alpha and rank, where they are known
    is_stochastic: bool = False  # its rounding
    has_had_slope: bool = False  # a gradient other than zero, at any record
    grad: dict[int, float] = field(default_factory=dict)  # the norm
    weight: dict[int, float] = field(default_factory=dict)  # the RMS, before the step
    update: dict[int, float] = field(default_factory=dict)  # the RMS, before rounding
    lost: dict[int, float] = field(default_factory=dict)
    beta2: dict[int, float] = field(default_factory=dict)
    learnt: dict[int, float] = field(default_factory=dict)  # the update without its decay, where that is most of it
    change: dict[int, float] = field(default_factory=dict)  # by its adapter or embedding, before the step
    unused: dict[int, float] = field(default_factory=dict)  # a table's new tokens that have not learnt, beside others
    skipped: dict[int, float] = field(default_factory=dict)  # so far
    unreached: dict[int, bool] = field(default_factory=dict)  # the steps by which it had never had a gradient

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def is_matrix(self) -> bool:
        return len(self.shape) > 1 and self.role not in ("vector", "magnitude")

    @property
    def has_few_rows(self) -> bool:
        return len(self.shape) == 2 and self.shape[0] <= _MOST_TOKENS

    @property
    def learning(self) -> dict[int, float]:
        """`update` apart from decay, in the steps that had a gradient to follow."""
        return {step: self.learnt.get(step, size) for step, size in self.update.items() if self.grad[step]}

    @property
    def ratio(self) -> dict[int, float]:
        return {step: self.update[step] / weight for step, weight in self.weight.items() if weight}


@dataclass
class History:
    files: list[Path] = field(default_factory=list)
    algorithm: str = ""
    steps: list[int] = field(default_factory=list)
    layers: list[Layer] = field(default_factory=list)
    remarks: list[str] = field(default_factory=list)  # about the files
    scores: Path | None = None  # the run's record of keep_best
    forgotten: int = 0  # records that were read and let go

    @property
    def groups(self) -> list[Group]:
        return list(dict.fromkeys(layer.group for layer in self.layers))


def medians(series: Iterable[Mapping[int, float]]) -> dict[int, float]:
    by_step = defaultdict(list)
    for each in series:
        for step, value in each.items():
            by_step[step].append(value)
    return {step: statistics.median(values) for step, values in sorted(by_step.items())}


def read_history(run: Path) -> History:
    """`run` is a file, a folder of them, of which the newest is read, or a folder of `stepforge train`."""
    history = History()
    history.files = _files_of(run, history.remarks)
    reader = Reader(history)
    for path in history.files:
        with naming(path):
            reader.read(path)
    if not history.steps:
        cause = " ".join(history.remarks) or "The run may have ended before its first step."
        raise ConfigError(f"{history.files[-1]} holds no whole record. {cause}")
    return history


def _files_of(run: Path, remarks: list[str]) -> list[Path]:
    if run.is_file():
        return [run]
    if not run.is_dir():
        raise ConfigError(f"There is no file or folder {str(run)!r}. {_SWITCH_ON}")
    for folder in (run / IN_RUN, run, run / DEFAULT_FOLDER):
        found = sorted(folder.glob(f"[0-9]*{SUFFIX}"))
        leading = [path for path in found if RANK_MARK not in path.name] or found
        if leading and folder.name == IN_RUN and (folder.parent / "config.json").is_file():
            return leading  # one for each time that the run was resumed
        if len(found) > 1:
            remarks.append(f"{folder} holds {len(found)} files. This is the newest. Name another to see that.")
        if leading:
            return leading[-1:]
    if inner := sorted({path.parent for depth in ("*", "*/*") for path in run.glob(f"{depth}/[0-9]*{SUFFIX}")}):
        raise ConfigError(f"{run} holds the diagnostics of other runs. Name one, such as {inner[-1]}.")
    raise ConfigError(f"{run} holds no diagnostics. {_SWITCH_ON}")


class Reader:
    def __init__(self, history: History) -> None:
        self._history = history
        self._layers: dict[tuple[Any, ...], Layer] = {}
        self._groups: dict[tuple[Any, ...], Group] = {}
        self._parts: dict[Any, tuple[list[Group], list[Layer]]] = {}
        self._latest: dict[Any, int] = {}  # each part's last step

    def read(self, path: Path) -> None:
        self._parts.clear()
        damaged, has_header = [], False
        with path.open(encoding="utf-8-sig", errors="replace") as stream:
            for number, line in enumerate(stream, 1):
                try:
                    has_header |= bool(line.strip()) and self.take(json.loads(line))
                except ConfigError:
                    raise
                except (ValueError, LookupError, TypeError, AttributeError, OverflowError, RecursionError):
                    damaged.append(number)
        if damaged and not (has_header or self._parts):
            if len(self._history.files) == 1:
                raise ConfigError("it is not a diagnostics file, or it is cut off within its first line.")
            self._history.remarks.append(f"{path.name} is not a diagnostics file, and was left out.")
        elif damaged:
            more = f" and {len(damaged) - 1} more" if len(damaged) > 1 else ""
            self._history.remarks.append(
                f"Line {damaged[0]}{more} of {path.name} is cut off or damaged, and was left out."
            )

    def take(self, entry: dict[str, Any]) -> bool:
        """Whether it is the file's header."""
        if FORMAT_KEY in entry:
            if entry[FORMAT_KEY] not in range(1, FORMAT_VERSION + 1):
                raise ConfigError(f"it has format {entry[FORMAT_KEY]!r}, which needs a newer stepforge.")
        elif SCORES_KEY in entry:
            self._history.scores = Path(entry[SCORES_KEY])
        elif "layers" in entry:
            self._describe(entry)
        else:
            self._record(entry)
        return FORMAT_KEY in entry

    def _describe(self, entry: dict[str, Any]) -> None:
        """Parts that each step a piece of one model have their groups in common."""
        part = entry["part"]
        self._parts.pop(part, None)  # if this line is damaged, its records must not go to the layers of the last
        names = [str(name) or f"group {number}" for number, name in enumerate(entry["groups"])]
        takes_pairs = bool(entry.get("takes_pairs"))
        groups = [self._groups.setdefault(key, Group(key[1], takes_pairs)) for key in enumerate(names)]
        layers, seen = [], Counter[str]()
        for place, each in enumerate(entry["layers"]):
            shape, group = tuple(map(int, each["shape"])), groups[each["group"]]
            if min(shape, default=1) < 1 or math.prod(shape) >= 2**63:
                raise ValueError(shape)
            name = str(each["name"]) or f"tensor {f'{part}.' if part else ''}{place} of {group.name}"
            seen[name] += 1
            key = (part, name, seen[name], shape)
            role, settings = str(each.get("role", "")), each.get("adapter", {})
            is_adapter = role in _ADAPTER_ROLES or bool(settings) if role else bool(each["is_adapter"])
            if key not in self._layers:
                self._layers[key] = Layer(name, shape, str(each["dtype"]), is_adapter, group)
                self._history.layers.append(self._layers[key])
            layer = self._layers[key]
            layer.role, layer.is_stochastic = role, bool(each["is_stochastic"])
            layer.adapter = {str(name): _number(value) for name, value in settings.items()}
            layers.append(layer)
        self._history.algorithm, self._parts[part] = str(entry["algorithm"]), (groups, layers)

    def _record(self, entry: dict[str, Any]) -> None:
        """All of it is checked before any is taken."""
        part, step = entry["part"], int(_number(entry["step"]))
        groups, layers = self._parts[part]
        rates = [{str(key): _number(value) for key, value in each.items()} for each in entry["groups"]]
        rated = list(zip(groups, rates, strict=True))
        columns = {name: _column(entry[name], layers) for name in FIGURES if name in entry}
        is_ragged = len({frozenset(columns.get(name, ())) for name in FIGURES[:4]}) > 1
        if is_ragged or step < 1 or any("lr" not in each for each in rates):
            raise ValueError
        columns |= {name: {layers[place]: _number(count) for place, count in entry.get(name, ())} for name in _COUNTS}
        columns["unreached"] = {layers[place]: True for place in entry["unreached"]}
        if step <= self._latest.get(part, 0):
            self._rewind(step)
        self._latest[part] = step
        steps = self._history.steps
        if step not in steps[(place := bisect_left(steps, step)) : place + 1]:
            steps.insert(place, step)
        for group, values in rated:
            group.rates[step] = values
        for name, column in columns.items():
            for layer, value in column.items():
                getattr(layer, name)[step] = value
        for layer, norm in columns.get("grad", {}).items():
            layer.has_had_slope |= norm > 0

    def _rewind(self, step: int) -> None:
        """The run went back to a checkpoint, so what followed that no longer happened."""
        self._drop(slice(bisect_left(self._history.steps, step), None))
        self._latest.clear()

    def forget(self, place: int) -> None:
        """Let go of the record at this place."""
        self._history.forgotten += 1
        self._drop(slice(place, place + 1))

    def _drop(self, places: slice) -> None:
        history = self._history
        steps, names = history.steps[places], (*FIGURES, *_COUNTS, "unreached")
        tables = [table for layer in history.layers for name in names if (table := getattr(layer, name))]
        for table in (*tables, *(group.rates for group in self._groups.values())):
            for step in steps:
                table.pop(step, None)
        del history.steps[places]


def _column(values: Sequence[Any], layers: Sequence[Layer]) -> dict[Layer, float]:
    column = {layer: value for layer, value in zip(layers, values, strict=True) if value is not None}
    if not sum(map(abs, column.values())) < _LARGEST:  # one check for all, as a live run reads every record
        raise ValueError
    return column


def _number(value: Any) -> float:
    if not abs(value) < _LARGEST:
        raise ValueError(value)
    return float(value)
