"""Whether this is OneTrainer's environment, whether the hook loads in a new process, and which seams hold."""

import json
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from stepforge.errors import ConfigError
from stepforge.hosts.onetrainer import switch
from stepforge.hosts.onetrainer.host import Seam
from stepforge.hosts.onetrainer.patches import is_onetrainers
from stepforge.utils.finding import Finding
from stepforge.utils.packages import is_installed

_PATIENCE = 300  # seconds; OneTrainer imports all of its models
_OWN_ENVIRONMENTS = ("venv", "conda_env")  # the folders that its start scripts use


def find_onetrainer(given: Path | None = None) -> Path | None:
    """Its folder: the given one, or else the one that holds this environment or the working directory."""
    if given is not None:
        if not is_onetrainers(given / "modules"):
            raise ConfigError(f"{given} is not OneTrainer's folder, which has modules/trainer/GenericTrainer.py.")
        return given.resolve()
    nearby = [folder for start in (Path(sys.prefix), Path.cwd()) for folder in (start, *start.parents)]
    return next((folder for folder in nearby if is_onetrainers(folder / "modules")), None)


def examine(root: Path | None) -> Iterator[Finding]:
    report = _probe(root)
    yield _environment(root, report)
    if isinstance(report, str):
        yield Finding("Hook", f"could not be checked, as a new process failed. {report}", failed=True)
        return
    if not switch.is_enabled():
        elsewhere = "loads in a new process all the same, through another .pth file."
        yield Finding(
            "Hook", elsewhere if report["hook_loaded"] else "does not load. `stepforge onetrainer enable` adds it."
        )
    elif report["hook_loaded"]:
        yield Finding("Hook", "loads in a new process.")
    else:
        yield Finding("Hook", f"does not load in a new process, which does not run {switch.hook_file()}.", failed=True)
    if root is not None:
        yield from _seams(report)


def _probe(root: Path | None) -> dict[str, Any] | str:
    """The report, or why there is none."""
    with tempfile.TemporaryDirectory() as scratch:
        path = Path(scratch) / "report.json"
        command = [sys.executable, "-B", "-m", "stepforge.hosts.onetrainer.probe", str(path)]
        try:
            done = subprocess.run(command, cwd=root or scratch, capture_output=True, timeout=_PATIENCE, check=False)
        except subprocess.TimeoutExpired:
            return f"It took over {_PATIENCE} s."
        if not path.is_file():
            lines = done.stderr.decode(errors="replace").strip().splitlines()
            return lines[-1] if lines else f"Its exit code was {done.returncode}."
        report: dict[str, Any] = json.loads(path.read_text(encoding="utf-8"))
        return report


def _environment(root: Path | None, report: dict[str, Any] | str) -> Finding:
    subject = "Environment"
    if root is None and is_installed("mgds"):
        return Finding(subject, "has OneTrainer's packages. To check its seams, name its folder with --onetrainer.")
    if root is None:
        return Finding(
            subject, "is not OneTrainer's, so the plugin will not reach it. Install stepforge in its venv.", True
        )
    if not isinstance(report, str) and "import_error" in report:
        return Finding(subject, f"cannot run the OneTrainer in {root}. {report['import_error']}", failed=True)
    own = [root / name for name in _OWN_ENVIRONMENTS if (root / name).is_dir()]
    if own and not any(folder.samefile(sys.prefix) for folder in own):
        return Finding(subject, f"is not the one that OneTrainer's scripts start. Install stepforge in {own[0]}.", True)
    return Finding(subject, f"runs the OneTrainer in {root}.")


def _seams(report: dict[str, Any]) -> Iterator[Finding]:
    held = [seam.title for seam in Seam if seam.name in report["held"]]
    yield Finding("Seams that hold", f"{len(held)} of {len(Seam)}{': ' if held else ''}{', '.join(held)}.")
    for seam in (seam for seam in Seam if seam.name in report["faults"]):
        yield Finding(f"Seam: {seam.title}", f"{report['faults'][seam.name]}, so {seam.value}.", failed=True)
    if unchecked := [seam.title for seam in Seam if seam.name not in (*report["held"], *report["faults"])]:
        yield Finding("Seams not reached", f"{', '.join(unchecked)}.", failed=True)
    if report["unknown"]:
        yield Finding("Settings", report["unknown"])
