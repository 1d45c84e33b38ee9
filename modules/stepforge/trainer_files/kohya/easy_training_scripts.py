"""A config of LoRA Easy Training Scripts (commit ae5ce07), whose window hands each section's `args` to sd-scripts."""

import re
from collections.abc import Mapping
from functools import cached_property
from typing import Any

from stepforge.notices import note, warn
from stepforge.registry import Entry
from stepforge.trainer_files.common.class_file import as_name, refuse_unlike
from stepforge.trainer_files.common.optimizer_class import OptimizerClass
from stepforge.trainer_files.common.rates import Rates
from stepforge.trainer_files.common.tables import Layer, Table, Tables, table_at
from stepforge.trainer_files.common.trainer_file import Counterpart
from stepforge.trainer_files.documents import Document
from stepforge.trainer_files.kohya import names
from stepforge.trainer_files.kohya.sd_scripts import SdScriptsFile

_SECTIONS = ("general_args", "network_args", "optimizer_args", "flux_args", "textual_inversion_args", "extra_args")
_DROPDOWN = """AdamW AdamW8bit Lion SGDNesterov SGDNesterov8bit DAdaptAdam DAdaptAdaGrad DAdaptAdan DAdaptSGD AdaFactor
Prodigy Came RMSProp RAdamScheduleFree"""
_ITS_OWN = {"Came": "LoraEasyCustomOptimizer.came.CAME", "RMSProp": "LoraEasyCustomOptimizer.rmsprop.RMSProp"}


class EasyFile(SdScriptsFile):
    """The window's dropdown takes no class path, so one is written among the extra arguments, which win."""

    title = "Easy Training Scripts"
    capitalises = True

    @classmethod
    def recognises(cls, document: Document) -> bool:
        sections = (document.data.get(name) for name in _SECTIONS)
        return any(isinstance(section, dict) and isinstance(section.get("args"), dict) for section in sections)

    @cached_property
    def keys(self) -> Tables:
        layers = [Layer(self.section(name), f"{name}.args.{{}}") for name in _SECTIONS]
        return Tables(layers, layers[2].table)

    @property
    def clips(self) -> bool:
        """Always true: the window drops a value of 0, which leaves the scripts' default."""
        return True

    @property
    def swaps_averages(self) -> bool:
        return True

    @property
    def short_names(self) -> Mapping[str, OptimizerClass]:
        return {name: names.find(_ITS_OWN.get(name, name)) for name in _DROPDOWN.split()}

    def name(self) -> str:
        name = as_name(self.keys.get("optimizer_type") or "AdamW", "optimizer_type")
        if "." not in name or self.section("extra_args").get("optimizer_type"):
            return name
        if not name.casefold().endswith(".came"):
            warn(f"{self.title} turns every class path in its optimizer section into Came, and so {name} too.")
        return "Came"

    def set_name(self, name: str) -> None:
        extra = self.section("extra_args")
        if name in self.short_names:
            self.keys.home["optimizer_type"] = name
            extra.pop("optimizer_type", None)
        else:
            extra["optimizer_type"] = name
            note(f"{name} goes among the extra arguments, which win over the dropdown. Its package is needed there.")

    def find(self, name: str) -> OptimizerClass:
        if why := names.EASYS_OWN.get(name.casefold()):
            refuse_unlike(name, why)
        listed = {each.casefold(): built for each, built in self.short_names.items()}
        if name.casefold() not in listed and "." not in name and not self.section("extra_args").get("optimizer_type"):
            note(f"{name} is not in the dropdown of {self.title}, though a fork may have it.")
        return listed.get(name.casefold()) or names.find(name)

    def names_for(self, entry: Entry) -> list[str]:
        behind = [name for name, built in names.short_names().items() if built.entry is entry]
        return sorted([*super().names_for(entry), *behind], key=lambda name: name not in self.short_names)

    def counterparts(self) -> Mapping[str, Counterpart]:
        """Also looks for LoRA+ in `network_args`, which is a table here and so hidden from `keys`."""
        given = re.search(r"loraplus_\w*lr_ratio", str(self.section("network_args").get("network_args")))
        return {**super().counterparts(), **({"loraplus_ratio": Counterpart(given[0], True)} if given else {})}

    def store_arguments(self, table: Table, old: Any, changes: Mapping[str, Any]) -> None:
        table.setdefault("optimizer_args", {})
        super().store_arguments(table, old, changes)

    def rates(self) -> Rates:
        """The window drops a rate of 0, so that counts as unset."""
        base = self.keys.rate_or("learning_rate", 1e-4)
        if table_at(self.data, "train_mode").get("train_mode") == "textual_inversion":
            return Rates(base)
        unet = next((rate for rate in self.keys.rates("unet_lr") if rate.value), None)
        unet_only = self.keys.is_on("network_train_unet_only")
        encoders = [rate for rate in self.keys.rates("text_encoder_lr") if rate.value and not unet_only]
        trains_unet = not self.keys.is_on("network_train_text_encoder_only")
        return self.rates_of(base, unet if trains_unet else None, encoders, trains_unet, not (encoders or unet_only))

    def edited_data(self) -> dict[str, Any]:
        """The data without the empty sections that `section` has added."""
        was = self.document.data
        return {
            name: was[name] if name in _SECTIONS and not section["args"] and "args" not in was[name] else section
            for name, section in self.data.items()
            if name in was or section["args"]
        }

    def section(self, name: str) -> dict[str, Any]:
        section = self.data[name] = table_at(self.data, name)
        section["args"] = table_at(section, "args")
        args: dict[str, Any] = section["args"]
        return args
