"""Edits a config of OneTrainer (commit 23df383).

OneTrainer's command line reads the `optimizer` block and its window reads `optimizer_defaults[NAME]`, so an edit goes
into both.
"""

from collections.abc import Mapping
from typing import Any

from stepforge.config import OLD_NAMES
from stepforge.errors import ConfigError
from stepforge.notices import note
from stepforge.options import OPTIONS
from stepforge.options.auxiliary import AUXILIARY, AUXILIARY_OPTIONS, as_written
from stepforge.options.best import BEST_DEFAULTS
from stepforge.registry import Entry
from stepforge.registry.library_choice import USE_LIBRARY, outside_core
from stepforge.trainer_files.common.tables import table_at
from stepforge.trainer_files.common.trainer_file import RATE, Request, defaults_of
from stepforge.trainer_files.onetrainer.block import (
    block_with,
    compile_as_stored,
    is_blank,
    is_newer,
    is_whole,
    with_compile_as_meant,
    with_word_for_orthograd,
)
from stepforge.trainer_files.onetrainer.keys import (
    ADDED,
    AUXILIARY_RATE,
    BLANKS,
    COMPILE,
    CONFIG_VERSION,
    ITERATIVE,
    REPLACED,
    ROUND_TO_NEAREST,
    ROUNDING,
    SWITCH,
    SWITCH_BLANKS,
    WARM_UP,
    WORD_BLANKS,
    can_take_over,
    in_block,
    is_absent,
    needs_plain_kernels,
    plugin_settings,
    stock_settings,
    takeover_settings,
    their_name,
)
from stepforge.trainer_files.onetrainer.reader import FLAT, REMEMBERED, OneTrainerReader, key_for
from stepforge.trainer_files.onetrainer.takeover import block_on_core

_AUXILIARY_SHARE = 1 / 16  # of Muon's rate, as `following_share` gives it for matrices with 1,024 columns
_FOLLOW_PLUGIN = ("compile", "stochastic_rounding", "state_precision", "factor_matrices_only")


