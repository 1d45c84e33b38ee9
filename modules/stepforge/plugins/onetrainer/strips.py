"""The strip above the bottom bar of OneTrainer's main window. It opens no window, and so never takes the focus.

It takes the bar's row and moves the bar down, so that Start stays under the mouse.
"""

from collections.abc import Callable, Iterable, Sequence
from functools import partial
from importlib import import_module
from typing import Any

from stepforge.plugins.onetrainer.briefing import Line

_HEIGHT = 150
_AMBER_ON_LIGHT, _AMBER_ON_DARK = "#8a5300", "#ffc857"


class TkStrip:
    def __init__(self, view: Any, on_click: Callable[[str], None]) -> None:
        import customtkinter as ctk

        self.after, self.buttons = view.after, dict[str, Any]()
        self._on_click, self._button = on_click, ctk.CTkButton
        frame, row = ctk.CTkFrame(view, corner_radius=0), view.grid_size()[1] - 1
        self._bar = ctk.CTkFrame(frame, fg_color="transparent")
        self._bar.pack(fill="x", padx=10, pady=4)
        self.heading = ctk.CTkLabel(self._bar, text="", font=ctk.CTkFont(weight="bold"))
        self.heading.pack(side="left")
        self.text = ctk.CTkTextbox(frame, height=_HEIGHT, wrap="word", state="disabled", spacing3=3)
        is_dark = ctk.get_appearance_mode() == "Dark"
        self.text.tag_config("finding", foreground=_AMBER_ON_DARK if is_dark else _AMBER_ON_LIGHT)
        for bar in view.grid_slaves(row=row):
            bar.grid(row=row + 1)
        frame.grid(row=row, column=0, sticky="nsew")

    def head(self, text: str, labels: Iterable[str], *, is_folded: bool) -> None:
        self.heading.configure(text=text)
        for button in self.buttons.values():
            button.destroy()
        self.buttons = {
            label: self._button(self._bar, text=label, width=80, command=partial(self._on_click, label))
            for label in labels
        }
        for button in reversed(self.buttons.values()):
            button.pack(side="right", padx=(6, 0))
        self.text.pack_forget() if is_folded else self.text.pack(fill="x", padx=10, pady=(0, 4))

    def write(self, lines: Sequence[Line], *, keeps_place: bool) -> None:
        place = self.text.index("@0,0") if keeps_place else "1.0"
        self.text.configure(state="normal")
        self.text.delete("1.0", "end")
        for number, line in enumerate(lines):
            self.text.insert("end", "\n" * bool(number) + line.text, "finding" * line.is_finding)
        self.text.configure(state="disabled")
        self.text.yview(place)


class QtStrip:
    def __init__(self, view: Any, on_click: Callable[[str], None]) -> None:
        core, self._gui, widgets = (import_module(f"PySide6.Qt{part}") for part in ("Core", "Gui", "Widgets"))
        self.after = lambda delay, action: core.QTimer.singleShot(delay, view, action)
        self.buttons: dict[str, Any] = {}
        self._on_click, self._button = on_click, widgets.QPushButton
        frame, grid = widgets.QWidget(), view.centralWidget().layout()
        self.heading = widgets.QLabel(textFormat=core.Qt.TextFormat.PlainText, styleSheet="font-weight: bold")
        self.text = widgets.QPlainTextEdit(readOnly=True, undoRedoEnabled=False, maximumHeight=_HEIGHT)
        self._bar, column, row = widgets.QHBoxLayout(), widgets.QVBoxLayout(frame), grid.rowCount() - 1
        self._bar.addWidget(self.heading, 1)
        column.addLayout(self._bar)
        column.addWidget(self.text)
        column.setContentsMargins(10, 4, 10, 0)
        grid.addWidget(grid.itemAtPosition(row, 0).widget(), row + 1, 0)
        grid.addWidget(frame, row, 0)

    def head(self, text: str, labels: Iterable[str], *, is_folded: bool) -> None:
        self.heading.setText(text)
        for button in self.buttons.values():
            button.hide()
            button.deleteLater()
        self.buttons = {label: self._button(label) for label in labels}
        for label, button in self.buttons.items():
            button.clicked.connect(lambda *_, label=label: self._on_click(label))
            self._bar.addWidget(button)
        self.text.setVisible(not is_folded)

    def write(self, lines: Sequence[Line], *, keeps_place: bool) -> None:
        place = self.text.verticalScrollBar().value() if keeps_place else 0
        self.text.clear()
        cursor, plain, finding = self.text.textCursor(), self._gui.QTextCharFormat(), self._gui.QTextCharFormat()
        finding.setForeground(self._gui.QColor(_AMBER_ON_LIGHT))  # OneTrainer's Qt UI is always light
        finding.setFontWeight(self._gui.QFont.Weight.Bold)
        for number, line in enumerate(lines):
            cursor.insertText("\n" * bool(number) + line.text, finding if line.is_finding else plain)
        self.text.verticalScrollBar().setValue(place)


def strip_in(view: Any, on_click: Callable[[str], None]) -> TkStrip | QtStrip:
    return (TkStrip if hasattr(view, "grid_columnconfigure") else QtStrip)(view, on_click)
