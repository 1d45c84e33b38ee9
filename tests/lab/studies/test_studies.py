"""`stepforge sweep`, and `stepforge compare` with lists, searched rates and resuming."""

import json
import math
import re
import shutil
import signal
import sys
from pathlib import Path

import pytest
import torch
from diffusers import DDPMPipeline, DDPMScheduler, UNet2DModel

from released import FIXTURES
from stepforge import ConfigError, load_preset
from stepforge.cli import main
from stepforge.cli.configs import read_configs
from stepforge.lab.studies import compare
from stepforge.lab.studies.rate_search import Tried
from stepforge.lab.train import data
from stepforge.lab.train.session import Session
from stepforge.presets import read_preset

JOB = ["model=base", "steps=6", "batch_size=4", "compile=false", "--draws", "16", "--checks", "2"]
RUN = Path("runs/run-001")


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    blocks = dict(down_block_types=("DownBlock2D",), up_block_types=("UpBlock2D",), block_out_channels=(8,))
    torch.manual_seed(0)
    unet = UNet2DModel(4, 1, 1, layers_per_block=1, norm_num_groups=2, dropout=0.1, mid_block_type=None, **blocks)
    DDPMPipeline(unet, DDPMScheduler()).save_pretrained(folder := tmp_path_factory.mktemp("base"))
    return folder


