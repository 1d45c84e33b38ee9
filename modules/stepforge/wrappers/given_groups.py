"""Shows a trainer the parameter groups that it passed in, even where stepforge has split them.

Trainers label their logs by a group's index, and fail on a group that they do not know.
"""

import sys
from collections.abc import Callable, Iterator, MutableMapping, Sequence
from types import FrameType
from typing import Any

from torch import Tensor
from torch.optim import Optimizer

from stepforge.core.group_keys import CONFIGURED
from stepforge.core.group_reader import Group
from stepforge.core.positions import Positions
from stepforge.core.schedulers import RATE_KEYS
from stepforge.errors import ConfigError
from stepforge.notices import warn
from stepforge.wrappers.base import Wrapper

_FLATTENED = (
    "The trainer flattens the optimizer's groups, as DeepSpeed's ZeRO does. That cannot go with Muon's split, "
    "wd_ban_list or no_schedule. Choose an optimizer without those, such as the preset lora-adamw, or train with DDP "
    "or FSDP2."
)


class _GivenParams(Sequence[Tensor]):
    """A trainer's list of parameters, as a view of their places in the parts. One can be swapped for another."""

    def __init__(self, optimizer: Optimizer, params: Sequence[Tensor]) -> None:
        self._optimizer, positions = optimizer, Positions()
        self.places = [place for each in params if (place := positions.find(each, optimizer.param_groups)) is not None]

    def __len__(self) -> int:
        return len(self.places)

    def __getitem__(self, index: Any) -> Any:
        if isinstance(index, slice):
            return list(self)[index]
        place = self.places[index]
        return self._optimizer.param_groups[place.group]["params"][place.in_group]

    def __setitem__(self, index: int, param: Tensor) -> None:
        place = self.places[index]
        self._optimizer.param_groups[place.group]["params"][place.in_group] = param


class GivenGroup(MutableMapping[str, Any]):
    """A trainer's group, as a view of the parts that it was split into.

    Reads come from the first part. Writes go to all parts, whose learning rates keep their ratios.
    """

    def __init__(self, optimizer: Optimizer, params: Sequence[Tensor], *, holds_rate: bool) -> None:
        self._optimizer, self._params, self._holds_rate = optimizer, _GivenParams(optimizer, params), holds_rate
        self._indices = sorted({place.group for place in self._params.places})
        self._built_with = [part["lr"] for part in self._parts]
        self._split_for = [
            {key for key in part if key != "params" and part[key] != self.get(key)} for part in self._parts
        ]
        self.refused_rate: float | None = None

    @property
    def _parts(self) -> list[Group]:
        return [self._optimizer.param_groups[index] for index in self._indices]  # a load may replace them

    @property
    def first_part(self) -> Group:
        return self._optimizer.param_groups[self._indices[0]]

    @property
    def _configured(self) -> list[float]:
        """Each part's configured rate. A resumed run may have kept an earlier default."""
        pairs = zip(self._parts, self._built_with, strict=True)
        return [part[CONFIGURED]["lr"] if part.get(CONFIGURED) else rate for part, rate in pairs]

    def __getitem__(self, key: str) -> Any:
        return self._params if key == "params" else self.first_part[key]

    def __setitem__(self, key: str, value: Any) -> None:
        if key == "params":
            if len(swapped := list(value)) != len(self._params):
                raise ConfigError(_FLATTENED)
            for index, param in enumerate(swapped):
                self._params[index] = param
            return
        if self._holds_rate and key == "lr":
            self.refused_rate = value
            return
        if key not in RATE_KEYS:
            for part, split_for in zip(self._parts, self._split_for, strict=True):
                if key not in split_for:
                    part[key] = value
            return
        # After a load, some trainers restore the configured rate. That restores the other parts' rates too.
        restores = key == "initial_lr" and value == self._configured[0]
        bases: list[Any] = [part.get("initial_lr", part["lr"]) for part in self._parts]
        rates = self._configured if restores or not bases[0] else bases
        now = value if self._holds_rate and key == "initial_lr" else self["lr"]
        for part, rate in zip(self._parts, rates, strict=True):
            ratio = rate / rates[0] if rates[0] else 1.0
            part.update({"lr": now * ratio, key: value * ratio})

    def copy(self) -> Group:
        return dict(self)

    def __delitem__(self, key: str) -> None:
        for part in self._parts:
            del part[key]

    def __iter__(self) -> Iterator[str]:
        return (key for key in self.first_part if key != "param_names")

    def __len__(self) -> int:
        return sum(1 for _ in self)


class GivenGroups(Wrapper):
    """Presents `GivenGroup`s as its groups, and adds nothing to checkpoints. `holds_rate` ignores schedules."""

    prefix = ""
    _touches_tensors = False

    def __init__(self, optimizer: Optimizer, given: Sequence[Sequence[Tensor]], *, holds_rate: bool) -> None:
        super().__init__(optimizer)
        self.holds_rate, self.has_told = holds_rate, False
        self.given = [GivenGroup(optimizer, params, holds_rate=holds_rate) for params in given if params]

    @property
    def param_groups(self) -> list[Any]:
        """torch.distributed matches these with the groups of `state_dict()`, so it must see the parts."""
        caller: FrameType | None = sys._getframe(1)
        while caller and caller.f_code.co_name == "param_groups":  # accelerate's wrapper passes the question on
            caller = caller.f_back
        is_for_checkpoint = caller and caller.f_globals.get("__name__", "").startswith("torch.distributed.")
        return self.optimizer.param_groups if is_for_checkpoint else self.given

    @param_groups.setter
    def param_groups(self, groups: list[Any]) -> None:
        if list(map(id, groups)) != list(map(id, self.given)):
            raise ConfigError(_FLATTENED)

    def add_param_group(self, param_group: Group) -> None:
        super().add_param_group(param_group)
        if params := param_group["params"]:
            self.given.append(GivenGroup(self.optimizer, params, holds_rate=self.holds_rate))

    def load_state_dict(self, state_dict: dict[str, Any], **options: Any) -> None:
        super().load_state_dict(state_dict, **options)
        for part in self.optimizer.param_groups if self.holds_rate else ():  # the saved rate may be a schedule's
            part["lr"] = part.get("initial_lr", part["lr"])

    def step_parameter(self, p: Tensor, group: Group | None = None, i: int | None = None) -> None:
        super().step_parameter(p)

    def _refuse_sharded(self, groups: list[Group]) -> None:
        pass

    def _around(self, params: list[Tensor], inner_step: Callable[[], object]) -> None:
        for group in self.given if self.holds_rate else ():
            if group.refused_rate not in (None, group["lr"]) and not self.has_told:
                self.has_told = True
                warn(
                    f"no_schedule holds the rate at {group['lr']:g}, and the trainer asks for {group.refused_rate:g}. "
                    "To follow its schedule, set no_schedule=False."
                )
        super()._around(params, inner_step)
