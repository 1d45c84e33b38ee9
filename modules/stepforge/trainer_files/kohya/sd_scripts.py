"""Reads and edits a config of kohya's sd-scripts (commit 48d368f and v0.11.1)."""

import re
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from functools import cached_property
from typing import Any

from stepforge.errors import ConfigError
from stepforge.notices import note, warn
from stepforge.options import OPTIONS
from stepforge.registry import Entry
from stepforge.registry.library_choice import USE_LIBRARY, pick
from stepforge.trainer_files.common import libraries, own_names
from stepforge.trainer_files.common.class_file import ClassFile, apply_changes, as_name
from stepforge.trainer_files.common.optimizer_class import OptimizerClass, is_alike
from stepforge.trainer_files.common.rates import Rate, Rates
from stepforge.trainer_files.common.tables import Layer, Table, Tables, layers_in
from stepforge.trainer_files.common.trainer_file import Counterpart, Request, Source, in_file, set_by
from stepforge.trainer_files.documents import Document
from stepforge.trainer_files.documents.changes import ABSENT
from stepforge.trainer_files.kohya import names, optimizer_args
from stepforge.trainer_files.kohya.names import FUSED

_OWN_KEYS = {"optimizer_type", "optimizer_args", "unet_lr", "network_dim", "network_module", "LoRA_type"}
_OWN_KEYS |= {"use_8bit_adam", "use_lion_optimizer"}
_SHARED_KEYS = {"lr_scheduler", "text_encoder_lr", "pretrained_model_name_or_path"}  # other trainers have these too
_TEXT_ENCODERS = ("learning_rate_te", "learning_rate_te1", "learning_rate_te2", "learning_rate_te3")
_LAYERS = ("control_net_lr", "llm_adapter_lr", "self_attn_lr", "cross_attn_lr", "mlp_lr", "mod_lr")
_WARM_UPS = ("lr_warmup_steps", "lr_warmup", "warmup_ratio")
_LORA_PLUS = ("loraplus_lr_ratio", "loraplus_unet_lr_ratio", "loraplus_text_encoder_lr_ratio")
# Keys of the scripts that call train() and eval(): the networks', Flux's, SD3's, Lumina's and Anima's.
_SWAPPING = """network_module network_dim network_weights LoRA_type ae t5xxl clip_l gemma2 qwen3 flux1_checkbox
sd3_checkbox"""


def keys_in(document: Document) -> set[str]:
    """The keys of all of the document's tables."""
    return {key for layer in layers_in(document.data) for key in layer.table}


def has_kohyas_keys(document: Document) -> bool:
    keys, named = keys_in(document), document.data.get("optimizer")
    if isinstance(named, dict):  # a section of that name, or another program's optimizer
        return "optimizer" not in named and bool(
            keys & {"optimizer_type", "optimizer_args"} or named.keys() & _OWN_KEYS
        )
    names_one = [name for layer in layers_in(document.data) if isinstance(name := layer.table.get("optimizer"), str)]
    if keys & _OWN_KEYS or (keys & _SHARED_KEYS and (names_one or document.syntax == "toml")):
        return True
    return bool(names_one) and (names.is_theirs_alone(names_one[0]) or (named is None and "learning_rate" in keys))


def _has_no_scheduler(name: str) -> bool:
    return name.casefold().endswith("schedulefree")


def tables_of(layers: list[Layer]) -> Tables:
    """The layers as one table, whose new keys go beside the optimizer's name or rate."""
    wanted = ("optimizer_type", "optimizer", "learning_rate")
    homes = (layer.table for key in wanted for layer in layers if not isinstance(layer.table.get(key, {}), dict))
    return Tables(layers, next(homes, layers[0].table))


