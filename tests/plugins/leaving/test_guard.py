"""A trainer's own optimizer is never left to fail on our state, or to start afresh."""

import shlex
import subprocess
import sys
from pkgutil import resolve_name

import pytest
import torch
from bitsandbytes.optim import AdamW8bit

import miniature_trainers
import stepforge
from going_back import ADAM, ADAMW, BNB
from stepforge.cli import main
from stepforge.errors import StateError
from stepforge.plugins.leaving.guard import ResumeStopped, stop_for_shards
from support import clones, gap, make_params, quietly, run

pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="commands are read as sh reads them")


@pytest.fixture
def saved(tmp_path):
    """Saves a run of ours. Gives its file, its weights, and those of three steps later."""

    def save(entry, **settings):
        params, rate = make_params(), 1.0 if entry == "PRODIGY" else 1e-2
        run(ours := quietly(stepforge.Optimizer, params, rate, optimizer=entry, compile=False, **settings), params, 3)
        (path := tmp_path / "my état/optimizer.pt").parent.mkdir()
        torch.save(ours.state_dict(), path)
        return path, clones(params), run(ours, params, 3, 3)

    return save


def command_in(stop):
    python, *words = shlex.split(str(stop.value).splitlines()[-1])
    assert [python, *words[:2]] == [sys.executable, "-m", "stepforge"]
    return words[2:]


@pytest.mark.parametrize(
    ("entry", "settings", "own"),
    [
        ("ADAMW_8BIT", dict(min_8bit_size=100), f"{BNB}AdamW8bit"),
        ("ADAMW", {}, f"{BNB}AdamW"),
        ("ADAMW", dict(ema_decay=0.9), ADAMW),
        ("ADAMW", dict(beta1=0.0), ADAMW),
        ("ADAFACTOR", {}, "transformers.optimization.Adafactor"),
        ("SCHEDULE_FREE_ADAMW", {}, "schedulefree.AdamWScheduleFree"),
    ],
    ids=str,
)
def test_the_run_stops_with_a_command_that_cures_it(entry, settings, own, attached, saved):
    attached("musubi-tuner")
    path, middle, end = saved(entry, **settings)
    optimizer = resolve_name(own)(params := clones(middle))
    with pytest.raises(ResumeStopped, match="cannot read") as stop:
        optimizer.load_state_dict(torch.load(path))
    assert not optimizer.state and main(command_in(stop)) == 0
    optimizer.load_state_dict(torch.load(path.with_name("optimizer-stock.pt")))
    assert gap(run(optimizer, params, 3, 3), end, middle) < (0.1 if "8bit" in own else 1e-3)


@pytest.mark.parametrize(
    ("entry", "settings", "own", "arguments"),
    [
        ("ADAMW", {}, ADAMW, dict(foreach=True)),
        ("ADAMW", dict(amsgrad=True), ADAMW, dict(fused=True)),
        ("ADAM", dict(weight_decay=0.1), ADAM, {}),
        ("LION", {}, "lion_pytorch.Lion", {}),
        ("PRODIGY", dict(d0=1e-3), "prodigyopt.Prodigy", {}),
    ],
    ids=str,
)
def test_a_class_that_reads_our_state_goes_on(entry, settings, own, arguments, attached, saved):
    attached("diffusion-pipe")
    path, middle, end = saved(entry, **settings)
    (optimizer := resolve_name(own)(params := clones(middle), **arguments)).load_state_dict(torch.load(path))
    assert gap(run(optimizer, params, 3, 3), end, middle) < 1e-3
    (group,) = optimizer.state_dict()["param_groups"]
    assert arguments.items() <= group.items() and "stepforge" not in str(group)


@pytest.mark.parametrize("trainer", miniature_trainers.SOURCES)
def test_every_trainer_is_guarded_and_another_algorithm_is_named(trainer, attached, saved):
    attached(trainer)
    path, middle, _ = saved("SOAP")
    with pytest.raises(ResumeStopped, match="stepforge's SOAP, which the trainer's own AdamW cannot continue"):
        torch.optim.AdamW(middle).load_state_dict(torch.load(path))


def test_ai_toolkit_cannot_swallow_the_stop_even_with_its_seams_broken(attached, saved):
    trainer = attached("ai-toolkit:all", ("setup_ema", "start_ema"))
    path, middle, _ = saved("ADAMW", kahan_sum=True, state_precision="int8_sr")
    with pytest.raises(ResumeStopped) as stop:
        trainer.BaseSDTrainProcess(middle, path.parent, "adamw")
    assert command_in(stop) == ["convert", str(path)]


def test_ai_toolkit_gets_an_ordinary_error_from_its_run(attached, saved):
    trainer = attached("ai-toolkit", ("def run(self): pass", "def run(self): self.load()"))
    path, middle, _ = saved("ADAMW_8BIT")
    process = trainer.BaseSDTrainProcess(middle, path.parent.parent, "adamw")
    process.train_config.optimizer_params = {}
    process.load = lambda: AdamW8bit(middle).load_state_dict(torch.load(path))
    with pytest.raises(StateError, match="stepforge convert"):
        process.run()


def test_shards_get_no_command_that_would_refuse_them(attached, saved, tmp_path):
    attached("sd-scripts")
    path, middle, _ = saved("ADAMW_8BIT")
    with pytest.raises(ResumeStopped, match="Finish the run with stepforge"):
        AdamW8bit(middle).load_state_dict(torch.load(path.rename(tmp_path / "zero_pp_rank_0_optim_states.pt")))
    (index := tmp_path / "optimizer_0/.metadata").parent.mkdir()
    index.write_bytes(b"param_groups.0.stepforge_format")
    stop_for_shards(stepforge.AdamW(middle), tmp_path)
    with pytest.raises(ResumeStopped, match="Finish the run with stepforge"):
        stop_for_shards(torch.optim.AdamW(middle), tmp_path)


def test_its_own_state_and_wrappers_around_ours_pass(attached):
    attached("sd-scripts")
    run(optimizer := AdamW8bit(params := make_params()), params, 1)
    (resumed := AdamW8bit(params)).load_state_dict(state_dict=optimizer.state_dict(), move_to_device=False)
    assert len(resumed.state) == len(params)

    class Around(torch.optim.Optimizer):
        def __init__(self, inner):
            super().__init__(params, {})
            self.inner = inner

        def load_state_dict(self, state_dict):
            self.inner.load_state_dict(state_dict)

    run(ours := stepforge.AdamW8bit(params, compiled_optimizer=False), params, 1)
    Around(fresh := stepforge.AdamW8bit(params)).load_state_dict(ours.state_dict())
    assert len(fresh.state) == len(params)


@pytest.mark.slow
def test_the_guard_waits_for_the_trainer_to_import_torch(saved, tmp_path):
    path, *_ = saved("SOAP")
    miniature_trainers.write("diffusion-pipe", tmp_path)
    program = """import sys, stepforge_hook
stepforge_hook.attach("diffusion-pipe")
import utils.saver
assert "torch" not in sys.modules
import torch
torch.optim.AdamW([torch.zeros(1)]).load_state_dict(torch.load(sys.argv[1]))"""
    done = subprocess.run([sys.executable, "-c", program, path], cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 1 and "which the trainer's own AdamW cannot continue" in done.stderr
