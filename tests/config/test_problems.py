"""`Problem`, and the errors that carry it."""

import copy
import pickle

import pytest

from stepforge import ConfigError, OptimizerConfig, create_optimizer, load_preset
from stepforge.errors import Problem, UnknownArgumentError, naming
from support import make_params, quietly

TOO_HIGH = Problem("beta1", "It is too high.", "Lower it.")


def test_an_errors_text_is_its_messages_and_cures():
    error = ConfigError(TOO_HIGH, "Something else.")
    assert error.args == ("It is too high. Lower it. Something else.",)
    assert error.problems == (TOO_HIGH, Problem(None, "Something else."))


@pytest.mark.parametrize("kind", [ConfigError, UnknownArgumentError])
@pytest.mark.parametrize("duplicate", [copy.copy, lambda error: pickle.loads(pickle.dumps(error))])
def test_an_error_keeps_its_problems_when_it_is_copied(kind, duplicate):
    error = duplicate(kind(TOO_HIGH))
    assert (type(error), str(error), error.problems) == (kind, "It is too high. Lower it.", (TOO_HIGH,))


def test_an_error_keeps_its_problems_when_it_names_a_file():
    with pytest.raises(ConfigError) as caught, naming("outer.json"), naming("inner.json"):
        raise ConfigError(TOO_HIGH)
    error = pickle.loads(pickle.dumps(caught.value))
    assert (str(error), error.problems) == ("outer.json: inner.json: It is too high. Lower it.", (TOO_HIGH,))


def test_a_presets_error_names_its_setting(tmp_path):
    (path := tmp_path / "mine.json").write_text('{"stepforge_format": 1, "optimizer": {"optimizer": "LION", "lr": -1}}')
    with pytest.raises(ConfigError, match=r"mine\.json") as caught:
        load_preset(path)
    assert [problem.setting for problem in caught.value.problems] == ["learning_rate"]


@pytest.mark.parametrize(
    ("settings", "setting", "cure"),
    [
        (dict(on_nonfinite="rase"), "on_nonfinite", "Did you mean 'raise'?"),
        (dict(d_coef=1), "d_coef", "Remove it, or change the optimizer."),
        (dict(lr=1), None, "Did you mean 'learning_rate'?"),
        (dict(beta1=7), "beta1", ""),
    ],
)
def test_the_cure_is_apart_from_the_message(settings, setting, cure):
    with pytest.raises(ConfigError) as caught:
        OptimizerConfig(**settings)
    assert [(problem.setting, problem.cure) for problem in caught.value.problems] == [(setting, cure)]


def test_a_refused_build_names_each_setting_that_is_in_the_way():
    config = OptimizerConfig("SCHEDULE_FREE_ADAMW", use_library=True, kahan_sum=True, ema_decay=0.9)
    with pytest.raises(ConfigError) as caught:
        quietly(create_optimizer, make_params(), config)
    assert [problem.setting for problem in caught.value.problems] == ["kahan_sum", "ema_decay"]
