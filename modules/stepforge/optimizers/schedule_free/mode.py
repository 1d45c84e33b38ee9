"""The train and eval modes of a schedule-free optimizer."""

from collections.abc import Mapping
from typing import Any

from stepforge.core.group_reader import Group
from stepforge.core.groups import Groups
from stepforge.core.trackers.averages import TRAIN_MODE, shows_averages
from stepforge.core.trackers.base import Tracker
from stepforge.errors import ConfigError


class ScheduleFreeMode(Tracker):
    """Gives each group the "train_mode" that trainers read. Refuses a beta of 0, at which `eval()` has no average."""

    def admit(self, groups: Groups, group: Group) -> None:
        self.derive(groups, group)
        group[TRAIN_MODE] = not shows_averages(groups)

    def derive(self, groups: Groups, group: Group) -> Mapping[str, Any]:
        values = {**groups.defaults, **group}
        name, beta = ("beta1", values["betas"][0]) if "betas" in groups.defaults else ("momentum", values["momentum"])
        if not float(beta) and values.get("use_schedulefree", True):
            raise ConfigError(f"{groups.algorithm.name} needs {name} to be above 0, or it would keep no average.")
        return {}
