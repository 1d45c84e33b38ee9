"""The real ai-toolkit, SimpleTuner and diffusion-pipe, on the CPU, each from its own script in a copy of its checkout.

STEPFORGE_AI_TOOLKIT, STEPFORGE_SIMPLETUNER and STEPFORGE_DIFFUSION_PIPE name the checkouts. With _PYTHON appended they
name each one's Python, with stepforge installed and not attached. The launchers say what they stand in for.
"""

import json
import os
import re
from collections import defaultdict

import pytest
import torch
from other_trainers import AiToolkit, DiffusionPipe, SimpleTuner
from safetensors.torch import load_file
from schedulefree import AdamWScheduleFree

from own_classes import adamw_bf16, lion
from support import assert_same, clones, flat, gap

pytestmark = pytest.mark.slow
TRAINERS = (AiToolkit, SimpleTuner, DiffusionPipe)
RELEASE = {"gradient_release": True}
WITH_LORA = {"environment": {"LORA": "1"}}  # only diffusion-pipe's model has none otherwise


@pytest.fixture(scope="module")
def opened(tmp_path_factory):
    opened = {}

    def trainer_of(cls):
        if not os.environ.get(cls.variable()):
            pytest.skip(f"{cls.variable()} names no checkout")
        if cls not in opened:
            opened[cls] = cls(tmp_path_factory.mktemp(cls.name))
        return opened[cls]

    yield trainer_of
    for trainer in opened.values():
        trainer.close()


@pytest.fixture
def trainer(opened, request, tmp_path):
    trainer = opened(request.param)
    trainer.runs = tmp_path
    return trainer


def on(*trainers):
    return pytest.mark.parametrize("trainer", trainers, indirect=True, ids=lambda cls: cls.name)


def table(names, *rows):
    """Each row starts with its trainer."""
    rows = [pytest.param(*row, id=f"{row[0].name}-{row[1]}") for row in rows]
    return pytest.mark.parametrize(f"trainer, {names}", rows, indirect=["trainer"])


def replayed(run, build):
    """Gives the run's gradients to a reference with the same groups, and yields it with its weights after each step."""
    params = [torch.nn.Parameter(weights) for weights in clones(run.steps[0]["before"])]
    left = iter(params)
    groups = [{"params": [next(left) for _ in range(group["size"])]} for group in run.steps[0]["groups"]]
    for group in groups:
        if all(param.ndim == 1 for param in group["params"]):  # as diffusion-pipe asks
            group["weight_decay"] = 0
    optimizer = build(groups)
    for step in run.steps:
        for param, grad in zip(params, step["grads"], strict=True):
            param.grad = grad.clone()
        getattr(optimizer, "train", lambda: None)()
        optimizer.step()
        getattr(optimizer, "eval", lambda: None)()
        yield clones(params)


def in_order_of(reference, saved):
    """A file has names of the trainer's own, so each tensor is found by its values."""
    return [
        min((one.view_as(like) for one in saved.values() if one.numel() == like.numel()), key=like.dist)
        for like in reference
    ]


@on(*TRAINERS)
def test_unattached_it_fails_on_our_names(trainer):
    run = trainer.train("run", "stepforge-prodigy_adv", attach=None, fails=True)
    assert not run.steps and re.search(r"(Error|error:).*stepforge-prodigy_adv", run.log)


@on(*TRAINERS)
def test_a_preset_file_takes_the_trainers_arguments_and_rate(trainer, tmp_path):
    settings = dict(optimizer="ADAMW", learning_rate=1e-5, beta1=0.5, beta2=0.9, eps=1e-7, weight_decay=0.0)
    (path := tmp_path / "mine.json").write_text(json.dumps({"stepforge_format": 1, "optimizer": settings}))
    run = trainer.train("run", "stepforge", dict(preset=str(path), weight_decay=0.5), rate=3e-3)
    *_, expected = replayed(run, lambda groups: torch.optim.AdamW(groups, 3e-3, (0.5, 0.9), 1e-7, 0.5))
    assert run.is_ours and len(run.steps) == 6
    assert gap(in_order_of(expected, trainer.saved(run)), expected, run.steps[0]["before"]) < 1e-4


