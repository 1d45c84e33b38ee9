"""Writing into someone's file changes only what they changed."""

import json
import re

import pytest
import tomlkit
from hypothesis import given, settings, strategies as st

from stepforge import ConfigError, OptimizerConfig, StepforgeWarning, export_kohya, export_onetrainer, load_preset
from stepforge.presets import Preset, read_preset, write_back
from stepforge.presets.export import export
from strategies import SEEDED, UNWRITABLE_TEXT, configs, values_of
from support import quietly
from trainer_files import (
    SAMPLES,
    easy,
    gui,
    kohya,
    onetrainer,
    pipe,
    sample,
    saved_as,
    settings_in,
    simple,
    toolkit,
    written,
)

NAMES = st.sampled_from(list(SAMPLES))
ENCODINGS = st.sampled_from(["utf-8", "utf-8-sig", "utf-16", "utf-16-be", "utf-32", "cp1252"])


@pytest.mark.slow
@SEEDED
@given(name=NAMES, encoding=ENCODINGS, newline=st.sampled_from(["\n", "\r\n"]))
def test_an_unedited_write_changes_nothing(name, encoding, newline, tmp_path_factory):
    path, text = saved_as(name, encoding, newline, tmp_path_factory.mktemp("unedited"))
    preset = read_preset(path)
    write_back(preset, path)
    export(preset.optimizer.resolved(), path)
    export(OptimizerConfig(preset.optimizer.optimizer), path)
    assert (path.read_bytes(), list(path.parent.iterdir())) == (text.encode(encoding), [path])


@pytest.mark.slow
@SEEDED
@given(
    name=NAMES,
    encoding=ENCODINGS,
    newline=st.sampled_from(["\n", "\r\n"]),
    key=st.sampled_from(["learning_rate", "weight_decay"]),
    value=st.floats(1e-7, 0.09),
)
def test_an_edit_changes_only_its_own_keys(name, encoding, newline, key, value, tmp_path_factory):
    path, old = saved_as(name, encoding, newline, tmp_path_factory.mktemp("edited"))
    before = settings_in(path)
    quietly(export, OptimizerConfig(SAMPLES[name].optimizer, **{key: value}), path)
    assert settings_in(path) == {**before, key: pytest.approx(value)}
    new = path.read_bytes().decode(encoding)
    assert "keep-mé" in new and new.count("\n") == new.count(newline)
    own = ("learning_rate", "lr") if key == "learning_rate" else ("weight_decay", "optimizer_args", "optimizer_config")
    kept = {line.rstrip(",`^\\ ") for line in new.splitlines()}
    gone = [line for line in old.splitlines() if line.rstrip(",`^\\ ") not in kept]
    assert all(any(word in line for word in own) for line in gone), gone
    assert new == old or path.with_name(f"{name}.bak").read_bytes() == old.encode(encoding)


@st.composite
def edits(draw):
    name = draw(NAMES)
    if draw(st.booleans()):
        return name, draw(configs())
    options = OptimizerConfig(SAMPLES[name].optimizer).entry.options
    keys = sorted(draw(st.sets(st.sampled_from(sorted(options)), max_size=3)))
    values = {key: draw(values_of(options[key])) for key in keys}
    try:
        return name, OptimizerConfig.from_settings(SAMPLES[name].optimizer, values)
    except ConfigError:
        return name, OptimizerConfig(SAMPLES[name].optimizer)


# Why a trainer cannot run a config. Any other refusal is a fault of the writer's.
LIMITS = (
    "OneTrainer has no optimizer|cannot hold|needs|learning_rate=.* and not 0.0,|Switch|will not start"
    "|would round their small updates away"
    "|so ema_decay would average others"  # the file has an EMA of its own
    f"|{UNWRITABLE_TEXT}"
)


