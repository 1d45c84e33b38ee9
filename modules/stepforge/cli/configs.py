"""Several configs on one command line, with overrides that may list values, such as lr=1e-4,3e-4."""

import os
import re
from collections.abc import Iterator, Sequence
from itertools import product

from stepforge import registry
from stepforge.cli.describe import read_named
from stepforge.config import OLD_NAMES
from stepforge.errors import ConfigError
from stepforge.notices import note
from stepforge.options import OPTIONS
from stepforge.options.training import TRAIN_OPTIONS
from stepforge.presets import Preset

_OWN_OVERRIDE = re.compile(r"\+(?=[A-Za-z_][\w.]*=)")


def read_configs(words: Sequence[str], *, takes_jobs: bool = False) -> tuple[dict[str, Preset], set[str]]:
    """Each config at each of its listed values, by a name that says which, and the keys that have lists.

    A word is CONFIG, with any +key=value of its own, or key=value for all. A command that `takes_jobs` reads all of
    a trainer's config, and not only its optimizer.
    """
    split = {word: _OWN_OVERRIDE.split(word) for word in words}
    shared = [word for word in split if not is_config(word)]
    presets, varied = {}, set()
    for source, *own in (parts for word, parts in split.items() if word not in shared):
        overrides = [*(word for word in shared if key_of(word) not in map(key_of, own) or "," not in word), *own]
        varied |= {key_of(word) for word in overrides if len(values_of(word)) > 1}
        for chosen in combinations(overrides):
            name = "+".join([source, *(word for word in chosen if word in own or word not in shared)])
            presets[name] = read_named(source, list(chosen)) if takes_jobs else read_config(source, chosen)
    return presets, varied


def source_of(word: str) -> str:
    """A config's word without its own overrides."""
    return _OWN_OVERRIDE.split(word)[0]


def is_config(word: str) -> bool:
    return "=" not in source_of(word) or os.path.isfile(source_of(word))  # noqa: PTH113


def read_config(source: str, overrides: Sequence[str]) -> Preset:
    preset = read_named(source, list(overrides))
    if origin := preset.origin:
        note(
            f"{source} is a {origin.form} for {origin.trainer}. Only its optimizer and rate are taken, and they run in "
            "stepforge's small built-in trainer, not on its model and images. To run the config itself, give "
            "`stepforge sweep` or `stepforge compare` the trainer's folder, with --trainer FOLDER."
        )
    return preset


def key_of(override: str) -> str:
    name = override.partition("=")[0].strip().rpartition(".")[2]
    return OLD_NAMES.get(name, name)


def values_of(override: str) -> list[str]:
    """An override for each value. A setting that is itself a text or a list keeps its commas."""
    key, _, text = override.partition("=")
    if "," not in text or text.lstrip().startswith(("[", "{")) or _holds_commas(key_of(override)):
        return [override]
    values = [value.strip() for value in text.split(",")]
    if not all(values) or any(re.match(r"0\d", value) for value in values):
        raise ConfigError(f"{override!r} is not a list of values. Commas separate values, and 0.001 has a point.")
    return [f"{key}={value}" for value in dict.fromkeys(values)]


def combinations(overrides: Sequence[str]) -> Iterator[tuple[str, ...]]:
    return product(*map(values_of, overrides))


def _holds_commas(name: str) -> bool:
    tables = (TRAIN_OPTIONS, OPTIONS, *(entry.extra_options for entry in registry.entries()))
    option = next((table[name] for table in tables if name in table), None)
    if option is None:
        return name == "description"
    return option.type in (list, dict) or (option.type is str and not option.choices)
