"""What went wrong in a run, in plain words, with the cure."""

from collections.abc import Iterator, Sequence

from stepforge.diagnostics import rates
from stepforge.diagnostics.change import ADAPTER_CHANGE, percent
from stepforge.diagnostics.finding import Finding
from stepforge.diagnostics.history import History, Layer
from stepforge.diagnostics.pace import Pace, has_learnt_nothing, is_embedding, paces_of

_MOST_LOST = 0.25
_MOST_SKIPS = 2
_FEWEST_RECORDS = 3  # to say that a layer never moves
_STEPS_TO_SETTLE = 100


def findings_of(history: History, paces: Sequence[Pace] = (), *, is_running: bool = False) -> list[Finding]:
    """A run that is still going gets only those that more steps could not take back, until it has settled."""
    paces = paces or paces_of(history)
    too_fast = list(rates.too_fast(paces))
    if is_running and not _has_settled(history):
        return [*_bad_gradients(history), *too_fast]
    lost = list(_lost_updates(history))
    too_slow = rates.too_slow(paces, is_rounded_away=bool(lost)) if len(history.steps) >= _FEWEST_RECORDS else None
    still = _still_layers(history, is_ruined=bool(too_fast))
    return [*_bad_gradients(history), *too_fast, *lost, *filter(None, [too_slow]), *still]


def caveats_of(history: History, paces: Sequence[Pace] = (), *, is_running: bool = False) -> list[str]:
    """What the records cannot show."""
    paces = paces or paces_of(history)
    return [*_too_early(history, paces, is_running=is_running), *_unknown_change(paces)]


def _too_early(history: History, paces: Sequence[Pace], *, is_running: bool) -> Iterator[str]:
    if len(history.steps) < _FEWEST_RECORDS:
        yield f"A low rate or an idle layer shows only in {_FEWEST_RECORDS} records. Train on, or record more often."
    elif any(pace.group.is_warming_up for pace in paces):
        yield "The rate was still rising at the last record, so it is too early to say whether it is too low."
    elif is_running and not _has_settled(history):
        yield f"A low rate or an idle layer shows only after {_STEPS_TO_SETTLE} steps at the full rate."


def _unknown_change(paces: Sequence[Pace]) -> Iterator[str]:
    if unknown := [layer for pace in paces if pace.is_unmeasured for layer in pace.layers]:
        if not unknown[0].role:
            yield (
                "This file is from an earlier stepforge, which did not record alpha or the change to the model. The "
                "rate is judged by the steps alone, as if alpha were near the rank."
            )
        else:
            yield (
                f"The scale or the base weight of {_named(unknown)} could not be read, so the change to the model is "
                "not known. Only a rate that would suit no alpha gets a finding."
            )
    starts = [pace.change.series.get(1, 0) for pace in paces if pace.change]
    if (start := max(starts, default=0)) > ADAPTER_CHANGE.least:
        yield f"The adapters began with a change of {percent(start)}, which would hide a rate that is too low."


def _has_settled(history: History) -> bool:
    """Whether the run has gone on for a while since it began or resumed, and since its warm-up."""
    driven = [group for group in history.groups if group.highest("lr")]
    is_warm = all(not group.is_warming_up and group.full_steps >= _STEPS_TO_SETTLE - 1 for group in driven)
    return is_warm and history.steps[-1] - history.steps[0] >= _STEPS_TO_SETTLE - 1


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
    losing = [layer for layer in matrices if not layer.is_stochastic and _lost_share([layer]) > _MOST_LOST]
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


def _still_layers(history: History, *, is_ruined: bool) -> Iterator[Finding]:
    """A model that too high a rate has ruined may saturate, and then its zero gradients have no cause of their own."""
    last = history.steps[-1]
    if len(history.steps) < _FEWEST_RECORDS:
        return
    resting = {group for group in history.groups if not group.highest("lr")}
    at_rest = [layer for layer in history.layers if layer.group in resting and not any(layer.update.values())]
    others = [layer for layer in history.layers if layer.group not in resting]
    unreached = [layer for layer in others if last in layer.unreached]
    seen = [layer for layer in others if len(layer.grad) >= _FEWEST_RECORDS and not is_ruined]
    without_slope = [layer for layer in seen if not (layer.has_had_slope or is_embedding(layer))]
    unused = [layer for layer in seen if has_learnt_nothing(layer) or last in layer.unused]
    if unused and not any(group.is_warming_up for group in {layer.group for layer in unused if layer.has_had_slope}):
        yield _unused_embeddings(unused, history.steps[0], last)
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
            [layer for layer in without_slope if layer.is_adapter],
            "had a gradient of exactly zero at every record",
            "Check that the LoRA's alpha or multiplier is not 0, that A and B do not both start at zero, and that the "
            "loss is not masked out. In fp16, gradients also vanish without loss scaling.",
        ),
        (
            [layer for layer in without_slope if not layer.is_adapter],
            "had a gradient of exactly zero at every record",
            "If it is an embedding, its word is in no caption, so put it there. Otherwise check that the loss is not "
            "masked out. In fp16, gradients also vanish without loss scaling. No learning rate can help.",
        ),
    ):
        if layers:
            title = f"{_count(layers)} never {'moves' if len(layers) == 1 else 'move'}"
            yield Finding("still", title, f"{_named(layers)} {evidence}.", cure, layers=layers)


def _unused_embeddings(layers: Sequence[Layer], first: int, last: int) -> Finding:
    rows = sum(int(layer.unused.get(last, 0)) for layer in layers)
    what = f"{rows} of the new tokens in {_named(layers)}" if rows else _named(layers)
    return Finding(
        "unused-embedding",
        "An embedding is in no caption",
        f"{what} learnt nothing from step {first:,} to {last:,}, so no caption that was trained on then used it.",
        "Put its word into the captions, spelt exactly as in the trainer's settings, and clear any cache of them. "
        "No learning rate can help.",
        layers=layers,
    )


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
