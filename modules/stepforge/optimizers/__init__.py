"""The optimizer classes. Each declaration in `stepforge.registry` names its class and its file.

Editors and type checkers read `__init__.pyi`, which `stepforge.stub` generates from the same declarations.
"""

from importlib import import_module

from stepforge.core.optimizer import CoreOptimizer as CoreOptimizer
from stepforge.registry import DECLARATIONS

# All classes are imported at once, so that every slot is declared before any state is read.
globals().update(
    {name: getattr(import_module(f"{__name__}.{each.module}"), name) for name, each in DECLARATIONS.items()}
)
__all__ = sorted(["CoreOptimizer", *DECLARATIONS])
