"""What the table of engines does not reach, on two ranks. tests/core/sharding/test_engines.py starts it."""

import gc
import sys
import warnings
import weakref
from functools import partial
from importlib.util import find_spec
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torch.distributed.fsdp import FullyShardedDataParallel

import stepforge
from engines import CPU, ENGINES, FSDP2, AcceleratedZeRO, OneProcess, ZeRO, loss_of, new_model
from ranks import join, report_checks
from stepforge import AdamW, ConfigError, Prodigy, SkippedStepWarning, install_fused_back_pass
from support import assert_same, gap


def adamw(model, **settings):
    return AdamW(model.parameters(), lr=0.01, compiled_optimizer=False, **settings)


def follows_one_process(engine, build):
    runs = [kind(new_model(), build) for kind in (engine, OneProcess)]
    for run in runs:
        run.train(range(6))
    assert gap(*(run.weights() for run in runs), new_model().parameters()) < 1e-4
    return [run.optimizer for run in runs]


def all_ranks_share_d_and_the_norm(engine):
    def build(model):
        return Prodigy(model.parameters(), d0=1e-3, slice_p=1, clip_grad_norm=0.1, compiled_optimizer=False)

    spread, alone = follows_one_process(engine, build)
    assert spread.param_groups[0]["d"] == pytest.approx(alone.param_groups[0]["d"], rel=1e-5)
    assert alone.param_groups[0]["d"] > 2e-3
    assert spread.grad_norm.item() == pytest.approx(alone.grad_norm.item(), rel=1e-4)


def a_rank_with_no_trained_piece_joins_the_sums():
    def build(model):
        return Prodigy([model[0].conv.weight], d0=1e-3, slice_p=1, clip_grad_norm=0.01, compiled_optimizer=False)

    spread, alone = follows_one_process(ENGINES["FSDP-orig"][0], build)
    assert spread.param_groups[0]["params"][0].numel() == (0 if dist.get_rank() else 135)
    assert spread.param_groups[0]["d"] == pytest.approx(alone.param_groups[0]["d"], rel=1e-5)


def one_ranks_bad_gradient_leaves_a_run_that_can_be_saved(folder):
    run = ENGINES["FSDP-orig"][0](new_model(), adamw)
    run.train(range(2))
    run.backward(2)
    if dist.get_rank():
        run.bare[0].layer1.weight.grad[0] = torch.nan  # both ranks have a piece of this one
    with pytest.warns(SkippedStepWarning):
        run.step()
    assert run.optimizer.state[run.bare[0].layer1.weight]["step"] == 2
    run.save(folder)


def an_optimizer_from_before_the_older_fsdp_is_refused():
    optimizer = adamw(model := new_model())
    loss_of(wrapped := FullyShardedDataParallel(model, device_id=CPU), 0, 0, torch.float32).backward()
    with pytest.raises(ConfigError, match="use_orig_params=True"):
        optimizer.step()
    del wrapped


def sampling_and_training_each_see_their_own_weights():
    """FSDP2 keeps the outermost module's weights gathered after a forward pass without a backward one."""

    class OneModule(FSDP2):
        def start(self, build):
            torch.distributed.fsdp.fully_shard(self.bare)
            self.optimizer = build(self.bare)

    losses = []
    for kind in (OneModule, OneProcess):
        run = kind(new_model(), partial(adamw, ema_decay=0.9))
        run.train(range(3))
        for mode in ("train", "eval", "train"):
            run.switch(mode)
            with torch.no_grad():
                losses.append(loss_of(run.model, 0, 0, torch.float32).item())
    assert losses[:3] == pytest.approx(losses[3:], rel=1e-5)
    assert losses[0] != pytest.approx(losses[1], rel=1e-3)


def accelerates_swap_frees_the_whole_weights(preset):
    model = new_model()
    whole = [weakref.ref(param) for param in model.parameters()]
    run = ENGINES["FSDP2"][1](model, lambda model: stepforge.Optimizer(model.parameters(), preset=preset))
    gc.collect()
    assert not any(each() is not None for each in whole)
    run.train(range(1))


def state_from_before_accelerates_swap_is_refused():
    def stepped(model):
        loss_of(model, 0, 0, torch.float32).backward()
        (optimizer := adamw(model)).step()
        return optimizer

    with pytest.raises(ConfigError, match=r"after accelerator\.prepare"):
        ENGINES["FSDP2"][1](new_model(), stepped)


def deepspeeds_adam_never_takes_our_place():
    class Forced(AcceleratedZeRO):
        def start(self, build):
            self.accelerator.state.deepspeed_plugin.deepspeed_config["zero_force_ds_cpu_optimizer"] = True
            super().start(build)

    with pytest.raises(ConfigError, match="zero_force_ds_cpu_optimizer"):
        Forced(new_model(), adamw, stage=2, offload=True)
    early = adamw(model := new_model())
    with pytest.raises(ConfigError, match="zero_force_ds_cpu_optimizer"):
        AcceleratedZeRO(model, lambda _: early, stage=2, offload=True)


