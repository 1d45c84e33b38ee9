"""Keeps accelerate from replacing an optimizer with DeepSpeedCPUAdam, as it does under optimizer offload."""

import sys
from collections import OrderedDict
from typing import Any

from torch.optim import Optimizer

from stepforge.errors import ConfigError
from stepforge.utils.packages import is_installed

_FORCES_CPU_ADAM = "zero_force_ds_cpu_optimizer"


class _WatchedDefaults(dict[str, Any]):
    """Reading the defaults is all that accelerate does with an optimizer before it drops it."""

    def items(self) -> Any:
        if sys._getframe(1).f_code.co_name == "map_pytorch_optim_to_deepspeed":
            raise ConfigError(
                "With DeepSpeed's optimizer offload, accelerate would train with DeepSpeedCPUAdam in place of this "
                f'optimizer. Set "{_FORCES_CPU_ADAM}": false in the DeepSpeed config, or switch the offload off.'
            )
        return super().items()

    def __reduce__(self) -> Any:
        return OrderedDict, (), None, None, iter(super().items())  # which `weights_only` loads


def keep_under_offload(optimizer: Optimizer) -> None:
    """Tell an existing Accelerator to keep the optimizer, unless its config says otherwise. Any other is refused."""
    if not is_installed("deepspeed"):
        return
    optimizer.defaults = _WatchedDefaults(optimizer.defaults)
    state = getattr(sys.modules.get("accelerate.state"), "AcceleratorState", None)
    plugins = (state._shared_state.get("deepspeed_plugins") if state else None) or {}
    for plugin in plugins.values() if isinstance(plugins, dict) else [plugins]:
        plugin.deepspeed_config.setdefault(_FORCES_CPU_ADAM, False)
