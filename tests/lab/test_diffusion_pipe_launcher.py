"""The copy of a config that a sweep gives diffusion-pipe."""

from pathlib import Path

import pytest

from stepforge.errors import ConfigError
from stepforge.lab.studies.launchers import LAUNCHERS
from stepforge.lab.studies.launchers.launcher import Run
from stepforge.plugins.diffusion_pipe.plugin import SEED_VARIABLE
from stepforge.preflight.draft import Draft
from stepforge.trainer_files.documents import read_document

CONFIG = """\
output_dir = 'mine'
eval_datasets = [{name = 'held', config = 'held.toml'}]
eval_every_n_epochs = 1
save_every_n_examples = 100
checkpoint_every_n_minutes = 5
resume_from_checkpoint = true
regenerate_cache = true
[optimizer]
type = 'adamw'
lr = 1e-4
[monitoring]
enable_wandb = true
wandb_api_key = 'private'
"""


def launcher_of(text, folder):
    (path := folder / "job.toml").write_text(text)
    return LAUNCHERS["diffusion-pipe"](Draft(read_document(path)).reader, folder, Path("python"))


def test_a_run_keeps_to_its_folder_and_the_config_stays(tmp_path):
    (folder := tmp_path / "run").mkdir()
    launcher = launcher_of(CONFIG, tmp_path)
    copy = launcher.write(run := Run(folder, tmp_path / "cache", 3))
    assert (tmp_path / "job.toml").read_text() == CONFIG
    assert read_document(copy).data == dict(
        output_dir=str(folder / "output"),
        eval_datasets=[dict(name="held", config="held.toml")],
        eval_before_first_step=False,
        save_every_n_steps=10**9,
        optimizer=dict(type="adamw", lr=1e-4),
    )
    command = launcher.command(copy, run)
    script = command.index("train.py")
    assert command[script:-1] == ["train.py", "--deepspeed", "--config", str(copy)]
    assert command[-1] == command[script - 1]  # the script would put its own default in place of the launcher's port
    assert launcher.variables(run)[SEED_VARIABLE] == "3"


@pytest.mark.parametrize("stages, visible, used", [(1, "", "0"), (2, "", "0,1"), (1, "2, 3", "2,3"), (2, "1", None)])
def test_the_runs_use_the_visible_cards_or_one_for_each_stage(stages, visible, used, tmp_path, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
    launcher = launcher_of(f"pipeline_stages = {stages}\n{CONFIG}", tmp_path)
    if used is None:
        with pytest.raises(ConfigError, match="a multiple of 2"):
            launcher.check()
    else:
        assert f"={used}." in launcher.check()[0]
        assert launcher.variables(Run(tmp_path, tmp_path, 0))["CUDA_VISIBLE_DEVICES"] == used
