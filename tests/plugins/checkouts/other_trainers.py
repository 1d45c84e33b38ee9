"""Writes each trainer's config for a tiny job, and runs its launcher on a copy of its checkout."""

import json
import os
import re
import shutil
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

import tomlkit
import torch
from safetensors.torch import load_file

HERE = Path(__file__).parent
QUIET = dict(HF_HUB_OFFLINE="1", HF_HUB_DISABLE_TELEMETRY="1", WANDB_MODE="disabled", NO_ALBUMENTATIONS_UPDATE="1")
CPU = dict(CUDA_VISIBLE_DEVICES="", OMP_NUM_THREADS="1", SEED="0")


@dataclass
class Run:
    folder: Path
    log: str
    steps: list  # each optimizer step's weights before and after, its gradients, groups and classes
    used: dict  # for a number of steps taken, the weights that were then sampled from or evaluated
    first: list  # every trained tensor before its first step
    last: list  # and after its last

    @property
    def is_ours(self):
        (answer,) = {any(name.startswith("stepforge") for name in step["classes"]) for step in self.steps}
        return answer


class Trainer:
    name: str
    adamw = "adamw"
    looks_after: frozenset  # the steps after which a job with `looks` samples or evaluates
    runs: Path  # where the current test trains

    @classmethod
    def variable(cls, suffix=""):
        return f"STEPFORGE_{cls.name.upper().replace('-', '_')}{suffix}"

    def __init__(self, folder):
        self.folder, self.root, self.launchers = folder, folder / "checkout", {}
        self.python = os.environ.get(self.variable("_PYTHON"), sys.executable)
        shutil.copytree(os.environ[self.variable()], self.root, ignore=self.not_code, ignore_dangling_symlinks=True)
        self.prepare()

    def not_code(self, folder, names):
        at_top = Path(folder) == Path(os.environ[self.variable()])
        return {".git", ".env", "venv", ".venv", "output", "models", "datasets", "ui"} & {*names} if at_top else ()

    def prepare(self):
        """The random Stable Diffusion 1.5 of OneTrainer's tests, with one image so that the data has no order."""
        subprocess.run([self.python, HERE.parent / "onetrainer/inside.py", "model", self.folder], check=True)
        for path in (self.folder / "images").glob("[1-9].*"):
            path.unlink()

    def launcher(self, attach):
        if attach not in self.launchers:
            script = HERE / f"inside_{self.name.replace('-', '_')}.py"
            self.launchers[attach] = subprocess.Popen(
                [self.python, script, *([] if attach is None else [self.name + attach])],
                cwd=self.root,
                env={**os.environ, **QUIET, **CPU, "HOME": str(self.folder)},
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                text=True,
            )
        return self.launchers[attach]

    def close(self):
        while self.launchers:
            self.launchers.popitem()[1].communicate()

    def train(self, run, optimizer, arguments=None, *, rate=1e-3, steps=6, attach="", fails=False, **job):
        """`attach` is "", ":all" or None. A second call with the same `run` resumes it."""
        folder = self.runs / run
        resumes = folder.exists()
        folder.mkdir(exist_ok=True)
        (folder / "trace.pt").unlink(missing_ok=True)
        flags, environment, exported = job.pop("flags", ()), job.pop("environment", {}), job.pop("exported", None)
        path = str(self.write(folder, optimizer, arguments or {}, rate, steps, **job))
        if exported:
            subprocess.run([sys.executable, "-m", "stepforge", "export", exported, "--into", path], check=True)
        order = dict(folder=str(folder), arguments=[*self.command(path, resumes), *flags], environment=environment)
        launcher, said = self.launcher(attach), ""
        print(json.dumps(order), file=launcher.stdin, flush=True)
        while not (ended := re.search(r"exit code (-?\d+)", said)):
            said += (line := launcher.stdout.readline())
            assert line, said[-6000:]
        log = re.sub(r"\x1b\[[\d;]*m", "", said + (folder / "log.txt").read_text())
        assert (ended[1] != "0") == fails, log[-6000:]
        return Run(folder, log, **torch.load(folder / "trace.pt"))

    def command(self, path, resumes):
        return [path]


