"""A config of musubi-tuner (commit 30c658c). It has sd-scripts' keys, fewer names, and a single rate."""

import re
from collections.abc import Collection, Mapping
from dataclasses import replace
from typing import Any

from stepforge.notices import note
from stepforge.registry import Entry
from stepforge.trainer_files.common.class_file import NO_VALIDATION
from stepforge.trainer_files.common.optimizer_class import OptimizerClass
from stepforge.trainer_files.common.rates import Rates
from stepforge.trainer_files.common.tables import layers_in
from stepforge.trainer_files.common.trainer_file import Source
from stepforge.trainer_files.documents import Document
from stepforge.trainer_files.kohya import names
from stepforge.trainer_files.kohya.sd_scripts import SdScriptsFile, has_kohyas_keys, keys_in

_OWN_KEYS = {"dit", "dit_high_noise", "text_encoder1", "text_encoder2", "t5", "task", "fp8_llm", "fp8_t5"}
_SHORT_NAMES = "AdamW AdamW8bit Adafactor"
MODELS = "wan|hv|fpack|framepack|flux_2|flux_kontext|qwen_image|zimage|kandinsky|hidream|ideogram|krea"


def has_musubis_keys(keys: Collection[str], network_module: Any) -> bool:
    if "pretrained_model_name_or_path" in keys:
        return False
    return not _OWN_KEYS.isdisjoint(keys) or bool(
        re.match(rf"musubi_tuner\.|networks\.lora_({MODELS})", str(network_module))
    )


class MusubiFile(SdScriptsFile):
    title = trainer_name = "musubi-tuner"
    takeover = replace(names.TAKEOVER, names=_SHORT_NAMES)
    validates = False

    @classmethod
    def recognises(cls, document: Document) -> bool:
        keys, tables = keys_in(document), [layer.table for layer in layers_in(document.data)]
        module = next((table["network_module"] for table in tables if "network_module" in table), None)
        return has_musubis_keys(keys, module) and (has_kohyas_keys(document) or {"dit", "dataset_config"} <= keys)

    @property
    def short_names(self) -> Mapping[str, OptimizerClass]:
        return {name: names.short_names()[name] for name in _SHORT_NAMES.split()}

    def imports(self, path: str) -> bool:
        return True

    def calls_eval(self, name: str) -> bool:
        return True

    def adjust(self, settings: dict[str, Any], sources: dict[str, Source]) -> None:
        super().adjust(settings, sources)
        if idle := [key for key in ("unet_lr", "text_encoder_lr") if self.keys.get(key) is not None]:
            note(f"{self.title} has one rate, and ignores {' and '.join(idle)}.")

    def faults(self, entry: Entry, settings: Mapping[str, Any]) -> list[str]:
        return super().faults(entry, settings) + [f"it {NO_VALIDATION}"] * settings["keep_best"]

    def rates(self) -> Rates:
        return Rates(self.keys.rate_or("learning_rate", self.default_rate))
