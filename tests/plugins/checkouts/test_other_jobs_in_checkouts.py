"""What `check` says of a job, against what the real ai-toolkit, SimpleTuner and diffusion-pipe then do with it."""

import json
import os
import subprocess
import sys

import pytest
import test_other_checkouts
import tomlkit
import torch
from other_trainers import CPU, HERE, QUIET, AiToolkit, DiffusionPipe, SimpleTuner
from test_other_checkouts import on, table

from stepforge.jobs.contents import contents_of
from stepforge.jobs.sources import read_header
from stepforge.preflight.draft import Draft
from stepforge.preflight.verdict import check
from stepforge.sizing.cards import Card
from stepforge.trainer_files.documents import read_document

pytestmark = pytest.mark.slow
opened, trainer = test_other_checkouts.opened, test_other_checkouts.trainer  # its fixtures
CLASSES = {"UNet": "UNet2DConditionModel", "text encoder": "CLIPTextModel", "VAE": "AutoencoderKL"}
LORA, BF16 = dict(type="lora", linear=4), dict(mixed_precision="bf16")
LOKR = dict(algo="lokr", multiplier=1, linear_alpha=1, linear_dim=2, factor=4)
BY_CLASS = dict(target_module=["Attention", "FeedForward"], module_algo_map=dict(FeedForward=dict(factor=2)))


def run_edited(trainer, monkeypatch, edit, optimizer=None, **job):
    """Runs the tiny job after `edit` has changed its file, which is returned too."""
    write, written = trainer.write, []

    def edited(*arguments, **more):
        written.append(path := write(*arguments, **more))
        edit(path)
        return path

    with monkeypatch.context() as patch:
        patch.setattr(trainer, "write", edited)
        name = f"run{len([*trainer.runs.iterdir()])}"
        job = dict(steps=1, environment={"MEASURES": "1"}) | job
        return trainer.train(name, optimizer or trainer.adamw, **job), written[0]


def changing(changes):
    def edit(path):
        data = json.loads(path.read_text())
        inner = data["config"]["process"][0] if "job" in data else data
        for key, value in changes.items():
            if key == "lycoris":
                path.with_name("lycoris.json").write_text(json.dumps(value))
                inner.update(lora_type="lycoris", lycoris_config=str(path.with_name("lycoris.json")))
            else:
                inner[key] = inner[key] | value if key in ("train", "model") else value
        path.write_text(json.dumps(data))

    return edit


@table(
    "name, changes",
    (AiToolkit, "lora", dict(train=dict(train_text_encoder=True, dtype="bf16", ema_config=dict(use_ema=True)))),
    (AiToolkit, "conv", dict(network=LORA | dict(conv=2, network_kwargs=dict(ignore_if_contains=["up_blocks.0"])))),
    (
        AiToolkit,
        "lokr",
        dict(network=dict(type="lokr", lokr_factor=8, network_kwargs=dict(only_if_contains=["ff_net"]))),
    ),
    (
        AiToolkit,
        "fine-tune",
        dict(network=None, train=dict(train_text_encoder=True), save=dict(save_format="diffusers")),
    ),
    (SimpleTuner, "lora", BF16 | dict(optimizer="adamw_bf16", use_ema=True, ema_device="accelerator")),
    (SimpleTuner, "targets", dict(peft_lora_target_modules=["to_q", "conv1"], keep_vae_loaded=True)),
    (SimpleTuner, "quanto", BF16 | dict(base_model_precision="int8-quanto", optimizer="optimi-lion")),
    (SimpleTuner, "torchao", dict(base_model_precision="int8-torchao", base_model_default_dtype="fp32")),
    (SimpleTuner, "lokr", BF16 | dict(lycoris=LOKR | dict(apply_preset=BY_CLASS), text_cache_ondemand=True)),
    (SimpleTuner, "loha", dict(lycoris=LOKR | dict(algo="loha", conv_dim=4))),
    (SimpleTuner, "fine-tune", dict(model_type="full")),
)
def test_the_bytes_are_those_of_the_run(trainer, monkeypatch, name, changes):
    run, path = run_edited(trainer, monkeypatch, changing(changes))
    real, memory = run.steps[0]["bytes"], Draft(read_document(path)).memory
    holds_adapters = isinstance(trainer, SimpleTuner) and "lycoris" not in changes
    for each in memory.contents:
        held = [*each.own, *(each.added if holds_adapters else ())]
        (size,) = (size for cls, size in real["models"].items() if cls.endswith(CLASSES[each.part.name]))
        assert sum(w.nbytes for w in held) == pytest.approx(size, rel=0.02), each.part.name
    size = memory.footprint
    ours = dict(trained=sum(each.nbytes for each in memory.trained), gradients=size.gradients, average=size.average)
    assert ours | dict(state=size.state) == pytest.approx({key: real[key] for key in (*ours, "state")}, rel=0.02)


