"""Whether this is a trainer's environment, whether the hook loads in a new process, and which seams hold."""

import json
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from stepforge.plugins.attaching.seams import BaseSeam, plugin_module
from stepforge.trainer_files import hook_file
from stepforge.trainer_files.trainers import ONETRAINER, Trainer
from stepforge.utils.check import Check
from stepforge.utils.commands import own_command, pip_command
from stepforge.utils.packages import is_installed

_TIMEOUT = 300  # seconds; a trainer imports all of its models
_OWN_ENVIRONMENTS = ("venv", "conda_env")  # the folders that OneTrainer's start scripts use


def examine(trainer: Trainer, root: Path | None) -> Iterator[Check]:
    """Run the checks of `stepforge status`. `root` is the trainer's folder, if it was found."""
    try:
        report = _probe(trainer, root)
    except ChildProcessError as error:
        yield _environment(trainer, root)
        yield Check("Hook", f"could not be checked, as a new process failed. {error}", failed=True)
        return
    yield _environment(trainer, root, report.get("import_error"))
    if trainer.name not in hook_file.attached():
        elsewhere = "loads in a new process all the same, through another .pth file."
        cure = f"does not load. `{own_command('attach', trainer.name)}` adds it."
        yield Check("Hook", elsewhere if report["hook_loaded"] else cure)
    elif report["hook_loaded"]:
        yield Check("Hook", "loads in a new process.")
    else:
        fault = f"does not load in a new process, which does not run {hook_file.hook_file(trainer)}."
        yield Check("Hook", fault, failed=True)
    if lack := why_no_page():
        yield Check("Report", lack)
    if root is not None:
        yield from _seams(list(plugin_module(trainer.name).Seam), report)


def why_no_page() -> str | None:
    return None if is_installed("plotly") else f"The page of plots needs plotly. Run: {pip_command('plotly')}"


def _probe(trainer: Trainer, root: Path | None) -> dict[str, Any]:
    """The report of `probe.py` from a new process. Raises `ChildProcessError` if it writes none."""
    with tempfile.TemporaryDirectory() as scratch:
        path = Path(scratch) / "report.json"
        command = [sys.executable, "-B", "-m", "stepforge.plugins.attaching.probe", trainer.name, str(path)]
        try:
            done = subprocess.run(command, cwd=root or scratch, capture_output=True, timeout=_TIMEOUT, check=False)
        except subprocess.TimeoutExpired:
            raise ChildProcessError(f"It took over {_TIMEOUT} s.") from None
        if not path.is_file():
            lines = done.stderr.decode(errors="replace").strip().splitlines()
            raise ChildProcessError(lines[-1] if lines else f"Its exit code was {done.returncode}.")
        report: dict[str, Any] = json.loads(path.read_text(encoding="utf-8"))
        return report


def _environment(trainer: Trainer, root: Path | None, import_error: str | None = None) -> Check:
    subject, title = "Environment", trainer.title
    if root is None and is_installed(trainer.needs):
        return Check(subject, f"has {trainer.possessive} packages. To check its seams, run this in its folder.")
    if root is None:
        fault = f"is not {trainer.possessive}, so the plugin will not reach it. Give its folder to the installer."
        return Check(subject, fault, failed=True)
    if import_error is not None:
        return Check(subject, f"cannot run the {title} in {root}. {import_error}", failed=True)
    own = [root / name for name in _OWN_ENVIRONMENTS if trainer is ONETRAINER and (root / name).is_dir()]
    if own and not any(folder.samefile(sys.prefix) for folder in own):
        return Check(
            subject, f"is not the one that {trainer.possessive} scripts start. Install stepforge in {own[0]}.", True
        )
    return Check(subject, f"runs the {title} in {root}.")


def _seams(seams: list[BaseSeam], report: dict[str, Any]) -> Iterator[Check]:
    held = [seam.title for seam in seams if seam.name in report["held"]]
    yield Check("Seams that hold", f"{len(held)} of {len(seams)}{': ' if held else ''}{', '.join(held)}.")
    for seam in (seam for seam in seams if seam.name in report["faults"]):
        yield Check(f"Seam: {seam.title}", f"{report['faults'][seam.name]}, so {seam.value}.", failed=True)
    if unchecked := [seam.title for seam in seams if seam.name not in (*report["held"], *report["faults"])]:
        yield Check("Seams not reached", f"{', '.join(unchecked)}.", failed=True)
    if report["unknown"]:
        yield Check("Settings", report["unknown"])
