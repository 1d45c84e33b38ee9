"""Run by test_panel.py, on a screen."""

import json
import sys
import time
from tkinter import filedialog, messagebox

import customtkinter as ctk
import pytest
import torch
from safetensors.torch import save_file

from stepforge import ConfigError, OptimizerConfig, load_preset, registry
from stepforge_ui import OptimizerPanel
from stepforge_ui.background import MODEL_SIZES
from stepforge_ui.window import Window
from support import quietly
from trainer_files import SAMPLES, sample


@pytest.fixture(scope="module")
def root():
    window = Window(check_compile=False)
    window.faults = []
    window.report_callback_exception = lambda *fault: window.faults.append(fault)
    yield window
    window.destroy()


@pytest.fixture
def window(root):
    root.panel.set(OptimizerConfig())
    root.update()
    yield root
    assert root.faults == []


def wait_for(window, condition, seconds=240):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline
        window.update()
        time.sleep(0.02)


def press(widget, *keys):
    widget.update()
    widget.tk.call("focus", "-force", widget)  # as Tab does; customtkinter's own method picks a label
    widget.update()
    for key in keys:
        widget.focus_get().event_generate(f"<{key}>")
        widget.update()


def test_typing_shows_an_error_at_once_and_reset_mends_it(window):
    row = window.panel.row("beta1")
    row.control.delete(0, "end")
    press(row.control._entry, "Key-7")
    assert "[0, 1)" in row.note.cget("text") and "\u25cf" in row.label.cget("text")
    assert window.title() == "new * - stepforge"
    with pytest.raises(ConfigError):
        window.panel.get()
    press(row.control._entry, "Tab", "space")
    assert (row.control.get(), window.panel.get()) == ("0.9", OptimizerConfig())
    assert not row.reset.winfo_ismapped()


def test_a_switch_works_by_keyboard_and_opens_its_fields(window):
    switch, dependent = window.panel.row("kourkoutas_beta").control, window.panel.row("beta2_min").control
    assert dependent.cget("state") == "disabled"
    press(switch, "space")
    assert (dependent.cget("state"), window.panel.get().kourkoutas_beta) == ("normal", True)
    canvas = window.panel.scroller.canvas
    assert canvas.winfo_rooty() <= switch.winfo_rooty() < canvas.winfo_rooty() + canvas.winfo_height()


def test_the_dropdown_has_every_entry_by_family_and_marks_missing_packages(window, monkeypatch):
    monkeypatch.setitem(sys.modules, "timm", None)
    menu, labels = window.panel.dropdown.build_menu(), {}
    for place in range(menu.index("end") + 1):
        inner = menu.nametowidget(menu.entrycget(place, "menu"))
        for number in range(inner.index("end") + 1):
            label = inner.entrycget(number, "label")
            labels[label.split()[0]] = (menu.entrycget(place, "label"), label, inner, number)
    assert {name: found[0] for name, found in labels.items()} == {
        entry.name: entry.family for entry in registry.entries()
    }
    _, label, inner, number = labels["ADABELIEF"]
    inner.invoke(number)
    assert "pip install timm" in label and "pip install timm" in window.panel.remarks.cget("text")


@pytest.mark.parametrize(("key", "value"), [("use_library", True), ("percentile_clipping", "5")])
def test_only_the_librarys_build_asks_for_its_package(key, value, window, monkeypatch):
    monkeypatch.setitem(sys.modules, "bitsandbytes", None)
    panel = window.panel
    panel.choose("ADAMW_8BIT")
    states = [panel.row(each).control.cget("state") for each in ("ema_decay", "ema_warmup")]
    assert (panel.remarks.cget("text"), states) == ("", ["normal", "disabled"])
    panel.row(key).variable.set(value)
    assert "pip install bitsandbytes" in panel.remarks.cget("text")
    assert panel.row("ema_decay").control.cget("state") == "disabled"


@pytest.mark.parametrize("name", {entry.family: entry.name for entry in reversed(registry.entries())}.values())
def test_a_family_draws_every_row_inside_the_window(name, window):
    window.panel.choose(name)
    rows = [window.panel.row(key) for key in window.panel.view.fields]
    window.update()
    edge = window.panel.winfo_rootx() + window.panel.winfo_width()
    assert all(row.note.winfo_rootx() + row.note.winfo_reqwidth() <= edge for row in rows)
    assert window.panel.get() == OptimizerConfig(name)


@pytest.mark.skipif(sys.platform != "linux", reason="these are X11's events")
def test_the_wheel_scrolls(window):
    label, canvas = window.panel.row("lookahead").label._label, window.panel.scroller.canvas
    window.update()
    canvas.yview_moveto(0)
    label.event_generate("<Button-5>")
    assert canvas.yview()[0] > 0
    label.event_generate("<Button-4>")
    assert canvas.yview()[0] == 0


def test_an_embedded_panel_reports_valid_changes_the_doctors_verdict_and_memory(window, tmp_path, monkeypatch):
    seen, top = [], ctk.CTkToplevel(window)
    panel = OptimizerPanel(top, OptimizerConfig("LION"), seen.append)
    panel.pack(fill="both", expand=True)
    panel.row("beta2").variable.set("x")
    panel.row("beta2").variable.set("0.5")
    panel.row("compile").control.build_menu().invoke(1)  # "on"
    assert seen == [OptimizerConfig("LION", beta2=0.5), OptimizerConfig("LION", beta2=0.5, compile=True)]
    wait_for(window, lambda: "Compiled step on" in panel._verdict_note.cget("text"))
    wait_for(window, lambda: "2.00 bytes a weight" in panel.memory.cget("text"))
    save_file({"blocks.0.weight": torch.zeros(1024, 1024)}, path := tmp_path / "tiny.safetensors")
    monkeypatch.setattr("tkinter.filedialog.askopenfilename", lambda **_: str(path))
    panel.size_menu.build_menu().invoke(len(MODEL_SIZES))
    wait_for(window, lambda: "Gradients 2.00 MB, weights 2.00 MB" in panel.memory.cget("text"))
    top.destroy()


