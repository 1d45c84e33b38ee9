"""The library classes that trainers build optimizers from, by their paths. No library is imported."""

from dataclasses import replace
from functools import cache
from typing import Any

from stepforge import interop, registry
from stepforge.interop import adv_optm
from stepforge.interop.library_class import LibraryClass
from stepforge.options.defaults import ROUTING_DEFAULTS, UNIVERSAL_DEFAULTS
from stepforge.registry import Entry
from stepforge.registry.declaration import CoreFactory
from stepforge.registry.library_choice import lacking_in_library, outside_core
from stepforge.trainer_files.common.optimizer_class import OptimizerClass
from stepforge.trainer_files.common.trainer_file import RATE

_NOT_ARGUMENTS = {*UNIVERSAL_DEFAULTS, *ROUTING_DEFAULTS, "fused_back_pass"}


def path_of(entry: Entry) -> str | None:
    """The import path of the class that builds the entry, if it has one."""
    return getattr(entry.factory, "path", None)


@cache
def own_class(name: str) -> OptimizerClass:
    """The class that an entry is built from."""
    return _class_of(registry.get(name))


@cache
def library_class(name: str) -> OptimizerClass:
    """The class that `use_library` asks for, or the entry's own if it has only one."""
    entry = registry.get(name)
    if entry.library is None:
        return own_class(name)
    return replace(_class_of(entry.library), is_library=True).but(**lacking_in_library(entry))


def _class_of(entry: Entry) -> OptimizerClass:
    names = {each: each for each in entry.options if each not in (*_NOT_ARGUMENTS, *outside_core(entry))}
    # Given each setting's name as its value, the factory shows which argument it becomes.
    as_arguments: Any = getattr(entry.factory, "arguments", dict)
    arguments = {key: setting for key, setting in as_arguments(names).items() if setting != RATE}
    described = interop.CLASSES.get(path_of(entry.library or entry) or "", LibraryClass(entry.name))
    defaults, usual, unused = dict(described.defaults), {}, described.unused
    if isinstance(entry.factory, CoreFactory):
        declaration = entry.factory.declaration
        changed = [key for keys in entry.factory.spec.differs.values() for key in keys if key in names and key != RATE]
        defaults = {key: declaration.config_defaults[key] for key in changed}
        usual = dict(declaration.spellings.usual)
        unused = tuple(name for theirs in declaration.stands_for for name in theirs.unused)
    if "MuonWithAuxAdam" in entry.defaults:  # trainers pass no parameter names, which the split needs
        defaults = {**defaults, "MuonWithAuxAdam": False}
    rate, is_ours = described.rate, isinstance(entry.factory, CoreFactory)
    built = OptimizerClass(entry.name, arguments, defaults, usual=usual, rate=rate, unused=unused, is_ours=is_ours)
    return built if is_ours else replace(built, state_type=described.state_type)


def find(path: str) -> OptimizerClass | None:
    """Look a path up by its package and class name, in any letter case. The modules between them may vary."""
    parts = path.strip().casefold().split(".")
    return _by_package_and_name().get((parts[0], parts[-1]))


def get(path: str) -> OptimizerClass:
    return classes()[path]


@cache
def classes() -> dict[str, OptimizerClass]:
    """Every known class by its path. A library's class comes before our build of it, so a bare name means it."""
    found: dict[str, OptimizerClass] = {}
    for entry in registry.entries():
        if entry.library and (path := path_of(entry.library)):
            found[path] = library_class(entry.name)
        if path := path_of(entry):
            found.setdefault(path, own_class(entry.name))
            if adv_optm.has_class(entry.name):
                theirs = replace(own_class(entry.name), is_ours=False).but(compile=False)
                found[path.replace("stepforge.", "adv_optm.")] = theirs.without(adv_optm.lacking_arguments(entry.name))
    return found | {path: _as_built(each) for path, each in interop.CLASSES.items() if path not in found}


def _as_built(described: LibraryClass) -> OptimizerClass:
    if described.arguments and not described.lacking:
        return OptimizerClass.from_library(described)
    return library_class(described.entry_name).without(described.lacking).forcing(**described.forced)


@cache
def _by_package_and_name() -> dict[tuple[str, str], OptimizerClass]:
    paths = {path.casefold(): each for path, each in classes().items()}
    return {(path.partition(".")[0], path.rpartition(".")[2]): each for path, each in paths.items()}
