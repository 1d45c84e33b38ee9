"""Under `stepforge.Optimizer`, a resumed run takes up what was edited in the trainer's config, exactly once."""

import pytest
import torch
from torch import nn
from torch.optim import lr_scheduler

import stepforge
from cases import CORE
from stepforge import StateError
from stepforge.wrappers import innermost
from support import assert_same, make_params, quietly, run, tag_pairs, through_file

pytestmark = pytest.mark.usefixtures("small_heap")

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
    "cyclic": lambda optimizer: lr_scheduler.CyclicLR(
        optimizer, optimizer.defaults["lr"], 4 * optimizer.defaults["lr"], 4, cycle_momentum=False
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
        self.arguments = arguments
        self.model = nn.Sequential(*(nn.Linear(4, 4) for _ in range(3)))
        if arguments.get("optimizer") == "POLORA":
            tag_pairs(list(self.model.parameters()))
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


def scheduler_saved_first(run, state):
    for _ in range(2):
        other = Run(3e-4, run.arguments, "lambda").load(state)
        state = [through_file(each.state_dict()) for each in (other.schedule, other.optimizer)][::-1]
    run.load(state)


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
        scheduler_saved_first,
    ],
)
def test_it_acts_once_however_the_trainer_resumes(resume, build):
    old, reference, new = (Run(rate, BUILDS[build], "lambda") for rate in (1e-3, 3e-4, 3e-4))
    old.rates(3), reference.rates(3)
    resume(new, old.state())
    assert new.rates(3) == pytest.approx(reference.rates(3))


@pytest.mark.parametrize("schedule", ["lambda", "chained"])
@pytest.mark.parametrize(
    ("before", "after"),
    [
        ((2e-2, None), (2e-3, None)),
        ((2e-2, None), (2e-2, 1e-5)),
        ((2e-2, 1e-4), (2e-2, None)),
        ((2e-2, 1e-4), (2e-3, 1e-4)),
        ((2e-2, 1e-4), (2e-3, 3e-4)),
    ],
    ids=str,
)
def test_each_of_muons_two_rates_is_edited_by_itself(before, after, schedule):
    """The first layer goes to AdamW, so the trainer's group does not begin with the part whose rate it shows."""
    old, reference, new = (
        Run(rate, dict(optimizer="MUON", muon_adam_lr=auxiliary, compile=False), schedule)
        for rate, auxiliary in (before, after, after)
    )
    assert innermost(new.optimizer).role_of(new.model[0].weight) == "adamw"
    old.rates(3), reference.rates(3)
    assert new.load(old.state()).rates(3) == pytest.approx(reference.rates(3))


@pytest.mark.parametrize("schedule", ["lambda", "chained"])
def test_a_group_that_is_unfrozen_joins_the_schedule_where_it_stands(schedule):
    def resumed(rate, state=()):
        params = make_params([(2,), (3,)])
        groups = [dict(params=params[:1], lr=rate), dict(params=params[1:])]
        optimizer = stepforge.Optimizer(groups, 1e-3, optimizer="ADAMW", compile=False)
        scheduler, rates = SCHEDULES[schedule](optimizer), []
        for each, saved in zip((optimizer, scheduler), state, strict=False):
            each.load_state_dict(saved)
        for _ in range(3):
            rates.append((run(optimizer, params, 1), optimizer.param_groups[0]["lr"])[1])
            scheduler.step()
        return rates, through_file([optimizer.state_dict(), scheduler.state_dict()])

    assert resumed(5e-4, resumed(0.0)[1])[0] == pytest.approx([5e-4 * 0.9**step for step in (3, 4, 5)])


def test_no_schedule_that_is_switched_on_holds_the_configs_rate(caplog):
    (old := Run(1e-3, dict(optimizer="ADAMW"), "lambda")).rates(3)
    new = Run(1e-3, dict(optimizer="ADAMW", no_schedule=True)).load(old.state())
    assert new.rates(2) == [1e-3] * 2 and "now apply: no_schedule False -> True." in caplog.text


def test_a_first_value_is_not_said_to_apply(caplog):
    (old := Run(1.0, dict(optimizer="PRODIGY", compile=False))).rates(1)
    new = Run(1.0, dict(optimizer="PRODIGY", compile=False, d0=1e-4)).load(old.state())
    assert new.optimizer.param_groups[0]["d0"] == 1e-6
    assert "now apply" not in caplog.text and "The new d0 has no effect" in caplog.text


def test_an_edit_that_regroups_the_weights_is_named():
    with pytest.raises(StateError, match="wd_ban_list"):
        Run(1e-3, dict(optimizer="ADAMW", wd_ban_list="bias")).load(Run(1e-3, dict(optimizer="ADAMW")).state())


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


@pytest.mark.parametrize(
    "schedule",
    [
        lambda optimizer: lr_scheduler.ReduceLROnPlateau(optimizer, patience=0),
        lambda optimizer: lr_scheduler.OneCycleLR(optimizer, 1e-2, 10),
        lambda optimizer: lr_scheduler.CyclicLR(optimizer, 1e-4, 1e-2, 4),
    ],
    ids=["plateau", "one cycle", "cyclic"],
)
@pytest.mark.parametrize("is_built_first", [True, False])
def test_nor_is_a_schedulers_work_an_edit_in_a_checkpoint_without_a_record(schedule, is_built_first, caplog):
    params = make_params()
    scheduler = schedule(stock := torch.optim.AdamW(params, 1e-3))
    loss = [1.0] if isinstance(scheduler, lr_scheduler.ReduceLROnPlateau) else []
    run(stock, params, 3, take_step=lambda optimizer: (optimizer.step(), scheduler.step(*loss)))
    ours = stepforge.Optimizer(params, 1e-3, optimizer="ADAMW", stochastic_rounding=False)
    if is_built_first:
        schedule(ours)
    ours.load_state_dict(stock.state_dict())
    assert all(ours.param_groups[0][key] == stock.param_groups[0][key] for key in ("lr", "betas"))
    assert ours.param_groups[0]["lr"] != 1e-3 and "now apply" not in caplog.text


def test_a_rate_that_was_never_given_stays_as_the_run_began_with_it(caplog):
    old = stepforge.SGDScheduleFree(params := make_params(), 1e-4)  # the default of release 0.1
    run(old, params, 1)
    kept, given = (stepforge.Optimizer(params, rate, optimizer="SCHEDULE_FREE_SGD") for rate in (None, 0.01))
    kept.load_state_dict(old.state_dict())
    kept.load_state_dict(through_file(kept.state_dict()))
    given.load_state_dict(through_file(kept.state_dict()))
    assert [each.param_groups[0]["lr"] for each in (kept, given)] == pytest.approx([1e-4, 0.01])
    assert "began with a rate of 0.0001" in caplog.text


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
