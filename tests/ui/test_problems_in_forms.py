"""Each kind of problem names one of the entry's settings, and lands on that field in the panel and in OneTrainer."""

from typing import NamedTuple

import pytest

from miniature_onetrainer import Miniature
from stand_ins import forget
from stepforge import ConfigError, OptimizerConfig, registry
from stepforge.options.auxiliary import as_written, nested
from stepforge.plugins.onetrainer import form
from stepforge.plugins.onetrainer.run import Run
from stepforge_ui.model import PanelModel

STOCK = "a field of OneTrainer's own"


class Case(NamedTuple):
    entry: str
    settings: dict
    setting: str
    words: str  # from the problem's text
    in_onetrainer: str | None = None  # the key of our field, STOCK, or None if OneTrainer does not offer the case


def on(names, **others):
    return {**dict.fromkeys(names.split(), True), **others}


ERRORS = [
    Case("ADAMW_ADV", dict(beta1=7), "beta1", "must be a number", STOCK),
    Case("ADAMW_ADV", dict(beta2_min=7), "beta2_min", "must be a number", "beta2_min"),
    Case("ADAMW", dict(on_nonfinite="rase"), "on_nonfinite", "Did you mean 'raise'", "on_nonfinite"),
    Case("ADAMW", dict(compile="maybe"), "compile", "must be true", "stepforge_compile"),
    Case("MUON_ADV", dict(adam_nesterov_coef=7), "adam_nesterov_coef", "must be a number", STOCK),
    Case("AUTOMAGIC", dict(lr_bump=-1), "lr_bump", "must be a number"),
    Case("SIMPLIFIED_AdEMAMix", on("kourkoutas_beta", beta2=0.5), "kourkoutas_beta", "above", "kourkoutas_beta"),
    Case("MUON_ADV", on("adam_kourkoutas_beta", adam_beta2=0.5), "adam_kourkoutas_beta", "above", STOCK),
    Case("SIMPLIFIED_AdEMAMix", dict(beta1_warmup=5, min_beta1=None), "beta1_warmup", "start from", "beta1_warmup"),
    Case("SIGNSGD_ADV", on("Simplified_AdEMAMix normed_momentum"), "normed_momentum", "sums them", "normed_momentum"),
    Case("ADAFACTOR", on("warmup_init"), "warmup_init", "needs relative_step", STOCK),
    Case("ADOPT_ADV", on("Simplified_AdEMAMix", beta1=0), "Simplified_AdEMAMix", "needs beta1", STOCK),
    Case("SIGNSGD_ADV", on("snr_cond", momentum=0), "snr_cond", "needs normed_momentum", "snr_cond"),
    Case(
        "MUON_ADV", on("scaled_wd spectral_normalization"), "spectral_normalization", "decay", "spectral_normalization"
    ),
    Case("AUTOMAGIC", dict(min_lr=0.1), "min_lr", "must not be above"),
    Case("ADAMW", on("trac fused_back_pass"), "trac", "all gradients"),
    Case("ADAMW", on("trac", ema_decay=0.9), "trac", "would average"),
    Case("ADAMW", on("lookahead fused_back_pass", clip_grad_norm=1), "lookahead", "cannot follow"),
    Case("SCHEDULE_FREE_ADAMW", on("lookahead"), "lookahead", "rewrites the weights"),
]
WARNINGS = [
    Case("ADAMW_ADV", on("grams_moment cautious_mask"), "cautious_mask", "switched off", "cautious_mask"),
    Case("MUON_ADV", on("adam_grams_moment adam_cautious_mask"), "adam_cautious_mask", "switched off", STOCK),
    Case("PRODIGY_ADV", on("Simplified_AdEMAMix use_atan2"), "use_atan2", "switched off", STOCK),
    Case("LION_ADV", on("nnmf_factor", state_precision="fp32"), "state_precision", "is factored", "state_precision"),
    Case("ADAMW_ADV", dict(ema_alpha=0.5), "ema_alpha", "no effect", "ema_alpha"),
    Case("MUON_ADV", dict(adam_beta2_min=0.5), "adam_beta2_min", "no effect", STOCK),
    Case("ADAMW", dict(learning_rate=25), "learning_rate", "implausible", STOCK),
    Case("SCHEDULE_FREE_SGD", dict(momentum=0), "momentum", "above 0", STOCK),
    Case("ADAMW", on("fused_back_pass", clip_grad_norm=1), "clip_grad_norm", "saves no memory"),
    Case("AUTOMAGIC", dict(learning_rate=0.01), "max_lr", "at least the learning rate"),
    Case("ADAMW_8BIT", dict(percentile_clipping=5), "percentile_clipping", "use_library is on"),
    Case("ADAMW_8BIT", on("use_library", ema_decay=0.9), "ema_decay", "only our core"),
    Case("LAMB", on("amsgrad"), "amsgrad", "does not act on it"),
]


