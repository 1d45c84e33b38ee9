"""What the plugin changes in OneTrainer's list of optimizers, its config and its table of defaults."""

from typing import Any

from stepforge import registry
from stepforge.notices import note
from stepforge.plugins.attaching.wrapping import Call, wrap
from stepforge.plugins.onetrainer import fields
from stepforge.plugins.onetrainer.attachment import Plugin, Seam
from stepforge.trainer_files.onetrainer.keys import ADDED, AUXILIARY_RATE, REPLACED
from stepforge.utils.commands import own_command

_ADDED_BY = f"which stepforge added; `{own_command('detach', 'onetrainer')}` removes it"


def add_entries(plugin: Plugin, module: Any) -> None:
    """Add our entries to OneTrainer's enum of optimizers."""
    enum = module.Optimizer
    plugin.names = tuple(enum.__members__)
    by_name, by_value, names = enum._member_map_, enum._value2member_map_, enum._member_names_
    if any(member.value != member.name for member in enum):
        raise ValueError("its members' values are no longer their names")
    for name in () if Seam.DEFAULTS in plugin.faults else plugin.added:  # the window crashes without defaults
        member: Any = object.__new__(enum)
        member._name_, member._value_, member._sort_order_ = name, name, len(enum)
        type.__setattr__(enum, name, member)
        by_name[name] = by_value[name] = member
        names.append(name)
    plugin.enum, describe = enum, enum.__repr__
    # This text appears in the KeyError of any table of OneTrainer's that lacks an added entry.
    enum.__repr__ = lambda self: f"<{self.name}, {_ADDED_BY}>" if self.name in plugin.added else describe(self)
    for name in (name for name in ADDED if plugin.entry(name) is None):
        note(f"OneTrainer now has a {name} of its own, so stepforge leaves that one to it.")


def allow_fused_back_pass(plugin: Plugin, module: Any) -> None:
    def supports(call: Call) -> Any:
        return call["self"].name in (*plugin.added, plugin.running) or call()

    wrap(module.Optimizer, "supports_fused_back_pass", "self", supports)


def log_step_size(plugin: Plugin, module: Any) -> None:
    """Have OneTrainer log d*lr for the added entries that find their own step size."""
    enum, is_adaptive = module.Optimizer, vars(module.Optimizer)["is_adaptive"].fget
    enum.is_adaptive = property(
        lambda self: registry.get(self.name).learning_rate_free if self.name in plugin.added else is_adaptive(self)
    )


def add_fields(plugin: Plugin, module: Any) -> None:
    """Add our settings to OneTrainer's optimizer config."""
    own = module.TrainOptimizerConfig.default_values()
    plugin.types, plugin.blanks = dict(own.types), {key: own.default_values[key] for key in own.nullables}
    added = fields.added(plugin)

    def default_values(call: Call) -> Any:
        config = call()
        for key, (kind, blank) in added.items():
            setattr(config, key, blank)
            config.types[key], config.nullables[key], config.default_values[key] = kind, blank is None, blank
        return config

    wrap(module.TrainOptimizerConfig, "default_values", "", default_values)


def add_defaults(plugin: Plugin, module: Any) -> None:
    """Add the window's defaults for our entries. If that fails, the entries are removed again."""
    added = [plugin.enum[name] for name in plugin.added] if plugin.enum else []
    try:
        windows = module.OPTIMIZER_DEFAULT_PARAMETERS
        plugin.windows = {member.name: dict(window) for member, window in windows.items()}
        windows.update({member: fields.window_of(plugin, registry.get(member.name)) for member in added})
    except Exception:
        for member in added:
            del plugin.enum._member_map_[member.name], plugin.enum._value2member_map_[member.name]
            plugin.enum._member_names_.remove(member.name)
        raise
    # An empty auxiliary rate means the main rate, which suits rescaled steps. A loaded config keeps its own value.
    for member, window in windows.items():
        if member.name in REPLACED and AUXILIARY_RATE in window and window.get("rms_rescaling"):
            window[AUXILIARY_RATE] = None
    if unknown := plugin.unknown_settings():
        note(unknown)
