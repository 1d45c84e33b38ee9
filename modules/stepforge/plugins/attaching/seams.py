"""Finds a trainer's seams, and patches each as its module is imported.

A seam that has changed is recorded as a fault, with one message. Nothing here stops the trainer.
"""

import re
import sys
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from enum import Enum
from functools import partial
from importlib import import_module
from pathlib import Path
from typing import Any, NamedTuple

from stepforge.errors import ConfigError
from stepforge.notices import note
from stepforge.plugins.leaving.guard import guard_resumes
from stepforge.trainer_files.trainers import TRAINERS


class BaseSeam(Enum):
    """A place where stepforge attaches. Its value says what is lost without it."""

    @property
    def title(self) -> str:
        return self.name.lower().replace("_", " ")


@dataclass
class Attachment:
    """The base of each trainer's `Plugin`: which of its seams hold in this process."""

    takes_all: bool = False
    held: set[BaseSeam] = field(default_factory=set)
    faults: dict[BaseSeam, str] = field(default_factory=dict)

    def require(self, seam: BaseSeam) -> None:
        """Refuse the run if a seam that it needs has failed."""
        if seam in self.faults:
            raise ConfigError(f"This run is refused, because {seam.value}: {self.faults[seam]}. Upgrade stepforge.")

    def unknown_settings(self) -> str | None:
        """A sentence about the trainer's settings that stepforge would ignore, if it has any."""
        return None


class SeamSite(NamedTuple):
    """Where a seam is in the trainer's source, and the function that patches it."""

    seam: BaseSeam
    module: str  # where it was last seen
    name: str  # the class, function or table that marks the module
    patch: Callable[[Any, Any], None]  # takes the plugin and the module
    is_older: bool = False  # tried only if the seam's other site is missing


Patches = dict[str, Callable[[Any], None]]


# Each of these modules has `Seam`, `SITES` and `Plugin`, and imports no torch.
_PLUGIN_MODULES = {
    "onetrainer": "onetrainer.patches",
    "sd-scripts": "kohya.sd_scripts",
    "musubi-tuner": "kohya.musubi_tuner",
    "ai-toolkit": "ai_toolkit.plugin",
    "simpletuner": "simpletuner.plugin",
    "diffusion-pipe": "diffusion_pipe.plugin",
}


def plugin_module(trainer_name: str) -> Any:
    return import_module(f"stepforge.plugins.{_PLUGIN_MODULES[trainer_name]}")


def attach_in(folders: Sequence[str], name: str, *, takes_all: bool) -> tuple[Attachment | None, Patches]:
    """The trainer's plugin and a patch for each module, if one of the folders is a package of that trainer."""
    trainer = TRAINERS[name]
    root = next(filter(trainer.is_in, (Path(folder).parent for folder in folders)), None)
    if root is None:
        return None, {}
    plugin: Attachment = plugin_module(name).Plugin(takes_all)
    by_module, missing = dict[str, list[SeamSite]](), dict[BaseSeam, str]()
    for seam in plugin_module(name).Seam:
        sites = [site for site in plugin_module(name).SITES if site.seam is seam]
        if not (found := list(_found(root, sites))):
            missing[seam] = f"{trainer.title} no longer has {sites[0].name}"
        for module, site in found:
            by_module.setdefault(module, []).append(site)
    _give_up(plugin, missing)
    patches: Patches = {module: partial(_attach, plugin, sites) for module, sites in by_module.items()}
    if "torch" in sys.modules:
        guard_resumes()
    return plugin, {**patches, "torch": lambda _: guard_resumes()}  # a trainer may set up its environment before that


def _give_up(plugin: Attachment, faults: dict[BaseSeam, str]) -> None:
    plugin.faults |= faults
    if faults:
        causes, losses = "; ".join(dict.fromkeys(faults.values())), "; ".join(seam.value for seam in faults)
        note(f"{causes}. Until stepforge is upgraded, {losses}. Only a run that needs this is refused.")


def _found(root: Path, sites: Sequence[SeamSite]) -> Iterator[tuple[str, SeamSite]]:
    """Each site with its module. If none is in its usual module, the rest of the package is searched."""
    usual = [(site, root.joinpath(*site.module.split(".")).with_suffix(".py")) for site in sites]
    found = [(site, path) for site, path in usual if path.is_file() and _defines(path, site.name)]
    found = found or [
        (site, path)
        for site in sites
        for path in (root / site.module.partition(".")[0]).rglob("*.py")
        if _defines(path, site.name)
    ]
    for site, path in found:
        if not site.is_older or all(each.is_older for each, _ in found):
            yield ".".join(path.relative_to(root).with_suffix("").parts).removesuffix(".__init__"), site


def _defines(path: Path, name: str) -> bool:
    source = path.read_text(encoding="utf-8", errors="replace")
    return name in source and bool(re.search(rf"^((class|def) {name}\b|{name}\s*[:=])", source, re.MULTILINE))


def _attach(plugin: Attachment, sites: Sequence[SeamSite], module: Any) -> None:
    faults = {}
    for site in sites:
        try:
            site.patch(plugin, module)
        except Exception as error:
            faults[site.seam] = f"{module.__name__} has changed ({type(error).__name__}: {error})"
        else:
            plugin.held.add(site.seam)
    _give_up(plugin, faults)
