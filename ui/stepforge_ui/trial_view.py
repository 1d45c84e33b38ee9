"""The trial run's controls, loss plot and samples."""

import math
import statistics
import tkinter as tk
from collections.abc import Callable
from pathlib import Path
from typing import Any

import customtkinter as ctk
from PIL import Image

from stepforge import OptimizerConfig, StepforgeError
from stepforge.options.training import TRAIN_OPTIONS
from stepforge_ui.background import TrialProcess
from stepforge_ui.widgets import ACCENT, ERROR, MUTED, Note, button, enable, themed

_WIDTH = 280
_MARGIN = 38
_POINTS = 120
_POLL_MS = 200


class TrialView(ctk.CTkFrame):  # type: ignore[misc]
    """Trains on digits with the config that `get_config` returns, and shows the progress."""

    def __init__(self, master: Any, get_config: Callable[[], OptimizerConfig]) -> None:
        super().__init__(master)
        self.trial: TrialProcess | None = None
        self._get_config = get_config
        self._timer: str | None = None
        self._shown_samples: Path | None = None
        ctk.CTkLabel(self, text="Trial run", font=ctk.CTkFont(weight="bold"), anchor="w").pack(
            fill="x", padx=12, pady=(10, 0)
        )
        controls = ctk.CTkFrame(self, fg_color="transparent")
        controls.pack(fill="x", padx=12, pady=4)
        self.steps = ctk.CTkEntry(controls, width=60)
        self.steps.insert(0, "600")
        self.steps.pack(side="left")
        ctk.CTkLabel(controls, text="steps").pack(side="left", padx=(4, 10))
        self.start_button, self.stop_button = button(controls, "Start", self.start), button(controls, "Stop", self.stop)
        self.start_button.pack(side="left", padx=(0, 6))
        self.stop_button.pack(side="left")
        enable(self.stop_button, False)
        self.status = Note(self, "Trains a small UNet on digits with these settings. AdamW wants a rate near 0.002.")
        self.status.pack(fill="x", padx=12, pady=4)
        self.plot = tk.Canvas(self, width=_WIDTH, height=190, highlightthickness=0, takefocus=0)
        self.plot.pack(fill="x", padx=12, pady=4)
        self.plot.bind("<Configure>", lambda _: self.draw_plot())
        self.samples = ctk.CTkLabel(self, text="")
        self.samples.pack(padx=12, pady=4)

    def start(self) -> None:
        try:
            trial = TrialProcess(self._get_config(), TRAIN_OPTIONS["steps"].check(self.steps.get()))
        except (StepforgeError, OSError) as error:
            self.status.show(str(error), ERROR)
            return
        self._close()
        self.trial = trial
        self.samples.pack_forget()
        self._poll()

    def stop(self) -> None:
        if self.trial is not None:
            self.trial.stop()

    def destroy(self) -> None:
        self._close()
        super().destroy()

    def _close(self) -> None:
        if self._timer is not None:
            self.after_cancel(self._timer)
        if self.trial is not None:
            self.trial.close()

    def _poll(self) -> None:
        trial = self.trial
        assert trial is not None
        trial.poll()
        progress = "" if trial.outcome else "Starting, and compiling if that is on\u2026"
        if trial.losses:
            progress = f"Step {len(trial.losses)} of {trial.steps}. Loss {statistics.fmean(trial.losses[-20:]):.4f}."
        self.status.show(f"{progress} {trial.outcome}".strip(), ERROR if trial.outcome.startswith("Failed") else MUTED)
        enable(self.start_button, bool(trial.outcome))
        enable(self.stop_button, not trial.outcome)
        self.draw_plot()
        if trial.samples is not None and trial.samples != self._shown_samples:
            self._shown_samples = trial.samples
            with Image.open(trial.samples) as image:
                self.samples.configure(
                    image=ctk.CTkImage(image.copy(), size=(_WIDTH, _WIDTH * image.height // image.width))
                )
            self.samples.pack(padx=12, pady=4)
        self._timer = None if trial.outcome else self.after(_POLL_MS, self._poll)

    def draw_plot(self) -> None:
        """Plot the loss on a logarithmic axis. Each point is the mean of a few steps."""
        plot, ink = self.plot, themed(MUTED)
        plot.delete("all")
        plot.configure(background=themed(("gray95", "gray14")))
        width, height = plot.winfo_width(), plot.winfo_height()
        losses, steps = (self.trial.losses, self.trial.steps) if self.trial else ([], 1)
        span = max(1, steps // _POINTS)
        means = {start: statistics.fmean(losses[start : start + span]) for start in range(0, len(losses), span)}
        points = {start: math.log(mean) for start, mean in means.items() if 0 < mean < math.inf}
        if len(points) < 2:
            plot.create_text(width / 2, height / 2, text="loss", fill=ink)
            return
        low, high = min(points.values()), max(points.values()) + 1e-9
        line = [
            (_MARGIN + (width - _MARGIN - 6) * start / steps, 10 + (height - 20) * (high - value) / (high - low))
            for start, value in points.items()
        ]
        plot.create_line(line, fill=themed(ACCENT), width=2, tags="loss")
        for value, place in ((high, 10), (low, height - 10)):
            plot.create_text(4, place, text=f"{math.exp(value):.2g}", anchor="w", fill=ink)