@pytest.mark.slow
@settings(SEEDED, max_examples=600)
@given(edit=edits())
def test_reading_back_gives_what_was_written(edit, tmp_path_factory):
    name, config = edit
    path = sample(name, tmp_path_factory.mktemp("written"))
    before, original = settings_in(path), path.read_bytes()
    try:
        said = " ".join(quietly(export, config, path))
    except ConfigError as error:
        assert re.search(LIMITS, str(error))
        assert (path.read_bytes(), list(path.parent.iterdir())) == (original, [path])
        return
    after, wanted, named = settings_in(path), config.settings(), config.named_settings()
    assert "keep-me" in path.read_text()
    assert quietly(load_preset, path).optimizer in (config.optimizer, config.optimizer.removesuffix("_8BIT"))
    implied = {"use_library"}  # a library's class reads as the entry
    implied |= {"no_schedule"} if "ScheduleFree" in path.read_text() else set()  # kohya gives these no scheduler
    if wanted.get("compile") is False and "its own" in quietly(read_preset, path).origin.runner:
        implied.add("compile")  # which is eager, and has no such setting
    for key in named.keys() - implied:
        expected = pytest.approx(wanted[key], rel=1e-9, abs=0) if isinstance(wanted[key], float) else wanted[key]
        assert after[key] == expected or key in said, key
    if config.optimizer == SAMPLES[name].optimizer and not config.advice():
        moved = {key for key in after if after[key] != before[key]} - {*named, "use_library"}
        assert moved <= {"k_warmup_steps"} or all(key in said for key in moved), moved


@pytest.mark.parametrize("folder", ["C:/Users/José/logs", "2026-12-31", "𠮷田/ログ"])
@pytest.mark.parametrize("name", [*SAMPLES, "new.toml", "new.json"])
def test_every_format_holds_an_ordinary_folder(name, folder, tmp_path):
    path, write = (sample(name, tmp_path), export) if name in SAMPLES else (tmp_path / name, export_kohya)
    quietly(write, OptimizerConfig("ADAMW", diagnostics=True, diagnostics_dir=folder), path)
    assert settings_in(path)["diagnostics_dir"] == folder


def exported(config, content, folder):
    path = written(content, folder)
    quietly(export, config, path)
    return (tomlkit.parse if isinstance(content, str) else json.loads)(path.read_text())


PARTS = dict(learning_rate=1e-4, unet_lr=2e-4, text_encoder_lr=5e-5)


