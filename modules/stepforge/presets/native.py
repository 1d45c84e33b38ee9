"""The preset format: an `optimizer` block, with optional training settings beside it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from stepforge import registry
from stepforge.config import OLD_NAMES, OptimizerConfig
from stepforge.errors import ConfigError
from stepforge.options import OPTIONS
from stepforge.options.auxiliary import nearest_as_written
from stepforge.options.library import LIBRARY_OPTIONS
from stepforge.options.training import TRAIN_OPTIONS, TrainSettings
from stepforge.presets.request import carried_over, needs_own_rate
from stepforge.trainer_files.common.trainer_file import RATE, Reading
from stepforge.trainer_files.documents import Document, yaml_text
from stepforge.trainer_files.documents.changes import ABSENT, changes_between, copied
from stepforge.trainer_files.documents.limits import check_data

FORMAT_KEY = "stepforge_format"
FORMAT_VERSION = 1
_NULL_WORD = "none"  # TOML has no null

_IN_EXTRA = (*LIBRARY_OPTIONS, *(name for each in registry.DECLARATIONS.values() for name in each.options))
_OPTIMIZER_KEYS = ("optimizer", "extra", *OPTIONS, *OLD_NAMES, *(key for key in _IN_EXTRA if key not in TRAIN_OPTIONS))
KEYS = (FORMAT_KEY, "description", *_OPTIMIZER_KEYS, *TRAIN_OPTIONS)
ALSO_ONETRAINERS = ("batch_size", "resolution", "lora_rank", "lora_alpha", "samples")


@dataclass(frozen=True)
class Preset:
    """An optimizer's config, with any training settings and a description."""

    optimizer: OptimizerConfig
    training: Mapping[str, Any] = field(default_factory=dict)  # only the settings that were given
    description: str = ""
    origin: Reading | None = field(default=None, compare=False, repr=False)  # if it was read from a trainer's file
    # Its file and what that held, so that saving can tell the user's edits from another program's.
    as_read: "tuple[Path, Preset] | None" = field(default=None, compare=False, repr=False)
    overridden: frozenset[str] = field(default=frozenset(), compare=False, repr=False)  # keys that overrides have set

    @property
    def train_settings(self) -> TrainSettings:
        return TrainSettings(**self.training)

    def is_from(self, path: Path) -> bool:
        return self.as_read is not None and self.as_read[0] == path.resolve()

    def to_data(self) -> dict[str, Any]:
        described = {"description": self.description} if self.description else {}
        return {FORMAT_KEY: FORMAT_VERSION, **described, "optimizer": self.optimizer.to_dict(), **self.training}


def from_data(data: Mapping[str, Any]) -> Preset:
    """Parse a preset. The optimizer's settings may also be at the top level, as `show --json` prints them."""
    version = data.get(FORMAT_KEY, FORMAT_VERSION)
    if str(version).strip() not in (str(FORMAT_VERSION), f"{FORMAT_VERSION}.0"):
        raise ConfigError(
            f"it has format {version!r}, and this release reads up to {FORMAT_VERSION}. Upgrade stepforge."
        )
    own = _own_settings(data.get("optimizer"))
    for key in data:
        if key not in (*KEYS, *own):
            raise ConfigError(f"There is no setting {key!r}. {nearest_as_written(key, (*KEYS, *own))}")
    loose = {key: value for key, value in data.items() if key in (*_OPTIMIZER_KEYS, *own)}
    block = loose.pop("optimizer") if isinstance(loose.get("optimizer"), Mapping) else {}
    for key in loose.keys() & block.keys():
        if loose[key] != block[key]:
            raise ConfigError(f"{key} is given twice, as {loose[key]!r} and as {block[key]!r}.")
    training = {key: TRAIN_OPTIONS[key].check(value) for key, value in data.items() if key in TRAIN_OPTIONS}
    return Preset(OptimizerConfig.from_dict({**block, **loose}), training, str(data.get("description") or ""))


def _own_settings(optimizer: Any) -> list[str]:
    """The `extra` settings of the entry that a preset names. `KEYS` lacks those of another package's entries."""
    name = optimizer.get("optimizer") if isinstance(optimizer, Mapping) else optimizer
    if not (isinstance(name, str) and registry.has(name)):
        return []
    return [key for key in registry.get(name).extra_options if key not in TRAIN_OPTIONS]


def data_of(document: Document) -> dict[str, Any]:
    """The document's data, with TOML's stand-in word for null turned into None."""
    return _respelled(document.syntax, document.data, _NULL_WORD, None)


def spelled_for(syntax: str, data: Mapping[str, Any]) -> dict[str, Any]:
    """The data as a syntax can hold it: in TOML, None becomes a word."""
    return _respelled(syntax, data, None, _NULL_WORD)


def _respelled(syntax: str, data: Mapping[str, Any], old: str | None, new: str | None) -> dict[str, Any]:
    keys = _OPTIMIZER_KEYS if syntax == "toml" else ()
    return {key: _swapped(key, value, old, new) if key in keys else value for key, value in data.items()}


def _swapped(key: str, value: Any, old: str | None, new: str | None) -> Any:
    if isinstance(value, Mapping):
        return {inner: _swapped(inner, each, old, new) for inner, each in value.items()}
    is_free_text = key in OPTIONS and OPTIONS[key].type in (str, list) and not OPTIONS[key].choices
    return new if value == old and not is_free_text else value


