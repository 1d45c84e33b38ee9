"""What OneTrainer's main window and console say of a run. The strip's widgets are left to the real OneTrainer."""

import json
import sys
import time
from threading import Event, Thread
from types import SimpleNamespace

import pytest

from miniature_onetrainer import ON, backup_of
from stepforge import preflight
from stepforge.diagnostics import live
from stepforge.diagnostics.length import Length
from stepforge.errors import ConfigError, Problem
from stepforge.plugins.onetrainer import checking, strips
from stepforge.plugins.onetrainer.attachment import Seam
from support import make_params, run

FINDING = Problem(None, "The rate is <b>wrong</b>.", "Set learning_rate=0.5")


class Strip:
    """Stands in for the widgets."""

    def __init__(self, _, on_click):
        self.click, self.heading, self.labels, self.text = on_click, "", [], ""

    def after(self, _, action):
        self.tick = action

    def head(self, text, labels, is_folded):
        self.heading, self.labels = text, labels

    def write(self, lines, keeps_place):
        self.text = "\n".join(line.text for line in lines)


class Desk:
    """The miniature's main window. Its runs take `steps` steps, and then wait until they are stopped."""

    def __init__(self, onetrainer, config, steps=0):
        self.onetrainer, self.train_config, self.steps = onetrainer, config, steps
        self.training_thread, self.starts, self.stop = None, 0, Event()
        self.view = onetrainer.BaseTrainUIView()
        self.view.controller, self.view.cloud_tab = self, SimpleNamespace(reattach=False)
        self.view.ui_state = SimpleNamespace(get_var=self.field)

    def field(self, key):
        return SimpleNamespace(set=lambda text: self.train_config.rest.update({key: json.loads(text)}))

    def start_training(self):
        if self.training_thread:
            return self.stop.set()
        self.starts, self.training_thread = self.starts + 1, Thread(target=self.train, daemon=True)
        self.training_thread.start()

    def train(self):
        if self.steps:
            run(self.onetrainer.start(self.train_config, params := make_params()), params, self.steps)
        self.stop.wait(60)

    def until(self, *words):
        strip, deadline = self.view.stepforge.strip, time.monotonic() + 30
        while strip.tick() or not all(word in f"{strip.heading}\n{strip.text}" for word in words):
            assert time.monotonic() < deadline, vars(strip)
            time.sleep(0.01)
        return strip


@pytest.fixture(autouse=True)
def checks(monkeypatch):
    """Each check's data and card. A rate of 0.01 is a finding."""
    asked = []

    def check(document, card):
        asked.append((document.data, card))
        findings = [FINDING] * (document.data["learning_rate"] == 0.01)
        cured = SimpleNamespace(data={**document.data, "learning_rate": 0.5})
        return SimpleNamespace(summary=["A LoRA."], memory=["It fits."], findings=findings, uncured=[], cured=cured)

    monkeypatch.setattr(preflight, "check", check)
    monkeypatch.setattr(strips, "strip_in", Strip)
    monkeypatch.setattr(live, "listeners", [])
    return asked


def pressed(onetrainer, name="ADAMW", data=None, steps=0, **block):
    desk = Desk(onetrainer, onetrainer.config(name, data, **block), steps)
    desk.view.start_training()
    return desk


@pytest.mark.parametrize(
    ("label", "heading", "starts"), [("Go back", "not started", 0), ("Start anyway", "Training", 1)]
)
def test_with_findings_the_user_decides_and_nothing_is_changed(label, heading, starts, onetrainer):
    desk = pressed(onetrainer)
    strip = desk.until("waits for you. 1 finding.", FINDING.message, FINDING.cure, "It fits.")
    assert desk.starts == 0
    strip.click(label)
    desk.until(heading, FINDING.message)
    assert (desk.starts, desk.train_config.rest["learning_rate"]) == (starts, 0.01)


@pytest.mark.parametrize(
    ("meanwhile", "words", "rate"),
    [
        (lambda desk: None, "Changed learning_rate: 0.01 -> 0.5", 0.5),
        (lambda desk: desk.train_config.rest.update(learning_rate=0.25), "no cure was applied", 0.25),
        (lambda desk: setattr(desk.view, "ui_state", None), "set them by hand", 0.01),
    ],
)
def test_cures_go_only_into_the_settings_that_were_checked_and_start_nothing(meanwhile, words, rate, onetrainer):
    desk = pressed(onetrainer)
    strip = desk.until("waits for you")
    meanwhile(desk)
    strip.click("Apply the cures")
    desk.until(words, "waits for you")
    assert (desk.starts, desk.train_config.rest["learning_rate"]) == (0, rate)


def test_without_findings_the_run_starts_and_the_same_button_stops_it(onetrainer, checks):
    desk = pressed(onetrainer, data={"learning_rate": 0.5, "secrets": {"token": "x"}})
    desk.until("Training.", "A LoRA.", "It fits.")
    desk.view.start_training()
    desk.until("The run has ended.")
    assert (desk.starts, len(checks), live.listeners) == (1, 1, []) and "secrets" not in checks[0][0]


@pytest.mark.parametrize("error", [ConfigError("It is damaged."), KeyError("a bug"), None])
def test_a_check_that_fails_or_hangs_keeps_no_run_from_starting(error, onetrainer, monkeypatch, caplog):
    def check(*_):
        hung.wait(0 if error else 60)
        raise error or ConfigError("At last.")

    hung = Event()
    monkeypatch.setattr(preflight, "check", check)
    monkeypatch.setattr(checking, "PATIENCE", 60 if error else 0)
    assert onetrainer.create_trainer(onetrainer.config("ADAMW")) == "a trainer" and "the run starts" in caplog.text
    desk = pressed(onetrainer)
    desk.until("Training.", str(error or "has not finished"))
    hung.set()
    desk.until(str(error or "At last."))


