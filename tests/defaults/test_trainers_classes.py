"""A file that names a trainer's own class reads as that class runs, whatever our entry's defaults are."""

import pytest

from stepforge import OptimizerConfig, StepforgeWarning, load_preset
from stepforge.presets.export import export
from support import quietly
from trainer_files import kohya, pipe, simple, toolkit, written

NEAREST = [
    *(kohya(name) for name in ("AdamW", "torch.optim.Adam", "AdamW8bit", "Lion", "Prodigy", "came_pytorch.CAME")),
    kohya("Adafactor"),
    toolkit(optimizer="adamw", lr=1e-4),
    simple("torch-adamw"),
    simple("ao-adamw8bit"),
    pipe("adamw", "lr = 1e-4"),
]
STOCHASTIC = [
    *(kohya(name) for name in ("stepforge.AdamW", "stepforge.CAME", "adv_optm.AdamW_adv")),
    kohya("Adafactor", fused_backward_pass=True),
    *(toolkit(optimizer=name, lr=1e-6) for name in ("adafactor", "automagic", "stepforge-adamw")),
    kohya("LoraEasyCustomOptimizer.came.CAME"),
    simple("adamw_bf16"),
]


@pytest.mark.parametrize(
    ("content", "rounds"), [*((each, False) for each in NEAREST), *((each, True) for each in STOCHASTIC)]
)
def test_rounding_is_read_as_the_class_does_it(content, rounds, tmp_path):
    assert quietly(load_preset, written(content, tmp_path)).settings()["stochastic_rounding"] is rounds


@pytest.mark.parametrize(
    ("content", "holds"), [(kohya("AdamWScheduleFree"), False), (simple("stepforge-schedule_free_adamw"), True)]
)
def test_only_our_entry_ignores_a_decay(content, holds, tmp_path):
    assert quietly(load_preset, written(content, tmp_path)).settings()["warmup_only"] is holds


def test_a_move_to_our_class_writes_none_of_the_old_ones_shortcomings(tmp_path):
    path = written(kohya("AdamW", learning_rate=1e-4), tmp_path)
    with pytest.warns(StepforgeWarning, match="stochastic_rounding is now on"):
        export(OptimizerConfig("ADAMW", state_precision="fp32"), path)
    settings = load_preset(path).settings()
    assert (settings["stochastic_rounding"], settings["compile"]) == (True, "auto")


def test_switching_compile_off_leaves_a_class_that_never_compiles(tmp_path):
    before = (path := written(kohya("AdamW", learning_rate=1e-4), tmp_path)).read_text()
    export(OptimizerConfig("ADAMW", compile=False), path)
    assert path.read_text() == before


@pytest.mark.parametrize("value", ["auto", True])
def test_adv_optm_is_never_given_our_word_for_a_switch(value, tmp_path):
    path = written(kohya("adv_optm.AdamW_adv", learning_rate=1e-4), tmp_path)
    quietly(export, OptimizerConfig("ADAMW_ADV", compile=value), path)
    assert load_preset(path).settings()["compile"] == value
    assert ("adv_optm" in path.read_text()) is (value is True)
