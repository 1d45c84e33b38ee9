"""`stepforge list` and `stepforge show`."""

import argparse
import json
from typing import Any

from stepforge import registry
from stepforge.cli.arguments import DEFAULT_PRESET, add_config_arguments, split_config_arguments
from stepforge.config import OptimizerConfig
from stepforge.errors import ConfigError
from stepforge.notices import warn
from stepforge.options.auxiliary import as_written
from stepforge.presets import Preset, format_at, formats, list_presets, write_back
from stepforge.presets.native import with_overrides
from stepforge.trainer_files.common.libraries import path_of
from stepforge.trainer_files.documents.changes import shown
from stepforge.trainer_files.documents.json_text import strict
from stepforge.utils.commands import own_command, pip_command
from stepforge.utils.files import user_path

_OVERRIDE = "an override"


def add_commands(commands: Any) -> None:
    commands.add_parser("list", help="list the optimizers and the shipped presets").set_defaults(run=_list)
    show = commands.add_parser("show", help="show a config with every default filled in")
    add_config_arguments(show, "a preset's name, a file, or an optimizer's name")
    show.add_argument("--json", action="store_true", help="print only the optimizer's config, as one flat object")
    show.add_argument("--save", metavar="FILE", help="also write it as a preset, or back into the file it is from")
    show.add_argument("--dry-run", action="store_true", help="list what --save would change, and write nothing")
    show.set_defaults(run=_show)


def _list(_: argparse.Namespace) -> None:
    entries = registry.entries()
    width = max(len(entry.name) for entry in entries)
    print("Optimizers")
    for family in dict.fromkeys(entry.family for entry in entries):
        print(f"  {family}")
        for entry in (entry for entry in entries if entry.family == family):
            builds = ""
            if entry.library and entry.library.package:
                builds = f" [{path_of(entry)}; use_library needs {entry.library.package.requirement}]"
            print(f"    {entry.name:{width}}  {entry.summary}{builds}{_install_hint(entry)}")
    print("\nPresets")
    for name, description in list_presets().items():
        print(f"  {name:{width + 2}}  {description}")


def _install_hint(entry: registry.Entry) -> str:
    return f" [{pip_command(entry.package.requirement)}]" if entry.package and not entry.is_available else ""


def _print_builder(config: OptimizerConfig) -> None:
    entry, builder = config.entry, config.resolution().entry
    if path := path_of(builder):
        print(f"stepforge builds it as {path}.{_install_hint(builder)}")
    if builder is entry.core and entry.library and entry.library.package:
        print(f"With use_library it is {path_of(entry.library)}, which needs {entry.library.package.requirement}.")


def read_named(source: str, overrides: list[str]) -> Preset:
    """A file, a shipped preset, or an optimizer with its defaults."""
    return with_overrides(formats.read_named(source), overrides)


def _show(arguments: argparse.Namespace) -> None:
    source, overrides = split_config_arguments(arguments)
    preset = read_named(source or DEFAULT_PRESET, overrides)
    for sentence in preset.optimizer.advice():
        warn(sentence)
    if arguments.save:
        _save(preset, source, arguments.save, dry_run=arguments.dry_run)
    elif arguments.dry_run:
        raise ConfigError("--dry-run goes with --save FILE.")
    if arguments.json:
        # In ASCII, since a pipe or a redirected file has the system's encoding on Windows.
        print(json.dumps(strict(preset.optimizer.resolved().to_dict()), indent=2))
    else:
        _print_readably(preset)


def _save(preset: Preset, source: str | None, target: str, *, dry_run: bool) -> None:
    if format_at(target) not in (None, "stepforge") and not (
        preset.origin and source and user_path(source).samefile(user_path(target))
    ):
        command = own_command("export", "CONFIG", "--into", user_path(target))
        raise ConfigError(f"{target}: it is another trainer's config. Export into it with `{command}`.")
    write_back(preset, target, dry_run=dry_run)


def _print_readably(preset: Preset) -> None:
    config = preset.optimizer
    entry, settings, named = config.entry, config.settings(), config.named_settings()
    print(f"{entry.name}: {entry.summary}")
    _print_builder(config)
    if preset.description:
        print(preset.description)
    sources = _sources(preset)
    if origin := preset.origin:
        print(f"Read as a {origin.form} for {origin.trainer}. Beside each value stands where it came from.")
        print(origin.runner)
        print("* marks what the file or an override sets.")
        named = {name: None for name in named if name in origin.in_file or sources[name] == _OVERRIDE}
    else:
        print("* marks what the config sets. The rest are defaults.")
    section = None
    for name, option in entry.options.items():
        if option.section != section:
            section = option.section
            print(f"\n{section}")
        _print_row(as_written(name), settings[name], sources.get(name, option.help), is_set=name in named)
    if preset.training:
        print("\nTraining")
        for name, value in preset.training.items():
            _print_row(name, value, "", is_set=True)


def _sources(preset: Preset) -> dict[str, str]:
    """Where each value came from, if the preset was read from a trainer's file."""
    if preset.origin is None:
        return {}
    config, read = preset.optimizer, preset.origin.config.settings()
    named, is_same = config.named_settings(), config.entry is preset.origin.config.entry
    sources = {}
    for name, value in config.settings().items():
        is_as_read = name in read and value == read[name] and (is_same or name in named)
        as_read = preset.origin.sources.get(name) if is_as_read else None
        sources[name] = as_read or (_OVERRIDE if name in named and not is_as_read else "default in stepforge")
    return sources


def _print_row(name: str, value: Any, remark: str, *, is_set: bool) -> None:
    setting = f"{name} = {shown(value)}"
    print(f"{'*' if is_set else ' '} {setting:34} {remark}".rstrip())
