"""What a finished comparison or sweep prints and saves."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from stepforge.lab.studies import compare
from stepforge.lab.studies.rate_search import has_fallen, rate_key, rate_settings
from stepforge.lab.studies.study import Study
from stepforge.lab.studies.trial import DIVERGED, KeptTrial, Trial, first_loss_of
from stepforge.notices import note, warn
from stepforge.trainer_files.documents.json_text import to_json
from stepforge.utils.commands import own_command, pip_command
from stepforge.utils.files import back_up, write_text
from stepforge.utils.packages import is_installed
from stepforge.utils.tables import as_text, table


def publish(study: Study, chosen: Sequence[Trial]) -> None:
    """`chosen` holds each config's trials at its best rate."""
    plan, folder = study.plan, study.folder.path
    searched = [trial for trial in study.trials if trial.seed in study.search_seeds]
    by_rate = {
        name: table(compare.rate_summary([each for each in searched if each.name == name], rate_key(preset.optimizer)))
        for name, preset in (plan.presets.items() if plan.search else ())
    }
    text = by_rate.popitem()[1] if plan.is_sweep else table(compare.summary(chosen))
    print(text)  # first, as the files may not fit on the disk
    if advice := _advise(study, chosen) if plan.trainer else "":
        print(f"\n{advice}")
    else:
        _save_winner(study, chosen)
    details = [f"{as_text(name)}, on the first seed:\n\n{rows}" for name, rows in by_rate.items()]
    first = next(each.first_loss for each in (*chosen, *study.trials) if not each.has_failed)
    untrained = f"Before training, the held-out loss was {first:#.4g}."
    write_text(
        folder / "compare.md", "\n\n".join([text, untrained, *details, *[f"```\n{advice}\n```"] * bool(advice)]) + "\n"
    )
    if not is_installed("matplotlib"):
        note(f"{untrained} The table is in {folder}. Plots need matplotlib: {pip_command('matplotlib')}")
        return
    curves = [replace(each, name=f"{each.rate:g}") for each in searched] if plan.is_sweep else chosen
    compare.save_plot(curves, folder / "compare.png")
    if plan.search:
        compare.save_rate_plot(searched, folder / "rates.png")
    note(f"{untrained} The plots, the table and the curves are in {folder}.")


def _save_winner(study: Study, chosen: Sequence[Trial]) -> None:
    name, rivals = compare.verdict(chosen)
    if name is None:
        return
    note(f"The best is {_title(study, name)}. It is saved as the preset {_save_preset(study, name)}.")
    own = [trial for trial in chosen if trial.name == name]
    if not study.plan.search and sum(trial.loss - trial.first_loss for trial in own) >= 0:  # a search has said so
        note("Even that is no better than the model before training. Try other rates, with --best-rate.")
    if rivals:
        note(f"The lead may be chance: {' and '.join(rivals)} did better on some seed.")


def _title(study: Study, name: str) -> str:
    rate = study.rates[name]
    return name if rate is None else f"{name} at {rate_key(study.plan.presets[name].optimizer)}={rate:g}"


def _save_preset(study: Study, name: str) -> Path:
    preset, path = study.preset_of(name, study.rates[name]), study.folder.path / "best.json"
    training = {} if study.plan.trainer else preset.training
    preset = replace(
        preset, training=training, description=f"{_title(study, name)}, which had the lowest held-out loss."
    )
    if path.exists() and path.read_bytes() != to_json(preset.to_data()).encode():  # it may have been edited
        note(f"The earlier {path.name} is now {back_up(path).name}.")
    write_text(path, to_json(preset.to_data()))
    return path


def _advise(study: Study, chosen: Sequence[Trial]) -> str:
    """For runs in the user's own trainer: the best model, how sure that is, and the command that adopts it."""
    trainer, name = study.plan.trainer, compare.verdict(chosen)[0]
    assert trainer
    if failed := sum(each.has_failed for each in study.trials):
        warn(f"{failed} of the runs failed, so a better result may be missing. Resuming runs them again.")
    kept = [each for each in (study.trials if study.plan.is_sweep else chosen) if isinstance(each, KeptTrial)]
    own = [each for each in kept if each in chosen and each.name == name]
    if name is None or not has_fallen(sum(each.loss for each in own) / len(own), first_loss_of(own)):
        return "No run lowered the held-out loss, so there is nothing to recommend."
    best, rate, config = min(own, key=lambda each: each.loss), study.rates[name], study.plan.presets[name].optimizer
    length = f" of {best.planned:,}" if best.planned else ""
    lines = [f"The best is {_title(study, name)}, at step {best.best_step:,}{length}."]
    if study.plan.is_sweep:
        kept = [replace(each, name=f"{rate_key(config)}={each.rate:g}") for each in kept]
    close = compare.within_noise(kept, f"{rate_key(config)}={rate:g}" if study.plan.is_sweep else name)
    if close := list(dict.fromkeys([*close, *compare.verdict(kept)[1]])):
        lines.append(f"Its lead over {' and '.join(close)} is within the noise. More held-out images would tell.")
    if any(each.ended == DIVERGED for each in own):
        lines.append("That run diverged after its best, so train with it only with keep_best=true.")
    elif best.best_step != best.planned:
        lines.append("A run ends with other weights than its best, unless its config has keep_best=true.")
    lines.append(f"The best model is {study.folder.path / best.model}")
    if name != trainer.unchanged:
        words = [str(_save_preset(study, name).absolute()), "--into", trainer.config]
    elif rate is not None and rate != config.settings()[rate_key(config)]:
        words = ["--into", trainer.config, *(f"{key}={value}" for key, value in rate_settings(config, rate).items())]
    else:
        return "\n".join([*lines, "The config has these settings already."])
    command = own_command("export", *words, "--keep-ratios")
    return "\n".join([*lines, "To write it into the config:", command])
