"""Every core entry through a trainer's own factory and fused patch, and through a save and a load by accelerate.

A job for the launcher: `kohya_entries.py TRAINER FOLDER`. It writes each case's distance from a plain, unbroken loop.
"""

import json
import sys
from argparse import Namespace
from collections import OrderedDict
from pathlib import Path

import torch
from accelerate import Accelerator

import stepforge
from stepforge import OptimizerConfig, create_optimizer, registry

TRAINER, FOLDER = sys.argv[1], Path(sys.argv[2])
if TRAINER == "sd-scripts":
    from library.adafactor_fused import patch_adafactor_fused
    from library.train_util import get_optimizer
else:
    from musubi_tuner.hv_train_network import NetworkTrainer
    from musubi_tuner.modules.adafactor_fused import patch_adafactor_fused

    get_optimizer = NetworkTrainer().get_optimizer


def network():
    torch.manual_seed(0)
    layers = torch.nn.Linear(64, 80), torch.nn.LayerNorm(80), torch.nn.Linear(80, 8)
    layers += (torch.nn.Sequential(OrderedDict(lora_down=torch.nn.Linear(8, 2), lora_up=torch.nn.Linear(2, 8))),)
    return torch.nn.ModuleDict({"transformer_blocks": torch.nn.Sequential(*layers)})


def loss(model, step):
    inputs = torch.randn(4, 64, generator=torch.Generator().manual_seed(step))
    return (model["transformer_blocks"](inputs) - 1).square().mean()


def weights(model):
    return torch.nn.utils.parameters_to_vector(model.parameters()).detach()


def plain(build):
    optimizer = build(model := network())
    for step in range(8):
        loss(model, step).backward()
        optimizer.step()
        optimizer.zero_grad()
    optimizer.eval()
    return weights(model)


def fused(steps, **choice):
    """As the scripts go about it: neither step() nor zero_grad() is ever called."""
    flags = dict(fused_backward_pass=True, gradient_accumulation_steps=1, mixed_precision="no", max_grad_norm=0.0)
    args = Namespace(use_8bit_adam=False, use_lion_optimizer=False, **flags, **choice)
    accelerator, model = Accelerator(), network()
    built = get_optimizer(args, [{"params": list(model.parameters()), "lr": args.learning_rate}])[2]
    model, optimizer = accelerator.prepare(model, built)
    if steps.start:
        accelerator.load_state(FOLDER / "state")
    patch_adafactor_fused(optimizer)
    (group,) = optimizer.param_groups

    def hook(param):
        optimizer.step_param(param, group)
        param.grad = None

    for param in group["params"]:
        param.register_post_accumulate_grad_hook(hook)
    optimizer.train()
    for step in steps:
        accelerator.backward(loss(model, step))
    accelerator.save_state(FOLDER / "state")
    optimizer.eval()
    return weights(model)


def distance(build, name, arguments, rate):
    choice = dict(optimizer_type=f"stepforge.{name}", optimizer_args=arguments, learning_rate=rate)
    expected = plain(build)
    fused(range(4), **choice)
    return ((fused(range(4, 8), **choice) - expected).norm() / (expected - weights(network())).norm()).item()


def by_entry(entry):
    config = OptimizerConfig(entry.name)
    arguments, rate = [f"optimizer={entry.name!r}"], entry.defaults["learning_rate"]
    return distance(lambda model: create_optimizer(model, config), "Optimizer", arguments, rate)


def by_class(name):
    rate = 1.0 if "Prodigy" in name else 1e-3
    return distance(lambda model: getattr(stepforge, name)(model.parameters(), lr=rate), name, [], rate)


gaps = {entry.name: by_entry(entry) for entry in registry.entries() if entry.on_core}
gaps |= {f"stepforge.{name}": by_class(name) for name in registry.DECLARATIONS}
(FOLDER / "gaps.json").write_text(json.dumps(gaps))
