"""`stepforge run`, in real processes."""

import json
import subprocess
import sys

import pytest
import torch

from stepforge.cli import main, run

SCRIPT = """
import copy, json, os, pickle, sys
assert "torch" not in sys.modules
import torch
from torch.optim import AdamW
import neighbour

def train(rank):
    torch.manual_seed(0)
    model = torch.nn.Linear(4, 4)
    optimizer = AdamW(model.parameters(), lr=0.1)
    for _ in range(3):
        model(torch.ones(4)).square().sum().backward()
        optimizer.step()
    found = dict(module=type(optimizer).__module__, argv=sys.argv, folder=sys.path[0])
    if "--save" in sys.argv:
        found["is_average"] = not torch.equal(model.state_dict()["weight"], model.weight)
    own = torch.optim.SGD(model.parameters(), lr=0.1) if "--sgd" in sys.argv else optimizer
    copies = copy.deepcopy(own), pickle.loads(pickle.dumps(own))
    found["own"] = [len(each.param_groups[0]["params"]) for each in copies]
    with open(f"rank {rank}.json", "w") as file:
        json.dump(found, file)

if __name__ == "__main__":
    if "--spawn" in sys.argv:
        torch.multiprocessing.spawn(train)
    else:
        train(os.environ.get("RANK", 0))
    sys.exit(7 * ("--fail" in sys.argv))
"""
SHARDED = """
import json, torch, torch.distributed as dist, torch.distributed.checkpoint as checkpoint
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.fsdp import fully_shard

def build():
    torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.Linear(4, 5), torch.nn.Linear(5, 1))
    fully_shard(model, mesh=dist.init_device_mesh("cpu", (2,)))
    return model, torch.optim.AdamW(model.parameters(), lr=0.5)

def train(model, optimizer):
    for step in range(3):
        model(torch.full((4,), step + 1.0 + dist.get_rank())).square().sum().backward()
        optimizer.step()
        optimizer.zero_grad()
    return whole(model.parameters())

def whole(tensors):
    return [each.full_tensor().tolist() for each in tensors]

dist.init_process_group("gloo")
model, optimizer = build()
training = train(model, optimizer)
saved = dict(zip("mo", get_state_dict(model, optimizer)))
checkpoint.save(saved, checkpoint_id="saved")
with optimizer.averaged_weights():
    found = dict(is_average=whole(saved["m"].values()) == whole(model.parameters()))
found["is_training"] = whole(saved["m"].values()) == training
again = build()
checkpoint.load(loaded := dict(zip("mo", get_state_dict(*again))), checkpoint_id="saved")
set_state_dict(*again, model_state_dict=loaded["m"], optim_state_dict=loaded["o"])
found["resumes"] = train(*again) == train(model, optimizer)
with open(f"rank {dist.get_rank()}.json", "w") as file:
    json.dump(found, file)
"""
RUN = ["-m", "stepforge", "run", "ema_decay=0.9", "compile=false"]
TORCHRUN = ["-m", "torch.distributed.run", "--nproc-per-node=2", "--master-addr=127.0.0.1", "--rdzv-backend=c10d"]
TORCHRUN += ["--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
ACCELERATE = ["-m", "accelerate.commands.launch", "--num_processes=1"]
NAME = "my scripts/träin.py"


@pytest.fixture
def started(tmp_path):
    (tmp_path / NAME).parent.mkdir()
    (tmp_path / NAME).write_text(SCRIPT, encoding="utf-8")
    (tmp_path / NAME).with_name("neighbour.py").touch()

    def start(*words, status=0):
        done = subprocess.run([sys.executable, *words], cwd=tmp_path, capture_output=True, timeout=200)
        said = done.stderr.decode(errors="replace")
        assert done.returncode == status, said
        return [json.loads(path.read_text()) for path in sorted(tmp_path.glob("rank *.json"))], said

    return start


@pytest.mark.slow
def test_a_script_keeps_its_arguments_and_exit_status(started, tmp_path):
    arguments = ["--preset", "x", "lr=3", "-h", "--", 'a "b" &', "", "--fail", "--sgd"]
    (found,), said = started(*RUN, NAME, *arguments, status=7)
    folder = str((tmp_path / NAME).parent)
    assert found == dict(module="stepforge.optimizers.adamw", argv=[NAME, *arguments], folder=folder, own=[2, 2])
    assert [line for line in said.splitlines() if line.startswith("stepforge: ")][:2] == [
        "stepforge: torch's AdamW runs on stepforge's core, as ADAMW, with ema_decay=0.9 compile=false.",
        "stepforge: SGD is not taken over, and stays the script's own. stepforge's core does not have it.",
    ]
    assert said.count("nothing used its averaged weights") == 1


@pytest.mark.slow
@pytest.mark.parametrize(
    ("words", "ranks"),
    [
        ([*RUN, NAME, "--spawn"], 1),
        ([*ACCELERATE, *RUN, NAME], 1),
        pytest.param([*TORCHRUN, *RUN, NAME], 2, marks=pytest.mark.skipif(sys.platform != "linux", reason="ranks")),
        ([*RUN, "accelerate", "launch", *ACCELERATE[2:], NAME], 1),
    ],
    ids=["spawn", "under accelerate", "under torchrun", "around accelerate"],
)
def test_every_rank_runs_on_the_core_and_one_of_them_speaks(started, words, ranks):
    found, said = started(*words, "--save")
    assert [(each["module"], each["is_average"]) for each in found] == [("stepforge.optimizers.adamw", True)] * ranks
    assert said.count("runs on stepforge's core") == 1 and "nothing used" not in said


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="needs gloo's ranks")
@pytest.mark.skipif(torch.__version__ < "2.7", reason="its FSDP2 fails on a CPU")
def test_shards_are_saved_as_their_average_and_resume_exactly(started, tmp_path):
    (tmp_path / "sharded.py").write_text(SHARDED)
    found, _ = started(*TORCHRUN, "-m", "stepforge", "run", "--preset", "lora-schedule-free", "sharded.py")
    assert found == [dict(is_average=True, is_training=False, resumes=True)] * 2