def edited_data(data: Mapping[str, Any], preset: Preset) -> dict[str, Any]:
    """A copy of `data` that holds `preset`. Unchanged keys keep their position and spelling."""
    try:
        old = from_data(data)
    except ConfigError:
        return preset.to_data()
    edited: dict[str, Any] = copied(data)
    block = edited["optimizer"] if isinstance(edited.get("optimizer"), dict) else edited
    tables = [edited, block, *(table["extra"] for table in (edited, block) if isinstance(table.get("extra"), dict))]
    aliases = {**OLD_NAMES, **old.optimizer.entry.aliases}
    for change in changes_between(_flattened(old), _flattened(preset)):
        name, *inner = change.path
        holders = [(table, key) for table in tables for key in table if aliases.get(key, key) == name]
        holders = [(table, key) for table, key in holders if table[key] is not block]
        for table, key in holders or [(edited if name in (*preset.training, "description") else block, name)]:
            table, key = (table[key], inner[0]) if inner else (table, key)
            if change.new is ABSENT:
                table.pop(key, None)
            else:
                table[key] = change.new
    for table in (edited, block):
        if table.get("extra") == {}:
            del table["extra"]
    try:
        return edited if from_data(edited) == preset else preset.to_data()
    except ConfigError:  # such as for a key that only the previous optimizer accepted
        return preset.to_data()


def with_others_edits(preset: Preset, opened: Preset, current: Preset) -> Preset:
    """Merge in what changed in the file between `opened` and `current`. In a conflict, `preset` wins."""
    if current.optimizer.entry is not opened.optimizer.entry and current.optimizer.entry is not preset.optimizer.entry:
        raise ConfigError(f"its optimizer has become {current.optimizer.optimizer} since it was opened. Open it again.")
    was, now, values = ({**each.optimizer.named_settings(), **each.training} for each in (opened, current, preset))
    offered = {*preset.optimizer.settings(), *TRAIN_OPTIONS}
    for name in (was.keys() | now.keys()) & offered:
        if values.get(name, ABSENT) != was.get(name, ABSENT):
            continue
        if name in now:
            values[name] = now[name]
        else:
            del values[name]
    training = {name: values.pop(name) for name in [*values] if name in (*preset.training, *current.training)}
    description = current.description if preset.description == opened.description else preset.description
    config = OptimizerConfig.from_settings(preset.optimizer.optimizer, values)
    return replace(preset, optimizer=config, training=training, description=description)


def _flattened(preset: Preset) -> dict[str, Any]:
    values = preset.optimizer.to_dict()
    described = {"description": preset.description} if preset.description else {}
    return {**values.pop("extra", {}), **values, **described, **preset.training}


def with_overrides(preset: Preset, overrides: Sequence[str]) -> Preset:
    """Apply `key=value` texts, such as `steps=20` and `optimizer.compile=true`."""
    if not overrides:
        return preset
    data, keys = _switched(preset, overrides).to_data(), set(preset.overridden)
    for override in overrides:
        key, equals, text = override.partition("=")
        if not equals or not key.strip():
            raise ConfigError(f"An override is written key=value, not {override!r}.")
        first, *rest = key.strip().split(".")
        path = (
            [first, *rest]
            if first not in _OPTIMIZER_KEYS or (first == "optimizer" and rest)
            else ["optimizer", first, *rest]
        )
        path[-1] = OLD_NAMES.get(path[-1], path[-1])
        parent = data
        for part in path[:-1]:
            if parent.get(part) is None:
                parent[part] = {}
            parent = parent[part]
            if not isinstance(parent, dict):
                raise ConfigError(f"{part} has no settings inside it, so {key} cannot be set.")
        value = _override_value(path, text, override)
        if isinstance(value, dict) and isinstance(parent.get(path[-1]), dict):
            value = _merged(parent[path[-1]], value, override)
        parent[path[-1]] = value
        keys.add(path[-1])
    edited = from_data(data)
    return replace(preset, optimizer=edited.optimizer, training=edited.training, overridden=frozenset(keys))


def _switched(preset: Preset, overrides: Sequence[str]) -> Preset:
    """If an override replaces a trainer's optimizer, keep only the settings that an export would keep."""
    pairs = (override.partition("=") for override in overrides)
    names = [text for key, _, text in pairs if key.strip() in ("optimizer", "optimizer.optimizer")]
    if preset.origin is None or not names or (entry := registry.get(names[-1])) is preset.optimizer.entry:
        return preset
    kept, settings = carried_over(preset.origin, entry), preset.optimizer.settings()
    if not needs_own_rate(preset.optimizer.entry, settings, entry):
        kept[RATE] = settings[RATE]
    return replace(preset, optimizer=OptimizerConfig.from_settings(entry.name, kept))


def _merged(old: dict[str, Any], new: dict[str, Any], override: str) -> Any:
    """Merge two mappings. Texts never go through omegaconf, which would read "${" as its own syntax."""
    from omegaconf import OmegaConf
    from omegaconf.errors import OmegaConfBaseException

    try:
        return OmegaConf.to_container(OmegaConf.merge(old, new), resolve=False)
    except (OmegaConfBaseException, TypeError):
        raise ConfigError(f"The value in {override!r} cannot be read.") from None


def _override_value(path: Sequence[str], text: str, override: str) -> Any:
    option = (TRAIN_OPTIONS if len(path) == 1 else OPTIONS).get(path[-1])
    if text.strip().casefold() in ("null", "none"):
        return None
    if (option is not None and option.type is str) or path[-1] in ("optimizer", "description"):
        return text
    try:
        check_data(value := yaml_text.parse(f"value: {text}", [])["value"])
    except (ConfigError, RecursionError):
        raise ConfigError(f"The value in {override!r} cannot be read.") from None
    # Scalars stay text for the option to convert: YAML would read 010 as 8, and nothing at all as null.
    return value if isinstance(value, dict | list) else text
