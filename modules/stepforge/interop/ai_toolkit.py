"""The Automagic of ai-toolkit, which diffusion-pipe has too."""

from stepforge.interop.library_class import LibraryClass, taking

AUTOMAGIC = LibraryClass(
    **taking("AUTOMAGIC", "min_lr max_lr lr_bump eps clip_threshold beta2 weight_decay"),
    defaults={"stochastic_rounding": True},
    usual={"do_paramiter_swapping": False, "paramiter_swapping_factor": 0.1},
    unused=("eps2",),
    rate=1e-6,
    remark="It keeps the rates in 127 steps of each tensor's highest, so they stray from ours over a long run.",
    positions="clip_threshold beta2 weight_decay",
)
