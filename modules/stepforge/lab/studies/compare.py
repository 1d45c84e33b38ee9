"""The tables and plots of a comparison or a sweep."""

import math
import statistics
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from matplotlib.figure import Figure

from stepforge.lab.studies.held_out import Trial
from stepforge.utils.files import atomic_writer


def _grouped(trials: Sequence[Trial], field: str = "name") -> dict[Any, list[Trial]]:
    groups: dict[Any, list[Trial]] = {}
    for trial in trials:
        groups.setdefault(getattr(trial, field), []).append(trial)
    return groups


def _mean_loss(group: Sequence[Trial]) -> float:
    return math.inf if any(each.diverged for each in group) else statistics.fmean(each.loss for each in group)


def _loss_cells(group: Sequence[Trial]) -> dict[str, str | None]:
    losses, mean = [each.loss for each in group], _mean_loss(group)
    has_spread = len(group) > 1 and math.isfinite(mean)
    return {
        "held-out loss": f"{mean:#.4g}" if math.isfinite(mean) else "diverged",
        "lowest to highest": f"{min(losses):#.4g} to {max(losses):#.4g}" if has_spread else None,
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
        change = _mean_loss(group) / statistics.fmean(each.first_loss for each in group) - 1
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


def save_plot(trials: Sequence[Trial], path: Path) -> None:
    """The held-out loss against steps and time."""
    groups = _grouped(trials)
    figure = _figure(len(groups), width=11)
    panels = figure.subplots(1, 2, sharey=True)
    for group in groups.values():
        losses = torch.tensor([each.held_out_losses for each in group])
        for axes, along in zip(panels, ("steps", "seconds"), strict=True):
            places = torch.tensor([getattr(each, along) for each in group]).float().mean(0)
            (line,) = axes.plot(places, losses.mean(0), marker=".")
            axes.fill_between(places, losses.amin(0), losses.amax(0), color=line.get_color(), alpha=0.15, linewidth=0)
            axes.set(xlabel=along)
    panels[0].set(ylabel="held-out loss (mean and range over seeds)")
    _save(figure, list(groups), path)


def save_rate_plot(trials: Sequence[Trial], path: Path) -> None:
    """The final loss against the rate. Rates that did harm run off the top."""
    groups = _grouped(trials)
    figure = _figure(len(groups), width=7)
    axes = figure.subplots()
    for group in groups.values():
        by_rate = sorted(_grouped(group, "rate").items())
        axes.plot([rate for rate, _ in by_rate], [_mean_loss(each) for _, each in by_rate], marker="o")
    first = statistics.fmean(trial.first_loss for trial in trials)
    axes.axhline(first, color="gray", linestyle=":")
    least = min([first, *(trial.loss for trial in trials if not trial.diverged)])
    margin = max(first - least, first / 100) / 10
    axes.set(xscale="log", xlabel="rate", ylabel="held-out loss", ylim=(least - margin, first + 2 * margin))
    _save(figure, [*groups, "no training"], path)


def _figure(lines: int, width: float) -> Figure:
    return Figure(figsize=(width, 4.2 + 0.11 * lines), layout="constrained")


def _save(figure: Figure, labels: Sequence[str], path: Path) -> None:
    legend = figure.legend(figure.axes[0].lines, labels, loc="outside lower center", ncols=2, fontsize=8, frameon=False)
    for text in legend.get_texts():
        text.set_parse_math(False)  # a file's name may hold dollar signs
    with atomic_writer(path) as stream:
        figure.savefig(stream, format="png", dpi=90)
