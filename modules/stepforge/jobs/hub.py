"""Models on the Hugging Face Hub: those in its cache, and the headers of the others. Nothing is downloaded."""

import re
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from typing import NamedTuple
from urllib.parse import unquote

from stepforge.errors import ConfigError, clipped
from stepforge.jobs.headers import SUFFIXES, stored
from stepforge.jobs.job import Lookup, Source
from stepforge.jobs.layers import Header
from stepforge.utils.packages import require

_NAME = r"\w[\w.-]*/\w[\w.-]*"
_ADDRESS = re.compile(rf"https?://(?:huggingface|hf)\.co/({_NAME})(?:/(?:blob|resolve)/([^/]+)/([^?]+))?/?(?:\?.*)?")
_SECONDS = 10


class Repository(NamedTuple):
    name: str
    revision: str | None
    file: str = ""  # if a single one is meant


def repository_of(source: Source) -> Repository | None:
    """What the source names on the Hub, or None if it can only be a path."""
    if address := _ADDRESS.fullmatch(source.name):
        return Repository(address[1], address[2] or source.revision or None, unquote(address[3] or ""))
    is_name = re.fullmatch(_NAME, source.name, re.ASCII) and not source.name.casefold().endswith(SUFFIXES)
    return Repository(source.name, source.revision or None) if is_name else None


def cached(repository: Repository, part: str, lookup: Lookup) -> Path | None:
    """The file, or the repository's folder, if a trainer has downloaded some of it."""
    require(f"Looking for {repository.name} on the Hub", {"huggingface_hub": "huggingface_hub"})
    from huggingface_hub import try_to_load_from_cache

    marks = ("model_index.json", "config.json", f"{part}/config.json".lstrip("/"))
    for name in [repository.file] if repository.file else marks:
        with _explained(repository):
            found = try_to_load_from_cache(repository.name, name, cache_dir=lookup.cache, revision=repository.revision)
        if isinstance(found, str):
            return Path(found) if repository.file else Path(found).parents[name.count("/")]
    return None


def is_offline(lookup: Lookup) -> bool:
    from huggingface_hub import constants

    return lookup.is_offline or constants.HF_HUB_OFFLINE


@cache
def files_in(repository: Repository) -> list[str]:
    from huggingface_hub import HfApi

    with _explained(repository):
        info = HfApi().model_info(repository.name, revision=repository.revision, timeout=_SECONDS)
    return sorted(each.rfilename for each in info.siblings or ())


def read_files(repository: Repository, names: Sequence[str]) -> list[Header]:
    with ThreadPoolExecutor(8) as pool:
        return list(pool.map(lambda name: _read(repository, name), names))


@cache
def _read(repository: Repository, name: str) -> Header:
    from huggingface_hub import HfApi

    if not name.endswith(SUFFIXES[:2]):
        raise ConfigError(
            f"{name} in {repository.name} is no safetensors file, so it can be read only once downloaded."
        )
    with _explained(repository):
        found = HfApi().parse_safetensors_file_metadata(repository.name, name, revision=repository.revision)
        return {key: stored(each.shape, each.dtype) for key, each in found.tensors.items()}


@contextmanager
def _explained(repository: Repository) -> Iterator[None]:
    from huggingface_hub import errors

    name = repository.name
    try:
        yield
    except errors.GatedRepoError:
        raise ConfigError(f"{name} is gated. Accept its licence on the Hub, and log in with `hf auth login`.") from None
    except (errors.RepositoryNotFoundError, errors.HFValidationError):
        raise ConfigError(
            f"There is no folder {name}, and the Hub has no such model, or shows it only after `hf auth login`."
        ) from None
    except errors.SafetensorsParsingError:
        raise ConfigError(f"A file of {name} on the Hub is damaged, or not a safetensors file.") from None
    except Exception as error:  # each version of the library has its own errors for a failed request
        cause = clipped(str(error).partition("\n")[0] or type(error).__name__)
        raise ConfigError(f"{name} is not on this computer, and the Hub did not give its header: {cause}") from None