class SdScriptsFile(ClassFile):
    """A TOML config for the scripts, and the base of the other files that have kohya's keys."""

    format = "kohya"
    title = trainer_name = "sd-scripts"
    name_key = "optimizer_type"
    default_rate = 2e-6
    takeover = names.TAKEOVER
    capitalises = False  # whether true and false reach the scripts as True and False

    @classmethod
    def recognises(cls, document: Document) -> bool:
        return has_kohyas_keys(document)

    @cached_property
    def keys(self) -> Tables:
        return tables_of([replace(layer, takes_texts_for_on=True) for layer in layers_in(self.data)])

    @property
    def fused_key(self) -> str | None:
        """The key that switches the fused backward pass on, if the file can have one."""
        return FUSED

    @property
    def fused_by(self) -> str | None:
        """That key, if it is on."""
        return key if (key := self.fused_key) and self.keys.is_on(key) else None

    @property
    def may_train_network(self) -> bool:
        """Whether the script may be one that trains a network. Only those have unet_lr and text_encoder_lr."""
        return True

    @property
    def clips(self) -> bool:
        return not is_alike(self.keys.get("max_grad_norm"), 0)

    @property
    def swaps_averages(self) -> bool:
        """Whether the script calls `train()` and `eval()`, as far as the config's keys show which script it is for."""
        swaps = not self.has("pretrained_model_name_or_path") or any(map(self.has, _SWAPPING.split()))
        return swaps and not self.is_leco

    @property
    def is_leco(self) -> bool:
        """Whether it is for a LECO script, which trains a U-Net's network from prompts alone."""
        return self.has("prompts_file")

    @property
    def trains_16_bits(self) -> bool:
        """The fine-tunes of Flux and Lumina, which alone name an `ae`, never widen the mixed precision's type."""
        is_network = any(map(self.has, ("network_module", "network_dim", "LoRA_type")))
        stays_mixed = self.has("ae") and self.key("flux1_checkbox") is not False and not is_network
        is_mixed = self.key("mixed_precision") in ("bf16", "fp16")
        return self.has("full_bf16") or self.has("full_fp16") or (stays_mixed and is_mixed)

    @property
    def given_arguments(self) -> Any:
        return self.keys.get("optimizer_args")

    def has(self, key: str) -> bool:
        """Whether the key is set, even if only to a variable of unknown value."""
        try:
            return bool(self.keys.get(key))
        except ConfigError:
            return True

    def key(self, name: str) -> Any:
        with suppress(ConfigError):  # it is in a variable
            return bool(self.fused_by) if name == FUSED else self.keys.get(name)

    @property
    def short_names(self) -> Mapping[str, OptimizerClass]:
        return names.short_names()

    def name(self) -> str:
        for key in ("optimizer_type", "optimizer"):
            if (named := self.keys.get(key)) is not None:
                return as_name(named, self.keys.where(key))
        return next((name for switch, name in names.OLD_SWITCHES.items() if self.keys.is_on(switch)), "AdamW")

    def set_name(self, name: str) -> None:
        self.keys.set(self.name_key, name)
        for key in ("optimizer_type", "optimizer"):
            for table in self.keys.holders(key):
                table[key] = name
        for switch in filter(self.keys.is_on, names.OLD_SWITCHES):  # they clash with a name
            self.keys.set(switch, False)
        if "." in name and not name.startswith("torch."):
            note(f"{self.title} will import {name}, so its environment needs {name.partition('.')[0]}.")

    def find(self, name: str) -> OptimizerClass:
        built = names.find(name)
        is_short = name.casefold() in map(str.casefold, self.short_names)
        if "." not in name and not is_short and libraries.find(f"torch.{name}") is not built:
            note(f"{self.title} itself does not know the name {name}: it needs the class's whole path.")
        return built

    def names_for(self, entry: Entry) -> list[str]:
        """AdamW8bit and class paths come first, as they mean the same to all of kohya's trainers.

        A library's class comes before our build of it, which the trainer's environment may lack.
        """
        first, own = libraries.path_of(entry.library or entry), libraries.path_of(entry)
        short = [name for name, each in self.short_names.items() if each.entry is entry]
        found = dict.fromkeys(name for name in (first, *short, own) if name and (name in short or self.imports(name)))
        return sorted(found, key=lambda name: name != "AdamW8bit")

    def own_name(self, entry: Entry) -> tuple[str, dict[str, Any]]:
        return own_names.CLASS_PATH, {own_names.ENTRY: entry.name}

    def needs_hook(self, name: str, entry: Entry, settings: Mapping[str, Any]) -> bool:
        averages = entry.keeps_average(settings) and not self.calls_eval(name)
        return names.is_our_class(name) and bool(settings.get("fused_back_pass") or averages)

    def calls_eval(self, name: str) -> bool:
        """Whether the trainer, unattached, swaps this optimizer's averaged weights in before saving."""
        return _has_no_scheduler(name) and self.swaps_averages

    def saves_average(self, name: str, built: OptimizerClass) -> bool:
        """`stepforge.Optimizer` counts, because it refuses to keep an average in an unattached trainer."""
        return self.calls_eval(name) or built.is_taken_over or name == own_names.CLASS_PATH

    def imports(self, path: str) -> bool:
        """Whether the trainer imports this path. sd-scripts takes any that starts with DAdapt for a short name."""
        return not path.casefold().startswith("dadapt")

    def all_arguments(self) -> dict[str, Any]:
        return optimizer_args.parse(self.given_arguments)

    def set_arguments(self, changes: Mapping[str, Any]) -> None:
        old = self.given_arguments
        for table in self.keys.holders("optimizer_args") or [self.keys.home]:
            self.store_arguments(table, old, changes)

    def store_arguments(self, table: Table, old: Any, changes: Mapping[str, Any]) -> None:
        """Store the changed arguments as a list, as the scripts take them, unless the file has them as a table."""
        present, texts = table.get("optimizer_args"), optimizer_args.edited(old, changes)
        if isinstance(present, dict):
            was = optimizer_args.edited(present, {})
            new = {key: optimizer_args.escaped(text, "=") for key, text in texts.items() if was.get(key) != text}
            apply_changes(present, dict.fromkeys(was.keys() - texts.keys(), ABSENT) | new)
        else:
            table["optimizer_args"] = optimizer_args.tokens(texts)

    def where(self, argument: str) -> str:
        return self.keys.where("optimizer_args")

    def adjust(self, settings: dict[str, Any], sources: dict[str, Source]) -> None:
        self.keys.explain("optimizer_type", "optimizer_args", "learning_rate", "unet_lr")
        if self.name_key != "optimizer" and self.keys.get("optimizer") and not self.keys.get("optimizer_type"):
            note(f"The optimizer is read from the key optimizer, but {self.title} looks only at optimizer_type.")
        if self._is_their_adafactor(self.name()):
            sources["fused_back_pass"] = self.by_default
            warms_up = OPTIONS["warmup_init"].check(settings["warmup_init"] or False)
            if warms_up and not OPTIONS["relative_step"].check(settings["relative_step"] or False):
                settings["relative_step"], sources["relative_step"] = True, set_by(self.title)
                note(f"{self.title} switches relative_step on, because warmup_init is on.")
        if self.fused_by and "fused_back_pass" in settings:
            settings["fused_back_pass"], sources["fused_back_pass"] = True, in_file(self.keys.where(self.fused_by))
            if self._is_their_adafactor(self.name()) and "stochastic_rounding" not in sources:  # only that pass has it
                settings["stochastic_rounding"], sources["stochastic_rounding"] = True, set_by(self.title)
        for key, value in self.arguments().items():
            if isinstance(value, str) and not value.isprintable():
                warn(f"{self.title} reads {key} as {value!r}. In a path, write / or two backslashes for each one.")

    def counterparts(self) -> Mapping[str, Counterpart]:
        """The GUI has fields for LoRA+, and the scripts take it among the network's arguments."""
        fields = (key for key in _LORA_PLUS if not is_alike(self.keys.get(key) or 0, 0))
        given = re.findall(r"loraplus_\w*lr_ratio(?=\s*=)", str(self.keys.get("network_args") or ""))
        ratios = [*fields, *given]
        return {
            "clip_grad_norm": Counterpart("max_grad_norm", self.clips),
            "loraplus_ratio": Counterpart([*ratios, *_LORA_PLUS][0], bool(ratios)),
        }

    def faults(self, entry: Entry, settings: Mapping[str, Any]) -> list[str]:
        name, faults = self.name(), list[str]()
        is_theirs = self._is_their_adafactor(name)
        if "." in name and not self.imports(name):
            faults.append(f"it takes only the short name of {name}")
        if self.is_ours and name != own_names.CLASS_PATH:
            faults.append(f"it takes {own_names.CLASS_PATH}, and not {name}")
        faults += optimizer_args.faults(self.given_arguments, capitalises=self.capitalises)
        if self.has("token_string") and entry.keeps_average(settings):
            faults.append("a textual inversion never saves an optimizer's average")
        if self.fused_by:
            if not self._can_fuse(settings):
                faults.append(f"{self.keys.where(self.fused_by)} needs its own Adafactor or stepforge's core")
            elif not is_theirs and self.keys.get("mixed_precision") == "fp16":
                faults.append(f"{self.fused_key} on stepforge's core needs a mixed_precision other than fp16")
            if self._is_above("gradient_accumulation_steps", 1):
                faults.append(f"{self.fused_key} needs gradient_accumulation_steps to be 1")
        if is_theirs and settings["relative_step"]:
            faults += [f"Adafactor's relative step needs {key} to be 0" for key in _WARM_UPS if self._is_above(key, 0)]
        return faults

    def has_key_for(self, name: str, setting: str) -> bool:
        if setting == "no_schedule":
            return _has_no_scheduler(name)
        can_fuse = self._is_their_adafactor(name) or names.is_our_class(name) or self.wants_takeover(name)
        return setting == "fused_back_pass" and bool(self.fused_key) and can_fuse

    def edit_optimizer(self, request: Request) -> list[str]:
        """The scripts skip the scheduler for a name ending in ScheduleFree. Our class needs `no_schedule` instead."""
        holds_rate = not (request.is_switch or "no_schedule" in request.changed) and _has_no_scheduler(self.name())
        left_out = super().edit_optimizer(request)
        if holds_rate and self.is_ours:
            self.set_arguments({"no_schedule": True})
            self.derived |= {"no_schedule"}
            self.warnings.append(f"no_schedule is now on, since {self.title} had no scheduler for the old class.")
        return left_out

    def edit_other_keys(self, request: Request) -> Mapping[str, Any]:
        is_theirs, was_fused = self._is_their_adafactor(self.name()), bool(self.fused_by)
        wanted = bool(request.settings.get("fused_back_pass", was_fused))
        if self.fused_key and (wanted and self._can_fuse(request.settings)) != was_fused:
            self.keys.set(self.fused_key, not was_fused)
        if self.keys.get("lr_scheduler") == "adafactor" and not (is_theirs and request.settings["relative_step"]):
            self.keys.set("lr_scheduler", "constant")
            self.warnings.append("The adafactor scheduler needs Adafactor's relative step, so it is now constant.")
        if _has_no_scheduler(self.name()):
            self.derived |= {"no_schedule"}
        return request.settings

    def rates(self) -> Rates:
        base = self.keys.rate_or("learning_rate", self.default_rate)
        if not self.may_train_network:
            return self.rates_of(base, None, [], bool(base.value), follows=False)
        unet = self.keys.rate("unet_lr")
        is_unet_only = self.is_leco or self.keys.is_on("network_train_unet_only")
        encoders = [] if is_unet_only else self.keys.rates("text_encoder_lr")
        follows = not encoders and not is_unet_only
        trains_unet = (unet or base).value and not self.keys.is_on("network_train_text_encoder_only")
        return self.rates_of(base, unet if trains_unet else None, encoders, bool(trains_unet), follows)

    def rates_of(self, base: Rate, unet: Rate | None, encoders: list[Rate], trains_unet: bool, follows: bool) -> Rates:
        """Assemble the rates. `follows` says whether a network's text encoder trains at the base rate."""
        others = [rate for rate in (*encoders, *self.keys.rates(*_TEXT_ENCODERS, *_LAYERS)) if rate.value]
        own = unet if trains_unet or not others else others.pop(0)
        by_pattern = "network_reg_lrs" in str(self.keys.get("network_args") or "")
        by_block = "block_lr" if self.keys.get("block_lr") else "network_reg_lrs" if by_pattern else None
        return Rates(base, own, others, shares_base=follows and trains_unet, by_block=by_block)

    def _can_fuse(self, settings: Mapping[str, Any]) -> bool:
        name = self.name()
        is_ours = names.is_our_class(name) or (self.wants_takeover(name) and not settings.get(USE_LIBRARY))
        return self._is_their_adafactor(name) or (is_ours and pick(self.entry(), settings).on_core)

    def _is_above(self, key: str, limit: int) -> bool:
        try:
            return float(str(self.keys.get(key)).removesuffix("%")) > limit
        except ValueError:  # it is not there, or in a variable
            return False

    def _is_their_adafactor(self, name: str) -> bool:
        return name.casefold() == "adafactor"
