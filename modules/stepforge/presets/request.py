"""Works out what a trainer's file is to run once a config is written into it."""

from collections.abc import Collection, Mapping
from dataclasses import replace
from typing import Any

from stepforge.config import OptimizerConfig
from stepforge.errors import ConfigError
from stepforge.notices import note
from stepforge.options.auxiliary import AUXILIARY_OPTIONS
from stepforge.options.best import split_best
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

# These settings mean the same under any algorithm, so a switch keeps them even at their defaults.
_ANY_ALGORITHM = ("weight_decay", "fused_back_pass", "compile", "stochastic_rounding")


def request_for(
    config: OptimizerConfig, file: TrainerFile, before: Reading | None, edits: Collection[str] | None, *, is_new: bool
) -> Request:
    """Merge the config over what the file ran `before`, which is None for a new or unreadable file."""
    given, names = config.settings(), config.named_settings()
    if before is not None and before.config.entry is config.entry:
        request = _edit(before, {name: given[name] for name in (names if edits is None else edits)})
    else:
        request = _switch(config.entry, {name: given[name] for name in (*names, *(edits or ()))}, file, before)
    waivers = KEEPING[:1] if request.is_switch else KEEPING  # on a switch, only rounding is on by default
    is_waived = any(names.get(name) is False and name in request.changed for name in waivers)
    # An optimizer that cannot be read may have kept small updates too.
    kept = before.keeps_small_updates if before else not is_new and file.trains_16_bits
    return replace(request, keeps_small_updates=kept and not is_waived)


def carried_over(before: Reading, entry: Entry) -> dict[str, Any]:
    """The settings that the user chose in the file, and that mean the same to another `entry`."""
    old, usual = before.config.entry, defaults_of(before.config.entry)
    # no_schedule belongs to the old optimizer, and so does a Muon's auxiliary AdamW.
    chosen = before.in_file - {RATE, "no_schedule", *AUXILIARY_OPTIONS}
    if old.takes_pairs != entry.takes_pairs:  # decay goes with a rate of another scale, and hooks are slow on pairs
        chosen -= {"weight_decay", "fused_back_pass"}
    return {
        name: value
        for name, value in before.settings.items()
        if name in chosen
        and name in entry.options
        and entry.options[name] == old.options[name]
        and (name in _ANY_ALGORITHM or value != usual[name])
    }


def needs_own_rate(old: Entry, settings: Mapping[str, Any], entry: Entry) -> bool:
    """Whether the rate among the `old` entry's settings does not suit `entry`, which then gets its default rate."""
    if old is not entry and (_finds_rate(old) or _finds_rate(entry) or old.takes_pairs or entry.takes_pairs):
        return True
    return not old.options[RATE].is_active(settings) and not _is_plausible(settings[RATE], entry)


def _is_plausible(rate: float, entry: Entry) -> bool:
    return entry.plausible_rates[0] <= rate <= entry.plausible_rates[1]


def _finds_rate(entry: Entry) -> bool:
    """Whether the optimizer finds its own step size, as Prodigy and Automagic do."""
    return entry.learning_rate_free or entry.holds_rate


def _edit(before: Reading, named: Mapping[str, Any]) -> Request:
    """The request to change some settings of the optimizer that the file already runs."""
    entry, old = before.config.entry, before.settings
    settings = resolved(entry, {**old, **named}) | dict(named)
    takes_up_rate = entry.options[RATE].is_active(settings) and needs_own_rate(entry, old, entry)
    if takes_up_rate and RATE not in named:
        settings[RATE] = entry.defaults[RATE]
        note(f"The file's rate was not in use, and does not suit {entry.name}. It becomes {settings[RATE]:g}.")
    changed = {name for name, value in settings.items() if value != old[name]}
    if RATE not in before.sources and entry.options[RATE].is_active(settings):  # the file needed no rate
        changed.add(RATE)
    required = {RATE, *changed, *named, *before.in_file}
    return Request(entry, settings, required, changed, is_switch=False, rescales=takes_up_rate)


def _switch(entry: Entry, named: Mapping[str, Any], file: TrainerFile, before: Reading | None) -> Request:
    """The request to run another optimizer, with those of the file's settings that still apply."""
    rate, rescales = _rate_on_switch(entry, file, before)
    old = carried_over(before, entry) if before else file.salvaged()
    kept = {name: value for name, value in old.items() if name in entry.options} | file.remembered(entry)
    if rescales and RATE not in named:
        note(f"The file's rate does not suit {entry.name}, so it becomes that optimizer's default, {rate:g}.")
    try:
        settings = resolved(entry, {RATE: rate, **kept, **named})
    except ConfigError:  # the kept settings clash with the named ones
        kept = split_best(kept)[0]  # these clash with none
        settings = resolved(entry, {RATE: rate, **kept, **named})
    required = {RATE, *kept, *named}
    request = Request(entry, settings | dict(named), required, set(settings), is_switch=True, rescales=rescales)
    both = [entry, before.config.entry] if before else [entry]
    spares = any(each.takes_pairs for each in both) and not any(map(_finds_rate, both))
    return replace(request, spares_embeddings=spares)


def _rate_on_switch(entry: Entry, file: TrainerFile, before: Reading | None) -> tuple[float, bool]:
    """The rate to use if the config names none, and whether every part's rate must change with it."""
    if before is not None:
        rate, rescales = before.settings[RATE], needs_own_rate(before.config.entry, before.settings, entry)
    elif (rates := file.rates()).main.is_in_file:
        rate, rescales = rates.effective, not _is_plausible(rates.effective, entry) or file.rate_is_only_a_start()
    else:
        rate, rescales = entry.defaults[RATE], False
    return entry.defaults[RATE] if rescales else rate, rescales
