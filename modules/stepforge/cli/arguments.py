"""Arguments that several commands share."""

import argparse
import os
from collections.abc import Sequence

from stepforge.errors import ConfigError

DEFAULT_PRESET = "quickstart"


def add_config_arguments(parser: argparse.ArgumentParser, config_help: str) -> None:
    parser.add_argument("config", nargs="?", metavar="CONFIG", help=config_help)
    parser.add_argument("overrides", nargs="*", metavar="key=value", help="such as steps=20 optimizer.beta2=0.99")


def split_config_arguments(arguments: argparse.Namespace) -> tuple[str | None, list[str]]:
    words: Sequence[str] = [word for word in (arguments.config, *arguments.overrides) if word is not None]
    configs = [word for word in words if "=" not in word or os.path.isfile(word)]  # noqa: PTH113
    if len(configs) > 1:
        raise ConfigError(f"Only one config can be given, and an override is written key=value, not {configs[1]!r}.")
    return next(iter(configs), None), [word for word in words if word not in configs]
