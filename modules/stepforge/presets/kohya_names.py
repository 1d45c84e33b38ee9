"""What kohya's scripts and musubi-tuner call each entry. A path from a file is looked up here, and never imported."""

from typing import Any

from stepforge import registry
from stepforge.errors import ConfigError, nearest
from stepforge.registry import Entry

# Their own names, each with the settings that it implies.
_OWN_NAMES: dict[str, tuple[str, dict[str, Any]]] = {
    "PagedAdamW": ("ADAMW", {"is_paged": True}),
    "PagedAdamW32bit": ("ADAMW", {"is_paged": True}),
    "PagedAdamW8bit": ("ADAMW_8BIT", {"is_paged": True}),
    "PagedLion8bit": ("LION_8BIT", {"is_paged": True}),
    "PagedAdEMAMix8bit": ("AdEMAMix_8BIT", {"is_paged": True}),
    "SGDNesterov": ("SGD", {"nesterov": True, "momentum": 0.9}),
    "SGDNesterov8bit": ("SGD_8BIT", {"nesterov": True, "momentum": 0.9}),
}
# The packages whose class of the same name a core entry stands for.
_ORIGINS = {
    "ADAM": ("torch",),
    "ADAMW": ("torch",),
    "ADAFACTOR": ("transformers",),
    "AdEMAMix": ("bitsandbytes", "pytorch_optimizer"),
    "CAME": ("came_pytorch", "pytorch_optimizer"),
    "LION": ("lion_pytorch", "pytorch_optimizer"),
    "MARS": ("pytorch_optimizer",),
    "SOAP": ("pytorch_optimizer",),
    "PRODIGY": ("prodigyopt",),
}
_IMPLIED_BY_PACKAGE: dict[tuple[str, str], dict[str, Any]] = {
    ("pytorch_optimizer", "AdEMAMix"): {"weight_decay": 0.0, "decoupled_decay": False},
}
# Where a class that is given no argument differs from its entry.
CLASS_DEFAULTS: dict[str, dict[str, Any]] = {
    "ADAMW_ADV": {"beta2": 0.999},
    "ADOPT_ADV": {"use_atan2": False},
    "SIMPLIFIED_AdEMAMix": {"beta2": 0.999},
    "PRODIGY_ADV": {"beta2": 0.999},
    "LION_PRODIGY_ADV": {"auto_kappa_p": False},
    "LION_ADV": {"auto_kappa_p": False},
    "SIGNSGD_ADV": {"momentum": 0.9, "alpha_grad": 1.0},
    "SINKSGD_ADV": {"momentum": 0.0},
    "MUON_ADV": {"beta1": 0.95, "normuon_variant": False},
    "ADAMUON_ADV": {"normuon_variant": False},
    "PRODIGY": {"slice_p": 1},
    "ADAFACTOR": {"scale_parameter": True, "relative_step": True},
    "CAME": {"weight_decay": 0.0, "stochastic_rounding": True},
    "CAME_8BIT": {"weight_decay": 0.0, "stochastic_rounding": True, "state_precision": "auto"},
    "SCHEDULE_FREE_ADAMW": {"weight_decay": 0.0, "foreach": True},
    "SCHEDULE_FREE_SGD": {"momentum": 0.9, "weight_decay": 0.0, "foreach": True},
    "DADAPT_ADA_GRAD": {"eps": 1e-6},
    "DADAPT_LION": {"beta2": 0.99},
    "LION_8BIT": {"beta2": 0.99},
}


def path_of(entry: Entry) -> str | None:
    return getattr(entry.factory, "path", None)


def find(optimizer_type: str) -> tuple[Entry, dict[str, Any]]:
    """The entry, and the settings that the name implies."""
    package, _, _ = optimizer_type.strip().casefold().partition(".")
    name = optimizer_type.strip().casefold().rpartition(".")[2]
    is_bare = "." not in optimizer_type
    for own, (entry_name, implied) in _OWN_NAMES.items():
        if own.casefold() == name and (is_bare or package == "bitsandbytes"):
            return registry.get(entry_name), implied
    known = list(_OWN_NAMES)
    for entry in registry.entries():
        path = path_of(entry) or entry.name
        packages = [path.partition(".")[0], *_ORIGINS.get(entry.name, ())]
        packages += ["adv_optm"] if entry.name.endswith("_ADV") or entry.name == "SIMPLIFIED_AdEMAMix" else []
        known.append(path.rpartition(".")[2])
        if (known[-1].casefold() == name and (is_bare or package in packages)) or (
            is_bare and entry.name.casefold() == name
        ):
            return entry, _IMPLIED_BY_PACKAGE.get((package, entry.name), {})
    is_known = name in map(str.casefold, known)
    hint = f"Nothing is known of the one in {package}." if is_known else nearest(name or package, known)
    raise ConfigError(f"There is no optimizer {optimizer_type!r}. {hint}")
