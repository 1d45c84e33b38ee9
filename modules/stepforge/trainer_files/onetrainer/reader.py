"""Reads a config of OneTrainer (commit 23df383)."""

from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from stepforge import registry
from stepforge.config import OLD_NAMES
from stepforge.errors import ConfigError
from stepforge.interop.library_class import StateType
from stepforge.notices import note, silenced
from stepforge.options import OPTIONS
from stepforge.options.auxiliary import as_written
from stepforge.registry import Entry
from stepforge.registry.library_choice import lacking_in_library
from stepforge.trainer_files.common.rates import Rates, count_from
from stepforge.trainer_files.common.tables import table_at
from stepforge.trainer_files.common.trainer_file import (
    FROM_TAKEOVER,
    RATE,
    Counterpart,
    Reading,
    Source,
    TrainerFile,
    ask_for_library,
    defaults_of,
    in_file,
    resolved,
)
from stepforge.trainer_files.documents import Document
from stepforge.trainer_files.onetrainer.block import is_blank, is_whole, settings_from
from stepforge.trainer_files.onetrainer.keys import (
    ACCUMULATION,
    ADDED,
    AUXILIARY_RATE,
    BLANKS,
    KEEP_FP32,
    OTHER_DEFAULTS,
    REPLACED,
    SWITCH,
    SWITCH_BLANKS,
    TAKEOVER,
    WARM_UP,
    can_take_over,
    in_block,
    is_absent,
    plugin_settings,
    stock_settings,
    takeover_settings,
    their_name,
    unread_settings,
)
from stepforge.trainer_files.onetrainer.parts import offloads_layers, rates_in, trains_16_bits
from stepforge.trainer_files.onetrainer.takeover import settings_on_core, switched

FLAT, REMEMBERED = "optimizer_", "optimizer_defaults"
DEFAULT_WARM_UP = 200
_OWN_KEYS = {"training_method", "base_model_name", REMEMBERED, "learning_rate_scaler", "learning_rate_scheduler"}
_COMMON_KEYS = {"epochs", ACCUMULATION}
# OneTrainer's own builds whose state differs from our core's.
_STATE_TYPES: dict[str, StateType] = {
    **dict.fromkeys((*KEEP_FP32, "ADAGRAD", "RMSPROP", "LAMB", "LARS"), "fp32"),
    **dict.fromkeys(("ADAM_8BIT", "CAME_8BIT"), "unknown"),  # they keep all or much of it in 32 bits
    **dict.fromkeys(("SCHEDULE_FREE_ADAMW", "SCHEDULE_FREE_SGD"), "weights"),
}


