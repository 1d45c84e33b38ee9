"""A config of kohya's GUI (commit 45088f0), which hands its fields to sd-scripts."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from functools import cached_property
from typing import Any

from stepforge.errors import ConfigError
from stepforge.notices import warn
from stepforge.trainer_files.common.class_file import as_name
from stepforge.trainer_files.common.optimizer_class import is_alike
from stepforge.trainer_files.common.rates import Rates
from stepforge.trainer_files.common.tables import Layer, Table, Tables, layers_in, one_table
from stepforge.trainer_files.common.trainer_file import Request, Source
from stepforge.trainer_files.documents import Document
from stepforge.trainer_files.documents.changes import changes_between
from stepforge.trainer_files.documents.limits import MAX_ARGUMENT_TEXT
from stepforge.trainer_files.documents.script.commands import bare_command
from stepforge.trainer_files.documents.script.editing import edit_bare
from stepforge.trainer_files.kohya import optimizer_args
from stepforge.trainer_files.kohya.flags import Flags
from stepforge.trainer_files.kohya.names import FUSED
from stepforge.trainer_files.kohya.sd_scripts import SdScriptsFile, has_kohyas_keys, keys_in, tables_of

_EXTRA = "additional_parameters"


def _holds_text(value: Any) -> bool:
    return isinstance(value, str) or (isinstance(value, list) and any(map(_holds_text, value)))


class GuiFile(SdScriptsFile):
    """The GUI's fields. `additional_parameters` goes on the command line, so it wins over the others."""

    title = "kohya's GUI"
    name_key = "optimizer"

    @classmethod
    def recognises(cls, document: Document) -> bool:
        """The GUI saves presets as JSON, and keeps its fields' start values in a TOML file."""
        basic = document.data.get("basic")
        is_its_form = document.syntax == "json" or (isinstance(basic, dict) and "optimizer" in basic)
        return is_its_form and "optimizer_type" not in keys_in(document) and has_kohyas_keys(document)

    @cached_property
    def fields(self) -> Tables:
        return tables_of(list(layers_in(self.data)))

    @cached_property
    def extra(self) -> dict[str, list[str]]:
        text = as_name(self.fields.get(_EXTRA) or "", _EXTRA)
        if len(text) > MAX_ARGUMENT_TEXT:
            raise ConfigError(f"{_EXTRA} is longer than any command line.")
        return bare_command(text).data

    @cached_property
    def keys(self) -> Tables:
        return replace(self.fields, layers=[*self.fields.layers, Layer(Flags(self.extra), f"--{{}} in {_EXTRA}")])

    @property
    def fused_key(self) -> str | None:
        """Each model's section has a switch of its own. The LoRA tab passes on only SD3's."""
        if FUSED in Flags(self.extra):
            return FUSED
        if self.fields.is_on("sd3_checkbox"):
            return f"sd3_{FUSED}"
        if "LoRA_type" in self.data:
            return None
        return f"flux_{FUSED}" if self.fields.is_on("flux1_checkbox") else FUSED

    @property
    def clips(self) -> bool:
        """The GUI drops a field of 0, which leaves the scripts' default. Only a flag can switch clipping off."""
        return not is_alike(Flags(self.extra).get("max_grad_norm"), 0)

    @property
    def is_lora(self) -> bool:
        return "LoRA_type" in self.data or self.fields.get("unet_lr") is not None

    @property
    def given_arguments(self) -> Any:
        """The GUI drops the field's double quotes, and splits it at every space."""
        given = super().given_arguments
        return given.replace('"', "").split() if isinstance(given, str) else given

    def set_arguments(self, changes: Mapping[str, Any]) -> None:
        """A quoted text cannot pass through `additional_parameters`, so it moves all arguments to their field."""
        flags = Flags(self.extra)
        if "optimizer_args" in flags and any(map(_holds_text, changes.values())):
            self.fields.set("optimizer_args", " ".join(flags.pop("optimizer_args")))
        super().set_arguments(changes)

    def store_arguments(self, table: Table, old: Any, changes: Mapping[str, Any]) -> None:
        if isinstance(table, Flags):  # the GUI would quote brackets, and the script would get the quotes
            table["optimizer_args"] = optimizer_args.tokens(optimizer_args.edited(old, changes, brackets=False))
        elif "optimizer_args" not in Flags(self.extra):
            quote = '"' if str(table.get("optimizer_args")).lstrip().startswith('"') else ""
            tokens = optimizer_args.tokens(optimizer_args.edited(old, changes))
            tokens = ["".join(optimizer_args.escaped(token, r'[\s"]').split()) for token in tokens]
            table["optimizer_args"] = " ".join(f"{quote}{token}{quote}" for token in tokens)

    def adjust(self, settings: dict[str, Any], sources: dict[str, Source]) -> None:
        super().adjust(settings, sources)
        if self.is_lora and self.keys.get("unet_lr") is None:
            warn("The file has no unet_lr, so whatever that field of kohya's GUI holds will win over learning_rate.")

    def rates(self) -> Rates:
        """The GUI drops a rate of 0. If any part has a rate, it trains only the parts that have one."""
        base = self.keys.rate_or("learning_rate", 1e-4 if self.is_lora else 1e-5)
        if not base.value:
            base = replace(base, value=self.default_rate, is_in_file=False)
        unet = next((rate for rate in self.keys.rates("unet_lr") if rate.value), None)
        encoders = [rate for rate in self.keys.rates("text_encoder_lr", "t5xxl_lr") if rate.value]
        flags = one_table(Flags(self.extra))
        if flags.is_on("network_train_unet_only"):
            encoders = []
        skips_unet = bool(encoders) and unet is None and self.keys.get("unet_lr") is not None
        trains_unet = not (skips_unet or flags.is_on("network_train_text_encoder_only"))
        return self.rates_of(base, unet, encoders, trains_unet, follows=False)

    def edit(self, request: Request) -> list[str]:
        with self.editing_extra():
            return super().edit(request)

    def convert_rates(self, convert: Callable[[float], float]) -> None:
        with self.editing_extra():
            super().convert_rates(convert)

    @contextmanager
    def editing_extra(self) -> Iterator[None]:
        """Writes what the block changes in `extra` back into its field."""
        before = dict(self.extra)
        yield
        if changes := changes_between(before, self.extra):
            self.fields.set(_EXTRA, edit_bare(self.fields.get(_EXTRA) or "", changes))
