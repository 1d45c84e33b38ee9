"""What adv_optm 2.5.16 adds, against that release. It cannot be installed beside 2.2.3, so pip fetches it apart."""

import importlib.util
import inspect
import subprocess
import sys

import pytest
import torch

import stepforge
from adv_optm_cases import assert_follows, label
from stepforge.optimizers.muon import is_matrix
from stepforge.storage import noise
from support import SHAPES, TAGGED_SHAPES, gap, make_params, make_tagged, quietly, run, seeded
from variants import mostly_eager

pytestmark = pytest.mark.slow

STEPS = 12


@pytest.fixture(scope="module")
def newest(tmp_path_factory):
    folder = tmp_path_factory.mktemp("adv_optm")
    command = [sys.executable, "-m", "pip", "install", "-q", "--no-deps", "--target", folder, "adv_optm==2.5.16"]
    subprocess.run(command, check=True, capture_output=True)
    spec = importlib.util.spec_from_file_location("adv_optm_2_5", folder / "adv_optm" / "__init__.py")
    sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(sys.modules[spec.name])
    return sys.modules[spec.name]


CENTRED = [dict(centered_wd=3.0, centered_wd_mode=mode) for mode in ("full", "float8", "int8", "int4")]
CENTRED += [dict(centered_wd=3.0, weight_decay=0.5, cautious_wd=True)]
EVERY = [*CENTRED, dict(orthogonal_gradient="iterative")]
PRECISIONS = [dict(state_precision="fp32"), dict(state_precision="factored")]
NESTEROV = [dict(nesterov=True), dict(nesterov=True, nesterov_coef=0.5)]
ADAM = [*EVERY, *PRECISIONS, dict(factored_2nd=True)]
ADAM += [dict(fisher_wd=True, weight_decay=0.5, use_atan2=atan2) for atan2 in (False, True)]
SIGN = [
    *EVERY,
    *NESTEROV,
    dict(normed_momentum=True),
    dict(normed_momentum=True, nesterov=True, snr_cond=True),
    dict(geometric_wd=True, weight_decay=0.5, centered_wd=2.0),
    dict(geometric_wd=True, weight_decay=0.5, centered_wd=2.0, normed_momentum=True, snr_cond=True, cautious_wd=True),
]
MUON = [
    *EVERY,
    *NESTEROV,
    PRECISIONS[0],
    dict(adam_nesterov=True, adam_nesterov_coef=0.5),
    dict(adam_spectral_normalization=True),
]
OPTIONS = {
    "AdamW_adv": [
        *ADAM,
        *NESTEROV,
        dict(normed_momentum=True),
        dict(normed_momentum=True, use_atan2=True, nesterov=True),
    ],
    "Adopt_adv": ADAM,
    "Prodigy_adv": ADAM,
    "Lion_adv": EVERY,
    "SignSGD_adv": [*SIGN, *PRECISIONS],
    "SinkSGD_adv": [
        {},
        dict(momentum=0.0),
        dict(sinkhorn_iterations=1),
        dict(orthogonal_sinkhorn=True),
        dict(snr_cond=True),
        *SIGN,
    ],
    "Muon_adv": MUON,
    "AdaMuon_adv": [*MUON, dict(factored_2nd=True)],
}
# Where the two releases' defaults differ, 2.2.3's hold.
BASES = {
    "Prodigy_adv": dict(d0=1e-3, d_limiter=False, slice_p=11),
    "SignSGD_adv": dict(lr=3e-3, momentum=0.9),
    "SinkSGD_adv": dict(lr=3e-3, momentum=0.9),
}


def both(newest, name, options, shapes=SHAPES, steps=STEPS, make=make_params, ours_alone=None):
    """Eager unless `ours_alone` says otherwise. Some tests replace the noise, which a kernel would keep."""
    results = []
    for library in (stepforge, newest):
        params = groups = make(shapes)
        if "Muon" in name:
            groups = [
                dict(params=[p for p in params if is_matrix(p.shape) == muon], use_muon=muon) for muon in (True, False)
            ]
        cls = getattr(library, name)
        ours, theirs = (inspect.signature(getattr(each, name)).parameters for each in (stepforge, newest))
        shared = {
            key: ours[key].default
            for key in ours.keys() & theirs.keys()
            if "ortho" not in key and key not in ("params", "clip_lambda", "compiled_optimizer")
        }
        plain_sign = dict(auto_kappa_p=False) if name == "SignSGD_adv" else {}
        own = {"compiled_optimizer": False, **plain_sign, **(ours_alone or {})} if library is stepforge else {}
        results.append(
            run(
                quietly(cls, groups, **{**shared, **BASES.get(name, dict(lr=3e-3)), **options, **own}),
                params,
                steps,
            )
        )
    return results


@pytest.mark.parametrize("name", OPTIONS)
def test_every_new_argument_is_there_with_its_default(newest, name):
    import adv_optm

    ours, theirs = (inspect.signature(getattr(library, name)).parameters for library in (stepforge, newest))
    old = inspect.signature(getattr(adv_optm, name)).parameters if hasattr(adv_optm, name) else {}
    new = theirs.keys() - {*old, "compiled_optimizer"}  # ours compiles unasked
    assert {key: ours[key].default for key in new} == {key: theirs[key].default for key in new}