@pytest.mark.parametrize(
    ("old", "config", "expected"),
    [
        (kohya("AdamW", **PARTS), OptimizerConfig("LION"), PARTS),
        (kohya("AdamW", **PARTS), OptimizerConfig("PRODIGY"), dict.fromkeys(PARTS, 1)),
        (
            kohya("AdamW", **PARTS),
            OptimizerConfig("ADAMW", learning_rate=3e-4),
            dict(learning_rate=3e-4, unet_lr=3e-4, text_encoder_lr=5e-5),
        ),
        (  # the text encoder trains at learning_rate
            kohya("AdamW", learning_rate=1e-5, unet_lr=2e-4),
            OptimizerConfig("ADAMW", learning_rate=3e-4),
            dict(learning_rate=1e-5, unet_lr=3e-4),
        ),
        (
            kohya("AdamW", unet_lr=1e-4, text_encoder_lr=0),
            OptimizerConfig("PRODIGY"),
            dict(unet_lr=1, text_encoder_lr=0),
        ),
        (kohya("Prodigy", **dict.fromkeys(PARTS, 1)), OptimizerConfig("LION"), dict.fromkeys(PARTS, 3e-5)),
        (
            kohya("Prodigy", **dict.fromkeys(PARTS, 1)),
            OptimizerConfig("PRODIGY", learning_rate=0.5),
            dict.fromkeys(PARTS, 0.5),
        ),
        (kohya("Adafactor", learning_rate=1.0), OptimizerConfig("ADAMW"), dict(learning_rate=1e-4)),
        (
            kohya("Unheard", "x=1", learning_rate=1.0),
            OptimizerConfig("ADAMW"),
            dict(learning_rate=1e-4, optimizer_args=[]),
        ),
        (
            kohya("Adafactor", learning_rate=1.0, lr_scheduler="adafactor"),
            OptimizerConfig("ADAFACTOR", relative_step=False),
            dict(optimizer_type="Adafactor", learning_rate=1e-4, lr_scheduler="constant"),
        ),
        (
            kohya("Lion", learning_rate=1e-5),
            OptimizerConfig("ADAFACTOR", fused_back_pass=True),
            dict(optimizer_type="Adafactor", fused_backward_pass=True),
        ),
        (
            kohya("AdamW"),
            OptimizerConfig("ADAMW", eps=1e-6),
            dict(optimizer_type="AdamW", optimizer_args=["eps=1e-06"]),
        ),
        (kohya("Adafactor"), OptimizerConfig("ADAFACTOR", relative_step=False), dict(learning_rate=1e-4)),
        (kohya("AdamW"), OptimizerConfig("DADAPT_LION"), dict(optimizer_type="DAdaptLion")),
        (kohya("AdamW", dit="a"), OptimizerConfig("DADAPT_LION"), dict(optimizer_type="dadaptation.DAdaptLion")),
        (
            easy("learning_rate = 1e-4"),
            OptimizerConfig("DADAPT_LION"),
            dict(extra_args={"args": {"optimizer_type": "DAdaptLion"}}),
        ),
        (
            gui(unet_lr=1e-4, additional_parameters="--sdpa --optimizer_args eps=1"),
            OptimizerConfig("ADAMW", state_precision="fp32"),
            dict(additional_parameters="--sdpa", optimizer_args="eps=1 state_precision='fp32'"),
        ),
        (
            simple("adamw_bf16", optimizer_config=""),
            OptimizerConfig("LION"),
            dict(optimizer="optimi-lion", optimizer_config=""),
        ),
        (
            pipe("adamw", "betas = [0.9, 0.99]", "gradient_accumulation_steps = 2"),
            OptimizerConfig("ADAMW", fused_back_pass=True),
            dict(optimizer={"type": "adamw", "betas": [0.9, 0.99], "gradient_release": True}),
        ),
        (kohya("AdamW"), OptimizerConfig("ADAMW", compile=True), dict(optimizer_type="stepforge.AdamW")),
        ({"use_8bit_adam": True}, OptimizerConfig("LION"), dict(optimizer="stepforge.Lion", use_8bit_adam=False)),
        (
            gui(unet_lr=1e-4, additional_parameters="--unet_lr=1e-3 --sdpa --optimizer_args eps=1"),
            OptimizerConfig("ADAMW", learning_rate=2e-4, beta1=0.5),
            dict(
                unet_lr=2e-4, additional_parameters='--unet_lr=0.0002 --sdpa --optimizer_args eps=1 "betas=0.5,0.999"'
            ),
        ),
        (
            onetrainer(learning_rate_scaler="BATCH", batch_size=4, text_encoder={"learning_rate": 1e-5}),
            OptimizerConfig("PRODIGY"),
            dict(learning_rate=0.5, text_encoder={"learning_rate": 0.5}),
        ),
        (simple("adamw_bf16"), OptimizerConfig("ADAMW", stochastic_rounding=False), dict(optimizer="torch-adamw")),
        (
            simple("prodigy"),
            OptimizerConfig("PRODIGY_PLUS_SCHEDULE_FREE", learning_rate=2),
            dict(optimizer_config="lr=2.0"),
        ),
        (
            pipe("adamw", top="force_constant_lr = 1e-5"),
            OptimizerConfig("ADAMW", learning_rate=1e-3),
            dict(force_constant_lr=1e-3),
        ),
        (pipe("automagic", "lr_bump = 1"), OptimizerConfig("LION"), dict(optimizer={"type": "stepforge-lion"})),
        (pipe("Prodigy", "d0 = 1"), OptimizerConfig("LION"), dict(optimizer={"type": "Lion", "lr": 3e-5})),
        (
            kohya("Adafactor", ["relative_step=False,", "weight_decay=0.02"]),
            OptimizerConfig("ADAFACTOR", weight_decay=0.05),
            dict(optimizer_args=["relative_step=False,", "weight_decay=0.05"]),
        ),
        (
            gui(optimizer_args="amsgrad=False, eps=0.1", unet_lr=1e-4),
            OptimizerConfig("ADAMW", eps=0.5),
            dict(optimizer_args="amsgrad=False, eps=0.5"),
        ),
        (
            kohya("Adafactor", ["relative_step=False,"], learning_rate=1e-4),
            OptimizerConfig("ADAFACTOR", relative_step=False),
            dict(optimizer_args=["relative_step=False"]),
        ),
        (
            simple("adamw_bf16", optimizer_config="eps=0.1, weight_decay=0.5"),
            OptimizerConfig("ADAMW_BF16", eps=0.2),
            dict(optimizer_config="eps=0.2, weight_decay=0.5"),
        ),
        (
            simple("adamw_bf16", optimizer_config="eps=0.1, weight_decay=0.5"),
            OptimizerConfig("ADAMW_BF16", compile=True),
            dict(optimizer="stepforge-adamw_bf16", optimizer_config="eps=0.1,kahan_sum=True,compile=True"),
        ),
        (
            pipe("adamw", "betas = [0.25, 0.81]\ngradient_release = true", "gradient_accumulation_steps = 2"),
            OptimizerConfig("ADAMW", beta1=0.6),
            dict(optimizer={"type": "adamw", "betas": [0.36, 0.81], "gradient_release": True}),
        ),
        (
            easy("optimizer_type = 'Lion'\nlr_scheduler = 'cosine'"),
            OptimizerConfig("SOAP"),
            dict(
                optimizer_args={"args": {"optimizer_type": "Lion", "lr_scheduler": "cosine"}},
                extra_args={"args": {"optimizer_type": "stepforge.SOAP"}},
            ),
        ),
    ],
)
def test_keys_that_would_win_are_brought_into_line_and_the_rest_stay(old, config, expected, tmp_path):
    data = exported(config, old, tmp_path)
    assert {key: data[key] for key in expected} == expected


