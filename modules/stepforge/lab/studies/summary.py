"""What a finished comparison or sweep prints and saves."""

from collections.abc import Sequence
from dataclasses import replace

from stepforge.lab.studies import compare
from stepforge.lab.studies.held_out import Trial
from stepforge.lab.studies.rate_search import rate_key
from stepforge.lab.studies.study import Study
from stepforge.lab.train.resuming import anchored
from stepforge.notices import note
from stepforge.trainer_files.documents.json_text import to_json
from stepforge.utils.files import back_up, write_text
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
    _save_winner(study, chosen)
    details = [f"{as_text(name)}, on the first seed:\n\n{rows}" for name, rows in by_rate.items()]
    untrained = f"Before training, the held-out loss was {chosen[0].first_loss:#.4g}."
    write_text(folder / "compare.md", "\n\n".join([text, untrained, *details]) + "\n")
    curves = [replace(each, name=f"{each.rate:g}") for each in searched] if plan.is_sweep else chosen
    compare.save_plot(curves, folder / "compare.png")
    if plan.search:
        compare.save_rate_plot(searched, folder / "rates.png")
    note(f"{untrained} The plots, the table and the curves are in {folder}.")


def _save_winner(study: Study, chosen: Sequence[Trial]) -> None:
    name, rivals = compare.verdict(chosen)
    if name is None:
        return
    rate, path = study.rates[name], study.folder.path / "best.json"
    preset = anchored(study.preset_of(name, rate))
    title = name if rate is None else f"{name} at {rate_key(preset.optimizer)}={rate:g}"
    preset = replace(preset, description=f"{title}, which had the lowest held-out loss.")
    if path.exists() and path.read_bytes() != to_json(preset.to_data()).encode():  # it may have been edited
        note(f"The earlier {path.name} is now {back_up(path).name}.")
    write_text(path, to_json(preset.to_data()))
    note(f"The best is {title}. It is saved as the preset {path}.")
    own = [trial for trial in chosen if trial.name == name]
    if not study.plan.search and sum(trial.loss - trial.first_loss for trial in own) >= 0:  # a search has said so
        note("Even that is no better than the model before training. Try other rates, with --best-rate.")
    if rivals:
        note(f"The lead may be chance: {' and '.join(rivals)} did better on some seed.")
