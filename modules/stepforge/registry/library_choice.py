"""`use_library`: some entries can run on our core or on the library that they come from.

Such an entry offers the settings of both builds. `pick` turns it into one of two plain entries, so the code that builds
and runs an optimizer never sees the choice.
"""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from stepforge.errors import Problem
from stepforge.interop.library_class import BACK_ENDS
from stepforge.options import OPTIONS
from stepforge.options.defaults import ABILITIES
from stepforge.options.option import AUTO
from stepforge.registry.entry import Entry

USE_LIBRARY = "use_library"


def offering_both(core: Entry, library: Entry) -> Entry:
    """Join two builds into one entry, with the core's settings, `use_library`, and those that only the library has."""
    own = {name: value for name, value in library.defaults.items() if name not in core.defaults}
    options = {name: library.options[name] for name in own}
    options |= {name: replace(options[name], needs=USE_LIBRARY) for name in own if name in BACK_ENDS}
    return replace(
        core,
        defaults={**core.defaults, USE_LIBRARY: False, **own},
        null_means={**library.null_means, **core.null_means},
        extra_options={**core.extra_options, **{name: options[name] for name in own if name not in OPTIONS}},
        redefined={**core.redefined, **{name: options[name] for name in own if name in library.redefined}},
        backend_keys=(*core.backend_keys, *library.backend_keys),
        ignored=library.ignored,
        core=core,
        library=replace(library, has_core_twin=True),
    )


def pick(entry: Entry, settings: Mapping[str, Any]) -> Entry:
    """The plain entry that runs these settings."""
    return (entry.library if settings.get(USE_LIBRARY) else entry.core) or entry


def outside_core(entry: Entry) -> list[str]:
    """`use_library` and the settings that only the library's build has. Empty for a plain entry."""
    return [name for name in entry.defaults if entry.core and name not in entry.core.defaults]


def asking_settings(entry: Entry, *, with_back_ends: bool = False) -> list[str]:
    """The settings that switch `use_library` on when they are changed."""
    passive = (USE_LIBRARY, *entry.ignored, *(() if with_back_ends else BACK_ENDS))
    return [name for name in outside_core(entry) if name not in passive]


def needed_for(entry: Entry, values: Mapping[str, Any]) -> str | None:
    """A setting among a trainer's unchecked values that only the library acts on, if there is one."""
    given = [name for name in asking_settings(entry, with_back_ends=True) if values.get(name) is not None]
    return next((name for name in given[::-1] if entry.options[name].check(values[name]) != entry.defaults[name]), None)


def lacking_in_library(entry: Entry) -> dict[str, Any]:
    """The abilities that are on by default and that the library lacks, each switched off.

    `compile` is not among them, because it changes no result.
    """
    offered = {*(entry.library or entry).defaults, "compile"}
    return {name: False for name in ABILITIES if entry.defaults.get(name) and name not in offered}


def implied(entry: Entry, values: Mapping[str, Any]) -> dict[str, bool]:
    """`use_library` switched on if these checked values call for the library's build, and otherwise nothing."""
    return {USE_LIBRARY: True} if entry.library and (values[USE_LIBRARY] or _asking(entry, values)) else {}


def unused_settings(entry: Entry, settings: Mapping[str, Any]) -> dict[str, Any]:
    """The settings that only our core has, if the library builds the optimizer, each with the value it must keep."""
    if (plain := pick(entry, settings)) is not entry.library:
        return {}
    return {
        name: False if name in ABILITIES else default
        for name, default in entry.defaults.items()
        if name not in (*plain.defaults, USE_LIBRARY)
    }


def settle(entry: Entry, chosen: Mapping[str, Any], settings: dict[str, Any]) -> list[Problem]:
    """Switch `use_library` on in `settings` if another setting needs it, and return a problem that says so.

    With it on, each ability of the core that nobody has asked for is switched off.
    """
    asking, was_on = _asking(entry, settings), settings.get(USE_LIBRARY)
    settings |= implied(entry, settings)
    lacking = [name for name in unused_settings(entry, settings) if name in ABILITIES]
    settings |= {name: False for name in lacking if chosen.get(name) in (None, AUTO)}
    if was_on or not asking:
        return []
    return [Problem(asking[0], f"Only the library's own {entry.name} has {asking[0]}, so {USE_LIBRARY} is on.")]


def objections(entry: Entry, settings: Mapping[str, Any]) -> list[Problem]:
    """A problem for each changed setting that the library which builds the optimizer would not act on."""
    faults = [(name, entry.defaults[name], "its library does not act on it") for name in entry.ignored]
    faults += [
        (name, value, f"{USE_LIBRARY} is on and only our core has it")
        for name, value in unused_settings(entry, settings).items()
    ]
    return [
        Problem(name, f"{entry.name} will not start until {name} is {value}, because {cause}.")
        for name, value, cause in faults
        if settings[name] != value
    ]


def _asking(entry: Entry, values: Mapping[str, Any]) -> list[str]:
    return [name for name in asking_settings(entry) if values[name] != entry.defaults[name]]
