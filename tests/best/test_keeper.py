"""`KeepBest` in a user's own loop."""

import logging
import math
import random
import time
from itertools import pairwise

import pytest
import torch

import stepforge
from cases import config_for, every_entry
from overfitting import Overfit
from stepforge import ConfigError, KeepBest, OptimizerConfig, StepforgeWarning, create_optimizer
from stepforge.best.average import Average
from stepforge.best.settings import wanted
from stepforge.diagnostics.scores import Scores
from support import assert_same, make_params, run


@pytest.fixture
def path(tmp_path):
    return tmp_path / "out" / "model-best.pt"


@pytest.fixture
def said(caplog):
    caplog.set_level(logging.INFO, "stepforge")
    return caplog


def test_the_saved_model_has_the_lowest_loss_and_beats_the_last(path):
    job = Overfit(path)
    record = job.run(400)
    last = {name: value.clone() for name, value in job.model.state_dict().items()}
    assert record.best.loss == min(each.loss for each in record.scores) < 0.8 * record.last.loss
    assert job.loss_of(torch.load(path, weights_only=True)) == pytest.approx(record.best.loss)
    assert job.loss_of(last) == pytest.approx(record.last.loss)
    assert Scores.read(path.with_name("model-best.scores.json")) == record
    assert sorted(each.name for each in path.parent.iterdir()) == ["model-best.pt", "model-best.scores.json"]


def test_last_weights_that_beat_their_average_are_the_best(path):
    job = Overfit(path)
    record = job.run(5)
    assert record.best == record.last and record.last.loss < record.scores[-1].loss
    assert_same(torch.load(path, weights_only=True), job.model.state_dict())


@every_entry
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_training_is_bit_for_bit_as_without(case, dtype, path):
    ends = []
    for scored in (False, True):
        config = config_for(case, compile=False, keep_best=scored, ema_decay=0.9 * (dtype is torch.bfloat16))
        job = Overfit(
            path,
            lambda params, config=config: create_optimizer(params, config),
            dtype=dtype,
            scored=scored,
            is_lora=config.entry.takes_pairs,
            keep_best_every=2,
        )
        job.run(5) if scored else job.train(5)
        ends.append([job.model.state_dict(), job.optimizer.state_dict(), torch.get_rng_state(), job.model.training])
    assert_same(*ends)


def test_a_log_handler_that_draws_random_numbers_does_not_change_the_run(path, said, monkeypatch):
    """As rich's does, which sd-scripts logs with."""
    plain = Overfit(path, scored=False)
    plain.train(20)
    monkeypatch.setattr(said.handler, "emit", lambda _: random.random())
    (job := Overfit(path)).run(20)
    assert_same(job.model.state_dict(), plain.model.state_dict())


def test_the_last_weights_of_a_schedule_free_optimizer_are_its_average(path):
    job = Overfit(path, lambda params: create_optimizer(params, config_for("SCHEDULE_FREE_ADAMW", compile=False)))
    record = job.run(20)
    job.optimizer.eval()
    assert job.loss_of(job.model.state_dict()) == pytest.approx(record.last.loss)


def test_the_average_follows_an_ema_of_every_step():
    weight, generator = torch.zeros(500), torch.Generator().manual_seed(0)
    average, exact, velocity, updates = Average([weight], 0.99), weight.double(), torch.zeros(500), 0
    average.restart(0)
    for step in range(1, 1001):
        weight += velocity.lerp_(torch.randn(500, generator=generator), 0.1)
        exact.lerp_(weight.double(), 1 - min(0.99, (1 + step) / (10 + step)))
        if average.is_due(step):
            average.update(step)
            updates += 1
        if step in (50, 100, 300, 1000):
            gap = (average.state_dict()["values"][0] - exact).norm() / (weight - exact).norm()
            assert gap < (1e-5 if step == 50 else 0.15)
    assert updates < 250


def test_without_a_decay_the_plain_weights_are_scored(path):
    job = Overfit(path, keep_best_decay=0)
    record = job.run(30)
    assert record.scores[-1].losses == record.last.losses and not job.best.state_dict()["average"]["values"]


def test_each_module_gets_its_own_mode_back(path):
    job = Overfit(path, models=None)
    job.model[1].eval()
    record = job.run(10)
    assert [each.training for each in job.model.modules()] == [True, True, False]
    assert job.loss_of(job.model.state_dict()) == pytest.approx(record.last.loss)  # so dropout was off


def test_patience_ends_a_run_that_has_stopped_improving(path):
    job = Overfit(path, patience=3, steps=400)
    record = job.run(400)
    assert (record.steps, record.ended) == (record.best.step + 30, "patience")


def test_patience_waits_out_a_warm_up(path):
    job = Overfit(path, patience=2, steps=400)
    job.optimizer.param_groups[0]["lr"] = 0
    job.best.start()
    assert job.train(400) and job.best.steps_done == 200