def fix(path):
    path.write_text(check(read_document(path)).cured.text)


@table(
    "name, job, error",
    (AiToolkit, "both", dict(gradient_accumulation=2, gradient_accumulation_steps=2), "mutually exclusive"),
    (SimpleTuner, "epochs", dict(num_train_epochs=2), "num_train_epochs"),
    (SimpleTuner, "fp8", dict(base_model_precision="fp8-quanto"), "does not support fp8-quanto"),
    (DiffusionPipe, "swap", dict(blocks_to_swap=2), "only works when training LoRA"),
)
def test_a_job_that_stops_runs_once_it_is_fixed(trainer, monkeypatch, name, job, error):
    run, path = run_edited(trainer, monkeypatch, lambda _: None, fails=True, **job)
    assert error in run.log and any("will stop" in each.message for each in check(read_document(path)).findings)
    assert run_edited(trainer, monkeypatch, fix, **job)[0].steps


@on(AiToolkit, SimpleTuner)
def test_a_job_runs_with_every_saving(trainer, monkeypatch):
    def save(path):
        draft = Draft(read_document(path))
        fitted, edits, _ = draft.fitted(Card(1e-6, 0))
        assert edits
        path.write_text(draft.document.edited(fitted.document.data).text)

    assert run_edited(trainer, monkeypatch, save, environment={"BNB_ON_CPU": "1"})[0].steps


@on(AiToolkit)
def test_gradient_accumulation_steps_keeps_only_the_last_batch(trainer, monkeypatch):
    """At a rate of 0 the weights stay, and each step's noise is seeded with its number."""
    job = dict(steps=2, rate=0.0, max_grad_norm=1e9)
    each, _ = run_edited(trainer, monkeypatch, lambda _: None, **job)
    second, _ = run_edited(trainer, monkeypatch, lambda _: None, gradient_accumulation_steps=2, **job)
    (step,) = second.steps
    assert any(grad.any() for grad in each.steps[0]["grads"])
    assert all(map(torch.equal, step["grads"], each.steps[1]["grads"]))


def in_ai_toolkit(family, arch, network=LORA, **model):
    def job(path):
        name = f"{path}/model.safetensors" if family in ("flux2", "chroma") else path
        process = dict(type="sd_trainer", network=network, model=dict(name_or_path=name, arch=arch, **model))
        train = dict(dtype="bf16", cache_text_embeddings=True)
        return dict(job="extension", config=dict(process=[process | dict(train=train)]))

    return family, job


def in_simpletuner(family, precision="no_change", **keys):
    def job(path):
        usual = dict(model_family=family, model_type="lora", optimizer="adamw_bf16", base_model_precision=precision)
        return usual | dict(
            pretrained_model_name_or_path=path, output_dir=path, data_backend_config="data.json", **keys
        )

    return family, job


def in_diffusion_pipe(family, key, **adapter):
    def job(path):
        model = {"type": family, key: path, "dtype": "bfloat16", "transformer_dtype": "float8"}
        return dict(model=model, adapter=dict(type="lora", rank=4) | adapter, optimizer=dict(type="adamw", lr=1e-4))

    return family, job


def lokr_of(*classes):
    return dict(
        lycoris=LOKR | dict(apply_preset=dict(target_module=classes, module_algo_map={classes[0]: dict(factor=2)}))
    )


