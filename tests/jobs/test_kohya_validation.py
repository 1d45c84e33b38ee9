"""What `stepforge check` says of keep_best in sd-scripts. The counts follow from its `split_train_val`."""

import json

import pytest

from stepforge.preflight.draft import Draft
from stepforge.trainer_files.documents import read_document

LORA = dict(optimizer_type="AdamW", learning_rate=1e-4, optimizer_args=["keep_best=True"], train_data_dir="images")
LORA |= dict(network_module="networks.lora", network_dim=4, network_alpha=4)
SPLIT = dict(validation_split=0.1, validation_seed=3)
NONE, UNSEEDED = "this run has none", "Without validation_seed"


@pytest.fixture
def draft(tmp_path):
    def draft(content, sizes=(20,), datasets=None, name="config.toml"):
        for number, size in enumerate(sizes, 1):
            (folder := tmp_path / "images" / f"{number}_cat").mkdir(parents=True)
            for each in range(size):
                (folder / f"{each}.png").touch(), (folder / f"{each}.txt").touch()
        if datasets:
            (tmp_path / "data.json").write_text(json.dumps(datasets))
            content = content | dict(dataset_config="data.json")
        if name == "config.toml":
            content = "".join(f"{key} = {json.dumps(value)}\n" for key, value in content.items())
        (tmp_path / name).write_text(content if isinstance(content, str) else json.dumps(content))
        return Draft(read_document(tmp_path / name))

    return draft


def kinds(draft):
    return [kind for kind, hazard in draft.hazards.items() if hazard.problem.setting == "keep_best"]


def dataset(subset=(), general=(), **keys):
    return dict(general=dict(general), datasets=[keys | dict(subsets=[dict(subset, image_dir="images/1_cat")])])


@pytest.mark.parametrize(
    ("keys", "sizes", "datasets", "said", "is_cured"),
    [
        (dict(optimizer_args=[]), [20], None, None, False),
        (SPLIT, [20], None, None, False),
        (SPLIT, [], None, None, False),  # the folders are on another machine
        (SPLIT, [9, 9], None, NONE, True),  # it validates on one of each, and trains on all nine
        (dict(validation_split=0.1), [20], None, UNSEEDED, True),
        ({}, [1, 1], None, NONE, False),
        (SPLIT | dict(skip_image_resolution="512"), [9, 9], None, None, False),  # so the files' count says nothing
        (SPLIT | dict(prompts_file="prompts.toml"), [20], None, "has none", False),
        (dict(resume="state"), [20], None, NONE, False),
        (SPLIT | dict(in_json="captions.json"), [20], None, NONE, False),
        (SPLIT | dict(deepspeed=True), [20], None, "deepspeed", False),
        ({}, [20], dataset(), NONE, True),
        (SPLIT, [20], dataset(), None, False),
        (SPLIT, [20], dataset(validation_split=0.0), NONE, False),
        ({}, [20], dataset(validation_split=1.0), None, False),
        ({}, [20], dataset(general=SPLIT), None, False),
        ({}, [20], dataset(validation_split=0.2), UNSEEDED, True),
        ({}, [20], dataset(dict(is_reg=True), **SPLIT), NONE, False),
        ({}, [20], dataset(dict(metadata_file="captions.json"), **SPLIT), NONE, False),
        (dict(dataset_config="elsewhere.toml"), [], None, None, False),
    ],
)
def test_it_sees_whether_any_image_is_held_out(draft, keys, sizes, datasets, said, is_cured):
    found = kinds(job := draft(LORA | keys, sizes, datasets))
    assert [said in kind for kind in found] == [True] * bool(said)
    assert any(map(job.cured, found)) == is_cured


@pytest.mark.parametrize(
    ("sizes", "share", "price"),
    [([30, 15], 0.1, "4 of the 45"), ([12], 0.2, "2 of the 12"), ([3], 0.34, "1 of the 3"), ([], 0.1, "A tenth")],
)
def test_the_cure_suits_the_folders_and_says_its_price(draft, sizes, share, price):
    cured, edit = (job := draft(LORA, sizes)).cured(*kinds(job))
    assert cured.document.data == LORA | dict(validation_split=share, validation_seed=0, validate_every_n_epochs=10**6)
    assert edit.price.startswith(price)


def test_the_cure_leaves_the_users_own_validation_settings(draft):
    keys = LORA | dict(validate_every_n_steps=50, validation_seed=7)
    assert (job := draft(keys)).cured(*kinds(job))[0].document.data == keys | dict(validation_split=0.1)


def test_the_gui_gets_flags_since_it_has_no_such_fields(draft):
    keys = dict(optimizer="AdamW", optimizer_args="keep_best=True", LoRA_type="Standard", train_data_dir="images")
    job = draft(keys | dict(learning_rate=1e-4, additional_parameters="--sdpa", **SPLIT), name="gui.json")
    flags = job.cured(*kinds(job))[0].document.data["additional_parameters"]
    assert (
        flags.replace("=", " ") == "--sdpa --validation_split 0.1 --validation_seed 0 --validate_every_n_epochs 1000000"
    )


@pytest.mark.parametrize("field", [{}, {"additional_parameters": ""}])
def test_the_gui_needs_no_flags_of_its_own_for_that(draft, field):
    keys = dict(optimizer="AdamW", optimizer_args="keep_best=True", LoRA_type="Standard", train_data_dir="images")
    job = draft(keys | dict(learning_rate=1e-4, **field), name="gui.json")
    assert job.cured(*kinds(job))[0].document.data["additional_parameters"].strip().startswith("--validation_split")


def test_a_cure_reaches_a_rate_among_the_guis_flags(draft):
    keys = dict(optimizer="Prodigy", LoRA_type="Standard", train_data_dir="images", learning_rate=1)
    job = draft(keys | dict(additional_parameters="--unet_lr 0.0001"), name="gui.json")
    (kind,) = [kind for kind, hazard in job.hazards.items() if "implausible" in hazard.problem.message]
    assert job.cured(kind)[0].document.data["additional_parameters"].replace("=", " ") == "--unet_lr 1.0"


@pytest.mark.parametrize(
    ("script", "said"),
    [
        ("flux_train_network", NONE),
        ("sdxl_train", "sdxl_train.py has none"),
        ("train_textual_inversion", "train_textual_inversion.py has none"),
        ("train_control_net", "train_control_net.py has none"),
    ],
)
def test_only_the_networks_scripts_have_validation(draft, script, said):
    flags = "--optimizer_type AdamW --learning_rate 1e-4 --optimizer_args keep_best=True --train_data_dir images"
    (kind,) = kinds(job := draft(f"accelerate launch {script}.py {flags}\n", name="train.sh"))
    assert said in kind and bool(job.cured(kind)) == (said == NONE)
