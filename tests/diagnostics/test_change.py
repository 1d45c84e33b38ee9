"""The report judges the change to the model. The reference is the dense product of each LoRA's matrices."""

import re
import statistics
import sys
from pathlib import Path

import pytest
import torch
from torch import nn

from released import FIXTURES
from stepforge import Adam, AdamW, PoLoRA
from stepforge.diagnostics.history import read_history
from stepforge.diagnostics.report import report_of
from support import assert_same, seeded, snapshot, through_file

pytestmark = pytest.mark.filterwarnings("ignore::stepforge.errors.StepforgeWarning")

WIDTH = 128
ON = dict(diagnostics=True, compiled_optimizer=False)


@pytest.fixture(autouse=True)
def _in_own_folder(tmp_path, monkeypatch, small_heap):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setitem(sys.modules, "tensorboard", None)


class Lora(nn.Module):
    """With the attributes of kohya's."""

    def __init__(self, rank, alpha):
        super().__init__()
        self.lora_down, self.lora_up = nn.Linear(WIDTH, rank, bias=False), nn.Linear(rank, WIDTH, bias=False)
        nn.init.zeros_(self.lora_up.weight)
        self.scale, self.org_forward = alpha / rank, nn.Linear(WIDTH, WIDTH).requires_grad_(False).forward

    def change(self):
        product = (self.lora_up.weight @ self.lora_down.weight).detach()
        return (self.scale * product.norm() / self.org_forward.__self__.weight.norm()).item()


def lora(rank=16, alpha=16):
    torch.manual_seed(0)
    return Lora(rank, alpha)


def train(model, optimizers, steps=200, start=0):
    """A weak signal in much noise, as in diffusion. Returns the true change before the last step."""
    target = torch.randn(WIDTH, 4, generator=seeded(0)) @ torch.randn(4, WIDTH, generator=seeded(1)) / WIDTH / 4
    for step in range(start, start + steps):
        inputs, noise = torch.randn(2, 8, WIDTH, generator=seeded(2, step))
        change = model.change() if step == start + steps - 1 else None
        (model.scale * model.lora_up(model.lora_down(inputs)) - inputs @ target - noise).square().mean().backward()
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()
    return change


def judge(rate, rank, alpha):
    model = lora(rank, alpha)
    change = train(model, [AdamW(model.parameters(), lr=rate, **ON)])
    return change, report_of(Path())


@pytest.mark.parametrize(
    ("rate", "rank", "alpha", "kind", "blames_alpha"),
    [
        (3e-6, 16, 16, "rate-low", False),
        (1e-7, 4, 4, "rate-low", False),
        (1e-4, 64, 1, "rate-low", True),
        (3e-5, 64, 0.1, "rate-low", True),
        (0.1, 16, 16, "rate-high", False),
        (0.3, 64, 1, "rate-high", False),
        (3e-4, 16, 8192, "rate-high", True),
    ],
)
def test_a_cure_names_the_cause_and_ends_in_a_healthy_run(rate, rank, alpha, kind, blames_alpha):
    change, report = judge(rate, rank, alpha)
    assert read_history(Path()).layers[0].change[200] == pytest.approx(change, rel=1e-3)
    (finding,) = report.findings
    assert (finding.kind, "alpha" in finding.cure) == (kind, blames_alpha)
    advice = dict(re.findall(r"(alpha|rate) to (?:about )?([\d.e+-]*\d)", finding.cure))
    change, report = judge(float(advice.get("rate", rate)), rank, float(advice.get("alpha", alpha)))
    assert 0.01 < change < 0.1
    assert (report.findings, f" by {100 * change:.2g}%" in report.summary) == ([], True)


@pytest.mark.parametrize(("rate", "alpha", "kind"), [(2e-5, 1, "rate-low"), (3.0, 128, "rate-high")])
def test_poloras_cure_is_its_rate_and_never_alpha(rate, alpha, kind):
    def findings(rate):
        model = lora(16, alpha)
        train(model, [PoLoRA(model.parameters(), lr=rate, **ON)])
        return report_of(Path()).findings

    (finding,) = findings(rate)
    assert finding.kind == kind and "alpha" not in str(finding).casefold()
    assert not findings(float(re.search(r"rate to about ([\d.e+-]*\d)", finding.cure)[1]))


def test_long_steps_are_healthy_under_a_small_alpha():
    change, report = judge(1e-2, 64, 0.25)
    assert (0.01 < change < 0.1, report.findings) == (True, [])


@pytest.mark.parametrize("resumes", [False, True])
def test_what_a_trained_lora_began_with_is_not_held_against_the_run(resumes):
    model = lora()
    nn.init.normal_(model.lora_up.weight, std=0.2)
    optimizer = AdamW(model.parameters(), lr=1e-4, **ON)
    if resumes:
        train(model, [first := AdamW(model.parameters(), lr=1e-4, compiled_optimizer=False)], 20)
        optimizer.load_state_dict(through_file(first.state_dict()))
    assert train(model, [optimizer], 130, start=20) > 0.6
    report = report_of(Path())
    assert (report.findings, len(report.remarks)) == ([], 0 if resumes else 1)


def test_an_unknown_scale_is_said_and_gets_no_verdict():
    model = lora(4, 256)
    optimizer = AdamW(model.parameters(), lr=1e-5, **ON)
    base, model.change = vars(model).pop("org_forward"), lambda: None
    train(model, [optimizer])
    model.org_forward, report = base, report_of(Path())
    assert 0.01 < Lora.change(model) < 0.1
    assert (report.findings, "could not be read" in report.remarks[0]) == ([], True)


