"""Work that must not hold up the window: other processes, and the memory estimate. The window polls for results."""

import json
import queue
import subprocess
import sys
import tempfile
import threading
from collections import Counter
from pathlib import Path
from typing import Any

from stepforge import OptimizerConfig
from stepforge.bench.cases import workloads
from stepforge.presets import Preset, write_preset

MODEL_SIZES = {
    "SDXL LoRA, rank 16": "sdxl-lora-r16",
    "Flux LoRA, rank 16": "flux-lora-r16",
    "SD 1.5 down blocks": "sd15-down-full",
    "SDXL UNet": "sdxl-full",
}


class Child:
    """`python -m ...`, with its output as lines."""

    def __init__(self, *arguments: str) -> None:
        self._process = subprocess.Popen(
            [sys.executable, "-X", "utf8", "-m", *arguments],
            stdin=subprocess.DEVNULL,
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

    def poll(self) -> tuple[list[str], int | None]:
        """New lines, and the exit status once they are all in."""
        status = None if self._reader.is_alive() else self._process.returncode
        return [self._lines.get() for _ in range(self._lines.qsize())], status

    def stop(self) -> None:
        self._process.kill()
        self._process.wait()


class DoctorCheck:
    def __init__(self) -> None:
        self._child, self._lines = Child("stepforge", "doctor"), list[str]()

    def poll(self) -> tuple[bool, str] | None:
        """Whether a compiled step works on the first device, and what the doctor says of it."""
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


class Trial:
    """The built-in digits training. It writes only to a temporary folder."""

    def __init__(self, config: OptimizerConfig, steps: int) -> None:
        self.steps, self.losses, self.outcome = steps, list[float](), ""
        self.samples: Path | None = None
        self._last_words = ""
        self._folder = tempfile.TemporaryDirectory(prefix="stepforge-trial-", ignore_cleanup_errors=True)
        path = Path(self._folder.name) / "preset.json"
        write_preset(Preset(config, {"steps": steps}), path)
        self._child = Child("stepforge.trainer.trial", str(path))

    def poll(self) -> None:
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
        self.stop()
        self._folder.cleanup()


def memory_text(config: OptimizerConfig, model_size: str, dtype: str) -> str:
    """Imports torch, which takes seconds."""
    import torch

    from stepforge.memory import estimate_state_bytes

    shapes = Counter(workloads()[MODEL_SIZES[model_size]])
    size = estimate_state_bytes(config, shapes, {"bf16": torch.bfloat16, "fp32": torch.float32}[dtype])
    if size is None:
        return "Not known for another library's optimizer."
    weights = sum(torch.Size(shape).numel() * count for shape, count in shapes.items())
    amount = f"{size / 2**30:.2f} GB" if size >= 2**30 else f"{size / 2**20:.1f} MB"
    return f"{amount}{' of host memory' if config.offload_state else ''}: {size / weights:.2f} bytes a weight."


class Estimate:
    def __init__(self, *arguments: Any) -> None:
        self.text: str | None = None
        threading.Thread(target=self._work, args=arguments, daemon=True).start()

    def _work(self, *arguments: Any) -> None:
        try:
            self.text = memory_text(*arguments)
        except Exception as error:
            self.text = str(error)
