"""What customtkinter 5.2.2 lacks: keyboard use, wrapping labels, grouped menus and the wheel on X11."""

import tkinter as tk
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import customtkinter as ctk

# Each colour is a pair, for the light theme and the dark one.
MUTED = ("gray35", "gray68")
ERROR = ("#b3261e", "#ff8a80")
WARNING = ("#8a5300", "#ffc857")
GOOD = ("#1b6e2d", "#7ddc8f")
ACCENT = ("#1f6aa5", "#6cb4ee")

MenuItem = tuple[str, str, Callable[[], object]]  # label, a line about it, action


def themed(colours: Sequence[str]) -> str:
    """The colour of a pair that suits the current theme."""
    return colours[1 if ctk.get_appearance_mode() == "Dark" else 0]


def take_keys(widget: Any, action: Callable[[], object]) -> Any:
    """Put a widget in the Tab order, with a ring while it has the focus. Space and Return call `action`."""

    def ring(width: int) -> None:
        tk.Frame.configure(widget, highlightthickness=width, highlightcolor=themed(ACCENT))

    tk.Frame.configure(widget, takefocus=1)
    for key in ("<space>", "<Return>"):
        tk.Misc.bind(widget, key, lambda _: action() if widget.cget("state") == "normal" else None, "+")
    tk.Misc.bind(widget, "<FocusIn>", lambda _: ring(2), "+")
    tk.Misc.bind(widget, "<FocusOut>", lambda _: ring(0), "+")
    return widget


def enable(widget: Any, enabled: bool) -> None:
    """Enable or disable a widget. A disabled one also leaves the Tab order."""
    if (widget.cget("state") == "normal") != enabled:
        widget.configure(state="normal" if enabled else "disabled")
        if not isinstance(widget, ctk.CTkEntry):
            tk.Frame.configure(widget, takefocus=1 if enabled else 0)


def button(master: Any, text: str, action: Callable[[], object], **look: Any) -> Any:
    """A button that also works by keyboard."""
    return take_keys(ctk.CTkButton(master, text=text, command=action, **{"width": 80, **look}), action)


def quiet_button(master: Any, text: str, action: Callable[[], object], **look: Any) -> Any:
    """A button that is drawn as coloured text."""
    plain = {"fg_color": "transparent", "hover_color": ("gray78", "gray28"), "text_color": ACCENT}
    return button(master, text, action, **{**plain, **look})


class Note(ctk.CTkLabel):  # type: ignore[misc]
    """Text that wraps to the width that its cell is given."""

    def __init__(self, master: Any, text: str = "", colour: Sequence[str] = MUTED) -> None:
        super().__init__(master, text=text, text_color=colour, anchor="w", justify="left", height=18, wraplength=260)
        tk.Misc.bind(self, "<Configure>", self._wrap, "+")

    def show(self, text: str, colour: Sequence[str] = MUTED) -> None:
        if (text, colour) != (self.cget("text"), self.cget("text_color")):
            self.configure(text=text, text_color=colour)

    def _wrap(self, event: Any) -> None:
        width = max(120, int(event.width / self._get_widget_scaling()) - 8)
        if abs(width - self.cget("wraplength")) > 4:
            self.configure(wraplength=width)


class Dropdown(ctk.CTkButton):  # type: ignore[misc]
    """A button that opens a menu, which the arrow keys can walk. If `items` gives a mapping, each key is a submenu."""

    def __init__(
        self, master: Any, text: str, items: Callable[[], Mapping[str, list[MenuItem]] | list[MenuItem]], **look: Any
    ) -> None:
        super().__init__(master, text="", command=self.open, **{"width": 90, **look})
        self._items = items
        self.menu: tk.Menu | None = None
        self.show(text)
        take_keys(self, self.open)

    def show(self, text: str) -> None:
        if self.cget("text") != f"{text}  \u25be":
            self.configure(text=f"{text}  \u25be")

    def build_menu(self) -> tk.Menu:
        if self.menu is not None:
            self.menu.destroy()
        self.menu = self._menu(self, self._items())
        return self.menu

    def open(self) -> None:
        self.build_menu().tk_popup(self.winfo_rootx(), self.winfo_rooty() + self.winfo_height())

    def _menu(self, master: Any, items: Mapping[str, list[MenuItem]] | list[MenuItem]) -> tk.Menu:
        colours = {"background": ("gray95", "gray20"), "foreground": ("gray10", "gray90"), "activebackground": ACCENT}
        menu = tk.Menu(
            master, tearoff=False, relief="flat", activeborderwidth=3, font=self._apply_font_scaling(self.cget("font"))
        )
        menu.configure({key: themed(pair) for key, pair in colours.items()})
        menu.configure(activeforeground=themed(("white", "black")))
        if isinstance(items, Mapping):
            for title, inner in items.items():
                menu.add_cascade(label=title, menu=self._menu(menu, inner))
        else:
            for label, about, action in items:
                menu.add_command(label=f"{label}  \u2013  {about}" if about else label, command=action)
        return menu


class Scroller(ctk.CTkScrollableFrame):  # type: ignore[misc]
    """A scrollable frame that also follows the wheel on X11, and keeps the focused widget in view."""

    def __init__(self, master: Any) -> None:
        super().__init__(master, fg_color="transparent")
        window = self.winfo_toplevel()
        if int(ctk.__version__.partition(".")[0]) < 6:
            window.bind("<Button-4>", lambda event: self._wheel(event, -1), "+")
            window.bind("<Button-5>", lambda event: self._wheel(event, 1), "+")
        window.bind("<FocusIn>", self._follow, "+")

    @property
    def canvas(self) -> tk.Canvas:
        canvas: tk.Canvas = self._parent_canvas
        return canvas

    def _holds(self, widget: object) -> bool:
        return f"{widget}.".startswith(f"{self.canvas}.")

    def _wheel(self, event: Any, direction: int) -> None:
        if self._holds(event.widget) and self.canvas.yview() != (0.0, 1.0):
            self.canvas.yview_moveto(self.canvas.yview()[0] + direction * 60 / self.winfo_height())

    def _follow(self, event: Any) -> None:
        if self._holds(self.tk.call("focus")):
            focused, height = self.focus_get(), self.winfo_height()
            top = focused.winfo_rooty() - self.winfo_rooty()
            first, last = self.canvas.yview()
            if top < first * height or top + focused.winfo_height() > last * height:
                self.canvas.yview_moveto(top / height - (last - first) / 2)
