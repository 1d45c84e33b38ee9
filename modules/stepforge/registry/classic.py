"""Well-known optimizers on our core, with OneTrainer's defaults."""

from types import MappingProxyType
from typing import Any

from stepforge.registry.core import DISTANCE, ROUTING, SELF_TUNING, core_entry, off
from stepforge.registry.entry import redefine

_MOMENTS = {"beta1": 0.9, "beta2": 0.999, "eps": 1e-8}
_TORCH_ADAM = {"learning_rate": 1e-4, **_MOMENTS, **off("amsgrad", "maximize", "stochastic_rounding")}
_TORCH_BACKENDS = ("fused", "foreach", "capturable", "differentiable", "is_paged")
_SQUARE_EPS = {"help": "Added to each squared gradient."}
_UPDATE_CLIP = {"help": "Limits each tensor's update to this RMS. 0 is off."}
_CAME_DEFAULTS = {
    "learning_rate": 1e-4,
    **_MOMENTS,
    "beta3": 0.9999,
    "eps": 1e-30,
    "eps2": 1e-16,
    "clip_threshold": 1.0,
    "weight_decay": 0.01,
    **off("cautious_mask", "stochastic_rounding"),
}
_CAME: dict[str, Any] = {
    "null_means": {"weight_decay": 0.0},
    "aliases": {"use_cautious": "cautious_mask", "eps1": "eps"},
    "sharding": False,
    "redefined": redefine(
        beta3={"help": "How much of the doubt is kept at each step.", "optional": False, "section": "Common"},
        eps=_SQUARE_EPS,
        eps2={"help": "Added to each squared difference from the momentum.", "section": "Common"},
        clip_threshold=_UPDATE_CLIP,
    ),
}

ENTRIES = (
    core_entry(
        "ADAMW",
        "AdamW",
        "Adam",
        "torch's AdamW, on our core.",
        {**_TORCH_ADAM, "weight_decay": 0.01},
        backend_keys=_TORCH_BACKENDS,
    ),
    core_entry(
        "ADAM",
        "Adam",
        "Adam",
        "torch's Adam, on our core. Decay is added to the gradient.",
        _TORCH_ADAM,
        backend_keys=_TORCH_BACKENDS,
    ),
    core_entry(
        "AdEMAMix",
        "AdEMAMix",
        "Adam",
        "Adam with a second, very slow momentum. Suits long runs.",
        {
            "learning_rate": 1e-4,
            **_MOMENTS,
            "beta3": 0.9999,
            "alpha": 5.0,
            "weight_decay": 0.01,
            "decoupled_decay": True,
            "cautious": False,
        },
        redefined=redefine(
            beta3={
                "help": "How much of the slow momentum is kept at each step.",
                "optional": False,
                "section": "Common",
            }
        ),
        aliases={"weight_decouple": "decoupled_decay"},
        backend_keys=("optim_bits", "min_8bit_size", "is_paged", "foreach"),
    ),
    core_entry(
        "MARS",
        "MARS",
        "Adam",
        "AdamW, Lion or Shampoo on a gradient that is corrected by its last change.",
        {
            "learning_rate": 3e-3,
            "beta1": 0.95,
            "beta2": 0.99,
            "eps": 1e-8,
            "mars_gamma": 0.025,
            "mars_type": "adamw",
            "lr_1d": 3e-3,
            "beta1_1d": 0.9,
            "beta2_1d": 0.95,
            "weight_decay_1d": 0.1,
            **off("optimize_1d", "cautious"),
        },
        aliases={"gamma": "mars_gamma"},
        backend_keys=("foreach",),
    ),
    core_entry(
        "SOAP",
        "SOAP",
        "Adam",
        "Adam in each layer's eigenbasis. Fewer steps, at far more memory and time for each.",
        {
            "learning_rate": 3e-3,
            "beta1": 0.95,
            "beta2": 0.95,
            "eps": 1e-8,
            "weight_decay": 0.01,
            "shampoo_beta": None,
            "precondition_frequency": 10,
            "max_precondition_dim": 10_000,
            "use_bias_correction": True,
            **off("merge_dims", "precondition_1d", "normalize_gradient"),
        },
        without=("state_precision",),
        aliases={"correct_bias": "use_bias_correction"},
        sharding=False,
    ),
    core_entry(
        "PRODIGY",
        "Prodigy",
        "Prodigy",
        "prodigyopt's Prodigy, on our core. Leave the rate at 1.",
        {**_MOMENTS, **DISTANCE, "decouple": True, "use_bias_correction": False},
        null_means={"slice_p": 1},
        **SELF_TUNING,
    ),
    core_entry(
        "LION",
        "Lion",
        "Sign",
        "Lion, with optional centralisation, AdaNorm and a cautious mask.",
        {"learning_rate": 3e-5, "beta1": 0.9, "beta2": 0.99, "adanorm_r": 0.95, **off("use_gc", "adanorm", "cautious")},
        aliases={"r": "adanorm_r"},
        backend_keys=("use_triton", "foreach"),
        closed_betas=True,
    ),
    core_entry(
        "MUON",
        "Muon",
        "Muon",
        "Keller Jordan's Muon, on our core. Wants a rate far above AdamW's.",
        {
            "learning_rate": 0.02,
            "momentum": 0.95,
            **ROUTING,
            "muon_adam_lr": 3e-4,
            "muon_adam_config": MappingProxyType(
                {"beta1": 0.9, "beta2": 0.95, "eps": 1e-10, "weight_decay": 0.0, "amsgrad": False}
            ),
        },
        null_means={"MuonWithAuxAdam": False},
        redefined=redefine(momentum={"help": "How much of the momentum is kept at each step."}),
    ),
    core_entry(
        "ADAFACTOR",
        "Adafactor",
        "Adafactor",
        "Keeps only row and column averages of each matrix. Very little state.",
        {
            "learning_rate": 1e-4,
            "beta1": None,
            "eps": 1e-30,
            "eps2": 1e-3,
            "clip_threshold": 1.0,
            "decay_rate": -0.8,
            **off("scale_parameter", "relative_step", "warmup_init"),
        },
        null_means={"scale_parameter": True, "relative_step": True},
        redefined=redefine(
            learning_rate={"needs": "not relative_step"},
            beta1={"help": "How much of the momentum is kept. null keeps none.", "optional": True},
            eps=_SQUARE_EPS,
            clip_threshold={**_UPDATE_CLIP, "section": "Adafactor"},
        ),
        sharding=False,
    ),
    core_entry(
        "CAME", "CAME", "Adafactor", "Adafactor with momentum, slowed where they disagree.", _CAME_DEFAULTS, **_CAME
    ),
    core_entry(
        "CAME_8BIT",
        "CAME",
        "Adafactor",
        "CAME with its momentum in one byte a weight.",
        {**_CAME_DEFAULTS, "state_precision": "int8_sr"},
        backend_keys=("min_8bit_size", "quant_block_size"),
        **_CAME,
    ),
)
