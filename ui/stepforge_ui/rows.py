"""One setting's row, and a section of them."""

import tkinter as tk
from collections.abc import Callable
from functools import partial
from typing import Any

import customtkinter as ctk

from stepforge.forms.form import Field
from stepforge_ui.widgets import ACCENT, ERROR, MUTED, WARNING, Dropdown, Note, enable, quiet_button, take_keys

OnEdit = Callable[[str, str | bool], None]
OnReset = Callable[[str], None]


class Row:
    """A field's label, control and reset button, and a note with its error, its warning or else its help."""

    variable: Any

    def __init__(self, master: Any, place: int, field: Field, on_edit: OnEdit, on_reset: OnReset) -> None:
        self._field: Field | None = None
        self._updating = False
        self._on_edit = partial(on_edit, field.key)
        self.label = ctk.CTkLabel(master, anchor="w", justify="left", wraplength=170)
        self._plain_colour = self.label.cget("text_color")
        self.control = self._control(master, field)
        self.reset = quiet_button(master, "Reset", partial(on_reset, field.key), width=48)
        self.note = Note(master)
        for column, widget in enumerate((self.label, self.control, self.reset, self.note)):
            widget.grid(
                row=place,
                column=column,
                sticky="w" if isinstance(field.shown, bool) and column == 1 else "ew",
                padx=4,
                pady=2,
            )

    def _control(self, master: Any, field: Field) -> Any:
        self.variable = tk.BooleanVar(master) if isinstance(field.shown, bool) else tk.StringVar(master)
        self.variable.trace_add("write", lambda *_: self._updating or self._on_edit(self.variable.get()))
        if field.option.words:
            items = [(word, "", partial(self._on_edit, word)) for word in field.option.words]
            return Dropdown(master, "", lambda: list(items), width=130, anchor="w")
        if isinstance(field.shown, bool):
            switch = ctk.CTkSwitch(master, text="", width=48, variable=self.variable, onvalue=True, offvalue=False)
            return take_keys(switch, switch.toggle)
        entry = ctk.CTkEntry(master, width=130, textvariable=self.variable)
        self._plain_border = entry.cget("border_color")
        return entry

    def show(self, field: Field) -> None:
        if field == self._field:
            return
        self._field, self._updating = field, True
        if self.variable.get() != field.shown:
            self.variable.set(field.shown)
        self._updating = False
        colour = ("gray55", "gray48") if not field.enabled else ACCENT if field.changed else self._plain_colour
        self.label.configure(text=field.option.label + " \u25cf" * field.changed, text_color=colour)
        enable(self.control, field.enabled)
        if isinstance(self.control, Dropdown):
            self.control.show(str(field.shown))
        elif isinstance(self.control, ctk.CTkEntry):
            border = ERROR if field.error else self._plain_border
            self.control.configure(border_color=border, text_color=self._plain_colour if field.enabled else colour)
        (self.reset.grid if field.changed else self.reset.grid_remove)()
        help = field.option.help.replace("null", "Empty")
        self.note.show(
            field.error or field.warning or help, ERROR if field.error else WARNING if field.warning else MUTED
        )


class Section(ctk.CTkFrame):  # type: ignore[misc]
    """A heading that folds its rows away. They are made when it first opens, because customtkinter is slow at that."""

    def __init__(
        self, master: Any, title: str, on_edit: OnEdit, on_reset: OnReset, on_open: Callable[[], None]
    ) -> None:
        super().__init__(master, fg_color=("gray92", "gray20"))
        self.title, self.is_open = title, False
        self.rows: dict[str, Row] = {}
        self._fields: list[Field] = []
        self._callbacks, self._on_open = (on_edit, on_reset), on_open
        self.heading = quiet_button(self, title, self.toggle, anchor="w", font=ctk.CTkFont(weight="bold"))
        self.heading.pack(fill="x", padx=4, pady=3)
        self.body = ctk.CTkFrame(self, fg_color="transparent")
        for column, width in enumerate((180, 140, 60)):
            self.body.grid_columnconfigure(column, minsize=int(width * self._get_widget_scaling()))
        self.body.grid_columnconfigure(3, weight=1)

    def toggle(self) -> None:
        self.is_open = not self.is_open
        if self.is_open:
            self.body.pack(fill="x", padx=6, pady=(0, 6))
        else:
            self.body.pack_forget()
        self.show(self._fields)
        self._on_open()

    def show(self, fields: list[Field]) -> None:
        self._fields = fields
        changed, faulty = sum(field.changed for field in fields), any(field.has_error for field in fields)
        arrow = "\u25be" if self.is_open else "\u25b8"
        text = f"{arrow}  {self.title}{f'   ({changed} changed)' if changed else ''}"
        if (text, ERROR if faulty else ACCENT) != (self.heading.cget("text"), self.heading.cget("text_color")):
            self.heading.configure(text=text, text_color=ERROR if faulty else ACCENT)
        for place, field in enumerate(fields if self.is_open else ()):
            if field.key not in self.rows:  # the odd grid rows stay free for notes, such as the doctor's
                self.rows[field.key] = Row(self.body, 2 * place, field, *self._callbacks)
            self.rows[field.key].show(field)