@pytest.mark.parametrize("broken", ["__init__", "head"])
def test_a_window_that_has_changed_still_trains_and_the_console_takes_over(broken, onetrainer, monkeypatch, caplog):
    monkeypatch.setattr(Strip, broken, None)
    desk = pressed(onetrainer)
    if broken == "head":
        desk.view.stepforge.strip.tick()
    onetrainer.create_trainer(desk.train_config)
    assert desk.starts == 1 and Seam.MAIN_WINDOW in onetrainer.plugin.faults and str(FINDING) in caplog.text


def test_a_refusal_is_shown_until_the_next_run(onetrainer):
    desk = pressed(onetrainer, data={"learning_rate": 0.5})
    desk.until("Training.")
    with pytest.raises(ConfigError) as refusal:
        onetrainer.create("ADAMW", make_params(), **ON, beta1=7)
    desk.until("was refused", str(refusal.value))
    desk.training_thread = None
    desk.view.start_training()
    desk.until("Training.")


def test_rejoining_a_cloud_run_happens_within_the_click(onetrainer, checks):
    desk = Desk(onetrainer, onetrainer.config("ADAMW"))
    desk.view.cloud_tab.reattach = True
    desk.view.start_training()
    assert (desk.starts, checks) == (1, [])


@pytest.mark.parametrize(
    ("data", "card"),
    [
        ({"train_device": "cuda"}, 24),
        ({"train_device": "cuda", "cloud": {"enabled": True}}, None),
        ({"train_device": "cuda", "multi_gpu": True, "device_indexes": "0, 1"}, 8),
        ({"train_device": "cpu"}, None),
    ],
)
def test_the_console_gets_the_check_for_the_runs_own_card(data, card, onetrainer, checks, monkeypatch, caplog):
    monkeypatch.setattr("stepforge.sizing.cards.card_size", {"cuda": 24, "cuda:0": 24, "cuda:1": 8}.get)
    onetrainer.create_trainer(onetrainer.config("ADAMW", data))
    assert [size for _, size in checks] == [card] and caplog.messages == ["A LoRA.", "It fits.", f"Finding: {FINDING}"]


@pytest.mark.parametrize(
    ("name", "block", "words"),
    [
        ("ADAMW", {}, 'turn on "Run on stepforge" and then "Diagnostics" in'),
        ("ADAMW", {"diagnostics": True}, 'turn on "Run on stepforge" in'),
        ("ADAMW_ADV", {}, 'turn on "Diagnostics" in'),
        ("YOGI", {}, "YOGI, which is not on stepforge's core"),
    ],
)
def test_it_says_what_a_report_needs(name, block, words, onetrainer):
    assert pressed(onetrainer, name, {"learning_rate": 0.5}, **block).until("Training.", words).labels == ["Fold"]


def test_a_runs_findings_are_shown_and_its_page_goes_into_the_workspace(onetrainer, tmp_path, monkeypatch):
    opened = []
    monkeypatch.setattr("webbrowser.open", opened.append)
    data = {"learning_rate": 0.09, "workspace_dir": str(tmp_path)}
    desk = pressed(onetrainer, "ADAMW", data, steps=5, **ON, diagnostics=True, diagnostics_every=1)
    strip = desk.until("Training.", "Cure: ", "5 records")
    desk.stop.set()
    desk.until("The run has ended. 1 finding.", "Cure: ")
    with monkeypatch.context() as without:
        without.setitem(sys.modules, "plotly", None)
        strip.click("Open the report")
        desk.until(sys.executable, "-m pip install plotly")
    strip.click("Open the report")
    desk.until("The report is in")
    assert opened == [next(tmp_path.glob("stepforge-diagnostics/*.html")).as_uri()]


@pytest.mark.parametrize("chosen", [None, "mine"])
def test_the_workspace_is_neither_saved_nor_put_before_the_users_folder(chosen, onetrainer, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    backup, params = None, make_params()
    for workspace in ("first", "second"):
        config = onetrainer.config(
            "ADAMW", {"workspace_dir": workspace}, **ON, diagnostics=True, diagnostics_dir=chosen
        )
        run(optimizer := onetrainer.start(config, params, backup), params, 1)
        backup = backup_of(optimizer, "ADAMW")
        assert config.optimizer.diagnostics_dir == chosen
        assert workspace not in repr(backup["param_groups"])
    folders = sorted(path.parent.relative_to(tmp_path).as_posix() for path in tmp_path.rglob("*.jsonl"))
    assert folders == (["mine"] * 2 if chosen else ["first/stepforge-diagnostics", "second/stepforge-diagnostics"])


def test_the_strip_has_this_runs_best_and_says_where_the_switch_was_left(onetrainer, tmp_path):
    onetrainer.plugin.length = Length("long", "An earlier run", "")
    remembered = {"LION": {"optimizer": "LION", "keep_best": True}}
    desk = pressed(onetrainer, "SGD", {"learning_rate": 0.5, "optimizer_defaults": remembered})
    strip = desk.until("Training.", "is on for LION, but not for this optimizer")
    assert "earlier" not in strip.heading and "Open the report" not in strip.labels
    onetrainer.plugin.length, onetrainer.plugin.scores_file = Length("early", "Step 4 leads", "Use it."), tmp_path
    assert "Open the report" in desk.until("Training. Step 4 leads.", "Use it.").labels
