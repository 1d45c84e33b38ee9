"""How the core finds a LoRA's pairs, steps them together, and refuses what it cannot."""

import copy

import pytest
import torch
from peft import LoraConfig, get_peft_model
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

from loras import backward, lora_model, train, trained
from stepforge import ConfigError, Optimizer, OptimizerConfig, PoLoRA, create_optimizer, install_fused_back_pass
from stepforge.engine import plans
from support import assert_same, clones, gap, make_params, run, set_grads, tag_pairs, through_file

pytestmark = pytest.mark.usefixtures("small_heap")


def roles(optimizer):
    return [optimizer.role_of(param) for group in optimizer.param_groups for param in group["params"]]


def kohyas(**parts):
    """One layer's adapter, with kohya's attributes."""
    module = nn.Module()
    module.scale, module.org_forward = 0.5, nn.Linear(8, 8).forward
    for name, part in parts.items():
        setattr(module, name, part)
    return module


def linears(*sizes):
    return nn.ModuleList(nn.Linear(*size, bias=False) for size in sizes)


def test_a_doras_magnitudes_and_biases_go_to_adamw():
    model = lora_model(use_dora=True, bias="lora_only")
    optimizer = PoLoRA(trained(model))
    names = [name for name, param in model.named_parameters() if param.requires_grad]
    assert roles(optimizer) == ["polora" if "lora_A" in name or "lora_B" in name else "adamw" for name in names]
    start = clones(trained(model))
    train(model, optimizer, 2)
    assert not any(map(torch.equal, trained(model), start))


def test_split_outputs_are_pairs_but_a_tucker_form_and_a_dylora_are_not():
    pieces = lambda: dict(lora_down=linears((8, 2), (8, 2)), lora_up=linears((2, 3), (2, 5)))  # noqa: E731
    down, mid, up = linears((8, 2), (2, 2), (2, 8))
    model = nn.ModuleList(
        [kohyas(**pieces(), split_dims=[3, 5]), kohyas(**pieces()), kohyas(lora_down=down, lora_mid=mid, lora_up=up)]
    )
    assert roles(PoLoRA(model.parameters())) == ["polora"] * 4 + ["adamw"] * 7


def frozen_downs():
    model = lora_model()
    for name, param in model.named_parameters():
        param.requires_grad_("lora_B" in name)
    return model


@pytest.mark.parametrize("make", [lambda: nn.Sequential(*linears((24, 4), (4, 24))), frozen_downs])
def test_a_model_without_a_pair_is_refused(make):
    model = make()
    with pytest.raises(ConfigError, match=r"no such pair.*choose another optimizer"):
        create_optimizer(model, OptimizerConfig("POLORA"))


@pytest.mark.parametrize("has_model", [True, False])
def test_a_pair_that_is_split_between_optimizers_is_refused(has_model):
    model = lora_model()
    named = [(name, param) for name, param in model.named_parameters() if param.requires_grad]
    named = named if has_model else [(name, nn.Parameter(param.detach().clone())) for name, param in named]
    with pytest.raises(ConfigError, match=r"4\.lora_A.*without its partner"):
        PoLoRA(named[:-1])


def test_a_pair_that_an_edit_splits_is_refused_before_anything_moves():
    model = lora_model()
    optimizer = PoLoRA(trained(model))
    train(model, optimizer, 1)
    last, before = optimizer.param_groups[0]["params"].pop(), clones(trained(model))
    with pytest.raises(ConfigError, match="without its partner"):
        train(model, optimizer, 1)
    assert_same(trained(model), before)
    optimizer.add_param_group({"params": [last]})
    optimizer.step()
    assert optimizer.role_of(last) == "polora" and not torch.equal(last, before[-1])


