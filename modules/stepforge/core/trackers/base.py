"""A tracker is the part of an algorithm that lives outside the kernels, such as Prodigy's d."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any, ClassVar

from torch import Tensor

from stepforge.core.group_reader import Group
from stepforge.core.groups import Groups
from stepforge.core.results import StepResults
from stepforge.engine.batch import Batch, State


class Tracker:
    """Override the methods that you need. Most algorithms need no tracker at all.

    `groups` is passed to each call. Do not keep it: that reference cycle would delay freeing a deleted optimizer.
    """

    group_keys: tuple[str, ...] = ()  # the keys that it keeps in each group, which the settings may then read
    supplies: ClassVar[str] = ""  # the name under which stages ask for the result of `supply`
    not_shared: ClassVar[Mapping[str, str]] = {}  # by group key, a warning for a model split among several optimizers
    # Settings under which a tensor has all the state that its first step makes, if a later step frees some.
    keeps_all_state: ClassVar[Mapping[str, Any]] = {}

    # Groups

    def start(self, groups: Groups) -> None:
        """Called once, as the optimizer is built and before it has any group."""

    def tidy(self, groups: Groups, edited: Iterable[Group]) -> None:
        """Normalise what a trainer has written into these groups, before they are read or saved."""

    def admit(self, groups: Groups, group: Group) -> None:
        """Set up a new group, whose settings have been checked. Raise to refuse it."""

    def derive(self, groups: Groups, group: Group) -> Mapping[str, Any]:
        """Values that add to the group's settings or override them. Call `groups.forget_plans` when they change."""
        return {}

    def renumber(self, moves: Mapping[int, int], count: int) -> None:
        """Follow an edit to the parameter lists. `moves` maps each remaining parameter's old index to its new one."""

    # Steps

    def begin_step(self, groups: Groups) -> None:
        """Called before the first parameter of a step is updated."""

    def supply(self, groups: Groups, batch: Batch, steps_done: Callable[[], Tensor]) -> Tensor:
        """One value for each member of the batch, as [members, 1, 1]."""
        raise NotImplementedError

    def end_step(self, groups: Groups, results: StepResults) -> None:
        """Called after the last parameter of a step is updated, with the stages' tallies."""

    def diagnostics(self, groups: Groups, group: Group) -> Mapping[str, float]:
        """Values that a diagnostics record holds beside the group's rate."""
        return {}

    # Checkpoints and pickles

    def saved_entries(self, started: set[int]) -> Mapping[int, State]:
        """Entries to add to the saved state, by parameter index. The `started` have state already."""
        return {}

    def saved_remark(self, groups: Groups, param: Tensor) -> str:
        """Text to save in the parameter's label. Unlike a new key, it leaves earlier sharded checkpoints loadable."""
        return ""

    def read(self, state: State, remark: str) -> Any:
        """Check and return its part of one parameter's checkpoint, and remove its entries from `state`, a copy."""

    def load(self, groups: Groups, found: Mapping[Tensor, Any]) -> None:
        """Called once a checkpoint is installed. `found` holds what `read` returned for each parameter."""

    def pickled(self) -> Any:
        """What a pickle or a copy of the optimizer must hold for this tracker."""

    def unpickle(self, groups: Groups, pickled: Any) -> None:
        """Restore what `pickled` returned."""
