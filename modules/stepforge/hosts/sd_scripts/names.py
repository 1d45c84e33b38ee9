"""The names that kohya's scripts (commit 48d368f) accept for an optimizer."""

from functools import cache

from stepforge import registry
from stepforge.errors import ConfigError
from stepforge.hosts.common import libraries
from stepforge.hosts.common.class_file import refuse_name
from stepforge.hosts.common.optimizer_class import OptimizerClass

OLD_SWITCHES = {"use_8bit_adam": "AdamW8bit", "use_lion_optimizer": "Lion"}
_BITSANDBYTES = ("AdamW8bit", "Lion8bit", "PagedAdamW8bit", "PagedLion8bit", "PagedAdamW", "PagedAdamW32bit")


@cache
def short_names() -> dict[str, OptimizerClass]:
    """Any other name without a dot is taken from torch.optim."""
    paths = {
        "AdamW": "torch.optim.AdamW",
        "Adafactor": "transformers.optimization.Adafactor",
        "Lion": "lion_pytorch.Lion",
        "Prodigy": "prodigyopt.Prodigy",
        "DAdaptation": "dadaptation.experimental.DAdaptAdamPreprint",
        **{name: f"bitsandbytes.optim.{name}" for name in _BITSANDBYTES},
        **{_last(path): path for path in libraries.classes() if path.startswith(("dadaptation.", "schedulefree."))},
    }
    nesterov = {"SGDNesterov": "torch.optim.SGD", "SGDNesterov8bit": "bitsandbytes.optim.SGD8bit"}
    return {name: libraries.get(path) for name, path in paths.items()} | {
        name: libraries.get(path).but(momentum=0.9).forcing(nesterov=True) for name, path in nesterov.items()
    }


def find(name: str) -> OptimizerClass:
    """Forks know more classes by their bare names, so those and the entries' names are read too."""
    if "." in name:
        found = libraries.find(name)
        if found is None and _last(name).casefold() in _bare_names():
            raise ConfigError(f"There is no optimizer {name!r}. Nothing is known of the one in {name.split('.')[0]}.")
    else:
        found = _bare_names().get(name.casefold())
    return found or refuse_name(
        name, [*short_names(), *map(_last, libraries.classes())], lacking=("lbfgs", "sparseadam")
    )


def is_our_class(name: str) -> bool:
    return name.startswith("stepforge.")


def is_theirs_alone(name: str) -> bool:
    """Whether it is a class that is known, and not also an entry's name."""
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
