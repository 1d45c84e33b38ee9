"""A config of OneTrainer (commit 23df383).

Its command line reads the `optimizer` block and its window `optimizer_defaults[NAME]`, so an edit goes into both.
"""

from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from stepforge import registry
from stepforge.config import OLD_NAMES, OptimizerConfig, dotted
from stepforge.config.reading import NESTED
from stepforge.documents import Document
from stepforge.errors import ConfigError
from stepforge.hosts.common.rates import Rates, count_from
from stepforge.hosts.common.tables import table_at
from stepforge.hosts.common.trainer_file import (
    RATE,
    USE_LIBRARY,
    Counterpart,
    Reading,
    Request,
    TrainerFile,
    ask_for_library,
    defaults_of,
    in_file,
    lacking_in_library,
    resolved,
)
from stepforge.hosts.onetrainer.block import (
    block_of,
    compile_as_stored,
    is_blank,
    is_newer,
    is_whole,
    settings_from,
    with_compile_as_meant,
    with_word_for_orthograd,
)
from stepforge.hosts.onetrainer.keys import (
    ACCUMULATION,
    ADDED,
    AUXILIARY_RATE,
    BLANKS,
    COMPILE,
    CONFIG_VERSION,
    ITERATIVE,
    OTHER_DEFAULTS,
    REPLACED,
    ROUND_TO_NEAREST,
    ROUNDING,
    SWITCH,
    SWITCH_BLANKS,
    WARM_UP,
    WORD_BLANKS,
    can_take_over,
    is_absent,
    needs_plain_kernels,
    plugin_settings,
    stock_settings,
    takeover_settings,
    their_name,
    unread_settings,
)
from stepforge.hosts.onetrainer.parts import offloads_layers, rates_in
from stepforge.hosts.onetrainer.takeover import block_on_core, settings_on_core, switched
from stepforge.notices import note, silenced
from stepforge.options import OPTIONS
from stepforge.registry import Entry

_FLAT, _REMEMBERED = "optimizer_", "optimizer_defaults"
_DEFAULT_WARM_UP = 200
_AUXILIARY_SHARE = 1 / 16  # of Muon's rate, as `following_share` gives it for matrices with 1,024 columns
_FOLLOW_PLUGIN = ("compile", "stochastic_rounding", "state_precision", "factor_matrices_only")
_OWN_KEYS = {"training_method", "base_model_name", _REMEMBERED, "learning_rate_scaler", "learning_rate_scheduler"}
_COMMON_KEYS = {"epochs", ACCUMULATION}


