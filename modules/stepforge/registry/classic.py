"""The declarations of the well-known optimizers. One that stands for another library's class has its defaults."""

import math
from collections.abc import Mapping
from typing import Any

from stepforge.errors import Problem
from stepforge.interop import (
    ADAM_FORMATS,
    LION_FORMATS,
    bitsandbytes,
    lion_pytorch,
    muon_optimizer,
    onetrainer,
    prodigyopt,
    pytorch_optimizer,
    simpletuner,
    torch_optim,
    transformers,
)
from stepforge.options.option import NON_NEGATIVE, POSITIVE, Option
from stepforge.registry.declaration import AS_ONETRAINER, FOR_FINE_TUNING, Declaration, EntrySpec
from stepforge.registry.entry import PRODIGYS_BETA3, SELF_TUNING, off, redefine

_ADAM = {"lr": 1e-3, "betas": (0.9, 0.999), "eps": 1e-8}
_TORCH_ENTRY = {"backend_keys": ("fused", "foreach", "capturable", "differentiable", "is_paged")}
_SQUARE_EPS = {"help": "Added to each squared gradient."}
_UPDATE_CLIP = {"help": "Limits each tensor's update to this RMS. 0 is off."}

ADAMW = Declaration(
    name="AdamW",
    module="adamw",
    family="Adam",
    positional={**_ADAM, "weight_decay": 0.01, "amsgrad": False},
    keywords=off("maximize"),
    stands_for=(torch_optim.ADAMW,),
    continues=ADAM_FORMATS,
    entries=(
        EntrySpec("ADAMW", "torch's AdamW, on our core.", {FOR_FINE_TUNING: {"learning_rate": 1e-4}}, _TORCH_ENTRY),
    ),
)

ADAM = Declaration(
    name="Adam",
    module="adamw",
    family="Adam",
    positional={**_ADAM, "weight_decay": 0.0, "amsgrad": False},
    keywords=off("maximize"),
    stands_for=(torch_optim.ADAM,),
    continues=ADAM_FORMATS,
    entries=(
        EntrySpec(
            "ADAM",
            "torch's Adam, on our core. Decay is added to the gradient.",
            {FOR_FINE_TUNING: {"learning_rate": 1e-4}},
            _TORCH_ENTRY,
        ),
    ),
)

ADAMW_BF16 = Declaration(
    name="AdamWBF16",
    module="adamw_bf16",
    family="Adam",
    positional={**_ADAM, "lr": 1e-4},
    redefined=redefine(beta1={"help": "beta1 (1 - beta1) of the momentum is kept at each step, which is 0.09 at 0.9."}),
    continues=(simpletuner.ADAMW_BF16_FORMAT,),
    entries=(
        EntrySpec(
            "ADAMW_BF16",
            "SimpleTuner's adamw_bf16, on our core. It has almost no momentum, and larger steps than AdamW.",
            {"as in SimpleTuner": {"eps": 1e-6, "weight_decay": 0.01}},
        ),
    ),
)

ADEMAMIX = Declaration(
    name="AdEMAMix",
    module="ademamix",
    family="Adam",
    positional={"lr": 1e-3, "betas": (0.9, 0.999)},
    keywords={
        "beta3": 0.9999,
        "alpha": 5.0,
        **bitsandbytes.NO_WARM_UPS,
        "eps": 1e-8,
        "weight_decay": 0.01,
        "decoupled_decay": True,
        "cautious": False,
        "is_paged": False,
    },
    redefined=redefine(beta3={"help": "How much of the slow momentum is kept at each step."}),
    stands_for=(bitsandbytes.ADEMAMIX, pytorch_optimizer.CLASSES["AdEMAMix"]),
    continues=(bitsandbytes.ADEMAMIX_FORMAT,),
    entries=(
        EntrySpec(
            "AdEMAMix",
            "Adam with a second, very slow momentum. Suits long runs.",
            {FOR_FINE_TUNING: {"learning_rate": 1e-4}},
            {"backend_keys": ("optim_bits", "min_8bit_size", "foreach")},
        ),
    ),
)

