"""What went wrong in a run, in plain words, with the cure."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from stepforge.diagnostics.history import History, Layer
from stepforge.diagnostics.pace import Pace, is_pretrained

_MOST_LOST = 0.25
_MOST_SKIPS = 2
_FEWEST_RECORDS = 3  # to say that a layer never moves
_STEPS_FOR_D = 100  # d leaves d0 within a few dozen steps
_LEAST_D_GROWTH = 2
_LEAST_PRODIGY_RATE = 0.1
_RUNAWAY_GROWTH, _HIGH_D = 10, 3e-3
_SWEEP = "`stepforge sweep` can find the best value."


@dataclass(frozen=True)
class Finding:
    kind: str
    title: str
    evidence: str
    cure: str
    overrides: tuple[str, ...] = ()  # the cure as settings
    layers: Sequence[Layer] = ()


def findings_of(history: History) -> list[Finding]:
    paces = _paces(history)
    lost = list(_lost_updates(history))
    return [
        *_bad_gradients(history),
        *(finding for pace in paces for finding in _too_fast(pace, history)),
        *lost,
        *_too_slow(paces, history, is_rounded_away=bool(lost)),
        *_still_layers(history),
    ]


def caveats_of(history: History) -> list[str]:
    """What the records are too few to show."""
    if len(history.steps) < _FEWEST_RECORDS:
        return [f"A low rate or an idle layer shows only in {_FEWEST_RECORDS} records. Train on, or record more often."]
    if any(pace.is_warming_up for pace in _paces(history)):
        return ["The rate was still rising at the last record, so it is too early to say whether it is too low."]
    return []


def _paces(history: History) -> list[Pace]:
    pretrained = is_pretrained(history.layers)
    paces = (
        Pace(group, [layer for layer in history.layers if layer.group is group], is_pretrained=pretrained)
        for group in history.groups
    )
    moving = [pace for pace in paces if pace.sizes and any(pace.group.series("lr").values())]
    # Biases and norms that have been split off say little about the rate.
    return [pace for pace in moving if len(pace.layers[0].shape) > 1] or moving


def _where(pace: Pace, history: History) -> str:
    return f" in {pace.group.name}" if len(history.groups) > 1 else ""


def _rate(pace: Pace) -> tuple[str, float]:
    """The setting that scales the group's steps, and its highest value."""
    group = pace.group
    for key in ("d_coef", "max_lr"):
        if values := group.series(key):
            return key, max(values.values())
    return "muon_adam_lr" if group.name.split()[-1:] == ["adam"] else "learning_rate", max(group.series("lr").values())


def _too_fast(pace: Pace, history: History) -> Iterator[Finding]:
    estimates, (key, rate) = pace.group.series("d"), _rate(pace)
    step, size = max(pace.relative.items(), key=lambda pair: pair[1], default=(0, 0.0))
    moved = f"Step {step} changed the median layer{_where(pace, history)} by {size:.1%} of its size at the start"
    if estimates and (pace.is_too_fast or _is_running_away(estimates)):
        (first, low), (last, high) = min(estimates.items()), max(estimates.items())
        lr = max(pace.group.series("lr").values())
        overrides = ("learning_rate=1",) if lr > 1 else (f"d_coef={min(1, rate / 4):.1g}",)
        yield Finding(
            "d-runaway",
            "Prodigy's d is running away",
            f"d went from {low:.2g} at step {first} to {high:.2g} at step {last}. {moved}.",
            "d never falls, so start again with smaller steps. A warm-up inflates d unless safeguard_warmup is on, "
            "and prodigy_steps freezes d after so many steps.",
            overrides,
        )
    elif pace.is_too_fast:
        lower = rate / max(10, 3 * size / pace.limits.most)
        yield Finding(
            "rate-high",
            "The learning rate is too high",
            f"{moved}. Steps of over {pace.limits.most:.1%} tend to wipe out what such layers have learnt.",
            f"Start again with {key} at about {lower:.1g}, in place of {rate:.2g}. {_SWEEP}",
            (f"{key}={lower:.1g}",),
        )


def _is_running_away(estimates: dict[int, float]) -> bool:
    """A healthy d has settled by the second half of a run."""
    last, high = max(estimates.items())
    later = [d for step, d in estimates.items() if step >= max(_STEPS_FOR_D, last / 2)]
    return high > _HIGH_D and high > _RUNAWAY_GROWTH * min(later, default=high)


