"""Calls that torch's classes take or refuse, and pairs of settings that must agree."""

import math

import pytest
import torch
from torch import nn

import stepforge
from cases import CORE, build, every_entry
from stepforge import ConfigError, OptimizerConfig, StepError, create_optimizer
from support import assert_same, clones, gap, make_params, quietly, run, seeded

TWO = torch.tensor([0.1, 0.2])
BAD = [
    *(dict(lr=value) for value in (-1.0, math.nan, TWO, torch.tensor(-1.0), torch.empty(0))),
    *(dict(eps=value) for value in (-1.0, math.nan, torch.tensor(-1.0))),
    *(dict(weight_decay=value) for value in (-1.0, math.nan, torch.tensor(-1.0))),
    *(dict(betas=value) for value in ((1.0, 0.9), (0.9, -0.1), (math.nan, 0.9))),
    dict(params=[]),
    dict(params=[{"params": (shared := make_params())}, {"params": shared[:1]}]),
    dict(params=[nn.Parameter(torch.ones(2)) * 2]),
    dict(params=[("a", shared[0]), shared[1]]),
]


@pytest.mark.parametrize("arguments", BAD, ids=lambda arguments: str(arguments)[:40])
@pytest.mark.parametrize("name", ["Adam", "AdamW"])
def test_what_torch_refuses_with_a_value_error_gets_one_here(name, arguments):
    for library in (torch.optim, stepforge):
        with pytest.raises(ValueError):
            getattr(library, name)(**{"params": make_params(), **arguments})


@pytest.mark.parametrize("name", stepforge.registry.DECLARATIONS)
def test_every_class_refuses_a_tensor_of_several_numbers(name):
    defaults = stepforge.registry.DECLARATIONS[name].defaults
    for key in (key for key, value in defaults.items() if isinstance(value, float)):
        for value in (TWO, TWO.numpy()):
            with pytest.raises(ConfigError, match=f"{key} must be"):
                getattr(stepforge, name)(make_params(), **{key: value})
            with pytest.raises(ConfigError, match=f"{key} must be"):
                getattr(stepforge, name)([{"params": make_params(), key: value}])


class Quantised(torch.Tensor):
    pass


@every_entry
def test_a_frozen_subclass_is_passed_over(case):
    frozen = nn.Parameter(torch.ones(4, 4).as_subclass(Quantised), requires_grad=False)
    params, plain = make_params(), make_params()
    optimizer = quietly(build, case, [*params, frozen], compile=False)
    run(optimizer, params, 2)
    optimizer.load_state_dict(optimizer.state_dict())
    assert_same(run(optimizer, params, 1, 2), run(quietly(build, case, plain, compile=False), plain, 3))
    frozen.requires_grad_().grad = torch.ones(4, 4)
    with pytest.raises(StepError, match="is a Quantised, which cannot be trained"):
        optimizer.step()


ORTHOGONAL = [(entry.name, "orthogonal_gradient") for entry in CORE if "orthogonal_gradient" in entry.options]


@pytest.mark.parametrize(
    ("name", "switch", "compiled"),
    [
        *((*row, False) for row in ORTHOGONAL),
        (*ORTHOGONAL[0], "auto"),
        ("PRODIGY_PLUS_SCHEDULE_FREE", "use_orthograd", False),
    ],
)
def test_orthograd_leaves_nothing_of_a_single_weights_gradient(name, switch, compiled):
    nested = {"muon_adam_config": {switch: True}} if "MUON" in name else {}
    params = make_params([(1,), (1, 1), ()] * 4)
    start = clones(params)
    optimizer = quietly(build, name, params, compile=compiled, **{switch: True}, **nested)
    for step in range(10):
        for place, param in enumerate(params):
            param.grad = torch.randn(param.shape, generator=seeded(step, place)) * 0.1 + 0.2
        optimizer.step()
    assert_same(params, start)


@pytest.mark.parametrize("setting", [dict(clip_grad_norm=1.0), dict(maximize=True)], ids=str)
def test_trac_sees_the_gradient_that_the_step_uses(setting):
    def train(by_hand):
        params, (target,) = make_params([(32, 32)]), [torch.randn(32, 32, generator=seeded(9)) * 0.1]
        config = OptimizerConfig("ADAMW", learning_rate=1e-3, trac=True, **{} if by_hand else setting)
        optimizer = create_optimizer(params, config)
        for step in range(120):
            params[0].grad = (params[0].detach() - target) * (1e3 if step == 20 and "maximize" not in setting else 0.1)
            if "maximize" in setting and not by_hand:
                params[0].grad.neg_()
            elif "maximize" not in setting and by_hand:
                torch.nn.utils.clip_grad_norm_(params, 1.0)
            optimizer.step()
        return params

    assert gap(train(by_hand=False), train(by_hand=True)) < 0.02
