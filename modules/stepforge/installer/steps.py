"""Installing and undoing, in the trainer's own Python."""

import subprocess
import sys
import tempfile
from pathlib import Path

from stepforge.errors import ConfigError
from stepforge.installer import packages, portable, project
from stepforge.installer.asking import agrees
from stepforge.trainer_files import hook_file
from stepforge.trainer_files.trainers import TRAINERS, Trainer
from stepforge.utils.commands import own_command

_SUFFIX = ".bat" if sys.platform == "win32" else ".sh"
_UNCHANGED = "Nothing was changed."
_UPDATE = "Update and repair stepforge there? If the trainer is training, let it finish first."
_TAKE_ALL = """\
Shall {title} run its usual optimizers, such as AdamW, on stepforge too? Your configs stay as they are.
If not, stepforge runs only {by_default}."""
_NEXT = """
stepforge is installed. What to do next:

1. Start {title} as usual. If it is open, close it first.
   {runs}
2. To check a config before you train, paste this line into a terminal, with the config's file in place of CONFIG:
    {check}
3. To test the fast step on your card, paste this one:
    {doctor}

Start install{suffix} again to update or repair stepforge, and after you reinstall the trainer.
uninstall{suffix} removes it. The manual starts at {manual}"""
_CONVERT_FIRST = """
Finished models and LoRAs do not need stepforge. But {title} cannot be relied on to resume a run that stepforge saved.
To resume one without stepforge, convert it first, while stepforge is still installed. Paste this line into a terminal,
with the run's saved state, backup or optimizer file in place of PATH:
    {convert}
If a config names one of stepforge's optimizers, choose another optimizer in it."""


def install(trainer: Trainer, root: Path, *, takes_all: bool | None, asks: bool) -> int:
    """Returns the exit status. If `takes_all` is None, the earlier choice holds."""
    _check_torch(trainer)
    _check_writable()
    for path in portable.files_that_skip_hooks():
        print(f"This portable Python would not load stepforge, so the line 'import site' will be added to {path}.")
    if asks and not agrees(_UPDATE if packages.has_stepforge() else "Install stepforge there?", default=True):
        raise ConfigError(_UNCHANGED)
    if takes_all is None:
        takes_all = hook_file.attached().get(trainer.name)
    if takes_all is None:
        question = _TAKE_ALL.format(title=trainer.title, by_default=trainer.by_default)
        takes_all = not asks or agrees(question, default=True)
    packages.install()
    portable.allow_hooks()
    print(f"Attaching it to {trainer.title}, and checking that.\n")
    attach = [sys.executable, "-m", "stepforge", "attach", trainer.name, "--folder", str(root), *["--all"] * takes_all]
    with tempfile.TemporaryDirectory() as scratch:
        if subprocess.run(attach, cwd=scratch, check=False).returncode:
            raise ConfigError(
                f"stepforge is installed, but a check failed, as the lines above say. See that {trainer.title} itself "
                f"starts, download the latest stepforge, and start install{_SUFFIX} again. "
                f"uninstall{_SUFFIX} removes stepforge."
            )
    usual = "Its usual optimizers now run on stepforge, with your config as it is."
    print(
        _NEXT.format(
            title=trainer.title,
            runs=usual if takes_all else f"stepforge runs {trainer.by_default}.",
            check=own_command("check", "CONFIG"),
            doctor=own_command("doctor"),
            suffix=_SUFFIX,
            manual=project.FOLDER / "README.md",
        )
    )
    return 0


def undo(trainer: Trainer, *, asks: bool) -> int:
    """It needs nothing of the installed stepforge, which may be broken."""
    others = [TRAINERS[name].title for name in hook_file.attached() if name in TRAINERS and name != trainer.name]
    if trainer.name not in hook_file.attached() and (others or not packages.has_stepforge()):
        print(f"stepforge is not installed for {trainer.title} there. {_UNCHANGED}")
        return 0
    _check_writable()
    print(_CONVERT_FIRST.format(title=trainer.title, convert=own_command("convert", "PATH")))
    if asks and not agrees("Remove stepforge now? If the trainer is training, let it finish first.", default=False):
        raise ConfigError(_UNCHANGED)
    hook_file.detach(trainer)
    if others:
        print(f"\nstepforge is detached from {trainer.title}. It stays installed for {' and '.join(others)}.")
        return 0
    packages.uninstall()
    portable.restore()
    print(f"\nstepforge is removed, from {trainer.possessive} next start. To convert a run later, install it again.")
    return 0


def _check_torch(trainer: Trainer) -> None:
    version = packages.installed().get("torch")
    if version is None:
        raise ConfigError(
            f"This Python has no torch. Finish {trainer.possessive} own setup, see that it starts, and start the "
            f"installer again. {_UNCHANGED}"
        )
    if project.release(version) < (oldest := project.oldest_torch()):
        raise ConfigError(
            f"{trainer.title} has torch {version}, and stepforge needs {oldest[0]}.{oldest[1]} or newer. Update the "
            f"trainer and its torch by its own instructions, and start the installer again. {_UNCHANGED}"
        )


def _check_writable() -> None:
    probe = packages.FOLDER / "stepforge-may-write"  # os.access says yes to any folder on Windows
    try:
        probe.touch()
        probe.unlink()
    except OSError as error:
        raise ConfigError(
            f"{packages.FOLDER} cannot be written: {error.strerror}. Start the installer as the user who installed "
            f"the trainer. {_UNCHANGED}"
        ) from None