OFFLOADED = onetrainer(
    training_method="FINE_TUNE",
    unet={"offload_fraction": 0.5},
    optimizer={"optimizer": "ADAMW", "fused_back_pass": True},
)
ALIASED = "config:\n  process:\n  - train:\n      lr: &rate 1e-4\n    other: *rate\n"


@pytest.mark.parametrize(
    ("content", "config", "message"),
    [
        (kohya("AdamW", mixed_precision="fp16"), OptimizerConfig("ADAMW", fused_back_pass=True), "other than fp16"),
        (
            kohya("pytorch_optimizer.Lion", ["weight_decouple=False"]),
            OptimizerConfig("LION", compile=True),
            "nothing like",
        ),
        (simple("soap", optimizer_cpu_offload_method="torchao"), OptimizerConfig("MARS"), "whose job offload_state"),
        (
            toolkit(optimizer="prodigy"),
            OptimizerConfig("PRODIGY", learning_rate=0.05),
            "would run with learning_rate=1",
        ),
        (onetrainer(), OptimizerConfig("RADAM"), "OneTrainer has no optimizer"),
        (kohya("AdamW", block_lr="1e-3,1e-4"), OptimizerConfig("PRODIGY"), "block_lr"),
        (ALIASED, OptimizerConfig("ADAMW", learning_rate=1e-3), "its layout"),
        ("python train_db.py --learning_rate $LR", OptimizerConfig("LION"), r"\$LR"),
        ("python train_db.py --sdpa\npython train_db.py --sdpa", OptimizerConfig("LION"), "2 training commands"),
        (kohya("AdamW", "weight_decay=0.1 betas=0.9,7"), OptimizerConfig("ADAMW", learning_rate=1e-3), "beta2 must be"),
        (onetrainer(optimizer={"optimizer": "LION", "beta1": 7}), OptimizerConfig("LION", beta2=0.5), "beta1 must be"),
        (OFFLOADED, OptimizerConfig("ADAMW_8BIT"), "layer offloading"),
        (OFFLOADED, OptimizerConfig("PRODIGY"), "layer offloading"),
        (
            kohya("AdamW", lr_warmup_steps=10),
            OptimizerConfig("ADAFACTOR", relative_step=True, fused_back_pass=True),
            "lr_warmup_steps",
        ),
        (
            kohya("AdamW", gradient_accumulation_steps=2),
            OptimizerConfig("ADAFACTOR", fused_back_pass=True),
            "accumulation",
        ),
        (
            simple("soap", lr_scheduler="polynomial", learning_rate=1e-4, lr_end=1e-5),
            OptimizerConfig("SOAP", learning_rate=1e-6),
            "lr_end",
        ),
        ({"optimizer": "torch-adamw"}, OptimizerConfig("SOAP"), "nothing would show"),
    ],
)
def test_a_write_that_would_not_hold_is_refused(content, config, message, tmp_path):
    before = (path := written(content, tmp_path)).read_bytes()
    with pytest.raises(ConfigError, match=message):
        export(config, path)
    assert (path.read_bytes(), list(tmp_path.iterdir())) == (before, [path])


def test_onetrainers_window_keeps_its_fused_kernels_until_a_setting_needs_them_off(tmp_path):
    data = exported(OptimizerConfig("ADAMW", weight_decay=0.5), onetrainer(), tmp_path)
    assert data["optimizer"] == {"optimizer": "ADAMW", "weight_decay": 0.5}
    saved = data["optimizer_defaults"]["ADAMW"]
    assert (saved["fused"], saved["stochastic_rounding"], saved["weight_decay"]) == (True, False, 0.5)
    data = exported(OptimizerConfig("ADAMW", fused_back_pass=True), data, tmp_path)
    assert data["optimizer_defaults"]["ADAMW"] == {**saved, "fused": False, "fused_back_pass": True}


