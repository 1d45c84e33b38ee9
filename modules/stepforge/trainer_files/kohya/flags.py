"""A command line's flags, as the table that kohya's scripts make of them."""

from collections.abc import Iterator, MutableMapping
from typing import Any

from stepforge.errors import ConfigError
from stepforge.trainer_files.documents.script.variables import first_unknown

_LISTS = ("optimizer_args", "network_args", "text_encoder_lr")
_ONLY_LOOKED_AT = ("network_args", "lr_scheduler", "max_grad_norm")  # these may hold an unknown variable
NOT_FILLED_IN = (
    "and a variable is filled in only if the script sets it once, to a literal, and includes no script after that"
)


class Flags(MutableMapping[str, Any]):
    """A view of `{"--flag": [values]}` as a config's table, with plain keys and single values."""

    def __init__(self, values: dict[str, list[str]]) -> None:
        self._values = values

    def __contains__(self, key: object) -> bool:
        return f"--{key}" in self._values

    def __getitem__(self, key: str) -> Any:
        values = self._values[f"--{key}"]
        if key not in _ONLY_LOOKED_AT and (variable := first_unknown(values)):
            raise ConfigError(f"--{key} takes its value from {variable}, {NOT_FILLED_IN}.")
        return values if key in _LISTS or values[1:] else values[0] if values else True

    def __setitem__(self, key: str, value: Any) -> None:
        if value is False:
            self._values.pop(f"--{key}", None)
        else:
            self._values[f"--{key}"] = (
                [] if value is True else [*map(str, value if isinstance(value, list) else [value])]
            )

    def __delitem__(self, key: str) -> None:
        del self._values[f"--{key}"]

    def __iter__(self) -> Iterator[str]:
        return (flag.removeprefix("--") for flag in self._values)

    def __len__(self) -> int:
        return len(self._values)
