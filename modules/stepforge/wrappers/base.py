"""What every wrapper does alike: sharing the groups, and saving its own state beside the inner optimizer's."""

from collections import defaultdict
from collections.abc import Callable, Mapping
from typing import Any, ClassVar

import torch
from torch import Tensor
from torch.optim import Optimizer

from stepforge.engine.state import master_in, set_weights
from stepforge.errors import ConfigError, StateError
from stepforge.fused import can_step_alone
from stepforge.optimizers import CoreOptimizer
from stepforge.optimizers.groups import Group
from stepforge.optimizers.ledger import Ledger
from stepforge.optimizers.sharding import is_dtensor

# What a host may read through a wrapper. Anything that steps must not pass, or it would skip the wrapper.
_REPORTS = ("compiled_graphs", "compiled_launches", "compile_backends", "compile_failures", "buffer_bytes")
_FORWARDED = frozenset(("train", "eval", "kourkoutas_helper", "skipped_steps", *_REPORTS))


def innermost(optimizer: Optimizer) -> Optimizer:
    return innermost(optimizer.optimizer) if isinstance(optimizer, Wrapper) else optimizer


class Wrapper(Optimizer):
    """A subclass acts `_before` and `_after` the inner step, on the parameters that have gradients.

    In a checkpoint its keys begin with `prefix`, and stand in the groups and the parameters' state, which is all
    that some hosts keep.
    """

    prefix: ClassVar[str]

    def __init__(self, optimizer: Optimizer) -> None:
        if any(is_dtensor(param) for group in optimizer.param_groups for param in group["params"]):
            raise ConfigError(f"{type(self).__name__} cannot wrap an optimizer of sharded parameters.")
        self.__setstate__({"optimizer": optimizer, "defaults": optimizer.defaults, "own": defaultdict(dict)})
        self.optimizer: Optimizer
        self.own: dict[Tensor, dict[str, Any]]

    def _before(self, params: list[Tensor]) -> Any:
        return None

    def _after(self, params: list[Tensor], prepared: Any) -> None:
        pass

    def _exact(self, param: Tensor) -> Tensor | None:
        """16-bit weights in fp32, if this wrapper or an optimizer inside it keeps them more exactly."""
        if isinstance(self.optimizer, Wrapper):
            return self.optimizer._exact(param)
        return master_in(param, self._core_state(param))

    def _set_weights(self, param: Tensor, values: Tensor) -> None:
        """Write to the weights, and to every more exact copy."""
        if isinstance(self.optimizer, Wrapper):
            self.optimizer._set_weights(param, values)
        else:
            set_weights(param, self._core_state(param), values)

    def _core_state(self, param: Tensor) -> Mapping[str, Any]:
        if not isinstance(self.optimizer, CoreOptimizer):
            return {}
        self.optimizer._executor.flush()  # offloaded state may still be on its way
        return dict(self.optimizer.state.get(param, {}))

    def _shared(self) -> dict[str, Any]:
        """The state that belongs to no parameter."""
        return {}

    def _checked_shared(self, saved: Mapping[str, Any]) -> dict[str, Any]:
        """The attributes to set from a checkpoint's `_shared`."""
        return {}

    @property
    def param_groups(self) -> list[Group]:  # type: ignore[override]
        return self.optimizer.param_groups

    @property
    def state(self) -> Any:  # type: ignore[override]
        return self.optimizer.state

    @property
    def supports_fused_back_pass(self) -> bool:
        return can_step_alone(self.optimizer)

    def __getattr__(self, name: str) -> Any:
        if name in _FORWARDED:
            return getattr(self.optimizer, name)
        raise AttributeError(f"The {type(self).__name__} wrapper has no {name!r}.")

    def step(self, closure: Callable[[], float] | None = None) -> float | None:  # type: ignore[override]
        loss = None
        if closure is not None:
            with torch.enable_grad():
                loss = closure()
        params = [p for p in self._params() if p.grad is not None and p.numel() and not self._alone.has_used(p)]
        self._alone.stepped_alone.clear()
        self._around(params, self.optimizer.step)
        return loss

    def step_parameter(self, p: Tensor, group: Group | None = None, i: int | None = None) -> None:
        if not self.supports_fused_back_pass:
            raise ConfigError(f"{type(self).__name__} around this optimizer cannot step one parameter at a time.")
        inner: Any = self.optimizer
        if p.grad is not None and p.numel():
            self._around([p], lambda: inner.step_parameter(p, group, i))
            self._alone.mark(p, p.grad)

    def finish_step(self) -> None:
        getattr(self.optimizer, "finish_step", lambda: None)()

    def zero_grad(self, set_to_none: bool = True) -> None:
        self.optimizer.zero_grad(set_to_none)

    def add_param_group(self, param_group: Group) -> None:
        self.optimizer.add_param_group(param_group)

    def _around(self, params: list[Tensor], inner_step: Callable[[], object]) -> None:
        with torch.no_grad():
            prepared = self._before(params)
            inner_step()
            self._after(params, prepared)
        self._opt_called = True  # for torch's schedulers

    def _params(self) -> list[Tensor]:
        return list(dict.fromkeys(param for group in self.param_groups for param in group["params"]))

    def _home(self, param: Tensor) -> torch.device:
        return torch.device("cpu") if self.param_groups[0].get("offload_state") else param.device

    def state_dict(self) -> dict[str, Any]:
        packed = self.optimizer.state_dict()
        state = dict(packed["state"])
        for saved, group in zip(packed["param_groups"], self.param_groups, strict=True):
            saved.update({self.prefix + key: value for key, value in self._shared().items()})
            for index, param in zip(saved["params"], group["params"], strict=True):
                if own := self.own.get(param):
                    state[index] = {**state.get(index, {}), **{self.prefix + key: value for key, value in own.items()}}
        return {**packed, "state": state}

    def load_state_dict(self, state_dict: dict[str, Any], **options: Any) -> None:
        """From a checkpoint without this wrapper, it starts afresh."""
        try:
            groups = state_dict["param_groups"]
            indices = [index for group in groups for index in group["params"]]
            params = [param for group in self.param_groups for param in group["params"]]
            own = {
                param: self._checked_own(param, self._split(state_dict["state"].get(index, {}))[0])
                for index, param in zip(indices, params, strict=True)
            }
            shared = self._checked_shared(self._split(groups[0])[0])
            state = dict(state_dict["state"])
            state |= {index: self._split(state[index])[1] for index in indices if index in state}
        except (KeyError, TypeError, ValueError, AttributeError, IndexError) as error:
            raise StateError(f"The checkpoint does not fit {type(self).__name__}: {error}") from None
        inner = {**state_dict, "state": {key: each for key, each in state.items() if each}}
        self.optimizer.load_state_dict({**inner, "param_groups": [self._split(each)[1] for each in groups]}, **options)
        self.own = defaultdict(dict, own)
        vars(self).update(shared)

    def _split(self, entries: Mapping[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
        own = {key.removeprefix(self.prefix): value for key, value in entries.items() if key.startswith(self.prefix)}
        return own, {key: value for key, value in entries.items() if not key.startswith(self.prefix)}

    def _checked_own(self, param: Tensor, saved: Mapping[str, Any]) -> dict[str, Any]:
        for key, value in saved.items():
            if isinstance(value, Tensor) and value.shape != param.shape:
                raise ValueError(f"{key!r} has shape {tuple(value.shape)} for a parameter of {tuple(param.shape)}.")
        home = self._home(param)
        return {key: value.to(home, copy=True) if isinstance(value, Tensor) else value for key, value in saved.items()}

    def __getstate__(self) -> dict[str, Any]:
        return {key: value for key, value in vars(self).items() if not key.startswith("_") and key != "step"}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)  # also sets up torch's hooks
        self._alone = Ledger()
