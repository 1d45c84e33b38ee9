"""`stepforge export`."""

import argparse
from typing import Any

from stepforge.cli.arguments import DEFAULT_PRESET, add_config_arguments, split_config_arguments
from stepforge.cli.describe import read_named
from stepforge.notices import note, warn
from stepforge.presets import format_at, write_back
from stepforge.presets.export import export, export_beside_unknown, kohya_command_line
from stepforge.utils.files import user_path


def add_commands(commands: Any) -> None:
    parser = commands.add_parser("export", help="write a config's optimizer into a trainer's config")
    add_config_arguments(parser, "a preset's name, a file, or an optimizer's name")
    target = parser.add_mutually_exclusive_group(required=True)
    target.add_argument("--onetrainer", metavar="FILE", help="a new or existing OneTrainer config")
    target.add_argument("--kohya", metavar="FILE", help="a new or existing kohya config; - prints the arguments")
    target.add_argument(
        "--into", metavar="FILE", help="an existing config of any trainer that stepforge reads, and the default CONFIG"
    )
    parser.add_argument(
        "--keep-ratios",
        action="store_true",
        help="change the rates of the other parts, such as a text encoder, by the same factor",
    )
    parser.add_argument("--dry-run", action="store_true", help="list the changes, and write nothing")
    parser.set_defaults(run=_export)


def _export(arguments: argparse.Namespace) -> None:
    source, overrides = split_config_arguments(arguments)
    if source is None and arguments.into is None:
        note(f"No config is named, so the preset {DEFAULT_PRESET} is exported. To edit a file's own, use --into.")
    elif source is None and export_beside_unknown(overrides, arguments.into, dry_run=arguments.dry_run, tell=print):
        return
    preset = read_named(source or arguments.into or DEFAULT_PRESET, overrides)
    config = preset.optimizer
    for sentence in config.advice():
        warn(sentence)
    if arguments.kohya == "-":
        print(kohya_command_line(config))
        return
    format = next((name for name in ("onetrainer", "kohya") if getattr(arguments, name) is not None), None)
    target = getattr(arguments, format or "into")
    how = {"keeps_ratios": arguments.keep_ratios, "dry_run": arguments.dry_run, "tell": print}
    if preset.origin and preset.is_from(user_path(target)) and format in (None, format_at(target)):
        write_back(preset, target, **how)  # keeps concurrent edits
    else:
        export(config, target, format, **how)
