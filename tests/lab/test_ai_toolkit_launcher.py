"""The copy of a job that a sweep gives ai-toolkit."""

from pathlib import Path

from stepforge.lab.studies.launchers import LAUNCHERS
from stepforge.lab.studies.launchers.launcher import Run
from stepforge.preflight.draft import Draft
from stepforge.trainer_files.documents import read_document

JOB = """\
job: extension
config:
  name: mine
  process:
    - type: sd_trainer
      training_folder: output
      log_dir: logs
      training_seed: 7
      save: {save_every: 250, push_to_hub: true, dtype: bf16}
      logging: {use_wandb: true}
      network: {type: lora}
      datasets: [{folder_path: "${IMAGES}"}]
      train:
        lr: 1e-4
        start_step: 500
        validation_config:
          validation_items: [{image_path: 1.png}]
"""


def test_a_run_keeps_to_its_folder_and_the_job_stays(tmp_path):
    (path := tmp_path / "job.yml").write_text(JOB)
    (folder := tmp_path / "run").mkdir()
    launcher = LAUNCHERS["ai-toolkit"](Draft(read_document(path)).reader, tmp_path / "toolkit", Path("python"))
    assert launcher.seed == 7
    copy = launcher.write(run := Run(folder, tmp_path / "cache", 3))
    (process,) = read_document(copy).data["config"]["process"]
    assert path.read_text() == JOB and copy == folder / "config.yaml"
    assert (process["training_folder"], process["log_dir"], process["training_seed"]) == (str(folder), "", 3)
    assert process["save"] == dict(save_every=0, push_to_hub=False, dtype="bf16")
    assert not any(process["logging"].values()) and process["datasets"] == [dict(folder_path="${IMAGES}")]
    train = process["train"]
    assert train["validation_config"] == dict(validation_items=[dict(image_path="1.png")], validate_every_n_steps=0)
    assert train["disable_sampling"] and train["start_step"] == 0
    assert launcher.command(copy, run) == ["python", str(tmp_path / "toolkit/run.py"), str(copy)]