def _too_slow(paces: Sequence[Pace], history: History, *, is_rounded_away: bool) -> Iterator[Finding]:
    """Only if no group keeps pace: a low rate for one of them, such as a text encoder's, is usually meant."""
    if not paces or len(history.steps) < _FEWEST_RECORDS:
        return
    pace = max(paces, key=lambda each: max(each.sizes.values()) / each.limits.least)
    (key, rate), peak = _rate(pace), max(pace.sizes.values())
    estimates, starts = pace.group.series("d"), pace.group.series("d0")
    size = f"{peak:.1g} a weight" if pace.is_adapter else f"{peak:.1g} of its size"
    usual = f"{pace.limits.usual:.1g}"
    moved = (
        f"No recorded step changed the median layer{_where(pace, history)} by more than {size}, where {usual} is usual."
    )
    factor = pace.limits.usual / peak if peak else 1e4
    if not estimates:
        if pace.is_too_slow:
            cure = f"Raise {key} from {rate:.2g} to about {rate * factor:.1g}. {_SWEEP}"
            yield Finding("rate-low", "The learning rate is too low", moved, cure, (f"{key}={rate * factor:.1g}",))
        return
    last, d = max(estimates.items())
    lr, d0 = max(pace.group.series("lr").values()), starts.get(last, 0.0)
    is_stuck = d < _LEAST_D_GROWTH * d0 and max(pace.sizes.values()) < pace.limits.usual / 5 and not pace.is_warming_up
    if last < _STEPS_FOR_D or not (is_stuck or pace.is_too_slow):
        return
    if lr < _LEAST_PRODIGY_RATE:
        cure, overrides = (
            f"Prodigy multiplies d by the rate, which is {lr:.2g}. Set every rate to 1.",
            ("learning_rate=1",),
        )
    elif is_rounded_away:
        cure, overrides = "d grows only as the weights move, so first cure the rounding.", ("stochastic_rounding=true",)
    elif rate < 1:
        cure, overrides = f"d_coef is {rate:.2g}, which holds d down. Put it back to 1.", ("d_coef=1",)
    else:
        start = f"d0={10 * max(d, d0):.1g}"
        cure, overrides = "Start d higher. If prodigy_steps or growth_rate is set, raise that too.", (start,)
    yield Finding(
        "d-stuck",
        "Prodigy's d is stuck",
        f"d began at {d0:.2g}, and is {d:.2g} at step {last}. {moved}",
        cure,
        overrides,
    )


def _lost_share(layers: Sequence[Layer]) -> float:
    """Weighted by the updates' squares, so the short steps at either end of a schedule count for little."""
    pairs = [(layer.size * size**2, layer.lost[step]) for layer in layers for step, size in layer.update.items()]
    total = sum(weight for weight, _ in pairs)
    return sum(weight * lost for weight, lost in pairs) / total if total else 0.0


def _lost_updates(history: History) -> Iterator[Finding]:
    """Judged matrix by matrix, as a LoRA's B starts at zero and loses nothing.

    Stochastic rounding makes up in one step what it drops in another, which a few records of tiny steps cannot show.
    """
    matrices = [layer for layer in history.layers if len(layer.shape) > 1] or history.layers
    losing = [layer for layer in matrices if _lost_share([layer]) > _MOST_LOST and not layer.is_stochastic]
    if sum(layer.size for layer in losing) > _MOST_LOST * sum(layer.size for layer in matrices):
        kind = {"bfloat16": "bf16", "float16": "fp16"}.get(losing[0].dtype, losing[0].dtype)
        yield Finding(
            "lost",
            f"Updates are lost in {kind}",
            f"In {_count(losing)} of {len(matrices):,}, {min(1, _lost_share(losing)):.0%} of the update vanished "
            f"when the weights were rounded to the nearest {kind} value. The steps are smaller than its gaps.",
            "Switch on stochastic rounding, which takes no memory. master_weights or fp32 weights also cure it.",
            ("stochastic_rounding=true",),
            losing,
        )


def _still_layers(history: History) -> Iterator[Finding]:
    last = history.steps[-1]
    if len(history.steps) < _FEWEST_RECORDS:
        return
    resting = [group for group in history.groups if not any(group.series("lr").values())]
    at_rest = [layer for layer in history.layers if layer.group in resting and not any(layer.update.values())]
    others = [layer for layer in history.layers if layer.group not in resting]
    unreached = [layer for layer in others if last in layer.unreached]
    without_slope = [layer for layer in others if len(layer.grad) >= _FEWEST_RECORDS and not any(layer.grad.values())]
    for layers, evidence, cure in (
        (
            at_rest,
            "had a rate of 0 at every record",
            "Give that part of the model a learning rate, or stop training it, which also frees its optimizer state.",
        ),
        (
            unreached,
            "never got a gradient",
            "The loss does not depend on them. Check that the adapter is applied and switched on, and that their part "
            "of the model runs during training. A text encoder does not if its outputs are cached.",
        ),
        (
            without_slope,
            "had a gradient of exactly zero at every record",
            "Check that the LoRA's alpha or multiplier is not 0, that A and B do not both start at zero, and that the "
            "loss is not masked out. In fp16, gradients also vanish without loss scaling.",
        ),
    ):
        if layers:
            title = f"{_count(layers)} never {'moves' if len(layers) == 1 else 'move'}"
            yield Finding("still", title, f"{_named(layers)} {evidence}.", cure, layers=layers)


def _bad_gradients(history: History) -> Iterator[Finding]:
    counts = {layer: int(max(layer.skipped.values())) for layer in history.layers if layer.skipped}
    if layers := sorted((layer for layer in counts if counts[layer] > _MOST_SKIPS), key=lambda layer: -counts[layer]):
        yield Finding(
            "bad-gradients",
            "Gradients keep turning to NaN or Inf",
            f"{_named(layers)} skipped up to {counts[layers[0]]:,} steps, the first by step "
            f"{min(min(layer.skipped) for layer in layers)}. A skipped step does no harm, and teaches nothing.",
            "If the model or its VAE computes in fp16, use bf16. Otherwise lower the learning rate, or look for a "
            "damaged image: on_nonfinite=raise stops the run at the batch that causes it.",
            layers=layers,
        )


def _count(layers: Sequence[Layer]) -> str:
    return f"{len(layers):,} layer{'s' * (len(layers) > 1)}"


def _named(layers: Sequence[Layer]) -> str:
    return layers[0].name + (f" and {len(layers) - 1:,} more" if len(layers) > 1 else "")
