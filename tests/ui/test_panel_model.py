"""The panel's logic, with no window."""

import subprocess
import sys

import pytest
from hypothesis import given

from stepforge import ConfigError, OptimizerConfig, load_preset, registry
from stepforge.options.auxiliary import as_written
from stepforge_ui.model import PanelModel
from strategies import SEEDED, configs


@pytest.mark.slow
@SEEDED
@given(config=configs())
def test_a_config_comes_back_and_retyping_what_is_shown_changes_nothing(config):
    model = PanelModel(config)
    assert model.config().settings() == config.settings()
    for key, field in model.view().fields.items():
        if field.option.type not in (str, list) or field.option.words:
            model.edit(key, field.shown)
    assert model.config().settings() == config.settings()
    assert not model.is_dirty


@pytest.mark.parametrize("entry", registry.entries(), ids=lambda entry: entry.name)
def test_an_entry_shows_its_own_settings_with_the_rate_first(entry):
    view = PanelModel(OptimizerConfig(entry.name)).view()
    assert view.fields.keys() == {*map(as_written, entry.defaults)}
    assert (next(iter(view.sections)), next(iter(view.fields))) == ("Common", "learning_rate")
    assert not any(field.changed or field.error for field in view.fields.values())


def test_it_needs_neither_torch_nor_a_toolkit():
    code = "import sys; from stepforge_ui.model import PanelModel; PanelModel().view(); "
    code += "sys.exit(any(name in sys.modules for name in ('torch', 'tkinter')))"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0


def test_errors_warnings_marks_and_reset():
    model = PanelModel()
    model.edit("beta1", "7")
    model.edit("learning_rate", "25")
    fields = model.view().fields
    assert "[0, 1)" in fields["beta1"].error and "implausible" in fields["learning_rate"].warning
    assert [key for key, field in fields.items() if field.changed] == ["learning_rate", "beta1"]
    with pytest.raises(ConfigError, match="Beta 1"):
        model.config()
    model.reset("beta1")
    assert model.config() == OptimizerConfig(learning_rate=25) and model.is_dirty
    model.reset()
    assert model.config() == OptimizerConfig() and not model.is_dirty


def test_keep_best_comes_along_to_another_entry_and_back():
    model = PanelModel(OptimizerConfig("ADAMW", keep_best=True, beta1=0.8))
    model.choose("LION")
    assert model.config() == OptimizerConfig("LION", keep_best=True)
    model.choose("ADAMW")
    assert model.config() == OptimizerConfig("ADAMW", keep_best=True, beta1=0.8) and not model.is_dirty


def test_a_field_follows_its_switch_and_a_clash_is_shown_at_a_field():
    model = PanelModel(OptimizerConfig("MUON_ADV"))
    assert not model.view().fields["muon_adam_config.beta2_min"].enabled
    model.edit("muon_adam_config.kourkoutas_beta", True)
    model.edit("muon_adam_config.beta2", "0.5")
    fields = model.view().fields
    assert fields["muon_adam_config.beta2_min"].enabled
    assert "above" in fields["muon_adam_config.kourkoutas_beta"].error


def test_a_switch_that_is_refused_can_be_switched_off_again():
    model = PanelModel(OptimizerConfig("ADAFACTOR", relative_step=True, warmup_init=True))
    model.edit("relative_step", False)
    field = model.view().fields["warmup_init"]
    assert field.enabled and model.view().errors == [field.error] == ["warmup_init needs relative_step."]
    model.edit("warmup_init", False)
    assert not model.view().fields["warmup_init"].enabled and not model.view().errors


def test_the_librarys_build_greys_out_what_only_the_core_has():
    model = PanelModel(OptimizerConfig("SCHEDULE_FREE_ADAMW", compile=True))
    keys = ("foreach", "ema_decay", "stochastic_rounding", "compile")
    view = model.view()
    assert [view.fields[key].enabled for key in keys] == [False, True, True, True]
    assert view.builder.package is None and view.fields["stochastic_rounding"].shown
    model.edit("use_library", True)
    model.edit("beta1", "oops")
    view = model.view()
    assert [view.fields[key].enabled for key in keys] == [True, False, False, True]
    assert view.builder.package.module == "schedulefree" and "use_library" in view.fields["compile"].warning
    assert not (view.fields["stochastic_rounding"].shown or view.fields["stochastic_rounding"].changed)


def test_edits_survive_switching_and_nothing_survives_loading():
    first, second = load_preset("lora-prodigy"), load_preset("lowest-memory")
    model = PanelModel(first)
    shown = model.view()
    model.edit("d_coef", "oops")
    model.choose("lion")
    assert model.config() == OptimizerConfig("LION")
    model.choose("PRODIGY_ADV")
    assert model.view().fields["d_coef"].shown == "oops"
    model.load(second)
    model.load(first)
    assert model.view() == shown and not model.is_dirty
    model.choose(second.optimizer)
    assert model.config() == OptimizerConfig()
