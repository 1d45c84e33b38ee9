"""What stepforge knows of other optimizer libraries, with one file for each.

A file describes its library's classes as `LibraryClass`es, and their checkpoints as `CheckpointFormat`s. Configs are
read without torch, so only the functions that convert state import it.
"""

from collections.abc import Mapping, Sequence
from typing import Any

from stepforge.interop import (
    adv_optm,
    bitsandbytes,
    came_pytorch,
    dadaptation,
    easy_training_scripts,
    lion_pytorch,
    muon_optimizer,
    onetrainer,
    optimi,
    prodigy_plus,
    prodigyopt,
    pytorch_optimizer,
    schedulefree,
    simpletuner,
    torch_optim,
    transformers,
)
from stepforge.interop.checkpoint_format import CheckpointFormat, Values

# By import path. A class name without a package means the earliest.
CLASSES = {
    f"{package}.{name}": each
    for package, classes in {
        "torch.optim": torch_optim.CLASSES,
        "bitsandbytes.optim": bitsandbytes.CLASSES,
        "pytorch_optimizer": pytorch_optimizer.CLASSES,
        "prodigyopt": prodigyopt.CLASSES,
        "lion_pytorch": lion_pytorch.CLASSES,
        "transformers.optimization": transformers.CLASSES,
        "came_pytorch": came_pytorch.CLASSES,
        "LoraEasyCustomOptimizer": easy_training_scripts.CLASSES,
        "optimi": optimi.CLASSES,
        "schedulefree": schedulefree.CLASSES,
        "dadaptation": dadaptation.CLASSES,
    }.items()
    for name, each in classes.items()
}

# A checkpoint is known by its keys. The first match holds, so the formats with the fewest keys come last.
_FORMATS = (
    prodigy_plus.FORMAT,
    prodigyopt.FORMAT,
    schedulefree.RADAM_FORMAT,
    schedulefree.ADAMW_FORMAT,
    schedulefree.SGD_FORMAT,
    transformers.FORMAT,
    torch_optim.MUON_FORMAT,
    onetrainer.CAME_FORMAT,
    muon_optimizer.FORMAT,
    optimi.LION_FORMAT,
    simpletuner.ADAMW_BF16_FORMAT,
    bitsandbytes.ADEMAMIX_FORMAT,
    bitsandbytes.LION_FORMAT,
    bitsandbytes.ADAM_FORMAT,
    lion_pytorch.FORMAT,
)
# Every stepforge class of one of these algorithms continues all of its formats.
ADAM_FORMATS = (torch_optim.ADAM_FORMAT, bitsandbytes.ADAM_FORMAT)
LION_FORMATS = (bitsandbytes.LION_FORMAT, lion_pytorch.FORMAT, optimi.LION_FORMAT)


def algorithm_of(group: Values) -> str | None:
    """The class that saved a group, if it is one of adv_optm's or torch's Adam. Those mostly have our own keys."""
    adam = torch_optim.ADAM_FORMAT
    return adv_optm.algorithm_of(group) or (adam.name if group.keys() >= set(adam.group_keys.split()) else None)


def format_of(group: Values, states: Sequence[Any]) -> CheckpointFormat | None:
    """The format of a group that any other library has saved."""
    held = [state for state in states if isinstance(state, Mapping) and state]
    return next((each for each in _FORMATS if each.recognises(group, held)), None)