class AiToolkit(Trainer):
    name = "ai-toolkit"
    looks_after = frozenset({1, 3, 4, 5, 6})

    def write(self, folder, optimizer, arguments, rate, steps, looks=False, saves="float32", **more):
        train = dict(optimizer=optimizer, optimizer_params=arguments, lr=rate, steps=steps, dtype="fp32")
        train |= dict(train_text_encoder=False, noise_scheduler="ddpm", gradient_checkpointing=False)
        train |= dict(disable_sampling=not looks, skip_first_sample=True, **more)
        if looks:
            items = [dict(image_path=str(self.folder / "images/0.png"), prompt="noise")]
            train["validation_config"] = dict(validation_items=items, resolution=64, validate_every_n_steps=2)
        process = dict(
            type="sd_trainer",
            training_folder=str(folder),
            log_dir=str(folder / "logs"),
            logging=dict(log_every=1),
            device="cpu",
            network=dict(type="lora", linear=4, linear_alpha=4),
            save=dict(dtype=saves, save_every=100),
            datasets=[dict(folder_path=str(self.folder / "images"), caption_ext="txt", resolution=64, num_workers=0)],
            train=train,
            model=dict(name_or_path=str(self.folder / "model")),
            sample=dict(sample_every=3, width=64, height=64, prompts=["noise"], neg="", sample_steps=2),
        )
        path = folder / "job.json"
        path.write_text(json.dumps(dict(job="extension", config=dict(name="tiny", process=[process]))))
        return path

    def saved(self, run):
        return load_file(run.folder / "tiny/tiny.safetensors")


class SimpleTuner(Trainer):
    name, adamw = "simpletuner", "torch-adamw"
    looks_after = frozenset({2, 4, 6})

    def prepare(self):
        """The job that fills its caches draws more random numbers than later ones, and starts from another LoRA."""
        super().prepare()
        self.runs = self.folder
        self.train("caching", self.adamw, steps=1)

    def write(self, folder, optimizer, arguments, rate, steps, looks=False, **more):
        images = dict(id="images", type="local", instance_data_dir=str(self.folder / "images"), repeats=20)
        images |= dict(caption_strategy="textfile", resolution=64, resolution_type="pixel", minimum_image_size=0)
        images |= dict(cache_dir_vae=str(self.folder / "latents"), metadata_backend="discovery")
        texts = dict(id="texts", type="local", dataset_type="text_embeds", default=True)
        (folder / "data.json").write_text(json.dumps([images, texts | dict(cache_dir=str(self.folder / "texts"))]))
        job = dict(
            model_family="sd1x",
            model_type="lora",
            lora_rank=4,
            pretrained_model_name_or_path=str(self.folder / "model"),
            pretrained_vae_model_name_or_path=str(self.folder / "model"),
            data_backend_config=str(folder / "data.json"),
            output_dir=str(folder / "output"),
            report_to="none",
            mixed_precision="no",
            vae_dtype="fp32",
            seed=1,
            resolution=64,
            train_batch_size=1,
            caption_dropout_probability=0,
            num_train_epochs=0,
            max_train_steps=steps,
            checkpoint_step_interval=3,
            resume_from_checkpoint="latest",
            disable_benchmark=True,
            validation_disable=not looks,
            validation_prompt="noise",
            validation_resolution="64x64",
            validation_num_inference_steps=2,
            validation_step_interval=2,
            optimizer=optimizer,
            learning_rate=rate,
            lr_scheduler="constant",
            lr_warmup_steps=0,
        )
        if arguments:
            job["optimizer_config"] = ",".join(f"{key}={value}" for key, value in arguments.items())
        (folder / "config.json").write_text(json.dumps(job | more))
        return folder / "config.json"

    def saved(self, run):
        return load_file(run.folder / "output/pytorch_lora_weights.safetensors")


class DiffusionPipe(Trainer):
    name = "diffusion-pipe"
    looks_after = frozenset({2, 4, 6})

    def prepare(self):
        (self.folder / "data.toml").write_text("")

    def write(self, folder, optimizer, arguments, rate, steps, looks=False, **more):
        data = str(self.folder / "data.toml")
        job = dict(output_dir=str(folder / "output"), dataset=data, epochs=100, max_steps=steps, save_every_n_steps=3)
        job |= dict(micro_batch_size_per_gpu=4, gradient_accumulation_steps=2, model=dict(type="flux", dtype="float32"))
        if looks:
            job |= dict(eval_datasets=[dict(name="held", config=data)], eval_every_n_steps=2)
        job |= dict(more, optimizer=dict(type=optimizer, lr=rate, **arguments))
        (folder / "job.toml").write_text(tomlkit.dumps(job))
        return folder / "job.toml"

    def command(self, path, resumes):
        return ["--deepspeed", "--config", path, *(["--resume_from_checkpoint"] if resumes else [])]

    def saved(self, run):
        return load_file(max(run.folder.glob("output/*/step*/model.safetensors")))
