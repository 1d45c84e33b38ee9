"""A config goes one way: `reading` settles the names, `checking` the values, and `resolving` what they come to.

`stepforge.factory` then builds the optimizer.
"""

from stepforge.config.optimizer_config import OptimizerConfig
from stepforge.config.reading import OLD_NAMES

__all__ = ["OLD_NAMES", "OptimizerConfig"]
