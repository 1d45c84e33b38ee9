"""Keys that a trainer gathers from several tables, so that the last one wins."""

from collections.abc import Iterator, Mapping, MutableMapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

from stepforge.errors import ConfigError
from stepforge.notices import note, warn
from stepforge.options import OPTIONS
from stepforge.options.option import looks_off
from stepforge.trainer_files.common.rates import Rate, rate_from
from stepforge.trainer_files.documents.changes import shown

Table = MutableMapping[str, Any]


@dataclass(frozen=True)
class Layer:
    """One table of a config. `label` is a template that tells the user where one of its keys is."""

    table: Table
    label: str = "{}"
    is_editable: bool = True
    takes_texts_for_on: bool = False  # the trainer tests a switch's truth, so even "false" is on


@dataclass(frozen=True)
class Tables:
    """Layers that are read as one table, in which later ones win. New keys are added to `home`."""

    layers: Sequence[Layer]
    home: Table

    def get(self, key: str) -> Any:
        layer = self._winner(key)
        return layer.table[key] if layer else None

    def where(self, key: str) -> str:
        layer = self._winner(key)
        return layer.label.replace("{}", key) if layer else key

    def explain(self, *keys: str) -> None:
        """Tell the user which value wins, for each of these keys that is given twice."""
        for key in keys:
            values = [layer.table[key] for layer in self.layers if _holds(layer.table, key) and layer.table[key]]
            if beaten := [value for value in values if str(value) != str(values[-1])]:
                note(f"{key} is given twice. {self.where(key)} with {shown(values[-1])} wins over {shown(beaten[0])}.")

    def is_on(self, key: str) -> bool:
        layer, value = self._winner(key), self.get(key)
        if layer and layer.takes_texts_for_on and isinstance(value, str) and looks_off(value):
            warn(f"The trainer takes {self.where(key)} = {value!r} for true, as it is a text. That may be a slip.")
            return True
        return bool(OPTIONS["no_schedule"].check(self.get(key) or False, self.where(key)))

    def set(self, key: str, value: Any) -> None:
        for table in self.holders(key) or [self.home]:
            table[key] = value

    def holders(self, key: str) -> list[Table]:
        """The editable tables that have the key."""
        return [layer.table for layer in self.layers if layer.is_editable and _holds(layer.table, key)]

    def rate(self, key: str) -> Rate | None:
        return rate_from(self.where(key), self.get(key), partial(self.set, key))

    def rate_or(self, key: str, default: float) -> Rate:
        return self.rate(key) or Rate(key, default, partial(self.set, key), is_in_file=False)

    def rates(self, *keys: str) -> list[Rate]:
        """The rates under these keys. A list gives one for each item."""
        found: list[Rate | None] = []
        for key in keys:
            if isinstance(values := self.get(key), list):
                for index, value in enumerate(values[:10]):
                    found.append(rate_from(self.where(key), value, partial(self._set_item, key, index)))
            else:
                found.append(self.rate(key))
        return [rate for rate in found if rate]

    def _set_item(self, key: str, index: int, value: float) -> None:
        self.set(key, [value if each == index else old for each, old in enumerate(self.get(key))])

    def _winner(self, key: str) -> Layer | None:
        having = (layer for layer in reversed(self.layers) if _holds(layer.table, key))
        return next((layer for layer in having if layer.table[key] not in (None, "")), None)


def one_table(table: Table, label: str = "{}") -> Tables:
    return Tables([Layer(table, label)], table)


def layers_in(data: Table) -> Iterator[Layer]:
    """A layer for the table and for each table inside it, in the file's order."""
    yield Layer(data)
    for value in data.values():
        if isinstance(value, dict):
            yield from layers_in(value)


def table_at(parent: Mapping[str, Any], key: str) -> dict[str, Any]:
    """The mapping under a key. If there is none, a new empty one that is not added to `parent`."""
    value = parent.get(key)
    if value is not None and not isinstance(value, dict):
        raise ConfigError(f"{key} must be a mapping, not {value!r}.")
    return {} if value is None else value


def _holds(table: Table, key: str) -> bool:
    """Whether the table has a value for the key. A section of that name is none, but a table of arguments is."""
    if key not in table:
        return False
    is_table = isinstance(table, dict) and isinstance(table[key], dict)
    return not is_table or (
        key == "optimizer_args" and not table[key].keys() & {key, "optimizer_type", "learning_rate"}
    )
