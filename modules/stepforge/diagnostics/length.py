"""Says from its held-out losses whether a run was too short, about right or too long."""

import math
import statistics
from typing import NamedTuple

from stepforge.diagnostics.scores import OUT_OF_PATIENCE, Score, Scores

NOT_QUALITY = "A held-out loss is not image quality, so compare samples of the best and the last weights."
_MATTERS = 0.005  # a smaller share of the loss is no reason to change a run, however sure it is
_MATTERS_LATE = 0.02  # likewise, for a rise that begins near the end
_LATE = 0.75  # a best beyond this share of the run lies at its end
_UNSTEADY = 0.25  # of what the run has gained, if the last weights give that much back
_FEW_IMAGES = 8
# Student's t with 5% in one tail, by degrees of freedom. Each value also serves up to the next.
_T = {1: 6.314, 2: 2.920, 3: 2.353, 4: 2.132, 5: 2.015, 7: 1.895, 10: 1.812, 20: 1.725, 60: 1.671}


class Difference(NamedTuple):
    """Both are shares of the other score's loss."""

    share: float  # negative if the loss is lower than the other
    noise: float  # what the choice of held-out images alone may give. Infinite with one image

    @property
    def is_within_noise(self) -> bool:
        return math.isfinite(self.share) and abs(self.share) <= self.noise

    def __str__(self) -> str:
        return f"{abs(self.share):.{1 if abs(self.share) >= 0.001 else 2}%} {'above' if self.share > 0 else 'below'}"


def difference(score: Score, other: Score) -> Difference:
    """A paired t-test over the images, since they differ far more from each other than from step to step."""
    if math.isinf(score.loss) or math.isinf(other.loss):
        return Difference(math.inf if math.isinf(score.loss) else -1.0, 0.0)
    gaps = [one - two for one, two in zip(score.losses, other.losses, strict=True)]
    scale, freedom = abs(other.loss) or 1.0, len(gaps) - 1
    if not freedom:
        return Difference(gaps[0] / scale, math.inf)
    t = _T[max(each for each in _T if each <= freedom)]
    return Difference(statistics.fmean(gaps) / scale, t * statistics.stdev(gaps) / math.sqrt(len(gaps)) / scale)


class Length(NamedTuple):
    kind: str  # early, unlearnt, diverged, long, unsteady, short or right
    title: str
    text: str


def judge_length(record: Scores) -> Length:
    first, scored, last = record.scores[0], record.scores[-1], record.last
    lowest = _lowest(record)
    if math.isinf((last or scored).loss):
        kept = f" {_advice(record, lowest)}" if lowest and lowest.loss < first.loss else ""
        text = f"The held-out loss at step {scored.step:,} is not a number. Lower the learning rate.{kept}"
        return Length("diverged", "The run diverged", text)
    if lowest is None or scored is first:
        return Length("early", "No best model yet", f"The held-out loss at step {first.step:,} was {first.loss:#.4g}.")
    if lowest.loss >= first.loss and lowest.step != first.step:
        return _unlearnt(record, lowest)
    advice = _advice(record, lowest)
    if not record.ended:
        return Length("early", f"The best so far is step {lowest.step:,}", f"{advice} The run has not reached its end.")
    length = _trend(record, lowest)
    if length.kind == "right" and -difference(lowest, first).share < _MATTERS and not first.step:
        return _unlearnt(record, lowest)
    return length._replace(text=f"{length.text} {advice}")


def _lowest(record: Scores) -> Score | None:
    """It is the saved best, unless saving has failed."""
    found = [*filter(None, [record.best, record.last]), *(each for each in record.scores if each.step)]
    return min(found, key=lambda each: each.loss, default=None)


