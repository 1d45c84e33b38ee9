"""keep_best in a stand-in for SimpleTuner's loop, with a flow model. tests/plugins/checkouts runs the real one."""

import json
from argparse import Namespace

import pytest
import torch

from stand_ins import write_sources
from stepforge.best.keeper import LEVELS
from stepforge.diagnostics.scores import OUT_OF_PATIENCE, Scores
from stepforge.errors import ConfigError

DATA = {
    "simpletuner/helpers/training/collate.py": "def collate_fn(batch): return dict(batch[0])",
    "simpletuner/helpers/training/state_tracker.py": """
import types
class Images:
    instance_data_dir, aspect_ratio_bucket_indices = "held", {"1.0": ["3", "2", "3"]}
    def _validate_and_yield_images_from_samples(self, paths, bucket): return paths
    connect_s2v_samples = connect_conditioning_samples = lambda self, samples: samples
    def __getitem__(self, samples): return {"target": float(samples[0][-1])}
held = dict.fromkeys(("metadata_backend", "sampler", "train_dataset"), Images()) | {"id": "held"}
StateTracker = types.SimpleNamespace(get_data_backends=lambda *_: {"held": held})
""",
}
# One weight climbs from 0 towards its training target of 10, past the held-out targets of 2 and 3.
LOOP = """
    def train(self):
        config, weight = self.config, self.net.weight
        while self.state["global_step"] < config.max_train_steps:
            loss = self.model.loss(batch := self.prepare_batch({"target": 10 + torch.rand(())}), weight)
            loss.backward(); self.optimizer.step(); self.optimizer.zero_grad()
            self.state["global_step"] += 1
            self.train_loss = float(loss.detach())
            self._consume_manual_checkpoint_request()
            if self.state["global_step"] % 4 == 0:
                self.mark_optimizer_eval()
                self.accelerator.save_state(f"{config.output_dir}/checkpoint-{self.state['global_step']}")
                self.mark_optimizer_train()
        return get_peft_model_state_dict([weight])[0]
    def init_resume_checkpoint(self, step):
        if step: self.accelerator.load_state(f"{self.config.output_dir}/checkpoint-{step}")
        self.state = {"global_step": step}
    def prepare_batch(self, batch):
        (level,) = self.config.flow_custom_timesteps or [0]
        return batch | {"extra": level + self.config.caption_dropout_probability + 0 * torch.rand(())}
    def model_predict(self, batch): return self.net.weight
    def _consume_manual_checkpoint_request(self): pass
    init_preprocessing_models = _fsdp2_full_export_failure_guard = _consume_manual_checkpoint_request
    sidecar_optimizer = lycoris_wrapped_network = _attention_max_logits = None
import torch
def _flatten_parameters(groups): return groups[0]
"""
IDLE = """
    def train(self): pass
    def init_resume_checkpoint(self): self.accelerator.load_state()
    init_preprocessing_models = train
    _consume_manual_checkpoint_request = _fsdp2_full_export_failure_guard = train
"""


