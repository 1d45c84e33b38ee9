"""Runs on every rank. test_sharding.py starts it, and reads what each check reported."""

import copy
import sys
import warnings
from functools import partial
from itertools import product
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Replicate, Shard, distribute_tensor

import card_only_group
from cases import CASES, build, config_for, pair_for, tolerance
from needs import no_c_compiler
from ranks import join, report_checks
from simulated import simdev
from stepforge import (
    ConfigError,
    Muon_adv,
    NonFiniteGradientError,
    StateError,
    StepError,
    StepforgeWarning,
    create_optimizer,
    install_fused_back_pass,
)
from stepforge.core.sharding import gathered, is_dtensor, own_part
from stepforge.diagnostics.history import read_history
from stepforge.engine import plans
from stepforge.stages import newton_schulz
from support import assert_same, clones, gap, gradient, make_params, run, step_each, through_file
from variants import EVERYTHING

# Even and uneven shards, an empty one on three ranks, and on two. A block of 8-bit state lies on two ranks in some.
SHAPES = ((24, 16), (24, 16), (24, 16), (13, 40), (2, 30), (7, 6, 3, 3), (35,), (1,))
STEPS = 5
REFUSED = [case for case, (_, own) in CASES.items() if own.get("centered_wd_mode") in ("int8", "int4")]
SHARDABLE = [case for case in CASES if case not in REFUSED]
FSDP_ON_CPU = torch.__version__ >= "2.7"
RESUMED = ["ADAMW_ADV-kourkoutas", "PRODIGY_ADV", "MUON_ADV-auxiliary"]
# These have state that is not one value a weight. The shapes add 8-bit blocks that lie whole on two ranks or on three,
# a matrix that Prodigy + Schedule-Free factors and that leaves a rank empty, and a convolution that it factors.
COMPACT = [
    "ADAMW_8BIT",
    "AdEMAMix-int8",
    "ADAFACTOR-scaled",
    "PRODIGY_PLUS_SCHEDULE_FREE",
    "ADAMW_ADV-factored",
    "SOAP",
]
COMPACT += ["PRODIGY_ADV-freezes"]
MORE_SHAPES = (*SHAPES, (32, 48), (33, 40, 3, 3), (1, 512))


def sharded(params, mesh):
    placements = [Replicate()] * (mesh.ndim - 1) + [Shard(0)]
    return [torch.nn.Parameter(own_part(p.detach().clone(), mesh, placements)) for p in params]


def whole(params):
    return [gathered(p.detach()) if is_dtensor(p) else p.detach() for p in params]


def give_gradients(params, step):
    for index, (param, values) in enumerate(zip(params, whole(params), strict=True)):
        grad = gradient(values, index, step)
        param.grad = own_part(grad, param.device_mesh, param.placements) if is_dtensor(param) else grad


def train(optimizer, params, steps=STEPS, start=0, take_step=lambda optimizer: optimizer.step()):
    for step in range(start, start + steps):
        give_gradients(params, step)
        take_step(optimizer)
    return whole(params)


def as_one_process(
    mesh, case, dtype=torch.float32, take_step=lambda optimizer: optimizer.step(), compiles=False, **settings
):
    plain = make_params([*(MORE_SHAPES if case in COMPACT else SHAPES), *pair_for(case)], dtype)
    params = sharded(plain, mesh)
    params[1] = clones(plain)[1]  # FSDP may be told to leave a parameter alone
    optimizer = build(case, params, compile=compiles, **settings)
    result = train(optimizer, params, take_step=take_step)
    assert compiles == "auto" or bool(optimizer.compiled_graphs) == compiles
    assert gap(result, run(build(case, plain, compile=False, **settings), plain, STEPS)) < max(
        limit_for(case), 0.02 * (dtype != torch.float32)
    )


def compiled(mesh, case):
    as_one_process(mesh, case, compiles=True)


def in_pieces(mesh):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(plans, "_CPU_BATCH", 50)
        as_one_process(mesh, "PRODIGY_ADV-kourkoutas")


