"""No run of the built-in trainer is lost, replaced unasked, or continued with other settings than it reports."""

import json
import math
import pickle
import shutil
import signal
from pathlib import Path

import pytest
import torch
from diffusers import DDPMPipeline, DDPMScheduler, UNet2DModel

from full_disk import files_limited_to
from library_entries import LIBRARIES, installed, starting
from stepforge import OptimizerConfig, StepforgeError, create_optimizer, load_checkpoint, save_checkpoint
from stepforge.cli import main
from stepforge.errors import DivergedError
from stepforge.lab.studies import compare
from stepforge.lab.train import data, diffusion, pictures, ranks, resuming, trial
from stepforge.lab.train.session import Session
from stepforge.presets import Preset, read_preset, write_preset
from support import assert_same, clones, make_params, quietly, run, through_file

JOB = ["model=base", "steps=2", "batch_size=2", "samples=0", "sample_steps=1", "no_schedule=true", "compile=false"]
RUN = Path("runs/run-001")
RESUME = ["train", f"resume={RUN}"]


@pytest.fixture(scope="module")
def template(tmp_path_factory):
    """A very small model, and a finished run of two steps."""
    folder = tmp_path_factory.mktemp("template")
    blocks = dict(down_block_types=("DownBlock2D",), up_block_types=("UpBlock2D",), block_out_channels=(8,))
    torch.manual_seed(0)
    unet = UNet2DModel(4, 1, 1, layers_per_block=1, norm_num_groups=2, dropout=0.1, mid_block_type=None, **blocks)
    DDPMPipeline(unet, DDPMScheduler()).save_pretrained(folder / "base")
    images = data.Images(torch.randint(256, (10, 1, 4, 4), dtype=torch.uint8))
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder)
        patch.setattr(data, "load_digits", lambda *_: images)
        patch.setattr(pictures, "save_loss_plot", lambda *_: None)  # it takes longer than these runs
        assert main(["train", "ADAMW", *JOB, "samples=1"]) == 0
        yield folder


@pytest.fixture(autouse=True)
def working_directory(template, tmp_path, monkeypatch):
    shutil.copytree(template, tmp_path, dirs_exist_ok=True)
    monkeypatch.chdir(tmp_path)


