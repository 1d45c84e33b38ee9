"""keep_best in a stand-in for train_network.py. `test_kohya_best_checkout` has the real one."""

import json
import logging
import random
from argparse import Namespace

import pytest
import torch

import miniature_network_trainer as script
from miniature_network_trainer import Dataset, run
from miniature_trainers import SD_SCRIPTS_0_11
from stepforge import ConfigError, StepforgeWarning
from stepforge.diagnostics.scores import OUT_OF_PATIENCE, Scores
from support import assert_same

ON = ("keep_best=True", "keep_best_every=2")
OURS = dict(optimizer_type="stepforge.Optimizer")


def weights(path):
    return torch.load(path)["1.weight"]


def scores_in(folder):
    return Scores.read(folder / "out-best.scores.json")


def losses_of(path):
    return pytest.approx([(float(weights(path).mean()) - target) ** 2 for target in (0.3, 0.5)], abs=1e-6)


@pytest.mark.parametrize(
    ("attach", "arguments", "keys"),
    [
        ("", [], dict(gradient_accumulation_steps=3)),
        (":all", ["weight_decay=0.1"], {}),
        ("", ["optimizer='ADAMW'", "ema_decay=0.5"], OURS),
        ("", [], dict(optimizer_type="stepforge.AdamWScheduleFree", learning_rate=0.1)),
    ],
)
def test_it_keeps_the_best_and_changes_nothing_else(attach, arguments, keys, attached, tmp_path, monkeypatch):
    handler = logging.Handler()
    handler.emit = lambda record: random.random()  # as rich's does
    monkeypatch.setattr(logging.getLogger("stepforge"), "handlers", [handler])
    library, (plain, kept) = attached(f"sd-scripts{attach}"), (tmp_path / name for name in ("plain", "kept"))
    keys = keys | dict(huggingface_repo_id="some/where", max_train_steps=20)
    assert run(library, plain, *arguments, **keys).events == run(library, kept, *arguments, *ON, **keys).events
    for name in ("out-1.pt", "out.pt", "state-5/optimizer.bin"):
        assert_same(torch.load(kept / name), torch.load(plain / name))
    scores = scores_in(kept)
    assert [each.step for each in scores.scores] == list(range(0, 21, 2)) and scores.planned == 20
    assert 0 < scores.best.step < 20 and scores.best.loss == min(each.loss for each in scores.scores)
    assert (scores.best.losses, scores.last.losses) == (losses_of(kept / "out-best.pt"), losses_of(kept / "out.pt"))
    assert "range" not in vars(script)


def test_an_inpainting_image_has_the_same_mask_at_every_score(attached, tmp_path):
    class Masked(Dataset):
        train_inpainting = True

        def __getitem__(self, index):
            masks.append(self.random_mask((8, 8)))
            return super().__getitem__(index)

    generator = "import random\ndef random_mask(width, height, seed=None): return random.Random(seed).random()"
    library, masks = attached("sd-scripts", sources=SD_SCRIPTS_0_11 | {"library/mask_generator.py": generator}), []
    run(library, tmp_path / "run", *ON, validation=Masked([0.3, 0.5]), max_train_steps=4)
    assert masks[0] != masks[1] and masks == masks[:2] * 4


@pytest.mark.parametrize("sources", [None, SD_SCRIPTS_0_11], ids=["48d368f", "v0.11"])
def test_the_timesteps_are_fixed_for_diffusion_and_for_flow(sources, attached, tmp_path):
    library = attached("sd-scripts", sources=sources)
    levels = run(library, tmp_path / "run", *ON, min_timestep=200, max_train_steps=1).levels
    assert levels == {(step, step, "shift", (step - 200) / 800) for step in (300, 500, 700, 900)}


def test_patience_skips_the_remaining_epochs_and_saves_the_last_weights(attached, tmp_path):
    library, folder = attached("sd-scripts"), tmp_path / "run"
    events = run(library, folder, *ON, "patience=1", "keep_best_decay=0", max_train_steps=40).events
    scores = scores_in(folder)
    assert (scores.ended, scores.best.step, events[1:]) == (OUT_OF_PATIENCE, 8, list(range(1, 11)))
    assert {path.stem for path in folder.glob("*.pt")} == {"out-1", "out-2", "out", "out-best"}
    run(library, tmp_path / "short", max_train_steps=10)
    assert_same(weights(folder / "out.pt"), weights(tmp_path / "short/out.pt"))


