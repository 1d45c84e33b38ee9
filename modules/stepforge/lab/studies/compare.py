"""The tables and plots of a comparison or a sweep."""

import math
import statistics
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

from stepforge.diagnostics.length import difference
from stepforge.diagnostics.scores import Score
from stepforge.lab.studies.trial import FAILED, KeptTrial, Trial, first_loss_of
from stepforge.utils.files import atomic_writer

if TYPE_CHECKING:
    from matplotlib.figure import Figure


AnyTrial = TypeVar("AnyTrial", bound=Trial)


def _grouped(trials: Sequence[AnyTrial], field: str = "name") -> dict[Any, list[AnyTrial]]:
    groups: dict[Any, list[AnyTrial]] = {}
    for trial in trials:
        groups.setdefault(getattr(trial, field), []).append(trial)
    return groups


def _mean_loss(group: Sequence[Trial]) -> float:
    return math.inf if any(each.diverged for each in group) else statistics.fmean(each.loss for each in group)


def _loss_cells(group: Sequence[Trial]) -> dict[str, str | None]:
    losses, mean = [each.loss for each in group], _mean_loss(group)
    has_spread = len(group) > 1 and math.isfinite(mean)
    kept = [each for each in group if isinstance(each, KeptTrial)]
    lack = FAILED if any(each.has_failed for each in group) else "diverged"
    return {
        "best " * bool(kept) + "held-out loss": f"{mean:#.4g}" if math.isfinite(mean) else lack,
        "lowest to highest": f"{min(losses):#.4g} to {max(losses):#.4g}" if has_spread else None,
        "at step": ", ".join(str(each.best_step) for each in kept if each.best_step) or None,
        "the run": ", ".join(dict.fromkeys(each.ending for each in kept)) or None,
    }


def summary(trials: Sequence[Trial]) -> list[dict[str, Any]]:
    """One row for each preset. Each seed's loss is compared with the first preset's on that seed."""
    groups = _grouped(trials)
    baseline = {each.seed: each.loss for each in next(iter(groups.values()))}
    rows = []
    for name, group in groups.items():
        excess = [100 * (each.loss / baseline[each.seed] - 1) for each in group]
        is_finite = all(map(math.isfinite, excess))
        rows.append(
            {
                "preset": name,
                "best rate": group[0].rate and f"{group[0].rate:g}",
                **_loss_cells(group),
                "against the first": f"{statistics.fmean(excess):+.1f}%" if is_finite else None,
                "over seeds": f"{min(excess):+.1f}% to {max(excess):+.1f}%" if len(group) > 1 and is_finite else None,
                "step ms": statistics.median(each.step_ms for each in group),
                "state B/weight": group[0].state_bytes_per_weight,
            }
        )
    return rows


def rate_summary(trials: Sequence[Trial], key: str) -> list[dict[str, Any]]:
    """One row for each rate, from the trials of one config."""
    rows = []
    for rate, group in sorted(_grouped(trials, "rate").items()):
        change = _mean_loss(group) / first_loss_of(group) - 1
        shown = f"{change:+.1%}" if math.isfinite(change) else None
        rows.append({key: f"{rate:g}", **_loss_cells(group), "against no training": shown})
    return rows


def verdict(trials: Sequence[Trial]) -> tuple[str | None, list[str]]:
    """The config with the lowest mean loss, unless all diverged, and the others that beat it on some seed."""
    groups = _grouped(trials)
    winner = min(groups, key=lambda name: _mean_loss(groups[name]))
    if math.isinf(_mean_loss(groups[winner])):
        return None, []
    to_beat = {each.seed: each.loss for each in groups[winner]}
    return winner, [name for name, group in groups.items() if any(each.loss < to_beat[each.seed] for each in group)]


def within_noise(trials: Sequence[KeptTrial], winner: str) -> list[str]:
    """The configs that other held-out images might put first. Each image's loss is its mean over the seeds."""
    scores = {
        name: Score(0, [*map(statistics.fmean, zip(*(each.best_losses for each in group), strict=True))])
        for name, group in _grouped(trials).items()
        if math.isfinite(_mean_loss(group))
    }
    best = scores.pop(winner)
    return [name for name, score in scores.items() if difference(score, best).is_within_noise]


def save_plot(trials: Sequence[Trial], path: Path) -> None:
    """The held-out loss against steps and time, as far as all of a config's seeds have come."""
    import numpy as np

    groups = _grouped(trials)
    figure = _figure(len(groups), width=11)
    panels = figure.subplots(1, 2, sharey=True)
    for group in groups.values():
        count = min(len(each.steps) for each in group)
        losses = np.array([each.held_out_losses[:count] for each in group])
        for axes, along in zip(panels, ("steps", "seconds"), strict=True):
            places = np.mean([getattr(each, along)[:count] for each in group], axis=0)
            (line,) = axes.plot(places, losses.mean(0), marker=".")
            axes.fill_between(places, losses.min(0), losses.max(0), color=line.get_color(), alpha=0.15, linewidth=0)
            axes.set(xlabel=along)
    panels[0].set(ylabel="held-out loss (mean and range over seeds)")
    _save(figure, list(groups), path)


def save_rate_plot(trials: Sequence[Trial], path: Path) -> None:
    """The loss against the rate. Rates that did harm run off the top."""
    groups = _grouped(trials)
    figure = _figure(len(groups), width=7)
    axes = figure.subplots()
    for group in groups.values():
        by_rate = sorted(_grouped(group, "rate").items())
        axes.plot([rate for rate, _ in by_rate], [_mean_loss(each) for _, each in by_rate], marker="o")
    first = first_loss_of(trials)
    axes.axhline(first, color="gray", linestyle=":")
    least = min([first, *(trial.loss for trial in trials if not trial.diverged)])
    margin = max(first - least, first / 100) / 10
    axes.set(xscale="log", xlabel="rate", ylabel="held-out loss", ylim=(least - margin, first + 2 * margin))
    _save(figure, [*groups, "no training"], path)


def _figure(lines: int, width: float) -> "Figure":
    from matplotlib.figure import Figure

    return Figure(figsize=(width, 4.2 + 0.11 * lines), layout="constrained")


def _save(figure: "Figure", labels: Sequence[str], path: Path) -> None:
    legend = figure.legend(figure.axes[0].lines, labels, loc="outside lower center", ncols=2, fontsize=8, frameon=False)
    for text in legend.get_texts():
        text.set_parse_math(False)  # a file's name may hold dollar signs
    with atomic_writer(path) as stream:
        figure.savefig(stream, format="png", dpi=90)
