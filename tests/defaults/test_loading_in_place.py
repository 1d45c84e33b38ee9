"""A load takes no second copy of the state, and still never writes to the checkpoint."""

import copy
import weakref

import pytest
import torch
from accelerate import Accelerator
from torch import nn
from torch.distributed.checkpoint.state_dict import get_optimizer_state_dict, set_optimizer_state_dict

import stepforge
from cases import build, every_entry
from stepforge import StateError
from stepforge.core.checkpoint import borrowed
from support import assert_same, clones, make_params, run, step_each, through_file


@pytest.fixture(autouse=True)
def _all_state_is_large(monkeypatch):
    monkeypatch.setattr(borrowed, "LEAST_BORROWED", 0)


def addresses(states):
    return {value.data_ptr() for state in states.values() for value in state.values() if torch.is_tensor(value)}


@every_entry
def test_the_checkpoints_tensors_serve_until_the_first_step_and_are_never_written(case):
    params = make_params()
    run(first := build(case, params, compile=False), params, 2)
    saved, later = through_file(first.state_dict()), clones(params)
    untouched = copy.deepcopy(saved)
    (second := build(case, later, compile=False)).load_state_dict(saved)
    second.load_state_dict(saved)
    assert addresses(second.state) <= addresses(saved["state"])
    assert_same(run(second, later, 2, start=2), run(first, params, 2, start=2))
    assert_same(saved, untouched)


@pytest.mark.parametrize("take_step", [stepforge.AdamW.step, stepforge.AdamW.try_step, step_each])
def test_each_original_is_freed_before_the_next_is_copied(take_step, monkeypatch):
    params = make_params()
    run(first := stepforge.AdamW(params), params, 1)
    saved = through_file(first.state_dict())
    storages = [weakref.ref(value.untyped_storage()) for state in saved["state"].values() for value in state.values()]
    (second := stepforge.AdamW(params)).load_state_dict(saved)
    del saved
    alive, clone = [], torch.Tensor.clone
    monkeypatch.setattr(
        torch.Tensor, "clone", lambda self: (alive.append(sum(each() is not None for each in storages)), clone(self))[1]
    )
    run(second, params, 1, take_step=take_step)
    assert alive[: len(storages)] == list(range(len(storages), 0, -1))


@pytest.mark.parametrize("kind", [stepforge.AdamW, torch.optim.AdamW])
def test_state_that_another_optimizer_still_steps_is_copied_at_once(kind):
    params = make_params()
    run(first := kind(params), params, 2)
    twins = [(stepforge.AdamW(own := clones(params)), own) for _ in range(2)]
    twins[0][0].load_state_dict(first.state_dict())
    twins[1][0].load_state_dict(through_file(first.state_dict()))
    run(first, params, 2, start=2)
    assert_same(*(run(optimizer, own, 2, start=2) for optimizer, own in twins))


@pytest.mark.parametrize(
    "saved", [lambda optimizer: optimizer.state_dict(), lambda optimizer: optimizer.__getstate__()]
)
def test_what_is_saved_is_no_longer_mapped_from_the_file_that_it_may_replace(saved, tmp_path):
    params = make_params()
    run(first := stepforge.AdamW(params), params, 1)
    torch.save(first.state_dict(), tmp_path / "state.pt")
    mapped = torch.load(tmp_path / "state.pt", mmap=True, weights_only=True)
    (second := stepforge.AdamW(params)).load_state_dict(mapped)
    assert addresses(second.state) <= addresses(mapped["state"])
    assert addresses(saved(second)["state"]).isdisjoint(addresses(mapped["state"]))


def test_its_own_state_is_not_copied_at_all():
    params = make_params()
    run(optimizer := stepforge.AdamW(params), params, 1)
    before = addresses(optimizer.state)
    optimizer.load_state_dict(optimizer.state_dict())
    run(optimizer, params, 1)
    assert addresses(optimizer.state) == before


@pytest.mark.parametrize("settings", [{}, dict(lookahead=True), dict(wd_ban_list="bias")])
def test_accelerate_moves_no_state_to_its_device(settings, monkeypatch):
    model = nn.Linear(4, 4)
    optimizer = stepforge.Optimizer(model.parameters(), optimizer="ADAMW", offload_state=True, **settings)
    run(optimizer, list(model.parameters()), 1)
    before, accelerator = through_file(optimizer.state_dict()), Accelerator(cpu=True)
    monkeypatch.setitem(vars(accelerator.state), "device", torch.device("meta"))  # what goes there is lost
    assert_same(through_file(accelerator.prepare(optimizer).state_dict()), before)


def frozen_on_the_way(**settings):
    def train(model, optimizer):
        for _ in range(2):
            model(torch.ones(2, 8)).square().mean().backward()
            optimizer.step()
            optimizer.zero_grad()

    model = nn.Sequential(nn.Linear(8, 8), nn.Linear(8, 8))
    train(model, optimizer := stepforge.AdamW(model.parameters(), **settings))
    model[0].requires_grad_(False)
    train(model, optimizer)
    saved, twin = copy.deepcopy(get_optimizer_state_dict(model, optimizer)), copy.deepcopy(model)
    set_optimizer_state_dict(twin, second := stepforge.AdamW(twin.parameters(), **settings), saved)
    train(model, optimizer), train(twin, second)
    assert_same(list(twin.parameters()), list(model.parameters()))


def test_a_part_that_was_frozen_on_the_way_resumes_through_a_distributed_checkpoint():
    frozen_on_the_way()
    with pytest.raises(StateError, match=r"with it its average\. Let it require a gradient"):
        frozen_on_the_way(ema_decay=0.9)


@pytest.mark.parametrize("kind", [torch.optim.AdamW, stepforge.AdamW])
def test_an_optimizer_without_names_keeps_the_checkpoints(kind):
    layer = nn.Linear(4, 4)
    run(named := kind(layer.named_parameters()), list(layer.parameters()), 1)
    (unnamed := kind(layer.parameters())).load_state_dict(named.state_dict())
    assert unnamed.state_dict()["param_groups"][0]["param_names"] == ["weight", "bias"]


@pytest.mark.parametrize("text", ["{", "[1]", "3", '{"stepforge_peak_lr": "x"}', '{"stepforge_configured": 1}'])
def test_a_damaged_label_is_refused(text):
    saved = (optimizer := stepforge.AdamW(make_params())).state_dict()
    saved["param_groups"][0]["stepforge_algorithm"] += f" {text}"
    with pytest.raises(StateError, match="stepforge_algorithm is damaged"):
        optimizer.load_state_dict(saved)