def test_a_switch_keeps_how_the_run_is_done_and_what_the_file_remembers(tmp_path):
    old = {"optimizer": "ADAFACTOR", "fused_back_pass": True, "eps": 1e-20, "weight_decay": 0.2}
    path = written(onetrainer(optimizer=old, optimizer_defaults={"ADAMW_ADV": {"beta1": 0.5}}), tmp_path)
    export_onetrainer(OptimizerConfig("ADAMW_ADV"), path)
    kept = OptimizerConfig("ADAMW_ADV", learning_rate=1e-4, fused_back_pass=True, weight_decay=0.2, beta1=0.5)
    assert load_preset(path).settings() == kept.settings()


def test_kohyas_fused_backward_pass_stays_on_our_core_and_goes_with_a_library(tmp_path, caplog):
    path = sample("sd-scripts.toml", tmp_path)
    export_kohya(OptimizerConfig("ADAMW_8BIT"), path)
    section = tomlkit.parse(path.read_text())["optimizer_arguments"]
    assert (section["optimizer_type"], section["fused_backward_pass"]) == ("stepforge.AdamW8bit", True)
    assert "-m stepforge attach sd-scripts`" in caplog.text
    with pytest.warns(StepforgeWarning, match="no fused back pass for this optimizer"):
        export_kohya(OptimizerConfig("RADAM"), path)
    section = tomlkit.parse(path.read_text())["optimizer_arguments"]
    assert (section["optimizer_type"], section["fused_backward_pass"]) == ("torch.optim.RAdam", False)
    assert "# the usual" in path.read_text()


def test_only_what_was_edited_since_opening_is_written(tmp_path):
    opened = load_preset(path := sample("musubi.toml", tmp_path))
    export(OptimizerConfig("ADAMW_8BIT", learning_rate=1e-3), path)  # meanwhile, in the trainer
    write_back(Preset(OptimizerConfig.from_dict({**opened.to_dict(), "eps": 1e-6})), path, opened=opened)
    assert (load_preset(path).learning_rate, load_preset(path).eps) == (1e-3, 1e-6)


def test_a_datasets_file_is_no_place_for_an_optimizer(tmp_path):
    with pytest.raises(ConfigError, match="no kohya config"):
        export_kohya(OptimizerConfig("LION"), written("[[datasets]]\nresolution = 512\n", tmp_path))


def test_a_description_with_half_a_letter_is_saved(tmp_path):
    preset = Preset(OptimizerConfig("LION"), description="cut \ud83d")
    write_back(preset, tmp_path / "a.json")
    assert read_preset(tmp_path / "a.json") == preset


def test_a_read_only_file_is_left_alone(tmp_path):
    (path := sample("gui.json", tmp_path)).chmod(0o444)
    with pytest.raises(ConfigError, match="read-only"):
        export_kohya(OptimizerConfig("LION"), path)
    assert list(tmp_path.iterdir()) == [path]


@pytest.mark.parametrize(
    "text",
    [
        "# mine\noptimizer: lion\nlr: 1e-5  # slow\nsteps: 5\n",
        '{"stepforge_format": 1,   "optimizer": {"optimizer": "lion", "lr": 1e-5}}',
        "steps = 5 # few\n[optimizer]\noptimizer = 'lion'\nlr = 1e-5\n",
    ],
)
def test_a_preset_keeps_its_layout_too(text, tmp_path):
    path = written(text, tmp_path)
    write_back(read_preset(path), path)
    assert (path.read_text(), list(tmp_path.iterdir())) == (text, [path])
    write_back(read_preset(path, ["lr=0.5"]), path)
    assert (path.read_text(), path.with_name("config.bak").read_text()) == (text.replace("1e-5", "0.5"), text)


@pytest.mark.slow
@SEEDED
@given(first=configs(nulls=False), second=configs(nulls=False), name=st.sampled_from(["a.json", "a.yaml", "a.toml"]))
def test_a_preset_that_is_saved_over_reads_back_equal(first, second, name, tmp_path_factory):
    path = tmp_path_factory.mktemp("preset") / name
    for preset in (Preset(first, {"steps": 3}, "one"), Preset(second, {"seed": 1})):
        write_back(preset, path)
        assert read_preset(path) == preset
