"""Reads and edits a config of SimpleTuner (commit bc8e6ab), in JSON or TOML."""

import math
from collections.abc import Iterator, Mapping, MutableMapping
from functools import cached_property
from typing import Any

from stepforge.errors import ConfigError
from stepforge.notices import note, warn
from stepforge.options.best import BEST_DEFAULTS
from stepforge.registry import Entry
from stepforge.trainer_files.common import own_names
from stepforge.trainer_files.common.class_file import ClassFile, apply_changes, as_name, refuse_name, refuse_unlike
from stepforge.trainer_files.common.optimizer_class import OptimizerClass, is_alike, with_texts_marked
from stepforge.trainer_files.common.rates import Rate, Rates, count_from, rate_from
from stepforge.trainer_files.common.tables import Tables, one_table
from stepforge.trainer_files.common.trainer_file import Counterpart, Request, Source, in_file
from stepforge.trainer_files.documents import Document
from stepforge.trainer_files.documents.changes import ABSENT
from stepforge.trainer_files.documents.limits import MAX_ARGUMENT_TEXT
from stepforge.trainer_files.kohya import names as kohya, optimizer_args
from stepforge.trainer_files.kohya.sd_scripts import keys_in
from stepforge.trainer_files.simpletuner.names import BF16, PREFIXES, RELEASE, TAKEOVER, UNLIKE, clashing_key, rows

_OWN_KEYS = {"model_family", "model_flavour", "data_backend_config", "optimizer_config"}
_BETAS = ("optimizer_beta1", "optimizer_beta2")
_UNCLIPPED = ("optimi-stableadamw", "prodigy")
_DEEPSPEED = "deepspeed_config"
_BY_DEEPSPEED = f"With DeepSpeed, SimpleTuner takes the optimizer from {_DEEPSPEED}"
_NOT_UNDER_FSDP2 = ("optimi-", "bnb-", "soap")
_KOHYAS_KEYS = {"optimizer_type", "optimizer_args", "network_module"}
# Settings that have a key of their own, each with the prefix of the optimizer names that read that key.
_KEYS = {
    "fused_back_pass": (RELEASE, "optimi-"),
    "prodigy_steps": ("prodigy_steps", "prodigy"),
}


class _Undashed(MutableMapping[str, Any]):
    """A view of a table whose keys may start with "--". A new key gets the dashes if most of the others have them."""

    def __init__(self, data: dict[str, Any]) -> None:
        self._data = data
        self._spellings = {str(key).lstrip("-"): key for key in data}
        self._dashes = "--" * (2 * sum(str(key).startswith("--") for key in data) > len(data))

    def __getitem__(self, key: str) -> Any:
        return self._data[self._spellings[key]]

    def __setitem__(self, key: str, value: Any) -> None:
        self._data[self._spellings.setdefault(key, self._dashes + key)] = value

    def __delitem__(self, key: str) -> None:
        del self._data[self._spellings.pop(key)]

    def __iter__(self) -> Iterator[str]:
        return iter(self._spellings)

    def __len__(self) -> int:
        return len(self._spellings)


