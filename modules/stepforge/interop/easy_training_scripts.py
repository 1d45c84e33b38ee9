"""The optimizer classes that come with LoRA Easy Training Scripts."""

from dataclasses import replace

from stepforge.interop import pytorch_optimizer
from stepforge.interop.library_class import LibraryClass, taking

CLASSES = {
    "came.CAME": replace(
        pytorch_optimizer.CLASSES["CAME"].but(stochastic_rounding=True),
        remark="On biases and other vectors, it keeps no momentum and steps by only 1 - beta1 of the update.",
        is_faithful=False,
    ),
    "rmsprop.RMSProp": LibraryClass(
        **taking("ADAMW", "eps weight_decay", betas="beta2"),
        defaults={"beta1": 0.0, "weight_decay": 0.0, "stochastic_rounding": True},
        usual={"centralization": 0},
        state_type="weights",
        remark="It corrects its bias and decouples its decay, which makes it AdamW without momentum.",
        is_faithful=False,
    ),
}