def diagnosed(mesh, case, folder):
    """Each rank's file has the whole gradient's norm, and the weights of the rows that it steps."""
    plain, params = (sharded(make_params(SHAPES), mesh) for _ in range(2))
    optimizer = build(case, params, diagnostics=True, diagnostics_every=2, diagnostics_dir=str(folder))
    assert_same(train(optimizer, params, 2), train(build(case, plain), plain, 2))
    norm, rank = params[0].grad.full_tensor().norm().item(), dist.get_rank()
    (path,) = (each for each in folder.glob("*.jsonl") if each.stem.partition("-rank")[2] == str(rank or ""))
    first = read_history(path).layers[0]
    assert first.grad[2] == pytest.approx(norm, rel=1e-3)
    rows = make_params(SHAPES)[0] if case == "SOAP" else make_params(SHAPES)[0].chunk(mesh.size())[rank]
    assert first.weight[1] == pytest.approx(rows.square().mean().sqrt().item(), rel=1e-3)


def refusals(mesh):
    for case in REFUSED:
        with pytest.raises(ConfigError, match="Set it to float8 or full"):
            build(case, sharded(make_params(SHAPES), mesh))
    with pytest.raises(ConfigError, match="Switch lookahead off"):
        build("ADAMW", sharded(make_params(SHAPES), mesh), lookahead=True)
    with pytest.raises(ConfigError, match=r"parameter 0 of group 0.*Only one Shard"):
        Muon_adv([torch.nn.Parameter(distribute_tensor(torch.ones(6, 6), mesh, [Shard(1)]))])


