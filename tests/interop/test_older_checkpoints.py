"""Checkpoints of older releases of adv_optm and torch: today's state under the group keys that those wrote."""

import contextlib
import inspect
import warnings

import adv_optm
import pytest
import pytorch_optimizer
import torch

import stepforge
from adv_optm_cases import OPTIONS, assert_follows, clear_of_faults, construct, label
from stepforge import StateError, StepforgeWarning, interop
from support import assert_same, clones, gap, make_params, quietly, run, snapshot, through_file

SHAPES = ((24, 16), (8, 6, 3, 3), (36,))
_EVERY = "lr betas weight_decay vector_reshape params"
_DISTANCE = "beta3 d d0 d_coef d_max d_numerator fsdp_in_use growth_rate k safeguard_warmup slice_p orthogonal_gradient"
# The keys of 1.0.3's groups, which later releases added to.
FIRST_KEYS = {
    "AdamW_adv": f"{_EVERY} eps alpha beta3_ema orthogonal_gradient use_atan2 use_bias_correction",
    "Adopt_adv": f"{_EVERY} eps alpha beta3_ema alpha_grad",
    "Prodigy_adv": f"{_EVERY} {_DISTANCE} eps alpha beta3_ema alpha_grad prodigy_steps use_atan2",
    "Lion_adv": f"{_EVERY} clip_threshold orthogonal_gradient",
    "Lion_Prodigy_adv": f"{_EVERY} {_DISTANCE} clip_threshold",
    "Simplified_AdEMAMix": f"{_EVERY} eps alpha_grad beta1_warmup min_beta1 orthogonal_gradient use_bias_correction",
}
NOT_IN_1_2_MUONS = "cautious_wd approx_mars mars_gamma kappa_p auto_projection n_layers spectral_normalization"
# Switches that no 1.0 release had. A constructor that sets them does not describe the saved run.
LATER = dict(
    cautious_wd=True, kourkoutas_beta=True, d_limiter=True, auto_kappa_p=True, auto_projection=True, approx_mars=True
)


def later_switches(name):
    return {key: on for key, on in LATER.items() if key in inspect.signature(getattr(adv_optm, name)).parameters}


def old_run(name, options):
    """The checkpoint after four steps, the weights then, and the weights four steps on."""
    params = make_params(SHAPES)
    optimizer = construct(adv_optm, name, params, dict.fromkeys(later_switches(name), False) | options)
    start = clones(run(optimizer, params, 4))
    saved = through_file(optimizer.state_dict())
    for group in saved["param_groups"]:
        for key in NOT_IN_1_2_MUONS.split() if "Muon" in name else group.keys() - FIRST_KEYS[name].split():
            group.pop(key, None)
    return saved, start, run(optimizer, params, 4, 4)


def assert_refused(optimizer, saved, message):
    params = [param for group in optimizer.param_groups for param in group["params"]]
    before = snapshot(optimizer, run(optimizer, params, 1))
    with pytest.raises(StateError, match=message):
        optimizer.load_state_dict(saved)
    assert_same(snapshot(optimizer, params), before)


@pytest.mark.parametrize(
    ("name", "factored"),
    [(name, factored) for name in FIRST_KEYS for factored in (False, True)]
    + [("Muon_adv", False), ("AdaMuon_adv", False)],
)
def test_a_run_from_1_x_continues_with_its_own_settings(name, factored):
    options = clear_of_faults(name, dict(nnmf_factor=factored, weight_decay=0.3))
    saved, start, theirs = old_run(name, options)
    optimizer = construct(
        stepforge, name, ours := clones(start), dict(nnmf_factor=not factored, **later_switches(name))
    )
    rescaled = name == "Simplified_AdEMAMix"
    with pytest.warns(StepforgeWarning, match="divides the rate") if rescaled else contextlib.nullcontext():
        optimizer.load_state_dict(saved)
    assert optimizer.param_groups[0]["nnmf_factor"] is factored
    assert not any(group[key] for group in optimizer.param_groups for key in later_switches(name))
    assert_follows(name, run(optimizer, ours, 4, 4), theirs, start)


@pytest.mark.parametrize("options", [dict(cautious_mask=True), dict(use_AdEMAMix=True, beta3_ema=0.9)], ids=label)
def test_what_adv_optm_kept_on_the_optimizer_comes_from_the_constructor(options):
    saved, start, theirs = old_run("AdamW_adv", options)
    saved["param_groups"][0]["t_alpha"] = 4  # a warm-up that is over
    optimizer = stepforge.AdamW_adv(ours := clones(start), **options)
    optimizer.load_state_dict(saved)
    assert "t_alpha" not in optimizer.param_groups[0]
    assert gap(run(optimizer, ours, 4, 4), theirs, start) < 1e-3


