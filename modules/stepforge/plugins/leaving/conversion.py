"""Converts a whole state dict for the class that was taken over, and says what is lost."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch

from stepforge import registry
from stepforge.core.checkpoint import newer_keys
from stepforge.core.checkpoint.format import LOCAL, SAVED_BASE_RATE
from stepforge.core.config_edits import outer_settings, remembered_class
from stepforge.core.trackers.averages import SET_ASIDE
from stepforge.errors import ConfigError, StateError
from stepforge.interop.checkpoint_format import Export, Values, present
from stepforge.interop.stock_classes import STOCK_CLASSES, StockClass, classes_for
from stepforge.interop.torch_optim import added_by_adam
from stepforge.options.defaults import EXECUTION_DEFAULTS, NEW_DEFAULTS
from stepforge.plugins.leaving.exporting import Stepped, decoded, does_without, exported
from stepforge.plugins.leaving.places import AFRESH, SHARDED
from stepforge.registry.declaration import Declaration
from stepforge.stages.additions import WEIGHT_AVERAGE

_WRAPPERS = {"trac_scale": "trac", "lookahead_in_use": "lookahead"}  # by the key that each adds to a group
_OF_WRAPPERS = ("trac_scale", "trac_variances", "trac_gains", "lookahead_in_use")
# The libraries keep these under other names or outside their groups, or they change no update.
_NOT_LOST = {"lr", "betas", "beta3", "eps2", "min_8bit_size", "noise_seed", "ema_warmup", *LOCAL} - {"offload_state"}
_FROM_THE_AVERAGE = (
    "The state was saved while the model held the average of ema_decay. The run goes on from that average, which lags "
    "behind the training weights, and those are dropped."
)


class Conversion(NamedTuple):
    path: str  # of the class that it was written for
    is_assumed: bool  # neither the user nor the checkpoint has named that class
    lost: list[str]


def algorithm_of(saved: Values) -> str:
    """The name of our class that saved a state dict."""
    return str(saved["param_groups"][0].get("stepforge_algorithm")).partition(" ")[0]


def class_for(saved: Values, preferred: Sequence[str] = ()) -> tuple[str, bool]:
    """The path of the class to write for, and whether it is only assumed. A trainer may have `preferred` classes."""
    if not (fitting := classes_for(algorithm := algorithm_of(saved))):
        raise StateError(f"It is from stepforge's {algorithm}, which no library's class continues. {AFRESH}")
    recorded, _ = remembered_class(newer_keys.unpacked(saved["param_groups"][0], {}))
    return recorded or next(each for each in (*preferred, *fitting) if each in fitting), not recorded


def convert_state(saved: dict[str, Any], chosen: str | None = None, preferred: Sequence[str] = ()) -> Conversion:
    """Convert in place, so that each tensor's memory is freed as its successor is made."""
    path, is_assumed = class_for(saved, preferred)
    path, is_assumed = chosen or path, is_assumed and not chosen
    if path not in (fitting := classes_for(algorithm := algorithm_of(saved))):  # or a preset has run in its place
        cure = f"For a trainer that builds one of these, name it with --for: {', '.join(fitting)}."
        raise StateError(f"It is from {algorithm}, which {path} does not continue. {cure}")
    kinds = {type(value) for state in saved["state"].values() if isinstance(state, dict) for value in state.values()}
    is_cut_up = any(hasattr(kind, "full_tensor") for kind in kinds)
    if is_cut_up or not all("stepforge_shapes" in group for group in saved["param_groups"]):
        raise StateError(SHARDED)
    try:
        return Conversion(path, is_assumed, _rewrite(saved, path, {}, decodes=True))
    except (StateError, ConfigError):
        raise
    except (KeyError, TypeError, ValueError, AttributeError) as error:
        raise StateError(f"Its optimizer's state is damaged: {error!r}.") from None


def is_plain_for(saved: Values, path: str) -> bool:
    """Whether the class keeps just what this state holds, so that it has nothing to decode and nothing to lose."""
    stock, groups = STOCK_CLASSES[path], saved["param_groups"]
    allowed = {"step", *stock.format.state_keys.split()}
    states = [state for group in groups for key in group["params"] if (state := saved["state"].get(key))]
    is_plain = all({"step", "exp_avg"} <= state.keys() <= allowed for state in states)
    return stock.reads_ours and is_plain and not _is_regrouped(groups)


def as_it_is(saved: Values, path: str, arguments: Values) -> tuple[dict[str, Any], list[str]]:
    """A state dict that `is_plain_for` the class, with the same tensors and without our labels, and what is lost."""
    copy = {**saved, "state": dict(saved["state"])}
    return copy, _rewrite(copy, path, arguments, decodes=False)


