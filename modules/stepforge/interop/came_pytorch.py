"""came-pytorch."""

from stepforge.interop.library_class import LibraryClass, taking

CAME = LibraryClass(
    **taking("CAME", "clip_threshold weight_decay", betas=("beta1", "beta2", "beta3"), eps=("eps", "eps2")),
    defaults={"weight_decay": 0.0},
    state_type="fp32",
)
CLASSES = {"CAME": CAME}