FAMILIES = {
    AiToolkit: [
        in_ai_toolkit("flux", "flux", quantize=True, quantize_kwargs=dict(exclude=["*time_text_embed*"])),
        in_ai_toolkit("flux", "flux_kontext", dict(type="dora", transformer_only=False)),
        in_ai_toolkit("flux", "flex2", LORA | dict(network_kwargs=dict(only_if_contains=["transformer.single_"]))),
        in_ai_toolkit("flux2", "flux2_klein_4b", quantize=True, qtype="float8"),
        in_ai_toolkit("chroma", "chroma", quantize=True, qtype="qint2"),
        in_ai_toolkit("qwen_image", "qwen_image", quantize=True, qtype="uint3"),
        in_ai_toolkit("z_image", "zimage", dict(type="lokr", lokr_factor=32), quantize=True),
        in_ai_toolkit("wan", "wan21", dict(type="lokr", lokr_full_rank=False), quantize=True, qtype="int8"),
        in_ai_toolkit("wan", "wan22_5b", quantize=True, qtype="uint4"),
        in_ai_toolkit("sd3", "sd3", quantize=True),
        in_ai_toolkit("lumina2", "lumina2", quantize=True, qtype="qint8"),
    ],
    SimpleTuner: [
        *(
            in_simpletuner(family, "int8-quanto")
            for family in ["flux", "flux2", "chroma", "qwen_image", "z_image", "wan", "sd3"]
        ),
        *(in_simpletuner("flux", flux_lora_target=name) for name in ("ai-toolkit", "context+ffs", "tiny", "mmdit")),
        *(in_simpletuner("chroma", flux_lora_target=name) for name in ("all+ffs+embedder", "tiny")),
        in_simpletuner("hunyuanvideo", "int8-torchao", lora_alpha=4),
        in_simpletuner("qwen_image", "int2-quanto", **lokr_of("Attention", "FeedForward")),
        in_simpletuner("z_image", "fp8wo-torchao", **lokr_of("Attention", "FeedForward")),
        *(
            in_simpletuner(name, **lokr_of("Attention", "FeedForward"))
            for name in ("flux", "wan", "hunyuanvideo", "sd3")
        ),
        in_simpletuner("chroma", **lokr_of("FluxAttention")),
        in_simpletuner("flux2", **lokr_of("Flux2Attention", "Flux2FeedForward", "Flux2ParallelSelfAttention")),
        in_simpletuner("flux2", **lokr_of("Flux2TransformerBlock", "Flux2SingleTransformerBlock")),
    ],
    DiffusionPipe: [
        in_diffusion_pipe("flux", "diffusers_path", exclude_modules=["proj_out"]),
        in_diffusion_pipe("qwen_image", "diffusers_path", type="lokr", decompose_factor=32),
        in_diffusion_pipe("sdxl", "checkpoint_path"),
        in_diffusion_pipe("wan", "ckpt_path", exclude_modules=r".*\.ffn\..*"),
    ],
}


@pytest.mark.parametrize("cls", FAMILIES, ids=lambda cls: cls.name)
def test_each_family_is_sized_as_the_trainer_builds_it(cls, tmp_path):
    if not os.environ.get(cls.variable()):
        pytest.skip(f"{cls.variable()} names no checkout")
    jobs, paths = [], []
    for number, (family, make) in enumerate(FAMILIES[cls]):
        (folder := tmp_path / str(number)).mkdir()
        paths.append(path := folder / ("job.toml" if cls is DiffusionPipe else "job.json"))
        job = make(str(folder / "model"))
        lycoris = job.pop("lycoris", None)
        path.write_text((tomlkit if cls is DiffusionPipe else json).dumps(job))
        if lycoris:
            changing({"lycoris": lycoris})(path)
        jobs.append((family, read_document(path).data))
    (tmp_path / "jobs.json").write_text(json.dumps(jobs))
    environment = {**os.environ, **QUIET, **CPU, "HOME": str(tmp_path), "PYTHONPATH": os.environ[cls.variable()]}
    command = [os.environ.get(cls.variable("_PYTHON"), sys.executable), HERE / "inside_families.py", cls.name, tmp_path]
    subprocess.run(command, cwd=tmp_path, env=environment, check=True)
    for path, real in zip(paths, json.loads((tmp_path / "bytes.json").read_text()), strict=True):
        job = Draft(read_document(path)).job
        found = [contents_of(part, read_header(part.source, job.lookup)) for part in job.parts if part.is_trained]
        added, own = [each for part in found for each in part.added], [each for part in found for each in part.own]
        assert (len(added), sum(each.nbytes for each in added)) == (real["tensors"], real["trained"]), path
        assert sum(each.nbytes for each in own) == pytest.approx(real["frozen"], rel=0.002), path
        assert all(each.alpha / each.rank == real["scale"] for each in job.parts[0].adapters if each.alpha), path
