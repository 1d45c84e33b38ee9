"""`stepforge convert` on each trainer's saved state, as files and folders."""

from argparse import Namespace
from fractions import Fraction
from pathlib import Path

import numpy
import pytest
import torch
from bitsandbytes.optim import AdamW8bit

import stepforge
from full_disk import files_limited_to
from going_back import files_in
from stepforge import load_checkpoint
from stepforge.cli import main
from stepforge.plugins.leaving.finding import is_our_state, optimizer_states
from support import gap, make_params, quietly, run


def state_of(entry="LION"):
    params = make_params()
    run(optimizer := quietly(stepforge.Optimizer, params, 1e-3, optimizer=entry, compile=False), params, 2)
    return optimizer.state_dict()


def write(folder, files):
    for name, content in files.items():
        (path := folder / name).parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content) if isinstance(content, bytes) else torch.save(content, path)


def convert(*arguments):
    return main(["convert", *map(str, arguments)])


def accelerates(name, **more):
    files = {"optimizer.bin": state_of(), "scheduler.bin": {"last_epoch": 2}, "random_states_0.pkl": b"noise", **more}
    return {f"{name}/{file}": content for file, content in files.items()}


def pipes():
    step = {"mp_rank_00_model_states.pt": {"optimizer": {0: state_of(), 1: state_of()}, "names": {"a"}}}
    step |= {"mp_rank_01_model_states.pt": {"optimizer": state_of()}, "layer_00-model_states.pt": b"weights"}
    step |= {"mp_rank_02_model_states.pt": {"optimizer": {}}}  # a stage that trains nothing
    files = {f"run/global_step{number}/{name}": each for number in (2, 4) for name, each in step.items()}
    return files | {"run/latest": b"global_step4", "run/job.toml": b"", "run/epoch1/adapter.safetensors": b"saved"}


AI_TOOLKIT = {"config.yaml": b"training_folder: output", "job.safetensors": b"weights"}
PIPES_COPY = {"latest", "job.toml", *(f"global_step4/mp_rank_0{rank}_model_states.pt" for rank in range(3))}
# The files, what the user may name, and the copy.
LAYOUTS = {
    "file": (lambda: {"a.b.pt": {"model": {}, "opt": state_of()}}, ["a.b.pt"], "a.b-stock.pt"),
    "like OneTrainer's": (
        lambda: {"optimizer/optimizer.pt": state_of()},
        ["optimizer/optimizer.pt"],
        "optimizer/optimizer-stock.pt",
    ),
    "kohya": (
        lambda: accelerates("v1.5-state", **{"optimizer_1.bin": state_of()}),
        ["v1.5-state", "v1.5-state/optimizer.bin"],
        "v1.5-state-stock",
    ),
    "diffusers": (lambda: accelerates("checkpoint-500"), ["checkpoint-500"], "stock-500"),
    "numbered file": (lambda: {"checkpoint-10.pt": state_of()}, ["checkpoint-10.pt"], "checkpoint-10-stock.pt"),
    "accelerate": (lambda: accelerates("checkpoints/checkpoint_1"), ["checkpoints/checkpoint_1"], "checkpoint_1-stock"),
    "trainer": (
        lambda: {"checkpoint-8/optimizer.pt": state_of(), "checkpoint-8/trainer_state.json": b"{}"},
        ["checkpoint-8", "checkpoint-8/optimizer.pt"],
        "stock-8",
    ),
    "lightning": (lambda: {"last.ckpt": {"optimizer_states": [state_of()]}}, ["last.ckpt"], "stock-last.ckpt"),
    "ai-toolkit": (lambda: {"optimizer.pt": state_of(), **AI_TOOLKIT}, [".", "optimizer.pt"], "optimizer-stock.pt"),
    "diffusion-pipe": (pipes, ["run", "run/global_step4", "run/global_step4/mp_rank_01_model_states.pt"], "run-stock"),
}


