"""Every optimizer that a config can name. Other packages add theirs under the entry point `stepforge.optimizers`."""

from functools import cache
from importlib.metadata import entry_points

from stepforge.errors import ConfigError, Problem, nearest
from stepforge.notices import warn
from stepforge.registry import advanced, classic, eight_bit, libraries, scheduleless
from stepforge.registry.declaration import Declaration
from stepforge.registry.entry import Entry, Package
from stepforge.registry.library_choice import offering_both

__all__ = ["Entry", "Package", "entries", "get", "is_built_in", "names"]

ENTRY_POINT_GROUP = "stepforge.optimizers"

# The declarations by their classes' names. Lists and dropdowns show them in the order of these files.
_FILES = (advanced, classic, eight_bit, scheduleless)
DECLARATIONS = {each.name: each for file in _FILES for each in vars(file).values() if isinstance(each, Declaration)}

_OWN_BUILDS = {entry.name: entry for entry in libraries.OWN_BUILDS}
_ON_CORE = [
    offering_both(entry, _OWN_BUILDS[entry.name]) if entry.name in _OWN_BUILDS else entry
    for declaration in DECLARATIONS.values()
    for entry in map(declaration.entry, declaration.entries)
]
_BUILT_IN = {entry.name.casefold(): entry for entry in (*_ON_CORE, *libraries.ENTRIES)}
if len(_BUILT_IN) < len(_ON_CORE) + len(libraries.ENTRIES):
    _names = [entry.name.casefold() for entry in (*_ON_CORE, *libraries.ENTRIES)]
    raise ConfigError(f"Two entries are called {max(_names, key=_names.count).upper()}.")


def get(name: str) -> Entry:
    """The entry called `name`, in any letter case."""
    folded = name.strip().casefold() if isinstance(name, str) else ""
    entry = _BUILT_IN.get(folded) or _plugged_in().get(folded)
    if entry is None:
        raise ConfigError(Problem(None, f"There is no optimizer {name!r}.", nearest(name, names())))
    return entry


def has(name: str) -> bool:
    """Whether an entry is called `name`, in any letter case."""
    return name.casefold() in _BUILT_IN or name.casefold() in _plugged_in()


def entries() -> list[Entry]:
    """Every entry: the built-in ones, then those that other packages add."""
    return [*_BUILT_IN.values(), *_plugged_in().values()]


def is_built_in(entry: Entry) -> bool:
    """Whether the entry is stepforge's own, and not one that another package adds."""
    return entry.name.casefold() in _BUILT_IN


def names() -> list[str]:
    """The name of every entry."""
    return [entry.name for entry in entries()]


@cache
def _plugged_in() -> dict[str, Entry]:
    """Load other packages' entries. An entry point that fails gives a warning, and the others still load."""
    found: dict[str, Entry] = {}
    for point in sorted(entry_points(group=ENTRY_POINT_GROUP), key=lambda point: point.value):
        try:
            loaded = point.load()
            for entry in [loaded] if isinstance(loaded, Entry) else loaded:
                if not isinstance(entry, Entry):
                    raise TypeError(f"{entry!r} is not a stepforge.registry.Entry")
                if entry.name.casefold() in _BUILT_IN | found:
                    raise ConfigError(f"the name {entry.name} is taken")
                found[entry.name.casefold()] = entry
        except Exception as error:
            warn(f"The optimizer plugin {point.value} could not be loaded: {error}")
    return found
