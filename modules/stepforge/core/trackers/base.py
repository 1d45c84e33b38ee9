"""A tracker is the part of an algorithm that lives outside the kernels, such as Prodigy's d."""

from collections.abc import Callable, Iterable, Mapping
from typing import TYPE_CHECKING, Any, ClassVar

from torch import Tensor

from stepforge.core.group_reader import Group
from stepforge.core.results import StepResults
from stepforge.engine.batch import Batch, State

if TYPE_CHECKING:
    from stepforge.core.groups import Groups


class Tracker:
    """Each optimizer has one of every class in its `trackers`, and calls these methods. Most algorithms need none.

    A tracker must not keep `groups`: in such a cycle, a deleted optimizer's state would wait for the garbage collector.
    """

    group_keys: ClassVar[tuple[str, ...]] = ()  # what it keeps in each group, which the settings may then read
    supplies: ClassVar[str] = ""  # the name under which stages want what `supply` gives

    def __init__(self, groups: "Groups") -> None:
        """The optimizer has no groups yet."""

    # Groups

    def tidy(self, groups: "Groups", edited: Iterable[Group]) -> None:
        """Rewrite what a host may have put into these groups, before they are read or saved."""

    def admit(self, groups: "Groups", group: Group) -> None:
        """A new group has been checked. Raising refuses it."""

    def derive(self, groups: "Groups", group: Group) -> Mapping[str, Any]:
        """Further values for the group's settings."""
        return {}

    def renumber(self, moves: Mapping[int, int], count: int) -> None:
        """A host has edited the parameters. `moves` gives the new index for each old one that stays."""

    # Steps

    def begin_step(self, groups: "Groups") -> None:
        """Before the first parameter of a step moves."""

    def supply(self, groups: "Groups", batch: Batch, steps_done: Callable[[], Tensor]) -> Tensor:
        """One value for each member of the batch, as [members, 1, 1]."""
        raise NotImplementedError

    def end_step(self, groups: "Groups", results: StepResults) -> None:
        """After the last one has, with the stages' tallies."""

    # Checkpoints and pickles

    def saved_entries(self) -> Mapping[int, State]:
        """What to add to the saved state of the parameters with these indices."""
        return {}

    def saved_remark(self, groups: "Groups", param: Tensor) -> str:
        """Text for the parameter's label. Unlike a new key, it leaves earlier sharded checkpoints loadable."""
        return ""

    def read(self, state: State, remark: str) -> Any:
        """Check and return its part of one parameter's checkpoint, and take its entries out of `state`, a copy."""

    def load(self, groups: "Groups", found: Mapping[Tensor, Any]) -> None:
        """The checkpoint has been accepted and installed. `found` holds what `read` returned."""

    def pickled(self) -> dict[str, Any]:
        """What a pickle or a copy of the optimizer must hold. Released pickles fix these names."""
        return {}

    def unpickle(self, groups: "Groups", attributes: Mapping[str, Any]) -> None:
        pass
