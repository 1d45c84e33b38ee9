"""An algorithm's own clashes and constraints apply only to it, and alike in a config, a call and an edited group."""

import warnings

import pytest

from stepforge import ConfigError, OptimizerConfig, StepforgeWarning, create_optimizer, registry
from support import make_params, run

SUMMED = dict(Simplified_AdEMAMix=True)
SPECTRAL = dict(scaled_wd=True, spectral_normalization=True, rms_rescaling=False)
NEEDS_BETA1 = "error: Simplified_AdEMAMix needs beta1 to be above 0."
NO_ATAN2 = "warning: use_atan2 does not work with Simplified_AdEMAMix, so use_atan2 is switched off."
DECAYS_TWICE = "error: Muon's spectral_normalization scales the decay too. Switch it or scaled_wd off."
CASES = [
    ("ADOPT_ADV", dict(SUMMED, use_atan2=True), NO_ATAN2),
    ("PRODIGY_ADV", dict(SUMMED, use_atan2=True), NO_ATAN2),
    ("ADAMUON_ADV", dict(SUMMED, use_atan2=True, normuon_variant=False), ""),
    ("ADOPT_ADV", dict(SUMMED, beta1=0.0, use_atan2=False), NEEDS_BETA1),
    ("PRODIGY_ADV", dict(SUMMED, beta1=0.0), NEEDS_BETA1),
    ("MUON_ADV", dict(SUMMED, beta1=0.0, nesterov=False), ""),
    ("SIGNSGD_ADV", dict(snr_cond=True), "error: snr_cond needs normed_momentum."),
    ("SINKSGD_ADV", dict(snr_cond=True), ""),
    ("MUON_ADV", SPECTRAL, DECAYS_TWICE),
    ("ADAMUON_ADV", SPECTRAL, DECAYS_TWICE),
    ("ADAMW_ADV", dict(scaled_wd=True, spectral_normalization=True), ""),
    ("AUTOMAGIC", dict(min_lr=0.1), "error: min_lr (0.1) must not be above max_lr (0.001)."),
]


def through_a_config(entry, settings):
    create_optimizer(make_params([(4, 4)]), OptimizerConfig.from_settings(entry.name, settings))


def through_the_constructor(entry, settings):
    entry.factory([{"params": make_params([(4, 4)])}], with_defaults(entry, settings))


def through_an_edited_group(entry, settings):
    params = make_params([(4, 4)])
    optimizer = create_optimizer(params, OptimizerConfig(entry.name, compile=False))
    optimizer.param_groups[0].update(entry.factory.arguments(with_defaults(entry, {**settings, "compile": False})))
    run(optimizer, params, 1)


def with_defaults(entry, settings):
    return {name: entry.defaults[name] for name in entry.factory.declaration.config_defaults} | settings


@pytest.mark.parametrize("way", [through_a_config, through_the_constructor, through_an_edited_group])
@pytest.mark.parametrize(("name", "settings", "expected"), CASES)
def test_every_way_in_gives_the_same_message(name, settings, expected, way):
    try:
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            way(registry.get(name), settings)
        told = " ".join(f"warning: {each.message}" for each in caught if each.category is StepforgeWarning)
    except ConfigError as error:
        told = f"error: {error}"
    assert told == expected
