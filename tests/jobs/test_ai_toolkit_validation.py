"""What `check` says of a job of ai-toolkit that has keep_best on."""

import json
import re

import pytest

from stepforge.preflight.draft import Draft
from stepforge.trainer_files.documents import read_document
from trainer_files import toolkit, written


@pytest.fixture
def hazards(tmp_path):
    def found(image="held_out/1.png", process=(), is_on=True, **train):
        (tmp_path / "data").mkdir(exist_ok=True)
        if image:
            (tmp_path / image).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / image).touch()
        validation = dict(validation_items=[dict(image_path=image, prompt="")])
        train = {"lr": 1e-4, "optimizer_params": {"keep_best": is_on}, "validation_config": validation, **train}
        process = {"type": "sd_trainer", "datasets": [dict(folder_path=str(tmp_path / "data"))], **dict(process)}
        every = Draft(read_document(written(toolkit(process, **train), tmp_path))).hazards.values()
        return [each for each in every if "keep_best" in each.problem.message]

    return found


@pytest.mark.parametrize(
    ("keys", "cause"),
    [
        (dict(validation_config=None), "lists none"),
        (dict(image=""), "lists none"),  # as its window begins
        (dict(validation_config=dict(validation_items="1.png")), "lists none"),
        (dict(image="data/1.png"), "is in a dataset"),
        (dict(image="data/held_out/1.png"), "is in a dataset"),
        (dict(process=dict(type="concept_slider")), "no held-out loss"),
        (dict(process=dict(embedding=dict(trigger="x"))), "validates without it"),
        (dict(process=dict(model=dict(arch="omnigen2"))), "another target"),
        (dict(process=dict(model=dict(is_xl=True, refiner_name_or_path="r"))), "only the refiner"),
        (dict(merge_network_on_save=True), "resets the network"),
    ],
)
def test_what_stands_in_the_way_is_named_only_while_keep_best_is_on(hazards, keys, cause):
    (hazard,) = hazards(**keys)
    assert cause in hazard.problem.message and hazard.problem.cure and not hazard.edits
    assert not hazards(**keys, is_on=False)


@pytest.mark.parametrize("image", ["data2/1.png", "data/.held_out/1.png", "data/_controls/1.png"])
def test_an_image_that_no_dataset_takes_in_is_held_out(hazards, image):
    assert not hazards(image)


def test_the_line_that_is_offered_is_the_cure(hazards):
    (hazard,) = hazards(validation_config=None)
    assert not hazards(**json.loads("{" + re.search('"validation_config".*}', hazard.problem.cure)[0] + "}"))