def test_optimizers_in_a_plain_loop_share_a_file_and_the_next_run_has_its_own():
    runs = []
    for settings in ({"compiled_optimizer": False}, ON, ON):
        model = lora()
        optimizers = [AdamW([param], diagnostics_every=2, **settings) for param in model.parameters()]
        change = train(model, optimizers, 4)
        runs.append([snapshot(each, each.param_groups[0]["params"]) for each in optimizers])
    assert_same(runs[2], runs[0])
    assert len(list(Path("stepforge-diagnostics").iterdir())) == 2
    assert [layer.change[4] for layer in read_history(Path()).layers] == pytest.approx([change] * 2, rel=1e-3)


def test_runs_that_are_built_together_and_trained_in_turn_have_their_own_files():
    models = [lora(), lora()]
    for model, optimizer in [(each, AdamW(each.parameters(), diagnostics_every=2, **ON)) for each in models]:
        train(model, [optimizer], 4)
    assert [len(read_history(path).layers) for path in Path("stepforge-diagnostics").iterdir()] == [2, 2]


def test_decay_does_not_pass_for_learning():
    """Nearly all of each step is decay, which alone would be a healthy pace."""
    layer = nn.Linear(WIDTH, WIDTH, bias=False)
    optimizer = AdamW(layer.parameters(), lr=1e-2, eps=1.0, weight_decay=1e-2, diagnostics_every=10, **ON)
    for step in range(30):
        layer.weight.grad = 1e-6 * torch.randn(WIDTH, WIDTH, generator=seeded(step))
        optimizer.step()
    assert [each.kind for each in report_of(Path()).findings] == ["rate-low"]


def invert(used, *, held=True, kind=AdamW, dtype=torch.float32, rate=5e-4, **settings):
    """Trains rows 97 to 99 of a table. With `held`, the others are put back after each step, as kohya does."""
    table = nn.Embedding.from_pretrained(0.02 * torch.randn(100, 64, generator=seeded(0)), freeze=False).to(dtype)
    before = table.weight.detach().clone()
    optimizer = kind(table.parameters(), lr=rate, diagnostics_every=20, **ON, **settings)
    for step in range(60):
        words = table(torch.tensor([*range(step % 9, 60, 9), *used(step)]))
        (words * torch.randn(words.shape, generator=seeded(1, step))).sum().backward()
        optimizer.step()
        optimizer.zero_grad()
        table.weight.data[: 97 * held] = before[: 97 * held]
    return report_of(Path()).findings


@pytest.mark.parametrize(
    "settings",
    [
        {},
        dict(weight_decay=0),
        dict(kind=Adam, weight_decay=0.01, rate=1e-4),
        dict(dtype=torch.bfloat16, stochastic_rounding=True, weight_decay=0.1),
    ],
    ids=["decay", "no decay", "coupled decay", "bf16"],
)
def test_a_table_whose_new_tokens_are_in_no_caption_is_told_so(settings):
    (finding,) = invert(lambda _: [], **settings)
    assert (finding.kind, finding.overrides) == ("unused-embedding", ())
    assert invert(lambda _: [97, 98, 99], **settings) == []


def test_one_unused_token_among_used_ones_is_found_and_a_rare_one_is_not():
    (finding,) = invert(lambda _: [97, 99])
    assert finding.evidence.startswith("1 of the new tokens")
    assert invert(lambda step: [97, 99, *[98] * (step == 7)]) == []
    assert invert(lambda _: [], held=False) == []  # a fine-tune, in which most words never come up


def test_an_embedding_at_too_low_a_rate_is_cured_by_the_rate():
    (finding,) = invert(lambda _: [97, 98, 99], rate=1e-6)
    assert invert(lambda _: [97, 98, 99], rate=float(finding.overrides[0].partition("=")[2])) == []


def test_the_sample_of_format_2_is_read_whole():
    history = read_history(FIXTURES / "diagnostics-2.jsonl")
    assert [(layer.role, layer.adapter["alpha"], list(layer.change)) for layer in history.layers] == [
        (role, 1, [1, 100, 200]) for role in ("down", "up")
    ]
    assert "Alpha is 1 at rank 64" in report_of(history.files[0]).findings[0].cure


def test_a_file_of_format_1_says_what_it_lacks():
    assert "did not record alpha" in report_of(FIXTURES / "diagnostics-1.jsonl").remarks[-1]


def test_a_sample_of_many_adapters_covers_each_group_and_gives_their_median():
    models = [lora(2, 2) for _ in range(305)]
    for place, model in enumerate(models):  # each fifth layer of a block is of another kind, and later blocks move more
        nn.init.constant_(model.lora_up.weight, 1e-3 * (1 + place % 5) * (1 + place / 300))
    groups = [{"params": nn.ModuleList(part).parameters()} for part in (models[:300], models[300:])]
    AdamW(groups, **ON).step()
    layers = read_history(Path()).layers
    many, few = ([layer.change[1] for layer in part if layer.change] for part in (layers[:600:2], layers[600::2]))
    assert (90 < len(many) < 110, len(few) >= 3) == (True, True)
    assert statistics.median(many) == pytest.approx(statistics.median(each.change() for each in models[:300]), rel=0.05)


def test_a_decay_is_no_excuse_for_a_change_of_a_thousandth():
    model = lora()
    optimizer = AdamW(model.parameters(), lr=2e-5, **ON)
    change = train(model, [optimizer, Decay(optimizer)])
    assert 0.0007 < change < 0.0015
    assert [each.kind for each in report_of(Path()).findings] == ["rate-low"]


class Decay(torch.optim.lr_scheduler.LinearLR):
    def __init__(self, optimizer):
        super().__init__(optimizer, 1.0, 0.0, 200)

    def zero_grad(self):
        pass