class OneTrainerReader(TrainerFile):
    """The reading half of `OneTrainerFile`."""

    format = "onetrainer"
    title, trainer_name = "OneTrainer", "onetrainer"

    @classmethod
    def recognises(cls, document: Document) -> bool:
        data, named = document.data, document.data.get("optimizer")
        if document.syntax != "json":
            return False
        parts = (data.get(part) for part in ("unet", "prior", "transformer", "text_encoder"))
        has_part = any(isinstance(part, dict) and part.keys() & {"train", RATE} for part in parts)
        if has_part or data.keys() & _OWN_KEYS or str(data.get("model_type", "")).isupper():
            return True
        if isinstance(named, dict):
            return "optimizer" in named
        its_style = any(key.startswith((FLAT, f"{RATE}_")) or key.endswith(f"_{RATE}") for key in data)
        return isinstance(named, str) and (its_style or (named.isupper() and bool(data.keys() & _COMMON_KEYS)))

    @property
    def is_flat(self) -> bool:
        """Whether the file has the flat `optimizer_*` keys that OneTrainer saved before 2024, and still reads."""
        return isinstance(self.data.get("optimizer"), str)

    @property
    def trains_16_bits(self) -> bool:
        return trains_16_bits(self.data)

    def runner(self, entry: Entry, settings: Mapping[str, Any]) -> str:
        is_ignored = settings["keep_best"] and not self.is_attached
        return self._builder(entry) + f" keep_best needs {self.attach_command}." * is_ignored

    def _builder(self, entry: Entry) -> str:
        if self._asks_for_core(entry) and not self.is_attached:
            return f"OneTrainer runs {entry.name} on stepforge's core, once {self.attach_command} has been run."
        if self.runs_on_core(entry):
            return f"OneTrainer is attached here, and runs {entry.name} on stepforge's core."
        return f"OneTrainer runs its own {entry.name}."

    def runs_on_core(self, entry: Entry) -> bool:
        """Whether the plugin builds the optimizer. Only then does it mend the EMA and layer offloading."""
        is_ours = self._asks_for_core(entry) or self._is_taken_over(entry) or bool(self._plugin_settings(entry))
        return self.is_attached and is_ours

    def state_type(self) -> StateType | None:
        entry = self.entry()
        return None if self.runs_on_core(entry) else _STATE_TYPES.get(entry.name)

    def rates(self) -> Rates:
        return rates_in(self.data)

    def entry(self) -> Entry:
        entry = registry.get(self._block().get("optimizer", "ADAMW"))
        if registry.is_built_in(entry) and is_absent(entry):
            raise ConfigError(f"OneTrainer has no optimizer {entry.name}.")
        return entry

    def read(self) -> Reading:
        block, entry = self._block(), self.entry()
        settings, sources = self._settings(
            entry, {f"{REMEMBERED}.{entry.name}": self._saved(entry), "optimizer": block}
        )
        if (inner := settings.pop(RATE, None)) is not None:
            note(f"OneTrainer takes no rate from the optimizer's block, so its {inner} is left out.")
        sources.pop(RATE, None)
        self._add_auxiliary_rate(entry, settings, sources)
        for name, value in (OTHER_DEFAULTS.get(entry.name, {}) | self._lacking(entry)).items():
            if settings.get(name) is None and name != AUXILIARY_RATE:
                settings[name], sources[name] = value, self.by_default
        # The window's defaults are not the user's choices, so a switch must not carry them over.
        sources |= dict.fromkeys(self._window_defaults(entry, settings), self.by_default)
        ask_for_library(entry, settings, sources)
        self._add_warm_up(entry, settings, sources)
        return self.reading(entry, settings, sources)

    def remembered(self, entry: Entry) -> dict[str, Any]:
        with silenced(), suppress(ConfigError):
            settings, _ = self._settings(entry, {REMEMBERED: self._saved(entry)})
            chosen, usual = resolved(entry, settings), defaults_of(entry)
            unchosen = (RATE, *self._window_defaults(entry, chosen), *self._lacking(entry))
            return {name: value for name, value in chosen.items() if value != usual[name] and name not in unchosen}
        return {}

    def faults(self, entry: Entry, settings: Mapping[str, Any]) -> list[str]:
        is_fine_tune = str(self.data.get("training_method", "FINE_TUNE")).upper() == "FINE_TUNE"
        fuses = settings.get("fused_back_pass") and (
            self._is_taken_over(entry) or "fused_back_pass" not in unread_settings(entry)
        )
        faults = []
        if is_fine_tune and offloads_layers(self.data) and not fuses:
            faults.append("a fine-tune with layer offloading needs an optimizer with fused_back_pass on")
        if self._is_taken_over(entry) and settings.get("percentile_clipping", 100) != 100:
            faults.append(f"percentile_clipping needs {SWITCH} to be off")
        return faults

    def counterparts(self) -> Mapping[str, Counterpart]:
        """OneTrainer's EMA updates only every few steps, and with a fused back pass it clips each tensor alone."""
        return {
            "clip_grad_norm": Counterpart("top-level clip_grad_norm", self.data.get("clip_grad_norm", 1) is not None),
            "ema_decay": Counterpart("ema", str(self.data.get("ema") or "OFF").upper() != "OFF"),
        }

    def _window_defaults(self, entry: Entry, settings: Mapping[str, Any]) -> list[str]:
        """The settings that are still at a default of OneTrainer's window for which the entry has a better one."""
        others = ("momentum", *(takeover_settings(entry).values() if self._is_taken_over(entry) else ()))
        theirs = OTHER_DEFAULTS.get(entry.name, {})
        return [name for name, value in theirs.items() if name not in others and settings.get(name) == value]

    def _asks_for_core(self, entry: Entry) -> bool:
        return entry.name in ADDED or bool(entry.on_core and self._switch(entry))

    def _is_taken_over(self, entry: Entry) -> bool:
        switch = self._switch(entry) if can_take_over(entry) else None  # a bad value matters only to these entries
        return TAKEOVER.is_requested(entry.name, takes_all=self.takes_all, switch=switch)

    def _plugin_settings(self, entry: Entry) -> list[str]:
        return [] if entry.name in REPLACED and self._switch(entry) is False else plugin_settings(entry)

    def _switch(self, entry: Entry) -> bool | None:
        block = self._block()
        is_chosen = str(block.get("optimizer", "ADAMW")).strip().casefold() == entry.name.casefold()
        return switched(self._saved(entry) | (block if is_chosen else {}))

    def _lacking(self, entry: Entry) -> dict[str, Any]:
        """What our core does by default and the build that runs this file does not, switched off."""
        lacking = lacking_in_library(entry)
        if "stochastic_rounding" in unread_settings(entry):
            lacking["stochastic_rounding"] = False
        gained = takeover_settings(entry).values() if self._is_taken_over(entry) else ()
        return {name: off for name, off in lacking.items() if name not in gained}

    def _block(self) -> dict[str, Any]:
        if isinstance(self.data.get("optimizer"), dict):
            return table_at(self.data, "optimizer")
        flat = {key.removeprefix(FLAT): value for key, value in self.data.items() if key.startswith(FLAT)}
        flat.pop("defaults", None)
        return flat | ({"optimizer": self.data["optimizer"]} if "optimizer" in self.data else {})

    def _saved(self, entry: Entry) -> dict[str, Any]:
        remembered = table_at(self.data, REMEMBERED)
        return table_at(remembered, key_for(entry, remembered))

    def _settings(
        self, entry: Entry, blocks: Mapping[str, Mapping[str, Any]]
    ) -> tuple[dict[str, Any], dict[str, Source]]:
        """The settings and their sources in these blocks, of which the last wins.

        A missing key has the window's default in a partial block, and is blank in a whole one.
        """
        values, paths = dict[str, Any](), dict[str, str]()
        gained = takeover_settings(entry) if self._is_taken_over(entry) else {}
        for prefix, block in blocks.items():
            values |= _renamed(block)
            for key in _renamed(block):
                if key in gained or key not in gained.values():  # a key of ours takes the place of its own
                    name = gained.get(key) or entry.aliases.get(key, key)
                    paths[name] = FLAT + key if self.is_flat else f"{prefix}.{key}"
        values, stock = self._without_idle_keys(entry, values), stock_settings(entry)
        if is_whole(entry, values):
            values = {their_name(entry, name): BLANKS[their_name(entry, name)] for name in stock} | values
        found = (settings_on_core if self._is_taken_over(entry) else settings_from)(entry, values)
        sources = {name: self.by_default for name in defaults_of(entry) if in_block(name) in stock}
        for name in found:
            outer, dot, inner = as_written(name).partition(".")
            fallback = FROM_TAKEOVER if name in gained.values() else self.by_default
            sources[name] = in_file(paths[outer] + dot + inner) if outer in paths else fallback
        # A saved null and a missing key both mean the value that OneTrainer's factory puts in for null.
        nulls = {name: entry.null_means[name] for name in entry.null_means if name in found and name not in paths}
        return found | {name: value for name, value in nulls.items() if found[name] is None}, sources

    def _without_idle_keys(self, entry: Entry, values: Mapping[str, Any]) -> dict[str, Any]:
        """Drop the plugin's keys where OneTrainer runs its own build. A handwritten file keeps a takeover's keys."""
        idle = [name for name in plugin_settings(entry) if name not in self._plugin_settings(entry)]
        if not self._is_taken_over(entry) and not self.data.keys().isdisjoint({*_OWN_KEYS, "__version"}):
            idle += [key for key in takeover_settings(entry) if key not in (*BLANKS, *SWITCH_BLANKS)]
        chosen = [key for key in idle if not is_blank(key, values.get(key)) and values[key] != entry.defaults[key]]
        if chosen:
            note(f"OneTrainer runs its own {entry.name} here, which does without {', '.join(chosen)}.")
        return {key: value for key, value in values.items() if key not in idle}

    def _add_auxiliary_rate(self, entry: Entry, settings: dict[str, Any], sources: dict[str, Source]) -> None:
        """Fill in the auxiliary rate. OneTrainer's null is the unscaled top-level rate, while ours follows Muon's."""
        if AUXILIARY_RATE not in entry.options or settings.get(AUXILIARY_RATE) is not None:
            return
        if AUXILIARY_RATE not in settings:
            settings[AUXILIARY_RATE] = OTHER_DEFAULTS[entry.name][AUXILIARY_RATE]
            return
        rates, rescales = self.rates(), settings.get("rms_rescaling")
        rescales = entry.defaults.get("rms_rescaling") if rescales is None else OPTIONS["rms_rescaling"].check(rescales)
        if not rescales or rates.effective != rates.base.value:
            settings[AUXILIARY_RATE], sources[AUXILIARY_RATE] = rates.base.value, Source(f"{RATE} in {self.title}")

    def _add_warm_up(self, entry: Entry, settings: dict[str, Any], sources: dict[str, Source]) -> None:
        """Add the schedule's warm-up, which OneTrainer passes to Kourkoutas-beta and schedule-free optimizers."""
        adapts = OPTIONS["kourkoutas_beta"].check(settings.get("kourkoutas_beta") or False)
        name = "k_warmup_steps" if adapts else "warmup_steps"
        if name not in entry.options or settings.get(name) is not None:
            return
        steps = OPTIONS["k_warmup_steps"].check(self.data.get(WARM_UP, DEFAULT_WARM_UP) or 0, WARM_UP)
        sources[name] = in_file(WARM_UP) if WARM_UP in self.data else self.by_default
        if steps > 1:
            settings[name] = steps / count_from(ACCUMULATION, self.data.get(ACCUMULATION)) if adapts else int(steps)
        elif steps:
            note(f"The warm-up is a share of a run whose length is not in the file, so {name} stays 0.")


def key_for(entry: Entry, remembered: Mapping[str, Any]) -> str:
    """The entry's key in `optimizer_defaults`, as the file spells it."""
    return next((key for key in remembered if key.strip().casefold() == entry.name.casefold()), entry.name)


def _renamed(values: Mapping[str, Any]) -> dict[str, Any]:
    kept = {key: value for key, value in values.items() if key not in ("optimizer", "__version")}
    return {OLD_NAMES.get(key, key): value for key, value in kept.items() if OLD_NAMES.get(key) not in kept or value}