def _is_regrouped(groups: Sequence[Values]) -> bool:
    return len(groups) > 1 and bool(outer_settings(newer_keys.unpacked(groups[0], {})).get("wd_ban_list"))


def _rewrite(saved: dict[str, Any], path: str, built_with: Values, *, decodes: bool) -> list[str]:
    stock, declaration = STOCK_CLASSES[path], registry.DECLARATIONS[algorithm_of(saved)]
    states, groups, lost = saved["state"], [], list[str]()
    if _is_regrouped(saved["param_groups"]):
        raise StateError(f"wd_ban_list has split the trainer's groups, and {path} has no such list. {AFRESH}")
    recorded, given = remembered_class(newer_keys.unpacked(saved["param_groups"][0], {}))
    for packed in saved["param_groups"]:
        bare = {key: value for key, value in packed.items() if key not in _OF_WRAPPERS}
        group = {**_neutral(declaration), **newer_keys.unpacked(bare, {})}
        arguments = {**stock.arguments, **present(group, "min_8bit_size"), **(given if recorded == path else {})}
        arguments |= {key: built_with[key] for key in stock.arguments if key in built_with}
        if path.endswith("8bit"):  # bitsandbytes' 8-bit Adams are called with optim_bits=32
            arguments["optim_bits"] = 8
        held = [state for key in group["params"] if (state := states.get(key))]
        remarks = list(_remarks(path, stock, group, held))
        unstepped = [key for key in group["params"] if "step" not in (states.get(key) or {})]
        del held  # or it would keep our state in memory
        stepped = decoded(declaration.name, bare, states) if decodes else _plain(group, states)
        settings, _, shares_count = exported(stock.format, Export(group, arguments), stepped, states)
        for key in unstepped:
            states.pop(key, None)
        dropped = [name for key, name in _WRAPPERS.items() if key in packed]
        if dropped := [*_dropped(declaration, group, settings, stock, arguments), *dropped]:
            lost.append(does_without(path, dropped))
        lost += remarks + [f"{path} counts steps by group, so each takes its highest count."] * shares_count
        groups.append({**{key: bare[key] for key in bare if _is_trainers(declaration, key)}, **settings})
    saved["param_groups"] = groups
    return list(dict.fromkeys(lost))


def _plain(group: Values, states: Values) -> Stepped:
    for key in group["params"]:
        if state := states.get(key):
            yield key, tuple(state["exp_avg"].shape), {**state, "step": int(state["step"])}


def _neutral(declaration: Declaration) -> dict[str, Any]:
    """The settings at which our class steps as the library's does. A checkpoint may leave those out."""
    defaults = {**EXECUTION_DEFAULTS, **declaration.defaults}
    return defaults | {name: False for name in NEW_DEFAULTS if name in defaults}


def _is_trainers(declaration: Declaration, key: Any) -> bool:
    """Whether a key of a saved group stays as it is. The rate does, as it marks the place in the schedule."""
    is_label = str(key).startswith("stepforge_") or key in (SAVED_BASE_RATE, "param_names")
    return key == "lr" or not (is_label or key in _neutral(declaration))


def _dropped(
    declaration: Declaration, group: Values, settings: Values, stock: StockClass, arguments: Values
) -> Iterator[str]:
    """The settings that were in use, and that the class does not have."""
    carried = {*_NOT_LOST, *settings, "stochastic_rounding", "state_precision", *["kahan_sum"] * stock.compensates}
    for key, neutral in _neutral(declaration).items():
        option = declaration.option_for(key)
        if key not in carried and group[key] != neutral and (option is None or option.is_active(group)):
            yield key
    if group.get("state_precision") in ("int8_sr", "factored") and arguments.get("optim_bits") != 8:
        yield "state_precision"
    yield from (name for name in ("orthograd", "no_schedule") if outer_settings(group).get(name))


def _remarks(path: str, stock: StockClass, group: Values, held: Sequence[Values]) -> Iterator[str]:
    is_current = not added_by_adam(group, {})
    if is_current and any(SET_ASIDE in state and WEIGHT_AVERAGE.name in state for state in held):
        yield _FROM_THE_AVERAGE
    # A checkpoint does not hold the weights' type, but state that follows it shows that they are wide.
    follows = {state[key].dtype for state in held for key in ("exp_avg", "z") if key in state}
    is_wide = group.get("state_precision", "auto") == "auto" and follows and follows <= {torch.float32, torch.float64}
    if group["stochastic_rounding"] and held and not (is_wide or stock.compensates):
        yield f"If the weights are in 16 bits, {path} rounds them to nearest, which loses most small updates."
