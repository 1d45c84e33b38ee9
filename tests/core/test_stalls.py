"""A run learns, or a warning or a refusal at its start says why not and names the cure."""

import warnings
from contextlib import suppress

import pytest
import pytorch_optimizer
import torch
from torch.optim import lr_scheduler

import library_entries
from cases import CORE, pair_for
from stepforge import (
    CAME,
    AdamW,
    OptimizerConfig,
    StepError,
    StepforgeWarning,
    create_optimizer,
    install_fused_back_pass,
    registry,
)
from stepforge.core import stalls
from stepforge.core.library_stalls import LibraryWatch
from support import assert_same, flat, gap, make_params, quietly, run, seeded, step_each, tag_pairs

SHAPES = [(80, 64), (36,)]
BF16, FP16 = torch.bfloat16, torch.float16
LIBRARIES = [entry for entry in library_entries.LIBRARIES if entry.is_available and entry.name != "ADABELIEF"]


def told(function, *args, **kwargs):
    with warnings.catch_warnings(record=True) as seen:
        warnings.simplefilter("always", StepforgeWarning)
        function(*args, **kwargs)
    return [str(each.message) for each in seen if each.category is StepforgeWarning]


def refusal(function, *args):
    try:
        told(function, *args)
    except StepError as error:
        return str(error)
    return ""


def only_warning(monkeypatch):
    """Lets a library's run go on, to show what its refusal would have spared."""
    monkeypatch.setattr(LibraryWatch, "refuses", lambda *_: False)


def by_name(name, params, lr):
    """Rounding to the nearest, as the libraries do."""
    rounding = dict(stochastic_rounding=False) if registry.get(name).on_core else {}
    return create_optimizer(params, OptimizerConfig(name, learning_rate=lr, **rounding))


def nearest(params, lr):
    return AdamW(params, lr=lr, stochastic_rounding=False)


@pytest.mark.parametrize("entry", CORE, ids=lambda entry: entry.name)
def test_each_entry_tells_of_lost_steps_at_the_first_and_its_cures_work(entry):
    slow = {} if entry.learning_rate_free else dict(learning_rate=1e-5)  # Prodigy's rate stays 1
    slow |= dict.fromkeys({"muon_adam_lr", "lr_1d", "max_lr"} & entry.defaults.keys(), 1e-5)
    slow["compile"] = False  # the warning comes before any kernel, and each cure would build its own

    def warnings_by_step(dtype=BF16, **settings):
        params = tag_pairs(make_params([(12, 8), (36,), *pair_for(entry.name)], dtype))
        config = OptimizerConfig.from_dict(dict(slow, optimizer=entry.name, **settings))
        optimizer = quietly(create_optimizer, params, config) if entry.takes_pairs else create_optimizer(params, config)
        return [told(run, optimizer, params, 1) for _ in range(2)]

    (message,), later = warnings_by_step(stochastic_rounding=False)
    assert not later
    assert all(cure in message for cure in ("stochastic_rounding", "master_weights", "fp32 weights"))
    assert warnings_by_step(stochastic_rounding=True) == warnings_by_step(master_weights=True) == [[], []]
    assert warnings_by_step(torch.float32, stochastic_rounding=False) == [[], []]


