"""The ways into transformers' Trainer, Lightning, PEFT and diffusers, on the real libraries."""

import pickle

import pytest
import torch
from torch import nn

import stepforge
from stepforge import ConfigError, for_trainer, save_averages

pytestmark = pytest.mark.slow
KINDS = {"ema": dict(optimizer="ADAMW", ema_decay=0.8), "schedule-free": dict(optimizer="SCHEDULE_FREE_ADAMW")}
both_kinds = pytest.mark.parametrize("settings", KINDS.values(), ids=KINDS)


def weights(model):
    return {name: param.detach().clone() for name, param in model.named_parameters() if param.requires_grad}


def same(got, want):
    torch.testing.assert_close({name: got[name] for name in want}, want, rtol=0, atol=0)


def gpt(**lora):
    transformers = pytest.importorskip("transformers")
    torch.manual_seed(0)
    sizes = dict(vocab_size=20, n_positions=8, n_embd=8, n_layer=1, n_head=2, bos_token_id=0, eos_token_id=0)
    model = transformers.GPT2LMHeadModel(transformers.GPT2Config(**sizes))
    if not lora:
        return model
    peft = pytest.importorskip("peft")
    return peft.get_peft_model(model, peft.LoraConfig(**lora, fan_in_fan_out=True))


def trainer_for(model, folder, settings, **arguments):
    from transformers import Trainer, TrainingArguments

    rows = torch.randint(20, (16, 8), generator=torch.Generator().manual_seed(0))
    data = [{"input_ids": row, "labels": row} for row in rows]
    usual = dict(max_steps=6, save_steps=4, learning_rate=3e-2, use_cpu=True, report_to=[], disable_tqdm=True)
    given = TrainingArguments(str(folder), **usual | arguments)
    ours = for_trainer(given, **settings, compile=False)
    return Trainer(model, given, train_dataset=data, eval_dataset=data, optimizer_cls_and_kwargs=ours)


@both_kinds
@pytest.mark.parametrize("arguments", [{}, dict(eval_strategy="steps", eval_steps=2)], ids=["plain", "evaluating"])
def test_the_trainer_saves_the_average_and_resumes_exactly(tmp_path, settings, arguments):
    whole = trainer_for(gpt(), tmp_path / "whole", settings, **arguments)
    whole.train()
    assert [group["initial_lr"] for group in whole.optimizer.param_groups] == [3e-2] * 2
    average = weights(whole.model)
    same(weights(type(whole.model).from_pretrained(tmp_path / "whole/checkpoint-6")), average)
    whole.optimizer.eval()
    same(weights(whole.model), average)
    whole.optimizer.train()
    assert not torch.equal(whole.model.lm_head.weight, average["transformer.wte.weight"])
    resumed = trainer_for(gpt(), tmp_path / "resumed", settings, **arguments)
    resumed.train(str(tmp_path / "whole/checkpoint-4"))
    same(weights(resumed.model), average)
    resumed.optimizer.train()
    same(weights(resumed.model), weights(whole.model))


@both_kinds
def test_the_trainers_best_model_is_the_one_that_is_saved(tmp_path, settings):
    worst = dict(load_best_model_at_end=True, metric_for_best_model="loss", greater_is_better=True)
    trainer = trainer_for(gpt(), tmp_path, settings, eval_strategy="steps", eval_steps=2, save_steps=2, **worst)
    trainer.train()
    trainer.save_model(tmp_path / "final")
    assert trainer.state.best_global_step == 2
    same(*(weights(type(trainer.model).from_pretrained(tmp_path / name)) for name in ("final", "checkpoint-2")))
    assert trainer.evaluate()["eval_loss"] == pytest.approx(trainer.state.best_metric)


def test_the_trainers_way_in_refuses_a_second_rate():
    from transformers import TrainingArguments

    with pytest.raises(ConfigError, match="TrainingArguments first"):
        for_trainer("lora-adamw")
    with pytest.raises(ConfigError, match="takes no lr"):
        for_trainer(TrainingArguments("unused", use_cpu=True), "lora-adamw", lr=1.0)


@both_kinds
def test_peft_saves_and_merges_the_average(tmp_path, settings):
    from safetensors.torch import load_file

    def trained(wrap):
        model = gpt(r=2)
        optimizer = wrap(stepforge.Optimizer(model.parameters(), 0.1, **settings, compile=False))
        for _ in range(3):
            model(rows := torch.arange(8)[None], labels=rows).loss.backward()
            optimizer.step()
        return model, optimizer

    (model, _), (plain, optimizer) = trained(save_averages), trained(lambda each: each)
    optimizer.eval()
    for name, each in (("ours", model), ("plain", plain)):
        each.save_pretrained(tmp_path / name)
    same(*(load_file(tmp_path / name / "adapter_model.safetensors") for name in ("ours", "plain")))
    same(model.merge_and_unload().state_dict(), dict(plain.merge_and_unload().state_dict()))


