"""The result does not depend on where tensors are."""

import logging
import sys

import pytest
import torch
from hypothesis.stateful import run_state_machine_as_test

import interleaving
from cases import CASES, ENTRIES, REPEATS, build, tolerance
from miniature_onetrainer import Miniature
from stand_ins import forget
from stepforge import AdamW_adv, SkippedStepWarning, install_fused_back_pass
from stepforge.core.nonfinite import POLL_INTERVAL
from stepforge.diagnostics.history import read_history
from stepforge.lab.bench import accuracy
from stepforge.utils.packages import is_installed
from support import SHAPES, assert_same, clones, gap, make_params, run, set_grads, snapshot, step_each, through_file
from variants import EVERYTHING, both_back_ends

STEPS = 4
DISTINCT = [case for case in CASES if EVERYTHING or case not in REPEATS]


def every_case_with(name, values, cases=CASES):
    """The simulated device is slow, so the values and the back ends take turns over the cases.

    The default runs eagerly there, beside generated kernels for any tensors on the CPU.
    """
    mixes = [(value, compiles) for compiles in ("auto", False) for value in values]
    rows = [
        (case, *mix)
        for place, case in enumerate(cases)
        for mix in (dict.fromkeys(mixes) if EVERYTHING else [mixes[place % len(mixes)]])
    ]
    return pytest.mark.parametrize(("case", name, "compiles"), rows)


def assert_as_on_the_cpu(case, params):
    plain = make_params()
    assert gap(params, run(build(case, plain, compile=False), plain, STEPS)) < tolerance(case)


@every_case_with("layout", ("cpu first", "cpu last"))
def test_parameters_on_two_devices(case, layout, device, compiles):
    """Alternating splits each shape, and so each Kourkoutas layer, across the devices."""
    params = make_params(devices=("cpu", device) if layout == "cpu first" else (device, "cpu"))
    assert_as_on_the_cpu(case, run(build(case, params, compile=compiles), params, STEPS))


