"""Converts between an entry's settings and OneTrainer's `optimizer` block, which has the keys of all optimizers."""

from collections.abc import Mapping
from typing import Any

from stepforge import registry
from stepforge.config import OLD_NAMES, OptimizerConfig
from stepforge.notices import note, warn
from stepforge.options import OPTIONS
from stepforge.options.auxiliary import NESTED, auxiliary_part, flattened, nested
from stepforge.options.library import LIBRARY_OPTIONS
from stepforge.options.option import AUTO
from stepforge.registry import Entry
from stepforge.trainer_files.common.tables import table_at
from stepforge.trainer_files.common.trainer_file import warn_of_unknown
from stepforge.trainer_files.onetrainer.keys import (
    BLANKS,
    ITERATIVE,
    REPLACED,
    SWITCH_BLANKS,
    WORD_BLANKS,
    in_block,
    plugin_settings,
    stock_settings,
    their_name,
    unread_settings,
)

_KNOWN = {*BLANKS, *OPTIONS, *LIBRARY_OPTIONS, *OLD_NAMES, "use_muon_pp"}  # the last is a former key
# With adv_optm 2.5, OneTrainer has some of the plugin's keys itself, and other values for those that nobody has set.
_NEWER_BLANKS = {"orthogonal_gradient": "disabled", "centered_wd": 0.0, "centered_wd_mode": "full"}
_PLUGIN_BLANKS = WORD_BLANKS | SWITCH_BLANKS


def is_newer(block: Mapping[str, Any]) -> bool:
    """Whether the block is from a OneTrainer that has moved to adv_optm 2.5."""
    return bool(block.get("__version")) and isinstance(block.get("orthogonal_gradient"), str)


def with_newer_meanings(entry: Entry, settings: Mapping[str, Any]) -> dict[str, Any]:
    """Translate the settings whose meaning changed between adv_optm 2.2.3 and 2.5."""
    meant = dict(settings)
    if not meant.get("centered_wd"):
        meant.pop("centered_wd_mode", None)
    if meant.get("kourkoutas_beta") and "k_gradual_warmup" in entry.options:
        meant["k_gradual_warmup"] = True
    if "spectral_scaling" in entry.options:
        meant["spectral_scaling"] = meant.pop("spectral_normalization", False)
    if entry.name == "SIGNSGD_ADV":
        meant["auto_kappa_p"] = False
    return meant


def is_whole(entry: Entry, values: Mapping[str, Any]) -> bool:
    """Whether OneTrainer saved the block itself, which the blank keys of other optimizers show."""
    own = {*map(in_block, entry.options), *entry.aliases, *entry.backend_keys}
    return any(key in BLANKS and key not in own and is_blank(key, value) for key, value in values.items())


def settings_from(entry: Entry, values: Mapping[str, Any]) -> dict[str, Any]:
    """The entry's settings among all that OneTrainer stores."""
    values = {key: value for key, value in _without_switch_for_iterative(values).items() if key not in SWITCH_BLANKS}
    read_there = {"learning_rate", *stock_settings(entry), *plugin_settings(entry)}
    unread = unread_settings(entry) - (set() if entry.library else {"compile"})
    # A blank value counts as unset only in a block that OneTrainer has filled in itself.
    filled, offered = is_whole(entry, values), set(map(in_block, entry.options))
    settings, idle, backends, unknown = dict[str, Any](), list[str](), list[str](), list[str]()
    for key, value in values.items():
        name = entry.aliases.get(key, key)
        if name in offered and name not in unread and their_name(entry, name) not in unread:
            is_filler = filled and name not in read_there and is_blank(key, value)
            # The plugin saves its keys in every block. OneTrainer's own name for the same setting wins.
            shadowed = key == name and their_name(entry, name) != name and their_name(entry, name) in values
            if not (is_filler or shadowed or (value is None and key not in BLANKS)):
                settings[name] = value
        elif key not in _KNOWN:
            unknown.append(key)
        elif not _is_unset(key, value):
            (backends if key in entry.backend_keys else idle).append(key)
    warn_of_unknown(unknown, entry.name, entry.options)
    if NESTED in settings:
        own, unused = _auxiliary_settings(entry, table_at(settings, NESTED) if settings[NESTED] else {})
        settings, idle = flattened({**settings, NESTED: own}), idle + unused
    if idle or backends:
        keys = sorted(idle) + [f"{key} (another library's back end)" for key in sorted(backends)]
        note(f"These are set, but do not apply to {entry.name}: {', '.join(keys)}.")
    return with_compile_as_meant(entry, settings) if plugin_settings(entry) else settings


