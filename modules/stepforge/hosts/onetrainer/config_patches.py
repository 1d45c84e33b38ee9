"""What the plugin changes in OneTrainer's list of optimizers, its config and its table of defaults."""

from collections.abc import Mapping
from typing import Any

from stepforge import registry
from stepforge.errors import ConfigError, nearest
from stepforge.hosts.onetrainer import fields
from stepforge.hosts.onetrainer.block import is_blank
from stepforge.hosts.onetrainer.host import Host, Seam
from stepforge.hosts.onetrainer.keys import ADDED, STOCK, SWITCH
from stepforge.hosts.onetrainer.wrapping import Call, wrap
from stepforge.notices import note


def add_entries(host: Host, module: Any) -> None:
    enum = module.Optimizer
    host.names = tuple(enum.__members__)
    by_name, by_value, names = enum._member_map_, enum._value2member_map_, enum._member_names_
    if any(member.value != member.name for member in enum):
        raise ValueError("its members' values are no longer their names")
    for name in host.added:
        member: Any = object.__new__(enum)
        member._name_, member._value_, member._sort_order_ = name, name, len(enum)
        type.__setattr__(enum, name, member)
        by_name[name] = by_value[name] = member
        names.append(name)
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


def follow_loading(host: Host, module: Any) -> None:
    def from_dict(call: Call) -> Any:
        config, data = call["self"], call["data"]
        block = data.get("optimizer") if isinstance(data, Mapping) else None
        if not (isinstance(block, Mapping) and isinstance(block.get("optimizer"), str)):
            return call()
        names = {name.casefold(): name for name in (*host.names, *host.added)}
        entry = host.entry(names.get(block["optimizer"].casefold(), ""))
        try:
            if entry is not None and Seam.DEFAULTS not in host.faults:
                remembered = {name: each.to_dict() for name, each in config.optimizer_defaults.items()}
                call.arguments["data"] = fields.with_both_blocks(
                    host, data, entry, config.optimizer.to_dict(), remembered
                )
        except (AttributeError, KeyError, TypeError) as error:
            note(f"stepforge leaves this config's optimizer settings as OneTrainer reads them: {error!r}.")
        loaded = call()
        member = getattr(getattr(config, "optimizer", None), "optimizer", None)
        _note_what_was_lost(host, call["data"]["optimizer"], getattr(member, "name", ""))
        return loaded

    wrap(module.TrainConfig, "from_dict", "self data", from_dict)


def _note_what_was_lost(host: Host, block: Mapping[str, Any], loaded: str) -> None:
    """OneTrainer goes on with what it could read. Raising here would have its window drop the whole config.

    An optimizer that it has dropped is its own affair, unless we were to run it.
    """
    name, entry, lost = block["optimizer"], host.entry(loaded), None
    if name != loaded and name in host.added:
        lost = f"names {name}, which stepforge cannot add here: {host.faults.get(Seam.ENTRIES)}"
    elif name != loaded and (name not in STOCK or host.takes_all or not is_blank(SWITCH, block.get(SWITCH))):
        lost = f"names {name!r}, which OneTrainer does not have. {nearest(name, [*host.names, *host.added])}"
    elif entry is not None and Seam.SETTINGS in host.faults:
        keys = [key for key in fields.chosen(host, entry, block) if key not in host.blanks]
        keys += [SWITCH] * (not is_blank(SWITCH, block.get(SWITCH)))
        lost = f"sets {', '.join(keys)}, which cannot be kept: {host.faults[Seam.SETTINGS]}" if keys else None
    if lost:
        message = f"A config that was loaded {lost}{'' if lost.endswith('?') else '.'}"
        if {Seam.RUN_START, Seam.MODEL_SETUP, Seam.FACTORY} <= host.faults.keys():  # nothing could refuse the run
            raise ConfigError(message)
        host.unmet = (loaded, message)
        note(message)


def add_defaults(host: Host, module: Any) -> None:
    windows = module.OPTIMIZER_DEFAULT_PARAMETERS
    host.windows = {member.name: dict(window) for member, window in windows.items()}
    members = type(next(iter(windows))).__members__
    for name in (name for name in host.added if name in members):
        windows[members[name]] = fields.window_of(host, registry.get(name))
    if unknown := host.unknown_settings():
        note(unknown)
