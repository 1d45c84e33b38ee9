"""What hosts and users are owed by an optimizer that trains at a blend of its iterate and its average."""

from collections.abc import Mapping
from typing import Any

from stepforge.core.group_reader import Group
from stepforge.core.groups import Groups
from stepforge.core.trackers.averages import TRAIN_MODE
from stepforge.core.trackers.base import Tracker
from stepforge.errors import ConfigError


class ScheduleFreeMode(Tracker):
    """Gives each group its "train_mode", and refuses a blend from which the average could not be worked out."""

    def admit(self, groups: Groups, group: Group) -> None:
        self.derive(groups, group)
        group[TRAIN_MODE] = not groups.averages.are_shown

    def derive(self, groups: Groups, group: Group) -> Mapping[str, Any]:
        values = {**groups.defaults, **group}
        name, beta = ("beta1", values["betas"][0]) if "betas" in groups.defaults else ("momentum", values["momentum"])
        if not float(beta) and values.get("use_schedulefree", True):
            raise ConfigError(f"{groups.optimizer.algorithm} needs {name} to be above 0, or it would keep no average.")
        return {}
