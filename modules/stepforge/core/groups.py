"""An optimizer's current parameter groups: their parameters, their typed settings and their plans."""

import weakref
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.optim import Optimizer

from stepforge.core.group_reader import Group, GroupReader
from stepforge.core.pairs import Pairs
from stepforge.core.param_index import ParamIndex, names_in
from stepforge.core.sharding import Sharding
from stepforge.core.sharding.flat_rules import check_flat
from stepforge.core.sharding.flattening import Engine, Flattening
from stepforge.engine.batch import Member
from stepforge.engine.numbers import to_device
from stepforge.engine.plans import DTYPES, Execution, GroupPlan
from stepforge.engine.recipe import Recipe
from stepforge.engine.shard_recipes import fit_own_part
from stepforge.errors import ConfigError
from stepforge.notices import note, warn
from stepforge.options.arguments import is_argument
from stepforge.options.constraints import check_shardable
from stepforge.registry.declaration import Declaration
from stepforge.stages.additions import Additions
from stepforge.stages.rule import Rule
from stepforge.stages.settings import Settings
from stepforge.stages.slots import Shape
from stepforge.stages.tags import Tags, tags_of


class Algorithm(NamedTuple):
    """What an optimizer's class says about its algorithm. `CoreOptimizer` describes each field."""

    name: str
    declaration: Declaration
    settings_type: type[Settings]
    rule: Callable[[Any, Shape], Rule]
    role: Callable[[Any, Shape], str]
    format_version: int
    rests_at_rate_zero: bool


