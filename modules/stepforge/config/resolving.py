"""The third pass: from checked values to every setting that the optimizer gets, and what the user should be told."""

from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

from stepforge.config.reading import NESTED
from stepforge.options import OPTIONS, Option
from stepforge.options.arguments import AUXILIARY
from stepforge.options.constraints import check_together, check_wrappers, overruled
from stepforge.options.defaults import ABILITIES
from stepforge.options.option import AUTO
from stepforge.registry import Entry


class Resolution(NamedTuple):
    entry: Entry
    settings: dict[str, Any]  # a value for each of the entry's options
    clashes: list[str]  # a sentence for each setting that gave way to another
    named: frozenset[str]  # the settings that the config gives a value

    def advice(self) -> list[str]:
        """What is allowed, but will not do what it seems to."""
        entry, settings = self.entry, self.settings
        advice = list(self.clashes)
        advice += [
            f"{entry.name} will not start until {name} is above 0." for name in entry.above_zero if not settings[name]
        ]
        advice += entry.objections(settings)
        if settings.get("clip_grad_norm") and settings.get("fused_back_pass"):
            advice.append("clip_grad_norm needs all gradients at once, so fused_back_pass saves no memory beside it.")
        rate, (low, high) = settings["learning_rate"], entry.plausible_rates
        if rate > settings.get("max_lr", rate):
            advice.append(f"{entry.name} will not start until max_lr is at least the learning rate, {rate:g}.")
        if rate and entry.options["learning_rate"].is_active(settings) and not low <= rate <= high:
            usual = entry.defaults["learning_rate"]
            advice.append(f"A learning rate of {rate:g} is implausible for {entry.name}, whose default is {usual:g}.")
        built_with = entry.builder(settings).defaults
        offered = {name: each for name, each in entry.options.items() if name in built_with}
        advice += _idle(offered, settings, entry.defaults, "")
        if NESTED in settings:
            defaults = entry.defaults[NESTED]
            advice += _idle({name: OPTIONS[name] for name in defaults}, settings[NESTED], defaults, f"{NESTED}.")
        return advice

    def refuse_idle_rates(self, rates: Iterable[float]) -> None:
        self.entry.refuse_idle_rates(rates, self.settings)


def resolve(entry: Entry, chosen: Mapping[str, Any]) -> Resolution:
    """Fill in the defaults, settle clashes, and raise `ConfigError` for settings that cannot go together."""
    settings = _with_defaults(entry, chosen)
    losers = overruled(_flattened(settings)) | _library_choice(entry, chosen, settings)
    for switch, (value, _) in losers.items():
        if switch in settings:
            settings[switch] = value
        else:
            settings[NESTED][switch.removeprefix(AUXILIARY)] = value
    check_together(_flattened(settings))
    check_wrappers(settings, schedule_free=entry.schedule_free)
    named = frozenset(name for name, value in chosen.items() if value is not None)
    return Resolution(entry, settings, [sentence for _, sentence in losers.values()], named)


def _library_choice(entry: Entry, chosen: Mapping[str, Any], settings: dict[str, Any]) -> dict[str, tuple[Any, str]]:
    """A setting that only the library has asks for its build, and that does without what nobody asked of the core."""
    asking = [name for name in entry.library_only if settings[name] != entry.defaults[name]]
    if entry.library is None or not (asking or settings["use_library"]):
        return {}
    lacking = [name for name in ABILITIES if name in settings and name not in entry.library.defaults]
    settings |= {name: False for name in lacking if chosen.get(name) in (None, AUTO)}
    if settings["use_library"]:
        return {}
    return {"use_library": (True, f"Only the library's own {entry.name} has {asking[0]}, so use_library is on.")}


def _with_defaults(entry: Entry, chosen: Mapping[str, Any]) -> dict[str, Any]:
    settings: dict[str, Any] = {}
    for name, option in entry.options.items():
        value = chosen.get(name, entry.defaults[name])
        if value is None and not option.optional:
            value = entry.null_means.get(name, entry.defaults[name])
        settings[name] = list(value) if isinstance(value, tuple) else value
    if NESTED in settings:
        given = {name: value for name, value in settings[NESTED].items() if value is not None}
        settings[NESTED] = {**entry.defaults[NESTED], **given}
    return settings


def _flattened(settings: Mapping[str, Any]) -> dict[str, Any]:
    return {**settings, **{AUXILIARY + name: value for name, value in settings.get(NESTED, {}).items()}}


def _idle(
    options: Mapping[str, Option], settings: Mapping[str, Any], defaults: Mapping[str, Any], prefix: str
) -> list[str]:
    """Sentences about changed settings whose switch keeps them from acting."""
    sentences = []
    for name, option in options.items():
        default = list(defaults[name]) if isinstance(defaults[name], tuple) else defaults[name]
        is_off = name in ABILITIES and not settings[name]  # which is what its switches do too
        if settings[name] != default and not is_off and (cause := option.idle_because(settings)):
            sentences.append(f"{prefix}{name} has no effect while {cause}.")
    return sentences