def test_a_matrix_that_loses_its_partner_starts_adamw_afresh():
    model = lora_model()
    optimizer = PoLoRA(trained(model))
    train(model, optimizer, 30)
    up = optimizer.param_groups[0]["params"][1]
    optimizer.param_groups[0]["params"].pop(0).requires_grad_(False)
    before = up.detach().clone()
    train(model, optimizer, 1)
    assert (up - before).abs().max().item() == pytest.approx(0.02 * 0.01, rel=0.01)


def test_matrices_that_start_by_cancelling_are_refused():
    base = nn.Sequential(nn.Linear(32, 32))
    model = get_peft_model(base, LoraConfig(r=8, target_modules=["0"], init_lora_weights="orthogonal")).bfloat16()
    with pytest.raises(ConfigError, match="they cancel"):
        PoLoRA(trained(model))


@pytest.mark.parametrize("outputs", [96, 80], ids=["square", "oblong"])
def test_a_lora_that_is_written_as_x_a_b_steps_as_the_usual_one(outputs):
    usual = make_params([(4, 96), (outputs, 4)])
    turned, start = [nn.Parameter(param.detach().T.contiguous()) for param in usual], clones(usual)
    optimizers = [PoLoRA(zip(("lora_A", "lora_B"), each, strict=True), loraplus_ratio=2) for each in (usual, turned)]
    for step in range(4):
        set_grads(usual, step)
        for param, twin in zip(usual, turned, strict=True):
            twin.grad = param.grad.T.contiguous()
        for optimizer in optimizers:
            optimizer.step()
    assert gap([param.T for param in turned], usual, start) < 1e-4


@pytest.mark.parametrize("is_added_later", [False, True])
@pytest.mark.parametrize(("rate", "taken"), [(3e-3, 3e-3), (5e-3, 5e-5), (0.02, 2e-4)])
def test_a_group_without_pairs_keeps_only_a_rate_that_is_its_own_and_suits_adamw(rate, taken, is_added_later):
    model, token = lora_model(), nn.Parameter(torch.zeros(2, 8))
    groups = [{"params": trained(model), "lr": 5e-3}, {"params": [token], "lr": rate}]
    optimizer = PoLoRA(groups[:1] if is_added_later else groups[::-1])
    if is_added_later:
        optimizer.add_param_group(groups[1])
    token.grad = torch.ones_like(token)
    optimizer.step()
    assert token.detach().mean().item() == pytest.approx(-taken, rel=1e-4)


def test_a_trainer_that_has_kept_adamws_rate_is_refused_but_a_low_rate_for_an_embedding_is_not():
    model, token = lora_model(), nn.Parameter(torch.zeros(2, 8))
    with pytest.raises(ConfigError, match=r"next to nothing at a learning rate of 0\.0003.*to about 0\.02"):
        Optimizer(trained(model), 3e-4, "lora-polora")
    groups = [{"params": trained(model)}, {"params": [token], "lr": 3e-4}]
    assert Optimizer(groups, 0.02, "lora-polora").role_of(token) == "adamw"


def test_lookahead_under_hooks_is_refused():
    with pytest.raises(ConfigError, match="wait for a second matrix"):
        OptimizerConfig("POLORA", lookahead=True, fused_back_pass=True).settings()
    with pytest.raises(ConfigError, match="cannot step one parameter at a time"):
        install_fused_back_pass(create_optimizer(lora_model(), OptimizerConfig("POLORA", lookahead=True)))


def in_two_groups(model, **ups):
    return [{"params": trained(model)[::2]}, {"params": trained(model)[1::2], **ups}]


@pytest.mark.parametrize("ups", [{}, {"lr": 0.1, "state_precision": "bf16_sr"}, {"clip_grad_norm": 0.01}], ids=str)
def test_hooks_take_the_steps_that_step_takes_with_a_pair_in_two_groups(ups):
    whole, hooked = lora_model(), lora_model()
    start = clones(trained(whole))
    train(whole, PoLoRA(in_two_groups(whole, **ups)), 5)
    with install_fused_back_pass(PoLoRA(in_two_groups(hooked, **ups))):
        for step in range(5):
            backward(hooked, step)
    assert gap(trained(hooked), trained(whole), start) < 1e-4


