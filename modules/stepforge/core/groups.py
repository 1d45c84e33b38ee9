"""An optimizer's parameter groups as they now stand: their parameters, their typed settings and their plans."""

import weakref
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from stepforge.core.group_reader import Group, GroupReader
from stepforge.core.param_index import ParamIndex
from stepforge.core.sharding import Sharding
from stepforge.core.trackers.averages import Averages
from stepforge.core.trackers.clipping import GlobalNorm, OwnSquares
from stepforge.core.trackers.lora_plus import LoraMatrices
from stepforge.core.trackers.paging import Paging
from stepforge.core.trackers.siblings import Siblings
from stepforge.engine.batch import Batch, Member
from stepforge.engine.numbers import to_device
from stepforge.engine.plans import Execution, GroupPlan
from stepforge.engine.recipe import Recipe, fit
from stepforge.errors import ConfigError
from stepforge.notices import note, warn
from stepforge.options.arguments import is_argument
from stepforge.options.constraints import check_shardable
from stepforge.stages.additions import Additions
from stepforge.stages.tags import tags_of

if TYPE_CHECKING:
    from stepforge.core.optimizer import CoreOptimizer


class Groups:
    """Hosts edit and replace `param_groups` at any time, so it is read from the optimizer whenever it is needed."""

    def __init__(self, optimizer: "CoreOptimizer") -> None:
        # Weakly: in a cycle, a deleted optimizer would keep its state until the garbage collector came.
        self.served: Callable[[], Any] = weakref.ref(optimizer)
        self.declaration = optimizer.declaration
        self.sharding = Sharding()
        self.index = ParamIndex(self.sharding)
        self.averages, self.global_norm, self.siblings = Averages(self), GlobalNorm(self), Siblings(self)
        own = [kind(self) for kind in type(optimizer).trackers]
        self.trackers = [self.averages, self.global_norm, OwnSquares(self), self.siblings, LoraMatrices(self)]
        self.trackers += [Paging(self), *own]
        self.extra_keys = tuple(key for tracker in self.trackers for key in tracker.group_keys)
        self._suppliers = {tracker.supplies: tracker for tracker in self.trackers}
        self.unchosen: set[str] = set()  # those of `NEW_DEFAULTS` that the user has left alone
        self._plans: dict[int, tuple[GroupReader, GroupPlan]] = {}

    @property
    def optimizer(self) -> "CoreOptimizer":
        optimizer: CoreOptimizer = self.served()
        return optimizer

    @property
    def defaults(self) -> Group:
        return self.optimizer.defaults

    @property
    def state_in_step(self) -> defaultdict[Tensor, Any]:
        """`optimizer.state` for a step, with no wait for offloaded state. Whoever edits it must call `expose`."""
        state: defaultdict[Tensor, Any] = vars(self.served())["state"]
        return state

    @property
    def first(self) -> Group:
        return self.optimizer.param_groups[0]

    def __iter__(self) -> Iterator[Group]:
        return iter(self.optimizer.param_groups)

    # What hosts write into groups

    def admit(self, group: Group) -> None:
        """Check a group that has just been appended, and list its parameters."""
        for tracker in self.trackers:
            tracker.tidy(self, [group])
        reader = self._reader(group, is_new=True)
        group.update(reader.plain_values())
        self.index.append(group)
        self._check_sharded(group, reader.settings)
        own = (*self.defaults, *self.extra_keys)
        if foreign := [key for key in group if isinstance(key, str) and key not in own and is_argument(key)]:
            name = self.optimizer.algorithm
            note(f"{name} has no setting {foreign[0]!r}, so that key of a group is left to the trainer.")
        for tracker in self.trackers:
            tracker.admit(self, group)

    def tidy(self) -> None:
        """Bring edits into our spelling, so that a checkpoint does not depend on the one that was used."""
        self.declaration.spellings.respell_edits(self.optimizer.param_groups)
        for tracker in self.trackers:
            tracker.tidy(self, self)

    def drop_unread_keys(self) -> None:
        """What was saved has these keys only if its release did not read them, so they were no part of the run."""
        for group in self:
            for theirs in self.declaration.spellings.in_groups:
                group.pop(theirs, None)

    # Settings and plans

    def plan_of(self, group: Group) -> GroupPlan:
        """The same object for as long as the group's settings stay as they are."""
        known = self._plans.get(id(group))
        if known is not None and known[0].is_unchanged():
            return known[1]
        if known is not None:
            known[0].refresh()
        self._plans.pop(id(group), None)  # stale, even if the edit is refused
        reader = known[0] if known else self._reader(group)
        self._check_sharded(group, reader.settings)
        if len(self._plans) > 2 * len(self.optimizer.param_groups):  # a host that passes a new dict each time
            self._plans.clear()
        if reader.overshoots:
            warn("A group's rate is below 0, as when a schedule runs past its end. Such steps take a rate of 0.")
        plan = self._plan(reader)
        self._plans[id(group)] = (reader, plan)
        return plan

    def plan_of_saved(self, group: Group) -> GroupPlan:
        """For a group from a checkpoint, which is not one of the optimizer's."""
        return self._plan(self._reader(group))

    def settings_of(self, group: Group) -> Any:
        """An instance of the optimizer's `settings_type`."""
        return self.plan_of(group).settings

    def forget_plans(self) -> None:
        """For a tracker whose `derive` has a new answer."""
        self._plans.clear()

    def recipe_of(self, member: Member, plan: GroupPlan | None = None) -> Recipe:
        plan = plan or self.plan_of(self.index.group_of(member.owner))
        shape, dtype = member.owner.shape, member.owner.dtype
        return fit(plan.rule_for(shape, tags_of(member.owner)), shape, dtype, dtype, member.shard)[0]

    def supply(self, name: str, batch: Batch, steps_done: Callable[[], Tensor]) -> Tensor:
        """A per-tensor value that a stage wants."""
        return self._suppliers[name].supply(self, batch, steps_done)

    def over_shards(self, tables: Tensor) -> Tensor:
        """Rows of one value a member, added up over the ranks. A tensor that every rank has whole counts once."""
        sharding = self.sharding
        if sharding.group is None:
            return tables
        split = to_device(torch.tensor([bool(each.shard) for each in self.index.members], device="cpu"), tables.device)
        return torch.where(split, sharding.collectives.sum(torch.where(split, tables, 0), sharding.group), tables)

    def _reader(self, group: Group, *, is_new: bool = False) -> GroupReader:
        return GroupReader(group, self.declaration, self.defaults, self.extra_keys, is_new=is_new)

    def _plan(self, reader: GroupReader) -> GroupPlan:
        values, kind = reader.settings, type(self.optimizer)
        for tracker in self.trackers:
            if derived := tracker.derive(self, reader.group):
                values = {**values, **derived}
        rule = Additions.read(values).added_to(kind.rule)
        return GroupPlan(kind.settings_type.read(values), Execution.read(values), rule)

    def _check_sharded(self, group: Group, values: Mapping[str, Any]) -> None:
        if self.sharding.group is not None and any(
            self.index.holds(p) and self.index.member_of(p).shard for p in group["params"]
        ):
            if not self.declaration.shardable:
                name = self.optimizer.algorithm
                raise ConfigError(f"{name} needs whole tensors, so it cannot train sharded parameters.")
            check_shardable(values, has_adapters=any(tags_of(p).is_offset for p in group["params"]))
