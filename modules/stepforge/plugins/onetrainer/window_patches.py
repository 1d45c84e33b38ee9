"""Patches OneTrainer's settings windows, so that each draws our form below its own fields."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from stepforge.forms.form import Form
from stepforge.notices import note
from stepforge.options.auxiliary import NESTED
from stepforge.plugins.attaching.wrapping import Call, wrap
from stepforge.plugins.onetrainer import form
from stepforge.plugins.onetrainer.attachment import Plugin, Seam
from stepforge.plugins.onetrainer.run import Run
from stepforge.plugins.onetrainer.toolkits import toolkit_for
from stepforge.plugins.onetrainer.window import FormWidgets
from stepforge.trainer_files.onetrainer.keys import REPLACED

_BELOW_THEIRS = 200  # the grid row of our form; the empty rows above it take no room
_BEST = "stepforge: best weights"


def extend(plugin: Plugin, module: Any) -> None:
    """Patch the optimizer settings window that OneTrainer's two UIs share."""

    def build(call: Call) -> None:
        view, master, controller, state, changed = (call[name] for name in needed.split())
        view.muon_adam_button = None  # under Qt the view keeps a deleted button, on which `changed` would fail
        _draw(plugin, module, call, lambda: (view.components, master, controller.config, state, changed))

    needed = "self master controller optimizer_ui_state update_user_pref_cb"
    wrap(module.BaseOptimizerParamsWindowView, "build_dynamic_content", needed, build)


def extend_older(plugin: Plugin, module: Any) -> None:
    """Patch the optimizer settings window of a OneTrainer from before its Qt UI."""

    def build(call: Call) -> None:
        own, master = call["self"], call["master"]
        _draw(
            plugin,
            module,
            call,
            lambda: (module.components, master, own.train_config, own.optimizer_ui_state, own.update_user_pref),
        )

    wrap(module.OptimizerParamsWindow, "create_dynamic_ui", "self master", build)


def extend_auxiliary(plugin: Plugin, module: Any) -> None:
    """Patch the window of Muon's auxiliary Adam that OneTrainer's two UIs share."""

    def build(call: Call) -> None:
        call()
        with standing_down(plugin, Seam.AUXILIARY_WINDOW):
            parent = call["controller"].parent_optimizer_type
            _draw_auxiliary(plugin, call["self"].components, call["master"], call["ui_state"], parent)

    wrap(module.BaseMuonAdamWindowView, "build_content", "self master controller ui_state", build)


def extend_older_auxiliary(plugin: Plugin, module: Any) -> None:
    """Patch the window of Muon's auxiliary Adam in a OneTrainer from before its Qt UI."""

    def build(call: Call) -> None:
        call()
        with standing_down(plugin, Seam.AUXILIARY_WINDOW):
            own = call["self"]
            _draw_auxiliary(plugin, module.components, call["master"], own.adam_ui_state, own.parent_optimizer_type)

    wrap(module.MuonAdamWindow, "create_adam_params_ui", "self master", build)


@contextmanager
def standing_down(plugin: Plugin, seam: Seam) -> Iterator[None]:
    """Record any error in the block as a fault of the seam. Only using OneTrainer's components shows a change."""
    try:
        yield
    except Exception as error:
        if seam not in plugin.faults:
            plugin.faults[seam] = f"OneTrainer's components have changed ({type(error).__name__}: {error})"
            note(f"{plugin.faults[seam]}. Until stepforge is upgraded, {seam.value}.")


def _can_draw(plugin: Plugin, seam: Seam) -> bool:
    return plugin.faults.keys().isdisjoint((seam, Seam.SETTINGS, Seam.DEFAULTS))


def _draw(plugin: Plugin, module: Any, call: Call, parts: Callable[[], tuple[Any, ...]]) -> None:
    """Have OneTrainer draw its fields, without those that our form takes over, and then draw ours."""
    entry = windows = None
    ours: list[str] = []  # the keys in OneTrainer's table for the entry that our form draws
    with standing_down(plugin, Seam.WINDOW):
        components, master, config, state, changed = parts()
        member = config.optimizer.optimizer
        entry = plugin.entry(member.name) if _can_draw(plugin, Seam.WINDOW) else None
        if entry is not None:
            windows = module.OPTIMIZER_DEFAULT_PARAMETERS
            ours = list(windows[member]) if member.name in plugin.added else form.moved_keys(plugin, entry)
    if windows is None or not ours:
        call()
    else:
        whole = windows[member]
        windows[member] = {key: value for key, value in whole.items() if key not in ours}
        try:
            call()
        finally:
            windows[member] = whole
    if not _can_draw(plugin, Seam.WINDOW):
        return

    def current() -> Form | None:
        return form.form_of(Run(plugin, config.to_dict()), specs) if config.optimizer.optimizer is member else None

    def for_best() -> Form | None:
        return form.best_form(best, config.to_dict()) if config.optimizer.optimizer is member else None

    with standing_down(plugin, Seam.WINDOW):
        best, values = form.best_specs(), config.optimizer.to_dict
        toolkit = toolkit_for(components, master, _BELOW_THEIRS - 1)
        call["self"].stepforge_best = FormWidgets(toolkit, state, best, values, for_best, (), changed, _BEST)
        if entry is None:
            return
        specs, watched = form.specs_of(plugin, entry), [key for key in plugin.own_window(entry) if key != NESTED]
        watched = [key for key in watched if key in plugin.types and key not in specs]
        toolkit = toolkit_for(components, master, _BELOW_THEIRS)
        call["self"].stepforge = FormWidgets(toolkit, state, specs, values, current, watched, changed)
        if entry.name in config.optimizer_defaults:  # OneTrainer stored it there before all its values were loaded
            changed()


def _draw_auxiliary(plugin: Plugin, components: Any, master: Any, state: Any, parent: Any) -> None:
    if parent.name in REPLACED and _can_draw(plugin, Seam.AUXILIARY_WINDOW):
        specs, values = form.auxiliary_specs(plugin), state.obj.to_dict
        watched = [key for key in plugin.windows.get("ADAMW_ADV", ()) if key in plugin.types]
        toolkit = toolkit_for(components, master, _BELOW_THEIRS)
        FormWidgets(toolkit, state, specs, values, lambda: form.auxiliary_form(specs, values()), watched, lambda: None)
