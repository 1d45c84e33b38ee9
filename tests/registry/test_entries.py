"""The registry's entries, what reaches their constructors, and plugins."""

import dataclasses
import inspect

import pytest
import torch

import stepforge
from cases import CORE, params_for
from stepforge import ConfigError, OptimizerConfig, StepforgeWarning, create_optimizer, registry
from stepforge.presets.native import Preset, with_overrides
from support import make_params


@pytest.mark.parametrize("entry", CORE, ids=lambda entry: entry.name)
def test_an_entry_sets_every_argument_of_its_class_and_compile_reaches_it(entry):
    config = OptimizerConfig(entry.name, compile=True, compile_backend="inductor", fused_back_pass=True)
    assert config.advice() == []
    assert config.resolved().settings() == config.settings()
    optimizer = create_optimizer(params_for(entry.name), config)
    assert all(group["compiled_optimizer"] and group["fused_back_pass"] for group in optimizer.param_groups)
    assert {group["compile_backend"] for group in optimizer.param_groups} == {"inductor"}
    spelled_otherwise = {
        "params",
        "lr",
        "betas",
        "betas_1d",
        "compiled_optimizer",
        "execution",
        "use_muon",
        "layer_key_fn",
        "clip_lambda",
    }
    arguments = {name for name in inspect.signature(type(optimizer)).parameters if not name.startswith("adam_")}
    assert arguments - spelled_otherwise <= entry.defaults.keys()


def test_entries_are_immutable():
    with pytest.raises(TypeError):
        registry.get("ADAMW_ADV").defaults["beta1"] = 0
    with pytest.raises(dataclasses.FrozenInstanceError):
        registry.get("ADAMW_ADV").name = "x"


PLUGIN = """
from stepforge.options import Option
from stepforge.registry import Entry, Package

def build(groups, settings):
    import torch
    return torch.optim.SGD(groups, lr=settings["learning_rate"], dampening=settings["drag"])

DRAG = {"drag": Option("Drag", "Dampens.", name="drag")}
ABSENT = Package("absent", "absent-pkg")
ENTRIES = [
    Entry("MY_SGD", "Mine", "A plugin.", build, {"learning_rate": 0.1, "drag": 0.0}, extra_options=DRAG),
    Entry("ABSENT", "Mine", "Not here.", "absent:build", {"learning_rate": 0.1}, package=ABSENT),
]
"""


def test_a_plugin_adds_entries_and_a_broken_one_only_warns(tmp_path, monkeypatch, request):
    (tmp_path / "my_plugin.py").write_text(PLUGIN)
    (info := tmp_path / "my_plugin-1.dist-info").mkdir()
    (info / "METADATA").write_text("Name: my-plugin\nVersion: 1\n")
    (info / "entry_points.txt").write_text("[stepforge.optimizers]\nmine = my_plugin:ENTRIES\nbroken = nowhere:ENTRY\n")
    monkeypatch.syspath_prepend(tmp_path)
    registry._plugged_in.cache_clear()
    request.addfinalizer(registry._plugged_in.cache_clear)
    with pytest.warns(StepforgeWarning, match="nowhere:ENTRY"):
        config = OptimizerConfig("my_sgd", extra={"drag": "0.5"})
    optimizer = create_optimizer(make_params(), config)
    assert (type(optimizer), optimizer.defaults["dampening"]) == (torch.optim.SGD, 0.5)
    assert with_overrides(Preset(config), ["drag=0.25"]).optimizer.extra == {"drag": 0.25}
    with pytest.raises(ConfigError, match="MY_SGD has no setting 'compile'"):
        OptimizerConfig("MY_SGD", compile=True)
    with pytest.raises(stepforge.MissingPackageError, match="pip install absent-pkg"):
        create_optimizer(make_params(), OptimizerConfig("ABSENT"))


@pytest.mark.parametrize("entry", [each for each in registry.entries() if each.library], ids=lambda each: each.name)
def test_both_builds_of_an_entry_agree_on_what_its_rate_means(entry):
    for fact in ("name", "plausible_rates", "learning_rate_free", "schedule_free", "holds_rate"):
        assert getattr(entry.core, fact) == getattr(entry.library, fact)
