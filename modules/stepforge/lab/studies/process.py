"""Finds a trainer's Python, and runs the trainer in it."""

import json
import os
import re
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path

from stepforge.errors import ConfigError, clipped
from stepforge.plugins.attaching.child import python_path
from stepforge.trainer_files.trainers import Trainer, pythons_in
from stepforge.utils.tables import printable

_PROBE = """
import importlib.util, json, sys, stepforge_hook
has = lambda name: importlib.util.find_spec(name) is not None
attached = {name: finder.takes_all for name, finder in stepforge_hook.finders.items()}
lacks = [name for name in (sys.argv[1], "filelock", "yaml", "typing_extensions") if not has(name)]
print(json.dumps([attached, lacks or ["keep_best"] * (not has("stepforge.best"))]))
"""
_TAIL_BYTES, _TAIL_LINES = 1 << 16, 20


def find_python(trainer: Trainer, root: Path, given: Path | None) -> tuple[Path, dict[str, bool]]:
    """The Python that runs the trainer, and what `stepforge attach` has attached there.

    It is the given one, that of an environment in the trainer's folder or in a GUI's around it, or this one.
    """
    if given and not given.is_file():
        raise ConfigError(f"--python: there is no file {given}.")
    for python in [given.absolute()] if given else [*pythons_in(root), *pythons_in(root.parent), Path(sys.executable)]:
        with tempfile.TemporaryDirectory() as scratch:
            command = [str(python), "-c", _PROBE, trainer.needs]
            done = subprocess.run(command, env=_variables(python), cwd=scratch, capture_output=True, check=False)
        try:
            attached, lacks = json.loads(done.stdout.splitlines()[-1])
        except (ValueError, IndexError):
            raise ConfigError(f"{python} cannot import stepforge. It ended with:\n{_last_lines(done.stderr)}") from None
        if trainer.needs in lacks and not given:
            continue
        if lacks := [name for name in lacks if name != trainer.needs]:
            raise ConfigError(f"{python} lacks {lacks[0]}. Install this release of stepforge in its environment.")
        return python, attached
    raise ConfigError(
        f"{root} has no environment with {trainer.possessive} packages, and this Python lacks them too. "
        f"Name the python that runs {trainer.title}, with --python."
    )


def _variables(python: Path) -> dict[str, str]:
    programs = os.pathsep.join(filter(None, [str(python.parent), os.environ.get("PATH")]))
    paths = {"PATH": programs, "PYTHONPATH": python_path()}
    return {**os.environ, **paths, "PYTHONUNBUFFERED": "1", "PYTHONIOENCODING": "utf-8"}


@contextmanager
def started(
    command: Sequence[str], trainer: str, variables: Mapping[str, str], folder: Path, log: Path, lock: Path
) -> Iterator[subprocess.Popen[bytes]]:
    """Start the trainer in `folder`, with stepforge attached. It and all that it starts end with the block."""
    with log.open("wb") as stream:
        process = subprocess.Popen(
            [sys.executable, str(Path(__file__).with_name("guard.py")), str(lock), *command],
            stdin=subprocess.PIPE,
            stdout=stream,
            stderr=stream,
            cwd=folder,
            env={**_variables(Path(command[0])), "STEPFORGE_SWEEP_ATTACHES": trainer, **variables},
            # Ctrl-C is for the sweep alone, or the trainer would take it for the end of a whole run.
            start_new_session=True,
            creationflags=getattr(subprocess, "CREATE_NEW_PROCESS_GROUP", 0),
        )
    try:
        yield process
    finally:
        process.communicate()  # which closes its input


def end_of(log: Path) -> str:
    with log.open("rb") as stream:
        stream.seek(max(log.stat().st_size - _TAIL_BYTES, 0))
        return _last_lines(stream.read())


def _last_lines(output: bytes) -> str:
    """As a terminal would leave them, where a progress bar has only its latest state."""
    text = re.sub(r"\x1b\[[\d;?]*[A-Za-z]", "", output.decode(errors="replace"))
    lines = [line.rstrip().rpartition("\r")[2].expandtabs() for line in text.split("\n")]
    return "\n".join(f"    {clipped(printable(line))}" for line in [*filter(str.strip, lines)][-_TAIL_LINES:])
