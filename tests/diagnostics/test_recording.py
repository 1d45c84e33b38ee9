"""What is recorded is what the steps did, and recording changes nothing."""

import logging
import pickle
import sys
from pathlib import Path

import pytest
import torch

from cases import CASES, ENTRIES, REPEATS, build
from full_disk import files_limited_to
from stepforge import AdamW, AdamW_adv, Prodigy, SkippedStepWarning, install_fused_back_pass
from stepforge.core import recording
from stepforge.diagnostics.history import read_history
from stepforge.engine.executor import Executor
from stepforge.model_map import ModelMap
from support import assert_same, clones, make_params, quietly, run, set_grads, snapshot, step_each, through_file
from variants import both_back_ends, mostly_eager

ON = dict(diagnostics=True, diagnostics_every=2)


@pytest.fixture(autouse=True)
def _in_own_folder(tmp_path, monkeypatch, request):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setitem(sys.modules, "tensorboard", None)
    if "model" not in request.fixturenames:  # the search goes through every object of the test process
        monkeypatch.setattr(recording, "map_of", lambda params, names: ModelMap(params, names, {}))


@pytest.fixture
def model():
    return torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.Linear(4, 1))


def recorded():
    return read_history(Path())


def rms(values):
    return values.double().square().mean().sqrt().item()


def assert_unchanged_and_true(case, dtype, take_step, **settings):
    """The reference is the difference of the weights across step 4 of a run without diagnostics."""
    plain, watched = make_params(dtype=dtype), make_params(dtype=dtype)
    reference, optimizer = build(case, plain, **settings), build(case, watched, **ON, **settings)
    run(reference, plain, 3, take_step=take_step)
    set_grads(plain, 3)
    before, norms = clones(plain), [param.grad.double().norm().item() for param in plain]
    take_step(reference)
    run(optimizer, watched, 4, take_step=take_step)
    assert_same(snapshot(optimizer, watched), snapshot(reference, plain))

    history = recorded()
    assert history.steps == [1, 2, 4]
    order = [[id(each) for each in watched].index(id(p)) for group in optimizer.param_groups for p in group["params"]]
    for layer, index in zip(history.layers, order, strict=True):
        assert layer.grad[4] == pytest.approx(norms[index], rel=1e-3)
        assert layer.weight[4] == pytest.approx(rms(before[index]), rel=3e-3)
        if dtype is torch.float32:
            assert layer.update[4] == pytest.approx(rms(plain[index] - before[index]), rel=1e-3)
            assert layer.lost[4] == 0


@mostly_eager("case", [case for case in CASES if case not in REPEATS])
def test_records_are_true_and_change_nothing(case, compiles):
    assert_unchanged_and_true(case, torch.float32, lambda optimizer: optimizer.step(), compile=compiles)


@mostly_eager("case", ENTRIES)
def test_the_same_holds_in_bf16_from_gradient_hooks(case, compiles):
    assert_unchanged_and_true(case, torch.bfloat16, step_each, compile=compiles)


@pytest.mark.needs_c_compiler
@pytest.mark.slow
@pytest.mark.parametrize(
    ("case", "dtype"),
    [("ADAMW_ADV-kourkoutas", torch.bfloat16), ("PRODIGY", torch.float32), ("MUON_ADV", torch.float32)],
)
def test_the_same_holds_compiled(case, dtype, caplog):
    assert_unchanged_and_true(case, dtype, lambda optimizer: optimizer.step(), compile=True)
    assert "could not be compiled" not in caplog.text


@both_back_ends
def test_a_rehearsed_step_is_recorded_once(compiles):
    assert_unchanged_and_true("MUON_ADV", torch.float32, lambda optimizer: optimizer.try_step(), compile=compiles)


