"""The settings of keep_best among a script's `optimizer_args`."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from stepforge.best.settings import BestSettings, wanted
from stepforge.errors import ConfigError
from stepforge.notices import silenced
from stepforge.options.best import BEST_DEFAULTS, split_best
from stepforge.presets.formats import read_named
from stepforge.trainer_files.common.class_file import best_among
from stepforge.trainer_files.common.own_names import CLASS_PATH, PRESET
from stepforge.trainer_files.kohya import optimizer_args


def best_settings(args: Any) -> BestSettings:
    """They are needed before the optimizer is built, so a preset's are read here."""
    items = [item for item in args.optimizer_args or () if _key(item) in (*BEST_DEFAULTS, PRESET)]
    if crowded := [item for item in items if item.count("=") != 1]:
        raise ConfigError(f"Each item of optimizer_args needs exactly one =, and not {crowded[0]!r}.")
    given = optimizer_args.parse(items)
    presets: dict[str, Any] = {}
    if args.optimizer_type == CLASS_PATH and given.get(PRESET):
        with silenced():
            presets, _ = split_best(read_named(str(given[PRESET])).optimizer.settings())
    return wanted([], presets | best_among(given))


@contextmanager
def without_best(args: Any) -> Iterator[None]:
    """A copy would not do, since the script writes Adafactor's rates and scheduler back into `args`."""
    given = args.optimizer_args
    with overridden(args, optimizer_args=given and [item for item in given if _key(item) not in BEST_DEFAULTS]):
        yield


@contextmanager
def overridden(args: Any, **values: Any) -> Iterator[None]:
    """Give those of the arguments that the script has other values for the block."""
    before = {key: vars(args)[key] for key in values if key in vars(args)}
    vars(args).update({key: values[key] for key in before})
    try:
        yield
    finally:
        vars(args).update(before)


def _key(item: Any) -> str:
    return str(item).partition("=")[0].strip()
