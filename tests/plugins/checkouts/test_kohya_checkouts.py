"""The real sd-scripts and musubi-tuner, on the CPU, from the checkouts that STEPFORGE_SD_SCRIPTS and
STEPFORGE_MUSUBI_TUNER name. With _PYTHON added, each names its environment's Python, with stepforge installed.

Nothing is attached for longer than a run. The data is one picture, twice an epoch, so its order cannot matter; the
noise is not pinned, since accelerate saves the generators.
"""

import json
import os
import shutil
import subprocess
import sys
import tempfile
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import cache
from itertools import accumulate
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from cases import CORE
from stepforge import registry
from stepforge.diagnostics.history import read_history
from support import assert_same, flat, gap

pytestmark = [pytest.mark.slow, pytest.mark.skipif(not hasattr(os, "fork"), reason="the launcher forks")]
HERE = Path(__file__).parent

SD = "--train_data_dir images --resolution 128 --tokenizer_cache_dir tokenizers --cache_latents"
SD += " --save_model_as safetensors --pretrained_model_name_or_path sd"
LECO = "--prompts_file leco.toml --max_denoising_steps 3 --tokenizer_cache_dir tokenizers"
LECO += " --pretrained_model_name_or_path sd"
ZIMAGE = "--dit zimage.safetensors --dataset_config dataset.json --sdpa --timestep_sampling shift"
SCRIPTS = {
    "train_network": ("sd-scripts", f"{SD} --network_module networks.lora --network_dim 4"),
    "train_db": ("sd-scripts", SD),
    "sdxl_train": ("sd-scripts", SD),
    "zimage_train_network": ("musubi-tuner", f"{ZIMAGE} --network_module networks.lora_zimage --network_dim 4"),
    "zimage_train": ("musubi-tuner", ZIMAGE),
}
COMMON = "--seed 1 --max_data_loader_n_workers 0 --max_grad_norm 0 --mixed_precision no --learning_rate 1e-3"
COMMON += " --output_name out --save_state --log_with tensorboard --output_dir {out} --logging_dir {out}/logs"
OURS = "--optimizer_type stepforge.Optimizer --optimizer_args"
FUSED, BF16 = "--fused_backward_pass", "--full_bf16 --mixed_precision bf16"
ADAFACTOR = "--optimizer_type Adafactor --optimizer_args relative_step=False scale_parameter=False"
D0 = 1e-6
PRODIGY = f"--learning_rate 1 {OURS} preset='lora-prodigy' d_coef=50 d0={D0}"
MUON = f"{OURS} optimizer='MUON_ADV'"
SCHEDULE_FREE = f"{OURS} optimizer='SCHEDULE_FREE_ADAMW'"
ADAMW_ADV = "--optimizer_type stepforge.AdamW_adv"
EACH_EPOCH = "--save_every_n_epochs 1"


@dataclass
class Run:
    folder: Path
    log: str

    def weights(self, when=None):
        stored = load_file(self.folder / (f"out-{when:06}.safetensors" if when else "out.safetensors"))
        return [stored[name] for name in sorted(stored)]

    def state(self, epoch=None):
        return self.folder / (f"out-{epoch:06}-state" if epoch else "out-state")

    def optimizer(self, name="optimizer.bin"):
        return torch.load(self.state() / name, weights_only=True)

    def is_ours(self):
        return "stepforge_format" in self.optimizer()["param_groups"][0]

    def d(self):
        return self.optimizer()["param_groups"][0]["d"]

    def scalars(self):
        return json.loads((self.folder / "scalars.json").read_text())

    def sample(self):
        return max(self.folder.glob("sample/*.png")).read_bytes()


