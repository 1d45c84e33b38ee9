"""What keep_best needs of a process in ai-toolkit's config. `stepforge check` and the plugin both ask."""

from collections.abc import Iterator, Mapping
from typing import Any

from stepforge.errors import Problem
from stepforge.jobs.job import Lookup
from stepforge.jobs.sources import local_path
from stepforge.jobs.trainers.ai_toolkit.process import PROCESSES
from stepforge.trainer_files.common.tables import table_at

_KEY = "train.validation_config"
_OFF = "Switch keep_best off."
_LINE = (
    '"validation_config": {"validate_every_n_steps": 0, "resolution": 512, '
    '"validation_items": [{"image_path": "held_out/1.png", "prompt": "its caption"}]}'
)
# Validation takes the noise minus the image for the target of every flow model, and these are trained on another.
_OTHER_TARGETS = ("omnigen2", "f-lite", "prx_pixel", "hidream_o1")


def obstacles(process: Mapping[str, Any], lookup: Lookup) -> Iterator[Problem]:
    """Why the process cannot keep its best weights."""
    train, model, kind = table_at(process, "train"), table_at(process, "model"), process.get("type")
    if kind not in PROCESSES:
        yield Problem("type", f"keep_best has no held-out loss for ai-toolkit's process {kind!r}.", _OFF)
        return
    unfit = [
        *((process.get(key) is not None, key, "validates without it") for key in ("embedding", "adapter", "decorator")),
        (model.get("refiner_name_or_path"), "model.refiner_name_or_path", "then validates only the refiner"),
        (train.get("merge_network_on_save"), "train.merge_network_on_save", "then resets the network at every save"),
        (
            str(model.get("arch")).partition(":")[0] in _OTHER_TARGETS,
            "model.arch",
            "validates that model against another target than it trains it on",
        ),
    ]
    for holds, key, why in unfit:
        if holds:
            yield Problem(key, f"keep_best does not work with this job's {key}, since ai-toolkit {why}.", _OFF)
    images = [item["image_path"] for item in validation_items(process)]
    if not images:
        cure = (
            "Move a few images out of the datasets, so that they are no longer trained on. List each under "
            f"Validation in ai-toolkit's window, or add a line such as {_LINE} under train."
        )
        yield Problem(_KEY, f"keep_best needs held-out images, and {_KEY} lists none.", cure)
    folders = [each.get("dataset_path") or each.get("folder_path") for each in _tables(process.get("datasets"))]
    if seen := [image for image in images if any(_is_trained_on(image, folder, lookup) for folder in folders)]:
        said = f"keep_best needs images that are not trained on, and {seen[0]} of {_KEY} is in a dataset."
        yield Problem(_KEY, said, "Move the validation images out of the datasets' folders, and list their new paths.")


def validation_items(process: Mapping[str, Any]) -> list[dict[str, Any]]:
    items = table_at(table_at(process, "train"), "validation_config").get("validation_items")
    return [item for item in _tables(items) if item.get("image_path")]


def _tables(value: Any) -> list[dict[str, Any]]:
    return [each for each in value if isinstance(each, dict)] if isinstance(value, list) else []


def _is_trained_on(image: Any, folder: Any, lookup: Lookup) -> bool:
    """A dataset takes in its subfolders, except for hidden ones and those of control images."""
    file, root = (local_path(str(name), lookup) if name else None for name in (image, folder))
    if not (file and root and (file := file.parent.resolve() / file.name).is_relative_to(root.resolve())):
        return False
    inside = file.relative_to(root.resolve())
    return inside.parent.name != "_controls" and not any(part.startswith(".") for part in inside.parts)