@pytest.mark.parametrize(("layout", "named"), [(name, each) for name, row in LAYOUTS.items() for each in row[1]])
def test_the_copy_has_only_converted_state_and_the_original_stays(layout, named, tmp_path, monkeypatch, capsys):
    files, names, copy = LAYOUTS[layout]
    write(folder := tmp_path / "mes modèles [模型] {copy}", files())
    before = files_in(folder)
    monkeypatch.chdir(folder)
    assert convert(named) == 0
    said = capsys.readouterr().out
    assert f"Wrote {folder / copy}." in said and "It is for lion_pytorch.Lion. If the trainer builds another" in said
    after = files_in(folder)
    new = {name: after.pop(name) for name in after.keys() - before.keys()}
    assert after == before and all(Path(name).is_relative_to(copy) for name in new)
    changed = [name for name in new if new[name] not in before.values()]
    states = [each for name in changed for each in optimizer_states(load_checkpoint(folder / name))]
    assert len(states) == {"kohya": 2, "diffusion-pipe": 3}.get(layout, 1) and not any(map(is_our_state, states))
    if layout == "diffusion-pipe":
        assert files_in(folder / copy).keys() == {*PIPES_COPY, "global_step4/layer_00-model_states.pt"}
    elif (folder / copy).is_dir():
        assert files_in(folder / copy).keys() == files_in(folder / names[0]).keys()
    assert convert(named) == 2 and "exists" in capsys.readouterr().err
    assert convert(copy, "--output", tmp_path / "again") == 2 and "needs no converting" in capsys.readouterr().err
    assert files_in(folder) == before | new and list(tmp_path.iterdir()) == [folder]


@pytest.mark.parametrize("mode", ["eval", "train"])
def test_it_says_when_train_must_follow_the_load(mode, tmp_path, capsys):
    run(optimizer := stepforge.AdamWScheduleFree(params := make_params(), compiled_optimizer=False), params, 2)
    getattr(optimizer, mode)()
    write(tmp_path, {"optimizer.bin": optimizer.state_dict()})
    assert convert(tmp_path / "optimizer.bin") == 0
    assert ("train() must be called" in capsys.readouterr().out) == (mode == "eval")


def test_a_scripts_arguments_and_random_state_come_along(tmp_path):
    beside = {"args": Namespace(folder=Path("a"), rate=numpy.float32(0.5)), "random": numpy.random.get_state()}
    write(tmp_path, {"own.pt": {"optimizer": state_of(), **beside}})
    assert convert(tmp_path / "own.pt") == 0
    copy = torch.load(tmp_path / "own-stock.pt", weights_only=False)
    assert copy["args"] == beside["args"] and (copy["random"][1] == beside["random"][1]).all()


def test_an_earlier_checkpoint_of_diffusion_pipes_becomes_the_copys_latest(tmp_path):
    write(tmp_path, pipes())
    assert convert(tmp_path / "run/global_step2") == 0
    assert (tmp_path / "run-stock/latest").read_text() == "global_step2"
    assert sorted(each.name for each in (tmp_path / "run-stock").iterdir()) == ["global_step2", "job.toml", "latest"]


def test_the_class_follows_the_folders_trainer_or_the_flag(tmp_path, capsys):
    stock = torch.optim.SGD(make_params(), 0.1).state_dict()
    write(tmp_path, accelerates("checkpoint-3", **{"training_state.json": b"{}", "optimizer_1.bin": stock}))
    folder = tmp_path / "checkpoint-3"
    assert convert(folder) == 0 and "for optimi.Lion" in capsys.readouterr().out
    assert files_in(tmp_path / "stock-3")["optimizer_1.bin"] == files_in(folder)["optimizer_1.bin"]
    alone = [folder / "optimizer.bin", "--output", tmp_path / "new/one.bin", "--for"]
    assert convert(*alone, "bitsandbytes.Lion") == 2 and "bitsandbytes.optim.Lion" in capsys.readouterr().err
    assert convert(*alone, "bitsandbytes.optim.Lion") == 0 and "another class" not in capsys.readouterr().out
    assert "state1" in load_checkpoint(tmp_path / "new/one.bin")["state"][0]


