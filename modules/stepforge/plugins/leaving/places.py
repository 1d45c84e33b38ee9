"""Where each trainer keeps its saved state, and a name for the copy that does not disturb the trainer."""

import os
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path

from stepforge.errors import ConfigError, StateError
from stepforge.interop.stock_classes import OPTIMI_LION

AFRESH = "Finish the run with stepforge, or begin a new one from its saved model."
SHARDED = f"The state is in the shards of FSDP or DeepSpeed's ZeRO, and cannot be converted. {AFRESH}"
ONETRAINER_STATE = Path("optimizer/optimizer.pt")

_OPTIMIZER_FILE = re.compile(r"optimizer(_\d+)?\.bin|optimizer\.pt|mp_rank_\d+_model_states\.pt")
_SHARDS = ("*_optim_states.pt", "*.distcp", "optimizer*_rank*.bin", "rank*-of-*-optimizer.pt")
_NUMBERED = re.compile(r"checkpoint(-\d+.*)")
_LATEST = "latest"  # DeepSpeed's file with the name of the checkpoint to resume from


@dataclass(frozen=True)
class SavedState:
    root: Path  # the file or folder that is copied
    files: list[Path]  # those that may hold an optimizer's state
    copy: Path  # the usual place for the copy
    advice: str  # how to go on, with {copy} for the copy's path
    sorted_by: str = ""  # the trainer, if it resumes from the last name in the folder around `root`
    preferred: tuple[str, ...] = ()  # the classes that this trainer builds in place of the usual ones
    left_out: frozenset[Path] = frozenset()
    added: Mapping[str, str] = field(default_factory=dict)  # the texts of further files, by name

    def check_output(self, output: Path) -> None:
        """Refuse a place where the copy would replace something, or mislead the trainer."""
        if os.path.lexists(output):
            raise ConfigError(f"{output} exists. Delete it, or name another place with --output.")
        if output.resolve().is_relative_to(self.root.resolve()):
            raise ConfigError(f"{output} lies inside {self.root.name}, which is to stay as it is.")
        if output.parent.resolve() != self.root.parent.resolve():
            return
        if self.sorted_by and not output.name.startswith(self.root.name):
            raise ConfigError(
                f"{self.sorted_by} orders its backups by name, so it could take {output.name} for newer than all later "
                f"ones. Begin the name with {self.root.name}, or choose a folder elsewhere."
            )
        is_counted = _NUMBERED.fullmatch(self.root.name) and output.name.startswith("checkpoint")
        if self.root.is_dir() and (is_counted or _is_accelerates(self.root)):
            raise ConfigError(
                f"The trainer would count {output.name} among its checkpoints, and might delete it or another. "
                f"Leave out --output, and the copy is {self.copy}."
            )


def is_sharded(path: Path) -> bool:
    """Whether this is a shard of an optimizer's state, or a checkpoint's folder with such shards."""
    if not path.is_dir():
        return any(map(path.match, _SHARDS))
    return any(any(path.glob(folder + name)) for name in _SHARDS for folder in ("", "*/"))


def locate(path: Path, *, has_output: bool = False) -> SavedState:
    """The saved state at `path`. A file in a trainer's state stands for all of it, unless its copy `has_output`."""
    path = Path(os.path.abspath(path))  # noqa: PTH100  # a link's copy belongs beside the link
    if not path.exists():
        raise ConfigError(f"{path} does not exist. Name a trainer's saved state, or an optimizer's file.")
    if is_sharded(path):
        raise StateError(f"{path}: {SHARDED}")
    if path.match(ONETRAINER_STATE.as_posix()) and _is_onetrainers(path.parents[1]):
        return _folder(path.parents[1])
    if path.is_dir():
        return _folder(path)
    if path.name == "optimizer.pt" and _is_ai_toolkits(path.parent):
        return _folder(path.parent)
    marks = ("random_states_*.pkl", "trainer_state.json", "mp_rank_*_model_states.pt")
    if _OPTIMIZER_FILE.fullmatch(path.name) and not has_output and any(any(path.parent.glob(each)) for each in marks):
        return locate(path.parent)
    if path.suffix == ".safetensors":
        raise ConfigError(f"{path} is a model, which needs no converting. Name the trainer's saved state.")
    if path.suffix == ".ckpt":  # Lightning takes the newest file that begins with "last" for its last
        return SavedState(path, [path], path.with_name(f"stock-{path.name}"), "Resume from it with ckpt_path.")
    advice = f"Have the trainer load it in place of {path.name}."
    return SavedState(path, [path], path.with_stem(f"{path.stem}-stock"), advice)


