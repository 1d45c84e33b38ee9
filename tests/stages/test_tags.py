"""Tagged tensors in every way of taking a step. test_adv_optm_2_5.py compares what the tags mean."""

import pytest
import torch

from cases import CORE, config_for
from stepforge import AdamW_adv, create_optimizer
from support import assert_same, flat, gap, make_params, make_tagged, quietly, run, step_each, stepped, through_file
from variants import mostly_eager

ALL_THAT_READS_TAGS = dict(kourkoutas_beta=True, k_warmup_steps=3, k_gradual_warmup=True, spectral_normalization=True)
ALL_THAT_READS_TAGS |= dict(scaled_wd=True, weight_decay=0.01, centered_wd=0.01, orthogonal_gradient="iterative")


def built(params, **settings):
    return create_optimizer(params, config_for("ADAMW_ADV", **ALL_THAT_READS_TAGS, **settings))


def trained(**settings):
    params = make_tagged()
    return run(built(params, **settings), params, 6)


@pytest.mark.needs_c_compiler
@pytest.mark.slow
def test_generated_kernels_follow_eager_code():
    assert gap(trained(compile=True, compile_backend="generated"), trained(compile=False)) < 1e-4


@mostly_eager("precision", ["auto", "int8_sr", "factored"])
def test_a_run_resumes_under_hooks_bit_for_bit(precision, compiles):
    params, later = (make_tagged(dtype=torch.bfloat16) for _ in range(2))
    optimizer = built(params, state_precision=precision, compile=compiles)
    run(optimizer, params, 3, take_step=step_each)
    for copy, param in zip(later, params, strict=True):
        copy.data.copy_(param)
    resumed = create_optimizer(later, config_for("ADAMW_ADV", learning_rate=0.05, compile=compiles))
    resumed.load_state_dict(through_file(optimizer.state_dict()))
    assert_same(run(resumed, later, 3, 3, step_each), run(optimizer, params, 3, 3, step_each))


@pytest.mark.parametrize("case", [entry.name for entry in CORE if "scaled_wd" in entry.defaults])
def test_scaled_decay_follows_the_schedule_and_each_tensors_inputs(case):
    params, start = make_tagged(), make_tagged()
    auxiliary = dict(muon_adam_config=dict(weight_decay=0.1), MuonWithAuxAdam=False) if "MUON" in case else {}
    optimizer = quietly(create_optimizer, params, config_for(case, scaled_wd=True, weight_decay=0.1, **auxiliary))
    for group in optimizer.param_groups:
        group["lr"] = 0.5 * optimizer.defaults["lr"]
    for param in params:
        param.grad = torch.zeros_like(param)
    optimizer.step()
    for param, first, share in zip(params, start, (1 / 24, 1 / 4, 0, 2 / 5, 1 / 16, 0), strict=True):
        torch.testing.assert_close(param, first * (1 - 0.5 * 0.1 * share))


@pytest.mark.parametrize("case", [entry.name for entry in CORE if not entry.takes_pairs])
def test_tags_alone_change_nothing_but_the_rule_for_a_column_in_sinksgd(case):
    tagged = make_tagged()
    plain = make_params([param.shape for param in tagged])
    for params in (tagged, plain):
        run(quietly(create_optimizer, params, config_for(case)), params, 3)
    compared = [0, 1, 3, 4, 5] if case == "SINKSGD_ADV" else range(6)
    assert torch.equal(flat([tagged[place] for place in compared]), flat([plain[place] for place in compared]))


def test_lora_plus_takes_the_tag_over_its_guess():
    first, second = (torch.nn.Parameter(torch.zeros(shape)) for shape in ((2, 8), (8, 2)))
    first._is_lora_B = True
    optimizer = AdamW_adv([first, second], lr=1.0, loraplus_ratio=4.0)
    second.grad = torch.ones_like(second)
    assert stepped(optimizer, first, 1.0).mean().item() == pytest.approx(-4)
    assert second.mean().item() == pytest.approx(-1)
