"""The report as one HTML file, which holds its data, its script and plotly.js."""

import json
import math
from collections.abc import Sequence
from pathlib import Path
from string import Template
from typing import Any

from stepforge.diagnostics.finding import Finding
from stepforge.diagnostics.history import Layer
from stepforge.diagnostics.length import NOT_QUALITY, judge_length
from stepforge.diagnostics.run import Run
from stepforge.diagnostics.scores import Score, Scores
from stepforge.utils.packages import require

MARK = '<meta name="generator" content="stepforge report">'
_MOST_STEPS = 120  # so that a page of 1,500 layers stays small
_FIGURES = ("change", "ratio", "grad", "weight", "lost", "beta2", "skipped")


def render(title: str, summary: str, run: Run, findings: Sequence[Finding], remarks: Sequence[str]) -> str:
    """All that comes from the run goes in as JSON, which the script shows only as text."""
    require("The report's page", {"plotly": "plotly"})
    from plotly.offline import get_plotlyjs

    history = run.history
    count = min(len(history.steps), _MOST_STEPS)
    steps = [history.steps[place * (len(history.steps) - 1) // max(1, count - 1)] for place in range(count)]
    places = {layer: place for place, layer in enumerate(history.layers)}
    data = {
        "title": title,
        "summary": summary,
        "remarks": list(remarks),
        "steps": steps,
        "losses": run.scores and _losses(run.scores),
        "findings": [{**vars(each), "layers": [places[layer] for layer in each.layers]} for each in findings],
        "groups": [
            {"name": group.name, **{key: list(map(group.series(key).get, steps)) for key in ("lr", "d")}}
            for group in history.groups
        ],
        "layers": [_layer(layer, steps) for layer in history.layers],
    }
    template, script = (Path(__file__).with_name(name).read_text(encoding="utf-8") for name in ("page.html", "page.js"))
    text = json.dumps(data, separators=(",", ":")).replace("<", "\\u003c")  # or a name could end the script
    return Template(template).substitute(mark=MARK, data=text, plotly=get_plotlyjs(), script=script)


def _losses(record: Scores) -> dict[str, Any]:
    def point(score: Score | None) -> dict[str, Any] | None:
        if score is None:
            return None
        loss = score.loss if math.isfinite(score.loss) else None
        return {"step": score.step, "loss": loss, "training": score.training}

    points = {"scores": list(map(point, record.scores)), "best": point(record.best), "last": point(record.last)}
    return {**judge_length(record)._asdict(), "caveat": NOT_QUALITY, **points}


def _layer(layer: Layer, steps: Sequence[int]) -> dict[str, Any]:
    series = {name: getattr(layer, name) for name in _FIGURES}
    series["ratio"] = {step: float(f"{value:.3g}") for step, value in series["ratio"].items()}
    series["lost"] = {step: min(max(value, 0), 1) for step, value in layer.lost.items()}  # rounding also overshoots
    figures = {name: list(map(values.get, steps)) for name, values in series.items() if values}
    return {"name": layer.name, "shape": layer.shape, "dtype": layer.dtype, "group": layer.group.name, **figures}