@pytest.mark.parametrize(
    ("files", "arguments", "said"),
    [
        (dict, "nothing", "does not exist"),
        (lambda: accelerates("out/a-state"), "out", "The newest in it is"),
        (lambda: accelerates("state"), "state --output state/copy", "lies inside"),
        (lambda: accelerates("checkpoint-3"), "checkpoint-3 --output checkpoint-3-stock", "might delete"),
        (pipes, "run --output zz", "orders its backups by name"),
        (lambda: accelerates("state", **{"optimizer_1.bin": b""}), "state", "optimizer_1.bin is truncated, damaged"),
        (lambda: accelerates("state", **{"optimizer_1.bin": state_of("SOAP")}), "state", "optimizer_1.bin: It is from"),
        (lambda: {"lora.safetensors": b"\x02\0\0\0\0\0\0\0{}"}, "lora.safetensors", "is a model"),
        (lambda: {"model.pt": {"weight": torch.ones(2)}}, "model.pt", "holds no optimizer's state"),
        (lambda: {"a.ckpt": {"optimizer_states": [state_of()], "share": Fraction(1)}}, "a.ckpt", "holds fractions.Fr"),
        (lambda: accelerates("checkpoints/checkpoint_1"), "checkpoints/checkpoint_1 --output checkpoints/a", "delete"),
        (lambda: {"checkpoint-3/optimizer_0/__0_0.distcp": b""}, "checkpoint-3", "shards"),
        (lambda: {"state/pytorch_model/zero_pp_rank_0_mp_rank_00_optim_states.pt": b""}, "state", "shards"),
    ],
)
def test_a_refusal_names_the_cause_and_writes_nothing(files, arguments, said, tmp_path, monkeypatch, capsys):
    write(tmp_path, files())
    before = sorted(tmp_path.rglob("*"))
    monkeypatch.chdir(tmp_path)
    assert convert(*arguments.split()) == 2 and said in capsys.readouterr().err
    assert sorted(tmp_path.rglob("*")) == before


def test_a_flipped_bit_or_a_cut_is_noticed(tmp_path, capsys):
    torch.save(state_of(), path := tmp_path / "optimizer.bin")
    whole, weights = path.read_bytes(), load_checkpoint(path)["state"][0]["exp_avg"].numpy().tobytes()
    for content in (whole[: len(whole) // 2], whole.replace(weights, bytes([weights[0] ^ 1]) + weights[1:])):
        path.write_bytes(content)
        assert convert(path) == 2 and "truncated, damaged" in capsys.readouterr().err


@pytest.mark.parametrize(("room", "named"), [(1000, "state-stock"), (100_000, "model.safetensors could not be copied")])
def test_a_full_disk_leaves_nothing_behind(room, named, tmp_path, capsys):
    write(tmp_path, accelerates("state", **{"model.safetensors": bytes(200_000)}))
    with files_limited_to(room):
        assert convert(tmp_path / "state") == 2
    said = capsys.readouterr().err
    assert named in said and "File too large" in said and "partial" not in said
    assert list(tmp_path.iterdir()) == [tmp_path / "state"]


@pytest.mark.slow
def test_lightning_continues_from_the_copy(tmp_path):
    lightning = pytest.importorskip("lightning")

    class Model(lightning.LightningModule):
        def __init__(self, build):
            super().__init__()
            torch.manual_seed(0)
            self.layer, self.build = torch.nn.Linear(80, 64), build

        def training_step(self, batch):
            return (self.layer(batch) - 1).square().mean()

        def configure_optimizers(self):
            optimizer = self.build(self.parameters(), 1e-3)
            return [optimizer], [torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.7)]

    def fit(build, epochs, resumed=None):
        quiet = dict(logger=False, enable_checkpointing=False, enable_progress_bar=False, enable_model_summary=False)
        trainer, model = lightning.Trainer(max_epochs=epochs, accelerator="cpu", **quiet), Model(build)
        quietly(trainer.fit, model, torch.utils.data.DataLoader(torch.randn(12, 80), 4), ckpt_path=resumed)
        trainer.save_checkpoint(tmp_path / f"{epochs}.ckpt")
        return list(model.parameters())

    def ours(params, rate):
        return stepforge.Optimizer(params, rate, optimizer="ADAMW_8BIT")

    middle, whole = fit(ours, 2), fit(ours, 4)
    assert convert(tmp_path / "2.ckpt") == 0
    assert gap(fit(AdamW8bit, 4, tmp_path / "stock-2.ckpt"), whole, middle) < 0.1
