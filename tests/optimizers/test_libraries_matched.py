"""The classes that stand for bitsandbytes', schedulefree's and prodigy-plus's, against those libraries."""

import bitsandbytes
import prodigyplus
import pytest
import schedulefree
import torch

import stepforge
from support import gap, make_params, run

# Tall, wide, square and small matrices, convolutions whose largest dimensions lie in each place, and a vector.
SHAPES = ((96, 48), (16, 320), (40, 40), (8, 12), (48, 16, 3, 3), (8, 64, 3, 3), (64, 4, 1, 1), (36, 2, 3, 5), (50,))
PLUS = "ProdigyPlusScheduleFree"
_PLUS_VARIANTS = {
    "": {},
    "decay": dict(weight_decay=0.5, schedulefree_c=20, d_coef=1.5, d_limiter=False, beta3=0.9),
    "flat-decay": dict(weight_decay=1e-3, weight_decay_by_lr=False, factored=False, use_stableadamw=False),
    "one-d": dict(split_groups=False, use_bias_correction=True),
    "mean-d": dict(split_groups_mean=True, prodigy_steps=30),
    "atan2": dict(eps=None, use_cautious=True),
    "grams": dict(use_grams=True, use_orthograd=True),
    "adopt": dict(use_adopt=True, weight_decay=1e-3, weight_decay_by_lr=False),
    "speed": dict(use_speed=True, d_coef=1.2),
    "speed-adopt": dict(use_speed=True, use_adopt=True),
    "focus": dict(use_focus=True),
    "momentum": dict(use_schedulefree=False, weight_decay=0.5, use_bias_correction=True),
    "momentum-grams": dict(use_schedulefree=False, use_grams=True, weight_decay=1e-3, weight_decay_by_lr=False),
    "momentum-focus": dict(use_schedulefree=False, use_focus=True, use_orthograd=True),
}
# The class, its arguments and the largest gap.
CASES = {
    "AdamW8bit": ("AdamW8bit", dict(weight_decay=0.5), 0.1),
    "Adam8bit": ("Adam8bit", dict(weight_decay=0.5, min_8bit_size=100), 0.1),
    "Lion8bit": ("Lion8bit", dict(weight_decay=0.5), 0.1),
    "AdEMAMix8bit": ("AdEMAMix8bit", dict(betas=(0.9, 0.99, 0.995)), 0.1),
    "adamw": ("AdamWScheduleFree", {}, 1e-3),
    "adamw-weighted": ("AdamWScheduleFree", dict(weight_decay=0.5, warmup_steps=25, r=1.5, weight_lr_power=1), 1e-3),
    "sgd": ("SGDScheduleFree", dict(lr=0.1, weight_decay=0.1, warmup_steps=5, momentum=0.8), 1e-3),
    "radam": ("RAdamScheduleFree", dict(weight_decay=0.5), 1e-3),
    "radam-plain-start": ("RAdamScheduleFree", dict(silent_sgd_phase=False, betas=(0.9, 0.9), r=1), 1e-3),
    **{f"plus-{label}": (PLUS, dict(d0=1e-4, **arguments), 1e-2) for label, arguments in _PLUS_VARIANTS.items()},
}
every_case = pytest.mark.parametrize("case", CASES)


def grouped(params):
    return [{"params": params[:4]}, {"params": params[4:]}]


def library(case, params):
    name, arguments, _ = CASES[case]
    home = bitsandbytes.optim if "8bit" in name else prodigyplus if name == PLUS else schedulefree
    optimizer = getattr(home, name)(grouped(params), **arguments)
    getattr(optimizer, "train", lambda: None)()
    return optimizer


def ours(case, params, **more):
    name, arguments, _ = CASES[case]
    return getattr(stepforge, name)(grouped(params), **arguments, **more)


@every_case
@pytest.mark.parametrize("compiled", [False, True])
def test_forty_steps_follow_the_library(case, compiled):
    theirs, own = make_params(SHAPES), make_params(SHAPES)
    reference, optimizer = library(case, theirs), ours(case, own, compiled_optimizer=compiled)
    run(reference, theirs, 40), run(optimizer, own, 40)
    assert gap(own, theirs) < CASES[case][2]
    assert not optimizer.compile_failures
    if hasattr(reference, "eval"):
        reference.eval(), optimizer.eval()
        assert gap(own, theirs) < CASES[case][2]
    if CASES[case][0] == PLUS:
        for mine, other in zip(optimizer.param_groups, reference.param_groups, strict=True):
            assert other["d"] > 3 * other["d0"]
            for key in ("d", "effective_lr", "k"):
                assert mine[key] == pytest.approx(other[key], rel=1e-2), key
