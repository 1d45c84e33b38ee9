"""Our part of OneTrainer's settings window, drawn with its own components."""

from collections.abc import Callable, Iterable, Mapping
from functools import partial
from itertools import groupby
from typing import Any

from stepforge.errors import ConfigError
from stepforge.forms.form import Form
from stepforge.plugins.onetrainer.form import KeySpec
from stepforge.plugins.onetrainer.toolkits import COLUMNS, Qt, Tk

_RED, _AMBER = "#dc3545", "#b8860b"


class FormWidgets:
    """Draws a form, and keeps it in step with `state`, which holds OneTrainer's variables for the optimizer block.

    The widgets edit a draft, and only valid values reach `state`, because OneTrainer would store others as empty.
    `values` returns the block, and `form` its form, or None once the window has moved on to another optimizer.
    `watched` are OneTrainer's own keys that affect the form. `changed` is called when the value of one of ours changes.
    """

    def __init__(
        self,
        toolkit: Tk | Qt,
        state: Any,
        specs: Mapping[str, KeySpec],
        values: Callable[[], Mapping[str, Any]],
        form: Callable[[], Form | None],
        watched: Iterable[str],
        changed: Callable[[], None],
        heading: str = "stepforge",
    ) -> None:
        self._toolkit, self._state, self._specs = toolkit, state, specs
        self._values, self._form, self._changed = values, form, changed
        self._errors: dict[str, str] = {}  # of the text in the draft, by key
        self._is_syncing = self._is_closed = False
        self._layout: Any = None
        now = values()
        self.draft = toolkit.state_like(state, {key: spec.show(now[key]) for key, spec in specs.items()})
        self._heading = toolkit.heading(heading)
        self._remark = self._label("")
        sections = dict.fromkeys(spec.option.section for spec in specs.values())
        self._titles = {name: toolkit.heading(name) for name in sections if name}
        self.cells = {key: self._cell(key, spec) for key, spec in specs.items()}
        for key in specs:
            self.draft.add_var_trace(key, partial(self._take_edit, key))
        self._traces = {key: state.add_var_trace(key, partial(self._follow, key)) for key in (*specs, *watched)}
        toolkit.on_close(self._close)
        self._refresh()

    def _label(self, text: str, **details: Any) -> Any:
        return self._toolkit.components.label(self._toolkit.frame, 0, 0, text, **details)

    def _cell(self, key: str, spec: KeySpec) -> tuple[Any, Any, Any]:
        """Make a field's label, its control, and the label for its error."""
        components, place, option = self._toolkit.components, (self._toolkit.frame, 0, 1), spec.option
        if spec.is_switch:
            widget = components.switch(*place, self.draft, key)
        elif option.words:
            widget = components.options(*place, list(option.words), self.draft, key)
        else:
            widget = components.entry(*place, self.draft, key, extra_validate=partial(self._check, key))
        return self._label(option.label, tooltip=option.help), widget, self._label("")

    def _check(self, key: str, shown: str | bool) -> str | None:
        """Show and return the error in what a control holds. OneTrainer's text boxes call this as the user types."""
        self._errors.pop(key, None)
        try:
            self._specs[key].stored(shown)
        except ConfigError as error:
            self._errors[key] = str(error)
        self._refresh()
        return self._errors.get(key)

    def _take_edit(self, key: str) -> None:
        shown = self.draft.get_var(key).get()
        if not self._is_syncing and self._form() is not None and not self._check(key, shown):
            self._set(self._state, key, self._specs[key].stored(shown))
            self._changed()

    def _follow(self, key: str) -> None:
        """Update the draft after a change to the config, whether by us, OneTrainer's fields or its Load Defaults."""
        if key in self._specs and not self._is_syncing:
            self._errors.pop(key, None)
            self._set(self.draft, key, self._specs[key].show(self._values()[key]))
            self._changed()
        self._refresh()

    def _set(self, state: Any, key: str, value: str | bool) -> None:
        self._is_syncing = True
        try:
            state.get_var(key).set(value)
        finally:
            self._is_syncing = False

    def _refresh(self) -> None:
        """Show the enabled fields in pairs, under one line with all of the form's problems."""
        form = None if self._is_closed else self._form()
        if form is None:
            return
        enabled = {key for key, field in form.fields.items() if field.enabled}
        shown = [key for key in self._specs if key in enabled or key in self._errors]
        remark, colour = " ".join(map(str, form.problems)), _RED if form.is_refused else _AMBER
        layout, toolkit = (shown, remark, colour, dict(self._errors)), self._toolkit
        if layout == self._layout:
            return
        self._layout = layout
        toolkit.write(self._remark, remark, colour)
        rows: list[list[Any]] = [[self._heading], [self._remark] if remark else []]
        for section, members in groupby(shown, lambda key: self._specs[key].option.section):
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
