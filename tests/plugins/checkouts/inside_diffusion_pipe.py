"""diffusion-pipe's own train.py, as one rank of DeepSpeed's CPU accelerator.

Stood in for: the model (four small blocks), the cached dataset (random vectors), the git submodules and
torch.cuda.set_device. With IN_FLIGHT set, a batch runs all its forwards before its backwards, as an early stage does.
With RANKS set, the job is that of `pipe_on_images` instead. With LORA set, the blocks get PEFT's LoRA.
"""

import os
import sys
from importlib import import_module
from types import SimpleNamespace
from unittest.mock import MagicMock

import torch
from other_watch import attach, run_watched, serve
from safetensors.torch import save_file
from torch import nn

WIDTH = 64
SUBMODULES = "hyvideo.text_encoder hyvideo.constants comfy.ldm.flux.layers comfy.ldm.flux.math comfy.model_management"
SUBMODULES += " comfy_api.latest"


class StandInBlock(nn.Module):
    def __init__(self):
        super().__init__()
        self.proj = nn.Linear(WIDTH, WIDTH)

    def forward(self, inputs):
        hidden = inputs[0] if isinstance(inputs, tuple | list) else inputs
        return self.proj(hidden.to(self.proj.weight.dtype)).tanh()


class Model:
    def __init__(self, config):
        torch.manual_seed(0)
        blocks = nn.ModuleList(StandInBlock() for _ in range(4))
        self.net = nn.ModuleDict({"blocks": blocks}).to(config["model"]["dtype"])
        if os.environ.get("LORA"):
            peft = import_module("peft")
            peft.get_peft_model(self.net, peft.LoraConfig(r=4, lora_alpha=4, target_modules=["proj"]))
        for name, param in self.net.named_parameters():
            param.original_name = name
        self.rate = config["optimizer"]["lr"]
        if os.environ.get("TWINS"):
            self.make_twins()

    def make_twins(self):
        """Gives two blocks the same weights and the same gradients, so that only rounding noise can part them."""
        self.net.blocks[1].load_state_dict(self.net.blocks[0].state_dict())
        for param in self.net.parameters():
            param.register_hook(torch.ones_like)

    def to_layers(self):
        return list(self.net.blocks)

    def get_param_groups(self, parameters):
        return [{"params": parameters, "lr": self.rate}]  # its gradient release reads a rate from each group

    def prepare_inputs(self, batch, timestep_quantile=None):
        return (batch,), (batch.roll(1, 1).tanh(), None)

    def get_loss_fn(self):
        return lambda output, label: nn.functional.mse_loss(output.float(), label[0])

    def save_model(self, folder, weights):
        save_file(weights, folder / "model.safetensors")

    def nothing(self, **_):
        pass

    free_vae_and_te = load_diffusion_model = prepare_block_swap_inference = prepare_block_swap_training = nothing


class Vectors:
    """Four batches, so that no test resumes at the end of an epoch, where its loader repeats a batch."""

    def __init__(self, *_, **__):
        self.batches = torch.randn(4, 8, WIDTH, generator=torch.Generator().manual_seed(1))

    def post_init(self, *_):
        pass

    def __len__(self):
        return len(self.batches)

    def __getitem__(self, index):
        return self.batches[index]


def forwards_first(engine, batches):
    losses = [engine.module.loss_fn(engine.module(features), label) for features, label in batches]
    for loss in losses:
        loss.backward()
    return losses[-1].detach()


def stand_in():
    for name in SUBMODULES.split():
        while name:
            sys.modules[name], name = MagicMock(), name.rpartition(".")[0]
    torch.cuda.set_device = lambda _: None
    import_module("utils.dataset")
    import_module("deepspeed.comm.torch").build_shm_op = lambda: None  # a C++ extension for several ranks


def train(folder):
    if "RANKS" in os.environ:
        import_module("pipe_on_images").train(folder, int(os.environ["RANKS"]))
        return
    sys.modules["models"] = SimpleNamespace(flux=SimpleNamespace(FluxPipeline=Model))
    vars(sys.modules["utils.dataset"]).update(Dataset=Vectors, DatasetManager=MagicMock())
    if os.environ.get("IN_FLIGHT"):
        import_module("deepspeed.runtime.pipe.engine").PipelineEngine.train_batch = forwards_first
    store = folder / f"store-{os.getpid()}"  # the one rank meets itself in a file
    torch.distributed.init_process_group("gloo", store.as_uri(), rank=0, world_size=1)
    run_watched("train.py", folder)


if __name__ == "__main__":
    os.environ.update(DS_ACCELERATOR="cpu", GLOO_SOCKET_IFNAME="lo", MASTER_ADDR="127.0.0.1")
    os.environ.update(RANK="0", LOCAL_RANK="0", WORLD_SIZE="1", LOCAL_SIZE="1")
    attach()
    stand_in()
    for slow in ("wandb", "torch.utils.tensorboard", "utils.patches"):
        import_module(slow)
    serve(train)
