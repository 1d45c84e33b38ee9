"""Reads and writes the keys of an entry that is taken over. `keys.TAKEOVER` says which entries those can be."""

from collections.abc import Mapping
from typing import Any

from stepforge.errors import ConfigError
from stepforge.notices import note
from stepforge.options import Option
from stepforge.registry import Entry
from stepforge.registry.library_choice import outside_core
from stepforge.trainer_files.onetrainer.block import compile_as_stored, is_blank, settings_from, with_compile_as_meant
from stepforge.trainer_files.onetrainer.keys import COMPILE, ROUNDING, SWITCH, TAKEOVER, UNSWITCHED, takeover_settings

SWITCH_OPTION = Option(
    "Run on stepforge",
    "Runs this optimizer on stepforge's core, with the same settings and backups.",
    name=SWITCH,
    type=bool,
)
# Keys that only choose a library's kernels or its rounding of state, or that never reach the library.
_LIBRARYS_OWN = ("block_wise", "foreach", "amsgrad")
# The values that OneTrainer's window starts with. The two sizes are CAME's.
USUAL_BACK_ENDS = {"fused": True, "min_8bit_size": 16384, "quant_block_size": 2048}


def switched(block: Mapping[str, Any], key: str = SWITCH) -> bool | None:
    """Read a key that is "on", "off" or "default" as True, False or None."""
    value = block.get(key)
    if value is None or str(value).strip().casefold() in ("", UNSWITCHED):
        return None
    try:
        return bool(SWITCH_OPTION.check(value))
    except ConfigError:
        raise ConfigError(f"{key} must be on, off or default, not {value!r}.") from None


def block_on_core(entry: Entry, settings: Mapping[str, Any]) -> dict[str, Any]:
    """The keys that the entry gains while it is taken over."""
    stored = {**settings, **compile_as_stored(entry, settings)}
    block = {
        key: stored[name] if key == COMPILE else entry.options[name].words_by_value.get(stored[name], stored[name])
        for key, name in takeover_settings(entry).items()
    }
    return block | ({ROUNDING: "on" if block[ROUNDING] else "off"} if ROUNDING in block else {})


def settings_on_core(entry: Entry, block: Mapping[str, Any]) -> dict[str, Any]:
    """As `settings_from`, for an entry that is taken over."""
    values, settings, gained = dict(block), TAKEOVER.settings_for(entry.name), takeover_settings(entry)
    rounds = settings.pop("stochastic_rounding")  # outside ROUND_TO_NEAREST, OneTrainer's own key is on by default
    bits = values.pop("optim_bits", None)
    if entry.name == "AdEMAMix" and bits == 8:
        settings["state_precision"] = "int8_sr"
    elif entry.name == "AdEMAMix":
        values.pop("min_8bit_size", None)  # OneTrainer's build also ignores it at 32 bits
    for key, name in gained.items():
        if not is_blank(key, value := values.pop(key, None)):
            settings[name] = value
    if ROUNDING in gained:
        choice = switched(block, ROUNDING)
        settings["stochastic_rounding"] = rounds if choice is None else choice
    if is_blank(COMPILE, block.get(COMPILE)):
        values.pop("compile", None)
    values = {key: value for key, value in values.items() if not _is_usual_back_end(entry, key, value)}
    idle = {key: values.pop(key) for key in _LIBRARYS_OWN if key in outside_core(entry) and key in values}
    if changed := [key for key, value in idle.items() if value and not entry.defaults[key]]:
        note(f"These are set, but do not apply to {entry.name} on stepforge's core: {', '.join(changed)}.")
    own = settings_from(entry, values)
    if entry.name == "SCHEDULE_FREE_SGD" and own.get("momentum") is None:
        own["momentum"] = 0.0
    return own | with_compile_as_meant(entry, settings)


def _is_usual_back_end(entry: Entry, key: str, value: Any) -> bool:
    return key in entry.backend_keys and key in USUAL_BACK_ENDS and value == USUAL_BACK_ENDS[key]
