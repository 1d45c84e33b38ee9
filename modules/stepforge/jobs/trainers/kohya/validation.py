"""Whether a job of sd-scripts holds any images out of its training, as keep_best needs."""

import math
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from stepforge.errors import Problem
from stepforge.jobs.job import Lookup
from stepforge.jobs.reader import Edit, Fatal, Hazard
from stepforge.jobs.sources import local_path
from stepforge.jobs.trainers.kohya.arguments import OWN_VALIDATION, SEED, SPLIT, Arguments, EasyArguments
from stepforge.jobs.trainers.kohya.datasets import Datasets, values_of
from stepforge.jobs.trainers.values import as_number
from stepforge.trainer_files.common.tables import table_at

NOTHING_HELD_OUT = Problem(
    "keep_best",
    "keep_best needs images that are held out of the training, and this run has none.",
    f"Add the lines `{SPLIT} = 0.1` and `{SEED} = 0` to the config, or as flags. In a dataset_config they go under "
    "[[datasets]]. The share of each folder is rounded down, so a folder of under ten images needs a larger one. "
    f"A dataset with `{SPLIT} = 1.0` is held out whole. sd-scripts holds nothing out of a dataset_class, or of a "
    "dataset with in_json, metadata_file, conditioning_data_dir or cache_info.",
)
UNSEEDED = Problem(
    "keep_best",
    f"Without {SEED}, sd-scripts shuffles twice as it splits, and so it trains on most of its validation images.",
    f"Add the line `{SEED} = 0` beside {SPLIT}.",
)
WITH_DEEPSPEED = Problem("keep_best", "keep_best does not work with deepspeed in sd-scripts.", "Switch one off.")

_SHARES = (0.1, 0.2, 0.25, 0.34, 0.5)
_NEVER = 1_000_000  # epochs. The scripts have no switch for their own validation
_UNSPLIT = {"metadata_file", "conditioning_data_dir", "cache_info"}
_SKIPS = "skip_image_resolution"  # it drops small images before the split, so counting the files says too many
_IMAGE = re.compile(r"[^.].*\.(png|jpe?g|webp|bmp|avif|jxl)", re.IGNORECASE)


class _Folder(NamedTuple):
    """One that the script can split. The first two are None where the dataset leaves them to the arguments."""

    split: Any
    seed: Any
    images: int | None


def no_validation(script: str) -> Problem:
    cure = "Switch it off. It works in sd-scripts' train_network.py, and in the other scripts whose names end so."
    return Problem("keep_best", f"keep_best needs validation, and {script} has none.", cure)


def validation_hazards(arguments: Arguments[Any], datasets: Datasets, lookup: Lookup) -> Iterator[Hazard]:
    if arguments.is_on("deepspeed"):
        yield Fatal(WITH_DEEPSPEED)
    if isinstance(arguments, EasyArguments):  # its window has no such field, and passes extra arguments on as text
        yield from [Fatal(NOTHING_HELD_OUT)] * (not any(values_of(arguments.file.data, SPLIT)))
        return
    if datasets.data is None:
        return
    folders, split = list(_folders(arguments, datasets.data, lookup)), arguments.real(SPLIT) or 0.0
    seeding = {SEED: 0} if arguments.get(SEED) is None else {}
    is_new = not arguments.get("resume")  # or it has seen the images already
    if _held_out(folders, split) == 0:
        yield Fatal(NOTHING_HELD_OUT, list(_splitting(arguments, folders, seeding)) * is_new)
    elif seeding and any(each.seed is None and 0 < _share(each, split) < 1 for each in folders):
        yield Fatal(UNSEEDED, [Edit(seeding, price="Other images then leave the training set.")] * is_new)


def _splitting(arguments: Arguments[Any], folders: Sequence[_Folder], seeding: dict[str, int]) -> Iterator[Edit]:
    """Two images are the fewest that show a score's noise, but they are not worth more than a quarter of the set."""
    counts = {share: _held_out(folders, share) for share in _SHARES}
    enough = [share for share, count in counts.items() if count is None or (count > 1 and share <= 0.25)]
    for share in (enough or [share for share, count in counts.items() if count])[:1]:
        keys: dict[str, Any] = {SPLIT: share, **seeding}
        price = "A tenth of each folder, rounded down, then leaves the training set."
        if count := counts[share]:
            total = sum(each.images or 0 for each in folders)
            price = f"{count} of the {total} images then {'leave' if count > 1 else 'leaves'} the training set."
        if not any(map(arguments.get, OWN_VALIDATION)):
            keys[OWN_VALIDATION[0]] = _NEVER
            price += f" The large {OWN_VALIDATION[0]} keeps sd-scripts from scoring them too."
        yield Edit(keys, price=price)


def _share(folder: _Folder, split: float) -> float:
    return split if folder.split is None else as_number(folder.split, SPLIT)


def _held_out(folders: Sequence[_Folder], split: float) -> int | None:
    """None if a folder that is split cannot be read. The script rounds its two parts differently, so they may meet."""
    count = 0
    for folder in folders:
        if 0 < (share := _share(folder, split)) <= 1:
            if (images := folder.images) is None:
                return None
            count += min(images - math.ceil(images * (1 - share)), round(images * share))
    return count


def _folders(arguments: Arguments[Any], data: Any, lookup: Lookup) -> Iterator[_Folder]:
    if arguments.get("dataset_class"):
        return
    if arguments.get("dataset_config"):
        for dataset in _tables(data, "datasets"):
            keys = {key: arguments.get(key) for key in ("cache_info", _SKIPS)} | table_at(data, "general") | dataset
            for subset in _tables(dataset, "subsets"):
                if not (subset.get("is_reg") or any(map((keys | subset).get, _UNSPLIT))):
                    folder = None if keys.get(_SKIPS) else _found(subset.get("image_dir"), lookup)
                    yield _Folder(keys.get(SPLIT), keys.get(SEED), _images_in(folder))
    elif not (arguments.get("in_json") or arguments.get("cache_info")):
        root = None if arguments.get(_SKIPS) else _found(arguments.get("train_data_dir"), lookup)
        inner = [each for each in root.glob("*/") if re.match(r"0*[1-9]\d*(_|$)", each.name)] if root else []
        yield from [_Folder(None, None, _images_in(each)) for each in inner] or [_Folder(None, None, None)]


def _tables(data: Any, key: str) -> list[dict[str, Any]]:
    given = data.get(key) if isinstance(data, dict) else None
    return [each for each in given if isinstance(each, dict)] if isinstance(given, list) else []


def _found(name: Any, lookup: Lookup) -> Path | None:
    return local_path(str(name), lookup) if name else None


def _images_in(folder: Path | None) -> int | None:
    with suppress(OSError):
        return sum(bool(_IMAGE.fullmatch(each.name)) for each in folder.iterdir()) if folder else None
    return None
