"""OneTrainer's and kohya's files: reading them, and exporting to them."""

import ast
import json
import logging
import math
from importlib import import_module

import pytest
import tomlkit
from hypothesis import assume, given
from hypothesis import strategies as st

from stepforge import (
    ConfigError,
    OptimizerConfig,
    StepforgeWarning,
    create_optimizer,
    export_kohya,
    export_onetrainer,
    load_preset,
    registry,
    save_preset,
)
from stepforge.cli import main
from stepforge.presets import Preset, optimizer_args, read_preset, write_back
from stepforge.presets.onetrainer_keys import BLANKS
from support import assert_same, make_params, quietly, run
from test_presets import QUICK, configs


@pytest.fixture
def read(tmp_path):
    def read(content):
        (path := tmp_path / "config").write_text(content if isinstance(content, str) else json.dumps(content))
        return load_preset(path)

    return read


def filled(name, **values):
    """As OneTrainer saves it."""
    return {
        "__version": 10,
        "learning_rate": 1e-4,
        "optimizer": {"__version": 0, **BLANKS, "optimizer": name, **values},
    }


PRODIGY = OptimizerConfig("PRODIGY", learning_rate=1, beta1=0.8, beta2=0.99, d_coef=2, growth_rate=math.inf, slice_p=1)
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


def test_the_registry_has_onetrainers_43_entries_and_the_two_that_it_removed():
    ours = {"MARS", "SOAP", "SINKSGD_ADV"}
    assert len(set(registry.names()) - ours) == 45


def test_filler_is_no_choice_and_one_note_lists_what_does_not_apply(read, caplog):
    with caplog.at_level(logging.INFO, "stepforge"):
        settings = read(
            filled("ADAMW_ADV", d_coef=2, fused=True, beta3=0.5, cautious_mask=True, compiled_optimizer=True)
        ).settings()
    assert (settings["use_bias_correction"], settings["beta1"], settings["beta2"]) == (True, 0, 0.99)
    assert settings["cautious_mask"] and settings["compile"]
    assert [record.message for record in caplog.records] == [
        "These are set, but do not apply to ADAMW_ADV: beta3, d_coef, fused."
    ]
    assert read(filled("SIGNSGD_ADV")).settings()["auto_kappa_p"]
    assert read(filled("AdEMAMix")).settings()["decoupled_decay"]
    assert read(filled("CAME", use_cautious=True, cautious_mask=False)).cautious_mask
    assert not read({"optimizer": {"optimizer": "ADAMW_ADV", "use_bias_correction": False}}).use_bias_correction


@pytest.mark.parametrize("auxiliary", [None, {}, {"beta2": 0.5}, {**BLANKS, "use_bias_correction": True, "beta2": 0.5}])
def test_the_auxiliary_block_in_any_state(auxiliary, read):
    settings = read(filled("MUON_ADV", MuonWithAuxAdam=True, muon_adam_config=auxiliary)).settings()["muon_adam_config"]
    assert settings == {
        **registry.get("MUON_ADV").defaults["muon_adam_config"],
        **({"beta2": 0.5} if auxiliary else {}),
    }


def test_the_schedules_warm_up_reaches_those_that_onetrainer_gives_it_to(read):
    schedule = {"learning_rate_warmup_steps": 200.0, "gradient_accumulation_steps": 4}
    assert read({**filled("ADOPT_ADV", kourkoutas_beta=True), **schedule}).k_warmup_steps == 50
    assert read({**filled("ADOPT_ADV", kourkoutas_beta=True, k_warmup_steps=7), **schedule}).k_warmup_steps == 7
    assert read({**filled("SCHEDULE_FREE_ADAMW"), **schedule}).extra["warmup_steps"] == 200


