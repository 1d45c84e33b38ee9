"""The copies of a SimpleTuner config that a sweep runs."""

import json
from pathlib import Path

import pytest
import tomlkit

from stepforge.errors import ConfigError
from stepforge.lab.studies.copies import launcher_of
from stepforge.lab.studies.launchers.launcher import Run
from stepforge.trainer_files.documents import read_document

JOB = dict(model_family="flux", model_type="lora", learning_rate=1e-4, optimizer_config="keep_best=true")
JOB |= dict(data_backend_config="config/data.json", output_dir="mine", logging_dir="/mine/logs", cache_dir_text="mine")
LOUD = dict(push_to_hub="true", report_to="wandb", webhook_config="mine.json", post_upload_script="mine.sh")
LOUD |= dict(resume_from_checkpoint="latest", checkpointing_steps=5, delete_unwanted_images=True)
DATASETS = [
    dict(id="a", type="local", instance_data_dir="{output_dir}/a", cache_dir_vae="mine", delete_nsfw_images=True),
    dict(id="b", type="local", dataset_type="eval", instance_data_dir="b"),
    dict(id="c", type="local", dataset_type="text_embeds", cache_dir="{output_dir}/texts"),
    dict(id="d", type="aws", disabled=True),
]


@pytest.fixture
def launcher(tmp_path):
    def make(syntax="json", datasets=DATASETS, root="home", **keys):
        (folder := tmp_path / "home/config").mkdir(parents=True, exist_ok=True)
        job = {f"--{key}": value for key, value in (JOB | keys).items()}
        (folder / f"config.{syntax}").write_text((json if syntax == "json" else tomlkit).dumps(job))
        (folder / "data.json").write_text(json.dumps(datasets))
        return launcher_of(read_document(folder / f"config.{syntax}"), tmp_path / root, Path("python"))

    return make


@pytest.mark.parametrize("syntax", ["json", "toml"])
def test_a_copy_keeps_to_its_folders_and_tells_nobody(launcher, tmp_path, syntax):
    made, run = launcher(syntax, **LOUD), Run(tmp_path / "run", tmp_path / "cache", 0)
    run.folder.mkdir()
    before = {path: path.read_bytes() for path in (tmp_path / "home/config").iterdir()}
    path = made.write(run)
    copy = json.loads(path.read_text())
    assert made.variables(run)["CONFIG_PATH"] == str(path) and "mine" not in path.read_text()
    assert (copy["output_dir"], copy["optimizer_config"], copy["seed"]) == (str(run.folder), "keep_best=true", 1)
    assert [key for key in LOUD if copy.get(key) not in (None, False, "none")] == ["resume_from_checkpoint"]
    assert copy["resume_from_checkpoint"] == ""
    images, held, texts = json.loads(Path(copy["data_backend_config"]).read_text())
    caches = {images["cache_dir_vae"], held["cache_dir_vae"], texts["cache_dir"]}
    assert [Path(each).parent for each in caches] == [run.cache] * 3
    assert (images["instance_data_dir"], images["delete_nsfw_images"]) == ("mine/a", False)
    assert before == {path: path.read_bytes() for path in before}


@pytest.mark.parametrize(("given", "seed"), [(7, 7), (0, None), (-1, None)])
def test_only_a_seed_that_repeats_counts(launcher, given, seed):
    assert launcher(seed=given).seed == seed


def test_an_installed_package_starts_where_the_configs_paths_begin(launcher, tmp_path):
    assert launcher(root="site-packages").start_folder == tmp_path / "home"


@pytest.mark.parametrize(
    ("changes", "variables", "words"),
    [
        ({"datasets": [dict(id="far", type="aws")]}, "", "bucket of far"),
        ({"data_backend_config": "gone.json"}, "", "file of datasets"),
        ({}, "export CONFIG_PATH=other", "sets CONFIG_PATH"),
    ],
)
def test_what_would_leave_the_sweeps_folders_is_refused(launcher, tmp_path, changes, variables, words):
    made = launcher(**changes)
    (tmp_path / "home/config/config.env").write_text(variables)
    with pytest.raises(ConfigError, match=words):
        made.check()