class OneTrainerFile(TrainerFile):
    format = "onetrainer"
    title = "OneTrainer"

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
        its_style = any(key.startswith((_FLAT, f"{RATE}_")) or key.endswith(f"_{RATE}") for key in data)
        return isinstance(named, str) and (its_style or (named.isupper() and bool(data.keys() & _COMMON_KEYS)))

    @property
    def is_flat(self) -> bool:
        """As it saved before 2024. It upgrades that form by itself."""
        return isinstance(self.data.get("optimizer"), str)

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
            entry, {f"{_REMEMBERED}.{entry.name}": self._saved(entry), "optimizer": block}
        )
        if (inner := settings.pop(RATE, None)) is not None:
            note(f"OneTrainer takes no rate from the optimizer's block, so its {inner} is left out.")
        sources.pop(RATE, None)
        self._add_auxiliary_rate(entry, settings, sources)
        for name, value in (OTHER_DEFAULTS.get(entry.name, {}) | self._lacking(entry)).items():
            if settings.get(name) is None and name != AUXILIARY_RATE:
                settings[name], sources[name] = value, self.by_default
        # No other optimizer is to inherit these.
        sources |= dict.fromkeys(self._window_defaults(entry, settings), self.by_default)
        ask_for_library(entry, settings, sources)
        self._add_warm_up(entry, settings, sources)
        return self.reading(entry, settings, sources)

    def remembered(self, entry: Entry) -> dict[str, Any]:
        with silenced(), suppress(ConfigError):
            settings, _ = self._settings(entry, {_REMEMBERED: self._saved(entry)})
            chosen, usual = resolved(entry, settings), defaults_of(entry)
            nobodys = (RATE, *self._window_defaults(entry, chosen), *self._lacking(entry))
            return {name: value for name, value in chosen.items() if value != usual[name] and name not in nobodys}
        return {}

    def faults(self, config: OptimizerConfig) -> list[str]:
        is_fine_tune = str(self.data.get("training_method", "FINE_TUNE")).upper() == "FINE_TUNE"
        fuses = config.settings().get("fused_back_pass") and (
            self._is_taken_over(config.entry) or "fused_back_pass" not in unread_settings(config.entry)
        )
        if is_fine_tune and offloads_layers(self.data) and not fuses:
            return ["a fine-tune with layer offloading needs an optimizer with fused_back_pass on"]
        return []

    def counterparts(self) -> Mapping[str, Counterpart]:
        """Its average moves only every few steps, and with a fused back pass it clips each tensor by itself."""
        return {
            "clip_grad_norm": Counterpart("top-level clip_grad_norm", self.data.get("clip_grad_norm", 1) is not None),
            "ema_decay": Counterpart("ema", str(self.data.get("ema") or "OFF").upper() != "OFF"),
        }

    def write(self, request: Request) -> list[str]:
        if AUXILIARY_RATE not in request.changed and self._block().get(AUXILIARY_RATE) is None:
            self.derived.add(AUXILIARY_RATE)  # an empty one moves with the rate
        return super().write(request)

    def write_optimizer(self, request: Request) -> list[str]:
        entry, settings, usual = request.entry, request.settings, defaults_of(request.entry)
        if is_absent(entry):
            raise ConfigError(f"OneTrainer has no optimizer {entry.name}.")
        follows = "k_warmup_steps" not in request.required or "k_warmup_steps" not in request.changed
        named = {name: value for name, value in settings.items() if not (name == "k_warmup_steps" and follows)}
        whole = block_of(OptimizerConfig.from_dotted(entry.name, named))
        # Its own builds cannot record, and it is the run that people want to see, whoever steps it.
        takes_over = "diagnostics" in request.changed and settings["diagnostics"] and self._awaits_switch(entry)
        if takes_over:
            self.derived |= {*_FOLLOW_PLUGIN, *entry.for_library} - set(request.changed)
            self.warnings.append(
                f"diagnostics needs stepforge's {entry.name}, so {SWITCH} is now on. That works only after `stepforge "
                f"onetrainer enable`. Unless set, these then have the plugin's values: {', '.join(_FOLLOW_PLUGIN)}."
            )
        gained = takeover_settings(entry) if takes_over or self._is_taken_over(entry) else {}
        # A new takeover gets only what was asked for, as the rest are the values of OneTrainer's own build.
        kept = [key for key, name in gained.items() if not takes_over or name in request.changed]
        whole |= {key: value for key, value in block_on_core(entry, settings).items() if key in kept} if kept else {}
        if entry.name in ROUND_TO_NEAREST:
            whole = self._with_rounding(request, whole)
        if AUXILIARY_RATE in request.changed and settings[AUXILIARY_RATE] is None:
            whole[AUXILIARY_RATE] = self._following_rate(settings)
        if "compile" in gained.values() or plugin_settings(entry):
            self._explain_compile(request)
        placed = {*stock_settings(entry), *plugin_settings(entry), *gained.values()}
        wanted = [name for name in settings if name in request.changed and name not in (RATE, USE_LIBRARY)]
        lost = [name for name in wanted if not _has_place(entry, name, placed)]
        if "warmup_steps" in lost and settings["warmup_steps"] != 1:  # 1 would mean the whole run
            lost.remove("warmup_steps")
            if "warmup_steps" in request.required:
                self.data[WARM_UP] = settings["warmup_steps"]
        edits = [name for name in wanted if _has_place(entry, name, placed)]
        if edits:
            self._write_blocks(request, whole, edits, takes_over=takes_over)
        stay = [name for name in self._window_defaults(entry, settings) if name not in request.required]
        if entry.name in REPLACED and stay:
            better = " ".join(f"{name}={'null' if usual[name] is None else usual[name]}" for name in stay)
            note(f"The file keeps OneTrainer's default for {' and '.join(stay)}. For stepforge's, add {better}.")
        changed = [name for name in edits if settings[name] != usual[name]]
        if need_plugin := _needing_plugin(request, changed):
            self.warnings.append(f"These work only after `stepforge onetrainer enable`: {', '.join(need_plugin)}.")
        runs = usual | {name: off for name, off in self._lacking(entry).items() if name in request.required}
        lost = [name for name in lost if not request.is_switch or settings[name] != runs[name]]
        return lost + [USE_LIBRARY] * (request.wants_library is bool(gained))

    def _window_defaults(self, entry: Entry, settings: Mapping[str, Any]) -> list[str]:
        """Its window saves a default as it would a choice. These are the ones for which the entry has a better one."""
        others = ("momentum", *(takeover_settings(entry).values() if self._is_taken_over(entry) else ()))
        theirs = OTHER_DEFAULTS.get(entry.name, {})
        return [name for name, value in theirs.items() if name not in others and settings.get(name) == value]

    def _with_rounding(self, request: Request, whole: dict[str, Any]) -> dict[str, Any]:
        """Where `enable --all` decides who runs the file, a choice goes into both keys."""
        name, others = "stochastic_rounding", {key: value for key, value in whole.items() if key != ROUNDING}
        if name not in request.required or name not in request.changed or self._switch(request.entry) is False:
            return others
        if request.settings[name] and ROUNDING not in (*whole, *self._block(), *self._saved(request.entry)):
            return others
        return others | {ROUNDING: "on" if request.settings[name] else "off"}

    def _following_rate(self, settings: Mapping[str, Any]) -> float | None:
        """Empty where that gives Muon's own rate, as it then follows later edits too."""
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
        """A switch and a back end cannot hold every pair of values."""
        meant = with_compile_as_meant(request.entry, compile_as_stored(request.entry, request.settings))
        others = {name: value for name, value in meant.items() if value != request.settings[name]}
        self.derived |= others.keys()
        if others and not meant.keys().isdisjoint(request.changed):
            pair = " and ".join(f"{name}={value}" for name, value in meant.items())
            self.warnings.append(f"OneTrainer holds compile as a switch, so the file reads as {pair}.")

    def _is_taken_over(self, entry: Entry) -> bool:
        """By the file itself. What `enable --all` makes the default belongs to an environment."""
        return can_take_over(entry) and bool(self._switch(entry))

    def _awaits_switch(self, entry: Entry) -> bool:
        return can_take_over(entry) and self._switch(entry) is None

    def _switch(self, entry: Entry) -> bool | None:
        block = self._block()
        is_chosen = str(block.get("optimizer", "ADAMW")).strip().casefold() == entry.name.casefold()
        return switched(self._saved(entry) | (block if is_chosen else {}))

    def _lacking(self, entry: Entry) -> dict[str, Any]:
        lacking = lacking_in_library(entry)
        if "stochastic_rounding" in unread_settings(entry):
            lacking["stochastic_rounding"] = False
        gained = takeover_settings(entry).values() if self._is_taken_over(entry) else ()
        return {name: off for name, off in lacking.items() if name not in gained}

    def _write_blocks(self, request: Request, whole: dict[str, Any], edits: list[str], *, takes_over: bool) -> None:
        entry, block = request.entry, self._block()
        if not self.data:
            self.data["__version"] = CONFIG_VERSION
        saved = self._saved(entry)
        # Its window has these on the fused kernels, which a missing key would switch off.
        fused = {"fused": saved.get("fused", not saved)} if "fused" in entry.backend_keys else {}
        worded = [is_newer(block), is_newer(saved)]
        if request.is_switch:
            block |= {
                key: saved.get(key, blank) for key, blank in SWITCH_BLANKS.items() if key in block or key in saved
            }
            _clear_for(entry, block, whole)
            block |= whole | fused
        block |= {SWITCH: "on"} if takes_over else {}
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
            if fused and needs_plain_kernels(each if takes_over or self._is_taken_over(entry) else request.settings):
                each |= {key: False for key in ("fused", "foreach") if each.get(key)}  # it refuses to train otherwise
        if self.is_flat:
            others = {key: value for key, value in self.data.items() if key == _REMEMBERED or not key.startswith(_FLAT)}
            self.data = others | {key if key == "optimizer" else _FLAT + key: value for key, value in block.items()}
        else:
            remembered = table_at(self.data, _REMEMBERED)
            self.data |= {"optimizer": block, _REMEMBERED: remembered | {_key_for(entry, remembered): saved}}

    def _block(self) -> dict[str, Any]:
        if isinstance(self.data.get("optimizer"), dict):
            return table_at(self.data, "optimizer")
        flat = {key.removeprefix(_FLAT): value for key, value in self.data.items() if key.startswith(_FLAT)}
        flat.pop("defaults", None)
        return flat | ({"optimizer": self.data["optimizer"]} if "optimizer" in self.data else {})

    def _saved(self, entry: Entry) -> dict[str, Any]:
        remembered = table_at(self.data, _REMEMBERED)
        return table_at(remembered, _key_for(entry, remembered))

    def _settings(self, entry: Entry, blocks: Mapping[str, Mapping[str, Any]]) -> tuple[dict[str, Any], dict[str, str]]:
        """The last block wins. A short one has the window's values for what it lacks, and a whole one blanks."""
        values, places = dict[str, Any](), dict[str, str]()
        gained = takeover_settings(entry) if self._is_taken_over(entry) else {}
        for place, block in blocks.items():
            values |= _renamed(block)
            for key in _renamed(block):
                if key in gained or key not in gained.values():  # a key of ours takes the place of its own
                    name = gained.get(key) or entry.aliases.get(key, key)
                    places[name] = _FLAT + key if self.is_flat else f"{place}.{key}"
        stock = stock_settings(entry)
        if is_whole(entry, values):
            values = {their_name(entry, name): BLANKS[their_name(entry, name)] for name in stock} | values
        found = (settings_on_core if self._is_taken_over(entry) else settings_from)(entry, values)
        sources = {name: self.by_default for name in defaults_of(entry) if name.partition(".")[0] in stock}
        for name in (settings := dotted(found)):
            outer, dot, inner = name.partition(".")
            sources[name] = in_file(places[outer] + dot + inner) if outer in places else self.by_default
        # A null that it saved and one that stands for a missing key both come out as what its factory uses.
        nulls = {name: entry.null_means[name] for name in entry.null_means if name in found and name not in places}
        return settings | {name: value for name, value in nulls.items() if found[name] is None}, sources

    def _add_auxiliary_rate(self, entry: Entry, settings: dict[str, Any], sources: dict[str, str]) -> None:
        """Its null is the top-level rate, unscaled. Ours follows Muon's, which is the same only in the plain case."""
        if AUXILIARY_RATE not in entry.options or settings.get(AUXILIARY_RATE) is not None:
            return
        if AUXILIARY_RATE not in settings:
            settings[AUXILIARY_RATE] = OTHER_DEFAULTS[entry.name][AUXILIARY_RATE]
            return
        rates, rescales = self.rates(), settings.get("rms_rescaling")
        rescales = entry.defaults.get("rms_rescaling") if rescales is None else OPTIONS["rms_rescaling"].check(rescales)
        if not rescales or rates.effective != rates.base.value:
            settings[AUXILIARY_RATE], sources[AUXILIARY_RATE] = rates.base.value, f"{RATE} in {self.title}"

    def _add_warm_up(self, entry: Entry, settings: dict[str, Any], sources: dict[str, str]) -> None:
        """It gives the schedule's warm-up to Kourkoutas-beta and to the schedule-free optimizers."""
        adapts = OPTIONS["kourkoutas_beta"].check(settings.get("kourkoutas_beta") or False)
        name = "k_warmup_steps" if adapts else "warmup_steps"
        if name not in entry.options or settings.get(name) is not None:
            return
        steps = OPTIONS["k_warmup_steps"].check(self.data.get(WARM_UP, _DEFAULT_WARM_UP) or 0, WARM_UP)
        sources[name] = in_file(WARM_UP) if WARM_UP in self.data else self.by_default
        if steps > 1:
            settings[name] = steps / count_from(ACCUMULATION, self.data.get(ACCUMULATION)) if adapts else int(steps)
        elif steps:
            note(f"The warm-up is a share of a run whose length is not in the file, so {name} stays 0.")


