"""The one table of the trainers' own classes, each with its rule written from the equations.

A rule takes a tensor's weights, gradient, state and step number, and gives the new weights. `test_own_classes.py`
holds our reading of a file to it, and `checkouts/test_real_classes.py` the real class.
"""

from collections import defaultdict
from functools import partial
from typing import NamedTuple

import pytorch_optimizer
import torch

from support import gradient, make_params, run
from trainer_files import easy, kohya, pipe, simple, toolkit

MATRICES = ((64, 64), (96, 48), (32, 16, 3, 3))
SHAPES, STEPS = (*MATRICES, (64,)), 40


def adam(w, g, s, t, lr, betas=(0.9, 0.999), eps=1e-8, decay=0.0, coupled=False):
    g = g + decay * w if coupled else g
    s["m"], s["v"] = betas[0] * s["m"] + (1 - betas[0]) * g, betas[1] * s["v"] + (1 - betas[1]) * g * g
    update = s["m"] / (1 - betas[0] ** t) / ((s["v"] / (1 - betas[1] ** t)).sqrt() + eps)
    return w - lr * (update + (0 if coupled else decay) * w)


def adamw_bf16(w, g, s, t, lr, betas=(0.9, 0.999), eps=1e-6, decay=0.0):
    s["m"], s["v"] = g + betas[0] * (1 - betas[0]) * s["m"], betas[1] * s["v"] + (1 - betas[1]) * g * g
    return w - lr * ((1 - betas[1] ** t) ** 0.5 * s["m"] / (s["v"].sqrt() + eps) + decay * w)


def lion(w, g, s, t, lr, betas=(0.9, 0.99), decay=0.0, limit=None):
    g = g.clamp(-limit, limit) if limit else g
    update = (betas[0] * s["m"] + (1 - betas[0]) * g).sign()
    s["m"] = betas[1] * s["m"] + (1 - betas[1]) * g
    return w - lr * (update + decay * w)


def sgd(w, g, s, t, lr, momentum, decay):
    s["m"] = momentum * s["m"] + g + decay * w
    return w - lr * s["m"]


def _divided(u, square, s, key, beta):
    """By the root of a running mean of `square`, which a matrix keeps as its rows' and columns' means."""
    if u.dim() < 2:
        s[key] = beta * s[key] + (1 - beta) * square
        return u / s[key].sqrt()
    rows = s[key, "rows"] = beta * s[key, "rows"] + (1 - beta) * square.mean(-1, keepdim=True)
    columns = s[key, "columns"] = beta * s[key, "columns"] + (1 - beta) * square.mean(-2, keepdim=True)
    return u / (rows / rows.mean(-2, keepdim=True) * columns).sqrt()


def _factored_update(g, s, beta):
    update = _divided(g, g * g + 1e-30, s, "v", beta)
    return update / update.square().mean().sqrt().clamp(min=1)


def adafactor(w, g, s, t, lr, decay):
    return w - lr * (_factored_update(g, s, 1 - t**-0.8) + decay * w)


def came(w, g, s, t, lr, decay):
    update = _factored_update(g, s, 0.999)
    s["m"] = 0.9 * s["m"] + 0.1 * update
    step = _divided(s["m"], (update - s["m"]) ** 2 + 1e-16, s, "r", 0.9999) if g.dim() > 1 else s["m"]
    return w - lr * (step + decay * w)


def automagic(w, g, s, t, lr, decay):
    update = _factored_update(g, s, 0.999)
    agrees = (update > 0) == (s["last"] > 0)
    s["last"], s["rate"] = update, ((lr if t == 1 else s["rate"]) + torch.where(agrees, 1e-6, -1e-6)).clamp(1e-7, 1e-3)
    return w - s["rate"] * (update + decay * w)


def by_equations(rule, start, lr):
    weights = [param.detach().double() for param in start]
    states = [defaultdict(lambda: torch.zeros((), dtype=torch.float64)) for _ in start]
    for step in range(STEPS):
        for index, state in enumerate(states):
            weights[index] = rule(weights[index], gradient(weights[index], index, step), state, step + 1, lr)
    return weights


class Case(NamedTuple):
    """`most` is the largest gap between the rule and either class. It allows for their rounding and 8-bit state."""

    trainer: str
    name: str
    arguments: dict
    rule: object
    most: float = 1e-4
    dtype: torch.dtype = torch.float32
    shapes: tuple = SHAPES
    lr: float = 1e-3

    def file(self):
        listed = [f"{key}={value}" for key, value in self.arguments.items()]
        lines = "".join(f"\n{key} = {value}" for key, value in self.arguments.items())
        return {
            "simpletuner": simple(self.name, learning_rate=self.lr, optimizer_config=",".join(listed)),
            "ai-toolkit": toolkit(optimizer=self.name, lr=self.lr, optimizer_params=self.arguments),
            "diffusion-pipe": pipe(self.name, f"lr = {self.lr}{lines}"),
            "sd-scripts": kohya(self.name, listed, learning_rate=self.lr, fused_backward_pass=self.name == "Adafactor"),
            "easy-training-scripts": easy(
                f"optimizer_type = '{self.name}'\nlearning_rate = {self.lr}",
                f"[optimizer_args.args.optimizer_args]{lines}",
            ),
        }[self.trainer]

    def start(self):
        return make_params(self.shapes, self.dtype)

    def expected(self):
        if self.rule is not pytorch_optimizer.SOAP:  # whose rule takes a page
            return by_equations(self.rule, self.start(), self.lr)
        params = self.start()
        return run(self.rule(params, lr=self.lr, weight_decay=0.3), params, STEPS)


