"""What keep_best needs of a SimpleTuner job. `stepforge check` and the start of a run ask the same questions."""

import json
from collections.abc import Iterator
from itertools import product
from pathlib import Path
from typing import Any

from stepforge.errors import ConfigError, Problem, naming
from stepforge.jobs.reader import Edit, Fatal, Hazard
from stepforge.trainer_files.common.takeover import Keys

DATASETS = "data_backend_config"
_SHARDED = "cannot score weights that are spread over processes"
_OTHER_AIM = "scores the denoising loss, which such a run does not train on"
_UNSUPPORTED = {
    "fsdp_enable": _SHARDED,
    "deepspeed_config": _SHARDED,
    "distillation_method": _OTHER_AIM,
    "diffusion_blocks_config": _OTHER_AIM,
}
_LIKE_TRAINING = "caption_strategy instance_prompt resolution resolution_type crop crop_style crop_aspect"


def read_json(path: Path) -> Any:
    with naming(path):
        try:
            return json.loads(path.read_bytes())
        except (ValueError, RecursionError) as error:
            raise ConfigError(f"it is not valid JSON: {error}.") from None


def enabled(datasets: Any) -> list[dict[str, Any]]:
    """The entries of a file of datasets that SimpleTuner uses."""
    entries = [each for each in datasets if isinstance(each, dict)] if isinstance(datasets, list) else []
    return [each for each in entries if not (each.get("disabled") or each.get("disable"))]


def kind_of(dataset: dict[str, Any]) -> str:
    return str(dataset.get("dataset_type") or "image").strip().casefold()


def best_hazards(keys: Keys, datasets: Any) -> Iterator[Hazard]:
    """`datasets` is what the file of datasets holds, or None if that cannot be read."""

    def is_set(key: str) -> bool:
        return bool(keys(key)) and str(keys(key)).casefold() not in ("none", "false", "0", "no_change")

    def refusal(key: str, why: str, cure: str, *edits: Edit) -> Hazard:
        return Fatal(Problem(key, f"keep_best {why}.", f"{cure}, or switch keep_best off."), edits)

    for key in filter(is_set, _UNSUPPORTED):
        yield refusal(key, f"cannot run with {key}: it {_UNSUPPORTED[key]}", f"Train without {key}")
    if is_set(key := "num_processes") and str(keys(key)) != "1":
        yield refusal(key, "runs on one GPU only in SimpleTuner", f"Set {key} to 1")
    if is_set(key := "base_model_precision") and keys("model_type") != "lora" and not is_set("controlnet"):
        yield refusal(key, "cannot average weights that are trained in quantised form", f"Set {key} to no_change")
    if is_set(key := "dataloader_prefetch"):
        edit = Edit({key: False}, price="Each batch is then loaded between steps, which can be slower.")
        why = f"cannot run with {key}: scoring would change the random numbers that pick the next batches"
        yield refusal(key, why, f"Set {key} to false", edit)
    if datasets is not None:
        yield from map(Fatal, _lack_of_images(enabled(datasets)))


def _lack_of_images(datasets: list[dict[str, Any]]) -> Iterator[Problem]:
    held, trained = ([each for each in datasets if kind_of(each) in kinds] for kinds in (["eval"], ["image", "video"]))
    for one, other in product(held, trained):
        if (inner := _folder(one)) and (outer := _folder(other)) and inner.is_relative_to(outer):
            said = f"keep_best needs images that are not trained on, and {other.get('id')} trains on those in {inner}."
            yield Problem(DATASETS, said, f"Give {one.get('id')} a folder outside {outer}, with images of its own.")
    if not held:
        first = next(iter(trained), {})
        entry = {"id": "held-out", "type": "local", "dataset_type": "eval", "instance_data_dir": "FOLDER"}
        entry |= {key: first[key] for key in _LIKE_TRAINING.split() if key in first}
        cure = "Move about a tenth of the images, with their captions, to a FOLDER outside the training folders."
        cure += f" They are then not trained on. Add this to the list in that file: {json.dumps(entry)}"
        yield Problem(DATASETS, f"keep_best needs held-out images, and {DATASETS} has no eval dataset.", cure)


def _folder(dataset: dict[str, Any]) -> Path | None:
    """The folder of a dataset that takes every image in it and below it."""
    takes_all = dataset.get("type") == "local" and dataset.get("metadata_backend") in (None, "discovery")
    return Path(str(folder)) if takes_all and (folder := dataset.get("instance_data_dir")) else None
