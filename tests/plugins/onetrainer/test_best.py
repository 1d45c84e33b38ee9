"""keep_best in a miniature of OneTrainer's loop, and its settings on their way through a config."""

import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from torch import nn

from stepforge.best import keeper
from stepforge.diagnostics.scores import Scores
from stepforge.errors import ConfigError
from stepforge.plugins.onetrainer import form
from stepforge.plugins.onetrainer.best import best_path
from support import assert_same, make_params

KEEP = dict(keep_best=True, keep_best_every=2, keep_best_decay=0.0)


def output_format(suffix):
    return SimpleNamespace(file_extension=lambda: suffix)


class Progress:
    global_step = 0

    def next_step(self, batch_size):
        self.global_step += 1


class Setup:
    """One weight is pulled from 0 to 1. The held-out images want 0.5."""

    def __init__(self, is_continuous):
        self.is_continuous, self.seen = is_continuous, []

    def _get_timestep_discrete(self, num_train_timesteps):
        return torch.tensor([num_train_timesteps // 2])

    def _get_timestep_continuous(self):
        return torch.tensor([0.5])

    def _create_noise(self, generator):
        return torch.randn(1, generator=generator)

    def setup_train_device(self, model, config):
        model.is_on_card = True

    def predict(self, model, batch, config, progress, deterministic=False):
        assert model.is_on_card
        timestep = self._get_timestep_continuous() if self.is_continuous else self._get_timestep_discrete(1000)
        noise = self._create_noise(torch.Generator().manual_seed(0))
        self.seen.append((Path(batch["image_path"][0]).name, timestep.item(), noise.item()))
        return model.lora.dropout(model.weight.expand(64)).mean()

    def calculate_loss(self, model, batch, predicted, config):
        return (predicted - batch["target"]) ** 2


def make_trainer(onetrainer, folder, block, *, is_continuous=False, batches=24, **keys):
    images = [folder / name for name in ("held/b.png", "train/t.png", "held/a.png", "held/b.png")]
    for image in images:
        image.parent.mkdir(exist_ok=True)
        image.touch()
    concepts = [{"path": str(folder / name), "type": kind} for name, kind in [("train", ""), ("held", "VALIDATION")]]
    config = onetrainer.config("SGD", {"concepts": concepts}, **block)
    vars(config).update(
        dict(output_model_destination=folder / "out.pt", output_model_format=output_format(".pt"), model_type=None),
        **dict(output_dtype=SimpleNamespace(torch_dtype=lambda: None), training_method=SimpleNamespace(name="LORA")),
        **dict(gradient_accumulation_steps=2, min_noising_strength=0.0, max_noising_strength=1.0),
        **dict(workspace_dir=folder, continue_last_backup=False),
    )
    vars(config).update(keys)
    dropout, weight, stops = nn.Dropout(0.1), nn.Parameter(torch.zeros(1)), []
    model = SimpleNamespace(
        weight=weight, train_progress=Progress(), optimizer=torch.optim.SGD([weight], 0.04), ema=None
    )
    model.lora = SimpleNamespace(lora_modules={}, modules=dropout.modules, dropout=dropout)
    model.evict, model.is_on_card = lambda: setattr(model, "is_on_card", False), True
    held_out = [{"image_path": [str(image)], "target": torch.tensor(0.5)} for image in images]
    loader = SimpleNamespace(get_data_set=lambda: SimpleNamespace(start_next_epoch=lambda: torch.rand(1)))
    loader.get_data_loader = lambda: held_out

    def save(model, model_type, output_model_format, output_model_destination, dtype):
        torch.save(model.weight.item(), output_model_destination)

    def loop():
        onetrainer.create_lr_scheduler(config, model.optimizer, 0, 1, batches, 2)
        while (step := model.train_progress.global_step) < batches and not stops:
            batch = {"image_path": ["t.png"], "target": 1.0}
            predicted = trainer.model_setup.predict(model, batch, config, model.train_progress)
            trainer.model_setup.calculate_loss(model, batch, predicted, config).backward()
            if step % 2:
                model.optimizer.step()
                model.optimizer.zero_grad()
                trainer.tensorboard.add_scalar("loss/train_step", float(step))
            model.train_progress.next_step(1)

    trainer = onetrainer.GenericTrainer(config)
    vars(trainer).update(
        dict(model=model, parameters=[weight], model_setup=Setup(is_continuous), train_device=torch.device("cpu")),
        **dict(model_saver=SimpleNamespace(save=save), commands=SimpleNamespace(stop=lambda: stops.append(True))),
        **dict(tensorboard=SimpleNamespace(add_scalar=lambda tag, scalar_value: None), one_step_trained=False),
        **dict(callbacks=SimpleNamespace(on_update_status=str), create_data_loader=lambda *_, is_validation: loader),
        loop=loop,
    )
    torch.manual_seed(0)
    return trainer


def scores_in(folder):
    return Scores.read(folder / "out-best.scores.json")


@pytest.mark.parametrize("method", ["LORA", "FINE_TUNE"])
def test_it_saves_the_best_of_an_optimizer_that_is_not_ours_and_changes_no_bit(method, onetrainer, tmp_path):
    trained = []
    for block in ({}, KEEP):
        (trainer := make_trainer(onetrainer, tmp_path, block, training_method=SimpleNamespace(name=method))).train()
        trained.append((trainer.model.weight.detach(), torch.get_rng_state()))
    assert_same(*trained)
    scores, saved = scores_in(tmp_path), torch.load(tmp_path / "out-best.pt")
    assert [(each.step, each.training) for each in scores.scores[:3]] == [(0, None), (2, 2.0), (4, 6.0)]
    assert (scores.best.step, scores.planned) == (4, 12) and scores.best.loss == pytest.approx((saved - 0.5) ** 2)
    assert onetrainer.plugin.length.kind == "long" and keeper.listeners == []


@pytest.mark.parametrize(
    ("keys", "timesteps"),
    [
        ({}, [125, 375, 625, 875]),
        (dict(is_continuous=True), [0.125, 0.375, 0.625, 0.875]),
        (dict(min_noising_strength=0.5), [562, 687, 812, 937]),
    ],
)
def test_each_held_out_image_is_scored_once_at_four_timesteps_with_its_own_noise(keys, timesteps, onetrainer, tmp_path):
    (trainer := make_trainer(onetrainer, tmp_path, KEEP, batches=4, **keys)).train()
    seen = trainer.model_setup.seen
    first, training, second = seen[:8], seen[8:12], seen[12:20]
    assert [each[:2] for each in first] == [(name, step) for name in ("a.png", "b.png") for step in timesteps]
    assert first == second and len({noise for *_, noise in first}) == 8
    assert {each[:2] for each in training} <= {("t.png", 500), ("t.png", 0.5)}


@pytest.mark.parametrize("has_ranks", [False, True])
def test_patience_stops_this_run_as_the_stop_button_does(has_ranks, onetrainer, tmp_path):
    trainer, ranks = (
        make_trainer(onetrainer, tmp_path, KEEP | {"patience": 1}),
        sys.modules["modules.util.multi_gpu_util"],
    )
    if has_ranks:
        ranks.is_enabled, ranks.global_commands, trainer.commands = lambda: True, trainer.commands, None
    trainer.train()
    assert (trainer.model.train_progress.global_step, scores_in(tmp_path).ended) == (12, "patience")
    (trainer := make_trainer(onetrainer, tmp_path, {})).train()
    assert trainer.model.train_progress.global_step == 24


def test_the_last_weights_are_its_emas(onetrainer, tmp_path):
    trainer = make_trainer(onetrainer, tmp_path, KEEP)
    trainer.model.ema = onetrainer.EMAModuleWrapper([torch.tensor([0.25])], 0.9)
    trainer.train()
    assert scores_in(tmp_path).last.loss == 0.25**2 and trainer.model.weight > 0.8


def test_a_failed_save_puts_the_model_back_on_the_card(onetrainer, tmp_path, caplog):
    trainer = make_trainer(onetrainer, tmp_path, KEEP, training_method=SimpleNamespace(name="FINE_TUNE"))
    trainer.model_saver.save = lambda model, kind, form, output_model_destination, dtype: Path("/no/such").read_text()
    trainer.train()
    assert trainer.model.train_progress.global_step == 24 and "training goes on" in caplog.text


@pytest.mark.parametrize("is_named", [False, True])
def test_only_a_backup_gets_the_average_and_a_run_continues_from_it(is_named, onetrainer, tmp_path, caplog):
    block = dict(keep_best=True, keep_best_every=2)
    first = make_trainer(onetrainer, tmp_path, block, batches=8)
    first.model_saver.save = lambda model, kind, form, output_model_destination, dtype: Path(
        output_model_destination
    ).mkdir(parents=True)
    first.train()
    for name in ("backup/1", "save/1"):
        first.model_saver.save(first.model, None, None, str(tmp_path / name), None)
    assert list(tmp_path.rglob(keeper.BACKUP)) == [tmp_path / "backup/1" / keeper.BACKUP]
    names = SimpleNamespace(lora=is_named and tmp_path / "backup/1", embedding=None, base_model="")
    resuming = dict(continue_last_backup=not is_named, get_last_backup_path=lambda: tmp_path / "backup/1")
    second = make_trainer(onetrainer, tmp_path, block, batches=12, model_names=lambda: names, **resuming)
    second.model.train_progress.global_step = 8
    second.train()
    assert [each.step for each in scores_in(tmp_path).scores] == [0, 2, 4, 6] and "no average" not in caplog.text


@pytest.mark.parametrize(
    ("output", "suffix", "best"),
    [
        ("v1.5.safetensors", ".safetensors", "v1.5-best.safetensors"),
        ("v1.5", ".safetensors", "v1.5-best.safetensors"),
        ("folder", ".safetensors", "folder/my-best.safetensors"),
        ("folder/", "", "folder-best"),
    ],
)
def test_the_best_lies_beside_the_output(output, suffix, best, tmp_path):
    (tmp_path / "folder").mkdir()
    keys = dict(output_model_destination=f"{tmp_path}/{output}", output_model_format=output_format(suffix))
    assert best_path(SimpleNamespace(**keys, save_filename_prefix="my-")) == tmp_path / best


@pytest.mark.parametrize(
    ("edits", "concepts", "block", "words"),
    [
        ([], [{"path": "images"}], {}, "no validation concept.*Add Concept"),
        ([], None, {"patience": 2.5}, "patience must be"),
        ([("def train(", "def fit(")], None, {}, "keep_best cannot follow a run"),
    ],
)
def test_a_run_in_which_it_cannot_work_is_refused_at_its_start(edits, concepts, block, words, updated):
    onetrainer = updated(*edits)
    with pytest.raises(ConfigError, match=words):
        onetrainer.create("SGD", make_params(), data={"concepts": concepts}, keep_best=True, **block)
    assert onetrainer.create("SGD", make_params(), data={"concepts": concepts}).stock == "SGD"


@pytest.mark.parametrize("name", ["SGD", "ADAMW", "ADAMW_ADV", "SOAP"])
@pytest.mark.parametrize("where", ["optimizer", "optimizer_defaults"])
def test_either_block_serves_the_window_and_the_command_line(name, where, onetrainer):
    block = {"optimizer": name, "keep_best": True, "patience": 3}
    data = {"optimizer": {"optimizer": name}} | {where: block if where == "optimizer" else {name: block}}
    config = onetrainer.TrainConfig().from_dict(data)
    assert [(each.keep_best, each.patience) for each in (config.optimizer, config.optimizer_defaults[name])] == [
        (True, 3)
    ] * 2
    assert hasattr(onetrainer.start(config, make_params()), "stock") is (name in ("SGD", "ADAMW"))
    shown = form.best_form(form.best_specs(), config.to_dict() | {"concepts": []})
    assert shown.fields["patience"].shown == "3" and "no validation concept" in shown.fields["keep_best"].error