@pytest.mark.parametrize(
    "case", ["ADAMW_ADV-kourkoutas", "PRODIGY_ADV-factored", "ADOPT_ADV-clipped", "MUON_ADV-auxiliary"]
)
@pytest.mark.parametrize("offload", [False, True])
@pytest.mark.parametrize("take_step", [lambda optimizer: optimizer.step(), step_each], ids=["step", "hooks"])
def test_weights_and_gradients_that_move_between_steps(case, offload, take_step, compiled, device):
    params, places = make_params(), ("cpu", device)
    optimizer = build(case, params, compile=compiled, offload_state=offload)
    for step in range(STEPS):
        optimizer.zero_grad()
        for index, param in enumerate(params):
            param.data = param.data.to(places[(index // 2 + step) % 2])
        set_grads(params, step)
        for param in params[step % 3 :: 3]:
            param.grad.data = param.grad.data.to(places[param.is_cpu])
        take_step(optimizer)
    assert_as_on_the_cpu(case, params)
    assert bool(optimizer.compiled_graphs) == compiled


@every_case_with("offload", (False, True), DISTINCT)
def test_state_loaded_on_the_cpu_or_moved_by_the_trainer(case, offload, device, compiles):
    params = make_params(dtype=torch.bfloat16, devices=(device,))
    optimizer = build(case, params, compile=compiles)
    run(optimizer, params, 2)
    later = clones(params)
    resumed = build(case, later, offload_state=offload, compile=compiles)
    resumed.load_state_dict(through_file(optimizer.state_dict(), "cpu"))
    for step, place in enumerate(("cpu", device, "cpu"), start=2):
        for state in resumed.state_dict()["state"].values():
            for value in state.values():
                value.data = value.data.to(place)
        run(resumed, later, 1, start=step)
    assert_same(later, run(optimizer, params, 3, start=2))
    assert all(value.is_cpu == offload for state in resumed.state.values() for value in state.values())


@every_case_with("by_hooks", (False, True))
def test_a_steady_step_reads_nothing_back_but_prodigys_tallies(case, by_hooks, device, count, compiles):
    take_step = step_each if by_hooks else lambda optimizer: optimizer.step()
    params = make_params(dtype=torch.bfloat16, devices=(device,))
    optimizer = build(case, params, compile=compiles)
    run(optimizer, params, 2, take_step=take_step)
    set_grads(params, 2)
    optimizer.param_groups[0]["lr"] *= 0.9
    with count() as seen:
        take_step(optimizer)
    reads = int("d" in optimizer.param_groups[0])
    size = 4 * len(params) * (4 if "effective_lr" in optimizer.param_groups[0] else 3)
    assert (seen["item"], seen["sync"], seen["d2h"], seen["d2h_bytes"]) == (0, reads, reads, size * reads)


@pytest.mark.parametrize("offload", [False, True])
@pytest.mark.parametrize("case", ["ADAMW_ADV-kourkoutas", "ADAMW_8BIT", "PRODIGY", "MUON_ADV", "ADAFACTOR"])
def test_diagnostics_read_back_only_as_they_record(case, offload, compiled, device, count, tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "tensorboard", None)
    reads, results = {}, []
    for on in (False, True):
        params = make_params(dtype=torch.bfloat16, devices=(device,))
        settings = dict(diagnostics=True, diagnostics_every=4, diagnostics_dir=str(tmp_path)) if on else {}
        optimizer = build(case, params, compile=compiled, offload_state=offload, **settings)
        for step in range(1, 6):
            set_grads(params, step)
            with count() as seen:
                optimizer.step()
            reads[on, step] = (seen["item"], seen["sync"], seen["d2h"])
        results.append(snapshot(optimizer, params))
    assert_same(*results)
    assert [reads[True, step] == reads[False, step] for step in range(2, 6)] == [True, True, False, True]
    assert all(layer.update[4] > 0 for layer in read_history(tmp_path).layers)


@both_back_ends
def test_skips_are_reported_at_the_next_poll(device, compiles):
    params = make_params([(4, 4)] * 2, devices=(device,))
    optimizer = AdamW_adv(params, compiled_optimizer=compiles)
    set_grads(params, 0)
    params[1].grad.fill_(torch.nan)
    optimizer.step()
    assert_same(params[1], make_params([(4, 4)] * 2)[1])
    with pytest.warns(SkippedStepWarning, match="parameter 1 of group 0"):
        run(optimizer, params, POLL_INTERVAL - 1)
    assert list(optimizer.skipped_steps.values()) == [1]


@every_case_with("layout", ("cpu first", "cpu last"), ENTRIES)
def test_fused_back_pass_across_devices(case, layout, device, compiles):
    params = make_params(devices=("cpu", device) if layout == "cpu first" else (device, "cpu"))
    with install_fused_back_pass(build(case, params, compile=compiles)):
        for step in range(STEPS):
            set_grads(params, step)
            grads = [param.grad for param in params]
            for param in params:
                param.grad = None
            torch.autograd.backward([param * 1 for param in params], grads)
    assert_as_on_the_cpu(case, params)


@every_case_with("budget_mb", (0.007, 0.007, 256), DISTINCT)
def test_offloading_keeps_its_budget_and_its_results(case, budget_mb, device, caplog, compiles):
    shapes = (*SHAPES, (96, 64))
    offloaded = make_params(shapes, devices=(device,))
    optimizer = build(case, offloaded, offload_state=True, offload_budget_mb=budget_mb, compile=compiles)
    with caplog.at_level(logging.INFO, "stepforge"):
        run(optimizer, offloaded, 2)
        run(optimizer, offloaded, 1, start=2, take_step=step_each)
        run(optimizer, offloaded, 1, start=3, take_step=lambda optimizer: optimizer.try_step())
    # A tensor that has to step on the CPU gets the CPU's rounding.
    plain = make_params(shapes, devices=(device,))
    assert gap(offloaded, run(build(case, plain, compile=compiles), plain, 4)) < tolerance(case) / (
        1 if "on the CPU" in caplog.text else 10
    )
    assert all(value.is_cpu for state in optimizer.state.values() for value in state.values())
    assert optimizer._stepper.executor.buffer_bytes <= budget_mb * 2**20
    assert optimizer._stepper.executor.buffer_bytes or optimizer.compiled_launches  # which need no buffers
    assert caplog.text.count("step on the CPU") <= (budget_mb < 1)


def test_interleaving_across_devices(device):
    machine = type("AcrossDevices", (interleaving.OnTheCore,), {"devices": (device, "cpu")})
    run_state_machine_as_test(machine, settings=interleaving.seeded_runs(40, 20))


@pytest.mark.parametrize("rule", accuracy.RULES)
@pytest.mark.parametrize("compiled", [True], indirect=True)
def test_the_accuracy_study_gives_the_cpus_errors(rule, compiled, device, monkeypatch):
    monkeypatch.setattr(accuracy, "is_installed", lambda _: device.type == "cuda" and is_installed(accuracy.PEER))
    jobs = [accuracy.Job("4 decades", "weak")]
    here, there = (accuracy.compare(rule, jobs, 0, 30, each)[accuracy.OURS] for each in (torch.device("cpu"), device))
    torch.testing.assert_close(there.errors, here.errors, rtol=0.2, atol=0)


@pytest.mark.parametrize("offloads", [False, True])
def test_onetrainers_resume_takes_no_more_of_the_card_than_the_state_that_lives_there(
    offloads, device, count, tmp_path, monkeypatch
):
    onetrainer, params = Miniature(tmp_path, monkeypatch), make_params(devices=(device,))
    block = dict(use_stepforge="on", stepforge_compile=False, data={"train_device": str(device)})
    optimizer = onetrainer.create("ADAMW", params, **block)
    run(optimizer, params, 1)
    backup = {**optimizer.state_dict(), "param_group_mapping": ["te", "unet"]}  # on the card, as OneTrainer loads it
    with count() as seen:
        resumed = onetrainer.create("ADAMW", params, backup, offload_state=offloads, **block)
    forget()
    assert all(tensor.is_cpu for state in backup["state"].values() for tensor in state.values())
    assert {tensor.is_cpu for state in resumed.state.values() for tensor in state.values()} == {offloads}
    assert (seen["h2d_bytes"] < 1000) == offloads


def test_the_offload_budget_holds_for_many_optimizers_together(device):
    shapes, budget_mb = [(96, 64)] * 6, 0.11

    def each_alone(**settings):
        params = make_params(shapes, devices=(device,))
        optimizers = [build("ADAMW", [param], compile=False, **settings) for param in params]
        run(None, params, 3, take_step=lambda _: [optimizer.step() for optimizer in optimizers])
        return params, optimizers

    params, optimizers = each_alone(offload_state=True, offload_budget_mb=budget_mb)
    assert gap(params, each_alone()[0]) < 1e-5
    offloaders = {optimizer._stepper.executor._transfers._offloaders[device] for optimizer in optimizers}
    assert budget_mb * 2**19 < sum(each.nbytes for each in offloaders) <= budget_mb * 2**20