@pytest.mark.parametrize(
    ("name", "dtype", "settings", "learns"),
    [
        ("ADAMW", BF16, dict(learning_rate=1e-5), False),
        ("ADAMW", BF16, dict(learning_rate=5e-4), True),
        ("ADAMW", FP16, dict(learning_rate=2e-6), False),
        ("ADAMW", FP16, dict(learning_rate=1e-4), True),
        ("PRODIGY_ADV", BF16, dict(d0=1e-8), False),
        ("PRODIGY_ADV", BF16, dict(d0=1e-4), True),
        ("PRODIGY", FP16, {}, True),
        ("ADAFACTOR", BF16, dict(learning_rate=1e-3, scale_parameter=True), False),
        ("ADAFACTOR", BF16, dict(relative_step=True, scale_parameter=True), True),
        ("MUON", BF16, dict(learning_rate=3e-4), False),
        ("MUON", BF16, dict(learning_rate=3e-3), True),
        ("SGD", BF16, dict(learning_rate=1e-3), False),
        ("SGD", BF16, dict(learning_rate=3e-2), True),
        ("TORCH_ADAFACTOR", BF16, dict(learning_rate=1e-3), False),
        ("NADAM", BF16, dict(learning_rate=5e-4), True),
    ],
)
def test_it_warns_where_the_run_falls_behind_fp32_and_only_there(name, dtype, settings, learns, monkeypatch):
    start, offset = (torch.randn(2, 16, 256, generator=seeded(0)) * 0.02).to(dtype).float()
    settings = settings | (dict(stochastic_rounding=False) if registry.get(name).on_core else {})
    progress = []

    def train(dtype):
        param = torch.nn.Parameter(start.to(dtype, copy=True))
        optimizer = create_optimizer([param], OptimizerConfig(name, **settings))
        for _ in range(60):
            param.grad = (param.detach() - start - offset).to(dtype)
            optimizer.step()
        progress.append(((param.detach() - start) * offset).sum())

    assert told(train, torch.float32) == []
    if not registry.get(name).on_core:
        assert bool(refusal(train, dtype)) == (name == "TORCH_ADAFACTOR")  # one gradient says too little of SGD
        only_warning(monkeypatch)
    assert len(told(train, dtype)) == (not learns)
    assert (progress[-1] > 0.7 * progress[0]) == learns


WARM_UPS = {
    "lambda": lambda optimizer, lr: lr_scheduler.LambdaLR(optimizer, lambda step: step / 1000),
    "one cycle": lambda optimizer, lr: lr_scheduler.OneCycleLR(optimizer, lr, 1000, div_factor=1e4),
    "by hand": lambda optimizer, lr: optimizer.param_groups[0].update(lr=0.0),
}


@pytest.mark.parametrize("name", ["ADAMW", "NADAM"])
@pytest.mark.parametrize("warm_up", WARM_UPS)
@pytest.mark.parametrize(("lr", "count"), [(1e-5, 1), (1e-2, 0)])
def test_a_warm_up_is_judged_by_its_end(name, warm_up, lr, count):
    params = make_params(SHAPES, BF16)
    optimizer = by_name(name, params, lr)
    WARM_UPS[warm_up](optimizer, lr)
    if name == "NADAM" and count:
        assert "hardly learn" in refusal(run, optimizer, params, 1)
    else:
        assert len(told(run, optimizer, params, 1)) == count


@pytest.mark.parametrize(("lr", "count"), [(1e-5, 1), (1e-2, 0)])
def test_a_rate_that_began_as_zero_is_judged_when_it_stops_rising(lr, count):
    params, counts = make_params(SHAPES, BF16), []
    optimizer = nearest(params, 0.0)
    for share in (0, 0, 1e-4, 0.5, 1, 1, 1):
        optimizer.param_groups[0]["lr"] = lr * share
        counts.append(len(told(run, optimizer, params, 1)))
    assert counts == [0, 0, 0, 0, 0, count, 0]


@pytest.mark.parametrize("name", ["ADAMW", "NADAM"])
def test_a_later_group_is_judged_and_steady_steps_look_at_no_weight(name, monkeypatch):
    params = make_params(SHAPES * 2, BF16)
    optimizer = by_name(name, params[:2], 1e-2)
    run(optimizer, params, 1)
    with monkeypatch.context() as patch:
        patch.setattr(stalls, "sample", None)
        optimizer.param_groups[0]["lr"] = 1e-8  # a schedule's end
        run(optimizer, params, 2)
    for param, count in zip(params[2:], (1, 0), strict=True):
        optimizer.add_param_group({"params": [param], "lr": 1e-6})
        assert len(told(run, optimizer, params, 1)) == count