def files(folder=RUN):
    return {path.relative_to(folder): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def saved(number=1):
    return load_checkpoint(f"runs/run-00{number}/checkpoint.pt")


def last_line(capsys):
    return capsys.readouterr().err.splitlines()[-1]


def after_step(monkeypatch, number, action):
    real = Session.step

    def step(session):
        loss = real(session)
        if session.steps_done == number:
            action(session)
        return loss

    monkeypatch.setattr(Session, "step", step)


@pytest.mark.parametrize(
    "overrides",
    [
        ["lr=1e4", "steps=6", "save_every=1"],
        ["lr=1e4", "steps=3"],  # the only step's own loss is good
        ["lr=3", "steps=3"],  # the loss stays finite
        ["lr=1e30", "steps=6", "on_nonfinite=raise"],
    ],
)
def test_a_resumed_run_that_diverges_changes_nothing(overrides, capsys):
    before = files()
    assert main([*RESUME, *overrides]) == 2
    assert "has its checkpoint of step 2" in last_line(capsys)
    assert files() == before


def spoil_state(session):
    next(iter(session.optimizer.state.values()))["exp_avg_sq"].fill_(math.inf)


def spoil_unused_weight(session):
    session.model.unet.register_parameter("unused", torch.nn.Parameter(torch.tensor(math.nan)))


def blow_up(session):
    session.model.unet.conv_out.bias.data.fill_(1e3)


@pytest.mark.parametrize(
    "spoil",
    [spoil_state, spoil_unused_weight, blow_up, lambda session: session.optimizer.param_groups[0].update(d=math.nan)],
)
def test_a_periodic_save_keeps_the_good_checkpoint(spoil, monkeypatch, capsys):
    after_step(monkeypatch, 2, spoil)
    assert main(["train", "RADAM", *JOB, "steps=4", "save_every=1"]) == 2
    assert "diverged" in last_line(capsys)
    assert len(saved(2)["losses"]) == 1
    assert not Path("runs/run-002/model").exists()


def test_a_spike_is_not_saved_and_the_run_may_recover(monkeypatch, capsys):
    after_step(monkeypatch, 1, lambda session: session.model.unet.conv_out.bias.data.add_(8))
    after_step(monkeypatch, 2, lambda session: session.model.unet.conv_out.bias.data.sub_(8))
    assert main(["train", "ADAMW", *JOB, "steps=3", "save_every=1"]) == 0
    assert "step 1 is not saved" in capsys.readouterr().err
    assert saved(2)["losses"][1] > 30


def test_compare_marks_only_the_config_that_diverged(capsys, monkeypatch):
    assert main(["compare", "SGD+lr=1e30", "ADAMW", *JOB, "--draws", "2"]) == 0
    assert ["diverged" in line for line in capsys.readouterr().out.splitlines()[2:]] == [True, False]
    monkeypatch.setattr(compare, "save_plot", lambda *_: None)
    assert main(["compare", "SGD", "ADAMW", *JOB, "steps=1", "lr=1e30", "--draws", "2"]) == 2


@pytest.mark.parametrize("steps", [1, 3])
def test_the_panels_trial_fails_when_it_diverges(steps):
    write_preset(read_preset("quickstart", [*JOB, "lr=1e30", f"steps={steps}"]), "trial.json")
    with pytest.raises(DivergedError):
        quietly(trial.run, Path("trial.json"))


@pytest.mark.parametrize(
    ("newest", "message"), [("config.json", "no checkpoint"), ("", "no checkpoint"), ("compare.json", "a comparison")]
)
def test_latest_never_falls_back_on_a_finished_run(newest, message, capsys):
    before = files()
    Path("runs/run-002").mkdir()
    Path("runs/run-002", newest).touch()
    assert main(["train", "resume=latest", "steps=4"]) == 2
    assert message in last_line(capsys)
    assert files() == before


def test_an_extended_run_sets_its_results_aside_and_continues_past_a_comparison(monkeypatch):
    model = files(RUN / "model")
    after_step(monkeypatch, 3, lambda _: signal.raise_signal(signal.SIGINT))
    assert main([*RESUME, "steps=4"]) == 130
    assert {path.name for path in RUN.iterdir()} - {".lock"} == {
        "checkpoint.pt",
        "config.json",
        "model.bak",
        "samples.png.bak",
    }
    Path("runs/run-002").mkdir()
    Path("runs/run-002/compare.json").touch()
    assert main(["train", "resume=latest"]) == 0
    assert files(RUN / "model.bak") == model
    assert_same(dict(UNet2DModel.from_pretrained(RUN / "model/unet").state_dict()), saved()["weights"])


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["lr=0.001"], "learning_rate would have no effect"),
        (["steps=4", "optimizer=SGD"], "is a run of ADAMW"),
        (["steps=4", "wd_ban_list=[bias]"], "wd_ban_list cannot change"),
        (["steps=1"], "already taken 2"),
        (["steps=4", "output_dir=elsewhere"], "cannot move it"),
        (["steps=4", "lora_rank=2", "lora_targets=conv1"], "another model or LoRA"),
        (["steps=4", f"resume={RUN}/older.pt"], "give it that name"),
    ],
)
def test_a_refused_resume_changes_nothing(overrides, message, capsys):
    shutil.copy(RUN / "checkpoint.pt", RUN / "older.pt")
    before = files()
    assert main([*RESUME, *overrides]) == 2
    assert message in last_line(capsys)
    assert files() == before


def test_a_finished_run_gets_only_what_it_lacks_or_is_asked_for():
    (RUN / "model/model_index.json").write_text("the user's own")
    before = files()
    assert main(RESUME) == 0
    assert files() == before
    assert main([*RESUME, "samples=2"]) == 0
    assert {str(name) for name, content in files().items() if content != before[name]} == {"samples.png", "config.json"}


def test_a_base_model_may_move():
    assert main(["train", "ADAMW", *JOB]) == 0
    Path("base").rename("moved")
    assert main(["train", "resume=latest", "model=moved", "samples=1"]) == 0
    assert Path("runs/run-002/samples.png").exists()


def test_a_checkpoint_without_a_record_of_its_settings_resumes(capsys):
    save_checkpoint({key: value for key, value in saved().items() if key != "settings"}, RUN / "checkpoint.pt")
    assert main([*RESUME, "steps=3", "beta1=0.5"]) == 0
    assert "From step 3: beta1 0.9 -> 0.5, steps 2 -> 3." in capsys.readouterr().err


