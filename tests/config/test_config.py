"""`OptimizerConfig`: its defaults, how it reads values, and its errors and warnings."""

import copy
import dataclasses
import math

import pytest
from omegaconf import OmegaConf

from stepforge import UNSET, ConfigError, OptimizerConfig, StepforgeWarning, create_optimizer
from support import make_params


def test_unset_takes_the_entrys_default_and_differs_from_null():
    assert OptimizerConfig("adopt_adv").beta1 is UNSET
    assert not OptimizerConfig().compile
    assert OptimizerConfig("adopt_adv").settings()["beta1"] == 0.9
    assert OptimizerConfig("adopt_adv", beta1=None).settings()["beta1"] == 0
    assert OptimizerConfig("LION_ADV", beta1=None).settings()["beta1"] == 0.9
    assert OptimizerConfig("MUON_ADV", muon_adam_lr=None).settings()["muon_adam_lr"] is None


def test_it_is_an_ordinary_dataclass_that_omegaconf_can_merge():
    config = OptimizerConfig("prodigy_adv", d_coef=2)
    assert dataclasses.replace(config, compile=True) == OptimizerConfig("PRODIGY_ADV", d_coef=2.0, compile=True)
    assert copy.deepcopy(config) == config == OptimizerConfig(**dataclasses.asdict(config))
    merged = OmegaConf.merge(OmegaConf.structured(config), {"compile": True})
    assert OptimizerConfig(**OmegaConf.to_container(merged)) == dataclasses.replace(config, compile=True)


def test_values_are_read_as_meant():
    config = OptimizerConfig(
        " prodigy_adv", growth_rate="inf", d0="1e-4", compile="True", slice_p=50.0, orthogonal_gradient="flattened"
    )
    assert (config.growth_rate, config.d0, config.compile, config.orthogonal_gradient) == (math.inf, 1e-4, True, True)
    assert (config.optimizer, config.slice_p, type(config.slice_p)) == ("PRODIGY_ADV", 50, int)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        (dict(optimizer="ADAMW_AVD"), "no optimizer 'ADAMW_AVD'.*'ADAMW_ADV'"),
        (dict(optimizer=None), "no optimizer None"),
        (dict(wieght_decay=1), "no setting 'wieght_decay'.*'weight_decay'"),
        (dict(lr=1), "'learning_rate'"),
        (dict(beta1=7), r"beta1 must be a number in \[0, 1\), not 7"),
        (dict(beta1=True), "beta1 must be"),
        (dict(learning_rate=math.nan), "learning_rate must be"),
        (dict(learning_rate=math.inf), "learning_rate must be"),
        (dict(eps="__import__('os')"), "eps must be"),
        (dict(compile="maybe"), "true, false or one of auto, on, off"),
        (dict(noise_seed=1.5), "whole number"),
        (dict(on_nonfinite="rase"), "Did you mean 'raise'"),
        (dict(compile=True, compile_backend="inducter"), "Did you mean 'inductor'"),
        (dict(d_coef=1), "ADAMW_ADV has no setting 'd_coef'.*PRODIGY_ADV"),
        (dict(extra={"x": 1}), "no extra setting 'x'"),
        (dict(kourkoutas_beta=True, beta2=0.8), "above beta2_min"),
        (dict(optimizer="ADOPT_ADV", Simplified_AdEMAMix=True, beta1=None), "needs beta1"),
        (dict(optimizer="MUON_ADV", ns_coeffs=[1, 2]), "list of 3 numbers"),
        (dict(optimizer="MUON_ADV", muon_adam_config={"beta11": 0}), "'beta11'.*'beta1'"),
        (dict(optimizer="MUON_ADV", adam_beta1=0.8), r"it is 'muon_adam_config\.beta1'"),
        (dict(optimizer="MUON_ADV", extra={"adam_beta1": 0.8}), r"it is 'muon_adam_config\.beta1'"),
        (dict(optimizer="MUON_ADV", muon_adam_config={"beta1": 2}), r"muon_adam_config\.beta1 must be"),
    ],
)
def test_bad_input_is_named(settings, message):
    with pytest.raises(ConfigError, match=message):
        OptimizerConfig(**settings)


def test_a_field_edited_later_is_checked_when_it_is_used():
    config = OptimizerConfig()
    config.beta2 = 3
    with pytest.raises(ConfigError, match="beta2"):
        create_optimizer(make_params(), config)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        (dict(learning_rate=25), "25 is implausible"),
        (dict(optimizer="PRODIGY_ADV", learning_rate=1e-4), "implausible"),
        (dict(alpha=2), "alpha has no effect while use_AdEMAMix is off"),
        (dict(compile=False, compile_backend="generated"), "compile_backend has no effect while compile is off"),
        (dict(eps=1e-3, use_atan2=True), "eps has no effect while use_atan2 is on"),
        (dict(cautious_mask=True, grams_moment=True), "cautious_mask is switched off"),
        (dict(optimizer="MUON_ADV", muon_adam_config=dict(alpha=1)), r"muon_adam_config\.alpha has no effect"),
    ],
)
def test_a_setting_that_will_not_do_what_it_seems_gets_one_warning(settings, message):
    with pytest.warns(StepforgeWarning, match=message) as caught:
        create_optimizer(make_params(), OptimizerConfig(**settings))
    assert len(caught) == 1
