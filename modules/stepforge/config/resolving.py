"""The third pass: from checked values to every setting that the optimizer gets, and what the user should be told."""

from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from stepforge.options.auxiliary import AUXILIARY, AUXILIARY_OPTIONS, as_written, flattened
from stepforge.options.constraints import check_together, check_wrappers, overruled
from stepforge.options.defaults import ABILITIES
from stepforge.registry import Entry, library_choice


class Resolution(NamedTuple):
    """What a config comes to. `entry` is a plain one, for the choice of `use_library` has been made."""

    entry: Entry
    settings: dict[str, Any]  # a value for each of that entry's options
    config_settings: dict[str, Any]  # and for each option that the config offers, whichever build it chose
    named: frozenset[str]  # the settings that the config gives a value
    clashes: list[str]  # a sentence for each setting that gave way to another
    offering: Entry  # the entry that the config names

    @property
    def objections(self) -> list[str]:
        """Why it will not be built. A config that has objections still opens, so that it can be mended."""
        return library_choice.objections(self.offering, self.config_settings)

    @property
    def advice(self) -> list[str]:
        """What is allowed, but will not do what it seems to."""
        entry, settings = self.offering, self.config_settings
        advice = list(self.clashes)
        advice += [
            f"{entry.name} will not start until {name} is above 0." for name in entry.above_zero if not settings[name]
        ]
        advice += self.objections
        if settings.get("clip_grad_norm") and settings.get("fused_back_pass"):
            advice.append("clip_grad_norm needs all gradients at once, so fused_back_pass saves no memory beside it.")
        rate, (low, high) = settings["learning_rate"], entry.plausible_rates
        if rate > settings.get("max_lr", rate):
            advice.append(f"{entry.name} will not start until max_lr is at least the learning rate, {rate:g}.")
        if rate and entry.options["learning_rate"].is_active(settings) and not low <= rate <= high:
            usual = entry.defaults["learning_rate"]
            advice.append(f"A learning rate of {rate:g} is implausible for {entry.name}, whose default is {usual:g}.")
        return advice + list(self._about_idle_settings())

    def _about_idle_settings(self) -> Iterator[str]:
        """A sentence for each changed setting whose switch keeps it from acting."""
        entry, settings = self.offering, self.config_settings
        for name, option in entry.options.items():
            is_changed = settings[name] != _as_setting(entry.defaults[name])
            is_off = name in ABILITIES and not settings[name]  # which is what its switches do too
            is_objected_to = self.entry is entry.library and name not in self.settings
            if is_changed and not (is_off or is_objected_to) and (cause := option.idle_because(settings)):
                yield f"{as_written(name)} has no effect while {cause.removeprefix(AUXILIARY)}."


def resolve(entry: Entry, checked: Mapping[str, Any]) -> Resolution:
    """Fill in the defaults, settle clashes, and raise `ConfigError` for settings that cannot go together."""
    chosen = flattened(checked)
    settings = {name: _as_setting(_value_of(entry, name, chosen)) for name in entry.options}
    losers = overruled(settings)
    clashes = [sentence for _, sentence in losers.values()] + library_choice.settle(entry, chosen, settings)
    settings |= {name: value for name, (value, _) in losers.items()}
    check_together(settings)
    check_wrappers(settings, schedule_free=entry.schedule_free)
    plain = library_choice.pick(entry, settings)
    named = frozenset(name for name, value in chosen.items() if value is not None)
    own = {name: settings[name] for name in settings if name in plain.defaults}
    return Resolution(plain, own, settings, named, clashes, entry)


def _value_of(entry: Entry, name: str, chosen: Mapping[str, Any]) -> Any:
    value = chosen.get(name, entry.defaults[name])
    if value is None and (name in AUXILIARY_OPTIONS or not entry.options[name].optional):
        return entry.null_means.get(name, entry.defaults[name])
    return value


def _as_setting(value: Any) -> Any:
    return list(value) if isinstance(value, tuple) else value