class Checkout:
    def __init__(self, name, folder, launcher):
        self.name, self.folder, self.launcher = name, folder, launcher

    def require(self, file):
        """Skip the test in an sd-scripts from before this file."""
        if not Path(os.environ["STEPFORGE_SD_SCRIPTS"], file).is_file():
            pytest.skip(f"this sd-scripts has no {file}")

    def run(self, script, flags="", attach="", fails=False, ranks=1):
        """`attach` follows the trainer's name, so it is "" or ":all". None leaves the hook out."""
        folder = Path(tempfile.mkdtemp(prefix="run-", dir=self.folder))
        job = dict(script=str(script), arguments=flags.replace("{out}", folder.name).split(), folder=str(folder))
        job |= dict(attach=None if attach is None else self.name + attach, ranks=ranks)
        print(json.dumps(job), file=self.launcher.stdin, flush=True)
        code, log = int(self.launcher.stdout.readline()), (folder / "log.txt").read_text(encoding="utf-8")
        assert bool(code) == fails, log[-5000:]
        return Run(folder, log)


@contextmanager
def launched(name, folder):
    variable = f"STEPFORGE_{name.upper().replace('-', '_')}"
    if not (checkout := os.environ.get(variable)):
        pytest.skip(f"{variable} names no checkout")
    python = os.environ.get(f"{variable}_PYTHON", sys.executable)
    command = [python, HERE / "kohya_launcher.py", name, Path(checkout).resolve()]
    settings = dict(HF_HUB_OFFLINE="1", CUDA_VISIBLE_DEVICES="", OMP_NUM_THREADS="1", PYTHONUTF8="1")
    pipes = dict(stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)
    with subprocess.Popen(command, cwd=folder, env=os.environ | settings, **pipes) as launcher:
        trainer = Checkout(name, folder, launcher)
        trainer.run("models", attach=None)
        yield trainer


@pytest.fixture(scope="module")
def trainers(tmp_path_factory):
    with ExitStack() as stack:
        yield cache(lambda name: stack.enter_context(launched(name, tmp_path_factory.mktemp(name))))


@pytest.fixture
def train(trainers, script):
    name, needed = SCRIPTS[script]
    trainer = trainers(name)

    def train(flags, epochs=2, resume=None, **how):
        flags = f"{needed} {COMMON} --max_train_epochs {epochs} {flags}"
        if resume:
            flags += f" --resume {resume.relative_to(trainer.folder)}"
        return trainer.run(f"{script}.py", flags, **how)

    yield train
    for folder in trainer.folder.glob("run-*"):  # a fine-tune leaves 100 MB an epoch
        shutil.rmtree(folder)


def table(*rows):
    """Each row is a script, a name for the case, and its flags."""
    cases = [pytest.param(script, flags, id=f"{script}-{name}") for script, name, flags in rows]
    return pytest.mark.parametrize(("script", "flags"), cases)


def last_of_two(script):
    """The epochs to ask for when one of two is left. Only train_network.py goes on counting after a resume."""
    return 2 if script == "train_network" else 1


def check_resume(train, script, flags, **how):
    flags += f" {EACH_EPOCH} --lr_scheduler constant_with_warmup --lr_warmup_steps 3"
    whole = train(flags, **how)
    resumed = train(flags, last_of_two(script), resume=whole.state(1), **how)
    assert gap(resumed.weights(), whole.weights(), whole.weights(1)) == 0
    for name in {"optimizer.bin", *(path.name for path in whole.state().glob("optimizer_*.bin"))}:
        assert_same(resumed.optimizer(name), whole.optimizer(name))
    assert PRODIGY not in flags or whole.d() > 1.1 * D0
    return whole


@table(
    ("train_network", "stock", "--optimizer_type AdamW"),
    ("train_network", "class", ADAMW_ADV),
    ("train_network", "preset", PRODIGY),
    ("sdxl_train", "stock fused", f"{FUSED} {ADAFACTOR}"),
    ("zimage_train_network", "stock", "--optimizer_type AdamW"),
    ("zimage_train_network", "preset", PRODIGY),
    ("zimage_train", "stock fused", f"{FUSED} {ADAFACTOR}"),
)
def test_it_resumes_bit_for_bit_unattached(train, script, flags):
    assert check_resume(train, script, flags, attach=None).is_ours() == ("stepforge" in flags)


