"""Reads parameter groups, which hosts and schedulers may edit at any time, into checked settings."""

from collections.abc import Mapping
from typing import Any, TypedDict

from torch import Tensor

from stepforge.errors import UnknownArgumentError, nearest
from stepforge.notices import warn
from stepforge.options.arguments import as_arguments, check_argument
from stepforge.options.constraints import check_together, overruled
from stepforge.options.defaults import EXECUTION_DEFAULTS

Group = dict[str, Any]

_NOT_SETTINGS = ("params", "param_names")
_ABSENT = object()


class Execution(TypedDict, total=False):
    """The keyword-only arguments that every class has besides adv_optm's."""

    master_weights: bool | str
    noise_seed: int
    on_nonfinite: str
    offload_state: bool
    offload_budget_mb: float
    fused_back_pass: bool
    compile_backend: str


def checked_defaults(arguments: Mapping[str, Any], execution: Mapping[str, Any], *, closed_betas: bool) -> Group:
    for name in execution:
        if name not in EXECUTION_DEFAULTS:
            valid = [*arguments, *EXECUTION_DEFAULTS]
            raise UnknownArgumentError(f"There is no argument {name!r}. {nearest(name, valid)}")
    defaults = {**arguments, **EXECUTION_DEFAULTS, **execution}
    return {**defaults, **GroupReader(defaults, closed_betas=closed_betas).plain_values()}


class GroupReader:
    """Follows one group. Checking is repeated only for the keys that changed."""

    def __init__(self, group: Group, *, closed_betas: bool) -> None:
        self.group, self._closed_betas = group, closed_betas
        # The groups of an optimizer that an earlier release pickled lack the newer of these.
        self.settings: dict[str, Any] = dict(EXECUTION_DEFAULTS)
        self._seen: Group = {}
        self._holds_tensors = False
        self.refresh()

    def refresh(self) -> bool:
        """Whether the settings have changed."""
        if self._is_unchanged():
            return False
        group, settings = self.group, dict(self.settings)
        for key, value in group.items():
            seen = self._seen.get(key, _ABSENT)
            if key not in _NOT_SETTINGS and (value is not seen or isinstance(value, Tensor | list)):
                settings |= check_argument(key, value, closed_betas=self._closed_betas)
        for switch, (off, message) in overruled(settings).items():
            warn(message)
            settings[switch] = group[switch] = off
        check_together(settings)
        self.settings = settings
        # Lists and tensors can change in place.
        self._seen = {
            key: list(value) if isinstance(value, list) and key not in _NOT_SETTINGS else value
            for key, value in group.items()
        }
        self._holds_tensors = any(isinstance(value, Tensor) for value in group.values())
        return True

    def plain_values(self) -> Group:
        """The group's settings as plain Python values, which `weights_only=True` can load. A tensor rate stays."""
        plain = as_arguments(self.settings)
        if "ns_coeffs" in plain:
            plain["ns_coeffs"] = tuple(plain["ns_coeffs"])
        return {key: plain[key] for key, value in self.group.items() if key in plain and not isinstance(value, Tensor)}

    def _is_unchanged(self) -> bool:
        if self._holds_tensors or self.group.get("params") is not self._seen.get("params"):
            return False
        try:
            return self.group == self._seen
        except (RuntimeError, ValueError):  # a host's own array
            return False
