"""Automagic.

Update rule, where each weight has a rate a of its own, which starts at lr:
    u is Adafactor's update, with its row and column means kept at beta2
    a = a + lr_bump where u has the sign that it had in the last step, and a - lr_bump elsewhere
    a stays between min_lr and max_lr
    w = w - a (u + weight_decay w)

The rates take the place of a schedule, so a group's lr counts only as its weights take their first step.

Paper: there is none. The rule is that of Ostris's ai-toolkit, https://github.com/ostris/ai-toolkit.
"""

from collections.abc import Mapping
from typing import Any

import torch

from stepforge.core.group_reader import Group
from stepforge.core.groups import Groups
from stepforge.core.optimizer import CoreOptimizer
from stepforge.core.trackers.base import Tracker
from stepforge.errors import ConfigError
from stepforge.notices import warn
from stepforge.registry import scheduleless
from stepforge.stages.context import StepContext
from stepforge.stages.factored import ClipRms, normalise_factored
from stepforge.stages.rule import Rule, assemble
from stepforge.stages.settings import Settings
from stepforge.stages.slots import Kind, Shape, Slot
from stepforge.stages.stage import Number, Stage

SIGNED_RATES = Slot("signed_rates", Kind.SIGNED)  # each has the sign of its last update, and is 0 before the first


class AutomagicSettings(Settings):
    first_rate: float
    min_lr: float
    max_lr: float
    lr_bump: float
    eps: float
    clip_threshold: float
    beta2: float


class RatesBySign(Stage):
    """Raise a weight's rate if its update keeps its sign, and lower it if not.

    An update of 0 counts as negative, and the first update is compared with a negative one.
    """

    slots = (SIGNED_RATES,)

    first_rate: Number
    min_lr: Number
    max_lr: Number
    lr_bump: Number

    def apply(self, step: StepContext) -> None:
        numbers, before = step.numbers, step[SIGNED_RATES]
        before = torch.where(before == 0, -numbers["first_rate"], before)
        signs = step.update.sign().clamp_(min=0).mul_(2).sub_(1)
        rates = torch.addcmul(before.abs(), before.sign().mul_(signs), numbers["lr_bump"])
        rates = rates.clamp_(min=numbers["min_lr"]).clamp_(max=numbers["max_lr"])
        step[SIGNED_RATES] = rates * signs
        step.replace_rate(rates)


def automagic(settings: AutomagicSettings, shape: Shape) -> Rule:
    return assemble(
        settings,
        normalise_factored(shape, settings.eps, 1 - settings.beta2, by_step=False),
        ClipRms(settings.clip_threshold),
        RatesBySign(settings.first_rate, settings.min_lr, settings.max_lr, settings.lr_bump),
    )


class FirstRates(Tracker):
    """Starts the weights' rates at the group's rate before any warm-up, and warns that a schedule has no effect."""

    def __init__(self) -> None:
        self._has_told = False

    def admit(self, groups: Groups, group: Group) -> None:
        if float(group["lr"]) > group["max_lr"]:
            raise ConfigError(f"Automagic starts at lr ({float(group['lr']):g}), so max_lr must be at least that.")

    def derive(self, groups: Groups, group: Group) -> Mapping[str, Any]:
        rate = float(group["lr"])
        first = float(group.get("initial_lr", rate))
        if rate not in (0, first) and not self._has_told:
            self._has_told = True
            warn("Automagic keeps a rate for each weight, so the schedule does not act on it. Use a constant one.")
        return {"first_rate": first or rate}


class Automagic(CoreOptimizer, declaration=scheduleless.AUTOMAGIC):
    """Adafactor with a rate for each weight, as in ai-toolkit. It also takes `eps` as that pair, and uses the first.

    State: the rates, which take 4 bytes a weight in fp32 and 2 in bf16, and one number a row and one a column.
    """

    settings_type = AutomagicSettings
    rule = automagic
    trackers = (FirstRates,)
    rests_at_rate_zero = True

    @classmethod
    def complete_arguments(cls, arguments: dict[str, Any]) -> None:
        if isinstance(arguments.get("eps"), tuple | list) and len(arguments["eps"]) == 2:
            arguments["eps"] = arguments["eps"][0]

    def get_learning_rates(self) -> list[float]:
        """Each group's mean rate. ai-toolkit logs it by this name. Reading it waits for the device."""
        return [self._mean_rate(group) for group in self.param_groups]

    def get_avg_learning_rate(self) -> float:
        """The mean of `get_learning_rates`."""
        return sum(self.get_learning_rates()) / len(self.param_groups)

    @staticmethod
    def mean_rate_in(state: dict[str, Any], group: Group) -> torch.Tensor:
        """The mean rate of the parameter that has this state."""
        rates = state.get(SIGNED_RATES.name, torch.tensor(float(group["lr"]), device="cpu"))
        mean: torch.Tensor = rates.abs().mean(dtype=torch.float32)
        return mean

    def _mean_rate(self, group: Group) -> float:
        states = self.state
        held = [states[param] for param in group["params"] if SIGNED_RATES.name in states.get(param, ())]
        means = [self.mean_rate_in(state, group) for state in held if state[SIGNED_RATES.name].numel()]
        mean = float(torch.stack([each.to(means[0].device) for each in means]).mean()) if means else 0.0
        return mean or float(group["lr"])
