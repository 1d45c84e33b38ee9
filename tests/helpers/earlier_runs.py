"""Runs that name none of the settings whose defaults changed in 0.2. fixtures/defaults-0.1.pt has them from 0.1."""

import torch
from torch import nn

import stepforge
from stepforge import OptimizerConfig, create_optimizer
from support import make_params, quietly, run


def hosted(rate, **arguments):
    return lambda model, **more: stepforge.Optimizer(model.parameters(), rate, **arguments, **more)


def entry(name, **settings):
    return lambda model, **more: create_optimizer(model, OptimizerConfig(name, **settings, **more))


RUNS = {
    "AdamW": (torch.bfloat16, lambda model: stepforge.AdamW(model.parameters(), lr=2e-4)),
    "Muon": (torch.float32, lambda model: stepforge.Muon(model.parameters())),
    "entry CAME": (torch.bfloat16, entry("CAME", learning_rate=2e-4)),
    "entry MUON_ADV": (torch.float32, entry("MUON_ADV")),
    "entry SCHEDULE_FREE_ADAMW": (torch.float32, entry("SCHEDULE_FREE_ADAMW")),
    "hosted ADAMW": (torch.bfloat16, hosted(2e-4, optimizer="ADAMW")),
    "hosted MUON": (torch.float32, hosted(1e-2, optimizer="MUON")),
    "hosted MUON_ADV": (torch.float32, hosted(1e-3, optimizer="MUON_ADV")),
    "hosted SCHEDULE_FREE_ADAMW": (torch.float32, hosted(1e-3, optimizer="SCHEDULE_FREE_ADAMW")),
    "hosted lora-muon": (torch.float32, hosted(1e-3, preset="lora-muon")),
    "hosted lora-schedule-free": (torch.float32, hosted(1e-3, preset="lora-schedule-free")),
}


class Job:
    """A model, its optimizer and a decaying schedule."""

    def __init__(self, name, saved=None, load={}, **settings):  # noqa: B006
        dtype, build = RUNS[name]
        self.model = nn.Sequential(nn.Linear(4, 12), nn.Linear(12, 12), nn.Linear(12, 4)).to(dtype)
        self.params = list(self.model.parameters())
        for param, values in zip(self.params, saved["weights"] if saved else self._start(dtype), strict=True):
            param.data = values.detach().clone()
        self.optimizer = quietly(build, self.model, **settings)
        self.schedule = torch.optim.lr_scheduler.LambdaLR(self.optimizer, lambda step: 0.8**step)
        if saved:
            self.optimizer.load_state_dict(saved["optimizer"], **load)
            self.schedule.load_state_dict(saved["schedule"])

    def _start(self, dtype):
        return make_params([param.shape for param in self.params], dtype)

    def train(self, steps):
        def take_step(optimizer):
            optimizer.step()
            self.schedule.step()

        return quietly(run, self.optimizer, self.params, steps, self.schedule.last_epoch, take_step)

    def state(self):
        weights = [param.detach().clone() for param in self.params]
        return {"weights": weights, "optimizer": self.optimizer.state_dict(), "schedule": self.schedule.state_dict()}