def test_a_resumed_run_goes_on_with_its_average_and_its_own_count_of_steps(attached, tmp_path):
    library, folder = attached("sd-scripts"), tmp_path / "run"
    run(library, folder, *ON)
    whole = scores_in(folder)
    run(library, folder, *ON, resume=str(folder / "state-1"))
    assert (scores_in(folder).scores, scores_in(folder).planned) == (whole.scores, 12)
    # The script began to count anew, so it takes its second epoch for the first.
    run(library, folder, *ON, resume=str(folder / "state-2"))
    assert (scores_in(folder).scores[:7], scores_in(folder).steps) == (whole.scores, 16)


def test_it_can_be_switched_on_at_a_resume(attached, tmp_path):
    library, folder = attached("sd-scripts"), tmp_path / "run"
    run(library, folder)
    run(library, folder, *ON, resume=str(folder / "state-2"))
    assert [each.step for each in scores_in(folder).scores] == [8, 10, 12]


@pytest.mark.parametrize(("more", "is_on"), [([], True), (["keep_best=False", "keep_best_every=None"], False)])
def test_a_presets_switch_counts_unless_the_arguments_undo_it(more, is_on, attached, tmp_path):
    (preset := tmp_path / "preset.json").write_text(json.dumps(dict(optimizer="SGD", keep_best=True)))
    run(attached("sd-scripts"), tmp_path / "run", f"preset={preset.as_posix()!r}", *more, **OURS)
    assert (tmp_path / "run/out-best.pt").exists() == is_on


def test_patience_alone_is_said_to_do_nothing(attached, tmp_path):
    with pytest.warns(StepforgeWarning, match="patience has no effect"):
        assert run(attached("sd-scripts"), tmp_path / "run", "patience=1").events[-1] == 12


@pytest.mark.parametrize(
    ("numbers", "keys", "expected"),
    [([1.0, 0.3], {}, [0.09]), ([0.1, 0.2, 0.3, 0.4], dict(max_validation_steps=2), [0.01, 0.09])],
    ids=["one is trained on", "max_validation_steps"],
)
def test_only_some_validation_images_may_count(numbers, keys, expected, attached, tmp_path):
    run(attached("sd-scripts"), tmp_path / "run", *ON, validation=Dataset(numbers), max_train_steps=1, **keys)
    assert scores_in(tmp_path / "run").scores[0].losses == pytest.approx(expected)


@pytest.mark.parametrize(
    ("keys", "said"),
    [
        (dict(validation=False), "Add the lines `validation_split = 0.1` and `validation_seed = 0`"),
        (dict(validation=Dataset([1.0])), "this run has none"),
        (dict(validation=Dataset([0.3], validation_seed=None)), "Without validation_seed"),
        (dict(deepspeed=True), "deepspeed"),
        (dict(output_dir=None), "output_dir"),
        (dict(optimizer_args=["keep_best=True", "patience=-1"]), "patience"),
        (dict(optimizer_args=["keep_best=True weight_decay=0.1"]), "exactly one ="),
    ],
)
def test_a_run_that_cannot_be_scored_is_refused_before_its_model_loads(keys, said, attached, tmp_path, monkeypatch):
    monkeypatch.setattr(script, "range", range, raising=False)  # a refused script ends, but this one stays
    monkeypatch.setattr(script.NetworkTrainer, "load_target_model", lambda self, args, weight_dtype, accelerator: 1 / 0)
    with pytest.raises(ConfigError, match=said):
        run(attached("sd-scripts"), tmp_path / "run", *ON, **keys)


@pytest.mark.parametrize(
    ("name", "edits", "start", "said"),
    [
        ("sd-scripts", [], "verify_training_args", r"train_db\.py has none"),
        ("musubi-tuner", [], "prepare_accelerator", "musubi-tuner has none"),
        ("sd-scripts", [("verify_training_args", "verify")], "get_optimizer", "no longer has verify_training_args"),
    ],
)
def test_a_script_without_validation_refuses_it(name, edits, start, said, attached, monkeypatch):
    monkeypatch.setattr("sys.argv", ["train_db.py"])
    args = Namespace(optimizer_type="AdamW", optimizer_args=ON)
    with pytest.raises(ConfigError, match=said):
        getattr(attached(name, *edits), start)(args, *[[]] * (start == "get_optimizer"))