def _trend(record: Scores, lowest: Score) -> Length:
    first, scored, last = record.scores[0], record.scores[-1], record.last or record.scores[-1]
    final = min(scored, last, key=lambda each: each.loss)  # an average lags while the loss falls
    rise = difference(final, lowest)
    if rise.share > (_MATTERS if lowest.step <= _LATE * final.step else _MATTERS_LATE):
        trend = f"By step {final.step:,}, the held-out loss had risen to {rise} its lowest.{_doubt(rise, final)}"
        enough = f"About {lowest.step:,} steps {'may have been' if rise.is_within_noise else 'were'} enough."
        cure = "Patience ended it." if record.ended == OUT_OF_PATIENCE else enough
        return Length("long", f"The run {_was(rise)} too long", f"{trend} {cure}")
    gap = difference(last, scored)
    if gap.share > _MATTERS_LATE and last.loss - scored.loss > _UNSTEADY * (first.loss - lowest.loss):
        trend = f"Their held-out loss is {gap} that of the run's average.{_doubt(gap, final)}"
        cure = "The learning rate may be too high at the end, or the trainer's own EMA too slow for this run."
        return Length("unsteady", "The last weights fell behind", f"{trend} {cure}")
    earlier = next((each for each in reversed(record.scores) if each.step <= _LATE * final.step), first)
    fall = difference(final, earlier)
    if fall.share < -_MATTERS and record.ended != OUT_OF_PATIENCE:
        trend = f"The held-out loss was still falling, and ended {fall} that of step {earlier.step:,}."
        cure = f"More steps{' or a higher learning rate' * (gap.share <= 0)} may give a better model."
        return Length("short", f"The run {_was(fall)} too short", f"{trend}{_doubt(fall, final)} {cure}")
    trend = "The held-out loss had levelled off by the end."
    if lowest.step >= final.step:
        trend += " If that is because the schedule had lowered the rate, a longer run may still do better."
    return Length("right", "The run's length was about right", trend)


def _unlearnt(record: Scores, lowest: Score) -> Length:
    change = difference(lowest, record.scores[0])
    text = f"Its lowest, at step {lowest.step:,}, is {change} that before training.{_doubt(change, lowest)}"
    if not record.ended:
        return Length("early", "The held-out loss has not fallen yet", text)
    has_risen = difference(record.scores[-1], record.scores[0]).share > _MATTERS
    cure = "Try a lower learning rate" if has_risen else "Try a higher learning rate or more steps"
    check = "and check that the held-out images are like the others."
    return Length("unlearnt", "The held-out loss did not fall", f"{text} {cure}, {check}")


def _was(change: Difference) -> str:
    return "may have been" if change.is_within_noise else "was"


def _advice(record: Scores, lowest: Score) -> str:
    """Which weights to use."""
    best, last = record.best, record.last
    said = [f"The weights of step {lowest.step:,} were the best, but could not be kept. The log has the cause."]
    if best and best.loss <= lowest.loss:
        said = []
    if last and last.loss < (best.loss if best else math.inf):
        return " ".join([*said, f"Use the last weights, whose held-out loss is {last.loss:#.4g}."])
    if best:
        use = f'Use step {best.step:,}, which is saved as "{record.model}", with a held-out loss of {best.loss:#.4g}.'
        said += [use, _against(record, best)]
    return " ".join(said).strip()


def _against(record: Scores, best: Score) -> str:
    first, last = record.scores[0], record.last
    start = f"that of step {first.step:,}" if first.step else "that before training"
    gain = difference(best, first)
    said = [f"That is {gain} {start}.{_doubt(gain, best, advises=False)}"] * (best.step != first.step)
    if last and last.loss == best.loss:
        said.append("The last weights are as good.")
    elif last and math.isfinite(last.loss):
        lead = difference(best, last)
        said.append(f"It is {lead} that of the last weights.{_doubt(lead, best, advises=False)}")
    return " ".join(said)


def _doubt(change: Difference, score: Score, *, advises: bool = True) -> str:
    if not change.is_within_noise:
        return ""
    count = len(score.losses)
    if not advises:
        return " This is within the noise." if count > 1 else ""
    if count == 1:
        return " With a single loss for each score, this cannot be told from noise."
    more = " More of them would tell." if count < _FEW_IMAGES else ""
    return f" This is within the noise, which is {change.noise:.1%} on {count} held-out images.{more}"
