"""Runs in OneTrainer's environment, from its folder: `inside_best.py ACTION FOLDER`."""

import gc
import json
import sys
from importlib import import_module
from pathlib import Path

import inside
import torch

import stepforge_hook

FOLDER = Path(sys.argv[-1])


def images():
    """A tiny model with two images to train on, and six of the same kind to hold out."""
    from PIL import Image

    inside.model()
    for concept, count in (("train", 2), ("held-out", 6)):
        (FOLDER / concept).mkdir()
        for number in range(count):
            colours = torch.randint(256, (4, 4, 3), dtype=torch.uint8).numpy()
            Image.fromarray(colours).resize((64, 64)).save(FOLDER / concept / f"{number}.png")
            (FOLDER / concept / f"{number}.txt").write_text("colours")
    # A random VAE gives latents that are too faint to be learnt by heart.
    vae = FOLDER / "model/vae/config.json"
    vae.write_text(json.dumps(json.loads(vae.read_text()) | {"scaling_factor": 40.0}))


def train(job, stop_at=None):
    """One run, as the window starts it. Returns what went to TensorBoard, by tag."""
    from modules.util import create
    from modules.util.callbacks.TrainCallbacks import TrainCallbacks
    from modules.util.commands.TrainCommands import TrainCommands
    from modules.util.config.TrainConfig import TrainConfig

    commands, logged = TrainCommands(), {}
    callbacks = TrainCallbacks(lambda progress, *_: progress.global_step == stop_at and commands.stop())
    torch.manual_seed(0)  # OneTrainer leaves a LoRA's first weights and its dropout to chance
    trainer = create.create_trainer(TrainConfig.default_values().from_dict(job), callbacks, commands)
    trainer.tensorboard.add_scalar = lambda tag, scalar_value, _: logged.setdefault(tag, []).append(scalar_value)
    trainer.start()
    trainer.train()
    trainer.end()
    return logged


def runs():
    """The runs in runs.json, one after another in this process."""
    stepforge_hook.attach("onetrainer")
    import_module("modules.util.create")
    gc.freeze()  # or OneTrainer's many collections take longer than these runs
    logs = [train(**each) for each in json.loads((FOLDER / "runs.json").read_text())]
    (FOLDER / "logs.json").write_text(json.dumps(logs))


if __name__ == "__main__":
    globals()[sys.argv[1]]()
