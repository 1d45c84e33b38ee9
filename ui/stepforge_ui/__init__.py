"""The settings panel. Its logic, in `model`, needs no window."""

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from stepforge_ui.panel import OptimizerPanel

__all__ = ["OptimizerPanel"]

if not TYPE_CHECKING:

    def __getattr__(name: str) -> Any:
        if name != "OptimizerPanel":
            raise AttributeError(f"module 'stepforge_ui' has no attribute {name!r}")
        from stepforge_ui.panel import OptimizerPanel

        return OptimizerPanel
