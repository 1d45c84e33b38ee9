"""Slow work that runs in other processes, so that the window stays responsive. The window polls for results."""

import json
import queue
import subprocess
import sys
import tempfile
import threading
from contextlib import suppress
from pathlib import Path

from stepforge import OptimizerConfig
from stepforge.presets import Preset, write_preset

MODEL_SIZES = {
    "SDXL LoRA, rank 16": "sdxl-lora-r16",
    "Flux LoRA, rank 16": "flux-lora-r16",
    "SD 1.5 down blocks": "sd15-down-full",
    "SDXL UNet": "sdxl-full",
}


class Child:
    """A process that runs `python -m ...`, whose output can be read line by line without waiting."""

    def __init__(self, *arguments: str) -> None:
        self._process = subprocess.Popen(
            [sys.executable, "-X", "utf8", "-m", *arguments],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            encoding="utf-8",
            errors="replace",
            creationflags=getattr(subprocess, "CREATE_NO_WINDOW", 0),
        )
        self._lines: queue.SimpleQueue[str] = queue.SimpleQueue()
        self._reader = threading.Thread(target=self._read, daemon=True)
        self._reader.start()

    def _read(self) -> None:
        with self._process as process:
            for line in process.stdout or ():
                self._lines.put(line.rstrip())

    def tell(self, line: str) -> None:
        """Write a line to the process's standard input."""
        with suppress(OSError, ValueError):  # the process has ended, which `poll` reports
            print(line, file=self._process.stdin, flush=True)

    def poll(self) -> tuple[list[str], int | None]:
        """The lines since the last call, and the exit status, which is None until all output has been read."""
        status = None if self._reader.is_alive() else self._process.returncode
        return [self._lines.get() for _ in range(self._lines.qsize())], status

    def stop(self) -> None:
        self._process.kill()
        self._process.wait()


class DoctorCheck:
    """A run of `stepforge doctor`."""

    def __init__(self) -> None:
        self._child, self._lines = Child("stepforge", "doctor"), list[str]()

    def poll(self) -> tuple[bool, str] | None:
        """Whether a compiled step works on the first device, with the doctor's line on it. None while it runs."""
        lines, status = self._child.poll()
        self._lines += lines
        if status is None:
            return None
        verdict = next((line for line in self._lines if "Compiled step on" in line), None)
        if verdict is None:
            return False, f"The check itself failed: {' '.join(self._lines[-1:])}"
        return not verdict.startswith("FAIL"), " ".join(verdict.removeprefix("FAIL").split())

    def stop(self) -> None:
        self._child.stop()


class TrialProcess:
    """A run of the built-in trainer on digits. It writes only to a temporary folder."""

    def __init__(self, config: OptimizerConfig, steps: int) -> None:
        self.steps, self.losses, self.outcome = steps, list[float](), ""
        self.samples: Path | None = None
        self._last_words = ""
        self._folder = tempfile.TemporaryDirectory(prefix="stepforge-trial-", ignore_cleanup_errors=True)
        path = Path(self._folder.name) / "preset.json"
        write_preset(Preset(config, {"steps": steps}), path)
        self._child = Child("stepforge.lab.train.trial", str(path))

    def poll(self) -> None:
        """Update `losses`, `samples` and `outcome` from the run's output."""
        lines, status = self._child.poll()
        for line in lines:
            if line.startswith('{"loss"'):
                self.losses.append(json.loads(line)["loss"])
            elif line.startswith('{"samples"'):
                self.samples = Path(json.loads(line)["samples"])
            elif line:
                self._last_words = line
        if status is not None and not self.outcome:
            self.outcome = f"Failed: {self._last_words}" if status else "Finished."

    def stop(self) -> None:
        self.outcome = self.outcome or "Stopped."
        self._child.stop()

    def close(self) -> None:
        """Stop the run, and delete its files."""
        self.stop()
        self._folder.cleanup()


class EstimateProcess:
    """Asks `stepforge_ui.estimate` one question at a time. An answer is None until it is ready."""

    def __init__(self) -> None:
        self._child = Child("stepforge_ui.estimate")
        self._asked = ""
        self._answer: list[tuple[str, str]] | None = []

    def poll(self, config: OptimizerConfig, model_size: str | tuple[str, int], dtype: str) -> str | None:
        """A preset's memory. `model_size` is in `MODEL_SIZES`, or a model's path and a rank."""
        workload = MODEL_SIZES[model_size] if isinstance(model_size, str) else model_size
        answer = self._ask("describe", config.to_dict(), workload, dtype)
        return answer[0][1] if answer else None

    def check(self, path: Path, edited: OptimizerConfig | None, card: float | None) -> list[tuple[str, str]] | None:
        """The lines about a trainer's job, each with its kind. They follow the file when it is saved."""
        version = None
        with suppress(OSError):  # the answer names the cause
            version = path.stat().st_mtime_ns
        return self._ask("check", str(path), edited and edited.to_dict(), card, version)

    def stop(self) -> None:
        self._child.stop()

    def _ask(self, *parts: object) -> list[tuple[str, str]] | None:
        lines, status = self._child.poll()
        if status is not None:
            return [("error", "It could not be worked out.")]
        for line in lines:
            if line.startswith('{"answer"'):
                self._answer = json.loads(line)["answer"]
        question = json.dumps(parts)
        if self._answer is not None and question != self._asked:
            self._asked, self._answer = question, None
            self._child.tell(question)
        return self._answer
