"""Writes a config's optimizer into another trainer's file. The file's other keys stay, and it is replaced whole."""

import json
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from stepforge.config import OptimizerConfig
from stepforge.errors import ConfigError
from stepforge.files import user_path, write_text
from stepforge.notices import warn
from stepforge.packages import require
from stepforge.presets import kohya, onetrainer
from stepforge.presets.documents import Document, read_document, to_json
from stepforge.presets.formats import Format, format_of


def export_onetrainer(config: OptimizerConfig, path: str | os.PathLike[str]) -> list[str]:
    """Warns of what the file cannot carry, and returns those sentences."""
    with _editing(path, "onetrainer") as (target, existing):
        data, sentences = onetrainer.write(config, existing.data if existing else None)
        write_text(target, to_json(data, for_others=True))
    return _told(sentences)


def export_kohya(config: OptimizerConfig, path: str | os.PathLike[str], *, edits_only: bool = False) -> list[str]:
    """As TOML for the scripts, or to a .json file for the GUI. Warns of what it cannot carry, and returns that.

    With `edits_only`, a file that differs in nothing but the rate keeps its class and arguments.
    """
    write = kohya.write_edits if edits_only else kohya.write
    with _editing(path, "kohya") as (target, existing):
        is_json = existing.syntax == "json" if existing else target.suffix.casefold() == ".json"
        data: Any = existing.data if existing else {}
        if is_json:
            sentences = write(config, data, for_gui="optimizer_type" not in data)
            text = to_json(data, for_others=True)
        elif existing is None:
            sentences = write(config, data, for_gui=False)
            text = "".join(f"{key} = {json.dumps(value)}\n" for key, value in data.items())
        else:
            require("Editing a TOML file", {"tomlkit": "tomlkit"})
            import tomlkit

            data = tomlkit.parse(existing.text)
            sentences = write(config, data, for_gui=False)
            text = tomlkit.dumps(data)
        write_text(target, text)
    return _told(sentences)


@contextmanager
def _editing(path: str | os.PathLike[str], wanted: Format) -> Iterator[tuple[Path, Document | None]]:
    target = user_path(path)
    syntaxes = ("json", "toml") if wanted == "kohya" else ("json",)
    try:
        existing = read_document(target) if target.is_file() and target.stat().st_size else None
        if existing is not None:
            found = format_of(existing)
            # A trainer's file may hold nothing yet that shows whose it is.
            unclaimed = found == "stepforge" and existing.data.keys().isdisjoint(("stepforge_format", "optimizer"))
            if not (found == wanted or unclaimed) or existing.syntax not in syntaxes:
                raise ConfigError(f"it is a {found} config in {existing.syntax.upper()}, so it was left as it is.")
        elif target.suffix.casefold()[1:] not in syntaxes:
            raise ConfigError(f"a new {wanted} config's name must end in .{' or .'.join(syntaxes)}.")
        yield target, existing
    except ConfigError as error:
        raise ConfigError(f"{path}: {error}") from None
    except OSError as error:
        raise ConfigError(f"{path}: it cannot be written: {error.strerror or error}.") from None


def _told(sentences: list[str]) -> list[str]:
    for sentence in sentences:
        warn(sentence)
    return sentences