@pytest.mark.parametrize(
    ("before", "after", "fixed"),
    [
        (("CAME", {}), ("CAME_8BIT", {}), "optimizer"),
        (("ADAMW", dict(lora_rank=2)), ("ADAMW", dict(lora_rank=2, seed=1)), "seed"),
    ],
)
def test_a_change_that_would_make_it_another_run_is_refused(before, after, fixed):
    earlier, now = (Preset(OptimizerConfig(name), training) for name, training in (before, after))
    with pytest.raises(StepforgeError, match=f"{fixed} cannot change"):
        resuming.check_changes(resuming.settings_of(earlier), now, steps_done=1)


def test_an_earlier_releases_run_goes_on_without_a_setting_that_never_acted(capsys):
    pytest.importorskip("bitsandbytes")
    assert main(["train", "RMSPROP", *JOB]) == 0
    folder = Path("runs/run-002")
    save_checkpoint({key: value for key, value in saved(2).items() if key != "settings"}, folder / "checkpoint.pt")
    write_preset(read_preset(folder / "config.json", ["momentum=0.9", "min_8bit_size=9"]), folder / "config.json")
    assert main(["train", "resume=latest", "steps=3"]) == 0
    assert "never acted on momentum or min_8bit_size" in capsys.readouterr().err
    assert main(["train", "resume=latest", "steps=4"]) == 0


def test_a_full_disk_is_one_line_and_changes_nothing(capsys):
    before = files()
    with files_limited_to(20_000):
        status = main([*RESUME, "steps=3", "lr=0.001"])
    assert status == 2
    assert last_line(capsys) == (
        f"stepforge: error: Saving failed. {RUN / 'checkpoint.pt'}: File too large. {RUN} has its checkpoint of step 2."
    )
    assert files() == before


def test_a_checkpoint_that_another_program_holds_open_changes_nothing(monkeypatch):
    def replace(source, target, real=Path.replace):
        if target.name == "checkpoint.pt":
            raise PermissionError(13, "Access is denied", str(source))
        return real(source, target)

    before = files()
    monkeypatch.setattr(Path, "replace", replace)
    assert main([*RESUME, "steps=3", "lr=0.001"]) == 2
    assert files() == before


@pytest.mark.parametrize("lora", [[], ["lora_rank=8", "lora_targets=conv1,conv2"]])
def test_a_model_that_does_not_fit_on_the_disk_is_written_by_a_resume(lora, monkeypatch, capsys):
    def save(model, folder, real=diffusion.Diffusion.save):
        with files_limited_to(8000):
            real(model, folder)

    with monkeypatch.context() as patch:
        patch.setattr(diffusion.Diffusion, "save", save)
        assert main(["train", "ADAMW", *JOB, *lora]) == 2
    assert "cannot be written" in last_line(capsys)
    assert {path.name for path in Path("runs/run-002").iterdir()} - {".lock"} == {"checkpoint.pt", "config.json"}
    assert main(["train", "resume=latest"]) == 0
    assert list(Path("runs/run-002").rglob("*.safetensors"))


def test_a_librarys_override_is_used_and_recorded():
    assert main(["train", "SGD", *JOB]) == main(["train", "resume=latest", "steps=3", "momentum=0.9"]) == 0
    optimizer, config = saved(2)["optimizer"], json.loads(Path("runs/run-002/config.json").read_text())
    assert optimizer["param_groups"][0]["momentum"] == config["optimizer"]["momentum"] == 0.9
    assert "momentum_buffer" in optimizer["state"][0]


def test_a_new_momentum_leaves_a_schedule_free_average_where_it_was():
    configs = (OptimizerConfig("SCHEDULE_FREE_ADAMW", learning_rate=0.1, beta1=beta) for beta in (0.9, 0.5))
    first, second = (Session(Preset(config, {"model": "base"})) for config in configs)
    for _ in range(3):
        first.step()
    second.load_state_dict(through_file(first.state_dict()))
    assert second.optimizer.param_groups[0]["betas"][0] == 0.5
    with first.evaluating(), second.evaluating():
        torch.testing.assert_close(second.model.trained_weights(), first.model.trained_weights())


@pytest.mark.filterwarnings("ignore:At a rate of")
def test_a_librarys_fp32_state_beside_bf16_weights_resumes_exactly():
    config = OptimizerConfig("NADAM", learning_rate=0.01)
    first, second = (Session(Preset(config, {"model": "base", "precision": "bf16"})) for _ in "ab")
    first.step()
    second.load_state_dict(through_file(first.state_dict()))
    assert_same(second.state_dict(), first.state_dict())


