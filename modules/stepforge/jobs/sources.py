"""Finds the files that hold a part of a model, in a file, a folder or a repository of the Hub."""

import os
import re
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path, PurePosixPath
from typing import NamedTuple

from stepforge.errors import ConfigError, naming
from stepforge.jobs import hub
from stepforge.jobs.headers import SUFFIXES, WHOLE, parts_in, read_file
from stepforge.jobs.job import Lookup, Source
from stepforge.jobs.layers import Header
from stepforge.utils.files import user_path

DENOISERS = ("unet", "transformer", "prior")
_LIBRARY_NAMES = ("model", "diffusion_pytorch_model", "pytorch_model")
_SHARD = re.compile(r"-(\d+)-of-(\d+)")

Parts = dict[str, Callable[[], Header]]  # each is read only when it is called


class MissingPartError(ConfigError):
    """The model is there, but it lacks this part."""


class _Files(NamedTuple):
    """A folder or a repository."""

    label: str
    names: Sequence[str]  # with / after a part's folder
    read: Callable[[Sequence[str]], Sequence[Header]]
    chosen: str = ""  # if a single file is meant


def read_header(source: Source, lookup: Lookup, *, may_be_whole: bool = True) -> Header:
    """The tensors of the source's part. A model without parts is taken for it, if it `may_be_whole`."""
    if not source.name:
        raise ConfigError(f"The config names no model in {source.key}.")
    if (path := local_path(source.name, lookup)) is not None:
        return _part(_local(path), source, may_be_whole)
    if (repository := hub.repository_of(source)) is None:
        where = f", which {source.key} names. A relative path starts where the trainer does" * bool(source.key)
        raise ConfigError(f"There is no file or folder {source.name!r}{where}.")
    cause = "It is not in the Hub's cache."
    if (path := hub.cached(repository, source.part, lookup)) is not None:
        try:
            return _part(_local(path), source, may_be_whole)
        except ConfigError as error:  # only some of it may have been downloaded
            cause = str(error)
    if hub.is_offline(lookup):
        raise ConfigError(f"{source.name} cannot be read, since the trainer is set to work offline. {cause}")
    files = _Files(repository.name, hub.files_in(repository), partial(hub.read_files, repository), repository.file)
    return _part(files, source, may_be_whole)


def local_parts(name: str) -> Parts:
    """All the parts of a model, or none if it is not at a path."""
    path = local_path(name, Lookup())
    return {} if path is None else _parts(_local(path), "")


def local_path(name: str, lookup: Lookup) -> Path | None:
    """A config that was saved on Windows has backslashes."""
    paths = (
        folder / user_path(text) for text in (name, name.replace("\\", "/")) for folder in (Path(), *lookup.folders)
    )
    return next(filter(os.path.exists, paths), None)


def _local(path: Path) -> _Files:
    is_whole_folder = path.is_dir() or path.name.endswith(("model_index.json", "config.json", ".index.json"))
    folder = path if path.is_dir() else path.parent
    with naming(folder):
        found = [*folder.iterdir(), *folder.glob("*/*")] if is_whole_folder else [path, *folder.glob("*-of-*")]
    names = sorted(each.relative_to(folder).as_posix() for each in found if not each.name.startswith("."))
    chosen = "" if is_whole_folder else path.name
    return _Files(str(folder), [*names, chosen], lambda names: [read_file(folder / name) for name in names], chosen)


def _part(files: _Files, source: Source, may_be_whole: bool) -> Header:
    parts = _parts(files, source.variant, source.part)
    is_denoiser = source.part in ("", *DENOISERS)
    has_denoiser = not parts.keys().isdisjoint(DENOISERS)
    for name in (source.part, *DENOISERS * is_denoiser, *[WHOLE] * (may_be_whole and not has_denoiser)):
        if name in parts:
            return parts[name]()
    if len(parts) == 1 and not source.part:
        return next(iter(parts.values()))()
    raise MissingPartError(f"{source.name} has no {source.part or 'unet or transformer'}, only {', '.join(parts)}.")


def _parts(files: _Files, variant: str, wanted: str = "") -> Parts:
    folders = sorted({name.rpartition("/")[0] for name in files.names if name.casefold().endswith(SUFFIXES)} - {""})
    # Beside its parts' folders, a pipeline often holds the same weights again as single files.
    is_pipeline = "model_index.json" in files.names or wanted in folders or not {*folders}.isdisjoint(DENOISERS)
    if folders and is_pipeline and not files.chosen:
        return {folder: partial(_read_folder, files, folder, variant) for folder in folders}
    header = _read_shards(files, files.chosen) if files.chosen else _read_folder(files, "", variant)
    return {name: partial(dict, part) for name, part in (parts_in(header) or {WHOLE: {}}).items()}


def _read_folder(files: _Files, folder: str, variant: str) -> Header:
    """diffusers keeps NAME.safetensors and NAME.fp16.safetensors side by side, and loads the first unless told."""
    inside = [PurePosixPath(name) for name in files.names if name.rpartition("/")[0] == folder]
    by_format = ([each for each in inside if each.suffix.casefold() == suffix] for suffix in SUFFIXES)
    found, label = next(filter(None, by_format), []), f"{files.label}/{folder}".rstrip("/")
    if not found:
        raise ConfigError(f"{label} holds no .safetensors file, and no other file of weights.")
    stems = {_SHARD.sub("", each.stem): each for each in found}
    has_config = any(each.name == "config.json" for each in inside)
    if has_config:  # the libraries then load their own name, and ignore any copy for another program
        stems = {stem: each for stem, each in stems.items() if stem.partition(".")[0] in _LIBRARY_NAMES} or stems
    if len({stem.partition(".")[0] for stem in stems}) > 1 or (len(stems) > 1 and not has_config):
        raise ConfigError(f"{label} holds several models, such as {found[0].name} and {found[-1].name}. Name one.")
    return _read_shards(files, str(stems[min(stems, key=lambda stem: (stem.partition(".")[2] != variant, len(stem)))]))


def _read_shards(files: _Files, name: str) -> Header:
    names = [name]
    if shard := _SHARD.search(name):
        before, after, width = name[: shard.start(1)], name[shard.end(1) :], len(shard[1])
        names = [f"{before}{number:0{width}}{after}" for number in range(1, min(int(shard[2]), 1000) + 1)] or names
    if missing := [each for each in names if each not in files.names]:
        raise ConfigError(f"{files.label}/{missing[0]} is missing, so the model is not whole.")
    return {key: tensor for header in files.read(names) for key, tensor in header.items()}
