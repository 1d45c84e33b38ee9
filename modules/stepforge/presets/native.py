"""Our own preset format: an `optimizer` block, beside which the trainer's settings may stand."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from stepforge.config import OLD_NAMES, OptimizerConfig
from stepforge.errors import ConfigError, nearest
from stepforge.options import OPTIONS
from stepforge.options.library import LIBRARY_OPTIONS
from stepforge.options.training import TRAIN_OPTIONS, TrainSettings
from stepforge.presets.documents import parse_yaml

FORMAT_KEY = "stepforge_format"
FORMAT_VERSION = 1

_OPTIMIZER_KEYS = (
    "optimizer",
    "extra",
    *OPTIONS,
    *OLD_NAMES,
    *(key for key in LIBRARY_OPTIONS if key not in TRAIN_OPTIONS),
)
KEYS = (FORMAT_KEY, "description", *_OPTIMIZER_KEYS, *TRAIN_OPTIONS)


@dataclass(frozen=True)
class Preset:
    """`training` holds only the trainer's settings that were given."""

    optimizer: OptimizerConfig
    training: Mapping[str, Any] = field(default_factory=dict)
    description: str = ""

    @property
    def train_settings(self) -> TrainSettings:
        return TrainSettings(**self.training)

    def to_data(self) -> dict[str, Any]:
        described = {"description": self.description} if self.description else {}
        return {FORMAT_KEY: FORMAT_VERSION, **described, "optimizer": self.optimizer.to_dict(), **self.training}


def from_data(data: Mapping[str, Any]) -> Preset:
    """The optimizer's settings may also stand at the top, as `stepforge show --json` prints them."""
    version = data.get(FORMAT_KEY, FORMAT_VERSION)
    if str(version).strip() not in (str(FORMAT_VERSION), f"{FORMAT_VERSION}.0"):
        raise ConfigError(
            f"it has format {version!r}, and this release reads up to {FORMAT_VERSION}. Upgrade stepforge."
        )
    for key in data:
        if key not in KEYS:
            raise ConfigError(f"There is no setting {key!r}. {nearest(key, KEYS)}")
    loose = {key: value for key, value in data.items() if key in _OPTIMIZER_KEYS}
    block = loose.pop("optimizer") if isinstance(loose.get("optimizer"), Mapping) else {}
    for key in loose.keys() & block.keys():
        if loose[key] != block[key]:
            raise ConfigError(f"{key} is given twice, as {loose[key]!r} and as {block[key]!r}.")
    training = {key: TRAIN_OPTIONS[key].check(value) for key, value in data.items() if key in TRAIN_OPTIONS}
    return Preset(OptimizerConfig.from_dict({**block, **loose}), training, str(data.get("description") or ""))


def with_overrides(preset: Preset, overrides: Sequence[str]) -> Preset:
    """Apply `key=value` texts, such as `steps=20` and `optimizer.compile=true`."""
    if not overrides:
        return preset
    from omegaconf import OmegaConf

    # Texts stay out of omegaconf, which would read "${" in them as its own syntax.
    data = preset.to_data()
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
            value = OmegaConf.to_container(OmegaConf.merge(parent[path[-1]], value), resolve=False)
        parent[path[-1]] = value
    return replace(from_data(data), description=preset.description)


def _override_value(path: Sequence[str], text: str, override: str) -> Any:
    option = (TRAIN_OPTIONS if len(path) == 1 else OPTIONS).get(path[-1])
    if text.strip().casefold() in ("null", "none"):
        return None
    if (option is not None and option.type is str) or path[-1] in ("optimizer", "description"):
        return text
    try:
        value = parse_yaml(f"value: {text}")["value"]
    except ConfigError:
        raise ConfigError(f"The value in {override!r} cannot be read.") from None
    # Scalars stay text for the option to convert: YAML would read 010 as 8, and nothing at all as null.
    return value if isinstance(value, dict | list) else text
