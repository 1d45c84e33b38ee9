"""Each way to spread a model over ranks, driven as its own documentation says. They run on CPUs, over gloo."""

import os
from contextlib import contextmanager
from functools import partial
from unittest.mock import patch

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard
from torch.distributed.fsdp._flat_param import FlatParamHandle
from torch.distributed.fsdp.wrap import ModuleWrapPolicy

from stepforge.core.sharding import gathered, is_dtensor
from support import seeded

CPU = torch.device("cpu")
WIDTH = 48


class Block(torch.nn.Module):
    """On two ranks it has even, uneven and empty shards, and 8-bit blocks that do and do not cross the ranks."""

    def __init__(self):
        super().__init__()
        self.conv = torch.nn.Conv2d(3, 5, 3, padding=1)
        self.layer1, self.layer2 = torch.nn.Linear(80, 32), torch.nn.Linear(32, WIDTH)
        self.lora_A, self.lora_B = torch.nn.Linear(WIDTH, 3, bias=False), torch.nn.Linear(3, WIDTH, bias=False)
        self.gate = torch.nn.Linear(WIDTH, 1)

    def forward(self, x):
        hidden = self.layer1(self.conv(x.view(-1, 3, 4, 4)).tanh().flatten(1)).tanh()
        return self.layer2(hidden) + self.lora_B(self.lora_A(x)) + self.gate(x)


def new_model(dtype=torch.float32, seed=0):
    torch.manual_seed(seed)
    return torch.nn.Sequential(Block(), Block()).to(dtype)


def loss_of(model, step, rank, dtype):
    """The targets are far away, so that Prodigy's d grows."""
    inputs = torch.randn(16, WIDTH, generator=seeded(step, rank))
    return (model(inputs.to(dtype)).float() - inputs.roll(1, 1) - 1).square().mean()


class OneProcess:
    """Takes every rank's batch. `build` makes the optimizer from the model's blocks."""

    def __init__(self, model, build):
        self.dtype, self.bare, self.model = next(model.parameters()).dtype, model, model
        self.start(build)

    def start(self, build):
        self.optimizer = build(self.bare)

    def train(self, steps):
        for step in steps:
            self.backward(step)
            self.step()

    def backward(self, step):
        sum(loss_of(self.model, step, rank, self.dtype) for rank in range(2)).div(2).backward()

    def step(self):
        self.optimizer.step()
        self.optimizer.zero_grad()

    def weights(self):
        return [gathered(p.detach()) if is_dtensor(p) else p.detach().clone() for p in self.bare.parameters()]

    def switch(self, mode):
        getattr(self.optimizer, mode)()


class DDP(OneProcess):
    def start(self, build):
        self.model, self.optimizer = torch.nn.parallel.DistributedDataParallel(self.bare), build(self.bare)

    def backward(self, step):
        loss_of(self.model, step, dist.get_rank(), self.dtype).backward()

    def save(self, folder):
        if dist.get_rank() == 0:
            torch.save(self.saved(), folder / "saved.pt")

    def saved(self):
        return self.model.state_dict(), self.optimizer.state_dict()

    def load(self, folder):
        weights, state = torch.load(folder / "saved.pt", weights_only=False)
        self.model.load_state_dict(weights)
        self.optimizer.load_state_dict(state)


class FSDP2(DDP):
    def start(self, build):
        for module in (*self.bare, self.bare):
            fully_shard(module)
        self.optimizer = build(self.bare)

    def save(self, folder):
        dcp.save(self.saved(), checkpoint_id=folder)

    def saved(self):
        return dict(zip(("model", "optimizer"), get_state_dict(self.model, self.optimizer), strict=True))

    def load(self, folder):
        dcp.load(saved := self.saved(), checkpoint_id=folder)
        set_state_dict(self.model, self.optimizer, model_state_dict=saved["model"], optim_state_dict=saved["optimizer"])


@contextmanager
def _copying_to_the_host():
    """The older FSDP reuses a buffer once it has moved it to the host, which on a CPU makes no copy."""
    moved = FlatParamHandle.flat_param_to
    with (
        patch.object(torch.Tensor, "cpu", lambda tensor: tensor.to("cpu", copy=True)),
        patch.object(FlatParamHandle, "flat_param_to", lambda handle, device: moved(handle, device, copy=True)),
    ):
        yield


class OlderFSDP(DDP):
    def __init__(self, model, build, *, use_orig_params):
        self.use_orig_params = use_orig_params
        super().__init__(model, build)

    def start(self, build):
        self.model = FullyShardedDataParallel(
            self.bare, auto_wrap_policy=ModuleWrapPolicy({Block}), device_id=CPU, use_orig_params=self.use_orig_params
        )
        self.optimizer = build(self.bare)

    def weights(self):
        return [each.clone() for each in self.model.state_dict().values()]

    @_copying_to_the_host()
    def save(self, folder):
        saved = self.model.state_dict(), FullyShardedDataParallel.optim_state_dict(self.model, self.optimizer)
        if dist.get_rank() == 0:
            torch.save(saved, folder / "saved.pt")

    def load(self, folder):
        weights, state = torch.load(folder / "saved.pt", weights_only=False)
        self.model.load_state_dict(weights)
        self.optimizer.load_state_dict(
            FullyShardedDataParallel.optim_state_dict_to_load(self.model, self.optimizer, state)
        )