def test_edits_are_asked_about_and_saved_in_the_files_own_format(window, tmp_path, monkeypatch):
    (path := tmp_path / "theirs.json").write_text('{"epochs": 3, "optimizer": {"optimizer": "LION", "typo": 1}}')
    assert window.open(str(path)) and "typo" in window.status.cget("text")
    window.panel.row("beta1").variable.set("0.5")
    for answer, opens in ((None, False), (True, True)):
        monkeypatch.setattr(messagebox, "askyesnocancel", lambda *_, answer=answer, **__: answer)
        assert window.open("lora-muon") == opens
    saved = json.loads(path.read_text())
    assert (saved["epochs"], saved["optimizer"]["beta1"]) == (3, 0.5)
    for name in ("mine.json", "mine.yaml", "mine.toml"):
        monkeypatch.setattr(filedialog, "asksaveasfilename", lambda name=name, **_: str(tmp_path / name))
        assert window.ask_save()
        assert load_preset(tmp_path / name) == load_preset("lora-muon")
    assert not window.open(str(tmp_path / "absent.json"))
    assert window.panel.get() == load_preset("lora-muon") and "absent.json" in window.status.cget("text")


@pytest.mark.parametrize("name", SAMPLES)
def test_save_changes_only_what_was_edited(name, window, tmp_path, monkeypatch):
    path = sample(name, tmp_path)
    original, shown = path.read_bytes(), []
    monkeypatch.setattr(messagebox, "showinfo", lambda _, text, **__: shown.append(text))
    assert window.open(str(path)) and SAMPLES[name].trainer in window.status.cget("text")
    assert window.save() and path.read_bytes() == original
    before = window.panel.get().settings()
    window.panel.row("weight_decay").variable.set("0.375")
    window.preview()
    assert "0.375" in shown[0] and path.read_bytes() == original
    assert window.save() and f"{path.name}.bak" in window.status.cget("text")
    assert quietly(load_preset, path).settings() == {**before, "weight_decay": 0.375}
    window.panel.row("weight_decay").reset.invoke()
    default = window.panel.get().entry.defaults["weight_decay"]
    assert window.save() and quietly(load_preset, path).settings() == {**before, "weight_decay": default}


def test_after_a_switch_the_panel_shows_the_rate_that_the_file_kept(window, tmp_path):
    assert window.open(str(sample("onetrainer-short.json", tmp_path)))
    window.panel.choose("ADAMW_ADV")
    assert window.save() and window.panel.get().learning_rate == 3e-6 and not window.panel.model.is_dirty


def test_the_panel_shows_what_a_takeover_runs(window, tmp_path, monkeypatch):
    monkeypatch.setattr("stepforge.trainer_files.hook_file.attached", lambda: {"musubi-tuner": True})
    assert window.open(str(sample("musubi.toml", tmp_path)))
    assert window.panel.get().settings()["stochastic_rounding"] and "on stepforge's core" in window.status.cget("text")


def test_a_trainers_config_shows_its_own_job_and_no_figure_for_digits(window, tmp_path):
    def shows(*words):
        wait_for(window, lambda: all(word in str([note.cget("text") for note in view.notes]) for word in words))

    save_file({"transformer_blocks.0.attn.to_q.weight": torch.zeros(1024, 1024)}, model := tmp_path / "m.safetensors")
    job = {"model_type": "QWEN", "training_method": "FINE_TUNE", "base_model_name": str(model), "learning_rate": 1e-5}
    job |= {"transformer": {"train": True, "weight_dtype": "FLOAT_32"}, "text_encoder": {"train": False}}
    (path := tmp_path / "job.json").write_text(
        json.dumps({"__version": 11, **job, "optimizer": {"optimizer": "ADAMW"}})
    )
    view, original, for_digits = window.job_view, path.read_bytes(), (window.trial_view, window.panel.footer)
    assert window.open(str(path))
    shows("weights 4.00 MB, gradients 4.00 MB, optimizer state 8.00 MB", "No findings.")
    assert view.winfo_ismapped() and not any(each.winfo_ismapped() for each in for_digits)
    window.panel.choose("LION")
    view.card.insert(0, "8")
    shows("optimizer state 4.00 MB", "card of 8 GB", "fits")
    window.panel.row("learning_rate").variable.set("1")
    shows("implausible")
    view.card.insert(0, "x")
    shows("must be a number")
    view.card.delete(0, "end")
    window.panel.model.mark_saved()
    assert window.open("lora-adamw") and path.read_bytes() == original
    wait_for(window, lambda: "bytes a weight" in window.panel.memory.cget("text"))
    assert all(each.winfo_ismapped() for each in for_digits) and not view.winfo_ismapped()


def test_a_trial_plots_its_loss_shows_samples_and_stops(window):
    view = window.trial_view
    window.panel.row("keep_best").variable.set(True)  # a trial keeps nothing, and must still run
    wait_for(window, lambda: "keep_best takes" in window.panel.memory.cget("text"))
    view.start_button.invoke()
    wait_for(window, lambda: view.samples.cget("image") or view.trial.outcome)
    assert view.plot.find_withtag("loss") and not view.trial.outcome
    view.stop_button.invoke()
    wait_for(window, lambda: view.start_button.cget("state") == "normal")
    assert view.status.cget("text").endswith("Stopped.") and len(view.trial.losses) < 600
