"""A tiny model for diffusion-pipe that leaves it its own datasets, cache, LoRA, loss and loader, on several ranks.

Blocks cannot be swapped without a card, so the model only insists on being told which way they would be.
"""

import multiprocessing
import os
import sys
from importlib import import_module
from multiprocessing.connection import wait
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import MagicMock

import torch
from safetensors.torch import save_file
from torch import nn

SIDE, WIDTH = 4, 48  # an image's latent has three channels of this side


class Entry(nn.Module):
    def forward(self, inputs):
        noisy, level = inputs
        return (noisy + level.view(-1, 1)).requires_grad_()  # as its models do, for a stage that trains nothing


class StandInBlock(nn.Module):
    is_swapping_for_inference = False

    def __init__(self):
        super().__init__()
        self.proj = nn.Linear(WIDTH, WIDTH)

    def forward(self, hidden):
        assert self.is_swapping_for_inference != self.training
        return hidden + self.proj(hidden).tanh()


def noised(latents, quantile):
    level = torch.rand(len(latents)) if quantile is None else torch.full((len(latents),), quantile)
    return (torch.lerp(latents, torch.randn_like(latents), level.view(-1, 1)), level), (latents, None)


def encoded(images):
    return {"latents": nn.functional.adaptive_avg_pool2d(images, SIDE).flatten(1)}


def transformer():
    """Its weights are the same in every run."""
    with torch.random.fork_rng():
        torch.manual_seed(0)
        return nn.ModuleDict({"blocks": nn.ModuleList(StandInBlock() for _ in range(4))})


def pipeline_class():
    class Pipeline(import_module("models.base").BasePipeline):
        name = "tiny"
        adapter_target_modules = checkpointable_layers = [StandInBlock.__name__]  # noqa: RUF012

        def __init__(self, config):
            self.config, self.model_config = config, config["model"]

        def get_vae(self):
            return SimpleNamespace(load_model_if_needed=lambda: None)

        def get_call_vae_fn(self, vae):
            return encoded

        def get_text_encoders(self):
            return [self.get_vae()]

        def get_call_text_encoder_fn(self, encoder):
            return lambda captions, is_video: {"text": torch.zeros(len(captions), 1)}

        def load_diffusion_model(self):
            self.transformer = transformer()
            for name, param in self.transformer.named_parameters():
                param.original_name = name

        def to_layers(self):
            return [Entry(), *self.transformer.blocks]

        def get_param_groups(self, parameters):
            return [{"params": parameters, "lr": self.config["optimizer"]["lr"]}]

        def prepare_inputs(self, batch, timestep_quantile=None):
            return noised(batch["latents"], timestep_quantile)

        def prepare_block_swap_inference(self, disable_block_swap):
            StandInBlock.is_swapping_for_inference = True

        def prepare_block_swap_training(self):
            StandInBlock.is_swapping_for_inference = False

        def save_adapter(self, folder, weights):
            save_file({f"transformer.{name}": each for name, each in weights.items()}, folder / "model.safetensors")

        def save_model(self, folder, weights):
            save_file(weights, folder / "model.safetensors")

    return Pipeline


def stand_in(checkout):
    for name in ["comfy.utils", "comfy.sd", "comfy.sd1_clip", "torchaudio", "diffusers"]:
        sys.modules[name] = MagicMock(__spec__=MagicMock())
    sys.modules["models"] = models = SimpleNamespace(__path__=[str(Path(checkout, "models"))], __spec__=MagicMock())
    models.flux = SimpleNamespace(FluxPipeline=pipeline_class())
    to = torch.Tensor.to  # the first stage moves the target to a card before it sends it
    torch.Tensor.to = lambda tensor, *args, **kwargs: tensor if args == ("cuda",) else to(tensor, *args, **kwargs)


def train(folder, ranks):
    from other_watch import run_watched

    store = (folder / f"store-{os.getpid()}").as_uri()  # the ranks meet in a file

    def one(rank):
        os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE=str(ranks), LOCAL_SIZE=str(ranks))
        torch.distributed.init_process_group("gloo", store, rank=rank, world_size=ranks)
        (own := folder / f"rank{rank}" if rank else folder).mkdir(exist_ok=True)
        run_watched("train.py", own)

    stand_in(os.environ["STEPFORGE_DIFFUSION_PIPE"])
    processes = [multiprocessing.get_context("fork").Process(target=one, args=[rank]) for rank in range(ranks)]
    for process in processes:
        process.start()
    wait([process.sentinel for process in processes])
    for process in processes:
        process.join(60)
        process.kill()  # one that waits for a rank that has failed
    sys.exit(any(process.exitcode != 0 for process in processes))
