"""Patches OneTrainer's Start button, so that each press opens a briefing, and keeps the strip in step with it."""

from typing import Any

from stepforge.plugins.attaching.wrapping import Call, wrap
from stepforge.plugins.onetrainer import strips
from stepforge.plugins.onetrainer.attachment import Plugin, Seam
from stepforge.plugins.onetrainer.briefing import Briefing, Line, Sheet
from stepforge.plugins.onetrainer.main_window import MainWindow
from stepforge.plugins.onetrainer.window_patches import standing_down

_POLL_MS = 200


def brief_each_run(plugin: Plugin, module: Any) -> None:
    def start_training(call: Call) -> Any:
        view, window = call["self"], MainWindow(call["self"])
        with standing_down(plugin, Seam.MAIN_WINDOW):
            is_new_run = Seam.MAIN_WINDOW not in plugin.faults and window.training is None and not window.is_reattaching
            if is_new_run and window.take_typed_text():
                view.stepforge = getattr(view, "stepforge", None) or Presenter(plugin, view)
                view.stepforge.follow(Briefing(plugin, window, call))
                plugin.has_window = True
                return None
        return call()

    wrap(getattr(module, "BaseTrainUIView", None) or module.TrainUI, "start_training", "self", start_training)


class Presenter:
    """Draws only what has changed, so that the user keeps their place in the text."""

    def __init__(self, plugin: Plugin, view: Any) -> None:
        self.strip = strips.strip_in(view, self._click)
        self._plugin, self._sheet, self._is_folded = plugin, Sheet("", [], {}), False
        self._briefing: Briefing | None = None
        self._head: object = None
        self.strip.after(_POLL_MS, self._poll)

    def follow(self, briefing: Briefing) -> None:
        self._briefing, self._is_folded = briefing, False

    def _poll(self) -> None:
        with standing_down(self._plugin, Seam.MAIN_WINDOW):
            if self._briefing is not None:
                self._draw(self._briefing.poll())
            self.strip.after(_POLL_MS, self._poll)
        if self._briefing is not None and Seam.MAIN_WINDOW in self._plugin.faults:
            self._briefing.start()  # if it still waits, since nobody can click now

    def _draw(self, sheet: Sheet) -> None:
        old, self._sheet = self._sheet, sheet
        head = (f"stepforge: {sheet.heading}", [*sheet.buttons, "Unfold" if self._is_folded else "Fold"])
        if head != self._head:
            self._head = head
            self.strip.head(*head, is_folded=self._is_folded)
        if sheet.lines != old.lines:
            self.strip.write(sheet.lines, keeps_place=_outline(sheet.lines) == _outline(old.lines))

    def _click(self, label: str) -> None:
        if label in self._sheet.buttons:
            self._sheet.buttons[label]()
        else:
            self._is_folded = not self._is_folded


def _outline(lines: list[Line]) -> list[str]:
    """What stays the same while only a run's figures change."""
    return [line.text * line.is_finding for line in lines]
