"""PoLoRA against its rule, written out in fp64 with exact decompositions."""

import logging

import pytest
import torch

from loras import lora_model, train, trained
from stepforge import PoLoRA
from stepforge.stages.grams import inverse_root, largest_eigenvalue
from support import clones, flat, gap, make_params, run, seeded, set_grads, tag_pairs
from variants import both_back_ends


class Exact(torch.optim.Optimizer):
    """Takes its parameters as A, B, A, B, and so on."""

    def __init__(self, params, lr, scale=1.0, betas=(0.9, 0.99), weight_decay=0.0):
        super().__init__(params, dict(lr=lr))
        self.scale, self.betas, self.decay = scale, betas, weight_decay

    @torch.no_grad()
    def step(self):
        params, rate = self.param_groups[0]["params"], self.param_groups[0]["lr"]
        for pair in zip(params[::2], params[1::2], strict=True):
            views = [lambda x: x.flatten(1), lambda x: x.flatten(1).T]
            before = [view(param).clone() for view, param in zip(views, pair, strict=True)]
            for param, weight in zip(pair, before, strict=True):
                self.state[param].setdefault("m", torch.zeros_like(weight))
                self.state[param].setdefault("c", torch.full_like(weight[0], 1e-12))
            metrics = [(c := self.state[param]["c"]) / c.max() + 1e-4 for param in pair]
            length = rate / self.scale / sum(torch.linalg.matrix_norm(each, 2) for each in before)
            for own, other in ((0, 1), (1, 0)):
                if pair[own].grad is not None:
                    state, grad = self.state[pair[own]], views[own](pair[own].grad)
                    direction = self._direction(state, grad, metrics[own], before[other], metrics[other])
                    views[own](pair[own]).mul_(1 - rate * self.decay).sub_(length * direction)

    def _direction(self, state, grad, metric, partner, partners_metric):
        beta1, beta2 = self.betas
        values, vectors = torch.linalg.eigh(partner @ partners_metric.diag() @ partner.T)
        root = vectors @ (values.clamp(min=0) + max(1e-4 * values.max(), 1e-12)).pow(-0.5).diag() @ vectors.T
        state["m"] = beta1 * state["m"] + (1 - beta1) * grad
        state["c"] = beta2 * state["c"] + (1 - beta2) * (root @ grad).square().mean(0)
        left, sizes, right = torch.linalg.svd(root @ (beta1 * state["m"] + (1 - beta1) * grad) / metric.sqrt(), False)
        faded = sizes / (sizes.square() + 1e-8 * sizes.max() ** 2 + 1e-300).sqrt()
        direction = root @ left @ faded.diag() @ right / metric.sqrt()
        return direction / max(torch.linalg.matrix_norm(direction, 2), 1e-12)


def named(params):
    return [(f"layer{place // 2}.lora_{'AB'[place % 2]}.weight", param) for place, param in enumerate(params)]


PAIRS = {
    "linear": [(8, 96), (40, 8)],
    "convolution": [(4, 6, 3, 3), (10, 4, 1, 1)],
    "rank above the inputs": [(16, 5), (40, 16)],
    "rank above the outputs": [(16, 40), (3, 16)],
    "rank above both": [(16, 4), (4, 16)],
    "rank 1": [(1, 12), (9, 1)],
    "several ranks and shapes": [(4, 24), (20, 4), (8, 24), (20, 8), (4, 30), (20, 4), (4, 24), (9, 4)],
}


@pytest.mark.parametrize("size", [1.0, 1e-6])
@pytest.mark.parametrize("from_zero", [False, True])
@pytest.mark.parametrize("shapes", PAIRS.values(), ids=PAIRS)
def test_fp32_follows_the_exact_rule(shapes, from_zero, size):
    ours = make_params(shapes)
    for up in ours[1::2] if from_zero else ():
        up.data.zero_()
    start, exact = clones(ours), [torch.nn.Parameter(param.detach().double()) for param in ours]
    settings = dict(lr=0.03, betas=(0.8, 0.95), weight_decay=0.1)
    optimizers = PoLoRA(named(ours), adapter_scale=0.5, **settings), Exact(exact, scale=0.5, **settings)
    for step in range(20):
        set_grads(ours, step)
        for param, twin in zip(ours, exact, strict=True):
            param.grad *= size * torch.logspace(0, -2, param.numel()).view_as(param)  # so that the curvature matters
            twin.grad = param.grad.double()
        for optimizer in optimizers:
            optimizer.step()
    assert gap(ours, exact, start) < 0.005


