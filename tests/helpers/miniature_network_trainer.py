"""A stand-in for train_network.py: the local names and the order of its calls, around a model of one layer."""

import json
import random
from argparse import Namespace
from pathlib import Path
from types import SimpleNamespace

import torch
from accelerate import Accelerator
from torch import nn

USUAL = dict(optimizer_type="AdamW", optimizer_args=None, learning_rate=0.05, fused_backward_pass=False)
USUAL |= dict(output_name="out", save_model_as="pt", huggingface_repo_id=None, deepspeed=False, resume=None)
USUAL |= dict(gradient_accumulation_steps=1, max_train_steps=12, save_every_n_epochs=1, train_batch_size=1)
USUAL |= dict(min_timestep=None, max_timestep=None, max_validation_steps=None, mixed_precision="no")
USUAL |= dict(timestep_sampling="sigma", sigmoid_scale=1.0, discrete_flow_shift=3.0)


class Dataset:
    """An image is a number, which is also its target. A flip changes its sign."""

    is_training_dataset, validation_split = False, 0.5

    def __init__(self, numbers, validation_seed=0):
        infos = {each: SimpleNamespace(absolute_path=f"{each}.png", caption="", bucket_reso=1) for each in numbers}
        self.image_data, self.validation_seed, self.datasets = infos, validation_seed, [self]
        self.image_to_subset = dict.fromkeys(numbers, SimpleNamespace(flip_aug=True))

    def __getitem__(self, index):
        (key,) = self.bucket_manager.buckets[self.buckets_indices[index].bucket_index]
        return {"target": torch.tensor(-key if self.image_to_subset[key].flip_aug else key)}


class NetworkTrainer:
    """It trains towards 1, and so passes the held-out 0.3 and 0.5 on its way."""

    def __init__(self, library, validation=None):
        self.library, self.validation = library, Dataset([0.3, 0.5]) if validation is None else validation or None
        self.events, self.levels = [], set()

    def assert_extra_args(self, args, train_dataset_group, val_dataset_group): ...

    def load_target_model(self, args, weight_dtype, accelerator):
        self.events.append("loaded")

    def on_step_start(self, args, accelerator, network, text_encoders, unet, batch, weight_dtype, is_train): ...

    def on_validation_step_end(self, args, accelerator, network, text_encoders, unet, batch, weight_dtype):
        self.blocks_are_in_place = True

    def process_batch(
        self, batch, text_encoders, unet, network, vae, noise_scheduler, vae_dtype, weight_dtype, accelerator, args,
        text_encoding_strategy, tokenize_strategy, is_train=True, train_text_encoder=True, train_unet=True,
    ):  # fmt: skip
        assert self.blocks_are_in_place
        self.blocks_are_in_place = is_train
        sigma = (torch.randn(()) * args.sigmoid_scale).sigmoid()
        sigma = sigma * args.discrete_flow_shift / (1 + (args.discrete_flow_shift - 1) * sigma)
        if not is_train:
            self.levels.add((args.min_timestep, args.max_timestep, args.timestep_sampling, round(float(sigma), 4)))
        return (network(torch.full((8,), 1 / 8)) - batch.pop("target") + is_train * random.random() / 9).square().mean()

    def _save_model(self, *, args, accelerator, save_dtype, ckpt_name, unwrapped_nw, steps, epoch_no):
        torch.save(unwrapped_nw.state_dict(), Path(args.output_dir, ckpt_name))
        self.events += [f"uploaded {ckpt_name}"] * bool(args.huggingface_repo_id)

    def train(self, args):
        self.library.verify_training_args(args)
        torch.manual_seed(0), random.seed(0)
        self.assert_extra_args(args, Dataset([1.0]), self.validation)
        self.load_target_model(args, None, accelerator := Accelerator(cpu=True))
        self.blocks_are_in_place, text_encoders, unet = True, [], nn.Identity()
        vae = vae_dtype = weight_dtype = save_dtype = text_encoding_strategy = tokenize_strategy = None
        train_text_encoder = train_unet = True  # noqa: F841  # the plugin reads them
        noise_scheduler = SimpleNamespace(config=SimpleNamespace(num_train_timesteps=1000))
        network = nn.Sequential(nn.Dropout(0.1), nn.Linear(8, 1, bias=False))
        nn.init.zeros_(network[1].weight)
        optimizer = self.library.get_optimizer(args, list(network.parameters()))[2]
        train_mode, eval_mode = self.library.get_optimizer_train_eval_fn(optimizer, args)
        network, optimizer = accelerator.prepare(network, optimizer)
        global_step = initial_step = first_epoch = 0  # noqa: F841
        num_update_steps_per_epoch = 4
        num_train_epochs = -(-args.max_train_steps // num_update_steps_per_epoch)
        if args.resume:
            accelerator.load_state(args.resume)
            first_epoch = json.loads(Path(args.resume, "train_state.json").read_text())["current_step"] // 4
        eval_mode(), train_mode()  # round the first sample
        models = text_encoders, unet, network, vae, noise_scheduler, vae_dtype, weight_dtype, accelerator, args
        saving = dict(args=args, accelerator=accelerator, save_dtype=save_dtype, unwrapped_nw=network, epoch_no=0)
        for epoch in range(first_epoch, num_train_epochs):
            for batch in range(1, 4 * args.gradient_accumulation_steps + 1):
                with accelerator.accumulate(network):
                    accelerator.sync_gradients = batch % args.gradient_accumulation_steps == 0
                    target = {"target": torch.tensor(1.0)}
                    self.process_batch(target, *models, text_encoding_strategy, tokenize_strategy).backward()
                    optimizer.step(), optimizer.zero_grad()
                if accelerator.sync_gradients:
                    global_step += 1
                    eval_mode(), self.events.append(global_step), train_mode()
                if global_step >= args.max_train_steps:
                    break
            eval_mode()
            if args.save_every_n_epochs:
                self._save_model(**saving, ckpt_name=f"out-{epoch + 1}.pt", steps=global_step)
                accelerator.save_state(state := Path(args.output_dir, f"state-{epoch + 1}"))
                (state / "train_state.json").write_text(json.dumps({"current_step": global_step}))
            train_mode()
        eval_mode()
        self._save_model(**saving, ckpt_name="out.pt", steps=global_step)


def run(library, folder, *arguments, validation=None, **keys):
    folder.mkdir(exist_ok=True)
    trainer = NetworkTrainer(library, validation)
    trainer.train(Namespace(**USUAL | dict(output_dir=str(folder), optimizer_args=list(arguments)) | keys))
    return trainer