@pytest.mark.parametrize(
    ("name", "arguments", "expected"),
    [
        ("adamw8BIT", "min_8bit_size=10", dict(optimizer="ADAMW_8BIT", min_8bit_size=10)),
        ("PagedLion8bit", "", dict(optimizer="LION_8BIT", is_paged=True)),
        ("SGDNesterov", "momentum=0.5", dict(optimizer="SGD", nesterov=True, momentum=0.5)),
        ("adv_optm.AdamW_adv", "compiled_optimizer=True", dict(optimizer="ADAMW_ADV", compile=True)),
        ("Muon_adv", "adam_betas=0.5,0.6", dict(optimizer="MUON_ADV", muon_adam_config=dict(beta1=0.5, beta2=0.6))),
        ("Adafactor", "eps=(1e-20,0.001)", dict(optimizer="ADAFACTOR", eps=1e-20, eps2=0.001)),
        ("came_pytorch.CAME", "betas=.5,.6,.7", dict(optimizer="CAME", beta1=0.5, beta2=0.6, beta3=0.7)),
        ("prodigyplus.ProdigyPlusScheduleFree", "eps=None", dict(optimizer="PRODIGY_PLUS_SCHEDULE_FREE", eps=None)),
        ("", "", dict(optimizer="ADAMW")),
    ],
)
def test_kohyas_names(name, arguments, expected, read):
    assert read({"optimizer_type": name, "optimizer_args": arguments}) == OptimizerConfig.from_dict(expected)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (filled("AUTOMAGIC"), "no optimizer 'AUTOMAGIC'"),
        (filled(None), "no optimizer None"),
        (filled("ADAMW", beta1=7), r"config: beta1 must be a number in \[0, 1\), not 7"),
        (filled("MUON", muon_adam_config=[1]), "muon_adam_config must be"),
        ({"optimizer_type": "os.system"}, "no optimizer 'os.system'"),
        ({"optimizer_type": "mine.AdamW"}, "Nothing is known of the one in mine"),
        ({"optimizer_type": "AdamW", "optimizer_args": "eps=__import__('os').getpid()"}, "eps must be"),
        ({"optimizer_type": "AdamW", "optimizer_args": "amsgrad"}, "key=value"),
        ({"optimizer_type": "AdamW", "optimizer_args": "betas=0.9"}, "betas must be"),
        ({"optimizer_type": "AdamW", "optimizer_args": "eps=1 eps=2"}, "twice"),
        ('[a]\noptimizer_type = "Lion"\n[b]\noptimizer_type = "AdamW"', "twice"),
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


NUMBERS = st.floats(allow_nan=False, allow_infinity=False) | st.integers(-99, 99)


@QUICK
@given(
    arguments=st.dictionaries(
        st.from_regex(r"[a-z][a-z_0-9]{0,6}", fullmatch=True),
        NUMBERS | st.booleans() | st.none() | st.lists(NUMBERS, min_size=2, max_size=3),
        max_size=5,
    ),
    brackets=st.sampled_from(["({})", "[{}]", "{}"]),
    comma=st.sampled_from([",", ", "]),
    equals=st.sampled_from(["=", " = "]),
    quote=st.sampled_from(["", '"', "'"]),
    between=st.sampled_from([None, " ", ", ", "\r\n"]),
)
def test_arguments_in_any_style_mean_what_python_would_read(arguments, brackets, comma, equals, quote, between):
    def text(value):
        return brackets.format(comma.join(map(repr, value))) if isinstance(value, list) else repr(value)

    def meant(value):
        return [meant(each) for each in value] if isinstance(value, list) else value and ast.literal_eval(value)

    tokens = [f"{quote}{key}{equals}{text(value)}{quote}" for key, value in arguments.items()]
    parsed = optimizer_args.parse(tokens if between is None else between.join(tokens))
    assert {key: meant(value) for key, value in parsed.items()} == arguments


@QUICK
@given(config=configs(), earlier=configs(), target=st.sampled_from(["onetrainer.json", "kohya.toml", "kohya.json"]))
def test_an_export_reads_back_equal_but_for_what_it_said(config, earlier, target, tmp_path_factory):
    (path := tmp_path_factory.getbasetemp() / target).unlink(missing_ok=True)
    export = export_onetrainer if "onetrainer" in target else export_kohya
    quietly(export, earlier, path)
    said = " ".join(quietly(export, config, path))
    try:
        back = quietly(load_preset, path)
    except ConfigError:  # a setting may need one that was left out
        return assume("left out" not in said and pytest.fail("it does not read back"))
    assert back.optimizer == config.optimizer or (config.optimizer, back.optimizer) == ("CAME_8BIT", "CAME")
    for name, value in config.settings().items():
        assert back.settings()[name] == value or name in said, name


def test_an_export_keeps_a_onetrainer_files_other_keys(tmp_path):
    before = {
        **filled("ADAMW", fused=True),
        "concepts": [{"path": "é"}],
        "optimizer_defaults": {"LION": {"beta1": 0.5}},
    }
    (path := tmp_path / "config.json").write_text(json.dumps(before))
    with pytest.warns(StepforgeWarning, match="left out: compile"):
        export_onetrainer(OptimizerConfig("ADAMW", compile=True, stochastic_rounding=True, beta2=0.9), path)
    after = json.loads(path.read_bytes().decode("ascii"))
    assert (after["concepts"], after["optimizer_defaults"]["LION"], after["__version"]) == (
        before["concepts"],
        {"beta1": 0.5},
        10,
    )
    for block in (after["optimizer"], after["optimizer_defaults"]["ADAMW"]):
        assert (block["beta1"], block["beta2"], block["fused"], block.get("compile", False)) == (
            0.9,
            0.9,
            False,
            False,
        )
    with pytest.warns(StepforgeWarning, match="onetrainer enable.*SOAP"):
        export_onetrainer(OptimizerConfig("SOAP"), path)


