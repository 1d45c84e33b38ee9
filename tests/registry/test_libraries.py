"""The entries that other libraries build."""

import inspect
import logging
import sys
from pkgutil import resolve_name

import pytest
import torch

from library_entries import LIBRARIES, installed, starting
from stepforge import (
    ConfigError,
    MissingPackageError,
    OptimizerConfig,
    create_optimizer,
    install_fused_back_pass,
    registry,
)
from stepforge.options.defaults import UNIVERSAL_DEFAULTS
from stepforge.trainer_files.common.libraries import own_class
from support import flat, gap, gradient, make_params, quietly, run

SHAPES = [(80, 64), (36,)]


def trained(config, steps=8):  # RAdam waits for five
    params = make_params(SHAPES)
    optimizer = quietly(create_optimizer, params, config)
    getattr(optimizer, "train", lambda: None)()
    return run(optimizer, params, steps)


@pytest.mark.filterwarnings("ignore:LA..8bit. with block-wise")
@pytest.mark.parametrize("entry", LIBRARIES, ids=lambda entry: entry.name)
def test_it_builds_its_class_and_steps(entry):
    config = OptimizerConfig(installed(entry).name, **starting(entry))
    assert config.advice() == []
    assert type(create_optimizer(make_params(), config)) is resolve_name(entry.factory.path)
    try:
        params = trained(config)
    except (RuntimeError, AttributeError, NotImplementedError, ValueError):
        if entry.family != "bitsandbytes":
            raise
        pytest.skip("this release of bitsandbytes cannot step it on a CPU")
    assert flat(params).isfinite().all()
    assert not torch.equal(flat(params), flat(make_params(SHAPES)))


@pytest.mark.parametrize(
    "entry", [e for e in LIBRARIES if not all(map(e.defaults.get, e.above_zero))], ids=lambda entry: entry.name
)
def test_a_default_that_the_library_refuses_is_told_beforehand(entry):
    config = OptimizerConfig(installed(entry).name)
    assert "will not start" in config.advice()[0]
    with pytest.raises(ConfigError, match="refuses these settings"):
        quietly(create_optimizer, make_params(), config)


@pytest.mark.parametrize("entry", [each.library or each for each in registry.entries()], ids=lambda entry: entry.name)
def test_the_table_of_class_defaults_is_true(entry):
    signature = inspect.signature(resolve_name(installed(entry).factory.path).__init__).parameters
    settings = {**OptimizerConfig(entry.name).settings(), **own_class(entry.name).defaults}
    arguments = entry.factory.arguments({key: settings[key] for key in entry.defaults if key not in UNIVERSAL_DEFAULTS})
    for name in arguments.keys() & signature.keys() - {"lr", "foreach"}:
        value = tuple(arguments[name]) if isinstance(arguments[name], list) else arguments[name]
        assert value == {"disabled": False}.get(signature[name].default, signature[name].default), name


def test_settings_reach_the_library_under_its_own_names():
    import pytorch_optimizer

    config = OptimizerConfig.from_dict(
        dict(optimizer="AIDA", r=0.5, adanorm=True, k=1, decoupled_decay=True, weight_decay=0.3)
    )
    theirs = make_params(SHAPES)
    reference = pytorch_optimizer.Aida(
        theirs, 1e-4, adanorm=True, adanorm_r=0.5, k=1, weight_decouple=True, weight_decay=0.3
    )
    assert gap(trained(config, 8), run(reference, theirs, 8)) == 0


@pytest.mark.parametrize(
    ("settings", "build"),
    [
        (
            dict(optimizer="TORCH_ADAFACTOR", decay_rate=-0.5, eps=1e-3, eps2=0.5, clip_threshold=2),
            lambda params: torch.optim.Adafactor(params, 0.01, -0.5, (1e-3, 0.5), 2),
        ),
        (
            dict(optimizer="RADAM", weight_decay=0.5, decoupled_decay=True),
            lambda params: torch.optim.RAdam(params, 1e-4, weight_decay=0.5, decoupled_weight_decay=True),
        ),
        (dict(optimizer="RPROP", etas=[0.4, 1.5]), lambda params: torch.optim.Rprop(params, 1e-4, (0.4, 1.5))),
    ],
)
def test_settings_reach_torchs_classes(settings, build):
    theirs = make_params(SHAPES)
    assert gap(trained(OptimizerConfig.from_dict(settings)), run(build(theirs), theirs, 8)) == 0


def test_what_an_entry_cannot_do_is_reported(caplog, monkeypatch):
    with pytest.raises(ConfigError, match=r"SGD has no setting 'compile'.*Switch it off"):
        OptimizerConfig("SGD", compile=True)
    assert OptimizerConfig("SGD", compile="false") == OptimizerConfig("SGD")
    with pytest.raises(ConfigError, match="no adanorm for Yogi"):  # it would swallow the keyword
        trained(OptimizerConfig("YOGI", adanorm=True))
    with caplog.at_level(logging.INFO, "stepforge"):
        assert OptimizerConfig("ADAMW", extra=dict(fused=True, foreach=False)) == OptimizerConfig("ADAMW")
    assert "fused, foreach" in caplog.text
    monkeypatch.setitem(sys.modules, "prodigyplus", None)
    with pytest.raises(MissingPackageError, match="pip install prodigy-plus-schedule-free"):
        trained(OptimizerConfig("PRODIGY_PLUS_SCHEDULE_FREE", use_library=True))


def test_prodigy_plus_trains_with_hooks_and_without():
    config = OptimizerConfig("PRODIGY_PLUS_SCHEDULE_FREE", fused_back_pass=True, d0=1e-3, use_library=True)
    params = make_params(SHAPES)
    with install_fused_back_pass(create_optimizer(params, config)):
        for step in range(4):
            sum((param * gradient(param, index, step)).sum() for index, param in enumerate(params)).backward()
    assert gap(params, trained(config, 4)) < 1e-4


@pytest.mark.parametrize("entry", [entry for entry in registry.entries() if entry.library], ids=lambda e: e.name)
def test_the_core_needs_no_library_and_only_the_core_has_its_own_settings(entry, monkeypatch):
    with pytest.raises(ConfigError, match=r"until ema_decay is 0\.0, because use_library is on"):
        trained(OptimizerConfig(entry.name, use_library=True, ema_decay=0.9))
    monkeypatch.setitem(sys.modules, entry.library.package.module, None)
    assert not torch.equal(flat(trained(OptimizerConfig(entry.name))), flat(make_params(SHAPES)))


def test_a_setting_that_only_the_library_has_asks_for_its_build():
    config = OptimizerConfig("ADAMW_8BIT", extra=dict(percentile_clipping=5))
    assert config.resolution().entry is config.entry.library
    assert config.advice() == ["Only the library's own ADAMW_8BIT has percentile_clipping, so use_library is on."]
    assert config.resolved().advice() == []
    with pytest.raises(ConfigError, match="installed bitsandbytes has no percentile_clipping"):
        trained(config)
    assert OptimizerConfig("SCHEDULE_FREE_SGD", extra=dict(foreach=True)).advice() == [
        "foreach has no effect while use_library is off."
    ]
