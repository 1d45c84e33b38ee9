"""Places, hides and rewrites widgets in each of OneTrainer's two toolkits, which its own components cannot do."""

from collections.abc import Callable
from typing import Any

COLUMNS = 5  # a label and its field, a gap, and another pair
_PAD = 10


class Tk:
    """A frame for our form in OneTrainer's customtkinter UI."""

    def __init__(self, components: Any, master: Any, row: int) -> None:
        from customtkinter import CTkFrame

        # OneTrainer clears its window by each child's grid row. Hidden widgets have none, so ours get their own frame.
        self.components, self.frame = components, CTkFrame(master, fg_color="transparent")
        self.frame.grid(row=row, column=0, columnspan=COLUMNS, sticky="ew")
        self.frame.grid_columnconfigure((1, 4), weight=1, uniform="fields")
        self.frame.grid_columnconfigure(2, minsize=50)

    def state_like(self, state: Any, values: dict[str, Any]) -> Any:
        return type(state)(self.frame, values)

    def place(self, widget: Any, row: int, column: int, span: int = 1) -> None:
        sticky = "new" if column % 3 else "nw"
        widget.grid(row=row, column=column, columnspan=span, padx=_PAD, pady=_PAD // 2, sticky=sticky)

    def hide(self, widget: Any) -> None:
        widget.grid_forget()

    def heading(self, text: str) -> Any:
        label = self.components.label(self.frame, 0, 0, text)  # older OneTrainers have no `underline` here
        label.cget("font").configure(underline=True)
        return label

    def write(self, label: Any, text: str, colour: str) -> None:
        label.configure(text=text, text_color=colour, wraplength=680, justify="left")

    def on_close(self, callback: Callable[[], None]) -> None:
        destroy = self.frame.destroy

        def close() -> None:
            callback()
            destroy()

        self.frame.destroy = close


class Qt:
    """A frame for our form in OneTrainer's Qt UI."""

    def __init__(self, components: Any, master: Any, row: int) -> None:
        self.components, self.frame = components, components.inline_frame(master, row, 0, COLUMNS)
        self._grid = self.frame.layout()
        self._grid.setColumnMinimumWidth(2, 50)
        for column in (1, 4):
            self._grid.setColumnStretch(column, 1)

    def state_like(self, state: Any, values: dict[str, Any]) -> Any:
        return type(state)(values)

    def place(self, widget: Any, row: int, column: int, span: int = 1) -> None:
        self._grid.removeWidget(widget)
        self._grid.addWidget(widget, row, column, 1, span)
        widget.show()

    def hide(self, widget: Any) -> None:
        widget.hide()

    def heading(self, text: str) -> Any:
        return self.components.label(self.frame, 0, 0, text, underline=True)

    def write(self, label: Any, text: str, colour: str) -> None:
        label.setText(text.replace("<", "<\u200b"))  # Qt would read a bare "<" as markup
        label.setWordWrap(True)
        label.setStyleSheet(f"color: {colour}")

    def on_close(self, callback: Callable[[], None]) -> None:
        self.frame.destroyed.connect(lambda: callback())


def toolkit_for(components: Any, master: Any, row: int) -> Tk | Qt:
    """Make a frame in `master`'s toolkit, at that row of its grid."""
    return (Tk if hasattr(master, "grid_columnconfigure") else Qt)(components, master, row)