class Groups:
    """A live view of `param_groups`, which a trainer may edit or replace at any time.

    `extra_keys` are read from each group beside the optimizer's arguments. `derive` gives values that are added to
    those, and override them.
    """

    def __init__(
        self,
        optimizer: Optimizer,
        algorithm: Algorithm,
        extra_keys: tuple[str, ...],
        derive: Callable[["Groups", Group], Mapping[str, Any]],
    ) -> None:
        # Weak, or a deleted optimizer's state would stay in memory until the garbage collector ran.
        self.optimizer_ref: Callable[[], Any] = weakref.ref(optimizer)
        self.algorithm, self.declaration = algorithm, algorithm.declaration
        self.extra_keys, self._derive = extra_keys, derive
        self.sharding = Sharding()
        self.index = ParamIndex(self.sharding)
        self.takes_pairs, self.pairs = self.declaration.takes_pairs, Pairs()
        self.unchosen: set[str] = set()  # the names in `NEW_DEFAULTS` that the user has not set
        self._plans: dict[int, tuple[GroupReader, GroupPlan]] = {}

    @property
    def optimizer(self) -> Optimizer:
        optimizer: Optimizer = self.optimizer_ref()
        return optimizer

    @property
    def defaults(self) -> Group:
        return self.optimizer.defaults

    @property
    def state_in_step(self) -> defaultdict[Tensor, Any]:
        """`optimizer.state` for per-step code, without its wait or its `expose`. Call `expose` after editing it."""
        state: defaultdict[Tensor, Any] = vars(self.optimizer_ref())["state"]
        return state

    @property
    def first(self) -> Group:
        return self.optimizer.param_groups[0]

    def __iter__(self) -> Iterator[Group]:
        return iter(self.optimizer.param_groups)

    def admit(self, group: Group) -> None:
        """Check a group that has just been appended, and list its parameters."""
        reader = self._reader(group, is_new=True)
        group.update(reader.plain_values())
        self.index.append(group)
        self._check_sharded(group, reader.settings)
        own = (*self.defaults, *self.extra_keys)
        if foreign := [key for key in group if isinstance(key, str) and key not in own and is_argument(key)]:
            note(f"{self.algorithm.name} has no setting {foreign[0]!r}, so that key of a group is left to the trainer.")

    # Parameters

    def tags_of(self, param: Tensor) -> Tags:
        return self.current_pairs().tags_of(param) if self.takes_pairs else tags_of(param)

    def partner_of(self, param: Tensor) -> Tensor | None:
        """The LoRA's other matrix, if the two are stepped together."""
        owner = self.sharding.owners.get(id(param), param)
        if not self.takes_pairs or (pair := self.current_pairs().by_id.get(id(owner))) is None:
            return None
        return pair.other_than(owner)

    def stepped_partner_of(self, param: Tensor) -> Tensor | None:
        """The same, as the plain tensor that the engine steps."""
        partner = self.partner_of(param)
        return None if partner is None else self.index.member_of(partner).param

    def current_pairs(self) -> Pairs:
        if self.pairs.is_behind(self.index):
            self.pairs.find(self.index, names_in(self))
        return self.pairs

    def require_pairs(self) -> None:
        """Raise `ConfigError` if the algorithm takes pairs, and has none or half of one."""
        if self.takes_pairs:
            self.current_pairs().require_whole(self.algorithm.name)

    # Settings and plans

    def plan_for(self, param: Tensor) -> GroupPlan:
        return self.plan_of(self.index.group_of(param))

    def settings_for(self, param: Tensor) -> Any:
        """The settings that this tensor's rule is made from."""
        return self.plan_for(param).settings.for_tensor(param.shape, self.tags_of(param))

    def plan_of(self, group: Group) -> GroupPlan:
        """The group's plan, which is reused until its settings change."""
        known = self._plans.get(id(group))
        if known is not None and known[0].is_unchanged():
            return known[1]
        if known is not None:
            known[0].refresh()
        self._plans.pop(id(group), None)  # stale, even if the edit is refused
        reader = known[0] if known else self._reader(group)
        self._check_sharded(group, reader.settings)
        if flattening := self.sharding.flattening:
            plan_with, dtypes = partial(self._plan_with, group), {param.dtype for param in group["params"]}
            details = flattening, self.algorithm.name, reader.settings, plan_with
            check_flat(*details, dtypes=dtypes.intersection(DTYPES), takes_pairs=self.takes_pairs)
        if len(self._plans) > 2 * len(self.optimizer.param_groups):  # a trainer passes a new dict each time
            self._plans.clear()
        if reader.overshoots:
            warn("A group's rate is below 0, as when a schedule runs past its end. Such steps take a rate of 0.")
        plan = self._plan(reader)
        self._plans[id(group)] = (reader, plan)
        return plan

    def plan_of_saved(self, group: Group) -> GroupPlan:
        """The plan of a group from a checkpoint, which is not one of the optimizer's."""
        return self._plan(self._reader(group))

    def settings_of(self, group: Group) -> Any:
        """An instance of the optimizer's `settings_type`."""
        return self.plan_of(group).settings

    def forget_plans(self) -> None:
        """Have every plan made again, as when derived values have changed."""
        self._plans.clear()

    def follow_flattening(self, found: Flattening | None) -> None:
        """Take note of an engine. The groups are checked against it when they are next planned."""
        if found and found != self.sharding.flattening:
            self.sharding.flattening = found
            self.forget_plans()

    @property
    def saves_one_ranks_groups(self) -> bool:
        """The older FSDP gives all ranks the groups that one has saved, so labels of its pieces would not fit."""
        return self.sharding.flattening is not None and self.sharding.flattening.engine is Engine.OLDER_FSDP

    def recipe_of(self, member: Member, plan: GroupPlan | None = None) -> Recipe:
        """The stages and the state formats of one parameter, under `plan` or else its group's."""
        plan = plan or self.plan_for(member.owner)
        shape, dtype = member.owner.shape, member.owner.dtype
        return fit_own_part(plan.rule_for(shape, self.tags_of(member.owner)), shape, dtype, dtype, member.shard)[0]

    def role_of(self, param: Tensor) -> str:
        """The name of the rule that steps this parameter."""
        return self.algorithm.role(self.settings_for(param), param.shape)

    def over_shards(self, tables: Tensor) -> Tensor:
        """Add up rows of one value a parameter over the ranks. A tensor that every rank has whole counts once."""
        sharding = self.sharding
        if sharding.group is None:
            return tables
        split = to_device(torch.tensor([bool(each.shard) for each in self.index.members], device="cpu"), tables.device)
        return torch.where(split, sharding.collectives.sum(torch.where(split, tables, 0), sharding.group), tables)

    def _reader(self, group: Group, *, is_new: bool = False) -> GroupReader:
        return GroupReader(group, self.declaration, self.defaults, self.extra_keys, is_new=is_new)

    def _plan(self, reader: GroupReader) -> GroupPlan:
        return self._plan_with(reader.group, reader.settings)

    def _plan_with(self, group: Group, values: Mapping[str, Any]) -> GroupPlan:
        if derived := self._derive(self, group):
            values = {**values, **derived}
        if self.sharding.flat_group is not None:
            values = {**values, "has_other_parts": True}
        rule = Additions.read(values).added_to(self.algorithm.rule)
        return GroupPlan(self.algorithm.settings_type.read(values), Execution.read(values), rule)

    def _check_sharded(self, group: Group, values: Mapping[str, Any]) -> None:
        if self.sharding.group is not None and any(
            self.index.holds(p) and self.index.member_of(p).shard for p in group["params"]
        ):
            if not self.declaration.shardable:
                raise ConfigError(f"{self.algorithm.name} cannot train sharded parameters. Use DDP, or ADAMW.")
            check_shardable(values)