@on(*TRAINERS)
def test_an_exported_preset_runs_as_its_name_does(trainer):
    exported = trainer.train("exported", trainer.adamw, exported="lora-muon", steps=3)
    named = trainer.train("named", "stepforge-lora-muon", rate=1.5e-3, steps=3)
    assert exported.is_ours and re.search(r"Muon gets [1-9]", exported.log)
    assert_same(trainer.saved(exported), trainer.saved(named))


@on(*TRAINERS)
@pytest.mark.parametrize(
    ("name", "arguments", "rate"),
    [
        ("lora-prodigy", {"d0": 1e-4}, 1.0),
        ("lora-muon", {}, 1.5e-3),
        ("lora-polora", {}, 0.02),
        ("adamw_8bit", {"min_8bit_size": 64}, 1e-3),
        ("profile-mars", {}, 3e-4),
        ("lora-plus-ema", {}, 1e-3),
        ("lora-schedule-free", {"warmup_steps": 2}, 1e-3),
    ],
    ids=["prodigy", "muon", "polora", "8-bit", "mars", "ema", "schedule-free"],
)
def test_a_resumed_run_is_the_unbroken_one(trainer, name, arguments, rate):
    job = dict(rate=rate, **(WITH_LORA if "polora" in name else {}))
    whole = trainer.train("whole", f"stepforge-{name}", arguments, **job)
    for steps in (3, 6):
        resumed = trainer.train("resumed", f"stepforge-{name}", arguments, steps=steps, **job)
    assert whole.is_ours and (len(whole.steps), len(resumed.steps)) == (6, 3)
    assert not torch.equal(flat(whole.steps[3]["before"]), flat(whole.steps[5]["after"]))
    assert_same(resumed.last, whole.last)
    assert_same(trainer.saved(resumed), trainer.saved(whole))


@on(*TRAINERS)
def test_polora_finds_every_pair_with_its_scale(trainer):
    run = trainer.train("run", trainer.adamw, exported="lora-polora", steps=2, **WITH_LORA)
    assert run.is_ours and "cannot read" not in run.log and "AdamW gets" not in run.log


@on(DiffusionPipe)
def test_polora_refuses_gradient_release(trainer):
    run = trainer.train("run", "stepforge-lora-polora", RELEASE, rate=0.02, fails=True, **WITH_LORA)
    assert not run.steps and "without its partner" in run.log


@on(*TRAINERS)
def test_our_warnings_reach_its_output(trainer):
    assert "implausible" in trainer.train("run", "stepforge-adamw_adv", rate=0.2, steps=1).log


@on(*TRAINERS)
def test_a_rate_that_is_edited_before_a_resume_acts(trainer):
    trainer.train("run", "stepforge-adamw", steps=3)
    assert [step["groups"][0]["lr"] for step in trainer.train("run", "stepforge-adamw", rate=5e-3).steps] == [5e-3] * 3


def schedule_free(run):
    return replayed(run, lambda groups: AdamWScheduleFree(groups, 1e-3, eps=1e-6, weight_decay=0.01, warmup_steps=2))


def moving_average(run):
    average = run.steps[0]["before"]
    for step in run.steps:
        yield (average := [0.75 * old + 0.25 * new for old, new in zip(average, step["after"], strict=True)])


@on(*TRAINERS)
@pytest.mark.parametrize(
    ("name", "arguments", "reference"),
    [
        ("lora-schedule-free", dict(warmup_steps=2, eps=1e-6), schedule_free),
        ("adamw", dict(ema_decay=0.75), moving_average),
    ],
    ids=["schedule-free", "ema"],
)
def test_samples_evaluations_and_saves_hold_the_average(trainer, name, arguments, reference):
    run = trainer.train("run", f"stepforge-{name}", arguments, looks=True)
    start, averages = run.steps[0]["before"], dict(enumerate(reference(run), 1))
    assert gap(run.steps[-1]["after"], averages[6], start) > 0.02
    assert gap(in_order_of(averages[6], trainer.saved(run)), averages[6], start) < 1e-3
    gaps = {step: max(gap(weights, averages[step], start) for weights in used) for step, used in run.used.items()}
    assert gaps.keys() == trainer.looks_after and max(gaps.values()) < 1e-3, gaps
    for step, following in zip(run.steps, run.steps[1:], strict=False):
        assert_same(following["before"], step["after"])


