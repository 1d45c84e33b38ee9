"""What holds for both OneTrainer's and kohya's files, in reading and in exporting."""

import json
import math
import re

import pytest
from hypothesis import assume, given, strategies as st

from stepforge import (
    ConfigError,
    OptimizerConfig,
    StepforgeWarning,
    export_kohya,
    export_onetrainer,
    load_preset,
    save_preset,
)
from stepforge.trainer_files.onetrainer.keys import is_absent
from strategies import SEEDED, UNWRITABLE_TEXT, configs
from support import quietly
from trainer_files import filled

PRODIGY = OptimizerConfig("PRODIGY", learning_rate=1, beta1=0.8, beta2=0.99, d_coef=2, growth_rate=math.inf, slice_p=1)
PRODIGY.stochastic_rounding = False  # prodigyopt has none
SETTINGS = {"beta1": 0.8, "beta2": "0.99", "d_coef": 2, "growth_rate": "inf", "slice_p": 1.0}
ARGUMENTS = "d_coef=2 growth_rate=inf slice_p=1"
SAME = {
    "nested": {"learning_rate": 1, "compile": True, "optimizer": {"optimizer": "prodigy", **SETTINGS}},
    "flat": {"learning_rate": "1.0", "optimizer": "PRODIGY", **{f"optimizer_{k}": v for k, v in SETTINGS.items()}},
    "remembered": {
        "learning_rate": 1,
        "optimizer": {"optimizer": "PRODIGY", "beta1": 0.8},
        "optimizer_defaults": {"ADAMW": {"beta2": 0.5}, "Prodigy": {**SETTINGS, "beta1": 0.1}},
    },
    "gui": {"optimizer": "Prodigy", "learning_rate": 1.0, "optimizer_args": f"betas=.8,.99 {ARGUMENTS}"},
    "quoted": {"optimizer": "Prodigy", "unet_lr": 1, "optimizer_args": f'"betas=(0.8, 0.99)" "{ARGUMENTS}"'},
    "tables": f'''[a]
optimizer_type = "prodigyopt.Prodigy"
output_name = "${{oc.env:HOME}}"
[b.c]
unet_lr = 1
text_encoder_lr = 0.5
optimizer_args = ["betas=[0.8,0.99]", "{ARGUMENTS}"]
''',
}


@pytest.mark.parametrize("form", SAME)
def test_every_form_gives_the_same_config(form, read):
    assert read(SAME[form]) == PRODIGY


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (filled("AUTOMAGIC"), "OneTrainer has no optimizer AUTOMAGIC"),
        (filled("SINKGD"), "no optimizer 'SINKGD'"),
        (filled(None), "no optimizer None"),
        (filled("ADAMW", beta1=7), r"config: beta1 must be a number in \[0, 1\), not 7"),
        (filled("MUON", muon_adam_config=[1]), "muon_adam_config must be"),
        ({"optimizer_type": "os.system"}, "no optimizer 'os.system'"),
        ({"optimizer_type": "mine.AdamW"}, "Nothing is known of the one in mine"),
        ({"optimizer_type": "AdamW", "optimizer_args": "eps=__import__('os').getpid()"}, "eps must be"),
        ({"optimizer_type": "AdamW", "optimizer_args": "amsgrad"}, "key=value"),
        ({"optimizer_type": "AdamW", "optimizer_args": "betas=0.9"}, "betas must be"),
        (filled("RADAM"), "OneTrainer has no optimizer RADAM"),
    ],
)
def test_a_fault_is_named(content, message, read):
    with pytest.raises(ConfigError, match=message):
        read(content)


@pytest.mark.parametrize(
    "content", [filled("ADAMW", wieght_decay=0.1), {"optimizer_type": "AdamW", "optimizer_args": ["wieght_decay=0.1"]}]
)
def test_another_trainers_unknown_key_is_a_warning(content, read):
    with pytest.warns(StepforgeWarning, match="wieght_decay.*'weight_decay'"):
        assert read(content).settings()["weight_decay"] == 0.01


@pytest.mark.slow
@SEEDED
@given(config=configs(), target=st.sampled_from(["onetrainer.json", "kohya.toml", "kohya.json"]))
def test_a_new_file_reads_back_equal_but_for_what_the_export_said(config, target, tmp_path_factory):
    assume(not ("onetrainer" in target and is_absent(config.entry)))
    assume(target != "kohya.json" or config.settings()["learning_rate"] != 0)  # its GUI passes on no 0: refused
    (path := tmp_path_factory.getbasetemp() / target).unlink(missing_ok=True)
    export = export_onetrainer if "onetrainer" in target else export_kohya
    try:
        said = " ".join(quietly(export, config, path))
    except ConfigError as error:
        assert "kohya" in target and re.search(UNWRITABLE_TEXT, str(error)) and not path.exists()
        return
    back = quietly(load_preset, path)
    assert back.optimizer == config.optimizer or (config.optimizer, back.optimizer) == ("CAME_8BIT", "CAME")
    theirs = ["MuonWithAuxAdam", "warmup_steps", "k_warmup_steps"]
    theirs += ["stochastic_rounding", "warmup_only"]  # a trainer's own class may have neither
    for name, value in config.settings().items():
        # A library's class reads as the entry.
        is_the_trainers = name == "use_library" or (name in theirs and name not in config.named_settings())
        is_the_trainers |= name == "compile" and back.settings().get("use_library", False)  # which cannot compile
        is_the_trainers |= name == "no_schedule" and "ScheduleFree" in path.read_text()  # kohya gives it no scheduler
        assert back.settings()[name] == value or name in said or is_the_trainers, name


@pytest.mark.parametrize(
    ("write", "content"),
    [
        (export_kohya, json.dumps(filled("ADAMW"))),
        (export_onetrainer, 'optimizer_type = "Lion"'),
        (export_onetrainer, '{"stepforge_format": 1}'),
        (export_onetrainer, '{"broken": '),
        (save_preset, json.dumps(filled("ADAMW"))),
    ],
)
def test_a_file_of_another_kind_is_left_alone(write, content, tmp_path):
    (path := tmp_path / "theirs.json").write_text(content)
    with pytest.raises(ConfigError, match=r"theirs\.json"):
        write(OptimizerConfig(), path)
    assert path.read_text() == content