def muon_shares_the_work(mesh):
    counts = []
    for tensors in (6, 60):
        params, seen = sharded(make_params([(12, 8)] * tensors), mesh), []
        optimizer, real = Muon_adv(params), newton_schulz.orthogonalise
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(
                newton_schulz,
                "orthogonalise",
                lambda x, *a, seen=seen, real=real, **k: seen.append(x.shape) or real(x, *a, **k),
            )
            train(optimizer, params, 1)
        assert seen == [(tensors // mesh.size(), 12, 8)]
        assert optimizer.local_state(params[0])["momentum_buffer"].shape == (12 // mesh.size(), 8)
        counts.append(optimizer.traffic["collectives"])
    assert counts[0] == counts[1]


def one_ranks_bad_gradient_skips_the_whole_tensor(mesh):
    params = sharded(make_params(SHAPES), mesh)
    optimizer = build("MUON_ADV", params)
    before = train(optimizer, params, 2)
    if dist.get_rank() == 1:
        params[0].grad.to_local()[0, 0] = torch.nan
    with pytest.warns(StepforgeWarning, match="skipped"):
        optimizer.step()
    assert [torch.equal(*pair) for pair in zip(whole(params), before, strict=True)] == [True] + [False] * 7
    for group in optimizer.param_groups:
        group["on_nonfinite"] = "raise"
    with pytest.raises(NonFiniteGradientError):
        optimizer.step()


def failed_try_step(mesh, fault, replicated=False):
    def fresh():
        params = make_params(SHAPES, torch.bfloat16)
        return params if replicated else sharded(params, mesh)

    def attempt(optimizer):
        optimizer.try_step(muon_lr=0.02, adamw_lr=0.003)

    params, plain = fresh(), fresh()
    optimizer = build("MUON_ADV", params, master_weights=True)
    train(optimizer, params, 2, take_step=attempt)
    give_gradients(params, 2)
    before = through_file((optimizer.local_record(), whole(params), whole(p.grad for p in params)))
    kept = params[3].grad
    with pytest.MonkeyPatch.context() as patch:
        if dist.get_rank() == 1 and fault == "memory":
            patch.setattr(newton_schulz, "orthogonalise", lambda *_, **__: torch.empty(2**60))
        elif dist.get_rank() == 1:
            params[3].grad = None if fault == "missing" else kept * torch.nan
        with pytest.raises(StepError):
            attempt(optimizer)
    params[3].grad = kept
    assert_same((optimizer.local_record(), whole(params), whole(p.grad for p in params)), before)
    unbroken = train(build("MUON_ADV", plain, master_weights=True), plain, take_step=attempt)
    assert_same(train(optimizer, params, 3, 2, attempt), unbroken)


def records(mesh):
    def fresh(shapes=SHAPES, dtype=torch.bfloat16, **settings):
        params = sharded(make_params(shapes, dtype), mesh)
        return build("MUON_ADV", params, master_weights=True, muon_adam_config=dict(amsgrad=True), **settings), params

    optimizer, params = fresh()
    train(optimizer, params, 3)
    record = through_file(optimizer.local_record())
    resumed, later = fresh()
    damages = {
        "format version": lambda r: r.update(stepforge_record=2),
        "placement": lambda r: r["placement"].update(rank=7),
        "role of": lambda r: r["parameters"][0].update(role="adamw"),
        r"has 'exp_avg', which its role \(muon\)": lambda r: r["state"][0].update(exp_avg=torch.ones(1)),
        "lacks 'max_exp_avg_sq'": lambda r: r["state"][6].pop("max_exp_avg_sq"),
        "length of 'master'": lambda r: r["state"][6].update(master=torch.ones(99)),
        "dtype of 'master'": lambda r: r["state"][6].update(master=r["state"][6]["master"].half()),
        "incomplete": lambda r: r.pop("parameters"),
    }
    for message, damage in damages.items():
        damage(damaged := copy.deepcopy(record))
        with pytest.raises(StateError, match=message):
            resumed.load_local_record(damaged)
    others = {
        "configuration: beta1": fresh(beta1=0.5),
        "dtype of": fresh(dtype=torch.float16),
        "shape of": fresh([(24, 17), *SHAPES[1:]]),
    }
    for message, (other, _) in others.items():
        with pytest.raises(StateError, match=message):
            other.load_local_record(record)
    assert not resumed.state
    resumed.load_local_record(record)
    for new, old in zip(later, params, strict=True):
        new.detach().copy_(old.detach())
    assert_same(train(resumed, later, 3, 3), train(optimizer, params, 3, 3))


def through_dcp(mesh, case, folder, *, saving):
    """Two ranks save after six steps. Any number, or a plain process, must then finish as one process would."""
    plain = make_params(MORE_SHAPES)
    model = torch.nn.ParameterList(sharded(plain, mesh) if mesh else clones(plain))
    optimizer = build(case, list(model))
    if saving:
        train(optimizer, list(model), 6)
    weights, state = get_state_dict(model, optimizer)
    content = {"model": weights, "optimizer": state}
    (dcp.save if saving else dcp.load)(content, checkpoint_id=folder / case)
    if not saving:
        set_state_dict(model, optimizer, model_state_dict=content["model"], optim_state_dict=content["optimizer"])
    result = train(optimizer, list(model), 3, 6)
    assert gap(result, run(build(case, plain, compile=False), plain, 9)) < limit_for(case)
    return result


def resumes_bit_for_bit(mesh, case, folder):
    assert_same(through_dcp(mesh, case, folder, saving=True), through_dcp(mesh, case, folder, saving=False))


def converts_whole_checkpoints(mesh):
    """From one process, and with edited settings, to and from each compact format."""
    formats = [{}, dict(state_precision="int8_sr"), dict(nnmf_factor=True)]
    for before, after in product(formats, formats):
        plain = make_params(MORE_SHAPES)
        run(saved := build("ADAMW_ADV", plain, compile=False, **before), plain, 3)
        params = sharded(plain, mesh)
        resumed = [build("ADAMW_ADV", each, compile=False, **after) for each in (params, plain)]
        for optimizer in resumed:
            optimizer.load_state_dict(through_file(saved.state_dict()), keep_settings=True)
        for own, whole_one in zip(params, plain, strict=True):
            rows = own_part(resumed[1].local_state(whole_one)["exp_avg"], mesh, own.placements).to_local()
            assert torch.equal(resumed[0].local_state(own)["exp_avg"], rows)
        resumed[0].load_local_record(through_file(resumed[0].local_record()))
        assert gap(train(resumed[0], params, 2, 3), run(resumed[1], plain, 2, 3)) < 1e-5


def exchanges_sums_together(mesh):
    """However many tensors and shapes there are, and in place wherever kernels are generated."""
    calls = dict(ADAMW=1, ADAMW_8BIT=1, PRODIGY_ADV=2, ADAFACTOR=2, PRODIGY_PLUS_SCHEDULE_FREE=3)
    calls["ADAMW-additions"] = 1
    for case, most in calls.items():
        for count in (2, 20):
            params = sharded(make_params([(48, 256 * (1 + place % 4)) for place in range(count)]), mesh)
            optimizer = build(case, params)
            train(optimizer, params, 1)
            before = optimizer.traffic["collectives"]
            train(optimizer, params, 1, 1)
            assert optimizer.traffic["collectives"] - before == most, case
            assert no_c_compiler() or optimizer._stepper.executor._passes.launches == 0 < optimizer.compiled_launches


def follows_missing_gradients(mesh):
    """A rank keeps the rows of absent tensors where it steps in place, and not where its shard is empty."""

    def without_some(optimizer):
        step = next(counts[id(optimizer)])
        for param in optimizer.param_groups[0]["params"][step % 3 :: 3]:
            param.grad = None
        optimizer.step()

    plain = make_params(MORE_SHAPES)
    params = sharded(plain, mesh)
    optimizers = build("ADAFACTOR", params), build("ADAFACTOR", plain)
    counts = {id(each): iter(range(7)) for each in optimizers}
    assert (
        gap(train(optimizers[0], params, 7, take_step=without_some), run(optimizers[1], plain, 7, 0, without_some))
        < 1e-4
    )


def limit_for(case):
    """A last digit can move an 8-bit code."""
    return max(tolerance(case), 3e-3 * ("int8" in CASES[case][1].get("state_precision", "")))


def real_model(mesh, kind):
    def trained(wrap, batches):
        torch.manual_seed(0)
        model = torch.nn.Sequential(*(torch.nn.Linear(*sizes) for sizes in ((5, 7), (7, 7), (7, 7), (7, 1))))
        start, wrapped = clones(model.parameters()), wrap(model)
        optimizer = create_optimizer(model, config_for("MUON_ADV"))
        if kind == "hooks" and len(batches) == 1:
            install_fused_back_pass(optimizer)
        for _ in range(STEPS):
            wrapped(torch.randn(dist.get_world_size(), 4, 5)[batches]).square().mean().backward()
            optimizer.step()
            optimizer.zero_grad()
        return whole(model.parameters()), start

    def fsdp(model):
        for module in (*model, model):
            fully_shard(module, mesh=mesh)
        return model

    result, _ = trained(torch.nn.parallel.DistributedDataParallel if kind == "ddp" else fsdp, [dist.get_rank()])
    assert gap(result, *trained(lambda model: model, list(range(dist.get_world_size())))) < 0.03


def summed_for_other_sharding(mesh):
    plain = make_params([(22, 6)] * mesh.size())
    own = clones(plain)[dist.get_rank()]
    optimizer = build("PRODIGY_ADV", [own], fsdp_in_use=True)
    for step in range(8):
        own.grad = gradient(own, dist.get_rank(), step)
        optimizer.step()
    run(reference := build("PRODIGY_ADV", plain, compile=False), plain, 8)
    assert optimizer.param_groups[0]["d"] == pytest.approx(reference.param_groups[0]["d"], rel=1e-4)


def gathered_into_plain_parameters(mesh):
    """Gloo and NCCL carry no 16-bit integers, and gloo no float8, so no state may be of those types."""
    settings = dict(master_weights="24bit", centered_wd=0.5, centered_wd_mode="float8")
    params = sharded(make_params(SHAPES, torch.bfloat16), mesh)
    optimizer = build("ADAMW_ADV", params, **settings)
    plain = clones(train(optimizer, params, 2))
    resumed = build("ADAMW_ADV", plain, **settings)
    resumed.load_state_dict(optimizer.state_dict())
    assert_same(train(resumed, plain, 2, 2), train(optimizer, params, 2, 2))


def on_a_group_that_serves_only_the_card(mesh):
    """FSDP's CPU offload under NCCL: the mesh is of cards, and the shards are in host memory."""
    group = card_only_group.install()
    cards = DeviceMesh.from_group(group, "sim")

    def kept_on(place, tensor):
        local = tensor.detach().to_local()
        return DTensor.from_local(local, cards, tensor.placements, shape=tensor.shape, stride=tensor.stride()).to(place)

    def take_step(optimizer):
        for param, twin in zip(params, reference, strict=True):
            param.grad = kept_on(place, twin.grad)
        unbroken.step()
        optimizer.try_step()

    for case in ("PRODIGY_ADV", "MUON_ADV", "ADAMW_8BIT", "ADAFACTOR"):
        for place, offload in (("cpu", False), ("sim", True)):
            reference = sharded(make_params(SHAPES[2:]), mesh)
            params = [torch.nn.Parameter(kept_on(place, param)) for param in clones(reference)]
            unbroken = build(case, reference, compile=False)
            first, second = (build(case, params, compile=False, offload_state=offload) for _ in range(2))
            train(first, reference, 2, take_step=take_step)
            saved = first.state_dict()
            assert all(value.is_cpu for state in saved["state"].values() for value in state.values())
            second.load_state_dict(saved)
            train(second, reference, 2, 2, take_step)
            for param, twin in zip(params, reference, strict=True):
                torch.testing.assert_close(param.to_local().cpu(), twin.to_local())
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(dist.distributed_c10d._world, "default_pg", group)
        summed_for_other_sharding(mesh)
        failed_try_step(mesh, "gradient", replicated=True)


def checks(world, folder=None):
    """By name: a function of the mesh."""
    if world == 4:
        return {
            **{f"hybrid {case}": lambda mesh, case=case: as_one_process(mesh, case) for case in RESUMED},
            **({"hybrid fully_shard": lambda mesh: real_model(mesh, "fsdp")} if FSDP_ON_CPU else {}),
            "hybrid try_step": lambda mesh: failed_try_step(mesh, "memory"),
        }
    # The cases take turns on two ranks and on three, and on the back ends.
    mixes = [(2, False), (3, "auto"), (2, False), (3, False), (2, "auto")]
    named = {
        f"{case} compile={compiles}": partial(as_one_process, case=case, compiles=compiles)
        for place, case in enumerate(SHARDABLE)
        for ranks, compiles in (dict.fromkeys(mixes) if EVERYTHING else [mixes[place % len(mixes)]])
        if ranks == world
    }
    for case in RESUMED:
        check = partial(as_one_process, case=case, compiles="auto" if world == 2 else False)
        named[f"hooks {case}"] = partial(check, take_step=step_each)
        named[f"bf16 {case}"] = partial(check, dtype=torch.bfloat16)
        named[f"24bit {case}"] = partial(check, dtype=torch.bfloat16, master_weights="24bit")
    for case in (*RESUMED, *COMPACT):
        resume = resumes_bit_for_bit if world == 2 else partial(through_dcp, saving=False)
        named[f"dcp {case}"] = partial(resume, case=case, folder=folder)
    for case in ("ADAMW_8BIT", "ADAFACTOR-scaled", "POLORA"):
        named[f"hooks {case}"] = partial(as_one_process, case=case, take_step=step_each, compiles="auto")
        named[f"try_step {case}"] = partial(as_one_process, case=case, take_step=lambda own: own.try_step())
    for kind in ("fsdp", "hooks", "ddp") if FSDP_ON_CPU else ("ddp",):
        named[f"model {kind}"] = lambda mesh, kind=kind: real_model(mesh, kind)
    others = (
        in_pieces,
        refusals,
        muon_shares_the_work,
        one_ranks_bad_gradient_skips_the_whole_tensor,
        records,
        summed_for_other_sharding,
        converts_whole_checkpoints,
        exchanges_sums_together,
        follows_missing_gradients,
    )
    named |= {check.__name__: check for check in others}
    if world == 2:  # the slowest checks, and two ranks already give them uneven and empty shards
        named["diagnostics gathered"] = partial(diagnosed, case="SOAP", folder=folder and folder / "gathered")
        for case in ("PRODIGY_ADV", "MUON_ADV"):
            named[f"compiled {case}"] = lambda mesh, case=case: compiled(mesh, case)
            named[f"diagnostics {case}"] = lambda mesh, case=case: diagnosed(mesh, case, folder / case)
        for fault in ("gradient", "memory", "missing"):
            named[f"try_step {fault}"] = lambda mesh, fault=fault: failed_try_step(mesh, fault)
        named["try_step replicated"] = lambda mesh: failed_try_step(mesh, "gradient", replicated=True)
        named["gathered"] = gathered_into_plain_parameters
        if simdev.AVAILABLE:
            named["only the card"] = on_a_group_that_serves_only_the_card  # last, as it installs a device
    return named


def main(rank, world, folder):
    warnings.simplefilter("error", StepforgeWarning)
    join(rank, world, folder)
    hybrid = dict(mesh_shape=(2, 2), mesh_dim_names=("replicate", "shard"))
    mesh = init_device_mesh("cpu", **(hybrid if world == 4 else dict(mesh_shape=(world,))))
    report_checks({name: partial(check, mesh) for name, check in checks(world, folder).items()}, rank, world, folder)


if __name__ == "__main__":
    main(int(sys.argv[1]), int(sys.argv[2]), Path(sys.argv[3]))