EIGHT_BIT = {"min_8bit_size": 64}
FSDP2 = dict(fsdp_enable=True, fsdp_version=2, allow_dataset_oversubscription=True, environment={"TWO_RANKS": "1"})


@table(
    "name, arguments, most",
    (AiToolkit, "adamw", {"weight_decay": 0.1}, 1e-3),
    (AiToolkit, "adam", {}, 1e-3),
    (AiToolkit, "adamw8bit", EIGHT_BIT, 0.1),
    (AiToolkit, "prodigy", {"d0": 1e-4}, 0.1),  # its eps of 1e-6 shows the difference that docs/compatibility.md lists
    (AiToolkit, "lion", {}, 1e-3),
    (SimpleTuner, "torch-adamw", {"weight_decay": 0.1}, 1e-3),
    (SimpleTuner, "bnb-adamw8bit", EIGHT_BIT, 0.1),
    (DiffusionPipe, "adamw", {"betas": [0.8, 0.99], "weight_decay": 0.1}, 1e-3),
    (DiffusionPipe, "AdamW", {"betas": [0.8, 0.99], "beta2_half_life": 40, **RELEASE}, 1e-3),
    (DiffusionPipe, "adamw8bit", {}, 0.1),
)
def test_its_own_optimizers_are_taken_over_only_on_request(trainer, name, arguments, most):
    rate, lent = 1.0 if name == "prodigy" else 1e-3, {"BNB_ON_CPU": "1"} if "8bit" in name else {}
    stock = trainer.train("stock", name, arguments, rate=rate, environment=lent)
    ours = trainer.train("ours", name, arguments, rate=rate, attach=":all")
    assert ours.is_ours and "runs on stepforge's core" in ours.log and not stock.is_ours
    assert gap(ours.last, stock.last, stock.first) < most


@on(SimpleTuner)
@pytest.mark.parametrize(("name", "rule"), [("adamw_bf16", adamw_bf16), ("optimi-lion", lion)])
def test_simpletuners_usual_optimizers_are_taken_over_in_the_middle_of_a_run(trainer, name, rule):
    """adamw_bf16 draws from the generator of the training noise, so the rule is given this run's own gradients."""
    stock = trainer.train("run", name, {"weight_decay": 0}, steps=3, mixed_precision="bf16")
    ours = trainer.train("run", name, {"weight_decay": 0}, attach=":all", mixed_precision="bf16")
    assert ours.is_ours and not stock.is_ours and len(ours.steps) == 3
    assert {each.dtype for each in ours.last} == {each.dtype for each in stock.last} == {torch.bfloat16}
    expected, states = [each.double() for each in stock.first], [defaultdict(float) for _ in stock.first]
    for number, step in enumerate([*stock.steps, *ours.steps], 1):
        parts = zip(expected, step["grads"], states, strict=True)
        expected = [rule(weight, grad.double(), state, number, 1e-3) for weight, grad, state in parts]
    # The LoRA's B matrices start at zero. The others move by little more than bf16's spacing.
    ups = [triple for triple in zip(ours.last, expected, stock.first, strict=True) if not triple[2].any()]
    print(found := gap(*zip(*ups, strict=True)))
    assert found < 0.02


@on(AiToolkit)
@pytest.mark.parametrize(
    ("name", "arguments"), [("adamw", {"ema_decay": 0.75}), ("lora-schedule-free", {"warmup_steps": 2})]
)
def test_ai_toolkit_resumes_the_training_weights_from_an_average_that_it_saved_in_fp16(trainer, name, arguments):
    """That is its default, and the weights that it trains are fp32."""
    before, after = (trainer.train("run", f"stepforge-{name}", arguments, steps=n, saves="float16") for n in (6, 7))
    assert gap(after.first, before.last, before.first) < 0.02


