"""`stepforge sweep` and `compare` with --trainer, in a stand-in that is started as the real ones are."""

import itertools
import json
import os
import shlex
import shutil
import subprocess
import sys
import time
import venv
from pathlib import Path
from types import SimpleNamespace

import filelock
import pytest
import typing_extensions
import yaml

import swept_trainer
from headers import write_header
from stepforge.cli import main
from stepforge.lab.studies import compare, own_trainer
from stepforge.trainer_files.documents import read_document
from stepforge.utils.commands import own_command

pytestmark = pytest.mark.slow
RUN = Path("runs/run-001")
PYTHON = ["--python", sys.executable]
SD, OT = (["--trainer", name, *PYTHON] for name in ("sd", "ot"))
TOML = """[model]
pretrained_model_name_or_path = "base"
network_module = "networks.lora"
train_data_dir = "images"
validation_split = 0.2
validation_seed = 0
[optimizer]
optimizer_type = "AdamW"
learning_rate = 1e-4
unet_lr = 1e-4
text_encoder_lr = 5e-5  # half
[saving]
output_dir = "mine"
logging_dir = "mine/logs"
resume = "mine/state"
save_every_n_epochs = 1
save_state = true
sample_every_n_steps = 5
huggingface_repo_id = "me/lora"
seed = 7
"""
ONETRAINER = {
    "__version": 11,
    "training_method": "LORA",
    "base_model_name": "base",
    "learning_rate": 1e-3,
    "optimizer": {"optimizer": "ADAMW"},
    "workspace_dir": "mine",
    "cache_dir": "mine/cache",
    "output_model_destination": "mine/lora.safetensors",
    "output_model_format": "KOHYA_LORA",
    "continue_last_backup": True,
    "validation": True,
    "concepts": [{"path": "images"}, {"path": "held", "type": "VALIDATION"}],
}


