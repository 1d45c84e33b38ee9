"""Imports optional packages, or says how to get them."""

import sys
from importlib.util import find_spec

from stepforge.errors import MissingPackageError
from stepforge.utils.commands import pip_command


def is_installed(module: str) -> bool:
    top = module.partition(".")[0]
    return sys.modules.get(top) is not None or (top not in sys.modules and find_spec(top) is not None)


def require(purpose: str, packages: dict[str, str]) -> None:
    """`packages` maps each module to the name that pip knows it by."""
    missing = [package for module, package in packages.items() if not is_installed(module)]
    if missing:
        raise MissingPackageError(f"{purpose} needs a package that is not installed. Run: {pip_command(*missing)}")
