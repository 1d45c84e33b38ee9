"""The settings of keep_best. They stand among an optimizer's arguments, but no optimizer class takes them."""

from collections.abc import Mapping
from typing import Any

BEST_DEFAULTS: dict[str, Any] = {"keep_best": False, "keep_best_every": None, "keep_best_decay": 0.99, "patience": 0}


def split_best(arguments: Mapping[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
    """The settings of keep_best among a trainer's optimizer arguments, and the other arguments."""
    given = {key: value for key, value in arguments.items() if key in BEST_DEFAULTS}
    return given, {key: value for key, value in arguments.items() if key not in given}
