"""The names that kohya's scripts (commit 48d368f and v0.11.1) accept for an optimizer."""

from collections.abc import Mapping
from functools import cache
from typing import Any

from stepforge import registry
from stepforge.errors import ConfigError
from stepforge.trainer_files.common import libraries
from stepforge.trainer_files.common.class_file import refuse_name, refuse_unlike
from stepforge.trainer_files.common.optimizer_class import OptimizerClass
from stepforge.trainer_files.common.takeover import Keys, Takeover

OLD_SWITCHES = {"use_8bit_adam": "AdamW8bit", "use_lion_optimizer": "Lion"}
_BITSANDBYTES = ("AdamW8bit", "Lion8bit", "PagedAdamW8bit", "PagedLion8bit", "PagedAdamW", "PagedAdamW32bit")
FUSED = "fused_backward_pass"
# The optimizers of Easy Training Scripts that have no entry, by the last part of their paths.
EASYS_OWN = {
    "compass": "It adds an amplified momentum to each gradient.",
    "lpfadamw": "It smooths each gradient before AdamW takes it.",
}


def fusing_objection(keys: Keys) -> str | None:
    """Why our fused backward pass cannot run with these keys, or None if it can."""
    if str(keys("gradient_accumulation_steps") or 1) != "1":
        return "with gradient_accumulation_steps above 1, as the trainer's hooks step in every backward pass"
    if keys("mixed_precision") == "fp16":
        return "with fp16 mixed precision, as the trainer's hooks leave the gradients scaled. Use bf16"
    return None


def _takeover_objection(entry_name: str, settings: Mapping[str, Any], keys: Keys) -> str | None:
    if entry_name != "ADAFACTOR":
        return None
    if keys(FUSED) and (why := fusing_objection(keys)):
        return f"Ours has no fused backward pass {why}."
    is_relative = settings["relative_step"] or settings["warmup_init"]
    return "The scheduler of its relative step takes no other class." if is_relative else None


TAKEOVER = Takeover(
    """AdamW AdamW8bit PagedAdamW8bit Lion Lion8bit PagedLion8bit Adafactor Prodigy AdamWScheduleFree RAdamScheduleFree
    SGDScheduleFree""",
    _takeover_objection,
    keeps={"ADAFACTOR": {"state_precision": "fp32"}},  # as kohya's Adafactor keeps it beside any weights
)


@cache
def short_names() -> dict[str, OptimizerClass]:
    """The class for each name without a dot that the scripts know. They look for any other in torch.optim."""
    paths = {
        "AdamW": "torch.optim.AdamW",
        "Adafactor": "transformers.optimization.Adafactor",
        "Lion": "lion_pytorch.Lion",
        "Prodigy": "prodigyopt.Prodigy",
        "DAdaptation": "dadaptation.experimental.DAdaptAdamPreprint",
        **{name: f"bitsandbytes.optim.{name}" for name in _BITSANDBYTES},
        **{_last(path): path for path in libraries.classes() if path.startswith(("dadaptation.", "schedulefree."))},
    }
    eight_bit = libraries.get("bitsandbytes.optim.SGD8bit")
    return {name: libraries.get(path) for name, path in paths.items()} | {
        "SGDNesterov": libraries.get("torch.optim.SGD").but(momentum=0.9).forcing(nesterov=True),
        "SGDNesterov8bit": eight_bit.but("bitsandbytes does nothing with nesterov.", momentum=0.9),
    }


def find(name: str) -> OptimizerClass:
    """The class for a path or a name. Any known class's or entry's bare name is read, since forks accept more."""
    if "." in name:
        found = libraries.find(name)
        if name.casefold().startswith("loraeasycustomoptimizer.") and (why := EASYS_OWN.get(_last(name).casefold())):
            refuse_unlike(name, why)
        if found is None and _last(name).casefold() in _bare_names():
            raise ConfigError(f"There is no optimizer {name!r}. Nothing is known of the one in {name.split('.')[0]}.")
    else:
        found = _bare_names().get(name.casefold())
    return found or refuse_name(
        name, [*short_names(), *map(_last, libraries.classes())], lacking=("lbfgs", "sparseadam")
    )


def is_our_class(name: str) -> bool:
    """Whether the path is `stepforge.Optimizer` or another of stepforge's classes."""
    return name.startswith("stepforge.")


def is_theirs_alone(name: str) -> bool:
    """Whether the name is a known class's, and not also an entry's."""
    folded = name.strip().casefold()
    return not registry.has(folded) and (folded in _bare_names() or bool(libraries.find(name)))


@cache
def _bare_names() -> dict[str, OptimizerClass]:
    entries = {entry.name: libraries.library_class(entry.name) for entry in registry.entries()}
    classes = {_last(path): each for path, each in reversed(libraries.classes().items())}
    torch = {_last(path): each for path, each in libraries.classes().items() if path.startswith("torch.")}
    return {name.casefold(): each for table in (entries, classes, torch, short_names()) for name, each in table.items()}


def _last(path: str) -> str:
    return path.rpartition(".")[2]
