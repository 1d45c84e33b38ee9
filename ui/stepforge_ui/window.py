"""`stepforge gui`: the panel with files, and a trial run or the check of a trainer's job."""

import logging
import tkinter as tk
import warnings
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from logging.handlers import BufferingHandler
from pathlib import Path
from tkinter import filedialog, messagebox
from typing import Any

import customtkinter as ctk

from stepforge import OptimizerConfig, StepforgeError, StepforgeWarning, export_kohya, export_onetrainer, list_presets
from stepforge.errors import clipped
from stepforge.notices import logger, note, silenced
from stepforge.presets import Preset, read_preset, write_back
from stepforge_ui.job_view import JobView
from stepforge_ui.panel import OptimizerPanel
from stepforge_ui.trial_view import TrialView
from stepforge_ui.widgets import ERROR, MUTED, WARNING, Dropdown, MenuItem, Note, button

_FILES = [("Configs", "*.json *.toml *.yaml *.yml *.sh *.bat *.cmd *.ps1"), ("All files", "*")]


class Window(ctk.CTk):  # type: ignore[misc]
    """The panel and what stands beside it, under a bar that opens, saves and exports files."""

    def __init__(self, *, check_compile: bool = True) -> None:
        super().__init__()
        self.geometry("1180x740")
        self.minsize(980, 520)
        self.path: Path | None = None
        self._preset, self._source = Preset(OptimizerConfig()), "new"
        self.grid_columnconfigure(0, weight=1)
        self.grid_rowconfigure(1, weight=1)
        self._build_bar()
        self.panel = OptimizerPanel(self, check_compile=check_compile)
        self.panel.on_refresh = self._show_title
        self.panel.grid(row=1, column=0, sticky="nsew", padx=(10, 5))
        self.trial_view = TrialView(self, self.panel.get)
        self.job_view = JobView(self, self.panel)
        self._arrange()
        self.status = Note(self)
        self.status.grid(row=2, column=0, columnspan=2, sticky="ew", padx=14, pady=6)
        for keys, action in {"o": self.ask_open, "s": self.save, "S": self.ask_save, "q": self.close}.items():
            self.bind(f"<Control-{keys}>", lambda _, action=action: action())
        self.protocol("WM_DELETE_WINDOW", self.close)
        self._show_title()

    def _build_bar(self) -> None:
        bar = ctk.CTkFrame(self, fg_color="transparent")
        bar.grid(row=0, column=0, columnspan=2, sticky="ew", padx=7, pady=8)
        presets: list[MenuItem] = [(name, about, partial(self.open, name)) for name, about in list_presets().items()]
        exports: list[MenuItem] = [
            ("OneTrainer", "into a new or existing config", partial(self.ask_export, export_onetrainer, ".json")),
            ("kohya", "into a new or existing config", partial(self.ask_export, export_kohya, ".toml")),
        ]
        themes: list[MenuItem] = [(mode, "", partial(self.set_theme, mode)) for mode in ("System", "Light", "Dark")]
        for widget in (
            Dropdown(bar, "Presets", lambda: presets),
            button(bar, "Open\u2026", self.ask_open),
            button(bar, "Preview", self.preview),
            button(bar, "Save", self.save),
            button(bar, "Save as\u2026", self.ask_save),
            Dropdown(bar, "Export", lambda: exports),
        ):
            widget.pack(side="left", padx=3)
        Dropdown(bar, "Theme", lambda: themes).pack(side="right", padx=3)

    def _arrange(self) -> None:
        """A trainer's job takes the place of the trial and the built-in sizes, whose figures say nothing of it."""
        opened = (self.path, self._preset.optimizer) if self.path and self._preset.origin else None
        self.job_view.follow(opened)
        shown, hidden = (self.job_view, self.trial_view) if opened else (self.trial_view, self.job_view)
        hidden.grid_forget()
        shown.grid(row=1, column=1, sticky="nsew", padx=(5, 10))
        self.panel.show_memory(not opened)
        if opened:
            self.trial_view.stop()

    def set_theme(self, mode: str) -> None:
        ctk.set_appearance_mode(mode)
        self.trial_view.draw_plot()

    def open(self, source: str) -> bool:
        """Open a preset or a file, after asking about unsaved edits. Returns whether it was opened."""

        def read() -> None:
            self._preset = read_preset(source)
            self.path = Path(source) if Path(source).is_file() else None  # a shipped preset is not saved over
            self._source = Path(source).name
            self.panel.set(self._preset.optimizer)
            self._arrange()
            origin = self._preset.origin
            note(f"Opened {source}" + (f", a {origin.form} for {origin.trainer}. {origin.runner}" if origin else "."))

        return self._may_lose_edits() and self._attempt(read)

    def ask_open(self) -> None:
        if chosen := filedialog.askopenfilename(parent=self, filetypes=_FILES):
            self.open(chosen)

    def save(self, path: Path | None = None) -> bool:
        """Save in the file's own format, changing only the keys that the edits need. Returns whether it was saved."""
        target = path or self.path
        if target is None:
            return self.ask_save()

        def write() -> None:
            self._write(target)
            self._adopt(target)

        return self._attempt(write)

    def preview(self) -> None:
        """Show what Save would change."""
        path = self.path
        if path is None:
            self.status.show("There is no file to compare with yet.", MUTED)
        else:
            show = partial(messagebox.showinfo, "stepforge", parent=self)
            self._attempt(lambda: self._write(path, dry_run=True, tell=show))

    def _write(self, target: Path, **how: Any) -> None:
        opened = self._preset.optimizer if self._is_open(target) else None
        write_back(replace(self._preset, optimizer=self.panel.get()), target, opened=opened, **how)

    def _is_open(self, path: Path) -> bool:
        return self.path is not None and self.path.resolve() == path.resolve()

    def _adopt(self, path: Path) -> None:
        """Read a saved file back. It may differ from the panel, as it keeps unedited values and cannot hold all."""
        with silenced():
            self._preset = read_preset(path)
        self.path, self._source = path, path.name
        if self._preset.optimizer.resolved() == self.panel.get().resolved():
            self.panel.model.mark_saved()
        else:
            self.panel.set(self._preset.optimizer)
        self._arrange()
        self._show_title()

    def ask_save(self) -> bool:
        chosen = filedialog.asksaveasfilename(parent=self, filetypes=_FILES, defaultextension=".json")
        return self.save(Path(chosen)) if chosen else False

    def ask_export(self, export: Callable[[OptimizerConfig, str], object], suffix: str) -> None:
        chosen = filedialog.asksaveasfilename(
            parent=self, filetypes=_FILES, defaultextension=suffix, confirmoverwrite=False
        )
        if chosen and self._is_open(Path(chosen)) and self._preset.origin:
            self.save()
        elif chosen:
            self._attempt(lambda: export(self.panel.get(), chosen))

    def close(self) -> None:
        if self._may_lose_edits():
            self.destroy()

    def _may_lose_edits(self) -> bool:
        if not self.panel.model.is_dirty:
            return True
        answer = messagebox.askyesnocancel("stepforge", "Save your edits first?", parent=self)
        return self.save() if answer else answer is not None

    def _attempt(self, action: Callable[[], Any]) -> bool:
        """Run `action`, and show its notes, warnings or error in the status line. Returns whether it succeeded."""
        notes = BufferingHandler(100)
        notes.setLevel(logging.INFO)
        logger.addHandler(notes)
        try:
            with warnings.catch_warnings(record=True) as caught:
                warnings.simplefilter("always")
                action()
        except (StepforgeError, OSError) as error:
            self.status.show(str(error), ERROR)
            return False
        finally:
            logger.removeHandler(notes)
        said = [str(each.message) for each in caught if issubclass(each.category, StepforgeWarning)]
        # The last note tells what was done, and may list dozens of keys.
        told = [clipped(each.getMessage().replace(":\n ", ":").replace("\n ", ";"), 500) for each in notes.buffer]
        self.status.show(" ".join([*told[-1:], *said, *told[:-1]]), WARNING if said else MUTED)
        return True

    def _show_title(self) -> None:
        self.title(f"{self._source}{' *' if self.panel.model.is_dirty else ''} - stepforge")


def run(source: str | None) -> None:
    """Open the window, with the preset or file `source` if there is one, and return when it is closed."""
    try:
        window = Window()
    except tk.TclError as error:
        raise StepforgeError(f"No window can be opened: {error}") from None
    if source is not None:
        window.open(source)
    window.mainloop()
