"""Trains from OneTrainer's main window as a person does, and leaves pictures: `inside_main_window.py TOOLKIT FOLDER`.

The window opens on a LoRA whose rate is far too high, with diagnostics on.
"""

import json
import os
import shutil
import sys
import time
import traceback
import webbrowser
from importlib import import_module
from pathlib import Path

sys.path[:0] = [str(Path.cwd()), str(Path.cwd() / "scripts")]
TOOLKIT, FOLDER = sys.argv[1], Path(sys.argv[2])


class Tk:
    def __init__(self):
        if Path("modules/ui/CtkTrainUIView.py").exists():
            self.view = import_module("modules.ui.CtkTrainUIView").CtkTrainUIView()
        else:
            self.view = import_module("modules.ui.TrainUI").TrainUI()
        self.view.geometry("1100x740+0+0")
        self.later, self.run = self.view.after, self.view.mainloop

    def click(self, button):
        button.invoke()

    def read(self, strip):
        return f"{strip.heading.cget('text')}\n{strip.text.get('1.0', 'end')}"

    def picture(self, path):
        import_module("PIL.ImageGrab").grab((0, 0, 1100, 740)).save(path)


class Qt:
    def __init__(self):
        script = import_module("train_ui_qt")
        self.app = script.create_application()
        self.view = script.PySide6TrainView()
        self.view.show()
        self.later, self.run = import_module("PySide6.QtCore").QTimer.singleShot, self.app.exec

    def click(self, button):
        button.click()

    def read(self, strip):
        return f"{strip.heading.text()}\n{strip.text.toPlainText()}"

    def picture(self, path):
        self.view.grab().save(str(path))


def use(ui):
    """Each `yield` lets the window run."""
    view, opened = ui.view, []
    controller = getattr(view, "controller", view)
    config, field = controller.train_config, view.ui_state.get_var
    webbrowser.open = lambda address: opened.append(address) or True

    def shown():
        return ui.read(view.stepforge.strip)

    def until(*words, picture=None):
        deadline = time.monotonic() + 300
        while not all(word in shown() for word in words):
            assert time.monotonic() < deadline, (words, shown())
            yield
        if picture:
            yield from range(5)
            ui.picture(FOLDER / f"{TOOLKIT}-{picture}.png")

    def press(label):
        ui.click(view.training_button if label == "Start or stop" else view.stepforge.strip.buttons[label])
        yield from range(8)

    yield from range(20)
    invalid = import_module("modules.util.ui.validation").flush_and_validate_all()
    assert not invalid, invalid  # or OneTrainer's dialog would wait for ever
    before = config.to_dict()
    yield from press("Start or stop")
    yield from until("The run waits for you.", "Memory:", picture="before")
    yield from press("Go back")
    assert "was not started" in shown() and controller.training_thread is None and config.to_dict() == before

    yield from press("Start or stop")
    yield from until("The run waits for you.")
    yield from press("Start anyway")
    yield from until("Training.", "Cure: ", picture="during")
    yield from until("The run has ended. ", "finding", "Cure: ", picture="end")
    yield from press("Open the report")
    yield from until("The report is in" if import_module("importlib.util").find_spec("plotly") else "needs plotly")
    pages = Path(config.workspace_dir).absolute().glob("stepforge-diagnostics/*.html")
    assert [page.as_uri() for page in pages] == opened
    assert config.optimizer.diagnostics_dir is None

    field("optimizer.diagnostics").set(False)
    field("epochs").set("1000")
    yield from press("Start or stop")
    yield from until("The run waits for you.", 'turn on "Diagnostics"')
    yield from press("Apply the cures")
    yield from until("Changed ", "No findings.", picture="cured")
    assert controller.training_thread is None and config.learning_rate < before["learning_rate"]
    yield from press("Go back")

    field("optimizer.diagnostics").set(True)
    yield from press("Start or stop")
    yield from until("Training.", "record", "Memory:")
    yield from press("Start or stop")
    yield from until("The run has ended.", "record")

    field("optimizer.keep_best").set(True)
    yield from press("Start or stop")
    yield from until("The run waits for you.", "no validation concept")
    yield from press("Start anyway")
    yield from until("The run was refused.", "Add Concept")
    held_out = shutil.copytree(FOLDER / "images", FOLDER / "held-out", dirs_exist_ok=True)
    concept = type(view.concepts_tab.current_config[0]).default_values()
    view.concepts_tab.current_config.append(concept.from_dict({"type": "VALIDATION", "path": str(held_out)}))
    view.concepts_tab.save_current_config()
    field("optimizer.keep_best_every").set("2")
    field("learning_rate").set("0.001")
    yield from press("Start or stop")
    yield from until("Training. The best so far is step", "result-best.safetensors")
    yield from press("Start or stop")
    yield from until("The run has ended. The ", "held-out loss", picture="best")
    assert "so far" not in shown() and "Open the report" in view.stepforge.strip.buttons
    field("optimizer.keep_best").set(False)

    field("base_model_name").set(str(FOLDER / "images"))
    yield from press("Start or stop")
    yield from until("The run has ended.", "No step was recorded.", "not known", picture="crashed")
    yield from press("Fold")
    yield from until("ended", picture="folded")

    cure = json.loads(json.dumps(config.to_dict()))
    cure["optimizer"] |= {"optimizer": "ADAMW_8BIT", "beta1": 0.7}
    cure["optimizer_defaults"]["ADAMW_8BIT"] = cure["optimizer"]
    cure["unet"]["weight_dtype"], cure["ema"] = "FLOAT_8", "CPU"
    import_module("stepforge.plugins.onetrainer.main_window").MainWindow(view).apply(cure)
    yield from range(20)
    assert (str(config.optimizer.optimizer), field("optimizer.beta1").get()) == ("ADAMW_8BIT", "0.7")
    assert (str(config.unet.weight_dtype), config.optimizer_defaults["ADAMW_8BIT"].beta1) == ("FLOAT_8", 0.7)


def advance(ui, steps):
    try:
        next(steps)
    except StopIteration:
        os._exit(0)
    except Exception:
        traceback.print_exc()
        os._exit(1)  # a run may still be going
    ui.later(50, lambda: advance(ui, steps))


window = {"ctk": Tk, "qt": Qt}[TOOLKIT]()
advance(window, use(window))
window.run()
