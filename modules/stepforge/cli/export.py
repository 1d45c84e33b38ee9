"""`stepforge export`."""

import argparse
from typing import Any

from stepforge.cli.arguments import DEFAULT_PRESET, add_config_arguments, split_config_arguments
from stepforge.cli.describe import read_named
from stepforge.notices import note, warn
from stepforge.presets import export_kohya, export_onetrainer, kohya


def add_commands(commands: Any) -> None:
    parser = commands.add_parser("export", help="write a config's optimizer for OneTrainer or kohya")
    add_config_arguments(parser, "a preset's name, a file, or an optimizer's name")
    target = parser.add_mutually_exclusive_group(required=True)
    target.add_argument("--onetrainer", metavar="FILE", help="a new or existing OneTrainer config")
    target.add_argument("--kohya", metavar="FILE", help="a new or existing kohya config; - prints the arguments")
    parser.set_defaults(run=_export)


def _export(arguments: argparse.Namespace) -> None:
    source, overrides = split_config_arguments(arguments)
    config = read_named(source or DEFAULT_PRESET, overrides).optimizer
    for sentence in config.advice():
        warn(sentence)
    if arguments.kohya == "-":
        values, sentences = kohya.arguments_for(config)
        for sentence in sentences:
            warn(sentence)
        # Double quotes mean the same to cmd, PowerShell and sh.
        tokens = "".join(f' "{token}"' for token in values["optimizer_args"])
        print(f"--optimizer_type {values['optimizer_type']} --learning_rate {values['learning_rate']}", end="")
        print(f" --optimizer_args{tokens}" if tokens else "")
        return
    export, path = (
        (export_onetrainer, arguments.onetrainer) if arguments.kohya is None else (export_kohya, arguments.kohya)
    )
    export(config, path)
    note(f"Wrote {config.optimizer} to {path}.")
