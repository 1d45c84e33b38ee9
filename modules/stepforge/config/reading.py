"""The first pass: replaces the names that users and other programs give with a config's own."""

from collections.abc import Iterable, Mapping
from typing import Any

from stepforge import registry
from stepforge.errors import ConfigError, Problem, UnknownArgumentError
from stepforge.notices import note
from stepforge.options.auxiliary import nearest_as_written

OLD_NAMES = {"compiled_optimizer": "compile", "lr": "learning_rate"}


def as_fields(entry: registry.Entry, values: Mapping[str, Any]) -> dict[str, Any]:
    """Replace old names and other programs' names, and move the keys that belong in `extra` there."""
    renamed: dict[str, Any] = {}
    for key, value in values.items():
        name = entry.aliases.get(key) or OLD_NAMES.get(key, str(key))
        if name in renamed and renamed[name] != value:
            raise ConfigError(Problem(name, f"{name} is given twice, as {renamed[name]!r} and as {value!r}."))
        renamed[name] = value
    loose = {key: renamed.pop(key) for key in (*entry.extra_options, *entry.backend_keys) if key in renamed}
    if loose and isinstance(renamed.get("extra", {}), Mapping):
        renamed["extra"] = {**renamed.get("extra", {}), **loose}
    return renamed


def refuse_unknown(names: Iterable[str], known: list[str]) -> None:
    """Raise `UnknownArgumentError`, with a hint, for the first name that is not known."""
    for name in names:
        if name not in known:
            hint = f"Did you mean {OLD_NAMES[name]!r}?" if name in OLD_NAMES else nearest_as_written(name, known)
            if any(name in entry.extra_options or name in entry.backend_keys for entry in registry.entries()):
                hint = f"Where an optimizer has it, it is given as extra={{{name!r}: ...}}."
            raise UnknownArgumentError(Problem(None, f"There is no setting {name!r}.", hint))


def without_back_ends(entry: registry.Entry, extra: Any) -> Any:
    """Drop the keys of `extra` that only choose another library's back end, with a note."""
    if not (isinstance(extra, Mapping) and (dropped := [key for key in extra if key in entry.backend_keys])):
        return extra
    note(f"{entry.name} has one back end, so these choose nothing: {', '.join(dropped)}.")
    return {key: value for key, value in extra.items() if key not in dropped}
