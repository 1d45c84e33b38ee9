"""Uses OneTrainer's settings window as a person does, and leaves pictures of it: `inside_window.py TOOLKIT FOLDER`."""

import json
import sys
import time
from importlib import import_module
from pathlib import Path

sys.path[:0] = [str(Path.cwd()), str(Path.cwd() / "scripts")]
FOLDER = Path(sys.argv[2])


class Tk:
    def __init__(self):
        if Path("modules/ui/CtkTrainUIView.py").exists():
            self.app = import_module("modules.ui.CtkTrainUIView").CtkTrainUIView()
            self.config = self.app.controller.train_config
        else:
            self.app = import_module("modules.ui.TrainUI").TrainUI()
            self.config = self.app.train_config
        self.state = self.app.ui_state
        self.app.update()

    def open(self):
        if hasattr(self.app, "controller"):
            view = import_module("modules.ui.CtkOptimizerParamsWindowView").CtkOptimizerParamsWindowView
            self.window = view(self.app, controller(self.config), self.state)
        else:
            view = import_module("modules.ui.OptimizerParamsWindow").OptimizerParamsWindow
            self.window = view(self.app, self.config, self.state)
        self.window.geometry("860x900+0+0")

    def wait(self):
        self.app.after(450, self.app.quit)
        self.app.mainloop()

    def labels(self, widget=None):
        from customtkinter import CTkLabel

        widget = widget or self.window
        own = [widget.cget("text")] if isinstance(widget, CTkLabel) and widget.winfo_manager() else []
        return own + [text for child in widget.winfo_children() for text in self.labels(child)]

    def is_shown(self, widget):
        return bool(widget.winfo_manager())

    def is_on(self, widget):
        return bool(widget.get())

    def click(self, widget):
        widget.toggle()

    def choose(self, widget, word):
        widget._dropdown_callback(word)

    def type(self, widget, text):
        widget._entry.focus_force()
        self.app.update()
        widget._entry.event_generate("<Key-End>")
        widget.delete(0, "end")
        widget.insert(0, text)

    def in_auxiliary_window(self, act):
        def visit():
            inner = self.window.winfo_children()[-1]
            act(self.labels(inner))
            inner.destroy()

        self.app.after(1500, visit)
        self.window.open_muon_adam_window()

    def picture(self, name):
        from PIL import ImageGrab

        self.window.lift()
        self.wait()
        ImageGrab.grab((0, 0, 860, 900)).save(FOLDER / f"ctk-{name}.png")

    def close(self):
        self.window.on_window_close()


class Qt:
    def __init__(self):
        script = import_module("train_ui_qt")
        self.app = script.create_application()
        self.main = script.PySide6TrainView()
        self.config, self.state = self.main.controller.train_config, self.main.ui_state

    def open(self):
        view = import_module("modules.ui.PySide6OptimizerParamsWindowView").PySide6OptimizerParamsWindowView
        self.window = view(self.main, controller(self.config), self.state)
        self.window.resize(860, 900)
        self.window.show()

    def wait(self):
        from PySide6.QtCore import QEvent

        for _ in range(9):
            self.app.processEvents()
            self.app.sendPostedEvents(None, QEvent.DeferredDelete)
            time.sleep(0.05)

    def labels(self, widget=None):
        from PySide6.QtWidgets import QLabel

        return [label.text() for label in (widget or self.window).findChildren(QLabel) if label.isVisible()]

    def is_shown(self, widget):
        return widget.isVisible()

    def is_on(self, widget):
        return widget.isChecked()

    def click(self, widget):
        widget.click()

    def choose(self, widget, word):
        widget.setCurrentText(word)

    def type(self, widget, text):
        from PySide6.QtTest import QTest

        widget.clear()
        QTest.keyClicks(widget, text)

    def in_auxiliary_window(self, act):
        from PySide6.QtCore import QTimer

        def visit():
            inner = self.app.activeModalWidget()
            act(self.labels(inner))
            inner.accept()

        QTimer.singleShot(500, visit)
        self.window.open_muon_adam_window()

    def picture(self, name):
        self.wait()
        self.window.grab().save(str(FOLDER / f"qt-{name}.png"))

    def close(self):
        self.window._on_close()


def controller(config):
    return import_module("modules.ui.OptimizerParamsWindowController").OptimizerParamsWindowController(config)


