"""A shell, batch or PowerShell script that runs sd-scripts or musubi-tuner."""

import re
from functools import cached_property

from stepforge.documents import Document, read_document, script
from stepforge.errors import ConfigError, naming
from stepforge.hosts.common.tables import Layer, Tables, layers_in
from stepforge.hosts.common.trainer_file import Reading, Request
from stepforge.hosts.musubi_tuner.file import MODELS, MusubiFile, has_musubis_keys
from stepforge.hosts.sd_scripts.file import SdScriptsFile
from stepforge.hosts.sd_scripts.flags import Flags
from stepforge.notices import note, warn

# diffusers' scripts have --learning_rate and --optimizer too, and other defaults.
_OWN_FLAGS = {"--optimizer_type", "--optimizer_args", "--unet_lr", "--network_module", "--dataset_config"}
_SETTING_FLAG = rf"^(?![ \t]*(?:#|::|rem |REM )).*?{script.SETTING_FLAGS}\b"
_PROGRAMS = r"\w*train_network|train_db\w*|fine_tune|(sdxl|sd3|flux|lumina|anima)_train\w*|train_textual_inversion\w*"


class CommandFile(SdScriptsFile):
    """The command line wins over the --config_file that it names, so only the script is ever edited."""

    form = "command line"

    @classmethod
    def recognises(cls, document: Document) -> bool:
        program = script.commands(document.text)[0].program
        return not _OWN_FLAGS.isdisjoint(document.data) or bool(re.fullmatch(rf"({_PROGRAMS})\.py", program))

    @cached_property
    def commands(self) -> list[script.Command]:
        return script.commands(self.document.text)

    @cached_property
    def keys(self) -> Tables:
        flags = Flags(self.data)
        names_rate = "learning_rate" in flags or "unet_lr" in flags
        if variables := ", ".join(self.commands[0].variables[:10]):
            elsewhere = re.search(_SETTING_FLAG, self.document.text[: self.commands[0].start], re.MULTILINE)
            if elsewhere or not (names_rate or "config_file" in flags):
                raise ConfigError(f"its optimizer or rate may come from {variables}, and variables are not expanded.")
            warn(f"Variables are not expanded, so any flags in {variables} are not taken into account.")
        try:
            below = self._config_file(flags)
        except ConfigError as error:
            if not (names_rate and "optimizer_type" in flags):
                raise
            below = []
            warn(f"Only the command's own flags are read, because {error}")
        return Tables([*below, Layer(flags, "--{}")], flags)

    @property
    def may_train_network(self) -> bool:
        return "network_module" in self.keys.home or bool(re.search(r"network|^$", self.commands[0].program))

    def read(self) -> Reading:
        _ = self.keys  # its error says more than the warning below would
        if self.commands[1:]:
            note(f"The script has {len(self.commands)} training commands, and the first is read.")
        if self.commands[0].program and (stray := script.stray_flags(self.document.text)):
            warn(f"{stray[0]} is no part of the training command. The line before it may lack its continuation mark.")
        return super().read()

    def write(self, request: Request) -> list[str]:
        if request.changed and self.commands[1:]:
            raise ConfigError(f"it has {len(self.commands)} training commands, so it was left as it is.")
        return super().write(request)

    def _config_file(self, flags: Flags) -> list[Layer]:
        if "config_file" not in flags:
            return []
        name = str(flags["config_file"]).removesuffix(".toml") + ".toml"
        steps = [*script.folders_entered(self.document.text[: self.commands[0].start]), name]
        path = self.document.path.parent.joinpath(*(step.replace("\\", "/") for step in steps))
        with naming(f"its --config_file {path}"):
            data = read_document(path).data
        return [Layer(layer.table, f"{{}} in {name}", is_editable=False) for layer in layers_in(data)]


class MusubiCommandFile(CommandFile, MusubiFile):
    title = host = "musubi-tuner"

    @classmethod
    def recognises(cls, document: Document) -> bool:
        program, module = script.commands(document.text)[0].program, document.data.get("--network_module") or [""]
        is_its_program = re.fullmatch(rf"({MODELS})\w*_train(_network)?\.py", program)
        return bool(is_its_program) or (
            super().recognises(document) and has_musubis_keys(Flags(document.data), module[0])
        )