@pytest.mark.slow
def test_a_preset_that_would_not_act_stops_the_first_step(started, tmp_path):
    script = "import torch\nclass Mine(torch.optim.AdamW): pass\nMine([torch.zeros(1)]).step()"
    (tmp_path / "own.py").write_text(script)
    _, said = started("-m", "stepforge", "run", "--preset", "lora-adamw", "own.py", status=1)
    assert "builds Mine, which stepforge does not replace" in said.splitlines()[-1]


@pytest.mark.parametrize(
    ("line", "count"),
    [
        ("a.py --preset x", 0),
        ("--preset x lr=1 a.py b=2", 3),
        ("lr=1 --preset=x -m package.train -h", 2),
        ("--help", 1),
        ("runs/lr=1/a.py", 0),
    ],
)
def test_the_words_from_the_script_on_are_the_scripts(line, count):
    assert run.split(line.split()) == (line.split()[:count], line.split()[count:])


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("", "needs SCRIPT"),
        ("missing.py", "no script missing.py"),
        ("train.sh", "no Python script"),
        ("--preset lora-adam a.py", "Did you mean"),
        ("ema_decai=0.9 a.py", "ema_decay"),
        ("ema_decay=2 a.py", "ema_decay must"),
        ("steps=20 a.py", "The script's own arguments follow its name"),
        ("--preset lora-adamw d_coef=2 a.py", "d_coef"),
        ("kohya/train_network.py", "attach sd-scripts --all"),
    ],
)
def test_a_wrong_line_is_refused_before_the_script_starts(tmp_path, monkeypatch, capsys, line, message):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("os.execve", lambda *_: pytest.fail("The script was started."))
    (tmp_path / "kohya/library").mkdir(parents=True)
    for name in ("a.py", "kohya/train_network.py", "kohya/library/adafactor_fused.py"):
        (tmp_path / name).touch()
    assert main(["run", *line.split()]) == 2
    assert message in capsys.readouterr().err
