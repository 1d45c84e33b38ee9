"""Each trainer's launcher."""

from stepforge.lab.studies.launchers.launcher import Launcher

# By the name that `stepforge attach` takes.
LAUNCHERS: dict[str, type[Launcher]] = {}