def test_hooks_tell_of_weights_that_became_bf16_after_the_build():
    params = make_params(SHAPES)
    optimizer = nearest(params, 1e-5)
    for param in params:
        param.data = param.data.bfloat16()
    assert len(told(run, optimizer, params, 2, take_step=step_each)) == 1


def test_frozen_weights_and_a_few_large_ones_are_no_cause():
    matrix, frozen = make_params([(80, 64)] * 2, BF16)
    frozen.requires_grad_(False).fill_(100)
    gains = torch.nn.Parameter(torch.ones(64, dtype=BF16))
    optimizer = nearest([{"params": [matrix, frozen]}, {"params": [gains], "weight_decay": 0.0}], 1e-3)
    assert told(run, optimizer, [matrix, gains], 1) == []


@pytest.mark.parametrize("entry", LIBRARIES, ids=lambda entry: entry.name)
def test_a_library_on_fp16_weights_is_refused_if_it_breaks_down(entry, monkeypatch):
    def fresh():
        params = make_params([(8, 8)], FP16)
        optimizer = create_optimizer(params, OptimizerConfig(entry.name, **library_entries.starting(entry)))
        getattr(optimizer, "train", lambda: None)()
        return optimizer, params

    def train():
        for _ in range(8):
            params[0].grad = torch.linspace(0, 0.01, 64).view(8, 8).half()
            with suppress(ZeroDivisionError):  # DADAPT_SGD's own answer to its sums of 0
                optimizer.step()

    optimizer, params = fresh()
    if refused := refusal(train):
        assert_same(params, make_params([(8, 8)], FP16))
    only_warning(monkeypatch)
    optimizer, params = fresh()
    messages = told(train)
    assert all("core entry" in message and "fp32 weights" in message for message in messages)
    warned = any("NaN" in message for message in messages)
    broke = not flat(params).isfinite().all()
    stuck = entry.learning_rate_free and optimizer.param_groups[0]["d"] <= 1e-6
    assert ("NaN" in refused) == warned == (broke or stuck)


def test_came_without_momentum_blows_up_as_its_reference_does_and_says_so():
    ours, theirs = make_params(SHAPES), make_params(SHAPES)
    (message,) = told(run, CAME(ours, lr=1e-4, betas=(0, 0.999)), ours, 1)
    run(quietly(pytorch_optimizer.CAME, theirs, lr=1e-4, betas=(0, 0.999, 0.9999)), theirs, 1)
    assert "Raise beta1" in message
    assert flat(theirs).abs().max() > 1e4
    assert gap(ours, theirs) < 1e-4


def test_weights_that_are_frozen_at_first_are_judged_once_they_are_trained():
    trained, frozen = make_params([(8, 8)]), make_params(SHAPES, BF16)
    optimizer = nearest(trained + [param.requires_grad_(False) for param in frozen], 1e-6)
    assert not told(run, optimizer, trained, 2)
    assert told(run, optimizer, [param.requires_grad_() for param in frozen], 1)


def test_a_rate_from_a_checkpoint_is_judged_in_place_of_the_constructors():
    params = make_params(SHAPES, BF16)
    optimizer = nearest(params, 1e-2)
    optimizer.load_state_dict(nearest(params, 1e-6).state_dict())
    assert told(run, optimizer, params, 2)


def test_a_library_is_judged_under_the_fused_back_pass_too():
    pytest.importorskip("prodigyplus")
    params = [torch.nn.Parameter(torch.ones(8, 8, dtype=BF16))]
    optimizer = create_optimizer(params, OptimizerConfig("PRODIGY_PLUS_SCHEDULE_FREE", stochastic_rounding=False))
    optimizer.train()
    with install_fused_back_pass(optimizer):
        assert told(params[0].sum().backward)
