"""What our part of OneTrainer's settings window shows for a config as it stands, with no widgets."""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from typing import Any, NamedTuple

from stepforge import registry
from stepforge.errors import ConfigError
from stepforge.notices import silenced
from stepforge.options import Option
from stepforge.options.auxiliary import NESTED, auxiliary_part
from stepforge.plugins.onetrainer import fields
from stepforge.plugins.onetrainer.attachment import Plugin
from stepforge.plugins.onetrainer.run import Run
from stepforge.registry import Entry
from stepforge.trainer_files.onetrainer.keys import ITERATIVE, ROUNDING, SWITCH, UNSWITCHED, can_take_over
from stepforge.trainer_files.onetrainer.takeover import SWITCH_OPTION

# With adv_optm 2.5, OneTrainer's own settings decide these.
_DECIDED_WHEN_NEWER = (ITERATIVE, "k_gradual_warmup", "spectral_scaling", "n_layers")
_ITS_ROUNDING = "stochastic_rounding"
_COMPILE_HELP = "Runs the step on generated kernels where they can be built, and otherwise eagerly."


class Field(NamedTuple):
    """One of the config's keys. `default` is what acts while it is blank."""

    option: Option
    default: Any
    is_worded: bool = False  # a switch that is stored as a word, so that it can be left unset

    @property
    def is_switch(self) -> bool:
        return self.option.type is bool and not self.option.words

    def meant(self, value: Any) -> Any:
        return self.option.check(self.default if value in (None, UNSWITCHED) else value)

    def shown(self, value: Any) -> str | bool:
        with suppress(ConfigError):
            value = self.meant(value)
        if self.is_switch:
            return value is True
        return self.option.words_by_value.get(value) or ("" if value is None else str(value))

    def stored(self, shown: str | bool) -> str | bool:
        """For the config's variable. Raises `ConfigError` for a bad value."""
        if self.is_worded:
            return "on" if shown else "off"
        if isinstance(shown, bool) or self.option.words or not shown.strip():
            return shown.strip() if isinstance(shown, str) else shown
        return str(self.option.check(shown.strip(), self.option.label))


class View(NamedTuple):
    active: set[str]
    remark: str = ""
    is_error: bool = False


def moved_keys(plugin: Plugin, entry: Entry) -> list[str]:
    """OneTrainer's own that our form draws, so that it can hide them while one of ours is in force."""
    return [_ITS_ROUNDING] if ROUNDING in plugin.our_keys(entry) and _ITS_ROUNDING in plugin.own_window(entry) else []


def fields_of(plugin: Plugin, entry: Entry) -> dict[str, Field]:
    """In the order of their sections, after the switch if the entry has one."""
    keys = {key: name for key, name in plugin.our_keys(entry).items() if key != NESTED}
    keys |= {key: key for key in moved_keys(plugin, entry)}
    if plugin.has_worded_orthograd:
        keys = {key: name for key, name in keys.items() if key not in _DECIDED_WHEN_NEWER}
    order = {name: place for place, name in enumerate(entry.options)}
    order[ITERATIVE] = order.get("orthogonal_gradient", 0)
    found = {} if entry.name in plugin.added else {SWITCH: Field(SWITCH_OPTION, plugin.builds_by_default(entry), True)}
    for key, name in sorted(keys.items(), key=lambda item: order[item[1]]):
        option, default = fields.option_of(entry, name), entry.defaults.get(name, False)
        if name == "compile":
            option, default = replace(fields.as_switch(option), help=_COMPILE_HELP), True
        if key in moved_keys(plugin, entry):
            option = replace(option, help=f"{option.help} This switch is for OneTrainer's own {entry.name}.")
        if key == "orthogonal_gradient" and not plugin.has_worded_orthograd:
            option = fields.as_switch(option)
        if key == "state_precision" and can_take_over(entry):
            option = replace(option, help="How averages are kept. auto follows OneTrainer's own build.")
        found[key] = Field(option, None if key == "k_warmup_steps" else default, key == ROUNDING)
    return found


def auxiliary_fields(plugin: Plugin) -> dict[str, Field]:
    own = _auxiliary_defaults()
    offered = fields_of(plugin, registry.get("ADAMW_ADV"))
    return {
        key: field._replace(default=own.get(key, False)) for key, field in offered.items() if key in (*own, ITERATIVE)
    }


def _auxiliary_defaults() -> Mapping[str, Any]:
    return auxiliary_part(registry.get("MUON_ADV").defaults)


def auxiliary_view(offered: Mapping[str, Field], block: Mapping[str, Any]) -> View:
    return View(_acting(offered, block, _auxiliary_defaults()))


def view_of(run: Run, offered: Mapping[str, Field]) -> View:
    theirs = moved_keys(run.plugin, run.entry)
    try:
        if not run.is_wanted:
            return View({SWITCH, *theirs})
    except ConfigError as error:
        return View({SWITCH, *theirs}, str(error), is_error=True)
    offered = {key: field for key, field in offered.items() if key not in theirs}
    active = _acting(offered, run.block, run.entry.defaults)
    try:
        with silenced():
            objections, advice = run.objections(), run.config().advice()
    except ConfigError as error:  # the field that it names stays, or it could not be mended
        return View(active | {key for key in offered if key in str(error)}, str(error), is_error=True)
    if objections:
        return View(active, run.cannot_build(objections), is_error=True)
    return View(active, " ".join(advice))


def _acting(offered: Mapping[str, Field], block: Mapping[str, Any], defaults: Mapping[str, Any]) -> set[str]:
    """The keys whose switches let them act. The block also has other optimizers' switches, which do not count."""
    settings = {name: block.get(name, default) for name, default in defaults.items()}
    for key, field in offered.items():
        with suppress(ConfigError):
            settings[field.option.name] = field.meant(block.get(key))
    return {key for key, field in offered.items() if field.option.is_active(settings)}
