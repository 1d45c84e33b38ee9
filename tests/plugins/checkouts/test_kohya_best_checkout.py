"""keep_best in the real sd-scripts and musubi-tuner, which are found as in `test_kohya_checkouts`."""

import json
import os

import kohya_overfit
import pytest
from safetensors import safe_open
from safetensors.torch import load_file
from test_kohya_checkouts import HERE, SCRIPTS, launched

from stepforge.diagnostics.length import difference
from stepforge.diagnostics.scores import OUT_OF_PATIENCE, Scores
from support import assert_same

pytestmark = [pytest.mark.slow, pytest.mark.skipif(not hasattr(os, "fork"), reason="the launcher forks")]
ON = ["keep_best=True", "keep_best_every=3"]


@pytest.fixture(scope="module")
def train(tmp_path_factory):
    with launched("sd-scripts", folder := tmp_path_factory.mktemp("sd-scripts")) as trainer:
        usual = kohya_overfit.write(folder) | dict(validate_every_n_epochs=1000)

        def train(script="train_network", fails=False, **keys):
            lines = (f"{key} = {json.dumps(value)}\n" for key, value in (usual | keys).items() if value is not None)
            (folder / "config.toml").write_text("".join(lines))
            flags = "--config_file config.toml" + " --output_dir {out} --logging_dir {out}/logs" * (
                "output_dir" not in keys
            )
            return trainer.run(f"{script}.py", flags, fails=fails)

        train.require = trainer.require
        yield train


def scores_of(run):
    return Scores.read(run.folder / "out-best.scores.json")


def metadata(path):
    with safe_open(path, "pt") as file:
        return file.metadata()


def test_an_overfitted_run_leaves_a_best_that_loads_and_beats_the_last(train):
    """The script's own loader and validation judge both files, at other noise and timesteps than ours."""
    run = train(optimizer_args=["keep_best=True", "keep_best_every=5"], max_train_steps=60)
    scores, files = scores_of(run), [run.folder / f"{name}.safetensors" for name in ("out-best", "out")]
    assert 0 < scores.best.step < 60 == scores.planned == scores.last.step
    assert scores.best.loss < min(scores.scores[0].loss, scores.last.loss)
    assert not difference(scores.last, scores.best).is_within_noise
    judging = dict(optimizer_type="SGD", learning_rate=1e-30, max_train_steps=1, validate_every_n_epochs=1)
    judged = []
    for file in files:
        loaded = train(**judging, network_weights=str(file))
        assert "All keys matched" in loaded.log
        judged += loaded.scalars()["loss/validation/epoch_average"]
    print("ours", [(each.step, each.loss) for each in (*scores.scores, scores.last)], "the script's", judged)
    assert judged[0] < judged[1]
    best, last = map(metadata, files)
    assert best.keys() == last.keys() and (best["ss_steps"], last["ss_steps"]) == (str(scores.best.step), "60")


BUSY = dict(network_dropout=0.2, scale_weight_norms=0.05, gradient_accumulation_steps=2, caption_dropout_rate=0.3)
BUSY |= dict(flip_aug=True, train_batch_size=5, max_train_steps=8, save_every_n_epochs=1, save_state=True)


@pytest.mark.parametrize(
    ("arguments", "keys"),
    [
        ([], dict(optimizer_type="AdamWScheduleFree", validate_every_n_steps=3, cache_latents=False)),
        (
            ["optimizer='ADAMW'", "ema_decay=0.5"],
            dict(optimizer_type="stepforge.Optimizer", max_data_loader_n_workers=1, gradient_checkpointing=True),
        ),
    ],
    ids=["its own", "ours"],
)
def test_the_training_stays_the_same_bit_for_bit_and_so_does_a_resumed_one(train, arguments, keys):
    plain, kept = (train(**BUSY, **keys, optimizer_args=arguments + more) for more in ([], ON))
    for epoch in (1, None):
        assert_same(kept.weights(epoch), plain.weights(epoch))
    assert_same(kept.optimizer()["state"], plain.optimizer()["state"])
    whole, files = scores_of(kept), [run.folder / "out.safetensors" for run in (plain, kept)]
    assert len({(each["ss_optimizer"], each["sshs_model_hash"]) for each in map(metadata, files)}) == 1
    plain_resumed = train(**BUSY, **keys, optimizer_args=arguments, resume=str(plain.state(1)))
    resumed = train(
        **BUSY, **keys, optimizer_args=arguments + ON, resume=str(kept.state(1)), output_dir=str(kept.folder)
    )
    assert_same(kept.weights(), plain_resumed.weights())
    after = scores_of(kept)
    assert (after.run, after.planned, after.scores[:2]) == (whole.run, 8, whole.scores[:2])
    assert [each.step for each in after.scores] == [0, 3, 6, 8] and "no average" not in resumed.log


