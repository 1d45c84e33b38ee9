"""The findings about the size of the steps: a rate, or Prodigy's d, that is too high or too low."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from stepforge.diagnostics.change import CHANGE_STEPS, HEALTHY_CHANGE, Change, percent
from stepforge.diagnostics.finding import Finding
from stepforge.diagnostics.pace import ADAPTER, Pace

Cure = tuple[str, tuple[str, ...]]  # in words, and as settings

_STEPS_FOR_D = 100  # d leaves d0 within a few dozen steps
_LEAST_D_GROWTH = 4
_LEAST_PRODIGY_RATE = _LEAST_D_COEF = 0.1
_RUNAWAY_GROWTH, _HIGH_D = 10, 3e-3
_USUAL_D0 = 1e-6
_LOW_SCALE, _HIGH_SCALE = 0.25, 2  # beyond these, alpha may be the cause
_LOW_RATE = "The learning rate is too low"
_TOO_LITTLE = "The model hardly changes: {} is too low"
_TOO_MUCH = "The model has changed far too much: {} is too high"
HEALTHY = f"{100 * HEALTHY_CHANGE[0]:g} to {HEALTHY_CHANGE[1]:.0%} is healthy after {CHANGE_STEPS} steps"


class _Others(NamedTuple):
    """What a group's finding needs to know of all the groups."""

    are_several: bool
    have_own_rates: bool

    @classmethod
    def of(cls, paces: Sequence[Pace]) -> "_Others":
        return cls(len(paces) > 1, len({each.group.highest("lr") for each in paces if not _is_auxiliary(each)}) > 1)


def too_fast(paces: Sequence[Pace]) -> Iterator[Finding]:
    others = _Others.of(paces)
    return filter(None, (_too_fast(pace, others) for pace in paces))


def _too_fast(pace: Pace, others: _Others) -> Finding | None:
    where, estimates, excess = _where(pace, others), pace.group.series("d"), 1.0
    change = pace.change if pace.is_adapter else None
    if change and (steps := change.too_large):
        evidence = _changed(pace, change, where, max(steps))
    elif not change and (step := pace.too_large_step) is not None:
        excess = pace.relative[step] / pace.limits.most
        evidence = f"Step {step} changed the median layer{where} by {pace.relative[step]:.1%} of its size at the start."
    elif not change and (step := pace.too_grown_by) is not None:
        evidence = f"By step {step}, the median layer{where} had grown to {pace.growth[step]:.3g} times its size."
    elif _is_running_away(estimates):
        evidence = "It was still growing fast in the second half of the run."
    else:
        return None
    if not estimates:
        evidence += " So large a change tends to wipe out what the model has learnt."
        if change:
            cure = _cure_of_change(pace, change, others, "Start again, and lower")
            return Finding("rate-high", _blaming(_TOO_MUCH, pace), evidence, *cure)
        cure = _scaled_rate(pace, others, pace.group.highest("lr") / (30 * excess), "Start again, and lower")
        return Finding("rate-high", "The learning rate is too high", evidence, *cure)
    (last, d), d0 = max(estimates.items()), pace.group.highest("d0")
    evidence = f"d began at {d0:.2g}, and is {d:.2g} at step {last}. {evidence}"
    again = "d never falls, so start again"
    if pace.group.highest("lr") > 1:
        cure = f"{again} with a rate of 1.", ("learning_rate=1",)
    elif d0 > max(d / 100, 100 * _USUAL_D0):
        cure = f"{again} from a lower d0.", (f"d0={_USUAL_D0:g}",)
    else:
        aids = "A warm-up inflates d unless safeguard_warmup is on, and prodigy_steps freezes d after so many steps."
        cure = f"{again} with a lower d_coef. {aids}", (f"d_coef={min(1, pace.group.highest('d_coef') / 4):.1g}",)
    return Finding("d-runaway", "Prodigy's d is running away", evidence, *cure)


def too_slow(paces: Sequence[Pace], *, is_rounded_away: bool) -> Finding | None:
    """Only if no group keeps pace: a low rate for one of them, such as a text encoder's, is usually meant."""
    if not paces:
        return None
    pace, others = max(paces, key=lambda each: (not each.is_too_slow, _lead(each))), _Others.of(paces)
    step, peak = max(pace.sizes.items(), key=lambda pair: pair[1])
    size, usual = f"{peak:.1g} {'a weight' if pace.is_adapter else 'of its size'}", pace.limits.usual
    where, change = _where(pace, others), pace.change
    evidence = f"No recorded step changed the median layer{where} by more than {size}, where {usual:.1g} is usual."
    evidence = _changed(pace, change, where, change.step) if change else evidence
    if not (estimates := pace.group.series("d")):
        if not pace.is_too_slow:
            return None
        if change:
            cure = _cure_of_change(pace, change, others, "Raise")
            return Finding("rate-low", _blaming(_TOO_LITTLE, pace) if pace.is_adapter else _LOW_RATE, evidence, *cure)
        rate = pace.group.series("lr").get(step, 0) * usual / peak if peak > 1e-30 else 0
        cure = _scaled_rate(pace, others, rate or _usual_rate(pace), "Raise")
        return Finding("rate-low", _LOW_RATE, evidence, *cure)
    (last, d), d0 = max(estimates.items()), pace.group.highest("d0")
    is_small = change.wanted_factor > 5 if change else peak < usual / 5
    has_stayed = d < _LEAST_D_GROWTH * d0 and is_small and not pace.group.is_warming_up
    if last < _STEPS_FOR_D or not (has_stayed or pace.is_too_slow):
        return None
    if (rate := pace.group.highest("lr")) < _LEAST_PRODIGY_RATE:
        cure = f"Prodigy multiplies d by the rate, which is {rate:.2g}. Set every rate to 1.", ("learning_rate=1",)
    elif is_rounded_away:
        cure = "d grows only as the weights move, so first cure the rounding.", ("stochastic_rounding=true",)
    elif pace.group.highest("d_coef") < _LEAST_D_COEF:
        cure = "d_coef holds d down. Put it back to 1.", ("d_coef=1",)
    elif has_stayed:
        cure = "Start d higher. If prodigy_steps or growth_rate is set, raise that too.", (f"d0={10 * d:.1g}",)
    elif change and last >= 5 * _STEPS_FOR_D and (alpha := _alpha_cure(pace, change, "Raise")):  # d has had time
        return Finding("rate-low", _blaming(_TOO_LITTLE, pace), evidence, f"{alpha[0]}.")
    else:  # it has grown freely, and found that there is little to learn
        return None
    evidence = f"d began at {d0:.2g}, and is {d:.2g} at step {last}. {evidence}"
    return Finding("d-stuck", "Prodigy's d is stuck", evidence, *cure)