@mostly_eager(
    "name options",
    [(name, options) for name, table in OPTIONS.items() for options in table],
    one_in=9,
    ids=lambda value: ",".join(value) if isinstance(value, dict) else value,
)
def test_each_option(newest, name, options, compiles):
    assert_follows(name, *both(newest, name, options, ours_alone=dict(compiled_optimizer=compiles)), make_params())


@pytest.mark.parametrize("name", [name for name in OPTIONS if "Muon" not in name])
def test_spectral_scaling_from_the_same_first_vector(newest, name, monkeypatch):
    monkeypatch.setattr(noise, "normal", lambda keys, steps, rows, columns: torch.ones(len(keys), rows, columns))
    original = sys.modules[f"adv_optm_2_5.optim.{name}"].init_spectral_norm

    def from_ones(state, param):
        original(state, param)
        state["spectral_u"].fill_(len(param) ** -0.5)

    monkeypatch.setattr(sys.modules[f"adv_optm_2_5.optim.{name}"], "init_spectral_norm", from_ones)
    assert gap(*both(newest, name, dict(spectral_normalization=True))) < 2e-3


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("Lion_adv", {}),
        ("SignSGD_adv", {}),
        ("SignSGD_adv", dict(normed_momentum=True, geometric_wd=True, weight_decay=0.5)),
    ],
)
def test_stochastic_sign_with_the_same_draws(newest, name, options, monkeypatch):
    def draw(count):
        return torch.rand(count, generator=seeded(count)) * 2 - 1

    monkeypatch.setattr(
        noise, "uniform", lambda keys, steps, rows, columns, _: draw(rows * columns).view(1, rows, columns)
    )
    updates = sys.modules["adv_optm_2_5.util.param_update"]
    monkeypatch.setattr(updates, "_get_random_noise_for_sso", lambda param: draw(param.numel()).view_as(param))
    assert gap(*both(newest, name, dict(stochastic_sign=True, **options))) < 0.02  # a sign or two may flip


@pytest.mark.parametrize("name", ["Adopt_adv", "Prodigy_adv"])
def test_nesterov_mixes_in_the_scaled_gradient(name):
    """With none of the momentum left in the update, it is the rule without momentum."""
    ahead, plain = make_params(), make_params()
    run(getattr(stepforge, name)(ahead, nesterov=True, nesterov_coef=0.0, **BASES.get(name, {})), ahead, STEPS)
    betas = (0.0, inspect.signature(getattr(stepforge, name)).parameters["betas"].default[1])
    assert gap(ahead, run(getattr(stepforge, name)(plain, betas=betas, **BASES.get(name, {})), plain, STEPS)) < 1e-4


def test_factored_sinkhorn_where_the_near_square_reshape_is_the_weight_matrix(newest):
    assert gap(*both(newest, "SinkSGD_adv", dict(nnmf_factor=True), [(24, 16), (24, 24)])) < 2e-3


SPIKES = dict(kourkoutas_beta=True, beta2_min=0.3, k_warmup_steps=5)
GRADUAL = dict(k_gradual_warmup=True)
WITH_TAGS = [
    *((name, dict(centered_wd=3.0, orthogonal_gradient="iterative"), {}) for name in OPTIONS),
    *((name, dict(SPIKES, use_atan2=True), GRADUAL) for name in ("AdamW_adv", "Adopt_adv", "Prodigy_adv")),
    *((name, dict(spectral_normalization=True), {}) for name in OPTIONS if "Muon" not in name),
    *(
        (
            name,
            dict(spectral_normalization=True, adam_spectral_normalization=True),
            dict(spectral_normalization=False, spectral_scaling=True),
        )
        for name in ("Muon_adv", "AdaMuon_adv")
    ),
    ("SinkSGD_adv", dict(normed_momentum=True, snr_cond=True, geometric_wd=True, weight_decay=0.5), {}),
]


@pytest.mark.parametrize(("name", "options", "ours_alone"), WITH_TAGS, ids=label)
def test_the_tags_of_an_adapters_tensors(newest, name, options, ours_alone, monkeypatch):
    monkeypatch.setattr(noise, "normal", lambda keys, steps, rows, columns: torch.ones(len(keys), rows, columns))
    original = sys.modules["adv_optm_2_5.util.scaled_optm"].init_spectral_norm

    def from_ones(state, param):
        original(state, param)
        state["spectral_u"].fill_(state["spectral_u"].shape[-1] ** -0.5)

    for module in (f"optim.{name}", "util.Muon_AuxAdam"):
        monkeypatch.setattr(sys.modules[f"adv_optm_2_5.{module}"], "init_spectral_norm", from_ones)
    options = dict(options, ns_steps=1) if "Muon" in name else options  # more would magnify bf16's rounding
    ours, theirs = both(newest, name, options, TAGGED_SHAPES, make=make_tagged, ours_alone=ours_alone)
    untagged, _ = both(newest, name, options, TAGGED_SHAPES, ours_alone=ours_alone)
    start, bound = make_params(TAGGED_SHAPES), 2e-3
    assert max(gap([a], [b], [c]) for a, b, c in zip(ours, theirs, start, strict=True)) < bound
    assert max(gap([a], [b], [c]) for a, b, c in zip(untagged, theirs, start, strict=True)) > bound
