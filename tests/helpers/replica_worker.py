"""Checks of the fused back pass under DDP, on every rank. tests/core/sharding/test_replicas.py starts it."""

import contextlib
import sys
import warnings
from argparse import Namespace
from functools import partial
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook
from torch.nn.parallel import DistributedDataParallel
from torch.utils.checkpoint import checkpoint

from cases import build
from miniature_trainers import Miniature
from ranks import join, report_checks
from stepforge import AdamW, ConfigError, StepError, StepforgeWarning, install_fused_back_pass
from support import assert_same, clones, gap, seeded

STEPS = 4


class Model(torch.nn.Module):
    """`route` gives the middle layers that a batch passes through."""

    device = "cpu"

    def __init__(self, route=lambda step: (0, 1), recomputes=False):
        super().__init__()
        torch.manual_seed(0)
        self.route, self.recomputes = route, recomputes
        self.first, self.norm = torch.nn.Linear(6, 8), torch.nn.BatchNorm1d(8)
        self.middle = torch.nn.ModuleList(torch.nn.Linear(8, 8) for _ in range(2))
        self.lora_A, self.lora_B = torch.nn.Linear(8, 2, bias=False), torch.nn.Linear(2, 8, bias=False)
        self.to(self.device)

    def forward(self, step):
        x = self.norm(self.first(torch.randn(5, 6, generator=seeded(step, dist.get_rank())).to(self.device)).tanh())
        for layer in (self.middle[number] for number in self.route(step)):
            x = (checkpoint(layer, x, use_reentrant=True) if self.recomputes else layer(x)).tanh()
        return (self.lora_B(self.lora_A(x)) + x - 1).square().mean()


def assert_alike(model, reference, with_buffers=True):
    """Two ranks add in one order. More may not, since DDP sums whole buckets."""
    own = torch.cat([param.detach().flatten() for param in model.parameters()])
    dist.broadcast(first := own.clone(), 0)
    assert torch.equal(own, first)
    weights = [list(each.parameters()) for each in (model, reference, Model())]
    assert gap(*weights) <= (0 if dist.get_world_size() == 2 else 1e-4)
    if with_buffers:
        torch.testing.assert_close(list(model.buffers()), list(reference.buffers()))


def takes_the_steps_of_step(
    case="ADAMW", *, early=True, accumulation=1, no_sync=False, hooks_first=False, wrap=None, model=Model, **settings
):
    """With `early`, it must also have freed the other gradients by the time that the last one comes."""

    def trained(fused):
        bare, alive = model(), []
        optimizer = build(case, bare, compile=False, **settings)
        bare.first.weight.register_hook(lambda _: alive.append(bare.lora_B.weight.grad is not None))
        if fused and hooks_first:
            install_fused_back_pass(optimizer, accumulation)
        ddp = (wrap or DistributedDataParallel)(bare)
        if fused and not hooks_first:
            install_fused_back_pass(optimizer, accumulation)
        for batch in range(STEPS * accumulation):
            is_last = (batch + 1) % accumulation == 0
            with ddp.no_sync() if (no_sync or not fused) and not is_last else contextlib.nullcontext():
                ddp(batch).backward()
            if is_last and not fused:
                optimizer.step()
                optimizer.zero_grad()
        assert all(param.grad is None for param in bare.parameters())
        assert alive[-1] != (fused and early)
        return bare

    assert_alike(trained(True), trained(False), with_buffers=accumulation == 1)  # no_sync holds back the buffers too


def with_communication_hook(model):
    ddp = DistributedDataParallel(model)
    ddp.register_comm_hook(None, allreduce_hook)
    return ddp


def beside_another_optimizer():
    def trained(fused):
        ddp = DistributedDataParallel(bare := Model())
        first, rest = AdamW(list(bare.parameters())[:2], lr=0.01), AdamW(list(bare.parameters())[2:], lr=0.01)
        if fused:
            install_fused_back_pass(rest)
        for step in range(STEPS):
            ddp(step).backward()
            for optimizer in (first,) if fused else (first, rest):
                optimizer.step()
                optimizer.zero_grad()
        return bare

    assert_alike(trained(True), trained(False))


def flushed_and_removed_in_the_middle_of_a_step():
    def trained(fused):
        ddp = DistributedDataParallel(bare := Model())
        optimizer = AdamW(bare.parameters(), lr=0.01)
        hooks = install_fused_back_pass(optimizer, 3) if fused else None
        for step, end in enumerate(("flush", "remove", None)):
            ddp(step).backward()
            if hooks and end:
                getattr(hooks, end)()
            optimizer.step()
            optimizer.zero_grad()
        return bare

    assert_alike(trained(True), trained(False))


def another_order_on_each_rank_is_refused_before_a_wrong_step():
    ddp = DistributedDataParallel(bare := Model(lambda step: (0, 1) if dist.get_rank() else (1, 0)))
    before = clones(bare.middle.parameters())
    install_fused_back_pass(AdamW(bare.parameters()))
    with pytest.raises(StepError, match="find_unused_parameters=True"):
        ddp(0).backward()
    assert_same(list(bare.middle.parameters()), before)


