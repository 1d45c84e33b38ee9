"""What a comparison or a sweep is to run. It is saved first, so that a resumed one needs no config again."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field
from pathlib import Path

from stepforge.errors import ConfigError, naming
from stepforge.lab.studies.trial import Measure
from stepforge.options.training import TrainSettings
from stepforge.presets import Preset
from stepforge.presets.native import FORMAT_KEY, from_data
from stepforge.trainer_files.documents.json_text import to_json
from stepforge.utils.files import write_text

FORMAT_VERSION = 2  # a plan in format 1 goes on with the defaults of release 0.1
_WITH_TRAINER = 3  # so that an earlier release refuses the plan, and does not run it in the built-in trainer


@dataclass(frozen=True)
class Search:
    factor: float  # between neighbouring rates
    most_rates: int
    on_all_seeds: bool  # or the first seed picks the rate, and the others run only at that
    first_rates: Sequence[float] = ()  # none is the config's own


@dataclass(frozen=True)
class OwnTrainer:
    """The user's trainer and config. The paths are absolute."""

    config: str
    root: str
    python: str
    start_folder: str
    attached: Mapping[str, bool]  # the trainers that its runs have attached, and whether with --all
    hang_minutes: float
    unchanged: str | None = None  # the name of the preset that is the config's own optimizer


@dataclass(frozen=True)
class Plan:
    presets: Mapping[str, Preset]
    seeds: int = 1
    measure: Measure = field(default_factory=Measure)
    search: Search | None = None
    format: int = FORMAT_VERSION
    trainer: OwnTrainer | None = None  # None is the built-in one

    @property
    def settings(self) -> TrainSettings:
        return next(iter(self.presets.values())).train_settings

    @property
    def is_sweep(self) -> bool:
        return self.search is not None and self.search.on_all_seeds

    def save(self, path: Path) -> None:
        presets = {name: preset.to_data() for name, preset in self.presets.items()}
        rest = {"seeds": self.seeds, "measure": asdict(self.measure), "search": self.search and asdict(self.search)}
        own = {FORMAT_KEY: _WITH_TRAINER, "trainer": asdict(self.trainer)} if self.trainer else {}
        write_text(path, to_json({FORMAT_KEY: self.format, "presets": presets, **rest, **own}))

    @classmethod
    def load(cls, path: Path) -> "Plan":
        with naming(path):
            try:
                data = json.loads(path.read_bytes())
                if (format := data[FORMAT_KEY]) not in (1, FORMAT_VERSION, _WITH_TRAINER):
                    raise ConfigError(f"it has format {format!r}, which needs a newer stepforge.")
                presets = {name: from_data(each) for name, each in data["presets"].items()}
                if format == 1:
                    from stepforge.lab.train.earlier_defaults import with_earlier_defaults

                    presets = {name: with_earlier_defaults(each) for name, each in presets.items()}
                search = data["search"] and Search(**data["search"])
                trainer = OwnTrainer(**data["trainer"]) if format == _WITH_TRAINER else None
                return cls(presets, int(data["seeds"]), Measure(**data["measure"]), search, format, trainer)
            except ConfigError:
                raise
            except (ValueError, KeyError, TypeError, AttributeError) as error:
                raise ConfigError(f"it is damaged ({error}).") from None
