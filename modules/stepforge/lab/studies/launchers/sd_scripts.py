"""Starts one of sd-scripts' scripts, from a config or from the command in a user's script."""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from stepforge.errors import ConfigError
from stepforge.jobs.trainers.kohya.sd_scripts import SdScriptsReader
from stepforge.lab.studies.launchers.launcher import Launcher, Run
from stepforge.trainer_files.documents import to_text
from stepforge.trainer_files.documents.script.variables import first_unknown
from stepforge.trainer_files.kohya.command import CommandFile
from stepforge.trainer_files.kohya.easy_training_scripts import EasyFile
from stepforge.trainer_files.kohya.gui import GuiFile
from stepforge.utils.files import user_path, write_text

# The keys that a copy lacks. TOML has no null, which is the only value that switches most of them off.
_DROPPED = re.compile(
    r"sample_(at_first|every_n_\w+|prompts)|save_(every_n|last_n|n_epoch|state)\w*|huggingface_\w+|async_upload"
    r"|resume\w*|initial_(epoch|step)|skip_until_initial_step|log_\w+|logging_dir|wandb_\w+|console_log_file"
    r"|config_file|output_(config|dir|name)|debug_dataset|seed|validate_every_n_\w+"
)
_NO_VALIDATION = {"validate_every_n_epochs": 10**6}  # the script's own, which keep_best makes needless
_PATHS = ("dataset_config", "train_data_dir", "pretrained_model_name_or_path")
_SEVERAL_CARDS = re.compile(r"torchrun|--(multi_gpu|use_deepspeed|use_fsdp)|--num_processes[ =]+(?!1\b)")
_NAME_IT = "A shell or batch script with the training command would name it."
_CURES_IN_GUIS = {
    GuiFile: 'Press "Print training command", and sweep the config that it names plus any additional parameters.',
    EasyFile: 'Choose "Save Runtime Toml", and sweep the config.toml that it writes, with a dataset_config added.',
}


class SdScriptsLauncher(Launcher):
    reader: SdScriptsReader

    def check(self) -> list[str]:
        file, arguments = self.reader.file, self.reader.arguments
        if cure := _CURES_IN_GUIS.get(type(file)):
            raise ConfigError(f"only {file.title} knows what it hands to sd-scripts for these fields. {cure}")
        notes = ["Each run is one process on the first card, whatever accelerate is set up to do."]
        notes += ["The runs start at the beginning, and do not resume yours."] * arguments.is_on("resume")
        if isinstance(file, CommandFile):
            _require_plain(file)
            notes.append("Only the script's training command is run. Set any variables that it needs in this terminal.")
        if not (self._script and (self.root / self._script).is_file()):
            unknown = " ".join(self.reader.job().unknown) or f"{self.root} has no {self._script}."
            raise ConfigError(f"it does not show which of the scripts trains it. {unknown} {_NAME_IT}")
        if arguments.is_on("cache_latents_to_disk") or arguments.is_on("cache_text_encoder_outputs_to_disk"):
            return [*notes, "The runs share the cache that sd-scripts keeps beside the images, as your own runs do."]
        if arguments.is_on("cache_latents"):
            notes.append("Each run encodes the images anew. cache_latents_to_disk shares that work, beside the images.")
        return notes

    @property
    def _script(self) -> str:
        name = self.reader.arguments.script or self.reader.script
        return name and f"{name}.py"

    @property
    def seed(self) -> int | None:
        return self.reader.arguments.whole("seed") if self.reader.arguments.get("seed") is not None else None

    @property
    def start_folder(self) -> Path:
        """The scripts run from anywhere, so it is the likely folder in which most of the config's paths exist."""
        file, paths = self.reader.file, [self.reader.arguments.text(key) for key in _PATHS]
        folders = [Path.cwd(), self.root, *file.document.path.parents]
        if isinstance(file, CommandFile) and (entered := file.script.folders_entered()):
            folders.insert(0, folders[2].joinpath(*(user_path(each.replace("\\", "/")) for each in entered)))
        return max(filter(Path.is_dir, folders), key=lambda folder: sum((folder / each).exists() for each in paths))

    def keys(self, run: Run) -> Mapping[str, Any]:
        return {"output_dir": run.folder.as_posix(), "output_name": "model", "seed": run.seed, **_NO_VALIDATION}

    def write(self, run: Run) -> Path:
        """One table, as the scripts make of a config's sections. A command's own flags stay flags."""
        tables = [layer.table for layer in self.reader.file.keys.layers if isinstance(layer.table, dict)]
        values = {key: value for table in tables for key, value in table.items() if not isinstance(value, dict)}
        kept = {key: value for key, value in values.items() if not _DROPPED.fullmatch(key)}
        write_text(path := run.folder / "config.toml", to_text({**kept, **self.keys(run)}, "toml"))
        return path

    def command(self, config: Path, run: Run) -> list[str]:
        file = self.reader.file
        flags = file.data if isinstance(file, CommandFile) else {}
        words = [word for flag, values in flags.items() if not _DROPPED.fullmatch(flag[2:]) for word in (flag, *values)]
        # Given last, these also win over an abbreviation among the flags.
        ours = [f"--{key}={value}" for key, value in {"config_file": config, **self.keys(run)}.items()]
        return [str(self.python), str(self.root / self._script), *words, *ours]


def _require_plain(file: CommandFile) -> None:
    """A script is never run, since it may do anything. Its command must therefore be known from its text."""
    command, cure = file.commands[0], "Write the settings out in one command, or in a TOML config."
    if file.commands[1:]:
        raise ConfigError(f"it has {len(file.commands)} training commands. {cure}")
    words = [word for values in file.data.values() for word in values]
    if variable := next(iter(command.variables), None) or first_unknown(words):
        raise ConfigError(f"only running it would show what {variable} holds. {cure}")
    if file.script.stray_flags() or file.script.has_broken_line():
        raise ConfigError(f"a continuation mark is missing, or has a space after it. {cure}")
    if "--config_file" in file.data and len(file.keys.layers) == 1:
        raise ConfigError(f"its --config_file cannot be read. {cure}")
    if found := _SEVERAL_CARDS.search(file.document.text, *command.statement.span):
        raise ConfigError(f"it trains with {found[0].strip(' =')}, and a sweep of sd-scripts runs on one card.")