def test_peft_saves_the_average_of_a_prompt():
    peft = pytest.importorskip("peft")
    model = peft.get_peft_model(gpt(), peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2))
    optimizer = save_averages(stepforge.Optimizer(model.parameters(), 0.1, **KINDS["ema"], compile=False))
    model(rows := torch.arange(4)[None], labels=rows).loss.backward()
    optimizer.step()
    saved = peft.get_peft_model_state_dict(model)["prompt_embeddings"]
    optimizer.eval()
    assert torch.equal(saved, model.prompt_encoder.default.embedding.weight)


def test_a_pipeline_samples_and_saves_the_average(tmp_path):
    diffusers = pytest.importorskip("diffusers")
    blocks = dict(down_block_types=["DownBlock2D"], up_block_types=["UpBlock2D"], block_out_channels=[8])
    unet = diffusers.UNet2DModel(4, **blocks, norm_num_groups=2, layers_per_block=1)
    pipeline = diffusers.DDPMPipeline(unet, diffusers.DDPMScheduler())
    optimizer = save_averages(stepforge.AdamW(unet.parameters(), 0.01, ema_decay=0.8, compiled_optimizer=False))
    unet(torch.ones(1, 3, 4, 4), 1).sample.square().mean().backward()
    optimizer.step()

    class Later(diffusers.DDPMPipeline):
        def __call__(self):
            return weights(self.unet)

    training, seen = weights(unet), []
    unet.register_forward_pre_hook(lambda *_: seen.append(weights(unet)))
    pipeline(num_inference_steps=1, output_type="np")
    seen.append(Later(unet, pipeline.scheduler)())
    pipeline.save_pretrained(tmp_path)
    same(weights(unet), training)
    optimizer.eval()
    for each in (*seen, weights(diffusers.UNet2DModel.from_pretrained(tmp_path / "unet"))):
        same(each, weights(unet))


@both_kinds
@pytest.mark.parametrize("package", ["lightning.pytorch", "pytorch_lightning"])
def test_lightning_validates_and_saves_the_average_and_resumes_exactly(tmp_path, settings, package):
    lightning = pytest.importorskip(package)
    rows = torch.randn(4, 2, 4, generator=torch.Generator().manual_seed(0))

    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            torch.manual_seed(0)
            self.layer, self.validated = nn.Linear(4, 4), []

        def training_step(self, batch):
            return self.layer(batch).square().mean()

        def validation_step(self, _):
            self.validated.append(weights(self))

        def configure_optimizers(self):
            return save_averages(stepforge.Optimizer(self.parameters(), 0.05, **settings, compile=False))

    def fit(folder, checkpoint=None):
        keep = lightning.callbacks.ModelCheckpoint(tmp_path / folder, "{epoch}", save_top_k=-1)
        quiet = dict(logger=False, enable_progress_bar=False, enable_model_summary=False, num_sanity_val_steps=0)
        trainer = lightning.Trainer(accelerator="cpu", max_epochs=3, callbacks=keep, **quiet)
        trainer.fit(module := Module(), iter_of(rows), iter_of(rows[:1]), ckpt_path=checkpoint)
        return module

    def iter_of(batches):
        return torch.utils.data.DataLoader(list(batches), batch_size=None)

    plain, wanted = Module(), []
    optimizer = stepforge.Optimizer(plain.parameters(), 0.05, **settings, compile=False)
    for _ in range(3):
        for batch in rows:
            optimizer.zero_grad()
            plain.training_step(batch).backward()
            optimizer.step()
        with optimizer.averaged_weights():
            wanted.append(weights(plain))
    whole = fit("whole")
    for epoch, average in enumerate(wanted):
        same(whole.validated[epoch], average)
        same(torch.load(tmp_path / f"whole/epoch={epoch}.ckpt", weights_only=True)["state_dict"], average)
    same(weights(whole), wanted[-1])
    for epoch in (0, 2):
        same(weights(fit(f"resumed {epoch}", tmp_path / f"whole/epoch={epoch}.ckpt")), wanted[-1])
    assert type(pickle.loads(pickle.dumps(whole.trainer.callbacks[-1]))) is lightning.Callback
