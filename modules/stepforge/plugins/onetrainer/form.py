"""The form for our part of OneTrainer's settings window: which of its config's keys we show, and how it stores them."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

from stepforge import registry
from stepforge.errors import ConfigError, Problem
from stepforge.forms.form import Form, build_form
from stepforge.forms.spec import FieldSpec
from stepforge.notices import silenced
from stepforge.options import OPTIONS, UNSET
from stepforge.options.auxiliary import NESTED, auxiliary_part
from stepforge.options.best import BEST_DEFAULTS
from stepforge.plugins.onetrainer import best_patches, fields
from stepforge.plugins.onetrainer.attachment import Plugin
from stepforge.plugins.onetrainer.run import Run
from stepforge.registry import Entry
from stepforge.trainer_files.onetrainer.keys import ITERATIVE, ROUNDING, SWITCH, UNSWITCHED, can_take_over
from stepforge.trainer_files.onetrainer.takeover import SWITCH_OPTION

# With adv_optm 2.5, OneTrainer's own settings decide these.
_DECIDED_WHEN_NEWER = (ITERATIVE, "k_gradual_warmup", "spectral_scaling", "n_layers")
_STOCK_ROUNDING = "stochastic_rounding"
_COMPILE_HELP = "Runs the step on generated kernels where they can be built, and otherwise eagerly."


@dataclass(frozen=True)
class KeySpec(FieldSpec):
    """A field whose content is the unchecked value of a key in OneTrainer's optimizer block."""

    is_worded: bool = False  # a switch that is stored as "on" or "off", so that it can also be left unset

    def read(self, content: Any) -> Any:
        value = self.default if content in (UNSET, None, UNSWITCHED) else content
        return None if value is None else self.option.check(value)

    def show(self, content: Any) -> str | bool:
        value = content  # an invalid one is shown as it is stored
        with suppress(ConfigError):
            value = self.read(content)
        if self.is_switch:
            return value is True
        return self.option.words_by_value.get(value) or ("" if value is None else str(value))

    def stored(self, shown: str | bool) -> str | bool:
        """What OneTrainer's variable should hold for what the widget shows. Raises `ConfigError` for invalid text."""
        if self.is_worded:
            return "on" if shown else "off"
        if isinstance(shown, bool):
            return shown
        text = shown.strip()
        return text if self.option.words or not text else str(self.check_input(text))


def moved_keys(plugin: Plugin, entry: Entry) -> list[str]:
    """The keys of OneTrainer's own window that our form draws instead, to hide them while a key of ours overrules."""
    has_both = ROUNDING in plugin.our_keys(entry) and _STOCK_ROUNDING in plugin.own_window(entry)
    return [_STOCK_ROUNDING] if has_both else []


def specs_of(plugin: Plugin, entry: Entry) -> dict[str, KeySpec]:
    """The entry's fields by their keys: "Run on stepforge" if it has that switch, then the rest by section."""
    keys = {key: name for key, name in plugin.our_keys(entry).items() if key != NESTED}
    keys |= {key: key for key in moved_keys(plugin, entry)}
    if plugin.has_worded_orthograd:
        keys = {key: name for key, name in keys.items() if key not in _DECIDED_WHEN_NEWER}
    order = {name: place for place, name in enumerate(entry.options)}
    order[ITERATIVE] = order.get("orthogonal_gradient", 0)
    specs = {key: _spec(plugin, entry, key, keys[key]) for key in sorted(keys, key=lambda key: order[keys[key]])}
    if entry.name in plugin.added:
        return specs
    return {SWITCH: KeySpec(SWITCH, SWITCH_OPTION, plugin.builds_by_default(entry), is_worded=True), **specs}


def form_of(run: Run, specs: Mapping[str, KeySpec]) -> Form:
    """The form for the config as it stands. It leaves out the fields that belong to the build which is not chosen."""
    moved = moved_keys(run.plugin, run.entry)
    for_stock = {key: spec for key, spec in specs.items() if key in (SWITCH, *moved)}
    try:
        if not run.is_wanted:
            return build_form(for_stock, run.block, {})
    except ConfigError as error:
        return build_form(for_stock, run.block, {}, error.problems, is_refused=True)
    for_core = {key: spec for key, spec in specs.items() if key not in moved}
    problems, is_refused = _problems_of(run)
    stock = _stock_settings(for_core, run.block, run.entry.defaults)
    return build_form(for_core, run.block, stock, problems, is_refused=is_refused)


def best_specs() -> dict[str, KeySpec]:
    """The fields of keep_best, which every optimizer has."""
    return {key: KeySpec(key, replace(OPTIONS[key], section=""), default) for key, default in BEST_DEFAULTS.items()}


def best_form(specs: Mapping[str, KeySpec], data: Mapping[str, Any]) -> Form:
    try:
        with silenced():
            problems: Sequence[Problem] = list(filter(None, [best_patches.obstacle_in(data)]))
    except ConfigError as error:
        problems = error.problems
    return build_form(specs, data["optimizer"], {}, problems, is_refused=bool(problems))


def auxiliary_specs(plugin: Plugin) -> dict[str, KeySpec]:
    """The fields that we add to the window of Muon's auxiliary Adam, which has ADAMW_ADV's keys."""
    defaults, specs = _auxiliary_defaults(), specs_of(plugin, registry.get("ADAMW_ADV"))
    offered = [key for key in specs if key in (*defaults, ITERATIVE)]
    return {key: replace(specs[key], default=defaults.get(key, False)) for key in offered}


def auxiliary_form(specs: Mapping[str, KeySpec], block: Mapping[str, Any]) -> Form:
    """The form for the auxiliary Adam's block. The main window reports the problems of the config as a whole."""
    return build_form(specs, block, _stock_settings(specs, block, _auxiliary_defaults()))


def _spec(plugin: Plugin, entry: Entry, key: str, name: str) -> KeySpec:
    option, default = fields.option_of(entry, name), entry.defaults.get(name, False)
    if name == "compile":
        option, default = replace(fields.as_switch(option), help=_COMPILE_HELP), True
    if key in moved_keys(plugin, entry):
        option = replace(option, help=f"{option.help} This switch is for OneTrainer's own {entry.name}.")
    if key == "orthogonal_gradient" and not plugin.has_worded_orthograd:
        option = fields.as_switch(option)
    if key == "state_precision" and can_take_over(entry):
        option = replace(option, help="How averages are kept. auto follows OneTrainer's own build.")
    if key == "k_warmup_steps":
        default = None  # follows the schedule's warm-up
    return KeySpec(name, option, default, is_worded=key == ROUNDING)


def _problems_of(run: Run) -> tuple[Sequence[Problem], bool]:
    """The problems of a run on our core, and whether they keep us from building it."""
    try:
        with silenced():
            objections, problems = run.objections(), run.config().resolution().problems
    except ConfigError as error:
        return error.problems, True
    return ([Problem(None, run.cannot_build(objections))], True) if objections else (problems, False)


def _auxiliary_defaults() -> Mapping[str, Any]:
    return auxiliary_part(registry.get("MUON_ADV").defaults)


def _stock_settings(
    specs: Mapping[str, KeySpec], block: Mapping[str, Any], defaults: Mapping[str, Any]
) -> dict[str, Any]:
    """The settings in `defaults` that have no field of ours. The block's keys for other optimizers must not count."""
    ours = {spec.setting for spec in specs.values()}
    return {name: block.get(name, default) for name, default in defaults.items() if name not in ours}