class OneTrainerFile(OneTrainerReader):
    def edit(self, request: Request) -> list[str]:
        if AUXILIARY_RATE not in request.changed and self._block().get(AUXILIARY_RATE) is None:
            self.derived.add(AUXILIARY_RATE)  # an empty auxiliary rate follows the main one
        return super().edit(request)

    def edit_optimizer(self, request: Request) -> list[str]:
        entry, settings = request.entry, request.settings
        if is_absent(entry):
            raise ConfigError(f"OneTrainer has no optimizer {entry.name}.")
        switch = self._new_switch(request)
        is_on_core = self._is_taken_over(entry) if switch is None else switch == "on"
        gained = takeover_settings(entry) if is_on_core else {}
        # A new takeover gets only the changed keys, since the other values describe OneTrainer's own build.
        whole = self._whole_block(request, [key for key in gained if switch != "on" or gained[key] in request.changed])
        if "compile" in gained.values() or plugin_settings(entry):
            self._explain_compile(request)
        placed = {*stock_settings(entry), *self._plugin_settings(entry), *gained.values(), *BEST_DEFAULTS}
        unwritten = {RATE, USE_LIBRARY, *BEST_DEFAULTS.keys() - whole.keys()}
        wanted = [name for name in settings if name in request.changed and name not in unwritten]
        edits = [name for name in wanted if _has_place(entry, name, placed)]
        left_out = [name for name in wanted if name not in edits]
        if "warmup_steps" in left_out and settings["warmup_steps"] != 1:  # 1 would mean the whole run
            left_out.remove("warmup_steps")
            if "warmup_steps" in request.required:
                self.data[WARM_UP] = settings["warmup_steps"]
        if edits or switch == "off":
            self._edit_blocks(request, whole, edits, switch)
        lacking = {name: off for name, off in self._lacking(entry).items() if name in request.required}
        runs = defaults_of(entry) | lacking
        left_out = [name for name in left_out if not request.is_switch or settings[name] != runs[name]]
        self._explain_edit(request, edits, left_out)
        return left_out + [USE_LIBRARY] * (request.wants_library is bool(gained))

    def _new_switch(self, request: Request) -> str | None:
        """The value that `use_stepforge` must get, if the request needs the other build. A warning says so."""
        entry = request.entry
        needs = self._needing_takeover(request)
        if not (needs or (_asks_for_library(request) and self._is_taken_over(entry) and self._switch(entry) is None)):
            return None
        self.derived |= {*_FOLLOW_PLUGIN, *outside_core(entry)} - set(request.changed)
        self.warnings.append(self._about_switch(entry, needs))
        return "on" if needs else "off"

    def _whole_block(self, request: Request, takeover_keys: list[str]) -> dict[str, Any]:
        """The block that runs the request, with those of a takeover's keys. Edits are copied from it."""
        entry, settings = request.entry, request.settings
        follows = "k_warmup_steps" not in request.required or "k_warmup_steps" not in request.changed
        typed = {name: value if value is None else entry.options[name].check(value) for name, value in settings.items()}
        whole = block_with(entry, typed, follows_warm_up=follows)
        whole |= {name: typed[name] for name in BEST_DEFAULTS if name in request.required}
        if takeover_keys:
            whole |= {key: value for key, value in block_on_core(entry, settings).items() if key in takeover_keys}
        if entry.name in ROUND_TO_NEAREST:
            whole = self._with_rounding(request, whole)
        if AUXILIARY_RATE in request.changed and settings[AUXILIARY_RATE] is None:
            whole[AUXILIARY_RATE] = self._following_rate(settings)
        return whole

    def _explain_edit(self, request: Request, edits: list[str], left_out: list[str]) -> None:
        """Tell the user which of OneTrainer's defaults stay, and what needs the plugin."""
        entry, settings, usual = request.entry, request.settings, defaults_of(request.entry)
        stay = [name for name in self._window_defaults(entry, settings) if name not in request.required]
        if entry.name in REPLACED and stay:
            better = " ".join(f"{name}={'null' if usual[name] is None else usual[name]}" for name in stay)
            note(f"The file keeps OneTrainer's default for {' and '.join(stay)}. For stepforge's, add {better}.")
        if self.is_attached:
            return
        if names := _needing_plugin(request, [name for name in edits if settings[name] != usual[name]]):
            self.warnings.append(f"These work only after {self.attach_command}: {', '.join(map(as_written, names))}.")
        if self._awaits_switch(entry) and {*left_out} & {*takeover_settings(entry).values()}:
            note(f"stepforge's {entry.name} has more settings. To write them, run {self.attach_command} first.")

    def _awaits_switch(self, entry: Entry) -> bool:
        """Whether the entry could be taken over, and neither `use_stepforge` nor `attach --all` has decided that."""
        return can_take_over(entry) and self._switch(entry) is None and not self.takes_all

    def _needing_takeover(self, request: Request) -> list[str]:
        """The requested settings that only our core has, for which `use_stepforge` is to be switched on."""
        entry, settings = request.entry, request.settings
        if not self._awaits_switch(entry) or _asks_for_library(request):
            return []
        if not self.is_attached:  # OneTrainer would ignore the switch, which is harmless only for diagnostics
            return ["diagnostics"] if "diagnostics" in request.changed and settings["diagnostics"] else []
        own = defaults_of(entry) | self._lacking(entry)
        asked = {*request.required} | (
            {"stochastic_rounding"} if request.keeps_small_updates and self.trains_16_bits else set()
        )
        gained = (name for name in takeover_settings(entry).values() if name not in stock_settings(entry))
        return [
            name
            for name in gained
            if name in asked and name in request.changed and settings[name] and settings[name] != own[name]
        ]

    def _about_switch(self, entry: Entry, needs: list[str]) -> str:
        if not needs:
            return f"{SWITCH} is now off, so that OneTrainer builds {entry.name} from its library."
        return (
            f"{needs[0]} needs stepforge's {entry.name}, so {SWITCH} is now on. "
            + f"That works only after {self.attach_command}. " * (not self.is_attached)
            + f"Unless set, these then have the plugin's values: {', '.join(_FOLLOW_PLUGIN)}."
        )

    def _with_rounding(self, request: Request, whole: dict[str, Any]) -> dict[str, Any]:
        """Store a chosen rounding in our key as well as OneTrainer's, since either build may run the file."""
        name, others = "stochastic_rounding", {key: value for key, value in whole.items() if key != ROUNDING}
        if name not in request.required or name not in request.changed or self._switch(request.entry) is False:
            return others
        if request.settings[name] and ROUNDING not in (*whole, *self._block(), *self._saved(request.entry)):
            return others
        return others | {ROUNDING: "on" if request.settings[name] else "off"}

    def _following_rate(self, settings: Mapping[str, Any]) -> float | None:
        """The auxiliary rate that follows Muon's. It is None if OneTrainer's empty value does that by itself."""
        rates, rescales = self.rates(), settings.get("rms_rescaling")
        if rescales and rates.scale == 1 and rates.own is None:
            return None
        is_spectral = settings.get("spectral_normalization") or settings.get("spectral_scaling")
        is_normalised = (settings.get("normuon_variant") or "beta2" in settings) and not is_spectral
        rate = float(f"{settings[RATE] * (1 if rescales or is_normalised else _AUXILIARY_SHARE):.3g}")
        self.derived.add(AUXILIARY_RATE)
        self.warnings.append(
            f"In this file {AUXILIARY_RATE} cannot follow Muon's rate, so it is {rate:g}. Change both together."
        )
        return rate

    def _explain_compile(self, request: Request) -> None:
        """Warn if OneTrainer's switch cannot store the requested `compile` and `compile_backend`."""
        meant = with_compile_as_meant(request.entry, compile_as_stored(request.entry, request.settings))
        others = {name: value for name, value in meant.items() if value != request.settings[name]}
        self.derived |= others.keys()
        if others and not meant.keys().isdisjoint(request.changed):
            pair = " and ".join(f"{name}={value}" for name, value in meant.items())
            self.warnings.append(f"OneTrainer holds compile as a switch, so the file reads as {pair}.")

    def _edit_blocks(self, request: Request, whole: dict[str, Any], edits: list[str], switch: str | None) -> None:
        entry, block = request.entry, self._block()
        if not self.data:
            self.data["__version"] = CONFIG_VERSION
        saved = self._saved(entry)
        # OneTrainer's window starts with `fused` on for these entries, and a missing key would switch it off.
        fused = {"fused": saved.get("fused", not saved)} if "fused" in entry.backend_keys else {}
        worded = [is_newer(block), is_newer(saved)]
        if request.is_switch:
            block |= {
                key: saved.get(key, blank) for key, blank in SWITCH_BLANKS.items() if key in block or key in saved
            }
            _clear_for(entry, block, whole)
            block |= whole | fused
        block |= {SWITCH: switch} if switch else {}
        blocks = [block] if self.is_flat else [block, saved]
        if request.is_switch or not saved:
            _clear_for(entry, saved, whole)
            saved |= whole | fused
        saved |= {SWITCH: block[SWITCH]} if not is_blank(SWITCH, block.get(SWITCH)) else {}
        for each, has_words in zip(blocks, worded, strict=False):
            each.setdefault("optimizer", entry.name)
            for name in edits:
                _copy_setting(entry, name, whole, each)
            each |= with_word_for_orthograd(each) if has_words else {}
            if fused and needs_plain_kernels(
                each if switch == "on" or self._is_taken_over(entry) else request.settings
            ):
                each |= {key: False for key in ("fused", "foreach") if each.get(key)}  # or OneTrainer refuses to train
        if self.is_flat:
            others = {key: value for key, value in self.data.items() if key == REMEMBERED or not key.startswith(FLAT)}
            self.data = others | {key if key == "optimizer" else FLAT + key: value for key, value in block.items()}
        else:
            remembered = table_at(self.data, REMEMBERED)
            self.data |= {"optimizer": block, REMEMBERED: remembered | {key_for(entry, remembered): saved}}