def use(ui):
    config, own = ui.config, ui.state.get_var("optimizer")
    assert (str(config.optimizer.optimizer), config.optimizer.shampoo_beta) == ("SOAP", 0.5), "the file was not loaded"
    ui.open()

    def select(name):
        own.get_var("optimizer").set(name)
        ui.window.on_optimizer_change()
        ui.wait()

    def field(key):
        return ui.window.stepforge.cells[key][1]

    def shown():
        ui.wait()
        return " | ".join(ui.labels())

    def rounding():
        """The key of the one switch that is to be seen, and whether it is on."""
        assert shown().casefold().count("stochastic rounding") == 1
        (key,) = [key for key in ("stochastic_rounding", "stepforge_rounding") if ui.is_shown(field(key))]
        return key, ui.is_on(field(key))

    for name, label in {"MARS": "MARS gamma", "LION_PRODIGY_ADV": "First d", "SINKSGD_ADV": "Master weights"}.items():
        select(name)
        assert label in shown(), name
    select("YOGI")
    assert "Run on stepforge" not in shown() and "Keep the best weights" in shown() and "Patience" not in shown()
    best = ui.window.stepforge_best.cells
    ui.click(best["keep_best"][1])
    ui.type(best["patience"][1], "2.5")
    assert "whole number" in shown() and "no validation concept" in shown()
    ui.type(best["patience"][1], "3")
    ui.picture("best")
    assert (config.optimizer_defaults["YOGI"].keep_best, config.optimizer.patience) == (True, 3)
    select("MUON_ADV")
    assert config.optimizer.muon_adam_lr is None
    seen = []
    ui.in_auxiliary_window(seen.extend)
    assert "AMSGrad" not in seen and "Grams" in seen and "Lowest beta 2" not in seen, seen

    select("ADAMW")
    assert "Run on stepforge" in shown() and "Offload state" not in shown()
    ui.picture("off")
    assert rounding() == ("stochastic_rounding", False)
    ui.click(field("stochastic_rounding"))
    assert config.optimizer.stochastic_rounding is config.optimizer_defaults["ADAMW"].stochastic_rounding is True
    ui.click(field("stochastic_rounding"))
    ui.click(field("use_stepforge"))
    assert rounding() == ("stepforge_rounding", True) and config.optimizer.stepforge_rounding == "default"
    ui.picture("on")
    for word in ("off", "on", "off"):
        ui.click(field("stepforge_rounding"))
        assert (config.optimizer.stepforge_rounding, config.optimizer.stochastic_rounding) == (word, False)
    assert "Execution | " in shown() + " | " and "Offload state" in shown() and "Offload budget" not in shown()
    ui.click(field("offload_state"))
    assert "Offload budget" in shown()
    for bad, message in (("many", "not 'many'"), ("-5", "must be a number in (0, inf)")):
        ui.type(field("offload_budget_mb"), bad)
        assert message in shown() and config.optimizer.offload_budget_mb is None
    ui.picture("bad-value")
    ui.type(field("offload_budget_mb"), "64")
    assert "must be" not in shown() and config.optimizer.offload_budget_mb == 64
    own.get_var("beta1").set("1.5")
    assert "beta1 must be a number in [0, 1)" in shown()
    own.get_var("beta1").set("0.8")

    select("ADAMW_ADV")
    assert config.optimizer.offload_state is False and "Lowest beta 2" not in shown()
    own.get_var("kourkoutas_beta").set(True)
    ui.type(field("beta2_min"), "0.8")
    ui.choose(field("master_weights"), "24bit")
    assert "Lowest beta 2" in shown()
    ui.picture("adv")
    select("ADAFACTOR")
    ui.click(field("use_stepforge"))
    ui.click(field("kahan_sum"))
    (getattr(ui.window, "_load_defaults", None) or ui.window.load_defaults)()
    assert "Kahan" not in shown() and (config.optimizer.use_stepforge, config.optimizer.kahan_sum) == ("default", False)

    select("ADAMW")
    ui.type(field("offload_budget_mb"), "bad")
    ui.wait()
    ui.close()
    ui.wait()
    own.get_var("offload_state").set(True)  # no closed form may still be listening
    (FOLDER / "saved.json").write_text(json.dumps(config.to_settings_dict(secrets=False)))


use({"ctk": Tk, "qt": Qt}[sys.argv[1]]())