def each_of(cases):
    return pytest.mark.parametrize("case", cases, ids=lambda case: f"{case.entry}-{'-'.join(case.settings)}")


@pytest.fixture
def onetrainer(tmp_path, monkeypatch):
    yield Miniature(tmp_path, monkeypatch, takes_all=True)
    forget()


def assert_is_only_at(shown, key, case):
    """`key` is None for a problem that has no field in the form."""
    assert [field.key for field in shown.fields.values() if field.problem] == ([key] if key else [])
    if key is None:
        assert case.words in " ".join(shown.remarks) and shown.is_refused == (case in ERRORS)
    elif case in ERRORS:
        assert case.words in shown.fields[key].error and shown.fields[key].enabled and not shown.remarks
    else:
        assert case.words in shown.fields[key].warning and not shown.remarks


@each_of(ERRORS + WARNINGS)
def test_a_problem_names_a_setting_of_the_entry(case):
    if case in ERRORS:
        with pytest.raises(ConfigError) as caught:
            OptimizerConfig.from_settings(case.entry, case.settings)
        problems, told = caught.value.problems, [str(caught.value)]
    else:
        config = OptimizerConfig.from_settings(case.entry, case.settings)
        problems, told = config.resolution().problems, config.advice()
    (problem,) = problems
    assert problem.setting == case.setting and problem.setting in registry.get(case.entry).options
    assert [str(problem)] == told and case.words in str(problem)


@each_of(ERRORS + WARNINGS)
def test_the_panel_shows_a_problem_at_its_field(case):
    model = PanelModel(OptimizerConfig(case.entry))
    for name, value in case.settings.items():
        model.edit(as_written(name), value if isinstance(value, bool) else str(value))
    assert_is_only_at(model.view(), as_written(case.setting), case)
    if case in ERRORS:
        with pytest.raises(ConfigError) as caught:
            model.config()
        assert [problem.setting for problem in caught.value.problems] == [case.setting]


@each_of([case for case in ERRORS + WARNINGS if case.in_onetrainer])
def test_onetrainers_form_shows_a_problem_at_its_field(case, onetrainer):
    entry = registry.get(case.entry)
    keys = {name: key for key, name in onetrainer.plugin.known_keys(entry).items()}
    block = {keys.get(name, name): value for name, value in nested(case.settings).items()}
    data = {"learning_rate": block.pop("learning_rate", entry.defaults["learning_rate"])}
    run = Run(onetrainer.plugin, onetrainer.config(entry.name, data, **block).to_dict())
    shown = form.form_of(run, form.specs_of(onetrainer.plugin, entry))
    assert_is_only_at(shown, None if case.in_onetrainer == STOCK else case.in_onetrainer, case)


def test_an_invalid_value_in_onetrainers_auxiliary_window_is_not_hidden(onetrainer):
    specs = form.auxiliary_specs(onetrainer.plugin)
    fields = form.auxiliary_form(specs, dict(beta2_min=7, ema_alpha=0.5)).fields
    assert fields["beta2_min"].enabled and fields["beta2_min"].shown == "7" and not fields["ema_alpha"].enabled
