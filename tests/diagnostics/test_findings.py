"""Each fault is provoked in a real fine-tune of a small model, and its cure is tried."""

import copy
import sys
from pathlib import Path

import pytest
import torch
from torch import nn

from stepforge import create_optimizer, load_preset
from stepforge.diagnostics.findings import caveats_of, findings_of
from stepforge.diagnostics.history import read_history
from stepforge.presets import list_presets
from support import seeded

pytestmark = pytest.mark.filterwarnings("ignore::stepforge.errors.StepforgeWarning")

WIDTH, STEPS = 256, 120


@pytest.fixture(autouse=True)
def _in_own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setitem(sys.modules, "tensorboard", None)


class Block(nn.Module):
    def __init__(self, rank):
        super().__init__()
        self.norm, self.linear, self.scale = nn.LayerNorm(WIDTH), nn.Linear(WIDTH, WIDTH), 1.0
        nn.init.uniform_(self.norm.weight, 0.5, 1.2)  # as after pretraining
        self.requires_grad_(not rank)
        self.lora_down = self.lora_up = None
        if rank:
            self.lora_down, self.lora_up = nn.Linear(WIDTH, rank, bias=False), nn.Linear(rank, WIDTH, bias=False)
            nn.init.zeros_(self.lora_up.weight)
            self.org_module = [self.linear]  # where LyCORIS keeps it

    def forward(self, values):
        normed = self.norm(values).tanh()
        values = values + self.linear(normed)
        return values if self.lora_up is None else values + self.scale * self.lora_up(self.lora_down(normed))


def fine_tune(preset, *overrides, rank=0, dtype=torch.float32, prepare=None, spoil=None, steps=STEPS, warm_up=1):
    """The findings of a run that learns a small change to what the model did before."""
    torch.manual_seed(0)
    model = nn.Sequential(*(Block(rank) for _ in range(3))).to(dtype)
    pretrained = copy.deepcopy(model).float().requires_grad_(False)
    parameters = prepare(model) if prepare else None
    config = load_preset(preset, ["compile=false", "diagnostics=true", "diagnostics_every=20", *overrides])
    optimizer = create_optimizer(parameters or model, config)
    schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: min(1, (step + 1) / warm_up))
    down, up = torch.randn(2, 2, WIDTH, generator=seeded(0)) / WIDTH**0.5
    for step in range(steps):
        inputs, noise = torch.randn(2, 16, WIDTH, generator=seeded(1, step))
        target = pretrained(inputs) + inputs @ down.T @ up + 0.1 * noise
        loss = (model(inputs.to(dtype)).float() - target).square().mean()
        (spoil(loss, step) if spoil else loss).backward()
        optimizer.step()
        optimizer.zero_grad()
        schedule.step()
    return findings_of(read_history(Path()))


@pytest.mark.parametrize("preset", [name for name in list_presets() if name.startswith("lora-")])
def test_a_healthy_lora_has_no_findings(preset):
    assert fine_tune(preset, rank=4) == []


@pytest.mark.parametrize("preset", ["full-bf16", "lowest-memory"])
def test_a_healthy_full_fine_tune_has_no_findings(preset):
    assert fine_tune(preset, "fused_back_pass=false", dtype=torch.bfloat16, steps=60) == []