@pytest.mark.parametrize("entry", LIBRARIES, ids=lambda each: each.name)
def test_every_library_takes_new_settings_and_keeps_its_progress(entry):
    """The reference never stops. It has the groups' values of a new optimizer written into its own."""
    installed(entry)
    old = starting(entry)
    new = {"weight_decay": 0.3, "beta1": 0.6, "momentum": 0.6, "etas": [0.4, 1.3]}
    new = old | {key: value for key, value in new.items() if key in entry.defaults and key not in entry.ignored}
    old, new = (OptimizerConfig.from_dict({"optimizer": entry.name, **each}) for each in (old, new))
    params = make_params([(6, 4)])
    unbroken = create_optimizer(params, old)
    getattr(unbroken, "train", lambda: None)()
    copies = clones(run(unbroken, params, 3))
    resumed = create_optimizer(copies, new)
    was, now = create_optimizer(clones(params), old).param_groups[0], dict(resumed.param_groups[0])
    changes = {key: now[key] for key in now if key != "params" and now[key] != was[key]}
    assert changes
    (edits,) = resuming.load_optimizer(resumed, through_file(unbroken.state_dict()), new)
    assert edits == changes
    resumed.param_groups[0].update(edits)
    unbroken.param_groups[0].update(changes)
    assert_same(run(resumed, copies, 4, start=3), run(unbroken, params, 4, start=3))


@pytest.mark.parametrize(
    ("name", "old", "new"),
    [
        ("RADAM", {}, {"optimizer": "ADAMAX"}),
        ("RADAM", {}, {"optimizer": "ADAM"}),
        ("ADAMW", {}, {"optimizer": "SGD"}),
        ("PRODIGY", {}, {"d0": 1e-3}),
        ("DADAPT_ADAM", {}, {"d0": 1e-3}),
        ("RPROP", {}, {"learning_rate": 0.01}),
        ("AUTOMAGIC", {}, {"learning_rate": 1e-4}),
        ("AIDA", {}, {"ams_bound": True}),
        ("ADAMW_8BIT", {"use_library": True}, {"min_8bit_size": 16, "use_library": True}),
        ("LAMB", {"max_unorm": 0}, {"max_unorm": 1}),
        ("PRODIGY_PLUS_SCHEDULE_FREE", {"use_library": True}, {"factored": False, "use_library": True}),
        ("SGD", {"lookahead": True}, {"lookahead": False}),
    ],
)
def test_a_change_that_the_state_cannot_follow_is_refused(name, old, new):
    old, changed = (Preset(OptimizerConfig.from_dict({"optimizer": name, **each})) for each in (old, new))
    with pytest.raises(StepforgeError, match=f"{next(iter(new))} cannot change"):
        resuming.check_changes(resuming.settings_of(old), changed, steps_done=1)


def test_the_leaders_error_reaches_every_rank(monkeypatch):
    sent = []

    def broadcast(box):
        sent.append(pickle.dumps(box[0]))
        box[0] = pickle.loads(sent[0])

    monkeypatch.setattr(ranks.dist, "broadcast_object_list", broadcast)
    for rank in range(2):
        with pytest.raises(FileNotFoundError, match="absent"):
            ranks.Ranks(torch.device("cpu"), rank, 2).on_leader(Path("absent").read_text)
    assert len(sent) == 2


@pytest.mark.parametrize(("has_nccl", "backend"), [(True, "nccl"), (False, "gloo")])
def test_cuda_ranks_use_gloo_where_torch_has_no_nccl(has_nccl, backend, monkeypatch):
    chosen = []
    monkeypatch.setenv("WORLD_SIZE", "2")
    monkeypatch.setenv("LOCAL_RANK", "0")
    monkeypatch.setattr(ranks, "choose_device", torch.device)
    monkeypatch.setattr(torch.cuda, "set_device", lambda _: None)
    monkeypatch.setattr(ranks.dist, "is_nccl_available", lambda: has_nccl)
    monkeypatch.setattr(ranks.dist, "init_process_group", chosen.append)
    monkeypatch.setattr(ranks.dist, "get_rank", lambda: 0)
    monkeypatch.setattr(ranks.dist, "destroy_process_group", lambda: None)
    with ranks.join_ranks("cuda"):
        assert chosen == [backend]
