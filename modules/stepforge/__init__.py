"""stepforge: the optimizer layer for diffusion trainers.

Configs, presets and the registry load without torch. The names that need it are imported on first use.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from stepforge import registry as registry
from stepforge.config import OptimizerConfig as OptimizerConfig
from stepforge.errors import (
    CompileFallbackWarning as CompileFallbackWarning,
    ConfigError as ConfigError,
    MissingPackageError as MissingPackageError,
    NonFiniteGradientError as NonFiniteGradientError,
    SkippedStepWarning as SkippedStepWarning,
    StateError as StateError,
    StepError as StepError,
    StepforgeError as StepforgeError,
    StepforgeWarning as StepforgeWarning,
)
from stepforge.options import UNSET as UNSET
from stepforge.presets import (
    export_kohya as export_kohya,
    export_onetrainer as export_onetrainer,
    list_presets as list_presets,
    load_preset as load_preset,
    load_profile as load_profile,
    save_preset as save_preset,
)

if TYPE_CHECKING:
    from stepforge.best.keeper import KeepBest as KeepBest
    from stepforge.core.checkpoint.files import load_checkpoint as load_checkpoint, save_checkpoint as save_checkpoint
    from stepforge.core.fused import FusedBackPass as FusedBackPass, install_fused_back_pass as install_fused_back_pass
    from stepforge.factory import create_optimizer as create_optimizer
    from stepforge.optimizers import *  # noqa: F403
    from stepforge.plugins.optimizer import Optimizer as Optimizer
    from stepforge.plugins.scripts.averages import save_averages as save_averages
    from stepforge.plugins.scripts.replacing import for_trainer as for_trainer

    __all__: list[str]


_HOMES = {
    "create_optimizer": "factory",
    "Optimizer": "plugins.optimizer",
    "for_trainer": "plugins.scripts.replacing",
    "save_averages": "plugins.scripts.averages",
    "KeepBest": "best.keeper",
    "FusedBackPass": "core.fused",
    "install_fused_back_pass": "core.fused",
    "load_checkpoint": "core.checkpoint.files",
    "save_checkpoint": "core.checkpoint.files",
    **dict.fromkeys(registry.DECLARATIONS, "optimizers"),
}

if not TYPE_CHECKING:  # type checkers cannot follow the registry, so they go by the imports above
    __all__ = [
        "UNSET",
        "CompileFallbackWarning",
        "ConfigError",
        "MissingPackageError",
        "NonFiniteGradientError",
        "OptimizerConfig",
        "SkippedStepWarning",
        "StateError",
        "StepError",
        "StepforgeError",
        "StepforgeWarning",
        "export_kohya",
        "export_onetrainer",
        "list_presets",
        "load_preset",
        "load_profile",
        "registry",
        "save_preset",
    ]
    __all__ += _HOMES

    def __getattr__(name: str) -> Any:
        if name not in _HOMES:
            raise AttributeError(f"module 'stepforge' has no attribute {name!r}")
        return getattr(import_module(f"stepforge.{_HOMES[name]}"), name)

    def __dir__() -> list[str]:
        return sorted({*__all__, *(name for name in globals() if name.startswith("__"))})
