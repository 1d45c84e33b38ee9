"""`stepforge check`."""

import argparse
import re
import textwrap
from contextlib import nullcontext
from typing import Any

from stepforge.cli.cards import add_card_arguments, card_of
from stepforge.errors import ConfigError, naming
from stepforge.presets.saving import replace_file
from stepforge.trainer_files.documents import read_document
from stepforge.utils.files import editing, user_path
from stepforge.utils.tables import printable


def add_commands(commands: Any) -> None:
    parser = commands.add_parser(
        "check",
        help="tell what a trainer's config will train, what it takes, and what will go wrong",
        description="Example: stepforge check my_lora.toml --card 12 --fix. The exit status is 0 without findings, "
        "1 with some left, and 2 if the config or its model cannot be read.",
    )
    parser.add_argument("config", metavar="CONFIG", help="a config of any trainer that stepforge reads")
    add_card_arguments(parser, "the card's VRAM (default: that of this computer's first card)")
    parser.add_argument("--fix", action="store_true", help="write the cures into the config, and keep a backup")
    parser.add_argument("--dry-run", action="store_true", help="with --fix, list the changes, and write nothing")
    parser.set_defaults(run=_check)


def _check(arguments: argparse.Namespace) -> int:
    if arguments.dry_run and not arguments.fix:
        raise ConfigError("--dry-run goes with --fix.")
    path = user_path(arguments.config)
    with naming(path):
        document = read_document(path)

    from stepforge.preflight import check
    from stepforge.sizing.cards import RESERVE, card_size

    card = card_of(arguments, card_size)
    with naming(path):
        verdict = check(document, card and card.size, reserve=card.reserve if card else RESERVE)
    _print("\n".join([*verdict.summary, "", *verdict.memory]), hanging="  ")
    if verdict.is_sized and card is None:
        print("To see whether it fits a card, give its size, as in --card 12.")
    for number, finding in enumerate(verdict.findings, 1):
        _print(f"\n{number}. {finding.message}", hanging="   ")
        if finding.cure:
            _print(f"Cure: {finding.cure}", first="   ", hanging="   ")
    if not verdict.findings:
        print("\nNo findings." if verdict.is_sized else "\nNo findings in the config itself.")
    left = verdict.findings
    if len(left) > len(verdict.uncured) and not arguments.fix:
        print("\nAdd --fix to write the keys that the cures name.")
    elif len(left) > len(verdict.uncured):
        print()
        with naming(path, "written"), nullcontext() if arguments.dry_run else editing():
            replace_file(document, verdict.cured, dry_run=arguments.dry_run, tell=print)
        left = left if arguments.dry_run else verdict.uncured
    if arguments.fix and verdict.uncured:
        print(f"\n--fix cannot cure {len(verdict.uncured)} of the findings.")
    return 1 if left else 0 if verdict.is_sized else 2


def _print(text: str, *, first: str = "", hanging: str) -> None:
    """Paths, keys and commands stay whole, so that they can be copied."""
    for line in text.split("\n"):
        options: dict[str, Any] = {"break_on_hyphens": False, "break_long_words": False}
        joined = re.sub("`.+?`", lambda command: command[0].replace(" ", "\0"), printable(line))
        print(textwrap.fill(joined, 120, initial_indent=first, subsequent_indent=hanging, **options).replace("\0", " "))
