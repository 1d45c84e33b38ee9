"""An optimizer's parameters in order, with each one's label and group."""

import weakref

from torch import Tensor
from torch.optim import Optimizer

from stepforge.engine.party import Member
from stepforge.errors import StepError
from stepforge.optimizers.groups import Group
from stepforge.optimizers.sharding import Sharding


class Roster:
    """Hosts edit and replace `param_groups`, so a parameter that is not known has them listed again."""

    def __init__(self, optimizer: Optimizer, sharding: Sharding) -> None:
        self._optimizer: Optimizer = weakref.proxy(optimizer)
        self._sharding = sharding
        self.members: list[Member] = []
        self._by_id: dict[int, Member] = {}  # a parameter's, and its stand-in's
        self._groups: dict[int, Group] = {}

    def list_again(self) -> None:
        self.members, self._by_id, self._groups = [], {}, {}
        for number, group in enumerate(self._optimizer.param_groups):
            self._list(number, group)

    def list_newest(self) -> None:
        *earlier, newest = self._optimizer.param_groups
        if sum(len(group["params"]) for group in earlier) == len(self.members):
            self._list(len(earlier), newest)
        else:
            self.list_again()

    def _list(self, number: int, group: Group) -> None:
        for place, param in enumerate(group["params"]):
            name = repr(group["param_names"][place]) if "param_names" in group else f"{place} of group {number}"
            member = self._sharding.member(param, len(self.members), f"parameter {name} {tuple(param.shape)}")
            self.members.append(member)
            self._groups[id(param)] = group
            for each in (member.owner, member.param):
                self._by_id.setdefault(id(each), member)

    @property
    def distinct(self) -> int:
        """How many parameters there are. A tied weight may be listed twice."""
        return len(self._groups)

    def catch_up(self) -> None:
        if sum(len(group["params"]) for group in self._optimizer.param_groups) != len(self.members):
            self.list_again()

    def member_of(self, param: Tensor) -> Member:
        if id(param) not in self._by_id:
            self.list_again()
            if id(param) not in self._by_id:
                raise StepError(f"A parameter of shape {tuple(param.shape)} does not belong to this optimizer.")
        return self._by_id[id(param)]

    def group_of(self, param: Tensor) -> Group:
        owner = self.member_of(param).owner
        return self._groups[id(owner)]
