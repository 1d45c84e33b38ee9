"""`stepforge list` and `stepforge show`."""

import argparse
import json
import os
from typing import Any

from stepforge import registry
from stepforge.cli.arguments import DEFAULT_PRESET, add_config_arguments, split_config_arguments
from stepforge.config import OptimizerConfig
from stepforge.errors import ConfigError, nearest
from stepforge.notices import warn
from stepforge.presets import Preset, list_presets, read_preset, write_preset
from stepforge.presets.documents import to_json
from stepforge.presets.native import with_overrides


def add_commands(commands: Any) -> None:
    commands.add_parser("list", help="list the optimizers and the shipped presets").set_defaults(run=_list)
    show = commands.add_parser("show", help="show a config with every default filled in")
    add_config_arguments(show, "a preset's name, a file, or an optimizer's name")
    show.add_argument("--json", action="store_true", help="print only the optimizer's config, as one flat object")
    show.add_argument("--save", metavar="FILE", help="also write it as a preset")
    show.set_defaults(run=_show)


def _list(_: argparse.Namespace) -> None:
    entries = registry.entries()
    width = max(len(entry.name) for entry in entries)
    print("Optimizers")
    for family in dict.fromkeys(entry.family for entry in entries):
        print(f"  {family}")
        for entry in (entry for entry in entries if entry.family == family):
            missing = f" [pip install {entry.package.requirement}]" if entry.package and not entry.is_available else ""
            print(f"    {entry.name:{width}}  {entry.summary}{missing}")
    print("\nPresets")
    for name, description in list_presets().items():
        print(f"  {name:{width + 2}}  {description}")


def read_named(source: str, overrides: list[str]) -> Preset:
    """A file, a shipped preset, or an optimizer with its defaults."""
    presets = list_presets()
    if os.path.exists(source) or source.casefold() in presets or any(mark in source for mark in "./\\"):  # noqa: PTH110
        return read_preset(source, overrides)
    if source.casefold() not in map(str.casefold, registry.names()):
        raise ConfigError(
            f"There is no preset, file or optimizer {source!r}. {nearest(source, [*presets, *registry.names()])}"
        )
    return with_overrides(Preset(OptimizerConfig(source)), overrides)


def _show(arguments: argparse.Namespace) -> None:
    source, overrides = split_config_arguments(arguments)
    preset = read_named(source or DEFAULT_PRESET, overrides)
    for sentence in preset.optimizer.advice():
        warn(sentence)
    if arguments.save:
        write_preset(preset, arguments.save)
    if arguments.json:
        print(to_json(preset.optimizer.resolved().to_dict()), end="")
    else:
        _print_readably(preset)


def _print_readably(preset: Preset) -> None:
    config = preset.optimizer
    entry, settings = config.entry, config.settings()
    chosen = {**config.to_dict(), **config.extra}
    print(f"{entry.name}: {entry.summary}")
    if preset.description:
        print(preset.description)
    print("* marks what the config sets. The rest are defaults.")
    section = None
    for name, option in entry.options.items():
        if option.section != section:
            section = option.section
            print(f"\n{section}")
        if isinstance(settings[name], dict):
            for inner, value in settings[name].items():
                _print_row(f"{name}.{inner}", value, "", is_set=inner in (chosen.get(name) or ()))
        else:
            _print_row(name, settings[name], option.help, is_set=name in chosen)
    if preset.training:
        print("\nTraining")
        for name, value in preset.training.items():
            _print_row(name, value, "", is_set=True)


def _print_row(name: str, value: Any, help: str, *, is_set: bool) -> None:
    setting = f"{name} = {json.dumps(value, ensure_ascii=False).replace('Infinity', 'inf')}"
    print(f"{'*' if is_set else ' '} {setting:34} {help}".rstrip())