def test_a_pair_steps_when_its_second_gradient_comes_or_the_step_ends():
    model, plain = lora_model(init_lora_weights=False), lora_model(init_lora_weights=False)
    params, start = trained(model), clones(trained(model))
    optimizer = PoLoRA(params)
    backward(model, 0)
    for place, moved in ((1, []), (3, []), (0, [0, 1])):
        optimizer.step_parameter(params[place])
        params[place].grad = None
        assert [each for each in range(6) if not torch.equal(params[each], start[each])] == moved
    optimizer.step()
    train(plain, PoLoRA(trained(plain)), 1)
    assert gap(params, trained(plain), start) < 1e-5


def test_a_frozen_matrix_in_the_optimizer_stays_as_it_is_and_is_not_waited_for():
    model = frozen_downs()
    (down, up), optimizer = list(model.parameters())[2:4], PoLoRA(model.parameters(), weight_decay=0.5)
    start = clones([down, up])
    backward(model, 0)
    optimizer.step_parameter(up)
    assert torch.equal(down, start[0]) and not torch.equal(up, start[1])


def test_a_copy_keeps_the_pairs_and_their_scale_without_the_model():
    model = lora_model(alpha=1)
    optimizer = PoLoRA(params := trained(model))
    twin = copy.deepcopy(optimizer)
    assert_same(run(twin, twin.param_groups[0]["params"], 3), run(optimizer, params, 3))


def test_a_run_from_a_model_resumes_bit_for_bit():
    def begin():
        model = lora_model(alpha=2, dtype=torch.bfloat16, use_dora=True)
        return model, PoLoRA(trained(model), ema_decay=0.9, clip_grad_norm=0.1)

    (model, optimizer), (later, resumed) = begin(), begin()
    train(model, optimizer, 3)
    later.load_state_dict(model.state_dict())
    resumed.load_state_dict(through_file(optimizer.state_dict()))
    train(model, optimizer, 3, start=3), train(later, resumed, 3, start=3)
    assert_same([trained(later), resumed.state_dict()], [trained(model), optimizer.state_dict()])


def many_pairs(widths):
    params = make_params([shape for width in widths for shape in ((4, width), (width + 1, 4))])
    for start in range(0, len(params), 2):
        tag_pairs(params[start : start + 2])
    return params


def test_the_small_products_are_as_many_for_many_layers_as_for_one():
    class Counting(TorchDispatchMode):
        products = 0

        def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
            self.products += "bmm" in operation.__name__ and all(each.shape[1:] == (4, 4) for each in args)
            return operation(*args, **kwargs or {})

    counts = []
    for params in (many_pairs([8]), many_pairs(range(8, 20))):
        optimizer = PoLoRA(params)
        run(optimizer, params, 1)
        with Counting() as counting:
            optimizer.step()
        counts.append(counting.products)
    assert counts[0] == counts[1] > 0


def test_cutting_a_rank_into_cohorts_changes_nothing(monkeypatch):
    widths = [8, 30, 8, 12, 30, 8, 8]
    whole, cut = many_pairs(widths), many_pairs(widths)
    run(PoLoRA(whole), whole, 4)
    monkeypatch.setattr(plans, "_CPU_BATCH", 18)
    assert gap(run(PoLoRA(cut), cut, 4), whole, many_pairs(widths)) < 1e-5


def test_running_out_of_memory_in_the_joint_work_changes_nothing(monkeypatch):
    def runs_out(*_):
        raise torch.OutOfMemoryError

    params = many_pairs([8, 12])
    optimizer = PoLoRA(params)
    run(optimizer, params, 2)
    before = through_file([params, optimizer.state_dict()])
    monkeypatch.setattr("stepforge.optimizers.polora._divisor", runs_out)
    set_grads(params, 2)
    with pytest.raises(torch.OutOfMemoryError):
        optimizer.step()
    assert_same([params, optimizer.state_dict()], before)
