"""The entries that other libraries build."""

from importlib.util import find_spec

import pytest

from stepforge import registry

LIBRARIES = [entry.library or entry for entry in registry.entries() if entry.library or not entry.on_core]


def starting(entry):
    """The settings with which the library builds it."""
    chosen = dict(use_library=True) if registry.get(entry.name).library else {}
    return chosen | {name: 0.5 for name in entry.above_zero if not entry.defaults[name]}


def installed(entry):
    if not entry.is_available or (entry.name == "ADABELIEF" and not find_spec("torchvision")):
        pytest.skip(f"{entry.package.requirement} is not installed")
    return entry