ENTRIES = {"prodigy": PRODIGY, "muon": MUON, "schedule-free": SCHEDULE_FREE}
LORAS, FINE_TUNES = ("train_network", "zimage_train_network"), ("sdxl_train", "zimage_train")


@table(
    *((script, *entry) for script in LORAS for entry in ENTRIES.items()),
    *((script, f"fused {name}", f"{FUSED} {flags}") for script in FINE_TUNES for name, flags in ENTRIES.items()),
    *(
        (script, "fused bf16 ema", f"{FUSED} {BF16} {ADAMW_ADV} --optimizer_args ema_decay=0.5")
        for script in FINE_TUNES
    ),
    ("train_network", "lookahead", f"{OURS} preset='profile-mars' lookahead=True lookahead_k=3"),
    # By itself the script loads only the first block's optimizer.
    ("sdxl_train", "blocks prodigy", f"--fused_optimizer_groups 3 {PRODIGY}"),
    ("sdxl_train", "blocks bf16 schedule-free", f"--fused_optimizer_groups 3 {BF16} {SCHEDULE_FREE}"),
)
def test_it_resumes_bit_for_bit_attached(train, script, flags):
    check_resume(train, script, flags)


@pytest.mark.parametrize("script", LORAS)
def test_polora_finds_every_pair_with_its_scale_and_resumes(train, script):
    run = check_resume(train, script, f"{OURS} preset='lora-polora' --learning_rate 0.02")
    assert "cannot read" not in run.log
    assert all(any("curvature" in key for key in state) for state in run.optimizer()["state"].values())


@pytest.mark.parametrize("script", ["train_network", "zimage_train_network"])
def test_a_rate_and_a_setting_that_are_edited_before_a_resume_act_and_are_logged(train, script):
    flags = f"{EACH_EPOCH} --lr_scheduler constant_with_warmup --lr_warmup_steps 8 {OURS} optimizer='ADAMW'"
    edited = f"{flags} weight_decay=0.5 --learning_rate 1e-4"
    resumed, reference = train(edited, last_of_two(script), resume=train(flags).state(1)), train(edited)
    assert "now apply: lr 0.001 -> 0.0001, weight_decay 0.01 -> 0.5" in " ".join(resumed.log.split())
    found, expected = (run.optimizer()["param_groups"] for run in (resumed, reference))
    assert [group["lr"] for group in found] == pytest.approx([group["lr"] for group in expected])
    for name in (names := [name for name in reference.scalars() if name.startswith("lr/")]):
        assert resumed.scalars()[name][-2:] == pytest.approx(reference.scalars()[name][-2:])
    assert names


@table(
    *((script, *entry) for script in FINE_TUNES for entry in ENTRIES.items()),
    *((script, "bf16", f"{BF16} {ADAMW_ADV}") for script in FINE_TUNES),
)
def test_fused_is_unfused(train, flags):
    unfused = train(f"{flags} {EACH_EPOCH}")
    assert gap(train(f"{flags} {FUSED}").weights(), unfused.weights(), unfused.weights(1)) == 0


@table(
    ("sdxl_train", "fused", FUSED),
    ("sdxl_train", "groups", "--fused_optimizer_groups 3"),
    ("zimage_train", "fused", FUSED),
)
def test_on_two_ranks_steps_in_the_backward_pass_take_the_mean_gradient(train, flags):
    common = f"{ADAMW_ADV} --seed {{rank}}"  # so the ranks draw different noise
    unfused = train(f"{common} --ddp_static_graph", ranks=2)  # for Z-Image's unused pad tokens
    assert not torch.equal(flat(train(common, 1).weights()), flat(unfused.weights()))  # the first rank's steps alone
    assert_same(train(f"{common} {flags}", ranks=2).weights(), unfused.weights())


