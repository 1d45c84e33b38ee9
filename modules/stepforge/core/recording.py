"""The part of diagnostics that the optimizers of one run share."""

import weakref
from collections import defaultdict
from collections.abc import Callable, Iterable
from typing import ClassVar, NamedTuple

import torch.distributed as dist
from torch import Tensor

from stepforge.core.group_reader import Group
from stepforge.core.groups import Groups
from stepforge.core.model_change import ModelChange
from stepforge.core.param_index import names_in
from stepforge.diagnostics.board import Board
from stepforge.diagnostics.journal import Journal
from stepforge.diagnostics.live import Watch
from stepforge.engine.plans import ShapePlanner
from stepforge.model_map import ModelMap, map_of


class Survey(NamedTuple):
    """The model before a recorded step. The tables are those of `ModelChange.measure`."""

    model_map: ModelMap
    changes: dict[int, float]
    unused: dict[int, int]


class Recording:
    """The diagnostics files, the map of the model, and the dry kernels.

    Those have a compiler of their own, so that one which fails to build cannot change the real steps' back end.
    """

    _waiting: ClassVar[Callable[[], "Recording | None"]] = lambda: None  # the one that has recorded nothing yet

    def __init__(self, *optimizers: Groups) -> None:
        self.shapes = ShapePlanner()
        self.optimizers = weakref.WeakValueDictionary({id(each): each for each in optimizers})  # keeps their order
        self.parts = 0  # how many of them have written to it
        self.rounds = 0  # how many steps it has recorded
        self.pending: set[int | None] = set()  # the parts that have written the step that is being recorded
        self.has_told_of_eager = False
        self._journals: dict[str | None, Journal] = {}
        self._expected = 0  # how many parts have diagnostics on
        self._map = ModelMap([], {}, {})
        self._mapped: set[int] = set()
        self._change = ModelChange()
        self._survey: Survey | None = None

    @staticmethod
    def joined_by(optimizer: Groups) -> "Recording":
        """A run's optimizers are all built before any of them steps. One that is built later begins another run."""
        recording = Recording._waiting() or Recording()
        Recording._waiting = weakref.ref(recording)
        recording.optimizers[id(optimizer)] = optimizer
        return recording

    def journal(self, folder: str | None) -> Journal:
        """This rank's diagnostics file in `folder`."""
        if folder not in self._journals:
            rank = dist.get_rank() if dist.is_available() and dist.is_initialized() else 0
            self._journals[folder] = Journal(folder, rank, [Board] if rank else [Board, Watch])
        return self._journals[folder]

    def survey(self, asking: Groups) -> Survey:
        """The first optimizer to take a recorded step measures for all, so that no adapter is seen half stepped."""
        if Recording._waiting() is self:
            Recording._waiting = lambda: None
        is_mapped = all(id(p) in self._mapped for _, group in _watched([asking]) for p in group["params"])
        if self._survey is None or not self.pending or not is_mapped:
            # An optimizer may be gone, or its constructor may have failed.
            whole = [each for each in self.optimizers.values() if hasattr(each.optimizer, "param_groups")]
            self._expected, watched = sum(bool(_watched([each])) for each in whole), _watched(whole)
            by_number: dict[int, list[Tensor]] = defaultdict(list)  # as the report joins the parts' groups
            for number, group in watched:
                by_number[number] += group["params"]
            params = {id(p): p for each in by_number.values() for p in each}
            if params.keys() != self._mapped:
                names = names_in(group for _, group in watched)
                self._map, self._mapped = map_of(list(params.values()), names), set(params)
                self._change.choose(by_number.values(), self._map)
            self._survey = Survey(self._map, *self._change.measure(params.values(), self._map))
        return self._survey

    def add(self, part: int | None) -> None:
        """That part has written its record."""
        self.pending.add(part)
        if len(self.pending) >= self._expected:
            self.end_round()

    def end_round(self) -> None:
        """Every optimizer that was going to record this step has done so."""
        self.rounds, self._survey = self.rounds + 1, None
        self.pending.clear()
        for journal in self._journals.values():
            journal.end_step()


def _watched(optimizers: Iterable[Groups]) -> list[tuple[int, Group]]:
    """The groups that have diagnostics on, with their numbers."""
    return [(number, group) for each in optimizers for number, group in enumerate(each) if group.get("diagnostics")]
