"""The third pass: from checked values to every setting that the optimizer gets, and what the user should be told."""

from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from stepforge.errors import Problem
from stepforge.options.auxiliary import AUXILIARY, AUXILIARY_OPTIONS, as_written, flattened
from stepforge.options.constraints import check_together, check_wrappers, overruled
from stepforge.options.defaults import ABILITIES
from stepforge.registry import Entry, library_choice


class Resolution(NamedTuple):
    """A config with its defaults filled in, its clashes settled and its build chosen."""

    entry: Entry  # the plain entry that builds the optimizer, which `use_library` has picked
    settings: dict[str, Any]  # a value for each option of `entry`
    config_settings: dict[str, Any]  # a value for each option of `offering`
    named: frozenset[str]  # the settings to which the config gives a value
    clashes: list[Problem]  # one for each setting that was changed to suit another
    offering: Entry  # the entry that the config names, which may offer two builds

    @property
    def objections(self) -> list[Problem]:
        """Why the optimizer will not be built. The config itself still opens, so that the user can correct it."""
        return library_choice.objections(self.offering, self.config_settings)

    @property
    def problems(self) -> list[Problem]:
        """Everything that the config allows but that will not do what it seems to, clashes and objections included."""
        entry, settings = self.offering, self.config_settings
        problems = list(self.clashes)
        problems += [
            Problem(name, f"{entry.name} will not start until {name} is above 0.")
            for name in entry.above_zero
            if not settings[name]
        ]
        problems += self.objections
        if settings.get("clip_grad_norm") and settings.get("fused_back_pass"):
            message = "clip_grad_norm needs all gradients at once, so fused_back_pass saves no memory beside it."
            problems.append(Problem("clip_grad_norm", message))
        problems += filter(None, (constraint(settings) for constraint in entry.soft_constraints))
        return [*problems, *self._implausible_rate(), *self._idle_settings()]

    @property
    def advice(self) -> list[str]:
        """The text of each of `problems`."""
        return [str(problem) for problem in self.problems]

    def _implausible_rate(self) -> Iterator[Problem]:
        entry, settings = self.offering, self.config_settings
        rate, (low, high) = settings["learning_rate"], entry.plausible_rates
        if rate and entry.options["learning_rate"].is_active(settings) and not low <= rate <= high:
            usual = entry.defaults["learning_rate"]
            message = f"A learning rate of {rate:g} is implausible for {entry.name}, whose default is {usual:g}."
            yield Problem("learning_rate", message)

    def _idle_settings(self) -> Iterator[Problem]:
        """A problem for each changed setting whose switch keeps it from acting."""
        entry, settings = self.offering, self.config_settings
        objected_to = library_choice.unused_settings(entry, settings)
        for name, option in entry.options.items():
            is_changed = settings[name] != _as_setting(entry.defaults[name])
            is_off = name in ABILITIES and not settings[name]  # an idle ability is off too, as the user asked
            if is_changed and not (is_off or name in objected_to) and (cause := option.idle_because(settings)):
                yield Problem(name, f"{as_written(name)} has no effect while {cause.removeprefix(AUXILIARY)}.")


def resolve(entry: Entry, checked: Mapping[str, Any]) -> Resolution:
    """Fill in the defaults, settle clashes, and raise `ConfigError` for settings that cannot go together."""
    chosen = flattened(checked)
    settings = {name: _as_setting(_value_of(entry, name, chosen)) for name in entry.options}
    losers = overruled(settings, entry.clashes)
    clashes = [Problem(name, sentence) for name, (_, sentence) in losers.items()]
    clashes += library_choice.settle(entry, chosen, settings)
    settings |= {name: value for name, (value, _) in losers.items()}
    check_together(settings, entry.constraints)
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