def _key_for(entry: Entry, remembered: Mapping[str, Any]) -> str:
    return next((key for key in remembered if key.strip().casefold() == entry.name.casefold()), entry.name)


def _renamed(values: Mapping[str, Any]) -> dict[str, Any]:
    kept = {key: value for key, value in values.items() if key not in ("optimizer", "__version")}
    return {OLD_NAMES.get(key, key): value for key, value in kept.items() if OLD_NAMES.get(key) not in kept or value}


def _has_place(entry: Entry, name: str, placed: set[str]) -> bool:
    is_its_own_adam = name == f"{NESTED}.amsgrad" and not plugin_settings(entry)
    return name.partition(".")[0] in placed and not is_its_own_adam


def _needing_plugin(request: Request, changed: list[str]) -> list[str]:
    plugin = plugin_settings(request.entry)
    if request.entry.name in ADDED:
        return [request.entry.name] if request.is_switch else []
    inner = {name: name.partition(".")[2] for name in changed if "." in name and plugin}
    ours = [name for name, key in inner.items() if key not in BLANKS or key in ("amsgrad", "nesterov")]
    return [name for name in changed if name in plugin or name in ours or request.settings[name] == "iterative"]


def _clear_for(entry: Entry, block: dict[str, Any], whole: Mapping[str, Any]) -> None:
    """The last optimizer's values must not linger. A whole block stays whole, as its window leaves it."""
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
    key = COMPILE if name == "compile" and COMPILE in source else their_name(entry, name.partition(".")[0])
    if name == "stochastic_rounding" and ROUNDING in source:
        block[ROUNDING] = source[ROUNDING]
    if name in ("compile", "compile_backend") and entry.name in REPLACED:  # together they spell one choice
        pair = {"compile": source["compile"], "compile_backend": source["compile_backend"]}
        block |= {each: value for each, value in pair.items() if each in block or not is_blank(each, value)}
    if "." in name:
        source, block[key] = source[key], dict(table_at(block, key))
        block, key = block[key], name.partition(".")[2]
    block[key] = source[key]
    for old in (old for old, new in OLD_NAMES.items() if new == key and old in block):
        block[old] = source[key]
    if key == "orthogonal_gradient" and (source.get(ITERATIVE) or ITERATIVE in block):
        block[ITERATIVE] = source.get(ITERATIVE, False)
