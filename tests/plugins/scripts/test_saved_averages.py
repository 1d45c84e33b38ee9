"""`save_averages`. The reference is a run without it, whose own `eval()` gives the average."""

import copy
import gc
import io
import logging
import weakref

import pytest
import torch
from torch import nn

import stepforge
from stepforge import ConfigError, registry, save_averages
from stepforge.plugins.scripts import averages

AVERAGED = {
    **{entry.name: dict(optimizer=entry.name) for entry in registry.entries() if entry.on_core and entry.schedule_free},
    "ema": dict(optimizer="ADAMW", ema_decay=0.9),
    "ema in ram, 8 bits": dict(optimizer="ADAMW_8BIT", ema_decay=0.9, ema_offload=True, min_8bit_size=1),
    "masters": dict(optimizer="SCHEDULE_FREE_ADAMW", master_weights="fp32"),
    "lookahead": dict(optimizer="ADAMW", ema_decay=0.9, lookahead=True, lookahead_k=4),
    "split": dict(optimizer="ADAMW", ema_decay=0.9, weight_decay=0.1, wd_ban_list=["bias"]),
}
AVERAGED["SCHEDULE_FREE_RADAM"]["silent_sgd_phase"] = False
AVERAGED["PRODIGY_PLUS_SCHEDULE_FREE"] |= dict(lr=1.0, d0=1e-2)
both_kinds = pytest.mark.parametrize("name", ["ema", "SCHEDULE_FREE_ADAMW"])


class Run:
    def __init__(self, name="ema", dtype=torch.float32, saves=True):
        torch.manual_seed(0)
        self.model = nn.Sequential(nn.Linear(6, 6), nn.Tanh(), nn.Linear(6, 6), nn.Linear(6, 6)).to(dtype)
        self.model[3].weight = self.model[2].weight
        self.optimizer = stepforge.Optimizer(self.model.parameters(), **{"lr": 0.05, **AVERAGED[name]}, compile=False)
        if saves:
            save_averages(self.optimizer)

    def train(self, steps, between=lambda: None):
        for step in steps:
            batch = torch.randn(4, 6, generator=torch.Generator().manual_seed(step)).to(self.model[0].weight)
            loss = self.model(batch).sub(batch).square().mean()
            between()
            loss.backward()
            self.optimizer.step()
            self.optimizer.zero_grad()
        return self

    def weights(self):
        return {name: param.detach().clone() for name, param in self.model.named_parameters(remove_duplicate=False)}

    def average(self):
        with self.optimizer.averaged_weights():
            return self.weights()


def same(got, want):
    torch.testing.assert_close(dict(got), want, rtol=0, atol=0)


def through_a_file(content):
    torch.save(content, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=True)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("name", AVERAGED)
def test_a_save_holds_the_average_and_resumes_exactly(name, dtype):
    plain, run = Run(name, dtype, saves=False).train(range(4)), Run(name, dtype).train(range(4))
    parts = through_a_file({"model": run.model.state_dict(), "optimizer": run.optimizer.state_dict()})
    same(parts["model"], plain.average())
    same(run.weights(), training := plain.weights())
    assert not torch.equal(parts["model"]["0.weight"], run.model[0].weight)
    assert parts["model"]["2.weight"].data_ptr() == parts["model"]["3.weight"].data_ptr()
    plain.train(range(4, 7))
    same(run.train(range(4, 7)).weights(), plain.weights())
    for order in (["model", "optimizer"], ["optimizer", "model"]):
        resumed = Run(name, dtype)
        for part in order:
            getattr(resumed, part).load_state_dict(copy.deepcopy(parts[part]))
        same(resumed.weights(), training)
        same(resumed.model.state_dict(), parts["model"])
        same(resumed.train(range(4, 7)).weights(), plain.weights())
        same(resumed.model.state_dict(), plain.average())


@both_kinds
def test_a_save_between_forward_and_backward_changes_nothing(name):
    run = Run(name)
    run.train(range(4), between=lambda: (run.model.state_dict(), run.optimizer.state_dict()))
    same(run.weights(), Run(name, saves=False).train(range(4)).weights())


@both_kinds
def test_a_script_that_loads_its_own_backup_goes_on_from_its_training_weights(name):
    run = Run(name).train(range(3))
    backup = copy.deepcopy(run.model.state_dict())
    run.model.load_state_dict({key: value + 1 for key, value in backup.items()})
    run.model(torch.zeros(6))
    run.model.load_state_dict(backup)
    same(run.train(range(3, 5)).weights(), Run(name, saves=False).train(range(5)).weights())


@both_kinds
def test_a_scripts_own_ema_is_saved_as_it_is(name, caplog):
    caplog.set_level(logging.INFO, "stepforge")
    run = Run(name).train(range(3))
    for param in run.model.parameters():
        param.data.mul_(0.9)
    same(run.model.state_dict(), run.weights())
    assert "has changed weights since" in caplog.text


