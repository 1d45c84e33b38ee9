"""A default that changes is no edit: what release 0.1 saved goes on as it did there."""

import json
from pathlib import Path

import pytest
import torch
from diffusers import DDPMPipeline, DDPMScheduler, UNet2DModel

import stepforge
from earlier_runs import RUNS, Job
from released import FIXTURES
from stepforge import load_checkpoint, save_checkpoint
from stepforge.cli import main
from stepforge.lab.studies import compare
from stepforge.lab.train import pictures
from stepforge.wrappers import innermost
from support import gap, make_params, run, through_file

SAVED, FOLDERS = (load_checkpoint(FIXTURES / f"{name}-0.1.pt") for name in ("defaults", "folders"))
RUN = Path("runs/run-001")


def assert_as_released(name, params):
    """By tensor, as a bias that took another rate would hide behind the matrices."""
    saved, bound = SAVED[name], 0.1 if "muon" in name.casefold() or params[0].dtype is torch.bfloat16 else 1e-3
    for param, end, start in zip(params, saved["six steps on"], saved["weights"], strict=True):
        assert torch.equal(param, end) or gap([param], [end], [start]) < bound


@pytest.mark.parametrize(
    ("name", "load"), [*((name, {}) for name in RUNS), *((name, {"keep_settings": True}) for name in RUNS)], ids=str
)
def test_a_run_keeps_its_defaults_through_two_resumes(name, load):
    first = Job(name, SAVED[name], load)
    first.train(2)
    assert_as_released(name, Job(name, through_file(first.state()), load).train(4))


@pytest.mark.parametrize("name", [name for name in RUNS if "record" in SAVED[name]])
def test_a_rank_record_keeps_them_too(name):
    job = Job(name)
    for param, values in zip(job.params, SAVED[name]["weights"], strict=True):
        param.data = values.clone()
    job.optimizer.load_local_record(SAVED[name]["record"])
    job.optimizer.load_local_record(through_file(job.optimizer.local_record()))
    job.schedule.load_state_dict(SAVED[name]["schedule"])
    assert_as_released(name, job.train(6))


@pytest.mark.parametrize(
    ("name", "setting"), [("hosted ADAMW", "stochastic_rounding"), ("hosted SCHEDULE_FREE_ADAMW", "warmup_only")]
)
def test_the_user_is_told_how_to_switch_a_new_default_on_and_can(name, setting, caplog):
    kept = Job(name, SAVED[name])
    assert f"To switch it on, give {setting}=True." in caplog.text and "now apply" not in caplog.text
    switched = Job(name, through_file(kept.state()), **{setting: True})
    assert [job.optimizer.param_groups[0][setting] for job in (kept, switched)] == [False, True]


def test_a_rate_that_is_given_to_muons_adamw_later_acts():
    kept = Job("hosted MUON_ADV", SAVED["hosted MUON_ADV"])
    given = Job("hosted MUON_ADV", through_file(kept.state()), muon_adam_lr=5e-4)
    rates = [innermost(job.optimizer).param_groups[1]["initial_lr"] for job in (kept, given)]
    assert rates == pytest.approx([1e-6, 5e-4])


def test_a_preset_that_held_its_rate_still_does_under_a_scheduler_that_is_built_later():
    job = Job(name := "hosted lora-schedule-free", SAVED[name])
    step = job.schedule.last_epoch
    job.schedule = torch.optim.lr_scheduler.LambdaLR(job.optimizer, lambda step: 0.8**step, last_epoch=step - 1)
    assert_as_released(name, job.train(6))


@pytest.mark.parametrize("name", SAVED)
def test_a_new_optimizer_has_no_key_that_an_earlier_distributed_checkpoint_lacks(name):
    pairs = zip(Job(name).state()["optimizer"]["param_groups"], SAVED[name]["optimizer"]["param_groups"], strict=True)
    assert all(new.keys() <= old.keys() for new, old in pairs)


def test_nor_has_a_librarys_until_it_trains():
    optimizer = stepforge.Optimizer(params := make_params(), 0.0, optimizer="RADAM")
    run(optimizer, params, 1)  # as torch.distributed.checkpoint makes the state
    assert optimizer.state_dict()["param_groups"] == torch.optim.RAdam(params, 0.0).state_dict()["param_groups"]


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(pictures, "save_loss_plot", lambda *_: None)
    monkeypatch.setattr(compare, "save_plot", lambda *_: None)
    blocks = dict(down_block_types=("DownBlock2D",), up_block_types=("UpBlock2D",), block_out_channels=(8,))
    torch.manual_seed(0)
    unet = UNet2DModel(4, 1, 1, layers_per_block=1, norm_num_groups=2, mid_block_type=None, **blocks)
    DDPMPipeline(unet, DDPMScheduler()).save_pretrained("base")
    RUN.mkdir(parents=True)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:The trained weights come from the checkpoint")
@pytest.mark.parametrize("name", FOLDERS["runs"])
def test_a_run_folder_goes_on_as_it_did(name, folder):
    saved = FOLDERS["runs"][name]
    (RUN / "config.json").write_text(saved["config"])
    save_checkpoint(saved["checkpoint"], RUN / "checkpoint.pt")
    for steps in (5, 8):
        assert main(["train", f"resume={RUN}", f"steps={steps}"]) == 0
    assert load_checkpoint(RUN / "checkpoint.pt")["losses"] == pytest.approx(saved["losses"], rel=2e-3)


@pytest.mark.slow
def test_a_run_folder_that_gave_adamw_a_rate_can_have_it_follow_muons(folder):
    RUN.rmdir()
    assert main(["train", "MUON", "model=base", "steps=2", "samples=0", "muon_adam_lr=3e-4"]) == 0
    saved = load_checkpoint(RUN / "checkpoint.pt")
    del saved["adam_at_muons_rate"]
    save_checkpoint(saved | {"stepforge_format": 1}, RUN / "checkpoint.pt")
    assert main(["train", f"resume={RUN}", "steps=5", "muon_adam_lr=null"]) == 0
    muon, adamw = (group["lr"] for group in load_checkpoint(RUN / "checkpoint.pt")["optimizer"]["param_groups"])
    assert 0 < adamw < muon / 2


@pytest.mark.slow
def test_a_comparison_runs_its_other_trials_as_it_would_have(folder):
    (RUN / "plan.json").write_text(FOLDERS["study"]["plan"])
    (RUN / "compare.json").write_text("[]")
    assert main(["compare", f"resume={RUN}"]) == 0
    found, released = (json.loads(text) for text in ((RUN / "compare.json").read_text(), FOLDERS["study"]["trials"]))
    gains = [[trial["first_loss"] - trial["held_out_losses"][-1] for trial in trials] for trials in (found, released)]
    assert gains[0] == pytest.approx(gains[1], rel=0.02)
