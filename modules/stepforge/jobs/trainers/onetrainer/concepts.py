"""Finds out whether a config's concepts give keep_best any image that the run does not train on."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

from stepforge.errors import Problem
from stepforge.jobs.job import Lookup
from stepforge.jobs.sources import local_path

_FILE = "training_concepts/concepts.json"
_ADD = (
    "Move a few images and their captions to a folder of their own, which takes them out of training, and have the "
    'cache cleared once. On the concepts tab, click "Add Concept", choose that folder and set its Concept Type to '
    'VALIDATION. In a file, add {"type": "VALIDATION", "path": "THAT FOLDER"} to the concepts. The Validation switch '
    "can stay off."
)


class Concept(NamedTuple):
    path: str
    folder: Path | None  # None if it is not here, as with a data set on the Hub
    is_validation: bool
    is_enabled: bool
    has_subfolders: bool


def concepts_in(data: Mapping[str, Any], lookup: Lookup) -> list[Concept] | None:
    """None if they cannot be read here."""
    try:
        listed = data.get("concepts")
        if listed is None and (file := local_path(data.get("concept_file_name") or _FILE, lookup)):
            listed = json.loads(file.read_bytes())
        return None if listed is None else [_concept(each, lookup) for each in listed]
    except (OSError, ValueError, TypeError, AttributeError):
        return None


def _concept(data: Mapping[str, Any], lookup: Lookup) -> Concept:
    path, is_older = str(data.get("path") or ""), data.get("__version", 0) < 2 and "validation_concept" in data
    folder = local_path(path, lookup) if path else None
    is_validation = bool(data["validation_concept"]) if is_older else data.get("type") == "VALIDATION"
    switches = (bool(data.get("enabled", True)), bool(data.get("include_subdirectories")))
    return Concept(path, folder and folder.resolve(), is_validation, *switches)


def is_trained_on(folder: Path, concepts: list[Concept]) -> bool:
    """People also point a validation concept at their training images, to get a smooth training loss."""
    trained = (each for each in concepts if each.is_enabled and not each.is_validation)
    return any(each.folder == folder or (each.has_subfolders and each.folder in folder.parents) for each in trained)


def lack_of_validation(data: Mapping[str, Any], lookup: Lookup) -> Problem | None:
    concepts = concepts_in(data, lookup)
    if concepts is None:
        return None
    chosen = [each for each in concepts if each.is_validation and each.is_enabled]
    lost = [each.path for each in chosen if not each.folder and (not each.path or Path(each.path).is_absolute())]
    if lost:
        cause, cure = f"the validation concept's folder {lost[0]!r} does not exist", "Set its Path on the concepts tab."
    elif chosen and all(each.folder and is_trained_on(each.folder, concepts) for each in chosen):
        cause, cure = "the run also trains on the images of its validation concept", _ADD
    elif chosen:
        return None
    elif any(each.is_validation for each in concepts):
        cause, cure = "the validation concept is switched off", 'Enable it on the concepts tab, or set its "enabled".'
    else:
        cause, cure = "there is no validation concept", _ADD
    return Problem("keep_best", f"keep_best has nothing to score, because {cause}.", cure)
