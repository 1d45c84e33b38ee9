"""The arguments that describe a card."""

import argparse
from collections.abc import Callable
from typing import TYPE_CHECKING

from stepforge.errors import ConfigError

if TYPE_CHECKING:
    from stepforge.sizing.cards import Card


def add_card_arguments(parser: argparse.ArgumentParser, about_card: str) -> None:
    parser.add_argument("--card", type=gigabytes, metavar="GB", help=about_card)
    parser.add_argument(
        "--reserve", type=gigabytes, metavar="GB", help="the least to leave for activations (default: 2)"
    )


def gigabytes(text: str) -> float:
    return float(text.strip().upper().removesuffix("B").removesuffix("G"))


def card_of(arguments: argparse.Namespace, detect: Callable[[], float | None] = lambda: None) -> "Card | None":
    from stepforge.sizing.cards import RESERVE, Card

    size = detect() if arguments.card is None else arguments.card
    if size is None:
        if arguments.reserve is not None:
            raise ConfigError("--reserve goes with --card.")
        return None
    reserve = RESERVE if arguments.reserve is None else arguments.reserve
    if not 0 <= reserve < size < 2**20:
        raise ConfigError(f"--card must be a size in GB above --reserve, which is {reserve:g} and at least 0.")
    return Card(size, reserve)
