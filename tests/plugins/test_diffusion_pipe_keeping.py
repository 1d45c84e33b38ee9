"""keep_best in a miniature diffusion-pipe. checkouts/test_diffusion_pipe_best.py runs the real one."""

import sys
from types import SimpleNamespace

import pytest
import tomlkit
import torch

import stepforge
from stepforge import ConfigError, OptimizerConfig
from stepforge.best.keeper import BACKUP, LEVELS
from stepforge.diagnostics.scores import OUT_OF_PATIENCE, Scores
from stepforge.jobs.trainers.diffusion_pipe import EVAL_CURE
from stepforge.preflight.verdict import check
from stepforge.trainer_files.documents import read_document
from support import assert_same, make_params, run
from trainer_files import pipe, written

HELD_OUT = {"a.png": 0.9, "b.png": 1.1}  # the one weight is trained towards 3, and passes these on its way
STEPS, RATE = 200, 0.01


class Images:
    """One bucket with one folder, each of whose images is repeated."""

    def __init__(self, path):
        order = [{"image_spec": [None, name]} for name in HELD_OUT]
        self.directory_datasets = [SimpleNamespace(path=path, iteration_order=order, size_bucket=(1.0, 8, 8, 1))]

    def post_init(self, *_):
        self.iteration_order = [(0, index) for index in range(2 * len(HELD_OUT))]
        self.buckets = [SimpleNamespace(datasets=self.directory_datasets, iteration_order=self.iteration_order)]


class Loader:
    def __init__(self, dataset, *_, **__):
        self.targets = [[*HELD_OUT.values()][index % len(HELD_OUT)] for _, index in dataset.iteration_order]

    def __len__(self):
        return len(self.targets)

    def reset(self):
        self.left = iter(self.targets)

    def set_eval_quantile(self, level):
        self.level = level


def train(trainer, folder, trains_on="train", **table):
    """The script's globals and the order of its calls. Returns the weight after each step."""
    script, model = vars(sys.modules["pipe_train"]), torch.nn.ParameterList([torch.zeros(1)])
    (weight,), weights, modes = model, [], ["training"]
    engine = script["DeepSpeedEngine"]()

    def train_batch():
        assert modes[-1] == "training"
        (loss := (weight - 3).square().sum()).backward()
        engine.optimizer.step()
        engine.optimizer.zero_grad()
        engine.global_steps += 1
        return loss.detach()

    def eval_batch(batch, num_micro_batches):
        assert modes[-1] == "inference"
        return (weight - batch[0]).square() + batch[1]

    def save(path):
        path.mkdir()
        torch.save(weight.data, path / "model.pt")

    vars(engine).update(train_batch=train_batch, eval_batch=eval_batch, reset_activation_shape=list, global_steps=0)
    saver = SimpleNamespace(is_adapter=True, save_adapter=save, process_step=lambda: None)
    saver.save_checkpoint = lambda: (folder / f"global_step{engine.global_steps}").mkdir()
    script["model"].prepare_block_swap_inference = lambda disable_block_swap: modes.append("inference")
    script["model"].prepare_block_swap_training = lambda: modes.append("training")
    config = dict(optimizer=dict(table, lr=RATE), eval_datasets=["held.toml"], epochs=1, max_steps=STEPS)
    script.update(config=config, model_engine=engine, pipeline_model=model, parameters_to_train=[weight], saver=saver)
    script.update(train_data=Images(folder / trains_on), eval_data_map={"held": Images(folder / "held")})
    script.update(dataset_util=SimpleNamespace(PipelineDataLoader=Loader), run_dir=folder, steps_per_epoch=1000)
    script.update(is_main_process=lambda: True, empty_cuda_cache=list, disable_block_swap_for_eval=False)
    script["get_data_iterator_for_step"] = lambda loader, *_, **__: (next(loader.left), loader.level)
    script.pop("final_model_name", None)
    engine._configure_optimizer(trainer.get_optimizer, [weight])
    while len(weights) < config["max_steps"]:
        script["step"] = len(weights) + 1
        engine.train_batch()
        weights.append(weight.item())
        script["is_main_process"]()
        saver.process_step()
    script["final_model_name"] = "last"
    saver.save_checkpoint()
    script["is_main_process"]()
    return weights


