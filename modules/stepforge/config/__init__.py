"""A config takes three passes: `reading` settles the names, `checking` the values, and `resolving` the rest.

`stepforge.factory` then builds the optimizer.
"""

from stepforge.config.optimizer_config import OptimizerConfig
from stepforge.config.reading import OLD_NAMES

__all__ = ["OLD_NAMES", "OptimizerConfig"]