def test_patience_ends_the_run_as_the_script_would_have(train):
    keys = dict(save_every_n_epochs=1, save_last_n_epochs=1, save_state=True, train_batch_size=8)
    run = train(**keys, optimizer_args=[*ON, "patience=2"])
    scores = scores_of(run)
    assert scores.ended == OUT_OF_PATIENCE and scores.steps == scores.best.step + 6 < 50
    assert_same(run.weights(), train(**keys, max_train_steps=scores.steps).weights())
    saved = {path.name for path in run.folder.glob("*.safetensors")}
    assert saved == {"out.safetensors", "out-best.safetensors", f"out-{(scores.steps - 1) // 5:06}.safetensors"}
    assert (run.state() / "stepforge-best.pt").exists()


def test_sdxl_is_scored_with_its_text_encoders_trained(train):
    keys = dict(network_train_unet_only=False, network_args=None, max_train_steps=3)
    run = train("sdxl_train_network", **keys, optimizer_args=ON, max_validation_steps=1, train_batch_size=1)
    first, last = scores_of(run).scores
    assert len(first.losses) == 1 and first.loss != last.loss
    assert load_file(run.folder / "out-best.safetensors").keys() == load_file(run.folder / "out.safetensors").keys()


def test_inpainting_is_scored_with_the_same_masks_every_time(train):
    train.require("library/mask_generator.py")
    keys = dict(train_inpainting=True, cache_latents=False, max_train_steps=3, train_batch_size=1, learning_rate=1e-30)
    first, last = scores_of(train(**keys, optimizer_args=ON)).scores
    assert first.losses == last.losses


def test_flux_is_scored_at_the_fixed_levels_with_swapped_blocks_and_trains_the_same(train):
    keys = dict(network_module="networks.lora_flux", network_args=None, network_dropout=0.1, max_train_steps=4)
    keys |= dict(blocks_to_swap=2, cache_text_encoder_outputs=True, t5xxl_max_token_length=8, sdpa=True)
    keys |= dict(gradient_checkpointing=True, train_batch_size=1, max_validation_steps=1)
    plain, kept = (train(HERE / "kohya_flux", **keys, optimizer_args=arguments) for arguments in ([], ON))
    assert "timesteps: [0.125, 0.375, 0.625, 0.875]" in kept.log
    assert_same(kept.weights(), plain.weights())
    assert metadata(kept.folder / "out-best.safetensors")["ss_timestep_sampling"] == "sigma"


FOLDERS = dict(dataset_config=None, train_data_dir="images", resolution="128")


@pytest.mark.parametrize(
    ("script", "keys", "said"),
    [
        ("train_network", FOLDERS, "validation_split = 0.1"),
        ("train_network", FOLDERS | dict(validation_split=0.6, validation_seed=1), "rounded down"),
        ("train_network", FOLDERS | dict(validation_split=0.5), "Without validation_seed"),
        ("train_db", {}, "train_db.py has none"),
        ("train_textual_inversion", {}, "train_textual_inversion.py has none"),
    ],
)
def test_a_run_without_validation_is_refused_before_its_model_loads(train, script, keys, said):
    run = train(script, fails=True, **keys, optimizer_args=ON, pretrained_model_name_or_path="missing")
    assert said in run.log.strip().splitlines()[-1]


@pytest.mark.parametrize("script", ["zimage_train_network", "zimage_train"])
def test_musubi_tuner_refuses_it_before_its_model_loads(script, tmp_path):
    with launched("musubi-tuner", tmp_path) as trainer:
        flags = f"{SCRIPTS[script][1]} --dit missing --optimizer_type AdamW --optimizer_args keep_best=True"
        assert "musubi-tuner has none" in trainer.run(f"{script}.py", flags, fails=True).log
