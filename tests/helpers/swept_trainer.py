"""A stand-in for sd-scripts and OneTrainer that a sweep can start. It has no model, and needs no torch.

It writes keep_best's record from a formula in which a rate of 1e-3 is best, and `seen.json` with what it was given.
`behaviours.json` in its folder makes the run at some rate misbehave.
"""

import ast
import json
import math
import os
import subprocess
import sys
import time
import types
from pathlib import Path

STEPS, BEST_RATE = 32, 1e-3
MARKS = {
    "sd-scripts": ("library/adafactor_fused.py", "train_network.py", "train_db.py"),
    "onetrainer": ("modules/trainer/GenericTrainer.py", "scripts/train.py"),
}


def write(folder, trainer, behaviours=None):
    for name in MARKS[trainer]:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(Path(__file__).read_bytes())
    behave(folder, behaviours or {})


def behave(folder, behaviours):
    (folder / "behaviours.json").write_text(json.dumps(behaviours))


def losses(rate, step):
    """Each run is lowest at step 8. One image prefers a rate three times as high, which makes that a close second."""
    return [
        1 + image / 10 + (math.log10(rate / best) ** 2 / 20 - 0.2 + abs(step - 8) / 400) * bool(step)
        for image, best in enumerate((BEST_RATE, BEST_RATE, 3 * BEST_RATE))
    ]


def read_sd_scripts(flags):
    from stepforge.trainer_files.documents import read_document

    config = read_document(Path(flags["--config_file"][0])).data
    config |= {flag[2:]: each if flag == "--optimizer_args" else [*each, True][0] for flag, each in flags.items()}
    arguments = {key: ast.literal_eval(text) for key, text in (each.split("=") for each in config["optimizer_args"])}
    rate = float(config.get("unet_lr", config["learning_rate"]))
    return Path(__file__).parent, config, arguments, rate, Path(config["output_dir"])


def read_onetrainer(flags):
    config = json.loads(Path(flags["--config-path"][0]).read_text())
    output = Path(config["output_model_destination"]).parent
    return Path(__file__).parents[1], config, config["optimizer"], config["learning_rate"], output


def main():
    flags = {}
    for word in sys.argv[1:]:
        if word.startswith("--"):
            flag, *values = word.split("=", 1)
            flags[flag] = values
        else:
            flags[flag].append(word)
    root, config, arguments, rate, output = (read_onetrainer if "--config-path" in flags else read_sd_scripts)(flags)
    rate = arguments.get("d_coef", 1) * 1e-3 if rate == 1 else rate
    behaviour = json.loads((root / "behaviours.json").read_text()).get(f"{rate:g}", "")
    hook = sys.modules["stepforge_hook"]
    seen = dict(config=config, arguments=arguments, cwd=str(Path.cwd()), pids=[os.getpid()])
    seen["attached"] = {name: finder.takes_all for name, finder in hook.finders.items()}
    if behaviour == "hang":
        seen["pids"].append(subprocess.Popen([sys.executable, "-c", "import time; time.sleep(100)"]).pid)
    (output / "seen.json").write_text(json.dumps(seen))
    record = dict(stepforge_scores=1, model="model-best.safetensors", run="", diagnostics="", planned=STEPS, ended="")
    record |= dict(held_out=behaviour * (behaviour == "other images"), scores=[], best=None, last=None)
    for step in range(0, STEPS + 1, round(arguments["keep_best_every"] * STEPS)):
        if step > 2 and behaviour in ("crash", "nan", "hang", "explode"):
            print(f"steps: 1%\rsteps: {step}%")
            time.sleep(100 * (behaviour in ("hang", "explode")))
            raise RuntimeError("Training loss became NaN." if behaviour == "nan" else "The card is full.")
        found = [each * (9 if step and behaviour == "explode" else 1) for each in losses(rate, step)]
        record["scores"].append(dict(step=step, losses=found, training=None, is_average=True))
        if step:
            record["best"] = min(record["scores"][1:], key=lambda each: sum(each["losses"]))
            (output / record["model"]).write_text(str(rate))
        waited = sum(each["step"] > record["best"]["step"] for each in record["scores"]) if step else 0
        record["ended"] = "patience" if waited >= arguments["patience"] else "finished" * (step == STEPS)
        (output / "partial").write_text(json.dumps({**record, "seconds": 10.0 * step, "scoring_seconds": 0}))
        (output / "partial").replace(output / "model-best.scores.json")
        if record["ended"]:
            break


if __name__ == "__main__":
    main()
elif __name__ == "train":  # as OneTrainer's launcher imports it, before it seeds torch
    sys.modules["torch"] = types.SimpleNamespace(manual_seed=lambda seed: print(f"seed {seed}"))
