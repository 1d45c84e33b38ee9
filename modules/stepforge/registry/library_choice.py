"""`use_library`: some entries can run on our core or on the library that they come from.

Such an entry offers the settings of both builds. `pick` turns it into one of two plain entries, so the code that builds
and runs an optimizer never sees the choice.
"""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from stepforge.interop.library_class import BACK_ENDS
from stepforge.options import OPTIONS
from stepforge.options.defaults import ABILITIES
from stepforge.options.option import AUTO
from stepforge.registry.entry import Entry

USE_LIBRARY = "use_library"


def offering_both(core: Entry, library: Entry) -> Entry:
    """The entry that configs name. It has the core's settings, `use_library`, and those that only the library has."""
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
    """What our core does by default and the entry's library does not, switched off. Compiling changes no result."""
    offered = {*(entry.library or entry).defaults, "compile"}
    return {name: False for name in ABILITIES if entry.defaults.get(name) and name not in offered}


def settle(entry: Entry, chosen: Mapping[str, Any], settings: dict[str, Any]) -> list[str]:
    """Switch `use_library` on in `settings` if another setting needs it, and return a sentence that says so.

    With it on, each ability of the core that nobody has asked for is switched off.
    """
    asking = [name for name in asking_settings(entry) if settings[name] != entry.defaults[name]]
    if entry.library is None or not (asking or settings[USE_LIBRARY]):
        return []
    lacking = [name for name in ABILITIES if name in settings and name not in entry.library.defaults]
    settings |= {name: False for name in lacking if chosen.get(name) in (None, AUTO)}
    was_on, settings[USE_LIBRARY] = settings[USE_LIBRARY], True
    return [] if was_on else [f"Only the library's own {entry.name} has {asking[0]}, so {USE_LIBRARY} is on."]


def objections(entry: Entry, settings: Mapping[str, Any]) -> list[str]:
    """A sentence for each changed setting that the library which builds the optimizer would not act on."""
    faults = [(name, entry.defaults[name], "its library does not act on it") for name in entry.ignored]
    if (plain := pick(entry, settings)) is entry.library:
        faults += [
            (name, False if name in ABILITIES else value, f"{USE_LIBRARY} is on and only our core has it")
            for name, value in entry.defaults.items()
            if name not in (*plain.defaults, USE_LIBRARY)
        ]
    return [
        f"{entry.name} will not start until {name} is {value}, because {cause}."
        for name, value, cause in faults
        if settings[name] != value
    ]