@both_back_ends
@pytest.mark.parametrize(("settings", "scale"), [(dict(alpha=1), 0.25), (dict(alpha=3, use_rslora=True), 1.5)])
def test_a_model_trains_as_by_the_exact_rule_with_its_adapters_scale(settings, scale, compiles):
    ours, exact = lora_model(**settings), lora_model(dtype=torch.float64, **settings)
    start = clones(trained(ours))
    losses = train(ours, PoLoRA(trained(ours), lr=0.05, compiled_optimizer=compiles), 20)
    train(exact, Exact(trained(exact), 0.05, scale), 20)
    assert gap(trained(ours), trained(exact), start) < 0.005
    assert losses[-1] < 0.9 * losses[0]


def test_a_first_step_changes_each_layer_by_up_to_the_rate_whatever_alpha_is():
    changes = []
    for alpha in (4, 0.1, 64):
        model = lora_model(4, alpha)
        train(model, PoLoRA(trained(model), lr=0.01), 1)
        deltas = [each.get_delta_weight("default") for each in model.modules() if hasattr(each, "lora_A")]
        changes.append([torch.linalg.matrix_norm(each.flatten(1), 2).item() for each in deltas])
    assert 0.005 < max(changes[0]) < 0.0101
    assert changes[1:] == [pytest.approx(changes[0], rel=1e-3)] * 2


def test_a_matrix_whose_partner_has_no_gradient_follows_the_rule():
    ours = make_params(PAIRS["several ranks and shapes"])
    exact = [torch.nn.Parameter(param.detach().double()) for param in ours]
    optimizers = PoLoRA(named(ours), lr=0.03, weight_decay=0.1), Exact(exact, 0.03, weight_decay=0.1)
    for step in range(9):
        set_grads(ours, step)
        for place, (param, twin) in enumerate(zip(ours, exact, strict=True)):
            param.grad, twin.grad = (None, None) if place % 3 == step % 3 else (param.grad, param.grad.double())
        for optimizer in optimizers:
            optimizer.step()
    assert gap(ours, exact, make_params(PAIRS["several ranks and shapes"])) < 1e-3


def test_other_tensors_take_adamw_at_a_share_of_the_rate(caplog):
    params = tag_pairs(make_params())
    others = [param for param in params if not vars(param)]
    plain = clones(params)
    reference = [twin for twin, param in zip(plain, params, strict=True) if not vars(param)]
    start, settings = clones(others), dict(betas=(0.8, 0.9), eps=1e-3, weight_decay=0.5)
    with caplog.at_level(logging.INFO, "stepforge"):
        optimizer = PoLoRA(params, lr=0.1, auxiliary_lr_ratio=0.05, **settings)
    run(optimizer, params, 5), run(torch.optim.AdamW(reference, 0.005, **settings), plain, 5)
    assert gap(others, reference, start) < 1e-4
    assert [optimizer.role_of(param) for param in params[1:5]] == ["adamw", "polora", "polora", "adamw"]
    assert "PoLoRA gets 2 tensors; AdamW gets 6 at rate 0.005." in caplog.text
    assert "set adapter_scale" in caplog.text


@pytest.mark.parametrize("size", [1e-30, 1e-18, 1e16])
def test_extreme_gradients_give_a_step_of_at_most_the_usual_size(size):
    params = make_params([(4, 24), (20, 4)])
    params[1].data.zero_()
    optimizer = PoLoRA(named(params), lr=0.01)
    for step in range(3):
        before = flat(params)
        set_grads(params, step)
        for param in params:
            param.grad *= size
        optimizer.try_step()
        assert (flat(params) - before).norm() < 0.01 * 8**0.5 / torch.linalg.matrix_norm(params[0], 2) * 1.1


def test_a_bf16_curvature_keeps_following_slow_changes():
    params = make_params([(4, 512), (512, 4)], torch.bfloat16)
    wide = [torch.nn.Parameter(param.detach().float()) for param in params]
    found = []
    for own in (params, wide):
        optimizer = PoLoRA(named(own), lr=0, betas=(0.9, 0.999))
        for step in range(60):
            for param in own:
                param.grad = torch.full_like(param, 32.0 if step == 0 else 0.0)
            optimizer.step()
        found.append(optimizer.local_state(own[0])["input_curvature"].mean().item())
    assert found[0] == pytest.approx(found[1], rel=0.005)  # rounding to the nearest would be 6% above


@pytest.mark.parametrize("rank", [1, 3, 64])
@pytest.mark.parametrize("decades", [0, 0.01, 0.1, 3, 12])
def test_the_functions_of_gram_matrices_agree_with_a_decomposition(rank, decades):
    basis = torch.linalg.qr(torch.randn(rank, rank, generator=seeded(rank), dtype=torch.float64)).Q
    values = 7 * torch.logspace(0, -decades, rank, dtype=torch.float64)
    grams = (basis * values @ basis.T).float()[None]
    assert largest_eigenvalue(grams).item() == pytest.approx(7, rel=0.005)
    wanted = basis * (values + 7e-4).rsqrt() @ basis.T
    assert (inverse_root(grams)[0] - wanted).norm() < 0.003 * wanted.norm()
