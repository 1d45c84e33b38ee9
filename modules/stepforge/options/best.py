"""The settings of keep_best. They stand among an optimizer's arguments, but no optimizer class takes them."""

from collections.abc import Mapping
from typing import Any

from stepforge.errors import Problem

BEST_DEFAULTS: dict[str, Any] = {"keep_best": False, "keep_best_every": None, "keep_best_decay": 0.99, "patience": 0}


def interval_problem(settings: Mapping[str, Any]) -> Problem | None:
    if (every := settings.get("keep_best_every") or 0) > 1 and every % 1:
        message = f"keep_best_every must be a whole number of steps, or a share of the run below 1, not {every:g}."
        return Problem("keep_best_every", message)
    return None


def split_best(arguments: Mapping[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
    """The settings of keep_best among a trainer's optimizer arguments, and the other arguments."""
    given = {key: value for key, value in arguments.items() if key in BEST_DEFAULTS}
    return given, {key: value for key, value in arguments.items() if key not in given}