def deepspeeds_other_wrappers():
    """In bf16 it keeps fp32 copies without ZeRO too, and has another class for ZeRO 1 with fp32 gradients."""

    class WideGradients(ZeRO):
        def start(self, build):
            self.config["data_types"] = dict(grad_accum_dtype="fp32")
            super().start(build)

    for engine in (partial(ZeRO, stage=0), partial(WideGradients, stage=1)):
        stock = partial(torch.optim.AdamW, lr=0.01, weight_decay=0)  # the first takes a step of its own as it starts
        builds = partial(adamw, weight_decay=0), lambda model, stock=stock: stock(model.parameters())
        runs = [engine(new_model(torch.bfloat16), build) for build in builds]
        for run in runs:
            run.train(range(3))
        assert gap(*(run.weights() for run in runs), list(new_model(torch.bfloat16).parameters())) < 0.02
        with pytest.raises(ConfigError, match=r"Set ema_decay=0\.0"):
            engine(new_model(torch.bfloat16), partial(adamw, ema_decay=0.9)).train(range(1))


def hooks_under_zero_are_refused():
    def hooked(model):
        install_fused_back_pass(optimizer := adamw(model))
        return optimizer

    run = ZeRO(new_model(), hooked, stage=1)
    with pytest.raises(ConfigError, match="fused back pass"):
        run.train(range(1))
    assert_same(run.weights(), [param.detach() for param in new_model().parameters()])

    built = []
    run = ZeRO(new_model(), lambda model: built.append(adamw(model)) or built[0], stage=1)
    with pytest.raises(ConfigError, match="fused back pass"):
        install_fused_back_pass(built[0])


def hooks_from_before_the_older_fsdp_are_refused():
    with install_fused_back_pass(adamw(model := new_model())):
        with pytest.raises(ConfigError, match="fused back pass"):
            FullyShardedDataParallel(model, device_id=CPU, use_orig_params=True)
        FullyShardedDataParallel(new_model(), device_id=CPU, use_orig_params=True)  # it has no hooks


def sums_over_weights_that_the_older_fsdp_ignores_are_refused():
    model = new_model()
    wrapped = FullyShardedDataParallel(model, device_id=CPU, use_orig_params=True, ignored_modules=[model[0]])
    loss_of(wrapped, 0, 0, torch.float32).backward()
    with pytest.raises(ConfigError, match=r"Set clip_grad_norm=0\.0"):
        adamw(wrapped, clip_grad_norm=0.1).step()
    adamw(wrapped).step()


def hooks_step_in_the_passes_that_fsdp2_syncs():
    run = FSDP2(new_model(), adamw)
    with install_fused_back_pass(run.optimizer, 2), pytest.raises(ConfigError, match="Leave out accumulation_steps"):
        run.model.set_requires_gradient_sync(False)
    with install_fused_back_pass(run.optimizer):
        for batch in range(6):
            run.model.set_requires_gradient_sync(batch % 2 == 1)
            run.backward(batch)
    assert {int(state["step"]) for state in run.optimizer.state.values()} == {3}


def checks(world, folder=None):
    named = {
        **{
            f"shared {name}": partial(all_ranks_share_d_and_the_norm, ENGINES[name][0])
            for name in ("FSDP", "FSDP-orig")
        },
        "no piece": a_rank_with_no_trained_piece_joins_the_sums,
        "bad gradient": partial(one_ranks_bad_gradient_leaves_a_run_that_can_be_saved, folder),
        "ignored modules": sums_over_weights_that_the_older_fsdp_ignores_are_refused,
        "unsynced passes": hooks_step_in_the_passes_that_fsdp2_syncs,
        "hooked too early": hooks_from_before_the_older_fsdp_are_refused,
        "built too early": an_optimizer_from_before_the_older_fsdp_is_refused,
        "gathered weights": sampling_and_training_each_see_their_own_weights,
        "loaded too early": state_from_before_accelerates_swap_is_refused,
    }
    for preset in ("lora-adamw", "lora-muon", "lora-polora", "lora-prodigy-plus", "lora-plus-ema"):
        named[f"freed {preset}"] = partial(accelerates_swap_frees_the_whole_weights, preset)
    if find_spec("deepspeed"):
        named["shared ZeRO"] = partial(all_ranks_share_d_and_the_norm, ENGINES["ZeRO-2"][0])
        others = (deepspeeds_other_wrappers, hooks_under_zero_are_refused, deepspeeds_adam_never_takes_our_place)
        named |= {check.__name__: check for check in others}
    return named


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    join(*(place := (int(sys.argv[1]), int(sys.argv[2]), Path(sys.argv[3]))))
    report_checks(checks(*place[1:]), *place)