MARS = Declaration(
    name="MARS",
    module="mars",
    family="Adam",
    positional={"lr": 3e-3, "betas": (0.95, 0.99)},
    keywords={
        "mars_gamma": 0.025,
        "mars_type": "adamw",
        "optimize_1d": False,
        "lr_1d": 3e-3,
        "betas_1d": (0.9, 0.95),
        "weight_decay_1d": 0.1,
        "cautious": False,
        "eps": 1e-8,
    },
    stands_for=(pytorch_optimizer.CLASSES["MARS"],),
    entries=(
        EntrySpec(
            "MARS",
            "AdamW, Lion or Shampoo on a gradient that is corrected by its last change.",
            details={"backend_keys": ("foreach",)},
        ),
    ),
)

SOAP = Declaration(
    name="SOAP",
    module="soap",
    family="Adam",
    positional={"lr": 3e-3, "betas": (0.95, 0.95)},
    keywords={
        "shampoo_beta": None,
        "weight_decay": 0.01,
        "precondition_frequency": 10,
        "max_precondition_dim": 10_000,
        **off("merge_dims", "precondition_1d", "normalize_gradient"),
        "use_bias_correction": True,
        "eps": 1e-8,
    },
    without=("state_precision",),
    stands_for=(pytorch_optimizer.CLASSES["SOAP"],),
    entries=(EntrySpec("SOAP", "Adam in each layer's eigenbasis. Fewer steps, at far more memory and time for each."),),
)

PRODIGY = Declaration(
    name="Prodigy",
    module="prodigy.classes",
    family="Prodigy",
    positional={
        "lr": 1.0,
        "betas": (0.9, 0.999),
        "beta3": None,
        "eps": 1e-8,
        "weight_decay": 0.0,
        "decouple": True,
        **off("use_bias_correction", "safeguard_warmup"),
        "d0": 1e-6,
        "d_coef": 1.0,
        "growth_rate": math.inf,
        "fsdp_in_use": False,
        "slice_p": 1,
    },
    redefined=redefine(beta3=PRODIGYS_BETA3),
    continues=(prodigyopt.FORMAT,),
    entries=(
        EntrySpec(
            "PRODIGY",
            "prodigyopt's Prodigy, on our core. Leave the rate at 1.",
            {AS_ONETRAINER: {"slice_p": 11}},
            {"null_means": {"slice_p": 1}, **SELF_TUNING},
        ),
    ),
)

LION = Declaration(
    name="Lion",
    module="lion",
    family="Sign",
    positional={"lr": 1e-4, "betas": (0.9, 0.99), "weight_decay": 0.0},
    keywords={**off("use_gc", "adanorm"), "adanorm_r": 0.95, "cautious": False},
    closed_betas=True,
    stands_for=(pytorch_optimizer.CLASSES["Lion"], lion_pytorch.LION),
    continues=LION_FORMATS,
    entries=(
        EntrySpec(
            "LION",
            "Lion, with optional centralisation, AdaNorm and a cautious mask.",
            {FOR_FINE_TUNING: {"learning_rate": 3e-5}},
            {"backend_keys": ("use_triton", "foreach")},
        ),
    ),
)

MUON = Declaration(
    name="Muon",
    module="muon.classes",
    family="Muon",
    positional={"lr": 0.02, "weight_decay": 0.0, "momentum": 0.95},
    keywords={
        "use_muon": None,
        "adam_betas": (0.9, 0.95),
        "adam_eps": 1e-10,
        "adam_weight_decay": 0.0,
        "adam_amsgrad": False,
        "polar_express": False,
    },
    redefined=redefine(momentum={"help": "How much of the momentum is kept at each step."}),
    stands_for=(muon_optimizer.MUON,),
    continues=(torch_optim.MUON_FORMAT, muon_optimizer.FORMAT),
    entries=(
        EntrySpec(
            "MUON",
            "Keller Jordan's Muon, on our core. Wants a rate far above AdamW's.",
            details={"null_means": {"MuonWithAuxAdam": False}},
        ),
    ),
)


LEAST_PAIRS_RATE = 0.01  # a group without pairs means a lower rate for its AdamW, and one this high for PoLoRA


