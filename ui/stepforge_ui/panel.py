"""`OptimizerPanel`: the settings panel as a frame, which any customtkinter program can embed."""

from collections.abc import Callable
from functools import partial
from pathlib import Path
from tkinter import filedialog
from typing import Any

import customtkinter as ctk

from stepforge import OptimizerConfig, registry
from stepforge.forms.config_form import ConfigForm
from stepforge.utils.commands import pip_command
from stepforge_ui.background import MODEL_SIZES, DoctorCheck, EstimateProcess
from stepforge_ui.model import PanelModel
from stepforge_ui.rows import Row, Section
from stepforge_ui.widgets import ERROR, GOOD, WARNING, Dropdown, MenuItem, Note, Scroller, quiet_button

_OPEN_AT_FIRST = ("Common", "Execution")
_POLL_MS = 150
_OWN_MODEL = {
    "Your model, in full\u2026": 0,
    **{f"Your model, LoRA of rank {rank}\u2026": rank for rank in (16, 32, 64)},
}
_MODEL_FILES = [("Models", "*.safetensors"), ("diffusers folders", "model_index.json")]


class OptimizerPanel(ctk.CTkFrame):  # type: ignore[misc]
    """Edits an `OptimizerConfig`. `on_change` gets each valid config that an edit leads to; `set` does not call it.

    Once `compile` is on, `stepforge doctor` runs in another process, unless `check_compile` is off.
    """

    def __init__(
        self,
        master: Any,
        config: OptimizerConfig | None = None,
        on_change: Callable[[OptimizerConfig], object] | None = None,
        *,
        check_compile: bool = True,
        **look: Any,
    ) -> None:
        super().__init__(master, **look)
        self.model, self.on_change = PanelModel(config), on_change
        self.on_refresh: Callable[[], object] | None = None  # called after invalid edits too
        self.sections: dict[str, Section] = {}
        self._checks_compile = check_compile
        self._doctor: DoctorCheck | None = None
        self._verdict: tuple[bool, str] | None = None
        self._verdict_note: Note | None = None
        self.estimator = EstimateProcess()
        self._model_size, self._dtype = next(iter(MODEL_SIZES)), "bf16"
        self._own_model: tuple[str, int] | None = None
        self.grid_columnconfigure(0, weight=1)
        self.grid_rowconfigure(1, weight=1)
        self._build_header()
        self.scroller = Scroller(self)
        self.scroller.grid(row=1, column=0, sticky="nsew", padx=4)
        self._build_footer()
        self._rebuild()
        self._timer = self.after(_POLL_MS, self._poll)

    def get(self) -> OptimizerConfig:
        """The config that the panel shows. Raises `ConfigError` while a field has an error."""
        return self.model.config()

    def set(self, config: OptimizerConfig) -> None:
        """Show `config`, and forget all edits."""
        self.model.load(config)
        self._rebuild()

    def choose(self, name: str) -> None:
        """Switch to the entry of that name, as the dropdown does."""
        self.model.choose(name)
        self._rebuild()
        self._tell()

    def row(self, key: str) -> Row:
        """A setting's widgets. Its section is opened if need be."""
        section = self.sections[self.view.fields[key].option.section]
        if not section.is_open:
            section.toggle()
        return section.rows[key]

    def show_memory(self, is_shown: bool) -> None:
        """Show or hide the estimate for a model of the user's choice."""
        if is_shown:
            self.footer.grid(row=2, column=0, sticky="ew", padx=12, pady=8)
        else:
            self.footer.grid_forget()  # customtkinter would undo a `grid_remove` when the scaling changes

    def destroy(self) -> None:
        self.after_cancel(self._timer)
        self.estimator.stop()
        if self._doctor is not None:
            self._doctor.stop()
        super().destroy()

    def _build_header(self) -> None:
        header = ctk.CTkFrame(self, fg_color="transparent")
        header.grid(row=0, column=0, sticky="ew", padx=12, pady=(10, 6))
        header.grid_columnconfigure(1, weight=1)
        self.dropdown = Dropdown(header, "", self._families, width=250, height=34, font=ctk.CTkFont(weight="bold"))
        self.summary, self.remarks = Note(header), Note(header)
        self.reset_all = quiet_button(header, "Reset all", partial(self._reset, None))
        self.dropdown.grid(row=0, column=0)
        self.summary.grid(row=0, column=1, sticky="ew", padx=12)
        self.reset_all.grid(row=0, column=2)
        self.remarks.grid(row=1, column=0, columnspan=3, sticky="ew", pady=(6, 0))

    def _build_footer(self) -> None:
        footer = self.footer = ctk.CTkFrame(self, fg_color="transparent")
        self.show_memory(True)
        sizes = [(size, "", partial(self._estimate_for, size, None)) for size in MODEL_SIZES]
        sizes += [(label, "", partial(self._estimate_own, rank)) for label, rank in _OWN_MODEL.items()]
        dtypes = [(dtype, "", partial(self._estimate_for, None, dtype)) for dtype in ("bf16", "fp32")]
        ctk.CTkLabel(footer, text="Memory for").pack(side="left")
        self.size_menu = Dropdown(footer, self._model_size, lambda: list(sizes), width=170)
        self.dtype_menu = Dropdown(footer, self._dtype, lambda: list(dtypes), width=70)
        self.memory = Note(footer)
        self.size_menu.pack(side="left", padx=(8, 4))
        self.dtype_menu.pack(side="left", padx=(0, 8))
        self.memory.pack(side="left", fill="x", expand=True)

    def _families(self) -> dict[str, list[MenuItem]]:
        families: dict[str, list[MenuItem]] = {}
        for entry in registry.entries():
            about = f"{entry.summary} [{_install_command(entry)}]" if not entry.is_available else entry.summary
            families.setdefault(entry.family, []).append((entry.name, about, partial(self.choose, entry.name)))
        return families

    def _edit(self, key: str, shown: str | bool) -> None:
        self.model.edit(key, shown)
        self._refresh()
        self._tell()

    def _reset(self, key: str | None) -> None:
        self.model.reset(key)
        self._refresh()
        self._tell()

    def _tell(self) -> None:
        if self.on_change is not None and self.view.config is not None:
            self.on_change(self.view.config)

    def _rebuild(self) -> None:
        for section in self.sections.values():
            section.destroy()
        self.sections, self._verdict_note = {}, None
        self.view: ConfigForm = self.model.view()
        for title, fields in self.view.sections.items():
            section = self.sections[title] = Section(self.scroller, title, self._edit, self._reset, self._show_verdict)
            section.pack(fill="x", pady=3)
            section.show(fields)
            is_its_own = title == self.view.entry.family or title.casefold() == self.view.entry.name.casefold()
            if title in _OPEN_AT_FIRST or is_its_own or any(field.changed for field in fields):
                section.toggle()
        self.scroller.canvas.yview_moveto(0)
        self._refresh()

    def _refresh(self) -> None:
        view = self.view = self.model.view()
        self.dropdown.show(view.entry.name)
        self.summary.show(view.entry.summary)
        missing = [] if view.builder.is_available else [f"To train with it, run: {_install_command(view.builder)}"]
        self.remarks.show(" ".join(missing + view.remarks), WARNING if view.config else ERROR)
        (self.remarks.grid if missing or view.remarks else self.remarks.grid_remove)()
        for title, fields in view.sections.items():
            self.sections[title].show(fields)
        # The check may run torch.compile, so it starts only for "on", which allows that, and not for "auto".
        is_asked = "compile" in view.fields and view.fields["compile"].shown == "on"
        if self._checks_compile and self._doctor is None and is_asked:
            self._doctor = DoctorCheck()
        self._show_verdict()
        if self.on_refresh is not None:
            self.on_refresh()

    def _show_verdict(self) -> None:
        section = self.sections.get("Execution")
        if self._doctor is None or section is None or "compile" not in section.rows:
            return
        if self._verdict_note is None:
            self._verdict_note = Note(section.body)
            self._verdict_note.grid(
                row=section.rows["compile"].label.grid_info()["row"] + 1, column=3, sticky="ew", padx=4
            )
        works, text = self._verdict or (None, "Checking whether it works here\u2026")
        self._verdict_note.show(text, GOOD if works else WARNING)

    def _estimate_for(self, size: str | None, dtype: str | None) -> None:
        self._own_model = None if size else self._own_model
        self._model_size, self._dtype = size or self._model_size, dtype or self._dtype
        self.size_menu.show(self._model_size)
        self.dtype_menu.show(self._dtype)

    def _estimate_own(self, rank: int) -> None:
        if chosen := filedialog.askopenfilename(parent=self, filetypes=_MODEL_FILES):
            name = Path(chosen).parent.name if chosen.endswith(".json") else Path(chosen).stem
            self._estimate_for(f"{name[:16]}, {f'rank {rank}' if rank else 'in full'}", None)
            self._own_model = (chosen, rank)

    def _poll(self) -> None:
        if self._doctor is not None and self._verdict is None:
            self._verdict = self._doctor.poll()
            self._show_verdict()
        model, config = self._own_model or self._model_size, self.view.config
        text = self.estimator.poll(config, model, self._dtype) if config and self.footer.winfo_manager() else ""
        self.memory.show("Working it out\u2026" if text is None else text)
        self._timer = self.after(_POLL_MS, self._poll)


def _install_command(entry: registry.Entry) -> str:
    return pip_command(entry.package.requirement) if entry.package else ""
