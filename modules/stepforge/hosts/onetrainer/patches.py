"""What the plugin changes in each of OneTrainer's modules. If one is not as expected, the program stops."""

import functools
import inspect
from collections.abc import Callable, Mapping, Sequence
from importlib import import_module
from pathlib import Path
from typing import Any

from stepforge import registry
from stepforge.hosts.onetrainer import fields
from stepforge.hosts.onetrainer.keys import ADDED, ITERATIVE, REPLACED, stock_settings, their_name

Patch = Callable[[Any], None]
_DEFAULTS_MODULE = "modules.util.optimizer_util"


def for_folders(folders: Sequence[str]) -> dict[str, Patch]:
    """The patches, if one of these `modules` folders is OneTrainer's. Other programs have that name too."""
    for folder in map(Path, folders):
        if (folder / "trainer" / "GenericTrainer.py").is_file() or (folder / "util/config/TrainConfig.py").is_file():
            for name in _PATCHES:
                if not folder.parent.joinpath(*name.split(".")).with_suffix(".py").is_file():
                    raise _unexpected(name, "it is missing")
            return {name: functools.partial(_apply, patch) for name, patch in _PATCHES.items()}
    return {}


def _unexpected(module: str, cause: object) -> SystemExit:
    return SystemExit(
        f"stepforge: this OneTrainer is not as the plugin expects, so it was stopped. {module}: {cause}. "
        "Upgrade stepforge, or run `stepforge onetrainer disable` to use OneTrainer without it."
    )


def _apply(patch: Patch, module: Any) -> None:
    try:
        patch(module)
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        raise _unexpected(module.__name__, f"{type(error).__name__}: {error}") from error


def _wrap(owner: Any, name: str, parameters: str, wrapper: Callable[..., Any]) -> None:
    """Have `wrapper(stock, *arguments)` called instead, if the function takes just the parameters that are named."""
    stock = getattr(owner, name)
    signature = inspect.signature(stock)
    if list(signature.parameters) != parameters.split():
        raise TypeError(f"{name} takes {', '.join(signature.parameters)}")

    @functools.wraps(stock)
    def patched(*args: Any, **kwargs: Any) -> Any:
        bound = signature.bind(*args, **kwargs)
        bound.apply_defaults()
        return wrapper(stock, *bound.args)

    is_static = isinstance(inspect.getattr_static(owner, name), staticmethod)
    setattr(owner, name, staticmethod(patched) if is_static else patched)


def _add_entries(module: Any) -> None:
    enum = module.Optimizer
    if missing := set(REPLACED) - enum.__members__.keys():
        raise ValueError(f"it has no {', '.join(sorted(missing))}")
    for name in ADDED:
        if name in enum.__members__:
            raise ValueError(f"it has an optimizer {name} of its own")
        member: Any = object.__new__(enum)
        member._name_, member._value_, member._sort_order_ = name, name, len(enum)
        type.__setattr__(enum, name, member)
        enum._member_map_[name] = enum._value2member_map_[name] = member
        enum._member_names_.append(name)
    _wrap(enum, "supports_fused_back_pass", "self", lambda stock, self: self.name in ADDED or stock(self))
    is_adaptive = vars(enum)["is_adaptive"].fget
    enum.is_adaptive = property(
        lambda self: registry.get(self.name).learning_rate_free if self.name in ADDED else is_adaptive(self)
    )


def _add_fields(module: Any) -> None:
    def default_values(stock: Callable[[], Any]) -> Any:
        config = stock()
        for key, (kind, blank) in fields.added().items():
            if key not in config.types:
                setattr(config, key, blank)
                config.types[key], config.nullables[key], config.default_values[key] = kind, blank is None, blank
        return config

    def from_dict(stock: Callable[..., Any], config: Any, data: Mapping[str, Any], migrate: bool) -> Any:
        remembered = {name: each.to_dict() for name, each in config.optimizer_defaults.items()}
        defaults = import_module(_DEFAULTS_MODULE).OPTIMIZER_DEFAULT_PARAMETERS
        windows = {member.name: defaults.get(member, {}) for member in module.Optimizer}
        merged = fields.with_both_blocks(data, config.optimizer.to_dict(), remembered, windows)
        return stock(config, merged, migrate)

    _wrap(module.TrainOptimizerConfig, "default_values", "", default_values)
    _wrap(module.TrainConfig, "from_dict", "self data migrate", from_dict)


def _add_defaults(module: Any) -> None:
    windows = module.OPTIMIZER_DEFAULT_PARAMETERS
    for entry in map(registry.get, (*REPLACED, *ADDED)):
        window = windows.setdefault(module.Optimizer[entry.name], {})
        if unknown := window.keys() - {their_name(entry, name) for name in stock_settings(entry)}:
            raise ValueError(f"its {entry.name} has settings that stepforge would ignore: {', '.join(sorted(unknown))}")
        window.update(fields.added_defaults(entry))


def _replace_factory(module: Any) -> None:
    from stepforge.hosts.onetrainer import factory

    split = module.split_parameters_for_muon
    parameters = "parameter_group_collection state_dict config layer_key_fn"
    _wrap(module, "create_optimizer", parameters, functools.partial(factory.create_optimizer, split))
    parameters = """config optimizer learning_rate_scheduler warmup_steps num_cycles min_factor num_epochs batch_size
    approximate_epoch_length gradient_accumulation_steps global_step"""
    _wrap(module, "create_lr_scheduler", parameters, factory.create_lr_scheduler)


def _extend_window(module: Any) -> None:
    def build(stock: Callable[..., Any], view: Any, master: Any, controller: Any, state: Any, *callbacks: Any) -> None:
        selected = controller.config.optimizer.optimizer
        windows = module.OPTIMIZER_DEFAULT_PARAMETERS
        whole = windows[selected]
        ours = fields.added_defaults(registry.get(selected.name)) if selected.name in (*REPLACED, *ADDED) else {}
        windows[selected] = theirs = {key: value for key, value in whole.items() if key not in ours}
        try:
            stock(view, master, controller, state, *callbacks)
        finally:
            windows[selected] = whole
        if ours:
            fields.draw(view.components, master, state, registry.get(selected.name), ours, len(theirs), callbacks[0])

    parameters = "self master controller optimizer_ui_state update_user_pref_cb open_muon_adam_cb"
    _wrap(module.BaseOptimizerParamsWindowView, "build_dynamic_content", parameters, build)


def _extend_auxiliary_window(module: Any) -> None:
    def build(stock: Callable[..., Any], view: Any, master: Any, controller: Any, state: Any) -> None:
        stock(view, master, controller, state)
        if controller.parent_optimizer_type.name in REPLACED:
            adamw, auxiliary = registry.get("ADAMW_ADV"), registry.get("MUON_ADV").defaults["muon_adam_config"]
            keys = [key for key in fields.added_defaults(adamw) if key in auxiliary or key == ITERATIVE]
            fields.draw(view.components, master, state, adamw, keys, len(controller.get_adam_params_def()), None)

    _wrap(module.BaseMuonAdamWindowView, "build_content", "self master controller ui_state", build)


_PATCHES: dict[str, Patch] = {
    "modules.util.enum.Optimizer": _add_entries,
    "modules.util.config.TrainConfig": _add_fields,
    _DEFAULTS_MODULE: _add_defaults,
    "modules.util.create": _replace_factory,
    "modules.ui.BaseOptimizerParamsWindowView": _extend_window,
    "modules.ui.BaseMuonAdamWindowView": _extend_auxiliary_window,
}
