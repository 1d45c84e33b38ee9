"""What the plugin changes in OneTrainer's list of optimizers, its config and its table of defaults."""

from typing import Any

from stepforge import registry
from stepforge.hosts.attaching.wrapping import Call, wrap
from stepforge.hosts.onetrainer import fields
from stepforge.hosts.onetrainer.host import Host, Seam
from stepforge.hosts.onetrainer.keys import ADDED, AUXILIARY_RATE, REPLACED
from stepforge.notices import note

_ADDED_BY = "which stepforge added; `stepforge onetrainer disable` removes it"


def add_entries(host: Host, module: Any) -> None:
    enum = module.Optimizer
    host.names = tuple(enum.__members__)
    by_name, by_value, names = enum._member_map_, enum._value2member_map_, enum._member_names_
    if any(member.value != member.name for member in enum):
        raise ValueError("its members' values are no longer their names")
    for name in () if Seam.DEFAULTS in host.faults else host.added:  # without defaults, one would crash its window
        member: Any = object.__new__(enum)
        member._name_, member._value_, member._sort_order_ = name, name, len(enum)
        type.__setattr__(enum, name, member)
        by_name[name] = by_value[name] = member
        names.append(name)
    host.enum, describe = enum, enum.__repr__
    # A table of OneTrainer's that lacks one of them shows this in its KeyError.
    enum.__repr__ = lambda self: f"<{self.name}, {_ADDED_BY}>" if self.name in host.added else describe(self)
    for name in (name for name in ADDED if host.entry(name) is None):
        note(f"OneTrainer now has a {name} of its own, so stepforge leaves that one to it.")


def allow_fused_back_pass(host: Host, module: Any) -> None:
    def supports(call: Call) -> Any:
        return call["self"].name in (*host.added, host.running) or call()

    wrap(module.Optimizer, "supports_fused_back_pass", "self", supports)


def log_step_size(host: Host, module: Any) -> None:
    enum, is_adaptive = module.Optimizer, vars(module.Optimizer)["is_adaptive"].fget
    enum.is_adaptive = property(
        lambda self: registry.get(self.name).learning_rate_free if self.name in host.added else is_adaptive(self)
    )


def add_fields(host: Host, module: Any) -> None:
    own = module.TrainOptimizerConfig.default_values()
    host.types, host.blanks = dict(own.types), {key: own.default_values[key] for key in own.nullables}
    added = fields.added(host)

    def default_values(call: Call) -> Any:
        config = call()
        for key, (kind, blank) in added.items():
            setattr(config, key, blank)
            config.types[key], config.nullables[key], config.default_values[key] = kind, blank is None, blank
        return config

    wrap(module.TrainOptimizerConfig, "default_values", "", default_values)


def add_defaults(host: Host, module: Any) -> None:
    added = [host.enum[name] for name in host.added] if host.enum else []
    try:
        windows = module.OPTIMIZER_DEFAULT_PARAMETERS
        host.windows = {member.name: dict(window) for member, window in windows.items()}
        windows.update({member: fields.window_of(host, registry.get(member.name)) for member in added})
    except Exception:
        for member in added:
            del host.enum._member_map_[member.name], host.enum._value2member_map_[member.name]
            host.enum._member_names_.remove(member.name)
        raise
    # Empty, it is the main rate, which suits their rescaled steps. A config that is loaded keeps its own value.
    for member, window in windows.items():
        if member.name in REPLACED and AUXILIARY_RATE in window and window.get("rms_rescaling"):
            window[AUXILIARY_RATE] = None
    if unknown := host.unknown_settings():
        note(unknown)
