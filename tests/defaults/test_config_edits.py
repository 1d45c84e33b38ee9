"""Under `stepforge.Optimizer`, a resumed run takes up what was edited in the trainer's config, exactly once."""

import pytest
import torch
from torch import nn
from torch.optim import lr_scheduler

import stepforge
from cases import CORE
from stepforge import StateError
from stepforge.wrappers import innermost
from support import assert_same, make_params, quietly, run, through_file

SCHEDULES = {
    "lambda": lambda optimizer: lr_scheduler.LambdaLR(optimizer, lambda step: 0.9**step),
    "chained": lambda optimizer: lr_scheduler.ExponentialLR(optimizer, 0.9),
    "warm-up and cosine": lambda optimizer: lr_scheduler.SequentialLR(
        optimizer,
        [lr_scheduler.LinearLR(optimizer, 0.2, total_iters=5), lr_scheduler.CosineAnnealingLR(optimizer, 9)],
        [5],
    ),
    "one cycle": lambda optimizer: lr_scheduler.OneCycleLR(
        optimizer, optimizer.defaults["lr"], 20, cycle_momentum=False
    ),
}
BUILDS = {
    "core": dict(optimizer="ADAMW"),
    "split": dict(optimizer="MUON_ADV", compile=False),
    "wrapped": dict(optimizer="ADAMW", lookahead=True, wd_ban_list="bias"),
    "library": dict(optimizer="RADAM"),
}


class Run:
    def __init__(self, rate, arguments, schedule=None):
        torch.manual_seed(0)
        self.model = nn.Sequential(*(nn.Linear(4, 4) for _ in range(3)))
        self.optimizer = quietly(stepforge.Optimizer, self.model.parameters(), rate, **arguments)
        self.schedule = schedule and SCHEDULES[schedule](self.optimizer)

    def rates(self, steps):
        """Each part's, in each step."""
        taken = []
        for _ in range(steps):
            for param in self.model.parameters():
                param.grad = torch.ones_like(param)
            quietly(self.optimizer.step)
            taken += [part["lr"] for part in innermost(self.optimizer).param_groups]
            if self.schedule:
                assert self.schedule.get_last_lr() == pytest.approx([self.optimizer.param_groups[0]["lr"]])
                self.schedule.step()
        return taken

    def state(self):
        return through_file([self.optimizer.state_dict(), self.schedule and self.schedule.state_dict()])

    def load(self, state):
        self.optimizer.load_state_dict(state[0])
        if self.schedule:
            self.schedule.load_state_dict(state[1])
        return self


@pytest.mark.parametrize("schedule", [*SCHEDULES, None])
@pytest.mark.parametrize("build", BUILDS)
def test_a_new_rate_gives_the_rates_of_a_run_that_had_it_all_along(build, schedule, caplog):
    old, reference = (Run(rate, BUILDS[build], schedule) for rate in (1e-3, 3e-4))
    old.rates(3), reference.rates(3)
    first = Run(3e-4, BUILDS[build], schedule).load(old.state())
    assert caplog.text.count("now apply: lr 0.001 -> 0.0003.") == 1
    assert first.rates(1) == pytest.approx(reference.rates(1))
    second = Run(3e-4, BUILDS[build], schedule).load(first.state())
    assert second.rates(4) == pytest.approx(reference.rates(4))
    assert caplog.text.count("now apply") == 1


def ai_toolkit(run, state):
    run.optimizer.load_state_dict(state[0])
    run.optimizer.param_groups[0].update(lr=3e-4, initial_lr=3e-4)
    run.schedule = lr_scheduler.LambdaLR(run.optimizer, lambda step: 0.9 ** (step + 3))


def simpletuner(run, state):
    run.load(state)
    run.schedule.base_lrs, run.schedule._last_lr = [3e-4], [3e-4 * 0.9**3]
    run.optimizer.param_groups[0].update(lr=3e-4 * 0.9**3, initial_lr=3e-4)


def scheduler_not_loaded(run, state):
    run.optimizer.load_state_dict(state[0])
    for _ in range(3):
        run.schedule.step()


def scheduler_built_later(run, state):
    run.optimizer.load_state_dict(state[0])
    run.schedule = lr_scheduler.LambdaLR(run.optimizer, lambda step: 0.9**step, last_epoch=2)


def scheduler_steps_first(run, state):
    run.load([state[0], {**state[1], "last_epoch": 2}]).schedule.step()


def loaded_twice(run, state):
    run.load(state).load(state)


def saved_before_a_step(run, state):
    run.load(run.load(state).state())


