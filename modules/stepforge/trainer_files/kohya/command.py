"""A shell, batch or PowerShell script that runs sd-scripts or musubi-tuner."""

import re
from collections.abc import Mapping
from functools import cached_property
from typing import Any

from stepforge.errors import ConfigError, naming
from stepforge.notices import note, warn
from stepforge.trainer_files.common.tables import Layer, Table, Tables, layers_in
from stepforge.trainer_files.common.trainer_file import Reading, Request
from stepforge.trainer_files.documents import Document, read_document, toml_text
from stepforge.trainer_files.documents.script.commands import Command, Script
from stepforge.trainer_files.documents.script.editing import UNSAFE
from stepforge.trainer_files.documents.script.variables import first_unknown
from stepforge.trainer_files.kohya import optimizer_args
from stepforge.trainer_files.kohya.flags import NOT_FILLED_IN, Flags
from stepforge.trainer_files.kohya.musubi_tuner import MODELS, MusubiFile, has_musubis_keys
from stepforge.trainer_files.kohya.sd_scripts import SdScriptsFile
from stepforge.utils.files import user_path

# diffusers' scripts have --learning_rate and --optimizer too, and other defaults.
_OWN_FLAGS = {"--optimizer_type", "--optimizer_args", "--unet_lr", "--network_module", "--dataset_config"}
_READ_FLAGS = ("--optimizer_type", "--optimizer_args", "--learning_rate", "--unet_lr", "--config_file")
_PROGRAMS = r"\w*train_network|train_(db|leco|textual_inversion)\w*|fine_tune|(sdxl|sd3|flux|lumina|anima)_train\w*"
_SWAPS_AVERAGES = r"train_network|^(sd3|flux|lumina|anima)_train"  # the scripts that call train() and eval()


def _script_of(document: Document) -> Script:
    assert document.script is not None
    return document.script


class CommandFile(SdScriptsFile):
    """A script's command line. Its flags win over its --config_file, so only the script is ever edited."""

    form = "command line"

    @classmethod
    def recognises(cls, document: Document) -> bool:
        command = _script_of(document).commands[0]
        program, is_gathered = command.program, bool(command.variables) and "--optimizer_type" in document.text
        return (
            is_gathered
            or not _OWN_FLAGS.isdisjoint(document.data)
            or bool(re.fullmatch(rf"({_PROGRAMS})\.py", program))
        )

    @property
    def script(self) -> Script:
        return _script_of(self.document)

    @property
    def commands(self) -> list[Command]:
        return self.script.commands

    @cached_property
    def keys(self) -> Tables:
        flags = Flags(self.data)
        names_rate = "learning_rate" in flags or "unet_lr" in flags
        if variables := ", ".join(self.commands[0].variables[:10]):
            if self.script.may_hide_settings() or not (names_rate or "config_file" in flags):
                raise ConfigError(f"its optimizer or rate may come from {variables}, {NOT_FILLED_IN}.")
            warn(f"The script does not show what {variables} holds, so any flags there are not taken into account.")
        written = self.script.written(_as_toml(named[0])) if (named := self.data.get("--config_file")) else None
        try:
            below = self._config_file(flags, written)
        except ConfigError as error:
            if not (names_rate and "optimizer_type" in flags):
                raise
            below = []
            warn(f"Only the command's own flags are read, because {error}")
        return Tables([*below, Layer(flags, "--{}")], flags)

    @property
    def may_train_network(self) -> bool:
        return "network_module" in self.keys.home or bool(re.search(r"network|leco|^$", self.commands[0].program))

    @property
    def swaps_averages(self) -> bool:
        program = self.commands[0].program
        return bool(re.search(_SWAPS_AVERAGES, program)) if program else super().swaps_averages

    def store_arguments(self, table: Table, old: Any, changes: Mapping[str, Any]) -> None:
        spelled = self.data.get("--optimizer_args", [])
        tokens = optimizer_args.tokens(optimizer_args.edited(old, changes))
        table["optimizer_args"] = [each if each in spelled else for_any_shell(each) for each in tokens]

    def read(self) -> Reading:
        _ = self.keys  # its error says more than the warning below would
        if self.commands[1:]:
            note(f"The script has {len(self.commands)} training commands, and the first is read.")
        if self.commands[0].program and (stray := self.script.stray_flags()):
            warn(f"{stray[0]} is no part of the training command. The line before it may lack its continuation mark.")
        if self.script.has_broken_line():
            warn("A space follows a continuation mark, which ends the command there. It is read as if there were none.")
        for flag in self.data:
            whole = [each for each in _READ_FLAGS if each.startswith(flag)]
            if len(whole) == 1 and whole != [flag]:
                warn(f"{self.title} takes {flag} for {whole[0]}, which is read here only when it is written in full.")
        return super().read()

    def edit(self, request: Request) -> list[str]:
        if self.commands[1:]:
            raise ConfigError(f"it has {len(self.commands)} training commands, so it was left as it is.")
        return super().edit(request)

    def _config_file(self, flags: Flags, written: str | None) -> list[Layer]:
        if "config_file" not in flags:
            return []
        name = _as_toml(str(flags["config_file"]))
        steps = [user_path(step.replace("\\", "/")) for step in (*self.script.folders_entered(), name)]
        path = self.document.path.parent.joinpath(*steps)
        with naming(f"its --config_file {path if written is None else name}"):
            data = read_document(path).data if written is None else _written_config(written)
        return [
            Layer(layer.table, f"{{}} in {name}", is_editable=False, takes_texts_for_on=True)
            for layer in layers_in(data)
        ]


def _as_toml(name: str) -> str:
    return name.removesuffix(".toml") + ".toml"


def for_any_shell(token: str) -> str:
    """Escape the characters in an argument's strings that sh, cmd or PowerShell would act on."""
    return optimizer_args.escaped(token, rf"{UNSAFE}|\\")


def _written_config(text: str) -> dict[str, Any]:
    """Parse a config that the script writes from a here-document. The optimizer and rates must be literals."""
    settings = "\n".join(line for line in text.split("\n") if re.search(r"optimizer|learning_rate|_lr\b", line))
    if first_unknown([text]) and (variable := re.search(r"[$`]\S*", settings)):
        raise ConfigError(f"it takes a value from {variable[0]}, {NOT_FILLED_IN}.")
    try:
        data: dict[str, Any] = toml_text.parse(text, [])
    except RecursionError:
        raise ConfigError("it is nested too deep.") from None
    return data


class MusubiCommandFile(CommandFile, MusubiFile):
    @classmethod
    def recognises(cls, document: Document) -> bool:
        program, module = _script_of(document).commands[0].program, document.data.get("--network_module") or [""]
        is_its_program = re.fullmatch(rf"({MODELS})\w*_train(_network)?\.py", program)
        return bool(is_its_program) or (
            super().recognises(document) and has_musubis_keys(Flags(document.data), module[0])
        )
