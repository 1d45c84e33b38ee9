"""Our part of OneTrainer's settings window, drawn with its own components."""

from collections.abc import Callable, Iterable, Mapping
from functools import partial
from itertools import groupby
from typing import Any

from stepforge.errors import ConfigError
from stepforge.plugins.onetrainer.form import Field, View
from stepforge.plugins.onetrainer.toolkits import COLUMNS, Qt, Tk

_RED, _AMBER = "#dc3545", "#b8860b"


class Form:
    """The widgets edit a draft, and only good values reach `state`. OneTrainer would store a bad one as empty.

    `view` returns None once the window has moved on to another optimizer.
    """

    def __init__(
        self,
        toolkit: Tk | Qt,
        state: Any,
        fields: Mapping[str, Field],
        values: Callable[[], Mapping[str, Any]],
        view: Callable[[], View | None],
        watched: Iterable[str],
        changed: Callable[[], None],
    ) -> None:
        self._toolkit, self._state, self._fields = toolkit, state, fields
        self._values, self._view, self._changed = values, view, changed
        self._errors: dict[str, str] = {}
        self._is_syncing = self._is_closed = False
        self._layout: Any = None
        now = values()
        self.draft = toolkit.state_like(state, {key: field.shown(now[key]) for key, field in fields.items()})
        self._heading = toolkit.heading("stepforge")
        self._remark = self._label("")
        sections = dict.fromkeys(field.option.section for field in fields.values())
        self._titles = {name: toolkit.heading(name) for name in sections if name}
        self.cells = {key: self._cell(key, field) for key, field in fields.items()}
        for key in fields:
            self.draft.add_var_trace(key, partial(self._take_edit, key))
        self._traces = {key: state.add_var_trace(key, partial(self._follow, key)) for key in (*fields, *watched)}
        toolkit.on_close(self._close)
        self._refresh()

    def _label(self, text: str, **details: Any) -> Any:
        return self._toolkit.components.label(self._toolkit.frame, 0, 0, text, **details)

    def _cell(self, key: str, field: Field) -> tuple[Any, Any, Any]:
        """Its label, its widget, and the label for its error."""
        components, place, option = self._toolkit.components, (self._toolkit.frame, 0, 1), field.option
        if field.is_switch:
            widget = components.switch(*place, self.draft, key)
        elif option.words:
            widget = components.options(*place, list(option.words), self.draft, key)
        else:
            widget = components.entry(*place, self.draft, key, extra_validate=partial(self._check, key))
        return self._label(option.label, tooltip=option.help), widget, self._label("")

    def _check(self, key: str, shown: str | bool) -> str | None:
        """Its entries call this as the user types."""
        self._errors.pop(key, None)
        try:
            self._fields[key].stored(shown)
        except ConfigError as error:
            self._errors[key] = str(error)
        self._refresh()
        return self._errors.get(key)

    def _take_edit(self, key: str) -> None:
        shown = self.draft.get_var(key).get()
        if not self._is_syncing and self._view() is not None and not self._check(key, shown):
            self._set(self._state, key, self._fields[key].stored(shown))
            self._changed()

    def _follow(self, key: str) -> None:
        """The config has changed: by us, by one of OneTrainer's fields, or by its Load Defaults."""
        if key in self._fields and not self._is_syncing:
            self._errors.pop(key, None)
            self._set(self.draft, key, self._fields[key].shown(self._values()[key]))
            self._changed()
        self._refresh()

    def _set(self, state: Any, key: str, value: str | bool) -> None:
        self._is_syncing = True
        try:
            state.get_var(key).set(value)
        finally:
            self._is_syncing = False

    def _refresh(self) -> None:
        view = None if self._is_closed else self._view()
        if view is None or (view, self._errors) == self._layout:
            return
        self._layout, toolkit = (view, dict(self._errors)), self._toolkit
        toolkit.write(self._remark, view.remark, _RED if view.is_error else _AMBER)
        shown = [key for key in self._fields if key in view.active or key in self._errors]
        rows: list[list[Any]] = [[self._heading], [self._remark] if view.remark else []]
        for section, members in groupby(shown, lambda key: self._fields[key].option.section):
            keys = list(members)
            rows.append([self._titles[section]] if section else [])
            for pair in (keys[start : start + 2] for start in range(0, len(keys), 2)):
                rows.append([widget for key in pair for widget in self.cells[key][:2]])
                for key in filter(self._errors.get, pair):
                    toolkit.write(self.cells[key][2], self._errors[key], _RED)
                    rows.append([self.cells[key][2]])
        self._arrange(list(filter(None, rows)))

    def _arrange(self, rows: list[list[Any]]) -> None:
        placed = {id(widget) for row in rows for widget in row}
        for widget in (self._remark, *self._titles.values(), *(each for cell in self.cells.values() for each in cell)):
            if id(widget) not in placed:
                self._toolkit.hide(widget)
        for number, row in enumerate(rows):
            for widget, column in zip(row, (0, 1, 3, 4), strict=False):
                self._toolkit.place(widget, number, column, COLUMNS if len(row) == 1 else 1)

    def _close(self) -> None:
        self._is_closed = True
        while self._traces:
            self._state.remove_var_trace(*self._traces.popitem())
