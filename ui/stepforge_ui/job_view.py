"""What `stepforge check` says of the trainer's config that is open, with the panel's edits."""

import math
from pathlib import Path
from typing import Any

import customtkinter as ctk

from stepforge import OptimizerConfig
from stepforge_ui.panel import OptimizerPanel
from stepforge_ui.widgets import ERROR, GOOD, MUTED, WARNING, Note, Scroller

_WIDTH, _POLL_MS = 330, 150
_COLOURS = {"heading": ("gray10", "gray90"), "plain": MUTED, "finding": WARNING, "good": GOOD, "error": ERROR}


class JobView(ctk.CTkFrame):  # type: ignore[misc]
    def __init__(self, master: Any, panel: OptimizerPanel) -> None:
        super().__init__(master)
        self.notes: list[Note] = []
        self._panel, self._lines = panel, list[tuple[str, str]]()
        self._opened: tuple[Path, OptimizerConfig] | None = None
        controls = ctk.CTkFrame(self, fg_color="transparent")
        controls.pack(fill="x", padx=12, pady=(10, 4))
        ctk.CTkLabel(controls, text="This job, on a card of", font=ctk.CTkFont(weight="bold")).pack(side="left")
        self.card = ctk.CTkEntry(controls, width=110, placeholder_text="this computer's")
        self.card.pack(side="left", padx=6)
        ctk.CTkLabel(controls, text="GB").pack(side="left")
        self._body = Scroller(self)
        self._body.configure(width=_WIDTH)
        self._body.pack(fill="both", expand=True, padx=2, pady=(0, 4))
        self._timer = self.after(_POLL_MS, self._poll)

    def follow(self, opened: tuple[Path, OptimizerConfig] | None) -> None:
        """Show the job of a file, which runs that optimizer until the panel's edits are saved."""
        self._opened = opened

    def destroy(self) -> None:
        self.after_cancel(self._timer)
        super().destroy()

    def _poll(self) -> None:
        if self._opened is not None and (lines := self._lines_for(*self._opened)) != self._lines:
            for note in self.notes:
                note.destroy()
            self._lines, self.notes = lines, [Note(self._body, text, _COLOURS[kind]) for kind, text in lines]
            for note, (kind, _) in zip(self.notes, lines, strict=True):
                note.configure(font=ctk.CTkFont(weight="bold" if kind == "heading" else "normal"))
                note.pack(fill="x", padx=4, pady=(10 if kind == "heading" else 2, 2))
        self._timer = self.after(_POLL_MS, self._poll)

    def _lines_for(self, path: Path, saved: OptimizerConfig) -> list[tuple[str, str]]:
        config, typed = self._panel.view.config, self.card.get().strip().replace(",", ".")
        try:
            card = float(typed) if typed else None
        except ValueError:
            card = math.nan
        if card is not None and not 0 < card < math.inf:
            return [("error", "The card's size must be a number of GB, such as 24.")]
        if config is None:
            return [("error", "The job is checked again once no field has an error.")]
        edited = config if self._panel.model.is_dirty and config != saved else None
        return self._panel.estimator.check(path, edited, card) or [("plain", "Working it out\u2026")]