BF16, DECAY = torch.bfloat16, {"weight_decay": 0.3}
_optimi = partial(adam, betas=(0.9, 0.99), eps=1e-6, decay=0.3)
_ao = partial(adam, eps=1e-6, decay=0.3)
_PLAIN_RATE = {**DECAY, "relative_step": False, "scale_parameter": False}
CASES = [
    Case("simpletuner", "adamw_bf16", {"weight_decay": 0}, adamw_bf16, 0.02, BF16),
    Case(
        "simpletuner",
        "adamw_bf16",
        {"weight_decay": 3.0, "eps": 0.01},
        partial(adamw_bf16, decay=3, eps=0.01),
        0.05,
        BF16,
    ),
    Case("simpletuner", "optimi-lion", DECAY, partial(lion, decay=0.3)),
    Case("simpletuner", "optimi-lion", {}, lion, 0.03, BF16),
    Case("simpletuner", "optimi-adamw", DECAY, _optimi),
    Case("simpletuner", "optimi-adam", DECAY, partial(_optimi, coupled=True)),
    Case("simpletuner", "optimi-sgd", {**DECAY, "momentum": 0.8}, partial(sgd, momentum=0.8, decay=0.3)),
    Case("simpletuner", "soap", DECAY, pytorch_optimizer.SOAP, shapes=((32, 32), (16, 16))),
    Case("simpletuner", "ao-adamw8bit", DECAY, _ao, 0.03),
    Case("simpletuner", "ao-adamwfp8", DECAY, _ao, 0.05),
    Case("simpletuner", "ao-adamfp8", DECAY, partial(_ao, coupled=True), 0.05),
    Case("simpletuner", "ao-adamw4bit", DECAY, _ao, 0.3),
    Case("simpletuner", "sdnq-lion", DECAY, partial(lion, decay=0.3, limit=1), 0.05),
    Case("ai-toolkit", "adafactor", DECAY, partial(adafactor, decay=0.3)),
    Case("ai-toolkit", "automagic", DECAY, partial(automagic, decay=0.3), 0.03, lr=1e-5),
    Case("diffusion-pipe", "automagic", DECAY, partial(automagic, decay=0.3), 0.03, lr=1e-5),
    Case("diffusion-pipe", "adamw_optimi", DECAY, _optimi),
    Case("diffusion-pipe", "AdamW8bitKahan", {"weight_decay": 3.0}, adam, 0.05, BF16),  # which has no decay
    Case("diffusion-pipe", "offload", DECAY, partial(adam, decay=0.3)),
    Case("sd-scripts", "Adafactor", _PLAIN_RATE, partial(adafactor, decay=0.3)),
    Case("sd-scripts", "came_pytorch.CAME", DECAY, partial(came, decay=0.3)),
    Case("easy-training-scripts", "Came", DECAY, partial(came, decay=0.3), shapes=MATRICES),
    Case("easy-training-scripts", "RMSProp", DECAY, partial(adam, betas=(0, 0.999), decay=0.3)),
]
# Those that are refused, with the entry that their names suggest and the least gap to it.
UNLIKE = [
    (Case("simpletuner", "adamw_schedulefree", {}, None), "SCHEDULE_FREE_ADAMW", 0.5),
    (Case("simpletuner", "adamw_schedulefree+aggressive", {}, None), "SCHEDULE_FREE_ADAMW", 0.5),
    (Case("simpletuner", "adamw_schedulefree+no_kahan", {}, None), "SCHEDULE_FREE_ADAMW", 0.5),
    (Case("simpletuner", "muon", {}, None, dtype=BF16, shapes=MATRICES[:2]), "MUON_ADV", 0.5),
    (Case("simpletuner", "optimi-radam", {}, None, dtype=BF16), "RADAM", 0.3),
    (Case("simpletuner", "sdnq-adamw", {}, None), "ADAMW", 0.04),
    (Case("simpletuner", "sdnq-adamw+no_quant", {}, None), "ADAMW", 0.04),
    (Case("ai-toolkit", "adamw8", {}, None), "ADAMW", 0.5),
    (Case("ai-toolkit", "adam8", {}, None), "ADAMW", 0.5),
    (Case("ai-toolkit", "prodigy8bit", {}, None, lr=1.0), "PRODIGY", 0.5),
    (Case("easy-training-scripts", "Compass", {}, None), "ADAMW", 0.04),
    (Case("easy-training-scripts", "LPFAdamW", {}, None), "ADAMW", 0.04),
]


def label(value):
    return f"{value.trainer}-{value.name}" if isinstance(value, Case) else None