@pytest.mark.parametrize("case", ["ADAMW_8BIT", "ADAFACTOR"])
def test_a_tensor_that_steps_in_pieces_is_measured_whole(case):
    (param,) = make_params([(1100, 512)])
    before = param.detach().clone()
    run(build(case, [param], diagnostics=True, compile=False), [param], 1)
    (layer,) = recorded().layers
    expected = (param.grad.norm().item(), rms(before), rms(param - before))
    assert (layer.grad[1], layer.weight[1], layer.update[1]) == pytest.approx(expected, rel=1e-3)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize(
    ("settings", "lost"),
    [({}, 0.75), (dict(stochastic_rounding=True), 0), (dict(master_weights=True), 0), (dict(kahan_sum=True), 0)],
)
def test_the_lost_share_is_that_of_the_weights_too_large_for_the_step(dtype, settings, lost):
    """Adam's first step moves every weight by the rate. That vanishes beside 1, and is exact beside 0."""
    param = torch.nn.Parameter(torch.tensor([0.0, 1.5, 1.5, 1.5], dtype=dtype).repeat(50_000))
    param.grad = torch.ones_like(param)
    options = {"stochastic_rounding": False, **settings}
    quietly(AdamW([param], lr=2**-13, weight_decay=0, diagnostics=True, **options).step)
    (layer,) = recorded().layers
    assert layer.lost[1] == pytest.approx(lost, abs=0.05)
    assert layer.update[1] == pytest.approx(2**-13, rel=2e-3)


def test_d_and_beta2_are_those_of_the_recorded_step():
    params = make_params()
    optimizer = build("PRODIGY_ADV", params, kourkoutas_beta=True, k_warmup_steps=0, **ON)
    run(optimizer, params, 5)
    d = optimizer.param_groups[0]["d"]
    run(optimizer, params, 1, start=5)
    history, used = recorded(), optimizer.kourkoutas_helper.last_beta2_stats
    assert history.groups[0].series("d")[6] == d > 1e-3
    betas = [layer.beta2[6] for layer in history.layers]
    assert (min(betas), max(betas)) == pytest.approx((used["min"], used["max"]), abs=2e-6)
    assert min(betas) < max(betas)


@both_back_ends
def test_skips_between_records_are_counted(compiles):
    params = make_params()
    optimizer = AdamW_adv(params, diagnostics=True, diagnostics_every=5, compiled_optimizer=compiles)
    with pytest.warns(SkippedStepWarning):
        for step in range(5):
            set_grads(params, step)
            params[2].grad *= torch.nan if step in (1, 2, 4) else 1
            optimizer.step()
    layers = recorded().layers
    assert [layer.skipped for layer in layers[1:4]] == [{}, {5: 3}, {}]
    assert [list(layer.grad) for layer in layers[1:3]] == [[1, 5], [1]]


def test_a_resumed_run_goes_on_counting_in_a_new_file_and_keeps_its_own_settings():
    params = make_params()
    first = Prodigy(params, diagnostics=True, diagnostics_every=4, diagnostics_dir="earlier")
    run(first, params, 5)
    written = [path.read_bytes() for path in Path("earlier").iterdir()]
    second = Prodigy(params, diagnostics=True, diagnostics_every=4)
    second.load_state_dict(through_file(first.state_dict()))
    run(second, params, 4, start=5)
    assert recorded().steps == [6, 8]
    run(pickle.loads(pickle.dumps(second)), params, 1, start=9)
    assert [path.read_bytes() for path in Path("earlier").iterdir()] == written
    assert len(list(Path("stepforge-diagnostics").iterdir())) == 2


def test_steps_that_a_checkpoint_undoes_leave_the_history():
    params = make_params()
    optimizer = AdamW(params, **ON)
    run(optimizer, params, 2)
    saved = through_file(optimizer.state_dict())
    run(optimizer, params, 6, start=2)
    optimizer.load_state_dict(saved)
    run(optimizer, params, 2, start=2)
    history = recorded()
    assert history.steps == list(history.layers[0].grad) == [1, 2, 3, 4]


