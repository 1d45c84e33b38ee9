"""Tells a file's format by its shape."""

from typing import Literal

from stepforge import registry
from stepforge.errors import ConfigError
from stepforge.presets import kohya, kohya_names, native
from stepforge.presets.documents import Document

Format = Literal["stepforge", "onetrainer", "kohya"]

_KOHYA = {"optimizer_type", "optimizer_args", "unet_lr", "text_encoder_lr", "lr_scheduler", "network_dim"}
_KOHYA |= {"network_module", "pretrained_model_name_or_path", "use_8bit_adam", "use_lion_optimizer"}
_ONETRAINER = {"__version", "model_type", "training_method", "base_model_name", "clip_grad_norm", "epochs"}
_ONETRAINER_PREFIXES, _ONETRAINER_SUFFIX = ("optimizer_", "learning_rate_"), "_learning_rate"
# Top-level keys that both we and OneTrainer have.
_SHARED = {"optimizer", "learning_rate", "compile"}
_SHARED_TRAINING = {"batch_size", "resolution", "lora_rank", "lora_alpha", "samples"}


def format_of(document: Document) -> Format:
    data, named = document.data, document.data.get("optimizer")
    if native.FORMAT_KEY in data:
        return "stepforge"
    is_nested = isinstance(named, dict) and "optimizer" in named
    if not is_nested and any(_KOHYA.intersection(table) for table in kohya.tables(data)):
        return "kohya"
    keys = set(map(str, data))
    if document.syntax == "json":
        if keys & _ONETRAINER or any(
            k.startswith(_ONETRAINER_PREFIXES) or k.endswith(_ONETRAINER_SUFFIX) for k in keys
        ):
            return "onetrainer"
        has_others = not keys.issubset(native.KEYS)
        ours = keys.intersection(native.KEYS) - _SHARED - (_SHARED_TRAINING if has_others else set())
        if not ours and (is_nested or (named is not None and "gradient_accumulation_steps" in keys)):
            return "stepforge" if isinstance(named, dict) and "extra" in named else "onetrainer"
    names = [table["optimizer"] for table in kohya.tables(data) if isinstance(table.get("optimizer"), str)]
    elsewhere = bool(names) and not is_nested and not isinstance(named, str)
    return "kohya" if elsewhere or any(map(_is_kohyas_name, names)) else "stepforge"


def _is_kohyas_name(name: str) -> bool:
    try:
        entry, _ = kohya_names.find(name)
    except ConfigError:
        return False
    return name.strip().casefold() != entry.name.casefold() and registry.is_built_in(entry)
