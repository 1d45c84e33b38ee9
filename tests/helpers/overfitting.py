"""A regression on too few noisy rows, which is best long before its end, with dropout and global randomness."""

import random
from collections import OrderedDict

import numpy as np
import torch

from stepforge import KeepBest
from support import seeded


class Overfit:
    def __init__(
        self, path, make_optimizer=None, *, dtype=torch.float32, device="cpu", scored=True, is_lora=False, **keywords
    ):
        torch.manual_seed(0), random.seed(0), np.random.seed(0)
        layer = torch.nn.Linear(20, 2)
        if is_lora:
            layer = torch.nn.Sequential(OrderedDict(lora_down=layer, lora_up=torch.nn.Linear(2, 2)))
        self.model = torch.nn.Sequential(torch.nn.Dropout(0.02), layer).to(device, dtype)
        inputs, noise, truth = (
            torch.randn(shape, generator=seeded(1, *shape)) for shape in ((62, 20), (62, 2), (20, 2))
        )
        rows = inputs.to(device, dtype), (inputs @ truth + 3 * noise).to(device, dtype)
        self.training, self.held_out = [each[:22] for each in rows], [each[22:] for each in rows]
        self.optimizer = (make_optimizer or (lambda params: torch.optim.Adam(params, lr=0.1)))(self.model.parameters())
        keywords = {"keep_best_every": 10, "models": [self.model], **keywords}
        self.best = scored and KeepBest(
            self.optimizer, lambda: self.losses(), lambda at: self.save(at), path, **keywords
        )

    def losses(self):
        inputs, targets = self.held_out
        jitter = torch.randn_like(inputs) * 0.01 * (random.random() + np.random.rand())
        return (self.model(inputs + jitter) - targets).float().square().mean(1)

    def save(self, path):
        torch.save(self.model.state_dict(), path)

    def train(self, steps):
        """Whether patience ended it."""
        for _ in range(steps):
            inputs, targets = self.training
            loss = (self.model(inputs) - targets).square().mean() * (1 + (random.random() + np.random.rand()) / 99)
            loss.backward()
            self.optimizer.step(), self.optimizer.zero_grad()
            if self.best and self.best.step(loss):
                return True
        return False

    def run(self, steps):
        self.best.start()
        self.train(steps)
        self.best.finish()
        return self.best.scores

    def loss_of(self, weights):
        """As a score takes it, worked out without the keeper."""
        self.model.load_state_dict(weights)
        self.model.eval()
        torch.manual_seed(0), random.seed(0), np.random.seed(0)
        return self.losses().mean().item()

    def checkpoint(self, folder):
        self.best.back_up(folder)
        state = (self.model.state_dict(), self.optimizer.state_dict(), torch.get_rng_state(), random.getstate())
        torch.save((*state, self.best.steps_done), folder / "run.pt")
        np.savez(folder / "numpy.npz", *np.random.get_state())

    def resume(self, folder):
        model, optimizer, torchs, own, step = torch.load(folder / "run.pt", weights_only=True)
        self.model.load_state_dict(model), self.optimizer.load_state_dict(optimizer)
        torch.set_rng_state(torchs), random.setstate(own)
        with np.load(folder / "numpy.npz") as saved:
            np.random.set_state(tuple(each if each.ndim else each.item() for each in saved.values()))
        self.best.start(step, folder)