def _blaming(title: str, pace: Pace) -> str:
    return title.format("the learning rate" if pace.group.takes_pairs else "the learning rate or alpha")


def _lead(pace: Pace) -> float:
    """How many times the least that is allowed it has moved."""
    change = pace.change
    return change.latest / change.limits.least if change else max(pace.sizes.values()) / pace.limits.least


def _changed(pace: Pace, change: Change, where: str, step: int) -> str:
    size, usual = percent(change.series[step]), percent(change.limits.usual)
    if pace.is_adapter:
        return f"By step {step:,}, the median adapter{where} had changed its layer's weights by {size}. {HEALTHY}."
    return f"By step {step:,}, the embedding{where} had changed by {size}. {usual} is usual after {CHANGE_STEPS} steps."


def _alpha_cure(pace: Pace, change: Change, verb: str) -> tuple[str, float] | None:
    """The words, and the factor that they give. Alpha is the cause if its scale is odd and the steps are not."""
    scale, alpha, rank = map(change.setting, ("scale", "alpha", "rank"))
    if not (scale and alpha and rank) or min(scale, alpha) < 0 or pace.group.takes_pairs:
        return None
    wanted, peak = change.wanted_factor, max(pace.sizes.values())
    if wanted > 1 and scale < _LOW_SCALE and peak >= ADAPTER.least:
        factor = min(wanted, 1 / scale)
    elif wanted < 1 and scale > _HIGH_SCALE and peak <= 10 * ADAPTER.usual:
        factor = max(wanted, 1 / scale)
    else:
        return None
    better = float(f"{alpha * factor:.3g}") if factor != wanted else float(f"{alpha * factor:.1g}")
    cause = f"Alpha is {alpha:g} at rank {rank:g}, which multiplies the change by {scale:.2g}."
    return f"{cause} {verb} alpha to {better:g} in your trainer", better / alpha


def _cure_of_change(pace: Pace, change: Change, others: _Others, verb: str) -> Cure:
    """A cure that needs alpha gives no setting, as the rate alone would be half of it."""
    words, factor = _alpha_cure(pace, change, verb) or ("", 1.0)
    left = change.wanted_factor / factor
    if words and 1 / 2 < left < 2:
        return f"{words}.", ()
    rate = pace.group.highest("lr") * change.rate_factor(left) if change.latest else _usual_rate(pace)
    cure, overrides = _scaled_rate(pace, others, rate, f"Also {'raise' if left > 1 else 'lower'}" if words else verb)
    return (f"{words}. {cure}", ()) if words else (cure, overrides)


def _is_running_away(estimates: dict[int, float]) -> bool:
    """A healthy d has settled by the second half of a run."""
    if not estimates:
        return False
    last, high = max(estimates.items())
    later = [d for step, d in estimates.items() if step >= max(2 * _STEPS_FOR_D, last / 2)]
    return high > _HIGH_D and high > _RUNAWAY_GROWTH * min(later, default=high)


def _where(pace: Pace, others: _Others) -> str:
    return f" of {pace.group.name} (which has {pace.layers[0].name})" if others.are_several else ""


def _usual_rate(pace: Pace) -> float:
    if pace.group.takes_pairs:
        return 0.02
    return 2e-4 if pace.is_adapter else 1e-5


def _scaled_rate(pace: Pace, others: _Others, rate: float, verb: str) -> Cure:
    if pace.group.highest("relative_step"):
        fixed = ("relative_step=false", "warmup_init=false", "scale_parameter=false")
        return "With relative_step, Adafactor takes no rate. Give it one.", (
            *fixed,
            f"learning_rate={_usual_rate(pace):g}",
        )
    if pace.group.highest("lr_bump"):
        return f"{verb} lr_bump, by which each weight's rate moves in a step, with learning_rate and max_lr.", ()
    if _is_auxiliary(pace):
        return f"{verb} the rate of Muon's auxiliary AdamW to about {rate:.1g}.", (f"muon_adam_lr={rate:.1g}",)
    if others.have_own_rates:
        return f"The groups have rates of their own. {verb} this group's to about {rate:.1g}, in your trainer.", ()
    cure = f"{verb} the rate to about {rate:.1g}. `stepforge sweep` can tune it, in your trainer with `--trainer`."
    return cure, (f"learning_rate={rate:.1g}",)


def _is_auxiliary(pace: Pace) -> bool:
    return pace.group.name.split()[-1:] == ["adam"]