def wrapped_after_a_pass():
    def trained(fused):
        optimizer = AdamW((bare := Model()).parameters(), lr=0.01)
        with install_fused_back_pass(optimizer) if fused else contextlib.nullcontext():
            for step in range(2):
                model = DistributedDataParallel(bare) if step else bare
                (model(step) * step).backward()  # the first pass is alike on all ranks
                optimizer.step()
                optimizer.zero_grad()
        return bare

    assert_alike(trained(True), trained(False), with_buffers=False)


def a_library_that_rounds_at_random_is_refused():
    ddp = DistributedDataParallel(torch.nn.Linear(4, 4).bfloat16())
    optimizer = build("PRODIGY_PLUS_SCHEDULE_FREE", ddp, use_library=True)
    ddp(torch.ones(4).bfloat16()).sum().backward()
    with pytest.raises(ConfigError, match="Switch use_library off"):
        optimizer.step()


def ones_own_hooks_are_refused(step):
    ddp = DistributedDataParallel(bare := Model())
    optimizer = AdamW(bare.parameters())
    for param in bare.parameters():
        param.register_post_accumulate_grad_hook(partial(step, optimizer))
    with pytest.raises(StepError, match="install_fused_back_pass"):
        ddp(0).backward()
    assert_same(list(bare.parameters()), list(Model().parameters()))


def in_kohyas_hooks(folder, by_block):
    """Its hooks clip each tensor, and step it or its block. The result must be that of clipping the mean."""
    from accelerate import Accelerator

    def trained(in_hooks):
        accelerator, bare = Accelerator(cpu=True), Model()
        flags = dict(fused_backward_pass=in_hooks and not by_block, blockwise_fused_optimizers=in_hooks and by_block)
        args = Namespace(optimizer_type="stepforge.AdamW", optimizer_args=None, learning_rate=0.01, **flags)
        parts = [[param] for param in bare.parameters()] if by_block else [list(bare.parameters())]
        ddp, *optimizers = accelerator.prepare(bare, *(kohya.get_optimizer(args, part)[2] for part in parts))
        if flags["fused_backward_pass"]:
            kohya.patch_adafactor_fused(optimizers[0])

        def hook(optimizer, param):
            accelerator.clip_grad_norm_(param, 0.05)
            optimizer.step() if by_block else optimizer.step_param(param, optimizer.param_groups[0])
            param.grad = None

        for optimizer, part in zip(optimizers, parts, strict=True):
            for param in part if in_hooks else ():
                param.register_post_accumulate_grad_hook(partial(hook, optimizer))
        for step in range(STEPS):
            with accelerator.accumulate(ddp):
                accelerator.backward(ddp(step))
            for param in () if in_hooks else bare.parameters():
                accelerator.clip_grad_norm_(param, 0.05)
            for optimizer in () if in_hooks else optimizers:
                optimizer.step()
                optimizer.zero_grad()
        return bare

    with pytest.MonkeyPatch.context() as patch:
        (own := folder / f"kohya-{by_block}-{dist.get_world_size()}-{dist.get_rank()}").mkdir()
        kohya = Miniature("sd-scripts", own, patch)
        assert_alike(trained(True), trained(False))


def checks(world, folder=None):
    same, ddp = takes_the_steps_of_step, DistributedDataParallel
    uneven = partial(Model, lambda step: ((0,), (1, 0), ())[(step + dist.get_rank()) % 3])
    named = {
        "Prodigy": partial(same, "PRODIGY_ADV"),
        "accumulation": partial(same, accumulation=3),
        "unused": partial(same, model=uneven, wrap=partial(ddp, find_unused_parameters=True), early=False),
    }
    if world > 2:
        return named
    return named | {
        "AdamW": same,
        "PoLoRA": partial(same, "POLORA"),
        "clipped": partial(same, clip_grad_norm=0.1),
        "no_sync": partial(same, accumulation=2, no_sync=True),
        "hooks first": partial(same, hooks_first=True),
        "hooks first, no_sync": partial(same, hooks_first=True, accumulation=2, no_sync=True),
        "recomputed": partial(same, model=partial(Model, recomputes=True)),
        "bucket views": partial(same, wrap=partial(ddp, gradient_as_bucket_view=True)),
        "static graph": partial(same, wrap=partial(ddp, static_graph=True), early=False),
        "communication hook": partial(same, wrap=with_communication_hook, early=False),
        "wrapped late": wrapped_after_a_pass,
        "library": a_library_that_rounds_at_random_is_refused,
        "two optimizers": beside_another_optimizer,
        "flush and remove": flushed_and_removed_in_the_middle_of_a_step,
        "order": another_order_on_each_rank_is_refused_before_a_wrong_step,
        "own step_parameter": partial(ones_own_hooks_are_refused, lambda optimizer, p: optimizer.step_parameter(p)),
        "own step": partial(ones_own_hooks_are_refused, lambda optimizer, _: optimizer.step()),
        "kohya": partial(in_kohyas_hooks, folder, by_block=False),
        "kohya's blocks": partial(in_kohyas_hooks, folder, by_block=True),
    }


if __name__ == "__main__":
    warnings.simplefilter("error", StepforgeWarning)
    join(*(place := (int(sys.argv[1]), int(sys.argv[2]), Path(sys.argv[3]))))
    report_checks(checks(*place[1:]), *place)