@pytest.mark.parametrize("name", ["sd-scripts", "musubi-tuner"])
def test_every_core_entry_steps_saves_and_loads_in_its_fused_pass(trainers, name):
    run = trainers(name).run(HERE / "kohya_entries.py", f"{name} {{out}}")
    gaps = json.loads((run.folder / "gaps.json").read_text())
    assert len(gaps) == len(CORE) + len(registry.DECLARATIONS)
    assert {case: found for case, found in gaps.items() if found != 0} == {}


@table(
    *((script, "fp16", "--mixed_precision fp16") for script in FINE_TUNES),
    *((script, "accumulation", "--gradient_accumulation_steps 2") for script in FINE_TUNES),
)
def test_a_fused_pass_that_would_be_wrong_is_refused(train, flags):
    error = train(f"{FUSED} {ADAMW_ADV} {flags}", fails=True).log.strip().splitlines()[-1]
    assert "fused_backward_pass" in error and ("fp16" if "fp16" in flags else "accumulation") in error


@pytest.mark.parametrize("script", ["sdxl_train"])
def test_an_optimizer_for_each_block_trains_as_one_does(train):
    one, three = train(f"{ADAMW_ADV} {EACH_EPOCH}"), train(f"{ADAMW_ADV} --fused_optimizer_groups 3")
    assert len(list(three.state().glob("optimizer*.bin"))) == 3
    assert gap(three.weights(), one.weights(), one.weights(1)) == 0
    assert "do not share" in train(f"{PRODIGY} --fused_optimizer_groups 3", epochs=1).log


@pytest.mark.parametrize("script", SCRIPTS)
def test_the_saved_model_is_the_average(train, script):
    """Against an average made here, from what a run without one saves at each step."""
    flags = f"{ADAMW_ADV} {FUSED * (script in FINE_TUNES)} --lr_scheduler constant_with_warmup --lr_warmup_steps 1"
    plain = train(f"{flags} --save_every_n_steps 1")
    steps = [flat(plain.weights(f"step{step:08}")) for step in range(1, 5)]
    averages = list(accumulate(steps, lambda average, weights: average.lerp(weights, 0.25)))  # step 1 has a rate of 0
    run = train(f"{flags} --optimizer_args ema_decay=0.75 {EACH_EPOCH} --save_every_n_steps 3")
    for step, saved in ((2, run.weights(1)), (3, run.weights("step00000003")), (4, run.weights())):
        assert gap([flat(saved)], [averages[step - 1]], [steps[step - 1]]) < 1e-3, step


@pytest.mark.parametrize("script", ["train_leco.py", "sdxl_train_leco.py"])
def test_leco_saves_the_average_though_it_never_calls_eval(trainers, script):
    (trainer := trainers("sd-scripts")).require(script)
    flags = f"{LECO} --seed 1 --learning_rate 1e-3 --max_train_steps 4 --save_every_n_steps 1 --output_name out"
    flags += (
        " --output_dir {out} --lr_scheduler constant_with_warmup --lr_warmup_steps 1 " + OURS + " optimizer='ADAMW'"
    )
    runs = (trainer.run(script, f"{flags} {more}") for more in ("", "ema_decay=0.75"))
    steps, saved = ([flat(run.weights(f"step{step:08}" * (step < 4))) for step in range(1, 5)] for run in runs)
    averages = list(accumulate(steps, lambda average, weights: average.lerp(weights, 0.25)))  # step 1 has a rate of 0
    assert gap(saved[1:], averages[1:], steps[1:]) < 1e-3
    assert "attach sd-scripts" in trainer.run(script, f"{flags} ema_decay=0.75", attach=None, fails=True).log
    assert f"{script} has none" in trainer.run(script, f"{flags} keep_best=True", fails=True).log


@pytest.mark.parametrize("script", ["train_network"])
def test_an_average_is_refused_unattached(train):
    assert "attach sd-scripts" in train(SCHEDULE_FREE, attach=None, fails=True).log


