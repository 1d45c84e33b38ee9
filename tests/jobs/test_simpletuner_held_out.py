"""What `stepforge check` says about keep_best in a job of SimpleTuner."""

import json
import re

import pytest

from stepforge.errors import ConfigError
from stepforge.preflight.draft import Draft
from stepforge.trainer_files.documents import read_document

IMAGES = dict(id="images", type="local", instance_data_dir="data/cats", resolution=512, caption_strategy="textfile")
HELD = dict(id="held", type="local", dataset_type="eval", instance_data_dir="data/cats-held")


@pytest.fixture
def draft(tmp_path):
    def make(datasets, **keys):
        job = dict(model_family="flux", model_type="lora", optimizer_config="keep_best=true", learning_rate=1e-4)
        job |= dict(pretrained_model_name_or_path=str(tmp_path), data_backend_config="config/data.json")
        (tmp_path / "config.json").write_text(json.dumps({f"--{key}": value for key, value in (job | keys).items()}))
        (tmp_path / "data.json").write_text(datasets if isinstance(datasets, str) else json.dumps(datasets))
        return Draft(read_document(tmp_path / "config.json"))

    return make


def about_best(draft):
    return {kind: each for kind, each in draft.hazards.items() if "keep_best" in each.problem.message}


@pytest.mark.parametrize(
    ("datasets", "keys", "words"),
    [
        ([IMAGES], {}, "no eval dataset"),
        ([IMAGES, HELD | {"disabled": True}], {}, "no eval dataset"),
        ([IMAGES, HELD | {"instance_data_dir": "data/cats/held"}], {}, "images trains on those"),
        ([IMAGES, HELD], {"num_processes": 2}, "one GPU"),
        ([IMAGES, HELD], {"fsdp_enable": "true"}, "fsdp_enable"),
        ([IMAGES, HELD], {"distillation_method": "lcm"}, "distillation_method"),
        ([IMAGES, HELD], {"model_type": "full", "base_model_precision": "int8-sdnq"}, "quantised"),
    ],
)
def test_what_no_key_cures_has_words_and_no_edit(draft, datasets, keys, words):
    (hazard,) = about_best(draft(datasets, **keys)).values()
    assert words in hazard.problem.message and hazard.problem.cure and not hazard.edits
    assert not about_best(draft(datasets, **keys, optimizer_config="keep_best=false"))


def test_the_suggested_entry_is_like_the_training_data_and_cures_it(draft):
    (hazard,) = about_best(draft([IMAGES])).values()
    entry = json.loads(re.search(r"\{.*\}", hazard.problem.cure)[0])
    assert (entry["resolution"], entry["caption_strategy"]) == (512, "textfile")
    usual = dict(num_processes=1, fsdp_enable="false", deepspeed_config="None", base_model_precision="int8-quanto")
    assert not about_best(draft([IMAGES, entry], **usual))


def test_prefetching_is_cured_by_its_key(draft):
    before = draft([IMAGES, HELD], dataloader_prefetch=True)
    after, edit = before.cured(*about_best(before))
    assert after.document.data["--dataloader_prefetch"] is False and edit.price and not about_best(after)


def test_a_damaged_file_of_datasets_is_named(draft):
    with pytest.raises(ConfigError, match=r"data\.json.*not valid JSON"):
        about_best(draft("[{"))


def test_a_job_resumes_from_its_latest_checkpoint_without_being_told_to(draft, tmp_path):
    assert not draft([IMAGES, HELD], output_dir="out").job.is_continued
    (tmp_path / "out" / "checkpoint-5").mkdir(parents=True)
    assert draft([IMAGES, HELD], output_dir="out").job.is_continued
