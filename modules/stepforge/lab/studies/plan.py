"""What a comparison or a sweep is to run. It is saved first, so that a resumed one needs no config again."""

import json
from collections.abc import Collection, Mapping, Sequence
from dataclasses import asdict, dataclass, field
from pathlib import Path

from stepforge.errors import ConfigError, naming
from stepforge.lab.studies.held_out import Measure
from stepforge.lab.train.earlier_defaults import with_earlier_defaults
from stepforge.lab.train.resuming import anchored
from stepforge.lab.train.session import Session
from stepforge.notices import silenced
from stepforge.options.training import TrainSettings
from stepforge.presets import Preset
from stepforge.presets.native import FORMAT_KEY, from_data
from stepforge.trainer_files.documents.json_text import to_json
from stepforge.utils.files import write_text

FORMAT_VERSION = 2  # a plan in format 1 goes on with the defaults of release 0.1

_OWN_SETTINGS = ("precision", "output_dir", "save_every", "samples", "sample_steps")
_THE_JOB = ("model", "data", "resolution", "seed")  # these change what the loss is taken on


@dataclass(frozen=True)
class Search:
    factor: float  # between neighbouring rates
    most_rates: int
    on_all_seeds: bool  # or the first seed picks the rate, and the others run only at that
    first_rates: Sequence[float] = ()  # none is the config's own


@dataclass(frozen=True)
class Plan:
    presets: Mapping[str, Preset]
    seeds: int = 1
    measure: Measure = field(default_factory=Measure)
    search: Search | None = None
    format: int = FORMAT_VERSION

    @property
    def settings(self) -> TrainSettings:
        return next(iter(self.presets.values())).train_settings

    @property
    def is_sweep(self) -> bool:
        return self.search is not None and self.search.on_all_seeds

    def save(self, path: Path) -> None:
        presets = {name: anchored(preset).to_data() for name, preset in self.presets.items()}
        rest = {"seeds": self.seeds, "measure": asdict(self.measure), "search": self.search and asdict(self.search)}
        write_text(path, to_json({FORMAT_KEY: self.format, "presets": presets, **rest}))

    @classmethod
    def load(cls, path: Path) -> "Plan":
        with naming(path):
            try:
                data = json.loads(path.read_bytes())
                if (format := data[FORMAT_KEY]) not in (1, FORMAT_VERSION):
                    raise ConfigError(f"it has format {format!r}, which needs a newer stepforge.")
                presets = {name: from_data(each) for name, each in data["presets"].items()}
                if format == 1:
                    presets = {name: with_earlier_defaults(each) for name, each in presets.items()}
                search = data["search"] and Search(**data["search"])
                return cls(presets, int(data["seeds"]), Measure(**data["measure"]), search, format)
            except ConfigError:
                raise
            except (ValueError, KeyError, TypeError, AttributeError) as error:
                raise ConfigError(f"it is damaged ({error}).") from None


def check_comparable(presets: Mapping[str, Preset], varied: Collection[str] = ()) -> None:
    """The trainer's settings may differ only where a list of values has asked for that."""
    if fixed := [key for key in _THE_JOB if key in varied]:
        cure = "Use --seeds." if fixed[0] == "seed" else "Run one comparison for each."
        raise ConfigError(f"{fixed[0]} takes no list, because the losses would not compare. {cure}")
    (first, reference), *others = ((name, asdict(each.train_settings)) for name, each in presets.items())
    for name, settings in others:
        for key, value in settings.items():
            if key not in (*_OWN_SETTINGS, *varied) and value != reference[key]:
                raise ConfigError(
                    f"{key} is {reference[key]} in {first} and {value} in {name}. Set it for all: {key}=..."
                )
    for preset in presets.values():  # one that cannot be built should not wait for the others to train
        with silenced():
            Session(preset)
