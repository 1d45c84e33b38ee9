"""`OptimizerConfig`: an entry's name, and the settings that differ from its defaults."""

import copy
from collections.abc import Mapping
from dataclasses import dataclass, field, fields
from typing import Any

from stepforge import registry
from stepforge.config.checking import check
from stepforge.config.reading import as_fields, refuse_unknown, without_back_ends
from stepforge.config.resolving import Resolution, resolve
from stepforge.options import OPTIONS, UNSET, Options
from stepforge.options.auxiliary import flattened, nested


@dataclass
class OptimizerConfig(Options):
    """The name of an entry, and the settings that differ from its defaults.

    Values are checked and converted on construction, and again when they are used, since fields can be edited.
    A field that is left `UNSET` takes the entry's default. None is a value: it means what null means in OneTrainer.
    `extra` holds an entry's own settings, for which there is no field. docs/reference.md lists every field.
    """

    optimizer: str = "ADAMW_ADV"
    extra: dict[str, Any] = field(default_factory=dict, kw_only=True)

    def __new__(cls, *_: Any, **settings: Any) -> "OptimizerConfig":
        refuse_unknown(settings, [each.name for each in fields(cls)])
        return super().__new__(cls)

    def __post_init__(self) -> None:
        entry = self.entry
        checked = check(entry, self._set_fields(), without_back_ends(entry, self.extra))
        resolve(entry, checked)  # raises for settings that cannot go together
        self.optimizer = entry.name
        self.extra = {name: value for name, value in checked.items() if name in entry.extra_options}
        for name in OPTIONS:
            setattr(self, name, UNSET if name in self.extra else checked.get(name, UNSET))

    def __repr__(self) -> str:
        return f"OptimizerConfig({', '.join(f'{name}={value!r}' for name, value in self.to_dict().items())})"

    @property
    def entry(self) -> registry.Entry:
        return registry.get(self.optimizer)

    @classmethod
    def from_dict(cls, values: Mapping[str, Any]) -> "OptimizerConfig":
        """Make a config from a mapping, which may have old names, other programs' names and loose keys of `extra`."""
        return cls(**as_fields(registry.get(values.get("optimizer", cls.optimizer)), values))

    @classmethod
    def from_settings(cls, optimizer: str, values: Mapping[str, Any]) -> "OptimizerConfig":
        """Make a config from settings that are named as in `settings()`."""
        return cls.from_dict({"optimizer": optimizer, **nested(values)})

    def named_settings(self) -> dict[str, Any]:
        """Only the settings that are set, named as in `settings()`."""
        values = self.to_dict()
        del values["optimizer"]
        return flattened({**values.pop("extra", {}), **values})

    def to_dict(self) -> dict[str, Any]:
        """The entry's name and the fields that are set, as `from_dict` takes them."""
        extra = {"extra": self.extra} if self.extra else {}
        return copy.deepcopy({"optimizer": self.optimizer, **self._set_fields(), **extra})

    def resolution(self) -> Resolution:
        """Check and resolve the fields as they now stand."""
        entry = self.entry
        return resolve(entry, check(entry, self._set_fields(), self.extra))

    def settings(self) -> dict[str, Any]:
        """A value for each of the entry's options. Those in `muon_adam_config` have the prefix `adam_`."""
        return self.resolution().config_settings

    def advice(self) -> list[str]:
        """A sentence for each setting that is allowed, but will not do what it seems to."""
        return self.resolution().advice

    def resolved(self) -> "OptimizerConfig":
        """A copy in which every field that the entry has is set."""
        settings = self.settings()
        extra = {name: settings.pop(name) for name in self.entry.extra_options}
        return OptimizerConfig(self.optimizer, extra=extra, **nested(settings))

    def _set_fields(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in OPTIONS if getattr(self, name) != UNSET}