def _folder(folder: Path) -> SavedState:
    beside, files = folder.parent / f"{folder.name}-stock", _optimizer_files(folder)
    if _is_onetrainers(folder):
        advice = "OneTrainer continues from the last name in its backup folder."
        return SavedState(folder, [folder / ONETRAINER_STATE], beside, advice, "OneTrainer")
    if files and _is_ai_toolkits(folder):
        advice = "ai-toolkit reads only optimizer.pt. Rename that file, and put the copy in its place under that name."
        return SavedState(folder / "optimizer.pt", [folder / "optimizer.pt"], folder / "optimizer-stock.pt", advice)
    if not files and (folder / _LATEST).is_file():
        tag = folder / (folder / _LATEST).read_text(encoding="utf-8", errors="replace").strip()
        if tag.parent == folder and tag.is_dir() and _optimizer_files(tag):
            return _diffusion_pipes(tag)
    if not files:
        inner = [each for each in folder.iterdir() if each.is_dir() and _holds_state(each)]
        newest = f" The newest in it is {max(inner, key=os.path.getmtime)}." if inner else ""
        raise ConfigError(f"{folder} has no optimizer's file. Name the folder of one saved state.{newest}")
    if files[0].name.startswith("mp_rank") and (folder.parent / _LATEST).is_file():
        return _diffusion_pipes(folder)
    preferred = (OPTIMI_LION,) if any(folder.glob("training_state*.json")) else ()  # SimpleTuner's
    if numbered := _NUMBERED.fullmatch(folder.name):
        # These trainers count and delete what begins with "checkpoint". diffusers reads the step after the first dash.
        advice = (
            'Set resume_from_checkpoint to {copy} until the run has saved again, as "latest" does not find it. '
            f"For diffusers' scripts, the copy must lie beside the original, with a name like stock{numbered[1]}."
        )
        return SavedState(folder, files, folder.with_name(f"stock{numbered[1]}"), advice, preferred=preferred)
    if _is_accelerates(folder):
        return SavedState(folder, files, folder.parents[1] / beside.name, "Give {copy} to accelerate's load_state.")
    return SavedState(folder, files, beside, "Resume from it in place of the original.", preferred=preferred)


def _diffusion_pipes(checkpoint: Path) -> SavedState:
    """It resumes a run's folder, from the checkpoint that `latest` names. The copy is a run with that one alone."""
    run = checkpoint.parent
    left_out = frozenset(each for each in run.iterdir() if each != checkpoint and each.suffix != ".toml")
    return SavedState(
        run,
        _optimizer_files(checkpoint),
        run.with_name(f"{run.name}-stock"),
        "Give {copy} to --resume_from_checkpoint. The run then goes on in that folder.",
        "diffusion-pipe",
        left_out=left_out,
        added={_LATEST: checkpoint.name},
    )


def _optimizer_files(folder: Path) -> list[Path]:
    return sorted(each for each in folder.iterdir() if _OPTIMIZER_FILE.fullmatch(each.name))


def _holds_state(folder: Path) -> bool:
    names = ("optimizer.bin", "optimizer.pt", ONETRAINER_STATE, _LATEST)
    return any(os.path.lexists(folder / name) for name in names)


def _is_accelerates(folder: Path) -> bool:
    """With automatic names, accelerate counts and deletes everything in the folder around this one."""
    return folder.parent.name == "checkpoints" and bool(re.fullmatch(r"checkpoint_\d+", folder.name))


def _is_onetrainers(folder: Path) -> bool:
    has_marks = any((folder / name).exists() for name in ("onetrainer_config", "meta.json"))
    return has_marks and (folder / ONETRAINER_STATE).is_file()


def _is_ai_toolkits(folder: Path) -> bool:
    """It keeps one optimizer.pt for a job, among all of the job's saves and a copy of its config."""
    config = folder / "config.yaml"
    return (folder / "optimizer.pt").is_file() and config.is_file() and b"training_folder" in config.read_bytes()
