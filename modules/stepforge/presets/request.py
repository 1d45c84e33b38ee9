"""Works out what a trainer's file is to run once a config is written into it."""

from collections.abc import Collection, Mapping
from dataclasses import replace
from typing import Any

from stepforge.config import OptimizerConfig
from stepforge.errors import ConfigError
from stepforge.notices import note
from stepforge.options.auxiliary import AUXILIARY_OPTIONS
from stepforge.registry import Entry
from stepforge.trainer_files.common.trainer_file import (
    KEEPING,
    RATE,
    Reading,
    Request,
    TrainerFile,
    defaults_of,
    resolved,
)

# These say how a run is done, and mean the same under any algorithm.
_ANY_ALGORITHM = ("weight_decay", "fused_back_pass", "compile", "stochastic_rounding")


def request_for(
    config: OptimizerConfig, file: TrainerFile, before: Reading | None, edits: Collection[str] | None, *, is_new: bool
) -> Request:
    """What the config does not name stays as the file has it. `before` is None if that cannot be read."""
    request, named = _request_for(config, file, before, edits), config.named_settings()
    waivers = KEEPING[:1] if request.is_switch else KEEPING  # the others are off unless they are asked for
    is_waived = any(named.get(name) is False and name in request.changed for name in waivers)
    # An optimizer that is unknown here may have kept them too.
    kept = before.keeps_small_updates if before else not is_new and file.trains_16_bits
    return replace(request, keeps_small_updates=kept and not is_waived)


def _request_for(
    config: OptimizerConfig, file: TrainerFile, before: Reading | None, edits: Collection[str] | None
) -> Request:
    entry, given = config.entry, config.settings()
    named = {name: given[name] for name in config.named_settings()}
    if before is not None and before.config.entry is entry:
        return _edit(before, named if edits is None else {name: given[name] for name in edits})
    named |= {name: given[name] for name in edits or ()}
    rate, rescales = _rate_on_switch(entry, file, before)
    old = carried_over(before, entry) if before else file.salvaged()
    kept = {name: value for name, value in old.items() if name in entry.options} | file.remembered(entry)
    if rescales and RATE not in named:
        note(f"The file's rate does not suit {entry.name}, so it becomes that optimizer's default, {rate:g}.")
    try:
        settings = resolved(entry, {RATE: rate, **kept, **named})
    except ConfigError:  # what was kept does not go with what is named
        kept, settings = {}, resolved(entry, {RATE: rate, **named})
    required = {RATE, *kept, *named}
    return Request(entry, settings | named, required, set(settings), is_switch=True, rescales=rescales)


def carried_over(before: Reading, entry: Entry) -> dict[str, Any]:
    """The file's settings that mean the same under another optimizer. The old one's defaults are no choice."""
    old, usual = before.config.entry, defaults_of(before.config.entry)
    # no_schedule goes with an optimizer that needs none, and each Muon has an auxiliary AdamW of its own.
    chosen = before.in_file - {RATE, "no_schedule", *AUXILIARY_OPTIONS}
    return {
        name: value
        for name, value in before.config.settings().items()
        if name in chosen
        and name in entry.options
        and entry.options[name] == old.options[name]
        and (name in _ANY_ALGORITHM or value != usual[name])
    }


def needs_own_rate(old: OptimizerConfig | None, entry: Entry, rate: float) -> bool:
    """Whether the rate that `old` ran with means something else to `entry`."""
    if old is not None and old.entry is not entry and (_finds_rate(old.entry) or _finds_rate(entry)):
        return True
    was_used = old is not None and old.entry.options[RATE].is_active(old.settings())
    return not was_used and not entry.plausible_rates[0] <= rate <= entry.plausible_rates[1]


def _finds_rate(entry: Entry) -> bool:
    """Automagic's rate is only where it starts."""
    return entry.learning_rate_free or entry.holds_rate


def _edit(before: Reading, named: Mapping[str, Any]) -> Request:
    entry, old = before.config.entry, before.config.settings()
    settings = resolved(entry, {**old, **named}) | dict(named)
    takes_up_rate = entry.options[RATE].is_active(settings) and needs_own_rate(before.config, entry, old[RATE])
    if takes_up_rate and RATE not in named:
        settings[RATE] = entry.defaults[RATE]
        note(f"The file's rate was not in use, and does not suit {entry.name}. It becomes {settings[RATE]:g}.")
    changed = {name for name, value in settings.items() if value != old[name]}
    if RATE not in before.sources and entry.options[RATE].is_active(settings):  # the file had no use for one
        changed.add(RATE)
    required = {RATE, *changed, *named, *before.in_file}
    return Request(entry, settings, required, changed, is_switch=False, rescales=takes_up_rate)


def _rate_on_switch(entry: Entry, file: TrainerFile, before: Reading | None) -> tuple[float, bool]:
    """The rate if the config names none, and whether the file's rates must all move."""
    rates = file.rates()
    if before is None and not rates.main.is_in_file:
        return entry.defaults[RATE], False
    rate = before.config.settings()[RATE] if before else rates.effective
    if needs_own_rate(before.config if before else None, entry, rate) or (not before and file.rate_is_only_a_start()):
        return entry.defaults[RATE], True
    return rate, False