def test_a_step_after_the_hooks_is_not_counted_and_layers_are_named_from_their_model(model):
    optimizer = AdamW(model.parameters(), **ON)
    with install_fused_back_pass(optimizer):
        for _ in range(5):
            model(torch.ones(4)).backward()
            optimizer.step()
            optimizer.zero_grad()
    history = recorded()
    assert history.steps == [1, 2, 4]
    assert [layer.name for layer in history.layers] == ["0.weight", "0.bias", "1.weight", "1.bias"]
    assert "param_names" not in optimizer.param_groups[0]


def test_an_optimizer_for_each_tensor_makes_one_file(model):
    for param in model.parameters():
        optimizer = AdamW([param], **ON)
        param.register_post_accumulate_grad_hook(lambda _, own=optimizer: (own.step(), own.zero_grad())[0])
    for _ in range(4):
        model(torch.ones(4)).backward()
    history = recorded()
    assert (history.remarks, len(history.groups)) == ([], 1)
    assert {layer.name: list(layer.update) for layer in history.layers} == {
        name: [1, 2, 4] for name, _ in model.named_parameters()
    }


def test_groups_that_are_added_or_left_out_are_followed():
    params = make_params()
    optimizer = AdamW([{"params": params[:2]}, {"params": params[2:4], "diagnostics": False}], **ON)
    run(optimizer, params, 2)
    optimizer.add_param_group({"params": params[4:5], "name": "late"})
    run(optimizer, params, 2, start=2)
    found = [(layer.group.name, list(layer.grad)) for layer in recorded().layers]
    assert found == [("group 0", [1, 2, 4]), ("group 0", [1, 2, 4]), ("late", [4])]


def test_a_full_disk_costs_only_its_records(caplog):
    params = make_params()
    optimizer = AdamW(params, **ON)
    run(optimizer, params, 2)
    (path,) = Path("stepforge-diagnostics").iterdir()
    with files_limited_to(path.stat().st_size + 20):
        run(optimizer, params, 4, start=2)
    run(optimizer, params, 2, start=6)
    assert caplog.text.count("Diagnostics cannot be written") == 1
    assert recorded().steps == [1, 2, 8]


def test_a_folder_that_cannot_be_made_and_a_lack_of_memory_do_not_stop_the_run(monkeypatch, caplog):
    caplog.set_level(logging.INFO, "stepforge")
    plain, params, real = make_params(), make_params(), Executor._run

    def short_of_memory(self, batch_step, *begun, **options):
        if batch_step.batch.items[0].recipe.is_dry:
            raise torch.OutOfMemoryError
        return real(self, batch_step, *begun, **options)

    Path("taken").touch()
    optimizer = AdamW(params, diagnostics_dir="taken/inside", **ON)
    run(optimizer, params, 2)
    monkeypatch.setattr(Executor, "_run", short_of_memory)
    assert_same(run(optimizer, params, 2, start=2), run(AdamW(plain), plain, 4))
    assert "cannot be written" in caplog.text
    assert "too little memory" in caplog.text


@pytest.mark.slow
def test_tensorboard_gets_the_medians(monkeypatch):
    monkeypatch.delitem(sys.modules, "tensorboard")
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    params = make_params()[:3]
    optimizer = Prodigy(params, **ON)
    run(optimizer, params, 4)
    (folder,) = filter(Path.is_dir, Path("stepforge-diagnostics").iterdir())
    events = EventAccumulator(str(folder)).Reload()
    norms = events.Scalars("stepforge/median_gradient_norm")
    assert [each.step for each in norms] == [1, 2, 4]
    assert norms[-1].value == pytest.approx(sorted(param.grad.norm().item() for param in params)[1], rel=1e-3)
    assert events.Scalars("stepforge/d/group_0")[0].value == pytest.approx(1e-6)
    assert events.Histograms("stepforge/log10_update_over_weight")[-1].histogram_value.num == 3