@pytest.fixture
def train(attached, tmp_path):
    from accelerate import Accelerator

    write_sources(DATA, tmp_path)
    simpletuner = attached("simpletuner", (IDLE, LOOP))

    def run(name, optimizer, arguments, steps=12, resumed=0, kind="eval", **keys):
        (tmp_path / "data.json").write_text(json.dumps([{"dataset_type": kind}]))
        config = Namespace(optimizer=optimizer, optimizer_config=arguments, max_train_steps=steps, use_ema=False)
        vars(config).update(output_dir=tmp_path / name, data_backend_config=tmp_path / "data.json", model_type="lora")
        vars(config).update(lora_type="standard", flow_custom_timesteps=None, caption_dropout_probability=0.5, **keys)
        vars(config).update(input_perturbation=0, scheduled_sampling_max_step_offset=0, scheduled_sampling_reflexflow=0)
        net, accelerator = torch.nn.Linear(1, 1, bias=False), Accelerator(cpu=True)
        torch.nn.init.zeros_(net.weight)

        def save(_models, _weights, folder):
            torch.save(net.weight.detach(), f"{folder}/weight.pt")

        given, build = simpletuner.determine_optimizer_class_with_config(config, False)
        net, built = accelerator.prepare(net, build(net.parameters(), lr=0.5, **given))
        trainer = simpletuner.Trainer(config, built)
        trainer.net, trainer.params_to_optimize, trainer.accelerator = net, [net.weight], accelerator
        trainer.model_hooks = Namespace(save_model_hook=save, training_state_path="state.json", _is_sdnq_model=None)
        trainer.model = Namespace(
            PREDICTION_TYPE=Namespace(name="FLOW_MATCHING"),
            get_trained_component=lambda **_: net,
            loss=lambda batch, prediction: (prediction - batch["target"]).square().sum() + batch["extra"],
        )
        trainer.init_preprocessing_models()
        torch.manual_seed(0)
        trainer.init_resume_checkpoint(resumed)
        return trainer.train()

    return run


def losses_of(weight):
    return pytest.approx([(float(weight) - target) ** 2 + sum(LEVELS) / len(LEVELS) for target in (2, 3)], rel=1e-5)


@pytest.mark.parametrize(("optimizer", "own"), [("torch-adamw", "eps=0.1"), ("stepforge-adamw", "ema_decay=0.5")])
def test_the_best_is_saved_and_the_training_is_as_without(train, tmp_path, optimizer, own):
    last = train("kept", optimizer, f"keep_best_every=1,{own}, keep_best=true")
    assert torch.equal(last, train("plain", optimizer, own))
    record = Scores.read(tmp_path / "kept/best.scores.json")
    assert 1 < record.best.step < 12 and not (tmp_path / "plain/best").exists()
    assert list(record.best.losses) == losses_of(torch.load(tmp_path / "kept/best/weight.pt"))
    assert list(record.last.losses) == losses_of(last)


def test_a_resumed_run_goes_on_with_its_average(train, tmp_path):
    arguments = "stepforge-adamw", "keep_best=true,keep_best_every=2,ema_decay=0.5"
    train("whole", *arguments)
    train("broken", *arguments, steps=4)
    train("broken", *arguments, resumed=4)
    whole, broken = (Scores.read(tmp_path / name / "best.scores.json") for name in ("whole", "broken"))
    assert [each.losses for each in broken.scores] == [each.losses for each in whole.scores]


def test_patience_ends_the_loop(train, tmp_path):
    train("run", "torch-adamw", "keep_best=true,keep_best_every=1,patience=2", steps=100)
    record = Scores.read(tmp_path / "run/best.scores.json")
    assert (record.ended, record.last.step) == (OUT_OF_PATIENCE, record.best.step + 2)


@pytest.mark.parametrize(
    ("arguments", "keys", "words"),
    [
        ("keep_best=true", {"kind": "image"}, '"dataset_type": "eval"'),
        ("keep_best=true", {"dataloader_prefetch": True}, "dataloader_prefetch"),
        ("keep_best=true,patience=soon", {}, "patience"),
    ],
)
def test_a_run_that_cannot_be_scored_does_not_start(train, tmp_path, arguments, keys, words):
    with pytest.raises(ConfigError, match=words):
        train("run", "torch-adamw", arguments, **keys)
    assert not (tmp_path / "run").exists()


def test_a_presets_switch_is_checked_and_obeyed(train, tmp_path):
    (tmp_path / "preset.json").write_text(json.dumps({"optimizer": "ADAMW", "keep_best": True}))
    arguments = "stepforge", f"preset={tmp_path / 'preset.json'}"
    with pytest.raises(ConfigError, match="no eval dataset"):
        train("run", *arguments, kind="image")
    train("run", *arguments)
    assert (tmp_path / "run/best/weight.pt").exists()