def _auxiliary_settings(entry: Entry, block: Mapping[str, Any]) -> tuple[dict[str, Any], list[str]]:
    """What the auxiliary AdamW takes from its block, and the changed keys that do not apply to it."""
    values, own = _without_switch_for_iterative(block), auxiliary_part(entry.defaults)
    window = registry.get("ADAMW_ADV").defaults  # OneTrainer's window fills the block from these
    others = [key for key in values if key not in (*own, "optimizer", "__version")]
    warn_of_unknown([key for key in others if key not in _KNOWN], NESTED, own)
    changed = [key for key in others if not _is_unset(key, values[key]) and values[key] != window.get(key)]
    return {key: values[key] for key in values if key in own}, [f"{NESTED}.{key}" for key in changed if key in _KNOWN]


def compile_as_stored(entry: Entry, settings: Mapping[str, Any]) -> dict[str, Any]:
    """`compile` as OneTrainer's switch and a back end.

    A switch cannot hold "auto". The switch of the *_ADV entries allows torch.compile, so for those "auto" is stored as
    the switch on with the "generated" back end.
    """
    is_unasked = entry.name in REPLACED and settings["compile"] == settings["compile_backend"] == AUTO
    backend = "generated" if is_unasked else settings["compile_backend"]
    return {"compile": bool(settings["compile"]), "compile_backend": backend}


def with_compile_as_meant(entry: Entry, settings: dict[str, Any]) -> dict[str, Any]:
    """Undo `compile_as_stored`. For an entry other than the *_ADV ones, a switch that is on means "auto"."""
    if settings.get("compile") is None or not OPTIONS["compile"].check(settings["compile"]):
        return settings
    if entry.name not in REPLACED:
        return settings | {"compile": AUTO}
    is_unasked = settings.get("compile_backend") == "generated"
    return settings | ({"compile": AUTO, "compile_backend": AUTO} if is_unasked else {})


def block_of(config: OptimizerConfig) -> dict[str, Any]:
    """The block that has OneTrainer run the config."""
    return block_with(config.entry, config.settings(), follows_warm_up="k_warmup_steps" not in config.to_dict())


def block_with(entry: Entry, flat: Mapping[str, Any], *, follows_warm_up: bool) -> dict[str, Any]:
    """The block for resolved settings. It has every key, since OneTrainer's window reads a missing one as off."""
    settings, plugin = nested(flat), plugin_settings(entry)
    block = {"optimizer": entry.name}
    settings |= compile_as_stored(entry, settings) if plugin else {}
    for name in (*stock_settings(entry), *plugin):
        words = entry.options[name].words_by_value if name in WORD_BLANKS else {}
        block[their_name(entry, name)] = words[settings[name]] if words else settings[name]
    extra: dict[str, Any] = {ITERATIVE: False} if plugin and "orthogonal_gradient" in block else {}
    if "k_warmup_steps" in block and follows_warm_up:
        extra["k_warmup_steps"] = None  # follows the schedule's warm-up
    if NESTED in block:
        extra[NESTED] = with_switch_for_iterative(settings[NESTED])
    return with_switch_for_iterative(block | extra)


def is_blank(key: str, value: Any) -> bool:
    """Whether the value is empty, or the one that OneTrainer stores for a key that was never set."""
    blank = BLANKS.get(key, _PLUGIN_BLANKS.get(key, False))
    return value is None or value in ({}, "") or str(value).casefold() == str(blank).casefold()


def _is_unset(key: str, value: Any) -> bool:
    return is_blank(key, value) or (key in _NEWER_BLANKS and value == _NEWER_BLANKS[key])


def with_switch_for_iterative(block: dict[str, Any]) -> dict[str, Any]:
    """Store iterative OrthoGrad as two switches, for a OneTrainer whose `orthogonal_gradient` is a switch."""
    return (
        {**block, "orthogonal_gradient": True, ITERATIVE: True}
        if block.get("orthogonal_gradient") == "iterative"
        else block
    )


def with_word_for_orthograd(block: dict[str, Any]) -> dict[str, Any]:
    """Store OrthoGrad's mode as a word, as a OneTrainer with adv_optm 2.5 does."""
    mode = block.get("orthogonal_gradient")
    if isinstance(mode, bool):
        mode = "flattened" if mode else "disabled"
    if mode == "flattened" and block.get(ITERATIVE):
        return {**block, "orthogonal_gradient": "iterative", ITERATIVE: False}
    return block if mode is None else {**block, "orthogonal_gradient": mode}


def _without_switch_for_iterative(block: Mapping[str, Any]) -> dict[str, Any]:
    values = dict(block)
    if not is_blank(ITERATIVE, values.pop(ITERATIVE, None)):
        if _is_unset("orthogonal_gradient", values.get("orthogonal_gradient")):
            warn(f"{ITERATIVE} has no effect while orthogonal_gradient is off.")
        else:
            values["orthogonal_gradient"] = "iterative"
    return values
