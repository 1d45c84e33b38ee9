"""Sees every optimizer that a script builds, however it has imported the class.

Every optimizer passes through `torch.optim.Optimizer`, so no library is imported or patched. The rest of stepforge is
loaded with the first optimizer, since a script's data workers import torch too.
"""

import functools
import sys
from typing import Any

import torch

from stepforge.notices import is_building, print_directly
from stepforge.plugins.leaving.guard import guard_resumes


def intercept_optimizers() -> None:
    base: Any = torch.optim.Optimizer
    stock_init = base.__init__

    def __new__(cls: type, *values: Any, **keywords: Any) -> Any:
        if is_building() or not (values or keywords):  # pickle and deepcopy give no arguments
            return object.__new__(cls)
        from stepforge.plugins.scripts.takeover import optimizer_for

        return optimizer_for(cls, values, keywords, caller=sys._getframe(1).f_globals.get("__name__", ""))

    @functools.wraps(stock_init)
    def __init__(self: Any, params: Any, *values: Any, **keywords: Any) -> None:
        from stepforge.plugins.scripts.takeover import LISTED, watch_own

        stock_init(self, vars(self).pop(LISTED, params), *values, **keywords)
        watch_own(self)

    base.__new__, base.__init__ = staticmethod(__new__), __init__
    print_directly()
    guard_resumes()
