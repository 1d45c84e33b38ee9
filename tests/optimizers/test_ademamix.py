"""AdEMAMix's warm-ups. The shared tables have them too, for kernels, hooks, bad steps and resumes."""

import bitsandbytes
import pytest
import pytorch_optimizer
import torch
from bitsandbytes.optim.ademamix import _ReferenceAdEMAMix

import stepforge
from stepforge import OptimizerConfig, create_optimizer
from stepforge.interop.bitsandbytes import ADEMAMIX_FORMAT
from stepforge.interop.checkpoint_format import Export
from support import assert_same, clones, gap, make_params, run, set_grads

WARM_UPS = [dict(t_alpha=25), dict(t_beta3=12), dict(t_alpha=7.5, t_beta3=20), dict(t_alpha=1e6, t_beta3=1e6)]


@pytest.mark.parametrize("compiles", ["auto", False])
@pytest.mark.parametrize("warm_ups", WARM_UPS, ids=str)
def test_they_follow_bitsandbytes_reference_through_their_end(warm_ups, compiles):
    """Each tensor has a group, since the reference applies the warm-ups again for every further tensor of one."""
    own, theirs, plain = make_params(), make_params(), make_params()
    run(stepforge.AdEMAMix(own, **warm_ups, compiled_optimizer=compiles), own, 30)
    run(_ReferenceAdEMAMix([{"params": [param]} for param in theirs], **warm_ups), theirs, 30)
    assert gap(own, theirs) < 1e-4 < 1e-3 < gap(run(stepforge.AdEMAMix(plain), plain, 30), theirs)


def test_both_at_one_length_are_pytorch_optimizers_warm_up():
    own, theirs = make_params(), make_params()
    run(stepforge.AdEMAMix(own, t_alpha=12, t_beta3=12, weight_decay=0), own, 30)
    assert gap(own, run(pytorch_optimizer.AdEMAMix(theirs, t_alpha_beta3=12), theirs, 30)) < 1e-4


@pytest.mark.parametrize("betas", [(0.9, 0.999, 0.5), (0.9, 0.999, 0.0), (0.0, 0.999, 0.0)])
def test_a_beta3_that_is_not_above_beta1_keeps_its_value(betas):
    own, plain = make_params(), make_params()
    run(stepforge.AdEMAMix(own, betas=betas, t_beta3=5), own, 12)
    assert gap(own, run(stepforge.AdEMAMix(plain, betas=betas), plain, 12)) < 1e-5


def test_a_skipped_step_does_not_count():
    own, plain = make_params(), make_params()
    optimizer, unbroken = (stepforge.AdEMAMix(each, t_alpha=9, t_beta3=9) for each in (own, plain))
    run(optimizer, own, 3)
    set_grads(own, 3)
    for param in own:
        param.grad.fill_(torch.inf)
    with pytest.warns(stepforge.StepforgeWarning):
        optimizer.step()
        run(optimizer, own, 4, start=3)
        optimizer.state_dict()
    assert_same(own, run(unbroken, plain, 7))


@pytest.mark.parametrize("name", ["AdEMAMix", "AdEMAMix8bit"])
def test_a_checkpoint_has_their_keys_only_while_they_are_on(name):
    """torch.distributed.checkpoint would otherwise refuse the folders that were saved before there were any."""
    (off,), (on,) = (
        getattr(stepforge, name)(make_params(), **given).state_dict()["param_groups"] for given in ({}, {"t_beta3": 9})
    )
    assert on.keys() - off.keys() == {"t_beta3"} and "t_alpha" not in on


def test_bitsandbytes_continues_our_run_within_its_warm_ups():
    own = make_params()
    optimizer = stepforge.AdEMAMix(own, t_alpha=20, t_beta3=30)
    start, theirs = clones(run(optimizer, own, 5)), clones(own)
    (group,) = (saved := optimizer.state_dict())["param_groups"]
    export = Export(group, {})
    state = {
        key: ADEMAMIX_FORMAT.export_state(export, {**each, "step": int(each["step"])}, own[key].shape)
        for key, each in saved["state"].items()
    }
    group = {"lr": group["lr"], "params": group["params"], **ADEMAMIX_FORMAT.export_group(export, [])}
    (library := bitsandbytes.optim.AdEMAMix(theirs)).load_state_dict({"state": state, "param_groups": [group]})
    assert gap(run(library, theirs, 30, start=5), run(optimizer, own, 30, start=5), start) < 1e-4


def test_the_librarys_own_build_gets_them():
    config = OptimizerConfig.from_dict({"optimizer": "AdEMAMix_8BIT", "use_library": True, "t_alpha": 9, "t_beta3": 20})
    built = create_optimizer(make_params(), config)
    assert isinstance(built, bitsandbytes.optim.AdEMAMix8bit)
    assert [built.param_groups[0][key] for key in ("t_alpha", "t_beta3")] == [9, 20]


def test_the_8_bit_class_takes_bitsandbytes_arguments_by_position():
    (group,) = stepforge.AdEMAMix8bit(make_params(), 1e-3, (0.9, 0.99, 0.999), 4.0, 10, 20, 1e-6, 0.1).param_groups
    assert [group[key] for key in ("alpha", "t_alpha", "t_beta3", "eps", "weight_decay")] == [4, 10, 20, 1e-6, 0.1]