@pytest.mark.filterwarnings("ignore:.*lr_scheduler.step")
@pytest.mark.parametrize("build", BUILDS)
@pytest.mark.parametrize(
    "resume",
    [
        ai_toolkit,
        simpletuner,
        scheduler_not_loaded,
        scheduler_built_later,
        scheduler_steps_first,
        loaded_twice,
        saved_before_a_step,
    ],
)
def test_it_acts_once_however_the_trainer_resumes(resume, build):
    old, reference, new = (Run(rate, BUILDS[build], "lambda") for rate in (1e-3, 3e-4, 3e-4))
    old.rates(3), reference.rates(3)
    resume(new, old.state())
    assert new.rates(3) == pytest.approx(reference.rates(3))


@pytest.mark.parametrize("schedule", ["lambda", None])
@pytest.mark.parametrize("settings", [{}, dict(no_schedule=True)])
def test_a_schedule_free_entry_holds_the_new_rate(schedule, settings):
    arguments = dict(optimizer="SCHEDULE_FREE_SGD", weight_decay=0, **settings)
    (old := Run(0.1, arguments, schedule)).optimizer.param_groups[0]["lr"] = 0.1
    run(old.optimizer, list(old.model.parameters()), 3, take_step=lambda each: quietly(each.step))
    new = Run(0.01, arguments, schedule).load(old.state())
    new.schedule, param = None, new.model[0].bias
    before = new.optimizer.state[param]["z"].clone()
    new.rates(1)
    assert (before - new.optimizer.state[param]["z"]).tolist() == pytest.approx([0.01] * 4, abs=1e-6)


@pytest.mark.parametrize("name", [*(entry.name for entry in CORE), "RADAM", "SGD"])
def test_an_edited_setting_applies_and_is_logged(name, caplog):
    off = {} if name in ("RADAM", "SGD") else dict(compile=False)
    (old := Run(None, dict(optimizer=name, weight_decay=0.5, **off))).rates(1)
    new = Run(None, dict(optimizer=name, weight_decay=0.25, **off)).load(old.state())
    assert new.optimizer.param_groups[0]["weight_decay"] == 0.25
    assert "now apply: weight_decay 0.5 -> 0.25." in caplog.text and "replace" not in caplog.text


@pytest.mark.parametrize(
    ("key", "value", "default"), [("stochastic_rounding", False, True), ("ema_decay", 0.9, 0), ("eps", 1e-3, 1e-8)]
)
def test_a_setting_that_is_added_or_removed_is_an_edit(key, value, default):
    plain, named = (dict(optimizer="ADAMW", compile=False, **settings) for settings in ({}, {key: value}))
    for before, after, expected in ((plain, named, value), (named, plain, default)):
        (old := Run(1e-3, before)).rates(1)
        assert Run(1e-3, after).load(old.state()).optimizer.param_groups[0][key] == expected


def test_what_a_scheduler_has_changed_is_no_edit(caplog):
    def train(params, steps, state=None):
        optimizer = stepforge.Optimizer(params, 1e-2, optimizer="ADAMW")
        schedule = lr_scheduler.OneCycleLR(optimizer, 1e-2, 10)  # it cycles beta1 too
        for each, saved in zip((optimizer, schedule), state or (), strict=False):
            each.load_state_dict(saved)
        run(optimizer, params, steps, schedule.last_epoch, lambda optimizer: (optimizer.step(), schedule.step()))
        return through_file([optimizer.state_dict(), schedule.state_dict()])

    train(whole := make_params(), 6)
    train(broken := make_params(), 3, None)
    train(broken, 3, train(make_params(), 3))
    assert_same(broken, whole)
    assert "now apply" not in caplog.text


def test_a_trainers_own_checkpoint_is_continued_with_the_edits():
    params = make_params()
    run(stock := torch.optim.AdamW(params, 1e-3, weight_decay=0.1), params, 2)
    (ours := stepforge.Optimizer(params, 1e-4, optimizer="ADAMW")).load_state_dict(stock.state_dict())
    found = [ours.param_groups[0][key] for key in ("lr", "weight_decay", "stochastic_rounding")]
    assert found == pytest.approx([1e-4, 0.01, True])


def test_an_edit_that_a_library_cannot_take_is_refused():
    (old := Run(1e-3, dict(optimizer="AIDA"))).rates(1)
    with pytest.raises(StateError, match="ams_bound False -> True"):
        Run(1e-3, dict(optimizer="AIDA", ams_bound=True)).load(old.state())


def test_automagics_rate_is_not_said_to_apply(caplog):
    (old := Run(1e-6, dict(optimizer="AUTOMAGIC", compile=False))).rates(1)
    Run(1e-5, dict(optimizer="AUTOMAGIC", compile=False)).load(old.state())
    assert "now apply" not in caplog.text and "only where each weight's own rate starts" in caplog.text


def test_a_plain_class_keeps_torchs_convention():
    params = make_params()
    run(first := stepforge.AdamW(params, 1e-3, weight_decay=0.5), params, 1)
    (second := stepforge.AdamW(params, 1e-4, weight_decay=0.25)).load_state_dict(first.state_dict())
    assert (second.param_groups[0]["lr"], second.param_groups[0]["weight_decay"]) == (1e-3, 0.5)