@on(AiToolkit)
def test_ai_toolkits_groups_schedule_and_own_average_act_as_with_its_adamw(trainer):
    job = dict(train_text_encoder=True, ema_config=dict(use_ema=True, ema_decay=0.5))
    job |= dict(lr_scheduler="constant_with_warmup", lr_scheduler_params=dict(num_warmup_steps=4))
    stock = trainer.train("stock", "adamw", **job)
    ours = trainer.train("ours", "stepforge-adamw", dict(eps=1e-6, weight_decay=0.01), **job)
    assert [step["groups"] for step in ours.steps] == [step["groups"] for step in stock.steps]
    assert [group["lr"] for group in ours.steps[2]["groups"]] == [5e-4, 5e-4]
    expected = in_order_of(stock.last, trainer.saved(stock))
    assert gap(in_order_of(expected, trainer.saved(ours)), expected, stock.first) < 1e-3


@on(AiToolkit)
def test_ai_toolkit_stops_when_its_optimizer_file_does_not_load(trainer):
    path = trainer.train("run", "stepforge-lora-muon", steps=3).folder / "tiny/optimizer.pt"
    whole = path.read_bytes()
    for name, content in (("stepforge-adamw", whole), ("stepforge-lora-muon", whole[: len(whole) // 2])):
        path.write_bytes(content)
        run = trainer.train("run", name, fails=True)
        assert not run.steps and "optimizer.pt did not load" in run.log and path.read_bytes() == content
    path.unlink()
    assert len(trainer.train("run", "stepforge-adamw").steps) == 3


@on(AiToolkit)
def test_ai_toolkit_does_not_build_its_prodigy_for_ours(trainer):
    stock = trainer.train("stock", "PRODIGY_ADV", rate=1.0, steps=1, attach=None)
    assert stock.steps[0]["classes"][0].startswith("prodigyopt")
    run = trainer.train("run", "PRODIGY_ADV", rate=1.0, fails=True)
    assert not run.steps and "write stepforge-prodigy_adv" in run.log


@on(AiToolkit)
def test_ai_toolkit_logs_prodigys_real_rate(trainer):
    run = trainer.train("run", "stepforge-prodigy_adv", dict(d0=1e-4, d_coef=20), rate=0.5)
    expected = {f"{0.5 * step['d']:.1e}" for step in run.steps}
    assert set(re.findall(r"lr: (\S+) loss", run.log)) == expected and len(expected) > 1


@on(SimpleTuner)
@pytest.mark.parametrize("job", [{}, FSDP2], ids=["plain", "fsdp2"])
def test_simpletuners_fine_tuned_model_holds_the_average(trainer, job):
    """Its last step is not a checkpoint's, which would have switched to the average already."""
    run = trainer.train("run", "stepforge-adamw", dict(ema_decay=0.75), steps=4, model_type="full", **job)
    *_, average = moving_average(run)
    saved = load_file(run.folder / "output/pipeline/unet/diffusion_pytorch_model.safetensors")
    assert gap(in_order_of(average, saved), average, run.first) < 1e-3 < gap(run.last, average, run.first)


@on(SimpleTuner)
def test_simpletuner_resumes_an_average_under_fsdp2(trainer):
    job = dict(arguments=dict(warmup_steps=2), model_type="full", **FSDP2)
    before, after = (trainer.train("run", "stepforge-lora-schedule-free", steps=n, **job) for n in (3, 4))
    assert_same(after.steps[-1]["before"], before.last)


@on(SimpleTuner)
def test_simpletuner_refuses_to_release_gradients_for_ours(trainer):
    run = trainer.train("run", "stepforge-adamw", fails=True, optimizer_release_gradients=True)
    assert not run.steps and "stepforge-adamw cannot run with optimizer_release_gradients" in run.log


@on(SimpleTuner)
def test_simpletuner_does_not_let_deepspeed_build_another(trainer):
    run = trainer.train("run", "stepforge-adamw", fails=True, environment={"DEEPSPEED_BUILDS_IT": "1"})
    assert not run.steps and "in place of stepforge-adamw" in run.log


@on(DiffusionPipe)
@pytest.mark.parametrize("name", ["lora-muon", "lora-prodigy", "lora-schedule-free", "adamw_8bit"])
def test_gradient_release_resumes(trainer, name):
    job = dict(rate=1.0 if "prodigy" in name else 1e-3, model=dict(type="flux", dtype="bfloat16"))
    whole = trainer.train("whole", f"stepforge-{name}", RELEASE, **job)
    for steps in (3, 6):
        resumed = trainer.train("resumed", f"stepforge-{name}", RELEASE, steps=steps, **job)
    assert whole.is_ours and len(whole.steps) == 2 * len(resumed.steps) == 6 * 2 * 8  # micro-batches, and tensors
    assert_same(trainer.saved(resumed), trainer.saved(whole))
    assert whole.log.count("do not share Prodigy's d") == ("prodigy" in name)


@on(DiffusionPipe)
def test_gradient_release_with_two_forwards_in_flight(trainer):
    job = dict(rate=0.1, environment={"IN_FLIGHT": "1"})
    assert "inplace operation" in trainer.train("seen", "adamw", RELEASE, fails=True, **job).log
    stock = trainer.train("stock", "sgd", {"momentum": 0.9, **RELEASE}, **job)
    ours = trainer.train("ours", "stepforge-sgd", {"momentum": 0.9, **RELEASE}, **job)
    assert gap(ours.last, stock.last, stock.first) < 1e-3
    muon = trainer.train("muon", "stepforge-lora-muon", RELEASE, **job)
    assert muon.is_ours and len(muon.steps) == len(stock.steps)


@on(DiffusionPipe)
@pytest.mark.parametrize("rounds", [True, False])
def test_each_tensors_optimizer_has_its_own_rounding_noise(trainer, rounds):
    job = dict(rate=3e-4, model=dict(type="flux", dtype="bfloat16"), environment={"TWINS": "1"})
    arguments = dict(stochastic_rounding=rounds, state_precision="fp32", **RELEASE)
    saved = trainer.saved(trainer.train("run", "stepforge-adamw_adv", arguments, **job))
    assert torch.equal(saved["blocks.0.proj.weight"], saved["blocks.1.proj.weight"]) != rounds


@on(DiffusionPipe)
@pytest.mark.parametrize("ours", [[], ["--reset_optimizer_params"]], ids=["unasked", "reset"])
def test_edits_act_as_reset_optimizer_params_has_them_act_on_torchs_adamw(trainer, ours):
    runs = []
    for name, flags in (("adamw", ["--reset_optimizer_params"]), ("stepforge-adamw", ours)):
        trainer.train(name, name, dict(betas=[0.9, 0.99], weight_decay=0.0), steps=3)
        runs.append(trainer.train(name, name, dict(betas=[0.5, 0.9], weight_decay=0.5), rate=5e-3, flags=flags))
    stock, ours = runs
    assert {step["groups"][0]["lr"] for step in ours.steps} == {5e-3}
    assert gap(ours.last, stock.last, stock.first) < 1e-3


@on(DiffusionPipe)
def test_reset_optimizer_params_reaches_both_parts_of_muon(trainer):
    trainer.train("run", "stepforge-lora-muon", steps=3)
    still = dict(muon_adam_lr=1e-12, weight_decay=0.0)
    run = trainer.train("run", "stepforge-lora-muon", still, rate=5e-3, flags=["--reset_optimizer_params"])
    moved = [bool((after - before).abs().max() > 1e-7) for before, after in zip(run.first, run.last, strict=True)]
    assert moved == [False, True, True, False] + [False] * 4  # Muon has the two inner matrices
    assert {step["groups"][0]["lr"] for step in run.steps} == {5e-3}


@on(DiffusionPipe)
def test_automagic_survives_diffusion_pipes_logging(trainer):
    run = trainer.train("run", "stepforge-automagic", rate=1e-5)
    (events,) = run.folder.glob("output/*/events.*")
    assert run.is_ours and events.read_bytes().count(b"train/automagic_avg_lr") == 6


@on(DiffusionPipe)
def test_settings_match_the_names_that_diffusion_pipe_saves(trainer):
    run = trainer.train("run", "stepforge-sgd", dict(weight_decay=0.5, wd_ban_list=["blocks.1"]), rate=0.1, steps=1)
    (step,) = run.steps
    moves = zip(step["before"], step["grads"], step["after"], strict=True)
    decayed = [not torch.allclose(after, before - 0.1 * grad, atol=1e-6) for before, grad, after in moves]
    assert decayed == [True, False, True, True] + [False] * 4  # the matrices, then the biases
