"""Our own preset files, and overrides."""

import json

import pytest
from hypothesis import given

from stepforge import ConfigError, OptimizerConfig, create_optimizer, list_presets, load_preset, save_preset
from stepforge.presets import Preset, read_preset, write_back
from strategies import SEEDED, configs
from support import flat, make_params, quietly, run


@pytest.mark.slow
@SEEDED
@given(config=configs())
def test_a_saved_preset_comes_back_equal(config, tmp_path_factory):
    path = tmp_path_factory.getbasetemp() / "round-trip.json"
    save_preset(config, path, description="né")
    json.loads(path.read_bytes(), parse_constant=pytest.fail)
    assert quietly(load_preset, path) == config


@pytest.mark.parametrize("name", list_presets())
def test_a_shipped_preset_says_when_to_choose_it_and_steps(name):
    assert len(list_presets()[name]) > 30
    config = load_preset(name.upper())
    config.compile = False
    params = make_params()
    parts = {2: "lora_B.weight", 3: "lora_A.weight"}  # the two whose shapes make a pair
    named = [(f"blocks.0.{parts.get(index, f'{index}.weight')}", param) for index, param in enumerate(params)]
    assert (flat(run(create_optimizer(named, config), params, 3)) != flat(make_params())).any()


@pytest.mark.parametrize("suffix", [".json", ".yaml", ".toml"])
@pytest.mark.parametrize("name", list_presets())
def test_a_shipped_preset_can_be_saved_in_every_syntax(name, suffix, tmp_path):
    save_preset(load_preset(name), path := tmp_path / f"mine{suffix}")
    assert load_preset(path) == load_preset(name)


def test_a_toml_preset_holds_null_as_a_word_but_free_text_stays_text(tmp_path):
    config = OptimizerConfig("ADAMW_ADV", beta1=0.5, diagnostics=True, diagnostics_dir="none")
    save_preset(config, path := tmp_path / "mine.toml")
    config.beta1 = None
    write_back(Preset(config), path)
    assert 'beta1 = "none"' in path.read_text()
    assert (load_preset(path).beta1, load_preset(path).diagnostics_dir) == (None, "none")


@pytest.mark.parametrize("suffix", [".json", ".yaml"])
def test_that_word_is_refused_where_the_syntax_has_a_null(suffix, tmp_path):
    save_preset(OptimizerConfig("ADAMW", compile="auto"), path := tmp_path / f"mine{suffix}")
    path.write_text(path.read_text().replace("auto", "none"))
    with pytest.raises(ConfigError, match="compile must be"):
        load_preset(path)


def test_overrides():
    overrides = ["steps=010", "optimizer.compile=false", "lr=2e-3", "muon_adam_lr=null", "optimizer.ns_coeffs=[1,2,3]"]
    overrides += ["muon_adam_config={beta1: 0.5}", "muon_adam_config.eps=1e-6", "muon_adam_config={beta2: 0.7}"]
    preset = read_preset("lora-muon", [*overrides, "muon_hidden_layers=[0-9]+${x", r"data=C:\a=b #1"])
    assert preset.training == {"steps": 10, "data": r"C:\a=b #1"}
    config = preset.optimizer
    assert (config.compile, config.learning_rate, config.muon_adam_lr, config.ns_coeffs) == (
        False,
        2e-3,
        None,
        [1, 2, 3],
    )
    assert config.muon_adam_config == {"beta1": 0.5, "eps": 1e-6, "beta2": 0.7}
    assert config.muon_hidden_layers == "[0-9]+${x"
    assert load_preset("lora-adamw", ["optimizer=lion_adv"]).optimizer == "LION_ADV"


def test_our_trainers_keys_are_ours_unless_the_file_has_onetrainers_too(tmp_path):
    ours = {"optimizer": {"optimizer": "LION"}, "batch_size": 4}
    for content, training in ((ours, {"batch_size": 4}), ({**ours, "dataloader_threads": 2}, {})):
        (path := tmp_path / "a.json").write_text(json.dumps(content))
        assert read_preset(path).training == training


@pytest.mark.parametrize("key", ["clip_grad_norm", "ema_decay"])
def test_a_key_that_onetrainer_has_at_the_top_is_ours_only_in_a_marked_preset(key, tmp_path):
    for mark, value in (({}, 0), ({"stepforge_format": 1}, 0.5)):
        (path := tmp_path / "a.json").write_text(json.dumps({**mark, "optimizer": {"optimizer": "LION"}, key: 0.5}))
        assert load_preset(path).settings()[key] == value


@pytest.mark.parametrize(
    "text",
    ['{"optimizer": {"optimizer": "ADAMW"}, "concepts": [],}', "[general]\nenable_bucket = true\n", "a shopping list"],
)
def test_a_preset_replaces_nothing_but_a_preset(text, tmp_path):
    (path := tmp_path / "theirs.json").write_text(text)
    for save in (save_preset, lambda config, path: write_back(Preset(config), path)):
        with pytest.raises(ConfigError, match="left as it is"):
            save(OptimizerConfig("LION"), path)
    assert path.read_text() == text