def _pairs_wait_under_hooks(settings: Mapping[str, Any]) -> Problem | None:
    if settings.get("lookahead") and settings.get("fused_back_pass"):
        return Problem("lookahead", "lookahead cannot follow a fused back pass whose steps wait for a second matrix.")
    return None


POLORA = Declaration(
    name="PoLoRA",
    module="polora",
    family="Muon",
    positional={"lr": 0.02, "betas": (0.9, 0.99)},
    keywords={"eps": 1e-8, "auxiliary_lr_ratio": 0.01, "adapter_scale": None},
    options={
        "auxiliary_lr_ratio": Option(
            "Rate of other tensors",
            "Tensors beside a LoRA's pairs, such as a DoRA's magnitudes, take AdamW at this share of the rate.",
            NON_NEGATIVE,
        ),
        "adapter_scale": Option(
            "Adapter's scale",
            "What the model multiplies B A by, usually alpha / rank. null reads it from each adapter.",
            POSITIVE,
            optional=True,
        ),
    },
    redefined=redefine(
        learning_rate={"help": "About the most that a step changes a layer by. It is far above AdamW's."},
        eps={"help": "Keeps AdamW from dividing by zero, for the tensors that are in no pair."},
    ),
    constraints=(_pairs_wait_under_hooks,),
    takes_pairs=True,
    entries=(
        EntrySpec(
            "POLORA",
            "Steps a LoRA's two matrices together, with half of AdamW's state. Wants a rate far above AdamW's.",
            details={"plausible_rates": (1e-3, 0.5)},
        ),
    ),
)

ADAFACTOR = Declaration(
    name="Adafactor",
    module="adafactor",
    family="Adafactor",
    positional={"lr": 1e-4},
    keywords={
        "eps": 1e-30,
        "eps2": 1e-3,
        "clip_threshold": 1.0,
        "decay_rate": -0.8,
        "beta1": None,
        **off("scale_parameter", "relative_step", "warmup_init"),
    },
    redefined=redefine(
        learning_rate={"needs": "not relative_step"},
        beta1={"help": "How much of the momentum is kept. null keeps none.", "optional": True},
        eps=_SQUARE_EPS,
        clip_threshold={**_UPDATE_CLIP, "section": "Adafactor"},
    ),
    stands_for=(transformers.ADAFACTOR,),
    continues=(transformers.FORMAT,),
    entries=(
        EntrySpec(
            "ADAFACTOR",
            "Keeps only row and column averages of each matrix. Very little state.",
            details={"null_means": {"scale_parameter": True, "relative_step": True}},
        ),
    ),
)

_CAME_IN_ONETRAINER = {AS_ONETRAINER: {"weight_decay": 0.01}}
CAME = Declaration(
    name="CAME",
    module="came",
    family="Adafactor",
    positional={"lr": 1e-4, "betas": (0.9, 0.999)},
    keywords={
        "beta3": 0.9999,
        "eps": 1e-30,
        "eps2": 1e-16,
        "clip_threshold": 1.0,
        **off("cautious_mask", "factor_matrices_only"),
    },
    redefined=redefine(
        beta3={"help": "How much of the average squared difference from the momentum is kept at each step."},
        eps=_SQUARE_EPS,
        eps2={"help": "Added to each squared difference from the momentum.", "section": "Common"},
        clip_threshold=_UPDATE_CLIP,
    ),
    stands_for=(pytorch_optimizer.CLASSES["CAME"], onetrainer.CAME),
    continues=(onetrainer.CAME_FORMAT,),
    entries=(
        EntrySpec(
            "CAME",
            "Adafactor with momentum, slowed where they disagree.",
            _CAME_IN_ONETRAINER,
            {"null_means": {"weight_decay": 0.0}},
        ),
        EntrySpec(
            "CAME_8BIT",
            "CAME with its momentum in one byte a weight.",
            {**_CAME_IN_ONETRAINER, "to keep the momentum in 8 bits": {"state_precision": "int8_sr"}},
            {"null_means": {"weight_decay": 0.0}, "backend_keys": ("min_8bit_size", "quant_block_size")},
        ),
    ),
)
