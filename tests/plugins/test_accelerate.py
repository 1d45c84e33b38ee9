"""Under Hugging Face accelerate, as kohya's scripts run."""

import pytest
import torch
from accelerate import Accelerator

from cases import build
from support import assert_same, seeded


@pytest.mark.parametrize(
    ("case", "settings"), [("ADAMW_ADV-kourkoutas", {}), ("PRODIGY_ADV", {}), ("ADAMW", dict(lookahead=True))]
)
def test_accumulation_and_resume_equal_a_plain_loop(case, settings, tmp_path):
    def fresh():
        torch.manual_seed(0)
        model = torch.nn.Sequential(torch.nn.Linear(6, 8), torch.nn.Linear(8, 2)).bfloat16()
        optimizer = build(case, model, **settings)
        return model, optimizer, torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)

    def loss(model, number):
        return model(torch.randn(4, 6, generator=seeded(number)).bfloat16()).square().mean()

    for start in (0, 8):
        accelerator = Accelerator(cpu=True, gradient_accumulation_steps=2)
        model, optimizer, scheduler = accelerator.prepare(*fresh())
        if start:
            accelerator.load_state(tmp_path)
        for number in range(start, start + 8):
            with accelerator.accumulate(model):
                accelerator.backward(loss(model, number))
                optimizer.step()
                scheduler.step()
                optimizer.zero_grad()
        accelerator.save_state(tmp_path)

    plain, optimizer, scheduler = fresh()
    for number in range(16):
        (loss(plain, number) / 2).backward()
        if number % 2:
            optimizer.step()
            scheduler.step()
            optimizer.zero_grad()
    assert_same(list(model.parameters()), list(plain.parameters()))