@pytest.mark.parametrize("casts", [[torch.bfloat16], [torch.float16, torch.float32]])
def test_only_the_edited_tensors_are_saved_as_they_are_and_a_cast_is_no_edit(casts):
    run, want = Run().train(range(3)), Run(saves=False).train(range(3)).average()
    run.model[0].weight.data.mul_(run.model[0].weight.abs() > 0.1)
    for dtype in casts:
        run.model.to(dtype)
    want = {key: value.to(casts[-1]) for key, value in want.items()} | {"0.weight": run.weights()["0.weight"]}
    same(run.model.state_dict(), want)
    same(run.average(), want)


@both_kinds
def test_earlier_best_weights_stay_once_they_are_loaded(name):
    run = Run(name).train(range(2))
    best = copy.deepcopy(run.model.state_dict())
    run.train(range(2, 4)).model.state_dict()
    run.model.load_state_dict(best)
    run.model(torch.zeros(6))
    same(run.weights(), dict(best))
    same(run.model.state_dict(), dict(best))


@both_kinds
def test_a_write_through_the_state_dict_reaches_the_model_or_is_refused(name):
    run = Run(name).train(range(2))
    training = run.weights()
    run.model.state_dict()["0.weight"].mul_(1)
    same(run.weights(), training)
    run.model.state_dict()["0.bias"].fill_(3)
    assert run.model[0].bias.tolist() == run.model.state_dict()["0.bias"].tolist() == [3] * 6
    (held := run.train([2]).model.state_dict())["0.bias"].fill_(4)
    with pytest.raises(stepforge.StepError, match="call load_state_dict"):
        run.train([3])
    (held := run.model.state_dict())["0.bias"].fill_(5)
    run.model.load_state_dict(held)
    assert run.model[0].bias.tolist() == [5] * 6
    run.train([3])


@both_kinds
def test_a_script_that_sets_the_mode_is_obeyed_until_it_trains_on(name):
    run, plain = Run(name).train(range(3)), Run(name, saves=False).train(range(3))
    run.optimizer.eval()
    resumed = Run(name)
    resumed.model.load_state_dict(run.model.state_dict())
    resumed.optimizer.load_state_dict(through_a_file(run.optimizer.state_dict()))
    same(resumed.weights(), plain.average())
    run.optimizer.train()
    same(run.model.state_dict(), plain.weights())
    assert "training_weights" not in run.optimizer.state_dict()["state"][0]
    same(run.train([3]).model.state_dict(), plain.train([3]).average())


def test_a_checkpoint_of_training_weights_loads_in_eval_mode():
    run, plain = Run().train(range(2)), Run(saves=False).train(range(4))
    run.optimizer.eval()
    run.optimizer.load_state_dict(copy.deepcopy(plain.optimizer.state_dict()))
    run.model.load_state_dict(plain.weights())
    same(run.model.state_dict(), plain.average())
    same(run.train([4]).weights(), plain.train([4]).weights())


def test_a_fused_back_pass_keeps_its_average():
    run = Run()
    with stepforge.install_fused_back_pass(run.optimizer):
        for _ in range(3):
            run.model(torch.ones(6)).sum().backward()
    same(run.model.state_dict(), run.average())


def test_the_average_outlives_the_optimizer_and_not_the_model():
    gc.unfreeze()  # or the search for a Trainer would freeze this test's objects too
    run = Run().train(range(3))
    want, held = Run(saves=False).train(range(3)).average(), weakref.ref(run.optimizer)
    del run.optimizer
    gc.collect()
    same(run.model.state_dict(), want)
    del run
    Run().train(range(1))
    gc.collect()
    assert held() is None


def test_a_new_optimizer_takes_the_model_over():
    run = Run().train(range(3))
    run.optimizer = save_averages(stepforge.AdamW(run.model.parameters(), 0.05, ema_decay=0.5))
    same(run.train(range(2)).model.state_dict(), run.average())
    assert len(averages._savers) == 1


def test_two_optimizers_that_share_a_tensor_both_keep_their_averages():
    model = Run(saves=False).model
    parts = ([model[0].weight, model[2].weight], [model[0].bias, model[2].weight])
    optimizers = [save_averages(stepforge.AdamW(part, 0.05, ema_decay=0.5)) for part in parts]
    for optimizer in optimizers * 2:
        model(torch.ones(6)).sum().backward()
        optimizer.step()
    saved = model.state_dict()
    for optimizer, key in zip(optimizers, ("0.weight", "0.bias"), strict=True):
        assert torch.equal(saved[key], optimizer.state[model.get_parameter(key)]["weight_average"])


def test_a_pickled_model_needs_no_stepforge():
    torch.save(Run().train(range(2)).model, file := io.BytesIO())
    assert b"stepforge" not in file.getvalue()


def test_copies_leave_a_crowded_card(monkeypatch):
    params = [torch.zeros(100), torch.zeros(50)]
    for free, crowded in ((1200, set()), (1199, {torch.device("cpu")})):
        monkeypatch.setattr(averages, "card_memory", lambda _, free=free: (free, 10**6))
        assert averages._crowded_cards(params) == crowded


def test_a_librarys_average_is_refused():
    library = pytest.importorskip("schedulefree")
    with pytest.raises(ConfigError, match="is a library's"):
        save_averages(library.AdamWScheduleFree(nn.Linear(2, 2).parameters()))