def test_patience_ends_a_run_that_gives_nan_and_keeps_its_best(path):
    job = Overfit(path, patience=2)
    job.best.start(), job.train(10)
    kept = path.read_bytes()
    job.model[1].bias.data.fill_(math.nan)
    assert job.train(100) and job.best.steps_done == 30
    job.best.finish()
    assert path.read_bytes() == kept and Scores.read(path.with_name("model-best.scores.json")).last.loss == math.inf


@pytest.mark.parametrize("broken", ["save", "losses"])
def test_a_failure_costs_a_score_and_not_the_run(broken, path, said):
    def fail(path=None):
        path and path.write_bytes(b"half")
        raise OSError("No space left")

    plain = Overfit(path, scored=False)
    plain.train(4)
    job = Overfit(path, keep_best_every=2)
    job.best.start(), job.train(2)
    kept = path.read_bytes()
    setattr(job, broken, fail)
    job.train(2), job.best.finish()
    assert (path.read_bytes(), job.best.scores.best.step, len(list(path.parent.iterdir()))) == (kept, 2, 2)
    assert "No space left" in said.text
    assert_same(job.model.state_dict(), plain.model.state_dict())


def test_a_saver_that_writes_elsewhere_is_told(path, said):
    job = Overfit(path)
    job.save = lambda _: None
    assert job.run(10).best is None and "wrote nothing" in said.text


def test_a_saver_may_cast_the_model(path):
    plain = Overfit(path, scored=False)
    plain.train(20)
    job = Overfit(path)
    job.save = lambda path: torch.save(job.model.half().state_dict(), path)
    job.run(20)
    assert_same(job.model.state_dict(), plain.model.state_dict())


@pytest.mark.parametrize("planned", [None, 3000])
@pytest.mark.parametrize("cost", [0.1, 3, 12, 30])
def test_the_default_interval_keeps_scoring_under_a_tenth(cost, planned, path, monkeypatch):
    """On a clock of the test's own, where a step takes a second."""
    now = [0.0]
    monkeypatch.setattr(time, "perf_counter", lambda: now[0])

    def loss():
        now[0] += cost
        return 1.0

    best = KeepBest([torch.zeros(1)], loss, lambda path: path.touch(), path, steps=planned, models=[])
    best.start()
    for _ in range(3000):
        now[0] += 1
        best.step()
    best.finish()
    steps = [each.step for each in best.scores.scores]
    assert best.scores.seconds == pytest.approx(3000)
    assert now[0] - 3000 == pytest.approx(best.scores.scoring_seconds) and best.scores.scoring_seconds < 300 + cost * (
        not planned
    )
    assert max(b - a for a, b in pairwise(steps)) <= 1.5 * max(80, 20 * cost)


def test_an_interval_may_be_a_share_of_the_run(path):
    assert [each.step for each in Overfit(path, keep_best_every=0.25, steps=20).run(20).scores] == [0, 5, 10, 15, 20]
    with pytest.raises(ConfigError, match="length is not known"):
        Overfit(path, keep_best_every=0.25)


@pytest.mark.parametrize("settings", [{}, {"lookahead": True}, {"optimizer": "RMSPROP"}])
def test_a_switch_that_nothing_takes_up_refuses_the_first_step(settings):
    params = make_params()
    optimizer = create_optimizer(params, OptimizerConfig(keep_best=True, patience=4, **settings))
    with pytest.raises(ConfigError, match="nothing here scores"):
        run(optimizer, params, 1)
    assert_same(params, make_params())
    assert wanted(optimizer, {"keep_best_every": "7"}) == (True, 7, 0.99, 4)
    run(optimizer, params, 1)


def test_a_fused_back_pass_is_refused_too():
    model = torch.nn.Linear(2, 2)
    optimizer = create_optimizer(model, OptimizerConfig("ADAMW", keep_best=True))
    stepforge.install_fused_back_pass(optimizer)
    with pytest.raises(ConfigError, match="nothing here scores"):
        model(torch.ones(2)).sum().backward()


def test_bad_settings_and_calls_name_their_cause(path):
    with pytest.raises(ConfigError, match="patience must be a whole number"):
        Overfit(path, patience=-1)
    for make in (OptimizerConfig, lambda **given: Overfit(path, **given)):
        with pytest.raises(ConfigError, match="whole number of steps"):
            make(keep_best_every=2.5)
    with pytest.warns(StepforgeWarning, match="patience has no effect while keep_best is off"):
        wanted([], {"patience": 3})
    with pytest.raises(ConfigError, match=r"start\(\)"):
        Overfit(path).train(1)
    with pytest.raises(ConfigError, match="number of steps so far"):
        Overfit(path).best.start("checkpoint")
    for loss, cause in ((list, "no held-out image"), (lambda: {"loss": 1}, "and not dict")):
        job = Overfit(path)
        job.losses = loss
        with pytest.raises(ConfigError, match=cause):
            job.best.start()
