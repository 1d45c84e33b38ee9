"""`stepforge train`."""

import argparse
from typing import TYPE_CHECKING, Any

from stepforge.cli.arguments import DEFAULT_PRESET, add_config_arguments, split_config_arguments
from stepforge.cli.configs import read_config
from stepforge.errors import ConfigError
from stepforge.notices import note
from stepforge.options.training import TRAIN_OPTIONS, TrainSettings
from stepforge.presets import Preset, read_preset
from stepforge.utils.commands import own_command
from stepforge.utils.files import user_path

if TYPE_CHECKING:
    from stepforge.lab.runs import RunFolder


def add_commands(commands: Any) -> None:
    defaults = TrainSettings()
    rows = [
        (f"{name}={getattr(defaults, name)}".replace("=None", "=null"), each.help)
        for name, each in TRAIN_OPTIONS.items()
    ]
    rows.append(("resume=RUN", "Continues a run's folder, or the latest run with resume=latest."))
    parser = commands.add_parser(
        "train",
        help="train a diffusion model with a preset",
        description="With no arguments, trains a small UNet on handwritten digits.",
        epilog="settings:\n" + "\n".join(f"  {setting:22} {help}" for setting, help in rows),
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    add_config_arguments(parser, f"a preset's name, a file, or an optimizer's name (default: {DEFAULT_PRESET})")
    parser.set_defaults(run=_train)


def _with_overrides(run: "RunFolder", overrides: list[str]) -> Preset:
    switches = [word for word in overrides if word.startswith(("optimizer=", "optimizer.optimizer="))]
    if switches:
        name = read_preset(run.config).optimizer.optimizer
        try:
            read_preset(run.config, switches)
        except ConfigError:  # it would name a setting of the old optimizer, which the user never gave
            raise ConfigError(f"{run.path} is a run of {name}, which {switches[-1]} cannot continue.") from None
    return read_preset(run.config, overrides)


def _train(arguments: argparse.Namespace) -> int:
    source, overrides = split_config_arguments(arguments)
    resumes = [word.partition("=")[2] for word in overrides if word.startswith("resume=")]
    overrides = [word for word in overrides if not word.startswith("resume=")]
    run = None
    if resumes:
        if source is not None:
            raise ConfigError(f"A resumed run keeps its own config, so leave out {source!r}. Overrides still apply.")
        from stepforge.lab.runs import find_run

        folders = [word.partition("=")[2] for word in overrides if word.startswith("output_dir=")]
        run = find_run(resumes[-1], folders[-1] if folders else TrainSettings().output_dir)
        if folders and resumes[-1] != "latest" and user_path(folders[-1]).resolve() != run.path.resolve().parent:
            raise ConfigError(
                f"A resumed run stays in {run.path}, so output_dir cannot move it. Copy the folder first."
            )
        preset = _with_overrides(run, overrides)
    else:
        preset = read_config(source or DEFAULT_PRESET, overrides)

    from stepforge.lab.train.loop import train

    outcome = train(preset, run)
    if not outcome.leads:
        return 130 * outcome.interrupted
    if outcome.interrupted:
        command = own_command("train", f"resume={outcome.folder.absolute()}")
        note(f"Stopped and saved at step {len(outcome.losses)}. To continue: {command}")
        return 130
    last = outcome.losses[-50:]
    print(f"Trained {len(outcome.losses)} steps. Mean loss of the last {len(last)}: {sum(last) / len(last):.4f}")
    print(f"Results are in {outcome.folder}: {', '.join(sorted(path.name for path in outcome.folder.glob('[!.]*')))}")
    return 0