def test_an_unfinished_warm_up_of_alpha_is_reported():
    saved, start, _ = old_run("AdamW_adv", dict(use_AdEMAMix=True))
    saved["param_groups"][0]["t_alpha"] = 100
    with pytest.warns(StepforgeWarning, match="t_alpha=100"):
        stepforge.AdamW_adv(start, use_AdEMAMix=True).load_state_dict(saved)


def test_keep_settings_keeps_the_constructors():
    saved, start, _ = old_run("AdamW_adv", dict(nnmf_factor=True))
    optimizer = stepforge.AdamW_adv(start, cautious_wd=True)
    optimizer.load_state_dict(saved, keep_settings=True)
    assert (optimizer.param_groups[0]["cautious_wd"], optimizer.state[start[0]]["exp_avg"].shape) == (True, SHAPES[0])


@pytest.mark.parametrize("name", FIRST_KEYS)
def test_no_other_class_takes_it(name):
    saved, start, _ = old_run(name, {})
    for other in OPTIONS.keys() - {name}:
        with pytest.raises(StateError, match=f"is from {name},"):
            quietly(getattr(stepforge, other), start).load_state_dict(saved)


def test_1_x_runs_that_would_not_be_the_same_are_refused():
    saved, start, _ = old_run("Muon_adv", {})
    saved["state"][2] = dict(factored=False, is_muon=True, momentum_buffer=torch.ones(36))
    saved["param_groups"][1]["use_muon"] = True
    assert_refused(construct(stepforge, "Muon_adv", clones(start), {}), saved, "trained this vector with SGD")
    del saved["state"][0]["is_muon"]
    assert_refused(construct(stepforge, "Muon_adv", clones(start), {}), saved, "summed their momentum")
    saved, start, _ = old_run("AdamW_adv", dict(nnmf_factor=True, grams_moment=True))
    del saved["state"][0]["sign"]
    assert_refused(stepforge.AdamW_adv(start, grams_moment=True), saved, "'sign' is missing")


def early_torch(name, params, dropped=("maximize", "foreach", "capturable", "differentiable", "fused")):
    reference = getattr(torch.optim, name)([dict(params=params, name="unet")], weight_decay=0.3)
    torch.optim.lr_scheduler.ConstantLR(reference, factor=0.5)
    run(reference, params, 4)
    saved = through_file(reference.state_dict())
    for key in dropped:
        del saved["param_groups"][0][key]
    saved["param_groups"][0].pop("decoupled_weight_decay", None)  # since torch 2.7
    for state in saved["state"].values():
        state["step"] = int(state["step"])
    return reference, saved


@pytest.mark.parametrize(("name", "options"), [("Adam", dict(maximize=True)), ("AdamW", {}), ("AdamW_adv", {})])
def test_a_run_from_torch_1_10_continues(name, options):
    reference, saved = early_torch(name.removesuffix("_adv"), theirs := make_params(SHAPES))
    ours, start = clones(theirs), clones(theirs)
    optimizer = getattr(stepforge, name)([dict(params=ours, name="unet")], **options)
    optimizer.load_state_dict(saved)
    assert gap(run(optimizer, ours, 4, 4), run(reference, theirs, 4, 4), start) < 1e-4


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda group, state: group.update(caution=True, maximize=False, foreach=None), "'caution', so it is not"),
        (lambda group, state: state.update(exp_avg_lr=state["exp_avg"]), "'exp_avg_lr', so it is not"),
        (lambda group, state: state.pop("step"), "step count is missing"),
    ],
)
def test_an_optimizer_that_only_resembles_torchs_is_refused(edit, message):
    _, saved = early_torch("AdamW", params := make_params(SHAPES))
    edit(saved["param_groups"][0], saved["state"][0])
    assert_refused(stepforge.AdamW([dict(params=params, name="unet")]), saved, message)


def test_no_other_librarys_groups_are_recognised():
    found = {}
    for cls in (*vars(torch.optim).values(), *vars(pytorch_optimizer).values()):
        if inspect.isclass(cls) and issubclass(cls, torch.optim.Optimizer):
            with contextlib.suppress(Exception), warnings.catch_warnings():  # some need a model or another optimizer
                warnings.simplefilter("ignore")
                found[cls] = cls(make_params(SHAPES[:1]), lr=1e-3).state_dict()["param_groups"][0]
    assert len(found) > 100
    assert {cls for cls, group in found.items() if interop.algorithm_of(group)} == {torch.optim.Adam, torch.optim.AdamW}
