"""Every option, declared once. Nothing here imports torch."""

from stepforge.options.catalog import OPTIONS, Options
from stepforge.options.option import UNSET, Option

__all__ = ["OPTIONS", "UNSET", "Option", "Options"]
