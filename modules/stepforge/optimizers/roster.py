"""An optimizer's parameters in order, with each one's label and group."""

from torch import Tensor
from torch.optim import Optimizer

from stepforge.engine.batch import Member
from stepforge.errors import StepError
from stepforge.optimizers.groups import Group
from stepforge.optimizers.sharding import Sharding


class Roster:
    """Hosts edit and replace `param_groups`, so a parameter that is not known has them listed again."""

    def __init__(self, optimizer: Optimizer, sharding: Sharding) -> None:
        self._optimizer, self._sharding = optimizer, sharding
        self.members: list[Member] = []
        self._by_id: dict[int, Member] = {}  # a parameter's, and its stand-in's
        self._groups: dict[int, Group] = {}

    def list_again(self) -> None:
        groups = self._optimizer.param_groups
        self.members = []
        for number, group in enumerate(groups):
            for place, param in enumerate(group["params"]):
                name = repr(group["param_names"][place]) if "param_names" in group else f"{place} of group {number}"
                label = f"parameter {name} {tuple(param.shape)}"
                self.members.append(self._sharding.member(param, len(self.members), label))
        self._by_id = {id(each): member for member in self.members[::-1] for each in (member.owner, member.param)}
        self._groups = {id(param): group for group in groups for param in group["params"]}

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