@pytest.fixture(autouse=True)
def home(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(own_trainer, "_POLL", 0.05)
    for name in ("save_plot", "save_rate_plot"):
        monkeypatch.setattr(compare, name, lambda *_: None)
    swept_trainer.write(Path("sd"), "sd-scripts")
    swept_trainer.write(Path("ot"), "onetrainer")
    for folder in ("images/1_cat", "ot/base", "ot/images", "ot/held"):
        Path(folder).mkdir(parents=True)
        for number in range(5):
            Path(folder, f"{number}.png").touch()
    write_header("base/unet/diffusion_pytorch_model.safetensors", {"down_blocks.0.attentions.0.proj_in.weight": (8, 8)})
    Path("my lora.toml").write_text(TOML)
    Path("ot.json").write_text(json.dumps(ONETRAINER))


def trials():
    return json.loads((RUN / "compare.json").read_text())


def seen(pattern="*"):
    return [json.loads(path.read_text()) for path in sorted(RUN.glob(f"{pattern}/seen.json"))]


def obey(output):
    """Run the command in the last line."""
    before, found, rest = output.splitlines()[-1].partition(own_command())
    assert found and not before
    assert main([word.strip('"') for word in shlex.split(rest, posix=sys.platform != "win32")]) == 0


def wait_until(holds):
    deadline = time.monotonic() + 60
    while not holds():
        assert time.monotonic() < deadline
        time.sleep(0.05)


def is_running(pid):
    if sys.platform == "win32":
        return f" {pid} " in subprocess.run(["tasklist"], capture_output=True, text=True, check=True).stdout
    try:
        os.kill(pid, 0)
        return sys.platform != "linux" or ") Z " not in Path(f"/proc/{pid}/stat").read_text()
    except OSError:
        return False


def test_a_sweep_widens_to_the_best_rate_and_ends_with_a_command_that_writes_it(capsys):
    assert main(["sweep", "my lora.toml", *SD, "--factor", "10"]) == 0
    said = capsys.readouterr()
    assert [(each["rate"], each["best_step"], each["seed"]) for each in trials()] == [
        (rate, 8, 7) for rate in (1e-4, 1e-3, 1e-2)
    ]
    assert {(*each["steps"], each["ended"]) for each in trials()} == {(*range(0, 20, 2), "patience")}
    assert Path(said.out.split("The best model is ")[1].splitlines()[0]).read_text() == "0.001"
    assert "Its lead over learning_rate=0.01 is within the noise." in said.out
    assert "About 2 min left in this run, and" in said.err
    assert "with the next 2, unless" in said.err
    assert Path("my lora.toml").read_text() == TOML
    for each in seen():
        config = each["config"]
        assert config["unet_lr"] == config["learning_rate"] == 2 * config["text_encoder_lr"]
        assert (each["attached"], each["cwd"]) == ({"sd-scripts": False}, str(Path.cwd()))
        assert Path(config["output_dir"]).parent == RUN.absolute()
        assert config.keys() & read_document(Path("my lora.toml")).data["saving"].keys() == {"output_dir", "seed"}
        assert (config["optimizer_type"], config["seed"], config["validation_seed"]) == ("AdamW", "7", 0)
    obey(said.out)
    rates = {"learning_rate": 1e-3, "unet_lr": 1e-3, "text_encoder_lr": 5e-4}
    assert read_document(Path("my lora.toml")).data["optimizer"] == {"optimizer_type": "AdamW", **rates}


def test_optimizers_are_compared_at_their_best_rates(capsys):
    swept_trainer.behave(Path("sd"), {"0.0001": "nan"})
    assert main(["compare", "my lora.toml", "lora-prodigy+d_coef=0.5", *SD, "--best-rate", "--most-rates", "1"]) == 0
    assert [(each["rate"], each["ended"]) for each in trials()] == [(1e-4, "diverged"), (0.5, "patience")]
    ran = seen("config-2*")[0]
    obey(capsys.readouterr().out)
    written = read_document(Path("my lora.toml")).data["optimizer"]
    assert {key: ran["config"][key] for key in written if key != "optimizer_args"}.items() <= written.items()
    assert written["optimizer_args"] == ran["config"]["optimizer_args"][:-3]
    assert (written["unet_lr"], written["text_encoder_lr"], ran["arguments"]["d_coef"]) == (1, 1, 0.5)


def test_runs_that_explode_or_hang_are_ended_and_failed_ones_are_run_again(monkeypatch, capsys):
    ticks = itertools.count(step=10)

    def clock():
        """It moves only while the second run hangs."""
        return next(ticks) if any(RUN.glob("*-0.001-*/*.scores.json")) and len(trials()) == 1 else 0

    monkeypatch.setattr(own_trainer, "time", SimpleNamespace(monotonic=clock))
    swept_trainer.behave(Path("sd"), {"0.001": "hang", "0.01": "explode"})
    assert main(["sweep", "my lora.toml", "lr=1e-4,1e-3,1e-2", *SD, "--most-rates", "3", "--hang-minutes", "1"]) == 1
    said = capsys.readouterr()
    assert [each["ended"] for each in trials()] == ["patience", "failed", "diverged"]
    assert "made no progress" in said.err
    assert "The best is my lora.toml at learning_rate=0.0001" in said.out
    wait_until(lambda: not any(is_running(pid) for each in seen() for pid in each["pids"]))
    swept_trainer.behave(Path("sd"), {"0.001": "other images"})
    assert main(["sweep", "resume=latest", "--hang-minutes", "5"]) == 2
    assert "held-out images differ" in capsys.readouterr().err


def test_a_trainer_that_fails_is_reported_with_the_end_of_its_log(capsys):
    swept_trainer.behave(Path("sd"), {"0.0001": "crash"})
    assert main(["sweep", "my lora.toml", *SD]) == 2
    error = capsys.readouterr().err.split("stepforge: error: ")[1]
    assert "exit status 1" in error
    assert ("steps: 4%" in error, "steps: 1%" in error) == (True, False)
    assert error.endswith("RuntimeError: The card is full.\n")


def test_a_killed_sweep_leaves_no_trainer_and_resumes_without_its_config_or_torch():
    swept_trainer.behave(Path("sd"), {"0.001": "hang"})
    assert main(["sweep", "my lora.toml", *SD, "--factor", "10", "--most-rates", "1"]) == 0
    start = "import sys; sys.modules.update(diffusers=None, matplotlib=None, torch=None); import stepforge.__main__"
    command = [sys.executable, "-c", start, "sweep"]
    with subprocess.Popen([*command, "resume=latest", "--most-rates", "3"]) as sweep:
        wait_until(lambda: sweep.poll() is not None or any(RUN.glob("*-0.001-*/*.scores.json")))
        sweep.kill()
    first, second = seen()
    assert len(second["pids"]) == 2
    wait_until(lambda: not any(map(is_running, second["pids"])))
    swept_trainer.behave(Path("sd"), {})
    Path("my lora.toml").unlink()
    done = subprocess.run([*command, "resume=run-001"], cwd="runs", capture_output=True, text=True, check=True)
    assert "learning_rate=0.001 --keep-ratios" in done.stdout
    assert ([each["rate"] for each in trials()], seen()[0]) == ([1e-4, 1e-3, 1e-2], first)


@pytest.mark.parametrize("hook", ["", "onetrainer:all"], ids=["unattached", "attached with --all"])
def test_onetrainer_runs_in_its_own_environment_with_its_own_optimizer(hook, capsys):
    """The environment has what stepforge needs, but not stepforge."""
    venv.create("ot/venv", symlinks=sys.platform != "win32")
    packages = next(Path("ot/venv").rglob("site-packages")).resolve()
    (packages / "mgds.py").touch()
    shutil.copy(typing_extensions.__file__, packages)
    for package in (filelock, yaml):
        shutil.copytree(Path(package.__file__).parent, packages / package.__name__)
    (packages / "sitecustomize.py").write_text(f"import stepforge_hook; stepforge_hook.attach({hook!r}); print('own')")
    Path("ot.json").write_text(json.dumps(ONETRAINER | {"optimizer": {"optimizer": "ADAMW_ADV"}}))
    before = sorted(Path("ot/venv").rglob("*.p[yt]*h"))
    assert main(["sweep", "ot.json", "--trainer", "ot", "--most-rates", "1", "--seeds", "2", "seed=3"]) == 0
    assert f"runs with {Path('ot/venv').resolve()}" in capsys.readouterr().err
    assert sorted(Path("ot/venv").rglob("*.p[yt]*h")) == before
    assert [path.read_text().split()[-3:] for path in sorted(RUN.glob("*/log.txt"))] == [
        ["own", "seed", seed] for seed in "34"
    ]
    for each in seen():
        config = each["config"]
        assert (each["attached"], each["cwd"]) == ({"onetrainer": bool(hook)}, str(Path("ot").resolve()))
        assert each["arguments"].get("use_stepforge") == (None if hook else "off")
        assert "mine" not in json.dumps(config)
        assert Path(config["cache_dir"]) == RUN.absolute() / "cache"
        assert not (config["continue_last_backup"] or config["clear_cache_before_training"])


SCRIPT = """#!/bin/sh
RATE=1e-3
cd sd
accelerate launch train_network.py --pretrained_model_name_or_path ../base --network_module networks.lora \\
  --train_data_dir ../images --learning_rate $RATE --output_dir mine --save_state \\
  --lr_warmup_steps 5 --optimizer_type AdamW
"""


def test_a_scripts_command_is_run_with_what_would_stop_it_cured(capsys):
    Path("train.sh").write_text(SCRIPT)
    assert main(["sweep", "train.sh", *SD, "--most-rates", "1"]) == 0
    said = capsys.readouterr().err
    assert "The copies therefore have: --lr_scheduler constant_with_warmup" in said
    assert "1 of the 5 images then leaves the training set" in said
    ((run,), folder) = seen(), Path("sd").resolve()
    assert (Path(run["cwd"]), run["config"]["lr_scheduler"]) == (folder, "constant_with_warmup")
    assert (run["config"]["validation_split"], run["config"]["validation_seed"]) == ("0.2", "0")
    assert ("save_state" in run["config"], Path("train.sh").read_text()) == (False, SCRIPT)


OTHERS = {
    "hidden.sh": SCRIPT.replace("../images", "$IMAGES"),
    "cards.sh": SCRIPT.replace("launch", "launch --multi_gpu"),
    "tune.sh": SCRIPT.replace("train_network", "train_db").replace("--network_module networks.lora", ""),
    "gui.json": json.dumps({"LoRA_type": "Standard", "optimizer": "AdamW", "learning_rate": 1e-4, "unet_lr": 1e-4}),
    "cloud.json": json.dumps(ONETRAINER | {"cloud": {"enabled": True}}),
    "unheld.json": json.dumps(ONETRAINER | {"concepts": ONETRAINER["concepts"][:1]}),
}


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["sweep", "hidden.sh", *SD], r"what $IMAGES holds"),
        (["sweep", "cards.sh", *SD], "runs on one card"),
        (["sweep", "tune.sh", *SD], "A sweep needs keep_best"),
        (["sweep", "gui.json", *SD], "Print training command"),
        (["sweep", "cloud.json", *OT], "trains in the cloud"),
        (["sweep", "unheld.json", *OT], "alidation"),
        (["sweep", "ot.json", *SD], "is not OneTrainer's folder"),
        (["sweep", "ot.json", "--trainer", "ot"], "with --python"),
        (["sweep", "ot.json", "steps=5", *OT], "steps is the built-in trainer's"),
        (["sweep", "ot.json", "keep_best=true", "keep_best_every=2", *OT], "--checks says how often"),
        (["compare", "ot.json", "keep_best=true", "keep_best_every=2,4", *OT], "--checks says how often"),
        (["sweep", "lora-adamw", *OT], "needs the file of that trainer's config"),
        (["sweep", "ot.json", *PYTHON], "--python goes with --trainer"),
    ],
)
def test_what_cannot_run_is_refused_before_any_folder_is_made(words, message, capsys):
    for name, text in OTHERS.items():
        Path(name).write_text(text)
    assert main(words) == 2
    assert message in capsys.readouterr().err
    assert not Path("runs").exists()
