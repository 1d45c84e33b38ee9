"""An optimizer's parameters in order, with each one's label and group."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

from torch import Tensor

from stepforge.core.group_reader import Group
from stepforge.core.sharding import Sharding
from stepforge.engine.batch import Member, are_same
from stepforge.errors import StepError

UNNAMED = ""  # in `param_names`, for a parameter that joined named ones without a name


def names_in(groups: Iterable[Group]) -> dict[int, str]:
    """By a parameter's id, for the groups that have names."""
    pairs = (zip(group["params"], group.get("param_names") or (), strict=False) for group in groups)
    return {id(param): str(name) for each in pairs for param, name in each}


class _Listed(NamedTuple):
    """A group as it was when it was listed."""

    group: Group
    params: list[Tensor]
    names: list[str] | None


class ParamIndex:
    """A snapshot of `param_groups`, which trainers edit and replace."""

    def __init__(self, sharding: Sharding) -> None:
        self._sharding = sharding
        self.members: list[Member] = []
        self.first_listings: list[Tensor | None] = []  # one a member, and None where a tied weight comes again
        self.distinct = 0  # how many parameters there are
        self._listed: list[_Listed] = []
        self._by_id: dict[int, Member] = {}  # a parameter's, and its stand-in's
        self._group_by_id: dict[int, Group] = {}
        self._names: dict[int, str] = {}

    def matches(self, groups: Sequence[Group]) -> bool:
        """Whether the groups still hold the same parameters and names."""
        return len(groups) == len(self._listed) and all(
            group is listed.group
            and are_same(group["params"], listed.params)
            and group.get("param_names") == listed.names
            for group, listed in zip(groups, self._listed, strict=True)
        )

    def edits(self) -> list[tuple[list[Tensor], list[Tensor]]]:
        """The parameters that each listed group had, and those that it has now."""
        return [(listed.params, listed.group["params"]) for listed in self._listed]

    def list_again(self, groups: Sequence[Group]) -> None:
        """Take a new snapshot. Names stay with their parameters, unless the trainer has rewritten them too.

        They stay in their places if an engine has swapped a group's parameters for shards or copies of them.
        """
        earlier_names = [listed.names for listed in self._listed]
        fresh = ParamIndex(self._sharding)  # listing may raise
        fresh._names = dict(self._names)
        for group in groups:
            is_swapped = not any(map(self.holds, group["params"])) and any(
                group is listed.group and [p.shape for p in group["params"]] == [p.shape for p in listed.params]
                for listed in self._listed
            )
            fresh.append(group, stale_names=group.get("param_names") in earlier_names and not is_swapped)
        fresh._names = {key: name for key, name in fresh._names.items() if key in fresh._group_by_id}
        vars(self).update(vars(fresh))

    def append(self, group: Group, *, stale_names: bool = False) -> None:
        """Add a group's parameters at the end."""
        params, number = group["params"], len(self._listed)
        names = group.get("param_names")
        if names is not None and (stale_names or len(names) != len(params)):
            names = group["param_names"] = [self._names.get(id(param), UNNAMED) for param in params]
        members = []
        for position, param in enumerate(params):
            name = repr(names[position]) if names and names[position] else f"{position} of group {number}"
            label = f"parameter {name} {tuple(param.shape)}"
            members.append(self._sharding.member(param, len(self.members) + position, label))
        self.members = self.members + members  # a new list, by which its readers notice the change
        self._listed.append(_Listed(group, list(params), None if names is None else names[:]))
        self._names.update(zip(map(id, params), names or (), strict=False))
        for member in members:
            self.first_listings.append(None if self.holds(member.owner) else member.owner)
            self._group_by_id[id(member.owner)] = group
            for each in (member.owner, member.param):
                self._by_id.setdefault(id(each), member)
        self.distinct = len(self._group_by_id)

    def holds(self, param: Tensor) -> bool:
        return id(param) in self._by_id

    def member_of(self, param: Tensor) -> Member:
        if id(param) not in self._by_id:
            raise StepError(f"A parameter of shape {tuple(param.shape)} does not belong to this optimizer.")
        return self._by_id[id(param)]

    def members_of(self, params: Iterable[Tensor]) -> list[Member]:
        """A quicker `member_of`, for parameters that are known to be listed."""
        return list(map(self._by_id.__getitem__, map(id, params)))

    def group_of(self, param: Tensor) -> Group:
        owner = self.member_of(param).owner
        return self._group_by_id[id(owner)]
