"""Runs that begin under `attach --all` in the real trainers, and go on without stepforge after `stepforge convert`.

The files that this one takes its helpers from name the variables for the checkouts.
"""

import shlex
import shutil

import pytest
from other_trainers import AiToolkit, DiffusionPipe, SimpleTuner
from test_kohya_checkouts import ADAFACTOR, EACH_EPOCH, FUSED, last_of_two, train, trainers  # noqa: F401
from test_other_checkouts import EIGHT_BIT, FSDP2, RELEASE, opened, table, trainer  # noqa: F401

import stepforge
from going_back import bound, files_in
from stepforge.cli import main
from support import clones, gap

# ruff: noqa: F811  # fixtures are imported
pytestmark = pytest.mark.slow
SMALL_8BIT = "--optimizer_args min_8bit_size=256"


def paste_command_from(log):
    (line, *_) = (line for line in log.splitlines() if " -m stepforge convert " in line)
    words = shlex.split(line)
    assert main(words[words.index("convert") :]) == 0


KOHYAS = [
    ("train_network", "AdamW8bit", f"--optimizer_type AdamW8bit {SMALL_8BIT}"),
    ("train_network", "Adafactor", ADAFACTOR),
    ("train_network", "Lion8bit", f"--optimizer_type Lion8bit {SMALL_8BIT}"),
    ("train_network", "AdamWScheduleFree", "--optimizer_type AdamWScheduleFree"),
    ("zimage_train_network", "AdamW8bit", f"--optimizer_type AdamW8bit {SMALL_8BIT}"),
    ("zimage_train", "fused Adafactor", f"{FUSED} {ADAFACTOR}"),
]


@pytest.mark.parametrize(("script", "name", "flags"), KOHYAS, ids=[f"{row[0]}-{row[1]}" for row in KOHYAS])
def test_kohyas_run_stops_with_the_cure_and_then_goes_on_without_us(train, script, name, flags):
    flags += f" {EACH_EPOCH} --lr_scheduler constant_with_warmup --lr_warmup_steps 3"
    ours, epochs = train(flags, attach=":all"), last_of_two(script)
    before = files_in(state := ours.state(1))
    stopped = train(flags, epochs, state, fails=True)  # --all is dropped
    assert "KeyError" not in stopped.log
    paste_command_from(stopped.log)
    stock = train(flags, epochs, state.with_name(f"{state.name}-stock"), attach=None)
    assert ours.is_ours() and not stock.is_ours() and files_in(state) == before
    print(found := gap(stock.weights(), ours.weights(), ours.weights(1)))
    assert found < bound(name)


def gone_back(trainer, begun, name, arguments, job):
    """Drops --all, does as the messages say, and finishes the run without stepforge."""
    if isinstance(trainer, SimpleTuner):  # it then deletes a checkpoint that raises an error as it loads
        job = {**job, "delete_invalid_checkpoints": True}
    stopped = trainer.train("run", name, arguments, fails=True, **job)
    assert not stopped.steps and "KeyError" not in stopped.log
    paste_command_from(stopped.log)
    if isinstance(trainer, AiToolkit):
        (begun.folder / "tiny/optimizer-stock.pt").replace(begun.folder / "tiny/optimizer.pt")
    elif isinstance(trainer, SimpleTuner):
        job["resume_from_checkpoint"] = str(begun.folder / "output/stock-3")
    stock = trainer.train("run", name, arguments, attach=None, **job)
    assert begun.is_ours and not stock.is_ours and len(stock.steps) == len(begun.steps)
    return stock


@table(
    "name, arguments",
    (AiToolkit, "adamw8bit", EIGHT_BIT),
    (AiToolkit, "ademamix8bit", EIGHT_BIT),
    (SimpleTuner, "optimi-lion", {}),
    (DiffusionPipe, "adamw8bit", {}),
    (DiffusionPipe, "adamw8bit", RELEASE),
)
def test_the_others_stop_with_the_cure_and_then_go_on_without_us(trainer, name, arguments):
    begun = trainer.train("run", name, arguments, steps=3, attach=":all")
    shutil.copytree(begun.folder, trainer.runs / "ours")
    ours = trainer.train("ours", name, arguments, attach=":all")
    print(found := gap(gone_back(trainer, begun, name, arguments, {}).last, ours.last, ours.first))
    assert found < bound(name)


@table("name, kind", (SimpleTuner, "adamw_bf16", stepforge.AdamWBF16), (SimpleTuner, "optimi-lion", stepforge.Lion))
def test_simpletuners_classes_go_on_in_bf16(trainer, name, kind):
    """adamw_bf16 draws from the generator of the training noise, so ours is given this run's own gradients."""
    arguments, job = {"weight_decay": 0}, dict(mixed_precision="bf16")
    begun = trainer.train("run", name, arguments, steps=3, attach=":all", **job)
    stock = gone_back(trainer, begun, name, arguments, job)
    ours = kind(params := clones(begun.last))
    ours.load_state_dict(stepforge.load_checkpoint(begun.folder / "output/checkpoint-3/optimizer.bin"))
    for step in stock.steps:
        for param, grad in zip(params, step["grads"], strict=True):
            param.grad = grad
        ours.step()
    # The LoRA's B matrices start at zero. The others move by little more than bf16's spacing.
    ups = [each for *each, start in zip(stock.last, params, begun.last, begun.first, strict=True) if not start.any()]
    print(found := gap(*zip(*ups, strict=True)))
    assert found < 0.05


@table("name", (AiToolkit, "adamw"), (SimpleTuner, "torch-adamw"), (DiffusionPipe, "adamw"))
def test_torchs_adamw_is_not_stopped(trainer, name):
    begun = trainer.train("run", name, steps=3, attach=":all")
    shutil.copytree(begun.folder, trainer.runs / "ours")
    ours, stock = trainer.train("ours", name, attach=":all"), trainer.train("run", name)
    assert not stock.is_ours and "goes on from the state that stepforge saved" in stock.log
    assert gap(stock.last, ours.last, ours.first) < 1e-3


@table("name", (SimpleTuner, "torch-adamw"))
def test_shards_are_refused_by_the_run_and_by_convert(trainer, name, capsys):
    job = dict(model_type="full", **FSDP2)
    begun = trainer.train("run", name, steps=3, attach=":all", **job)
    trainer.train("run", name, fails=True, attach=None, **job)  # so the stop is not needless
    assert "Finish the run with stepforge" in trainer.train("run", name, fails=True, **job).log
    assert main(["convert", str(begun.folder / "output/checkpoint-3")]) == 2 and "shards" in capsys.readouterr().err