def _deepspeed():
    os.environ["DS_ACCELERATOR"] = "cpu"
    import deepspeed

    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False  # it takes a minute to compile
    return deepspeed


def _zero_config(stage, offload, dtype):
    zero = dict(stage=stage, reduce_bucket_size=10**5, allgather_bucket_size=10**5)
    zero |= dict(offload_optimizer=dict(device="cpu")) if offload else {}
    batches = dict(train_micro_batch_size_per_gpu=16, gradient_accumulation_steps=1, gradient_clipping=0.0)
    return dict(zero_optimization=zero, bf16=dict(enabled=dtype is torch.bfloat16), **batches)


def _zero_weights(model):
    for param in model.parameters():
        getattr(param, "ds_active_sub_modules", set()).clear()  # a refusal may have ended the backward pass
    with _deepspeed().zero.GatheredParameters(list(model.parameters())):
        return [param.detach().clone() for param in model.parameters()]


class ZeRO(DDP):
    def __init__(self, model, build, *, stage, offload=False):
        self.config = _zero_config(stage, offload, next(model.parameters()).dtype)
        super().__init__(model, build)

    def start(self, build):
        self.optimizer = build(self.bare)
        config = self.config | dict(zero_allow_untested_optimizer=True, zero_force_ds_cpu_optimizer=False)
        self.model, *_ = _deepspeed().initialize(model=self.bare, optimizer=self.optimizer, config=config)

    def backward(self, step):
        self.model.backward(loss_of(self.model, step, dist.get_rank(), self.dtype))

    def step(self):
        self.model.step()

    def weights(self):
        return _zero_weights(self.bare)

    def save(self, folder):
        self.model.save_checkpoint(folder)

    def load(self, folder):
        self.model.load_checkpoint(folder)


class Accelerated(DDP):
    """The optimizer is built first, and prepared together with the model."""

    def __init__(self, model, build, **details):
        from accelerate import Accelerator
        from accelerate.state import AcceleratorState, GradientState

        AcceleratorState._reset_state(reset_partial_state=True)
        GradientState._reset_state()
        for name in [name for name in os.environ if name.startswith(("ACCELERATE_", "FSDP_"))]:
            del os.environ[name]
        self.accelerator = Accelerator(**self.arguments(next(model.parameters()).dtype, **details))
        super().__init__(model, build)

    def arguments(self, dtype):
        return dict(cpu=True)

    def start(self, build):
        self.model, self.optimizer = self.accelerator.prepare(self.bare, build(self.bare))

    def backward(self, step):
        self.accelerator.backward(loss_of(self.model, step, dist.get_rank(), self.dtype))

    def save(self, folder):
        self.accelerator.save_state(folder)

    def load(self, folder):
        self.accelerator.load_state(folder)


class AcceleratedFSDP(Accelerated):
    def arguments(self, dtype, **details):
        from accelerate import DistributedType, FullyShardedDataParallelPlugin, PartialState

        state = PartialState(cpu=True)
        state.distributed_type, state.device = DistributedType.MULTI_GPU, CPU  # it offers FSDP only to cards
        wrapping = dict(auto_wrap_policy="transformer_based_wrap", transformer_cls_names_to_wrap=["Block"])
        self.plugin = FullyShardedDataParallelPlugin(**wrapping, **details)
        return dict(cpu=True, fsdp_plugin=self.plugin)

    def start(self, build):
        if self.plugin.fsdp_version == 2 or self.plugin.use_orig_params:
            super().start(build)
        else:
            self.model = self.accelerator.prepare(self.bare)
            self.optimizer = self.accelerator.prepare(build(self.bare))

    @_copying_to_the_host()
    def save(self, folder):
        super().save(folder)

    def weights(self):
        if self.plugin.fsdp_version == 2:
            return super().weights()
        with FullyShardedDataParallel.summon_full_params(self.model, writeback=False):
            return super().weights()


class AcceleratedZeRO(Accelerated):
    def weights(self):
        return _zero_weights(self.bare)

    def arguments(self, dtype, *, stage, offload=False):
        _deepspeed()
        from accelerate import DeepSpeedPlugin

        plugin = DeepSpeedPlugin(hf_ds_config=_zero_config(stage, offload, dtype), zero3_init_flag=False)
        return dict(deepspeed_plugin=plugin, mixed_precision="bf16" if dtype is torch.bfloat16 else "no")


def _both(direct, through_accelerate, **details):
    return partial(direct, **details), partial(through_accelerate, **details)


_OLDER = partial(AcceleratedFSDP, fsdp_version=1, state_dict_type="FULL_STATE_DICT")
# Each by itself, and through accelerate.
ENGINES = {
    "DDP": _both(DDP, Accelerated),
    "FSDP2": _both(FSDP2, partial(AcceleratedFSDP, fsdp_version=2, state_dict_type="SHARDED_STATE_DICT")),
    "FSDP": _both(OlderFSDP, _OLDER, use_orig_params=False),
    "FSDP-orig": _both(OlderFSDP, _OLDER, use_orig_params=True),
    "ZeRO-1": _both(ZeRO, AcceleratedZeRO, stage=1),
    "ZeRO-2": _both(ZeRO, AcceleratedZeRO, stage=2),
    "ZeRO-2-offload": _both(ZeRO, AcceleratedZeRO, stage=2, offload=True),
    "ZeRO-3": _both(ZeRO, AcceleratedZeRO, stage=3),
}