def test_an_export_keeps_a_toml_files_comments_and_tables(tmp_path):
    (path := tmp_path / "a.toml").write_text(
        '# mine\n[o]\noptimizer_type = "Lion" # why\nunet_lr = 0.5\n\n[n]\nnetwork_dim = 8\n'
    )
    with pytest.warns(StepforgeWarning, match="unet_lr"):
        export_kohya(OptimizerConfig("ADAMW_ADV"), path)
    assert "# mine" in path.read_text() and "# why" in path.read_text()
    own = {"optimizer_type": "stepforge.AdamW_adv", "learning_rate": 1e-4, "optimizer_args": ["betas=(0.9,0.99)"]}
    assert tomlkit.parse(path.read_text()) == {"o": {**own, "unet_lr": 0.5}, "n": {"network_dim": 8}}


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


@pytest.mark.parametrize(
    "entry", [e for e in registry.entries() if e.on_core and "MUON" not in e.name], ids=lambda e: e.name
)
def test_kohya_builds_the_same_optimizer_from_the_exported_arguments(entry, capsys):
    assert main(["export", entry.name, "weight_decay=0.2", "--kohya", "-"]) == 0
    _, path, _, rate, _, *tokens = capsys.readouterr().out.replace('"', "").split()
    module, _, name = path.rpartition(".")
    arguments = {key: ast.literal_eval(value) for key, value in (token.split("=") for token in tokens)}
    theirs, ours = make_params(), make_params()
    optimizer = getattr(import_module(module), name)(
        [{"params": theirs}], lr=float(rate), fused_back_pass=True, **arguments
    )
    assert not hasattr(optimizer, "train")
    assert "prodigy" not in path.lower() or type(optimizer.param_groups[0]["d"]) is float
    expected = run(create_optimizer(ours, OptimizerConfig(entry.name, weight_decay=0.2)), ours, 3)
    assert_same(run(optimizer, theirs, 3), expected)


def test_our_trainers_keys_are_ours_unless_the_file_has_onetrainers_too(tmp_path):
    ours = {"optimizer": {"optimizer": "LION"}, "batch_size": 4}
    for content, training in ((ours, {"batch_size": 4}), ({**ours, "dataloader_threads": 2}, {})):
        (path := tmp_path / "a.json").write_text(json.dumps(content))
        assert read_preset(path).training == training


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


def test_saving_a_kohya_file_changes_its_class_only_for_an_edit_beyond_the_rate(tmp_path):
    text = 'optimizer_type = "Adafactor"\noptimizer_args = ["relative_step=False"]\nlearning_rate = 0.0001\n'
    (path := tmp_path / "a.toml").write_text(text)
    write_back(read_preset(path), path)
    assert path.read_text() == text
    write_back(read_preset(path, ["lr=2e-4"]), path)
    assert path.read_text() == text.replace("0.0001", "0.0002")
    write_back(read_preset(path, ["weight_decay=0.1"]), path)
    assert "stepforge.Adafactor" in path.read_text()
    assert load_preset(path).weight_decay == 0.1


def test_kohyas_fused_backward_pass_is_read_and_an_export_warns_of_it(tmp_path):
    (path := tmp_path / "a.toml").write_text('optimizer_type = "Adafactor"\nfused_backward_pass = true\n')
    assert load_preset(path).fused_back_pass is True
    with pytest.warns(StepforgeWarning, match="fused_backward_pass off"):
        export_kohya(OptimizerConfig("LION"), path)


def test_pytorch_optimizers_ademamix_keeps_its_coupled_decay(tmp_path):
    (path := tmp_path / "a.toml").write_text('optimizer_type = "pytorch_optimizer.AdEMAMix"\n')
    assert (load_preset(path).weight_decay, load_preset(path).decoupled_decay) == (0, False)


def test_an_export_names_the_parts_whose_own_rates_win(tmp_path):
    parts = {"unet": {"learning_rate": 1.0}, "vae": {"train": False, "learning_rate": 1.0}, "prior": {}}
    (path := tmp_path / "a.json").write_text(json.dumps({"__version": 10, **parts}))
    with pytest.warns(StepforgeWarning, match="rates for unet are kept"):
        export_onetrainer(OptimizerConfig("ADAMW"), path)


@pytest.mark.parametrize("target", ["", "~nobody-at-all/a.toml", "a.yaml"])
def test_an_impossible_export_target_is_an_error(target, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert main(["export", "lora-adamw", "--kohya", target]) == 2
    assert not list(tmp_path.iterdir())
