"""Makes a score repeatable, and keeps it from disturbing the training around it."""

import random
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import torch
from torch import Tensor, nn

_SEED = 0


@contextmanager
def fixed_randomness(weights: Sequence[Tensor]) -> Iterator[None]:
    """Seed the global generators for the block, and put them back after it."""
    numpy = sys.modules.get("numpy")
    # Asking for another card's generator would take memory on it.
    devices = {each.device for each in weights if each.device.type in ("cuda", "xpu", "mps")}
    devices |= {torch.device("cuda", torch.cuda.current_device())} if torch.cuda.is_initialized() else set()
    cards = {device: torch.get_device_module(device).get_rng_state(device) for device in devices}
    own, numpys, torchs = random.getstate(), numpy and numpy.random.get_state(), torch.get_rng_state()
    try:
        random.seed(_SEED)
        torch.default_generator.manual_seed(_SEED)
        if numpy:
            numpy.random.seed(_SEED)
        for device in cards:
            seeded = torch.Generator(device).manual_seed(_SEED).get_state()
            torch.get_device_module(device).set_rng_state(seeded, device)
        yield
    finally:
        random.setstate(own)
        torch.set_rng_state(torchs)
        if numpy:
            numpy.random.set_state(numpys)
        for device, state in cards.items():
            torch.get_device_module(device).set_rng_state(state, device)


@contextmanager
def in_eval_mode(models: Sequence[nn.Module]) -> Iterator[None]:
    """Afterwards each module has its own mode again, since trainers leave some parts of a model in eval mode."""
    modes = {module: module.training for model in models for module in model.modules()}
    try:
        for module in modes:
            module.training = False
        yield
    finally:
        for module, mode in modes.items():
            module.training = mode
            if hasattr(type(module), "reshard"):  # without a backward pass, FSDP would go on using what it gathered
                module.reshard()  # type: ignore[operator]
