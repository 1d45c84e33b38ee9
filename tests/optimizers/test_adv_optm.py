"""Every class and option against adv_optm 2.2.3. The tests beside this file cover what it gets wrong."""

import inspect
import math
import random

import adv_optm
import pytest
import torch

import stepforge
from adv_optm_cases import OPTIONS, assert_follows, clear_of_faults, construct, label
from support import MATRICES, SHAPES, clones, flat, gap, make_params, run, set_grads, step_each, through_file
from variants import both_back_ends, mostly_eager

STEPS = 16


def compare(name, options, shapes=SHAPES, take_step=lambda optimizer: optimizer.step(), compiles=False):
    ours, theirs = make_params(shapes), make_params(shapes)
    run(construct(stepforge, name, ours, options, compiles), ours, STEPS, take_step=take_step)
    run(construct(adv_optm, name, theirs, options), theirs, STEPS)
    assert_follows(name, ours, theirs, make_params(shapes))


@pytest.mark.parametrize("name", OPTIONS)
def test_signature_has_the_same_order_and_defaults(name):
    ours, theirs = (inspect.signature(getattr(library, name)).parameters for library in (stepforge, adv_optm))
    assert list(ours)[: len(theirs)] == list(theirs)
    for argument in theirs.keys() - {"clip_lambda", "cns_a_bound", "compiled_optimizer"}:
        assert ours[argument].default == theirs[argument].default, argument


@pytest.mark.parametrize("name", OPTIONS)
def test_the_table_covers_every_argument(name):
    elsewhere = {"params", "lr", "stochastic_rounding", "compiled_optimizer", "k_logging"}
    if "Muon" in name:
        elsewhere |= {"use_muon", "nnmf_factor", "low_rank_ortho", "ortho_rank", "spectral_normalization", "n_layers"}
    covered = {key for options in OPTIONS[name] for key in options}
    assert inspect.signature(getattr(adv_optm, name)).parameters.keys() - covered <= elsewhere


@mostly_eager("name options", [(n, o) for n, table in OPTIONS.items() for o in [{}, *table]], one_in=9, ids=label)
def test_each_option_alone(name, options, compiles):
    compare(name, clear_of_faults(name, options), compiles=compiles)


@pytest.mark.parametrize("seed", range(12))
@pytest.mark.parametrize("name", OPTIONS)
def test_seeded_mixes(name, seed):
    picks = random.Random(f"{name}{seed}").sample(OPTIONS[name], 4)
    compare(name, clear_of_faults(name, {key: value for options in picks for key, value in options.items()}))


@pytest.mark.parametrize("name", OPTIONS)
@both_back_ends
def test_step_parameter(name, compiles):
    compare(name, clear_of_faults(name, {}), take_step=step_each, compiles=compiles)


@pytest.mark.parametrize("normuon", [False, True])
@pytest.mark.parametrize("name", ["Muon_adv", "AdaMuon_adv"])
def test_factored_muon_where_its_reshape_is_the_weight_matrix(name, normuon):
    compare(name, dict(lr=3e-3, nnmf_factor=True, normuon_variant=normuon), [(24, 16), (24, 24)])


@pytest.mark.parametrize("name", ["Muon_adv", "AdaMuon_adv"])
@pytest.mark.parametrize(
    "options",
    [dict(low_rank_ortho=True, ortho_rank=5), dict(spectral_normalization=True, n_layers=3, weight_decay=0.1)],
    ids=label,
)
def test_random_options_with_the_same_draws(name, options, monkeypatch):
    shapes, real_randn = [shape for shape in MATRICES if len(shape) == 2], torch.randn

    def draw(count):
        return real_randn(count, generator=torch.Generator().manual_seed(count))

    def their_randn(*size, **kwargs):  # they give a device, and the test's own problem does not
        return draw(math.prod(size)).view(size) if "device" in kwargs else real_randn(*size, **kwargs)

    monkeypatch.setattr(torch, "randn", their_randn)
    monkeypatch.setattr(
        "stepforge.storage.noise.normal",
        lambda keys, _, rows, columns: draw(rows * columns).view(1, rows, columns).expand(len(keys), -1, -1),
    )
    compare(name, dict(lr=3e-3, **options), shapes)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("weight_decay", [0, 0.5])
@both_back_ends
def test_adamw_is_torchs(weight_decay, dtype, compiles):
    ours, theirs = make_params(dtype=dtype), make_params(dtype=dtype)
    run(stepforge.AdamW_adv(ours, weight_decay=weight_decay, compiled_optimizer=compiles), ours, 40)
    run(torch.optim.AdamW(theirs, weight_decay=weight_decay), theirs, 40)
    assert gap(ours, theirs) < (1e-5 if dtype is torch.float32 else 1e-8)


