"""`stepforge train` with the 8-bit and schedule-free entries, Automagic and an EMA."""

import json
from pathlib import Path

import pytest
import torch
from diffusers import DDPMPipeline, DDPMScheduler, UNet2DModel

from stepforge import load_checkpoint, registry, save_checkpoint
from stepforge.cli import main
from stepforge.lab.train import pictures
from stepforge.lab.train.session import Session
from stepforge.presets import read_preset
from support import assert_same, gap

pytestmark = pytest.mark.slow
RUN = Path("runs/run-001")
JOB = ["model=base", "batch_size=4", "samples=1", "sample_steps=1", "compile=false"]
RATES = {
    "LION_8BIT": ["learning_rate=2e-3"],
    "SCHEDULE_FREE_SGD": ["learning_rate=0.3"],
    "SCHEDULE_FREE_RADAM": ["learning_rate=0.02", "beta2=0.9"],
    "PRODIGY_PLUS_SCHEDULE_FREE": ["d0=1e-3", "learning_rate=1"],
    "AUTOMAGIC": ["learning_rate=5e-3", "max_lr=0.01", "lr_bump=1e-4"],
}
WITH_LIBRARY = [entry.name for entry in registry.entries() if entry.library]


@pytest.fixture(autouse=True)
def base(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    torch.manual_seed(0)
    blocks = dict(down_block_types=("DownBlock2D",), up_block_types=("UpBlock2D",), block_out_channels=(16,))
    unet = UNet2DModel(8, 1, 1, layers_per_block=1, norm_num_groups=4, **blocks)
    DDPMPipeline(unet, DDPMScheduler()).save_pretrained("base")


def train(name, *settings):
    rates = RATES.get(name, ["learning_rate=5e-3"])
    assert main(["train", f"optimizer={name}", *JOB, "no_schedule=true", *rates, *settings]) == 0


@pytest.mark.parametrize(
    ("name", "settings"),
    [*((name, []) for name in (*WITH_LIBRARY, "AUTOMAGIC")), ("ADAMW", ["ema_decay=0.9", "clip_grad_norm=1"])],
)
def test_it_learns_and_its_samples_and_model_have_the_averaged_weights(name, settings, monkeypatch):
    sampled_with = []
    monkeypatch.setattr(pictures, "save_sample_grid", lambda *_: None)
    monkeypatch.setattr(
        "stepforge.lab.train.diffusion.Diffusion.sample",
        lambda model, *_: sampled_with.append([weight.detach().clone() for weight in model.unet.parameters()]),
    )
    train(name, "steps=30", *settings)
    saved = load_checkpoint(RUN / "checkpoint.pt")
    assert sum(saved["losses"][-8:]) < 0.8 * sum(saved["losses"][:8])
    session = Session(read_preset(RUN / "config.json"))
    session.load_state_dict(saved)
    weights = list(session.model.unet.parameters())
    has_average = bool(settings) or registry.get(name).schedule_free
    assert all(map(torch.equal, weights, sampled_with[0])) is not has_average
    with session.evaluating():
        assert_same(weights, sampled_with[0])
        assert_same(weights, list(UNet2DModel.from_pretrained(RUN / "model" / "unet").parameters()))


@pytest.mark.parametrize("name", WITH_LIBRARY)
def test_a_run_that_the_library_began_goes_on_on_the_core(name):
    """The release built these entries from their libraries, and recorded no settings in a checkpoint."""
    small = ["min_8bit_size=256"] * name.endswith("8BIT")
    train(name, "steps=10", "use_library=true", *small)
    train(name, "steps=6", "use_library=true", *small)
    run = RUN.with_name("run-002")
    config, saved = json.loads((run / "config.json").read_text()), load_checkpoint(run / "checkpoint.pt")
    kept = {"optimizer", "extra", *registry.get(name).library.defaults}
    config["optimizer"] = {key: value for key, value in config["optimizer"].items() if key in kept}
    (run / "config.json").write_text(json.dumps(config))
    save_checkpoint({key: value for key, value in saved.items() if key != "settings"}, run / "checkpoint.pt")
    assert main(["train", f"resume={run}", "steps=10"]) == 0
    resumed, unbroken = (load_checkpoint(each / "checkpoint.pt") for each in (run, RUN))
    assert "stepforge_algorithm" in resumed["optimizer"]["param_groups"][0]
    ends = (list(each["weights"].values()) for each in (resumed, unbroken, saved))
    assert gap(*ends) < (0.25 if small else 0.02)


def test_two_kinds_of_clipping_are_refused(capsys):
    assert main(["train", *JOB, "clip_grad_norm=1", "max_grad_norm=1"]) != 0
    assert "would both clip" in capsys.readouterr().err