@pytest.mark.parametrize("script", ["train_network", "sdxl_train"])
def test_samples_come_from_the_average(train, script):
    """The saved model, loaded into a run that has no average, draws the same picture."""
    flags = f"{ADAMW_ADV} --learning_rate 1e-2 --sample_prompts prompts.txt"
    plain = train(f"{flags} --sample_every_n_steps 2", epochs=1)
    averaged = train(f"{flags} --sample_every_n_steps 2 --optimizer_args ema_decay=0.75", epochs=1)
    load = "--network_weights" if script == "train_network" else "--pretrained_model_name_or_path"
    loaded = train(f"{flags} --sample_at_first {load} {averaged.folder.name}/out.safetensors", epochs=1, attach=None)
    assert loaded.sample() == averaged.sample() != plain.sample()


@pytest.mark.parametrize("script", SCRIPTS)
def test_d_is_logged(train, script):
    run = train(f"{PRODIGY} {FUSED * (script in FINE_TUNES)}")
    assert run.d() > 2 * D0
    for part in ("unet", "textencoder") if script == "train_network" else ("unet",):
        logged = run.scalars()[f"lr/d*lr/{part}"]
        assert (len(logged), logged[0], logged[-1]) == pytest.approx((4, D0, run.d()))


@table(
    *((script, "AdamW", "--optimizer_type AdamW") for script in LORAS),
    *((script, "AdamW8bit", "--optimizer_type AdamW8bit --optimizer_args min_8bit_size=256") for script in LORAS),
    ("train_network", "Adafactor", ADAFACTOR),
    ("train_network", "Lion", "--optimizer_type Lion"),
    # While d grows, the two scale eps differently (docs/compatibility.md), and this LoRA's gradients are near 1e-8.
    ("train_network", "Prodigy", "--optimizer_type Prodigy --learning_rate 1 --optimizer_args d_coef=50 eps=1e-20"),
    ("train_network", "AdamWScheduleFree", "--optimizer_type AdamWScheduleFree"),
    ("zimage_train", "fused Adafactor", f"{FUSED} {ADAFACTOR}"),
)
def test_takeover_follows_stock_and_continues_its_state(train, script, flags):
    stock = train(f"{flags} {EACH_EPOCH}")
    assert not stock.is_ours()
    for ours in (train(flags, attach=":all"), train(flags, last_of_two(script), stock.state(1), attach=":all")):
        assert ours.is_ours()
        assert gap(ours.weights(), stock.weights(), stock.weights(1)) < (0.1 if "8bit" in flags else 1e-3)


@pytest.mark.parametrize("script", ["zimage_train_network"])
def test_adamw_goes_from_us_to_stock_and_back(train):
    flags = "--optimizer_type AdamW"
    stock = train(f"{flags} {EACH_EPOCH}", epochs=3, attach=None)
    state = None
    for attach in (":all", None, ":all"):
        run = train(flags, epochs=1, resume=state, attach=attach)
        state = run.state()
    assert gap(run.weights(), stock.weights(), stock.weights(2)) < 1e-3


@table(
    ("train_network", "lora", PRODIGY),
    ("sdxl_train", "fused", f"{FUSED} {BF16} {OURS} optimizer='ADAFACTOR'"),
    ("sdxl_train", "blocks", f"--fused_optimizer_groups 3 {OURS} optimizer='ADAMW'"),
    ("zimage_train_network", "lora", PRODIGY),
)
def test_diagnostics_name_its_layers_and_change_nothing(train, flags):
    plain, watched = (
        train(flags),
        train(f"{flags} diagnostics=True diagnostics_every=2 diagnostics_dir='{{out}}/records'"),
    )
    assert_same(watched.weights(), plain.weights())
    history = read_history(watched.folder / "records")
    assert (history.steps, history.remarks) == ([1, 2, 4], [])
    assert all(layer.name.endswith(("weight", "bias")) for layer in history.layers)
    assert {layer.is_adapter for layer in history.layers} == {PRODIGY in flags}