class SimpleTunerFile(ClassFile):
    format = "simpletuner"
    title, trainer_name = "SimpleTuner", "simpletuner"
    takeover = TAKEOVER
    _had_our_arguments = False

    @classmethod
    def recognises(cls, document: Document) -> bool:
        if document.syntax not in ("json", "toml"):
            return False
        settings = _unwrapped(document.data)
        keys = _Undashed(settings)
        is_its_name = isinstance(name := keys.get("optimizer"), str) and name.casefold().startswith(PREFIXES)
        has_flags = not {"--optimizer", "--learning_rate"}.isdisjoint(settings)
        if is_its_name or has_flags or keys.get("optimizer_config"):
            return True
        return not (_OWN_KEYS.isdisjoint(keys) or isinstance(name, dict) or _has_kohyas_optimizer(document, name))

    @cached_property
    def keys(self) -> Tables:
        return one_table(_Undashed(_unwrapped(self.data)))

    def name(self) -> str:
        return as_name(self.keys.get("optimizer") or BF16, "optimizer")

    def set_name(self, name: str) -> None:
        self._had_our_arguments = own_names.is_ours(str(self.keys.get("optimizer")))
        spaced = () if self._had_our_arguments else [key for key in self._texts() if key != key.strip()]
        self.set_arguments(dict.fromkeys(spaced, ABSENT))  # keys with spaces never acted, and must not start to
        self.keys.set("optimizer", name)

    @property
    def trains_16_bits(self) -> bool:
        return self.keys.get("mixed_precision") not in ("no", "fp32")

    def key(self, name: str) -> Any:
        return self.keys.get(name)

    def find(self, name: str) -> OptimizerClass:
        """The class that SimpleTuner builds, which under FSDP2 or with an fp32 base model may not be the named one."""
        folded = name.casefold()
        if self._is_sharded and folded.startswith(_NOT_UNDER_FSDP2):
            why = f"Under FSDP2, SimpleTuner builds adamw_schedulefree for it. {UNLIKE['adamw_schedulefree']}"
            refuse_unlike(name, why)
        if folded == BF16 and self._has_fp32_base:
            return rows()["optimi-adamw"].but("With base_model_default_dtype at fp32, SimpleTuner builds optimi-adamw.")
        if folded in UNLIKE:
            refuse_unlike(name, UNLIKE[folded])
        lacking = ("optimi-stableadamw", "optimi-ranger", "optimi-adan", "torch-sparseadam", "sdnq-")
        return rows().get(folded) or refuse_name(name, rows(), lacking=lacking)

    def names_for(self, entry: Entry) -> list[str]:
        replaced = _NOT_UNDER_FSDP2 * self._is_sharded + (BF16,) * self._has_fp32_base
        return [name for name, built in rows().items() if built.entry is entry and not name.startswith(replaced)]

    def wants_takeover(self, name: str) -> bool:
        is_replaced = self.keys.get(_DEEPSPEED) or (name.casefold() == BF16 and self._has_fp32_base)
        return super().wants_takeover(name) and not is_replaced

    def runner(self, entry: Entry, settings: Mapping[str, Any]) -> str:
        return f"{_BY_DEEPSPEED}." if self.keys.get(_DEEPSPEED) else super().runner(entry, settings)

    def edit_optimizer(self, request: Request) -> list[str]:
        if self.keys.get(_DEEPSPEED):
            raise ConfigError(f"{_BY_DEEPSPEED}, so it was left as it is.")
        return super().edit_optimizer(request)

    def saves_average(self, name: str, built: OptimizerClass) -> bool:
        """SimpleTuner copies a finished standard LoRA, or a sharded model, before it calls `eval()`."""
        is_standard = self._is_lora and str(self.keys.get("lora_type") or "standard").casefold() == "standard"
        return own_names.is_ours(name) or not (is_standard or self._is_sharded)

    @property
    def _is_lora(self) -> bool:
        return "lora" in str(self.keys.get("model_type"))

    @property
    def _is_sharded(self) -> bool:
        return is_alike(self.keys.get("fsdp_enable"), True) and is_alike(self.keys.get("fsdp_version") or 2, 2)

    @property
    def _has_fp32_base(self) -> bool:
        """Whether a quantised model's other weights are fp32. bitsandbytes' follow the mixed precision instead."""
        precision = str(self.keys.get("base_model_precision") or "no_change")
        if not (self._is_lora and precision != "no_change" and self.keys.get("base_model_default_dtype") == "fp32"):
            return False
        follows = "bnb" in precision or self.keys.get("quantize_via") == "pipeline"
        return not follows or self.keys.get("mixed_precision") not in (None, "bf16")

    def all_arguments(self) -> dict[str, Any]:
        texts = {key: text for key, text in self._texts().items() if key != "lr"}
        if self.is_ours:
            given = optimizer_args.parse(texts, heeds_escapes=False)
        else:
            words = {"none": None, "true": True, "false": False, "0": 0}
            given = {key: words.get(text.casefold(), text) for key, text in texts.items() if key == key.strip()}
            given = with_texts_marked(given)
        betas = [self.keys.get(key) for key in _BETAS]
        return given | ({} if None in betas else {"betas": betas})

    def set_arguments(self, changes: Mapping[str, Any]) -> None:
        if "betas" in changes:
            betas = changes["betas"] if changes["betas"] is not ABSENT else (ABSENT, ABSENT)
            apply_changes(self.keys.home, dict(zip(_BETAS, betas, strict=True)))
        texts = self._texts()
        old = dict(texts)
        rest = {key: value for key, value in changes.items() if key != "betas"}
        if self.is_ours:
            texts = optimizer_args.edited(texts, rest)
        else:
            texts = {key: text for key, text in texts.items() if key == key.strip() or key.strip() not in rest}
            apply_changes(texts, {key: _text(value, texts.get(key)) for key, value in rest.items()})
        if texts != old:
            joined = ",".join(f"{key}={text}" for key, text in texts.items())
            apply_changes(self.keys.home, {"optimizer_config": joined or ABSENT})

    def where(self, argument: str) -> str:
        return " and ".join(_BETAS) if argument == "betas" else "optimizer_config"

    def adjust(self, settings: dict[str, Any], sources: dict[str, Source]) -> None:
        for setting, (key, _) in _KEYS.items():
            if setting in settings and self.has_key_for(self.name(), setting):
                sources.setdefault(setting, self.by_default)
                if self.keys.get(key):
                    settings[setting], sources[setting] = self.keys.get(key), in_file(key)
        for key in (key for key in self._texts() if key != key.strip()):
            warn(f"SimpleTuner does not know {key!r} in optimizer_config, because of the space. That may be a slip.")
        if self.keys.get("optimizer_cpu_offload_method") == "torchao":
            note("optimizer_cpu_offload_method is left out: offload_state does that job here.")
        if self.keys.get(_DEEPSPEED):
            note(f"{_BY_DEEPSPEED}, which is not read.")

    def faults(self, entry: Entry, settings: Mapping[str, Any]) -> list[str]:
        faults = []
        if self.is_ours and self.name() not in (self.name().casefold(), own_names.CLASS_PATH):
            faults.append(f"it knows {self.name()} only in lower case")
        if self.is_ours and (cause := clashing_key(self.keys.get)):
            faults.append(f"{self.name()} needs to do without {cause}")
        if len([key for key in _BETAS if self.keys.get(key) is not None]) == 1:
            faults.append(f"it takes {' and '.join(_BETAS)} only together")
        is_polynomial = self.keys.get("lr_scheduler") == "polynomial" and not entry.schedule_free
        if is_polynomial and self.keys.rate_or("lr_end", 4e-7).value >= settings["learning_rate"]:
            faults.append("its polynomial schedule needs a rate above lr_end")
        return faults

    def counterparts(self) -> Mapping[str, Counterpart]:
        """SimpleTuner clips by value by default, and its EMA has its own schedule, so neither equals our setting."""
        is_off = is_alike(self.keys.get("max_grad_norm"), 0) or self.keys.get("optimizer") in _UNCLIPPED
        return {
            "clip_grad_norm": Counterpart("max_grad_norm", not is_off),
            "ema_decay": Counterpart("use_ema", is_alike(self.keys.get("use_ema"), True)),
        }

    def has_key_for(self, name: str, setting: str) -> bool:
        return setting in _KEYS and name.casefold().startswith(_KEYS[setting][1])

    def edit_other_keys(self, request: Request) -> Mapping[str, Any]:
        if self.is_ours and self.keys.is_on(RELEASE):
            self.keys.set(RELEASE, False)
        for setting, (key, _) in _KEYS.items():
            if setting in request.changed and setting in request.required:
                value, present = request.settings[setting], self.keys.get(key)
                is_argument = setting == "prodigy_steps" and not present
                if self.has_key_for(self.name(), setting) and not is_argument and value != (present or 0):
                    self.keys.set(key, value)
        return request.settings

    def rates(self) -> Rates:
        base = self.keys.rate_or("learning_rate", 4e-7)
        others = self.keys.rates("text_encoder_lr") if self.keys.is_on("train_text_encoder") else []

        def store(rate: float) -> None:
            self.set_arguments({"lr": rate})

        own = rate_from("lr in optimizer_config", self._texts().get("lr"), store)
        if own is None and str(self.keys.get("optimizer")).casefold() == "prodigy":  # its row has a rate of its own
            own = Rate("prodigy's own rate", 1.0, store, is_in_file=False)
        if own or not self.keys.is_on("lr_scale"):
            return Rates(base, own, others)
        scale = count_from("train_batch_size", self.keys.get("train_batch_size"), 4) * float(
            count_from("gradient_accumulation_steps", self.keys.get("gradient_accumulation_steps"))
        )
        return Rates(
            base,
            others=others,
            scale=math.sqrt(scale) if self.keys.is_on("lr_scale_sqrt") else scale,
            scaled_by="lr_scale",
        )

    def _texts(self) -> dict[str, str]:
        text = as_name(self.keys.get("optimizer_config") or "", "optimizer_config")
        if len(text) > MAX_ARGUMENT_TEXT:
            raise ConfigError("optimizer_config is longer than any optimizer's arguments.")
        if self.is_ours or self._had_our_arguments:  # the plugin parses these, and accepts lists
            return optimizer_args.edited(text, {})
        pairs = [item.split("=") for item in text.split(",") if item.strip()]
        if wrong := next((pair for pair in pairs if len(pair) != 2), None):
            raise ConfigError(
                f"optimizer_config is written key=value,key=value, with no lists, not {'='.join(wrong)!r}."
            )
        # SimpleTuner strips no spaces. The plugin does, around the keys that it takes out.
        return {key.strip() if key.strip() in BEST_DEFAULTS else key: value for key, value in pairs}


def _has_kohyas_optimizer(document: Document, name: Any) -> bool:
    is_its_name = isinstance(name, str) and kohya.is_theirs_alone(name) and name.casefold() not in (*rows(), *UNLIKE)
    return is_its_name or not _KOHYAS_KEYS.isdisjoint(keys_in(document))


def _unwrapped(data: dict[str, Any]) -> dict[str, Any]:
    """The settings of a file. SimpleTuner's web UI exports them under `config`, and reads nothing else there."""
    inner = data.get("config")
    return inner if data.get("_metadata") is not None and isinstance(inner, dict) else data


def _text(value: Any, old: str | None) -> Any:
    """Spell a value for `optimizer_config`, where SimpleTuner needs a point or a negative exponent in a float."""
    if isinstance(value, list) or value == math.inf:
        raise ConfigError(f"SimpleTuner's optimizer_config cannot hold {value}, so it was left as it is.")
    if value is ABSENT or not isinstance(value, float):
        return value if value is ABSENT else str(value)
    return old if old and is_alike(old, value) else repr(value) if value < 1e16 else f"{value:.16e}"
