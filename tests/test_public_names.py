"""What a program, an editor and a type checker see of the package."""

import subprocess
import sys
from importlib import import_module
from pathlib import Path

import pytest

import stepforge
from stepforge.stub import stub
from support import make_params

CLASSES = """CAME MARS SOAP AdEMAMix AdEMAMix8bit AdaMuon_adv Adafactor Adam Adam8bit AdamW AdamW8bit AdamWScheduleFree
AdamW_adv Adopt_adv Automagic Lion Lion8bit Lion_Prodigy_adv Lion_adv Muon Muon_adv Prodigy ProdigyPlusScheduleFree
Prodigy_adv RAdamScheduleFree SGDScheduleFree SignSGD_adv Simplified_AdEMAMix SinkSGD_adv"""
RELEASED = {
    "": f"""{CLASSES} UNSET CompileFallbackWarning ConfigError FusedBackPass MissingPackageError NonFiniteGradientError
    Optimizer OptimizerConfig SkippedStepWarning StateError StepError StepforgeError StepforgeWarning create_optimizer
    export_kohya export_onetrainer install_fused_back_pass list_presets load_checkpoint load_preset load_profile
    registry save_checkpoint save_preset""",
    ".optimizers": f"{CLASSES} CoreOptimizer",
    ".options": "OPTIONS UNSET Option Options",
    ".registry": "Entry Package entries get is_built_in names",
    ".wrappers": "TRAC Lookahead OrthoGrad Wrapper innermost wrap",
}

PROGRAM = """import torch, stepforge
params = list(torch.nn.Linear(4, 4).parameters())
stepforge.AdamW(params, wieght_decay=0.1)  # wrong
stepforge.Prodigy_adv(params, d_coef="large")  # wrong
stepforge.Lion(params, ema_decay="high")  # wrong
stepforge.SOAP(params, state_precision="fp32")  # wrong
stepforge.AdamW(params, torch.tensor(1e-4), (0.9, 0.99), fused=True, ema_decay=0.99, master_weights="24bit")
stepforge.Adafactor(params, None, (1e-30, 1e-3), relative_step=True)
stepforge.CAME(params, betas=(0.9, 0.999, 0.9999), eps1=1e-30)
stepforge.Automagic(params, eps=(1e-30, 1e-3))
stepforge.Muon_adv(params, adam_betas=(0.9, 0.95)).try_step(muon_lr=0.02)
optimizer = stepforge.create_optimizer(params, stepforge.OptimizerConfig("ADAMW", ema_decay=0.99))
with optimizer.averaged_weights():
    optimizer.load_state_dict(optimizer.state_dict(), keep_settings=True)
stepforge.Optimizer(params, lr=1e-4, preset="lora-adamw", ema_decay=0.9).eval()
optimizer.averaged_wieghts()  # wrong
"""


@pytest.mark.parametrize("package", RELEASED)
def test_every_released_name_is_offered_and_listed(package):
    module = import_module(f"stepforge{package}")
    assert {name for name in module.__all__ if hasattr(module, name)} & {*dir(module)} >= {*RELEASED[package].split()}


def test_the_stub_is_current():
    written = Path(stepforge.__file__).with_name("optimizers").joinpath("__init__.pyi").read_text(encoding="utf-8")
    assert written == stub(), "Run: python -m stepforge.stub > modules/stepforge/optimizers/__init__.pyi"


@pytest.mark.slow
def test_a_type_checker_finds_the_wrong_calls_and_no_others(tmp_path):
    pytest.importorskip("mypy")
    (tmp_path / "program.py").write_text(PROGRAM, encoding="utf-8")
    done = subprocess.run([sys.executable, "-m", "mypy", "program.py"], cwd=tmp_path, capture_output=True, text=True)
    found = {int(line.split(":")[1]) for line in done.stdout.splitlines() if ": error" in line}
    wrong = {number for number, line in enumerate(PROGRAM.splitlines(), 1) if line.endswith("# wrong")}
    assert found == wrong, done.stdout


@pytest.mark.parametrize("name", stepforge.registry.DECLARATIONS)
@pytest.mark.parametrize(("given", "meant"), [("compile", "compiled_optimizer"), ("learning_rate", "lr")])
def test_a_configs_name_on_a_class_gets_the_classs_name(name, given, meant):
    with pytest.raises(TypeError, match=rf"Did you mean '{meant}'\?$"):
        getattr(stepforge, name)(make_params(), **{given: 1})


@pytest.mark.parametrize(
    ("name", "given", "hint"),
    [
        ("AdamW", "beta2", "Did you mean 'betas'"),
        ("Muon", "muon_adam_config", "prefix 'adam_'"),
        ("Muon", "muon_adam_lr", "setting of OptimizerConfig"),
        ("Lion", "wd_ban_list", "setting of OptimizerConfig"),
    ],
)
def test_other_settings_of_a_config_get_a_hint_too(name, given, hint):
    with pytest.raises(TypeError, match=hint):
        getattr(stepforge, name)(make_params(), **{given: 1})
