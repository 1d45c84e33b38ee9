"""Finds the plugin's seams in a OneTrainer, and attaches to each as its module is imported.

A seam that has changed is given up, with one message. Nothing here stops OneTrainer.
"""

import re
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from stepforge.hosts.onetrainer import config_patches, loading, training_patches, window_patches
from stepforge.hosts.onetrainer.host import Host, Seam
from stepforge.notices import note


class Place(NamedTuple):
    seam: Seam
    module: str  # where it was last seen, under `modules`
    name: str  # the class, function or table that marks the module
    patch: Callable[[Host, Any], None]
    is_older: bool = False  # tried only if the seam's other place is missing


PLACES = (
    Place(Seam.ENTRIES, "util.enum.Optimizer", "Optimizer", config_patches.add_entries),
    Place(Seam.FUSED_BACK_PASS, "util.enum.Optimizer", "Optimizer", config_patches.allow_fused_back_pass),
    Place(Seam.RATE_LOG, "util.enum.Optimizer", "Optimizer", config_patches.log_step_size),
    Place(Seam.SETTINGS, "util.config.TrainConfig", "TrainOptimizerConfig", config_patches.add_fields),
    Place(Seam.CONFIG_LOADING, "util.config.TrainConfig", "TrainConfig", loading.follow_loading),
    Place(Seam.DEFAULTS, "util.optimizer_util", "OPTIMIZER_DEFAULT_PARAMETERS", config_patches.add_defaults),
    Place(Seam.FACTORY, "util.create", "create_optimizer", training_patches.replace_factory),
    Place(Seam.MUON_SPLIT, "util.create", "create_optimizer", training_patches.check_muon_split),
    Place(Seam.SCHEDULE, "util.create", "create_lr_scheduler", training_patches.follow_schedule),
    Place(Seam.STATE_PLACEMENT, "util.torch_util", "optimizer_to_device_", training_patches.keep_state_in_place),
    Place(
        Seam.LAYER_OFFLOADING,
        "util.LayerOffloadConductor",
        "LayerOffloadConductor",
        training_patches.order_layer_transfers,
    ),
    Place(Seam.MODEL_SETUP, "util.optimizer_util", "init_model_parameters", training_patches.guard_setup),
    Place(Seam.RUN_START, "trainer.GenericTrainer", "GenericTrainer", training_patches.guard_start),
    Place(Seam.RUN_START, "trainer.MultiTrainer", "MultiTrainer", training_patches.guard_start),
    Place(Seam.WINDOW, "ui.BaseOptimizerParamsWindowView", "BaseOptimizerParamsWindowView", window_patches.extend),
    Place(Seam.WINDOW, "ui.OptimizerParamsWindow", "OptimizerParamsWindow", window_patches.extend_older, True),
    Place(
        Seam.AUXILIARY_WINDOW, "ui.BaseMuonAdamWindowView", "BaseMuonAdamWindowView", window_patches.extend_auxiliary
    ),
    Place(Seam.AUXILIARY_WINDOW, "ui.MuonAdamWindow", "MuonAdamWindow", window_patches.extend_older_auxiliary, True),
)


def is_onetrainers(folder: Path) -> bool:
    """Other programs have a folder named `modules` too."""
    marks = ("trainer/GenericTrainer.py", "util/config/TrainConfig.py", "util/enum/TrainingMethod.py")
    return any((folder / mark).is_file() for mark in marks)


def for_folders(folders: Sequence[str], host: Host) -> dict[str, Callable[[Any], None]]:
    """What to do with each module, if one of these `modules` folders is OneTrainer's."""
    folder = next(filter(is_onetrainers, map(Path, folders)), None)
    if folder is None:
        return {}
    by_module, missing = dict[str, list[Place]](), dict[Seam, str]()
    for seam in Seam:
        places = [place for place in PLACES if place.seam is seam]
        if not (found := list(_found(folder, places))):
            missing[seam] = f"OneTrainer no longer has {places[0].name}"
        for module, place in found:
            by_module.setdefault(module, []).append(place)
    _give_up(host, missing)
    return {module: partial(_attach, host, places) for module, places in by_module.items()}


def _found(folder: Path, places: Sequence[Place]) -> Iterator[tuple[str, Place]]:
    """A place that is not in its usual module is looked for in the others."""
    usual = [(place, folder.joinpath(*place.module.split(".")).with_suffix(".py")) for place in places]
    found = [(place, path) for place, path in usual if path.is_file() and _defines(path, place.name)]
    found = found or [(place, path) for path in folder.rglob("*.py") for place in places if _defines(path, place.name)]
    for place, path in found:
        if not place.is_older or all(each.is_older for each, _ in found):
            yield ".".join(path.relative_to(folder.parent).with_suffix("").parts).removesuffix(".__init__"), place


def _defines(path: Path, name: str) -> bool:
    source = path.read_text(encoding="utf-8", errors="replace")
    return name in source and bool(re.search(rf"^((class|def) {name}\b|{name}\s*[:=])", source, re.MULTILINE))


def _attach(host: Host, places: Sequence[Place], module: Any) -> None:
    faults = {}
    for place in places:
        try:
            place.patch(host, module)
        except Exception as error:
            faults[place.seam] = f"{module.__name__} has changed ({type(error).__name__}: {error})"
        else:
            host.held.add(place.seam)
    _give_up(host, faults)


def _give_up(host: Host, faults: dict[Seam, str]) -> None:
    host.faults |= faults
    if faults:
        causes, losses = "; ".join(dict.fromkeys(faults.values())), "; ".join(seam.value for seam in faults)
        note(f"{causes}. Until stepforge is upgraded, {losses}. Only a run that needs this is refused.")