@pytest.mark.parametrize("name", ["adamw", "stepforge-adamw"])
def test_the_best_is_kept_and_patience_ends_an_unchanged_run(name, attached, tmp_path):
    trainer = attached("diffusion-pipe")
    plain = train(trainer, tmp_path, type=name)
    kept = train(trainer, tmp_path, type=name, keep_best=True, keep_best_every=10, keep_best_decay=0, patience=2)
    step = min(range(10, STEPS, 10), key=lambda step: abs(plain[step - 1] - 1))
    assert kept == plain[: step + 20]
    scores = Scores.read(tmp_path / "best.scores.json")
    assert (scores.ended, scores.planned, scores.best.step, scores.last.step) == (
        OUT_OF_PATIENCE,
        STEPS,
        step,
        len(kept),
    )
    expected = [(plain[step - 1] - each) ** 2 + sum(LEVELS) / len(LEVELS) for each in HELD_OUT.values()]
    assert scores.best.losses == pytest.approx(expected)
    assert torch.load(tmp_path / "best/model.pt").item() == plain[step - 1]
    assert (tmp_path / f"global_step{len(kept)}" / BACKUP).is_file()


def test_images_that_are_trained_on_are_not_held_out(attached, tmp_path):
    with pytest.raises(ConfigError, match="trains on all of eval_datasets"):
        train(attached("diffusion-pipe"), tmp_path, "held", type="adamw", keep_best=True)


@pytest.mark.parametrize("spec, kind", [("diffusion-pipe", torch.optim.AdamW), ("diffusion-pipe:all", stepforge.AdamW)])
def test_its_settings_do_not_change_which_optimizer_is_built(spec, kind, attached):
    built = attached(spec).start(make_params(), type="adamw", lr=RATE, keep_best=False, keep_best_every="none")
    assert type(built) is kind


def test_a_presets_switch_is_refused_without_eval_datasets_before_a_model_loads_and_can_be_overridden(
    attached, tmp_path, monkeypatch
):
    stepforge.save_preset(OptimizerConfig("ADAMW", keep_best=True), preset := tmp_path / "mine.json")
    trainer, table = attached("diffusion-pipe"), dict(type="stepforge", preset=str(preset), lr=RATE)
    with monkeypatch.context() as patch:
        patch.setitem(sys.modules, "__main__", SimpleNamespace(config={"optimizer": table}, get_most_recent_run_dir=0))
        with pytest.raises(ConfigError, match="has no eval_datasets"):
            sys.modules["deepspeed"].init_distributed()
    ours, usual = make_params(), make_params()
    expected = run(trainer.start(usual, type="stepforge-adamw", lr=RATE), usual, 2)
    assert_same(run(trainer.start(ours, **table, keep_best=False), ours, 2), expected)


def findings_on_evals(top, folder, lines="keep_best = true"):
    verdict = check(
        read_document(written(pipe("adamw", f"lr = 1e-4\n{lines}", f"save_every_n_steps = 1\n{top}"), folder))
    )
    return verdict, [each for each in verdict.findings if "eval_datasets" in str(each)]


def test_check_asks_for_eval_datasets_and_the_lines_that_it_gives_are_enough(tmp_path):
    assert not findings_on_evals("", tmp_path, "")[1]
    (finding,) = findings_on_evals("", tmp_path)[1]
    lines = "\n".join(line for line in finding.cure.splitlines() if " = " in line)
    assert finding.cure == EVAL_CURE and len(tomlkit.parse(lines)) == 3
    assert not findings_on_evals(lines, tmp_path)[1]


def test_check_names_an_eval_dataset_that_is_only_a_path(tmp_path):
    verdict, (_,) = findings_on_evals("eval_datasets = ['a.toml', {name = 'b', config = 'b.toml'}]", tmp_path)
    assert verdict.cured.data["eval_datasets"] == [dict(name="eval0", config="a.toml"), dict(name="b", config="b.toml")]