_SAVED = [(name, {}) for name in OPTIONS]
_SAVED += [(name, dict(nnmf_factor=True, vector_reshape=True)) for name in OPTIONS if "Muon" not in name]
_SAVED += [("AdamW_adv", dict(nnmf_factor=True, use_AdEMAMix=True, beta3_ema=0.9, cautious_mask=True))]
_SAVED += [("Prodigy_adv", dict(prodigy_steps=4)), ("Muon_adv", dict(normuon_variant=True, approx_mars=True))]


def switch_mid_run(name, options, shapes=SHAPES):
    theirs = make_params(shapes)
    with torch.no_grad():
        theirs[0].zero_()  # as LoRA's second matrix starts, which Prodigy saves in a form of its own
    reference = construct(adv_optm, name, theirs, options)
    run(reference, theirs, 8)
    ours, start = clones(theirs), clones(theirs)
    optimizer = construct(stepforge, name, ours, options)
    optimizer.load_state_dict(through_file(reference.state_dict()))
    return run(optimizer, ours, 8, start=8), run(reference, theirs, 8, start=8), start


@pytest.mark.parametrize(("name", "options"), _SAVED, ids=label)
def test_its_checkpoints_continue(name, options):
    assert_follows(name, *switch_mid_run(name, clear_of_faults(name, options)))


@pytest.mark.parametrize("name", ["Muon_adv", "AdaMuon_adv"])
def test_its_factored_muon_checkpoints_continue(name):
    assert_follows(name, *switch_mid_run(name, dict(nnmf_factor=True), [(24, 16), (24, 24)]))
    ours, theirs, start = switch_mid_run(name, dict(nnmf_factor=True, normuon_variant=True), [(8, 72), (8, 6, 3, 3)])
    moves = [flat(params) - flat(start) for params in (ours, theirs)]
    assert torch.cosine_similarity(*moves, dim=0) > 0.6  # theirs orthogonalises another matrix


def test_its_kourkoutas_checkpoints_continue_without_the_norm_that_it_did_not_save():
    assert gap(*switch_mid_run("AdamW_adv", dict(kourkoutas_beta=True))) < 0.03


def test_torchs_adamw_checkpoints_continue():
    theirs = make_params()
    reference = torch.optim.AdamW(theirs)
    run(reference, theirs, 5)
    ours, start = clones(theirs), clones(theirs)
    optimizer = stepforge.AdamW_adv(ours)
    optimizer.load_state_dict(through_file(reference.state_dict()))
    assert gap(run(optimizer, ours, 5, start=5), run(reference, theirs, 5, start=5), start) < 1e-5


def test_kourkoutas_logs_the_same_mean_and_copes_with_missing_gradients():
    ours, theirs = make_params(), make_params()
    optimizers = [stepforge.AdamW_adv(ours, kourkoutas_beta=True), adv_optm.AdamW_adv(theirs, kourkoutas_beta=True)]
    assert optimizers[0].kourkoutas_helper.last_beta2_stats == {}
    for step in range(10):
        for optimizer, params in zip(optimizers, (ours, theirs), strict=True):
            set_grads(params, step)
            if step % 3 == 1:
                params[3].grad = params[6].grad = None
            optimizer.step()
        means = [optimizer.kourkoutas_helper.last_beta2_stats["mean"] for optimizer in optimizers]
        assert means[0] == pytest.approx(means[1], abs=1e-6)
    assert gap(ours, theirs) < 1e-4


@pytest.mark.parametrize(
    ("name", "kept", "lost"),
    [
        ("AdamW_adv", "grams_moment", "cautious_mask"),
        ("Adopt_adv", "Simplified_AdEMAMix", "use_atan2"),
        ("Adopt_adv", "Simplified_AdEMAMix", "use_AdEMAMix"),
        ("Prodigy_adv", "Simplified_AdEMAMix", "grams_moment"),
        ("Prodigy_adv", "Simplified_AdEMAMix", "cautious_mask"),
        ("Muon_adv", "Simplified_AdEMAMix", "nesterov"),
        ("Muon_adv", "adam_grams_moment", "adam_cautious_mask"),
        ("AdaMuon_adv", "normuon_variant", "use_atan2"),
    ],
)
def test_a_clash_warns_and_is_settled_the_same_way(name, kept, lost):
    with pytest.warns(stepforge.StepforgeWarning, match=f"{lost} is switched off") as caught:
        getattr(stepforge, name)(make_params(), **{kept: True, lost: True})
    assert len(caught) == 1
    compare(name, clear_of_faults(name, {kept: True, lost: True}))
