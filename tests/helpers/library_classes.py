"""The one table of our classes beside the other libraries' that they stand for."""

import bitsandbytes
import lion_pytorch
import prodigyopt
import prodigyplus
import pytest
import schedulefree
import transformers

import stepforge

# Tall, wide, square and small matrices, convolutions whose largest dimensions lie in each place, and a vector.
SHAPES = ((96, 48), (16, 320), (40, 40), (8, 12), (48, 16, 3, 3), (8, 64, 3, 3), (64, 4, 1, 1), (36, 2, 3, 5), (50,))
PLUS = "ProdigyPlusScheduleFree"
_PLUS_VARIANTS = {
    "": {},
    "decay": dict(weight_decay=0.5, schedulefree_c=20, d_coef=1.5, d_limiter=False, beta3=0.9),
    "flat-decay": dict(weight_decay=1e-3, weight_decay_by_lr=False, factored=False, use_stableadamw=False),
    "one-d": dict(split_groups=False, use_bias_correction=True, d_coef=1.5),
    "mean-d": dict(split_groups_mean=True, prodigy_steps=30),
    "atan2": dict(eps=None, use_cautious=True),
    "grams": dict(use_grams=True, use_orthograd=True),
    "adopt": dict(use_adopt=True, weight_decay=1e-3, weight_decay_by_lr=False),
    "speed": dict(use_speed=True, d_coef=1.2),
    "speed-adopt": dict(use_speed=True, use_adopt=True),
    "focus": dict(use_focus=True),
    "momentum": dict(use_schedulefree=False, weight_decay=0.5, use_bias_correction=True, d_coef=1.5),
    "momentum-grams": dict(use_schedulefree=False, use_grams=True, weight_decay=1e-3, weight_decay_by_lr=False),
    "momentum-focus": dict(use_schedulefree=False, use_focus=True, use_orthograd=True),
}
# The class, its arguments and the largest gap.
CASES = {
    "AdamW8bit": ("AdamW8bit", dict(weight_decay=0.5), 0.1),
    "Adam8bit": ("Adam8bit", dict(weight_decay=0.5, min_8bit_size=100), 0.1),
    "Lion8bit": ("Lion8bit", dict(weight_decay=0.5), 0.1),
    "AdEMAMix8bit": ("AdEMAMix8bit", dict(betas=(0.9, 0.99, 0.995)), 0.1),
    "AdEMAMix8bit-warm-ups": ("AdEMAMix8bit", dict(betas=(0.9, 0.99, 0.995), t_alpha=40, t_beta3=30), 0.1),
    "adamw": ("AdamWScheduleFree", {}, 1e-3),
    "adamw-weighted": ("AdamWScheduleFree", dict(weight_decay=0.5, warmup_steps=25, r=1.5, weight_lr_power=1), 1e-3),
    "sgd": ("SGDScheduleFree", dict(lr=0.1, weight_decay=0.1, warmup_steps=5, momentum=0.8), 1e-3),
    "radam": ("RAdamScheduleFree", dict(weight_decay=0.5), 1e-3),
    "radam-plain-start": ("RAdamScheduleFree", dict(silent_sgd_phase=False, betas=(0.9, 0.9), r=1), 1e-3),
    "prodigy": ("Prodigy", dict(d0=1e-4, slice_p=3, weight_decay=0.1, use_bias_correction=True), 1e-3),
    "lion": ("Lion", dict(weight_decay=0.5), 1e-3),
    "adafactor": ("Adafactor", dict(lr=None, eps=(1e-30, 1e-2)), 1e-3),
    "adafactor-momentum": ("Adafactor", dict(lr=1e-3, beta1=0.9, relative_step=False, scale_parameter=False), 1e-3),
    "bitsandbytes-32": ("AdamW", dict(weight_decay=0.5), 1e-3),
    "bitsandbytes-32-mix": ("AdEMAMix", dict(weight_decay=0.5), 1e-3),
    "bitsandbytes-32-warm-ups": ("AdEMAMix", dict(t_alpha=30, t_beta3=45.5), 1e-3),
    **{f"plus-{label}": (PLUS, dict(d0=1e-4, **arguments), 1e-2) for label, arguments in _PLUS_VARIANTS.items()},
}
_HOMES = {PLUS: prodigyplus, "Prodigy": prodigyopt, "Lion": lion_pytorch, "Adafactor": transformers}
every_case = pytest.mark.parametrize("case", CASES)


def grouped(params):
    return [{"params": params[:4]}, {"params": params[4:]}]


def library(case, params):
    name, arguments, _ = CASES[case]
    home = _HOMES.get(name, schedulefree if "ScheduleFree" in name else bitsandbytes.optim)
    optimizer = getattr(home, name)(grouped(params), **arguments)
    getattr(optimizer, "train", lambda: None)()
    return optimizer


def ours(case, params, **more):
    name, arguments, _ = CASES[case]
    return getattr(stepforge, name)(grouped(params), **arguments, **more)