FAULTS = {
    "a LoRA at a full fine-tune's rate": ("rate-low", "lora-adamw lr=1e-6", dict(rank=4)),
    "a full fine-tune at a tiny rate": ("rate-low", "full-bf16 lr=1e-8", dict(steps=60)),
    "AdamW at Prodigy's rate": ("rate-high", "lora-adamw lr=1", dict(rank=4)),
    "a full fine-tune at a high rate": ("rate-high", "full-bf16 lr=3e-3", dict(steps=60)),
    "a LoRA ruined before the second record": ("rate-high", "lora-adamw lr=0.1 diagnostics_every=50", dict(rank=4)),
    "Prodigy started too high": ("d-runaway", "lora-prodigy d0=0.2", dict(rank=4)),
    "Prodigy at AdamW's rate": ("d-stuck", "lora-prodigy lr=1e-4", dict(rank=4)),
    "Prodigy held down": ("d-stuck", "lora-prodigy d_coef=1e-4", dict(rank=4)),
    "Prodigy let loose": ("d-runaway", "lora-prodigy d_coef=1000", dict(rank=4)),
    "bf16 to the nearest": ("lost", "full-bf16 stochastic_rounding=false", dict(dtype=torch.bfloat16, steps=60)),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_a_fault_is_found_and_its_cure_clears_it(fault):
    kind, command, details = FAULTS[fault]
    (finding,) = fine_tune(*command.split(), **details)
    assert finding.kind == kind
    assert fine_tune(*command.split(), *finding.overrides, **details) == []


def test_prodigy_that_rounding_holds_at_d0_is_told_to_cure_that():
    findings = fine_tune("lora-prodigy", "stochastic_rounding=false", "d0=1e-8", dtype=torch.bfloat16)
    assert [(each.kind, each.overrides) for each in findings] == [
        (kind, ("stochastic_rounding=true",)) for kind in ("lost", "d-stuck")
    ]


def test_one_groups_fault_gives_no_setting_that_would_change_another():
    (finding,) = fine_tune("lora-adamw", rank=4, steps=40, prepare=lambda model: at_rate(model, 0.5))
    assert (finding.kind, finding.overrides) == ("rate-high", ())
    assert "1.lora_down.weight" in finding.evidence


def test_an_optimizer_whose_rate_is_not_learning_rate_is_told_what_is():
    adafactor = ["optimizer=ADAFACTOR", "relative_step=true", "scale_parameter=true", "warmup_init=true"]
    (finding,) = fine_tune("lora-adamw", *adafactor, rank=4, steps=40)
    assert fine_tune("lora-adamw", *adafactor, *finding.overrides, rank=4, steps=40) == []
    (finding,) = fine_tune("lora-automagic", "lr_bump=1e-9", rank=4, steps=40)
    assert ("lr_bump" in finding.cure, finding.overrides) == (True, ())


def test_an_embedding_at_its_usual_rate_has_no_findings():
    def one_token(model):
        model.requires_grad_(False)
        token = nn.Parameter(0.014 * torch.randn(1, WIDTH))
        model.register_forward_pre_hook(lambda _, inputs: inputs[0] + token)
        return [("concept", token)]

    assert fine_tune("lora-adamw", "lr=5e-3", steps=40, prepare=one_token) == []


def unused(model):
    model[1].spare = nn.Parameter(torch.ones(3, 3))


def switched_off(model):
    model[1].scale = 0.0


def at_rate(model, rate=0.0):
    groups = [
        [each for each in block.named_parameters(f"{place}") if "lora" in each[0]] for place, block in enumerate(model)
    ]
    return [{"params": groups[0] + groups[2]}, {"params": groups[1], "lr": rate}]


@pytest.mark.parametrize(
    ("prepare", "names", "cause"),
    [
        (unused, ["1.spare"], "never got a gradient"),
        (switched_off, ["1.lora_down.weight", "1.lora_up.weight"], "exactly zero"),
        (at_rate, ["1.lora_down.weight", "1.lora_up.weight"], "rate of 0"),
    ],
)
def test_a_layer_that_never_moves_is_named_with_its_cause(prepare, names, cause):
    (finding,) = fine_tune("lora-adamw", rank=4, prepare=prepare, steps=40)
    assert (finding.kind, [layer.name for layer in finding.layers]) == ("still", names)
    assert cause in finding.evidence


def test_a_run_in_which_nothing_gets_a_gradient_is_reported_too():
    (finding,) = fine_tune("lora-adamw", rank=4, steps=40, spoil=lambda loss, _: loss.detach().requires_grad_())
    assert (finding.title, len(finding.layers)) == ("6 layers never move", 6)


@pytest.mark.parametrize(("bad", "kinds"), [((7,), []), ((7, 11, 33), ["bad-gradients"])])
def test_only_repeated_bad_gradients_are_a_finding(bad, kinds):
    findings = fine_tune(
        "lora-adamw", rank=4, steps=40, spoil=lambda loss, step: loss * (torch.inf if step in bad else 1)
    )
    assert [each.kind for each in findings] == kinds
    assert all("up to 3 steps, the first by step 20" in each.evidence for each in findings)


@pytest.mark.parametrize(
    ("config", "warm_up"), [("lora-adamw", 10_000), ("lora-schedule-free optimizer.warmup_steps=10000", 1)]
)
def test_a_run_that_is_still_warming_up_is_not_called_slow(config, warm_up):
    assert fine_tune(*config.split(), rank=4, steps=40, warm_up=warm_up) == []
    assert "still rising" in caveats_of(read_history(Path()))[0]