def _asks_for_library(request: Request) -> bool:
    return bool(request.wants_library) and USE_LIBRARY in request.changed


def _has_place(entry: Entry, name: str, placed: set[str]) -> bool:
    is_its_own_adam = name == "adam_amsgrad" and not plugin_settings(entry)
    return in_block(name) in placed and not is_its_own_adam


def _needing_plugin(request: Request, changed: list[str]) -> list[str]:
    plugin = plugin_settings(request.entry)
    if request.entry.name in ADDED:
        return [request.entry.name] if request.is_switch else []
    inner = {name: name.removeprefix(AUXILIARY) for name in changed if name in AUXILIARY_OPTIONS and plugin}
    ours = [name for name, key in inner.items() if key not in BLANKS or key in ("amsgrad", "nesterov")]
    return [
        name for name in changed if name in (*plugin, *ours, *BEST_DEFAULTS) or request.settings[name] == "iterative"
    ]


def _clear_for(entry: Entry, block: dict[str, Any], whole: Mapping[str, Any]) -> None:
    """Remove the previous optimizer's values. In a whole block they become blanks, as the window leaves them."""
    stays_whole = is_whole(entry, block)
    for key, value in list(block.items()):
        is_setting = key in BLANKS or OLD_NAMES.get(key, key) in OPTIONS or key == ITERATIVE
        is_back_end = key in entry.backend_keys and block.get("optimizer") == entry.name
        if is_setting and key not in whole and not is_back_end and not (stays_whole and is_blank(key, value)):
            if stays_whole and (key in BLANKS or key in WORD_BLANKS):
                block[key] = BLANKS.get(key, WORD_BLANKS.get(key))
            else:
                del block[key]


def _copy_setting(entry: Entry, name: str, source: Mapping[str, Any], block: dict[str, Any]) -> None:
    key = COMPILE if name == "compile" and COMPILE in source else their_name(entry, in_block(name))
    if name == "stochastic_rounding" and ROUNDING in source:
        block[ROUNDING] = source[ROUNDING]
    if name in ("compile", "compile_backend") and entry.name in REPLACED:  # the two keys store one choice
        pair = {"compile": source["compile"], "compile_backend": source["compile_backend"]}
        block |= {each: value for each, value in pair.items() if each in block or not is_blank(each, value)}
    if name in AUXILIARY_OPTIONS:
        source, block[key] = source[key], dict(table_at(block, key))
        block, key = block[key], name.removeprefix(AUXILIARY)
    block[key] = source[key]
    for old in (old for old, new in OLD_NAMES.items() if new == key and old in block):
        block[old] = source[key]
    if key == "orthogonal_gradient" and (source.get(ITERATIVE) or ITERATIVE in block):
        block[ITERATIVE] = source.get(ITERATIVE, False)