@pytest.fixture
def images(base, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shutil.copytree(base, "base")
    pixels = torch.randint(256, (10, 1, 4, 4), dtype=torch.uint8, generator=torch.Generator().manual_seed(0))
    monkeypatch.setattr(data, "load_digits", lambda *_: data.Images(pixels))
    return pixels


@pytest.fixture
def job(images, monkeypatch):
    for name in ("save_plot", "save_rate_plot"):  # they take longer than these runs
        monkeypatch.setattr(compare, name, lambda *_: None)
    return JOB


def trials(run=RUN):
    return json.loads((run / "compare.json").read_text())


def searched(loss_at, start, first_loss=1.0):
    losses = {start: loss_at(start)}
    while len(losses) < 30 and (rate := Tried(losses, first_loss).next_rate(10)):
        losses[rate] = loss_at(rate)
    return Tried(losses, first_loss)


@pytest.mark.parametrize("start", [1e-12, 1e-5, 1e-3, 1e-2, 1e3])
def test_a_search_ends_between_two_worse_rates_from_any_start(start):
    """Far below the best, the loss is that of no training but for noise. Far above, the run diverges."""

    def loss_at(rate):
        distance = math.log10(rate / 1e-3)
        return (
            math.nan
            if distance > 2.5
            else 1 + 1e-5 * math.sin(9 * distance)
            if distance < -3
            else 0.5 + distance**2 / 20
        )

    tried = searched(loss_at, start)
    assert tried.best == 1e-3
    assert {1e-4, 1e-2} <= tried.losses.keys()
    assert len(tried.losses) <= abs(math.log10(start / 1e-3)) + 3


def test_a_search_ends_when_no_rate_helps():
    tried = searched(lambda rate: 1 + rate, 1.0)
    assert (tried.has_learnt, sorted(tried.losses)) == (False, [1e-3, 1e-2, 0.1, 1.0])


def test_a_sweep_widens_until_the_best_is_inside_and_saves_it(images, capsys):
    assert main(["sweep", "ADAMW", "lr=1e-5,1e-4", "weight_decay=0.5", *JOB, "--factor", "10"]) == 0
    losses = {trial["rate"]: float(trial["held_out_losses"][-1]) for trial in trials()}
    best = min(losses, key=losses.get)
    assert 1e-4 < best < max(losses)
    winner = read_preset(RUN / "best.json")
    assert (winner.optimizer.learning_rate, winner.optimizer.weight_decay) == (best, 0.5)
    said = capsys.readouterr()
    assert [float(line.split()[1]) for line in said.out.splitlines()[2:]] == sorted(losses)
    assert "Run 3, ADAMW at learning_rate=0.001, seed 0" in said.err
    assert {"compare.png", "rates.png", "compare.md"} <= {path.name for path in RUN.iterdir()}


def test_a_sweep_comes_down_from_rates_that_diverge_and_stops_them_early(job, monkeypatch):
    steps, real = [], Session.step

    def step(session):
        """A run at the first rate stays ten times worse than it began, which alone does not stop a run."""
        steps.append(rate := session.preset.optimizer.learning_rate)
        loss = real(session)
        session.losses[-1] *= 10 if rate == 0.02 else 1
        return loss

    monkeypatch.setattr(Session, "step", step)
    assert main(["sweep", "ADAMW", "lr=0.02,1e9", *job, "steps=22", "--most-rates", "3"]) == 0
    assert (steps.count(0.02), steps.count(1e9) < 4, steps.count(0.0067)) == (20, True, 22)
    assert load_preset(RUN / "best.json").learning_rate == 0.0067


@pytest.mark.parametrize("interruption", [KeyboardInterrupt, SystemExit], ids=["Ctrl-C", "killed"])
def test_an_interrupted_comparison_ends_as_an_unbroken_one(interruption, job, monkeypatch, capsys):
    command = ["compare", "SCHEDULE_FREE_ADAMW+lr=0.03", "PRODIGY+d0=0.01", *job, "save_every=2"]
    command += ["--best-rate", "--seeds", "2", "--most-rates", "2"]
    count, real = 0, Session.step

    def step(session):
        nonlocal count
        if (count := count + 1) == 9:
            signal.raise_signal(signal.SIGINT) if interruption is KeyboardInterrupt else sys.exit(130)
        return real(session)

    monkeypatch.setattr(Session, "step", step)
    try:
        assert main(command) == 130
    except SystemExit:
        assert interruption is SystemExit
    assert len(trials()) == 1
    monkeypatch.chdir("runs")
    assert main(["compare", "resume=latest", "output_dir=."]) == 0
    assert count == 6 * 6 + (interruption is SystemExit)  # only a step that was cut short is taken again
    monkeypatch.chdir("..")
    assert main(command) == 0
    resumed, unbroken = (
        [(each["name"], each["rate"], each["seed"], each["held_out_losses"]) for each in trials(Path(run))]
        for run in (RUN, "runs/run-002")
    )
    assert resumed == unbroken
    assert [seed for _, _, seed, _ in resumed] == [0, 0, 0, 0, 1, 1]
    assert (RUN / "best.json").read_text() == Path("runs/run-002/best.json").read_text()
    assert not (RUN / "unfinished.pt").exists()
    assert "at d_coef=3" in capsys.readouterr().err


def test_a_sweep_of_a_trainers_config_says_that_it_is_not_in_that_trainer(job, capsys):
    Path("lora.toml").write_text('optimizer_type = "AdamW"\nlearning_rate = 1e-3\n')
    assert main(["sweep", "lora.toml", *job, "steps=1", "--most-rates", "1"]) == 0
    assert re.search("built-in trainer, not on its model.*--trainer FOLDER", capsys.readouterr().err)


def test_a_finished_comparison_takes_more_seeds_but_no_other_change(job, images, capsys):
    assert main(["compare", "ADAMW", "lr=0,0.01", *job]) == 0
    assert load_preset(RUN / "best.json").learning_rate == 0.01
    (RUN / "best.json").write_text("edited")
    assert main(["compare", f"resume={RUN}", "--seeds", "2"]) == 0
    assert (len(trials()), (RUN / "best.json.bak").read_text()) == (4, "edited")
    assert main(["compare", f"resume={RUN}", "steps=9"]) == 2
    assert "leave out steps" in capsys.readouterr().err
    assert main(["compare", f"resume={RUN}", "--seeds", "1"]) == 2
    assert "can only be raised" in capsys.readouterr().err
    images += 1
    assert main(["compare", f"resume={RUN}", "--seeds", "3"]) == 2
    assert "images have changed" in capsys.readouterr().err
    for name in ("compare.json", "plan.json"):
        (RUN / name).write_text("[{")
        assert main(["sweep", "resume=latest"]) == 2
        assert f"{name}: it is damaged" in capsys.readouterr().err


def test_an_earlier_releases_sweep_opens_and_gives_the_same_results(job):
    saved = json.loads((FIXTURES / "sweep-1.json").read_text())
    RUN.mkdir(parents=True)
    for name in ("plan.json", "compare.json"):
        (RUN / name).write_text(json.dumps(saved[name]))
    assert main(["sweep", "resume=latest"]) == 0
    assert (trials(), (RUN / "compare.md").read_text()) == (saved["compare.json"], saved["compare.md"])
    assert load_preset(RUN / "best.json").learning_rate == saved["best.json"]["optimizer"]["learning_rate"]


def test_lists_multiply_and_texts_keep_their_commas():
    words = "ADAMW+lr=1e-3,1e-2 LION+lr=1e-4 lr=5,6 lora_rank=2,4 lora_targets=to_q,to_k wd_ban_list=[a,b]"
    presets, varied = read_configs(words.split())
    assert {name: (each.optimizer.learning_rate, each.train_settings.lora_rank) for name, each in presets.items()} == {
        **{f"ADAMW+lora_rank={rank}+lr={lr}": (float(lr), rank) for rank in (2, 4) for lr in ("1e-3", "1e-2")},
        **{f"LION+lora_rank={rank}+lr=1e-4": (1e-4, rank) for rank in (2, 4)},
    }
    assert varied == {"learning_rate", "lora_rank"}
    assert {(each.training["lora_targets"], *each.optimizer.wd_ban_list) for each in presets.values()} == {
        ("to_q,to_k", "a", "b")
    }
    with pytest.raises(ConfigError, match="has a point"):
        read_configs(["ADAMW", "lr=0,001"])


def test_listed_batch_sizes_are_judged_on_the_same_noise(job):
    assert main(["compare", "ADAMW", *job, "lr=0", "steps=1", "batch_size=1,3"]) == 0
    first, second = trials()
    assert first["held_out_losses"] == second["held_out_losses"] == [first["first_loss"]]


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("sweep ADAMW lr=0", "must be above 0"),
        ("sweep ADAFACTOR relative_step=true", "takes no rate"),
        ("sweep ADAMW beta1=0.8,0.9", "varies learning_rate alone"),
        ("sweep ADAMW --factor 1", "at least 1.2"),
        ("sweep resume=nowhere", "no plan.json"),
        ("compare ADAMW seed=1,2", "Use --seeds"),
        ("compare ADAMW lr=1e-3,1e-2 --best-rate", "one value to start from"),
        ("compare ADAMW LION --factor 2", "goes with --best-rate"),
        ("compare ADAMW lr=1e-3,", "not a list"),
        ("compare ADAMW LION keep_best=true", "ranked by their last weights"),
        ("sweep ADAMW patience=2", "ranked by their last weights"),
    ],
)
def test_what_cannot_run_is_refused_before_any_folder_is_made(words, message, job, capsys):
    assert main(words.split()) == 2
    assert message in capsys.readouterr().err
    assert not Path("runs").exists()
