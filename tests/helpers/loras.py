"""A small model with PEFT's LoRA on a convolution and two linear layers, and steps on seeded batches."""

import torch
from peft import LoraConfig, get_peft_model
from torch import nn

from support import seeded


def lora_model(rank=4, alpha=None, dtype=torch.float32, **settings):
    torch.manual_seed(0)
    base = nn.Sequential(nn.Conv2d(3, 6, 3), nn.Flatten(), nn.Linear(24, 12), nn.Tanh(), nn.Linear(12, 8))
    config = LoraConfig(r=rank, lora_alpha=alpha or rank, target_modules=["0", "2", "4"], **settings)
    return get_peft_model(base, config).to(dtype)


def trained(model):
    return [param for param in model.parameters() if param.requires_grad]


def backward(model, step):
    inputs = torch.randn(32, 3, 4, 4, generator=seeded(5, step)).to(next(model.parameters()).dtype)
    loss = (model(inputs) - inputs.flatten(1)[:, :8]).square().mean()
    loss.backward()
    return loss.item()


def train(model, optimizer, steps, start=0):
    losses = []
    for step in range(start, start + steps):
        losses.append(backward(model, step))
        optimizer.step()
        optimizer.zero_grad()
    return losses
