"""The base class of wrappers, which share the inner optimizer's groups and add their state to its checkpoints."""

from collections import defaultdict
from collections.abc import Callable, Mapping
from typing import Any, ClassVar

import torch
from torch import Tensor
from torch.optim import Optimizer
from torch.optim.optimizer import _global_optimizer_post_hooks, _global_optimizer_pre_hooks

from stepforge.core.checkpoint import borrowed
from stepforge.core.checkpoint.format import size_mismatch
from stepforge.core.checkpoint.pairing import in_own_order
from stepforge.core.fused import can_step_alone
from stepforge.core.group_reader import Group
from stepforge.core.optimizer import CoreOptimizer
from stepforge.core.positions import Position, Positions
from stepforge.core.sharding.flattening import Engine, engine_of
from stepforge.engine.freed import require_storage
from stepforge.engine.plans import LEAST_PAGED
from stepforge.engine.state import master_in, set_weights
from stepforge.errors import ConfigError, StateError, StepError

# Attributes that are forwarded to the inner optimizer. Methods that step are not, as they would bypass the wrapper.
_REPORTS = ("compiled_graphs", "compiled_launches", "compile_backends", "compile_failures", "buffer_bytes")
_RATES = ("get_learning_rates", "get_avg_learning_rate")
_MODES = ("train", "eval", "averaged_weights")
_FORWARDED = frozenset((*_MODES, "grad_norm", "kourkoutas_helper", "skipped_steps", *_REPORTS, *_RATES))


def innermost(optimizer: Optimizer) -> Optimizer:
    """The optimizer inside all wrappers."""
    return innermost(optimizer.optimizer) if isinstance(optimizer, Wrapper) else optimizer


def _inner(name: str) -> Any:
    """A property that forwards to the inner optimizer, where a load or a trainer may replace the value."""
    return property(lambda self: getattr(self.optimizer, name), lambda self, new: setattr(self.optimizer, name, new))


class Wrapper(Optimizer):
    """An optimizer around another. Subclasses act `_before` and `_after` its step, on parameters with gradients.

    In a checkpoint, the wrapper's keys begin with `prefix`. They are stored in the groups and the parameters' state,
    because some trainers keep nothing else. Its tensors are replaced and never written in place, so they may come from
    inference mode.
    """

    prefix: ClassVar[str]
    _own_keys: ClassVar[tuple[str, ...]] = ()  # of its state for a parameter; the first is always present
    _touches_tensors: ClassVar[bool] = True
    _has_stepped = False

    param_groups = _inner("param_groups")
    state = _inner("state")
    defaults = _inner("defaults")

    def __init__(self, optimizer: Optimizer) -> None:
        self._refuse_sharded(optimizer.param_groups)
        self.__setstate__({"optimizer": optimizer, "own": defaultdict(dict)})
        self.optimizer: Optimizer
        self.own: dict[Tensor, dict[str, Any]]

    def _refuse_sharded(self, groups: list[Group]) -> None:
        engine = engine_of([param for group in groups for param in group["params"]])
        if engine and engine is not Engine.DEEPSPEED_COPIES:
            name = type(self).__name__
            raise ConfigError(f"{engine.value}, and {name} cannot work on that. Switch {name.lower()} off, or use DDP.")

    def _before(self, params: list[Tensor]) -> Any:
        """Run before the inner step. The result is passed to `_after` or `_undo`."""
        return None

    def _after(self, params: list[Tensor], prepared: Any) -> None:
        pass

    def _undo(self, params: list[Tensor], prepared: Any) -> None:
        """Clean up after an inner step that raised or was interrupted."""

    def _has_started(self, param: Tensor) -> bool:
        """Whether the wrapper has state for this parameter. A resized parameter starts afresh."""
        own = self.own.get(param)
        return bool(own and own[self._own_keys[0]].shape == param.shape)

    def exact_weights(self, param: Tensor) -> Tensor | None:
        """16-bit weights in fp32, if this wrapper or an optimizer inside it keeps them more exactly."""
        if isinstance(self.optimizer, Wrapper):
            return self.optimizer.exact_weights(param)
        return master_in(param, self._core_state(param))

    def write_weights(self, param: Tensor, values: Tensor) -> None:
        """Write to the weights, and to every higher-precision copy of them."""
        if isinstance(self.optimizer, Wrapper):
            self.optimizer.write_weights(param, values)
        else:
            set_weights(param, self._core_state(param), values)

    def _core_state(self, param: Tensor) -> Mapping[str, Any]:
        if not isinstance(self.optimizer, CoreOptimizer):
            return {}
        return dict(self.optimizer.state.get(param, {}))

    def _unwaited_state(self, param: Tensor) -> Mapping[str, Any]:
        """The inner state, without waiting for offloaded tensors. Use only their sizes."""
        state: Mapping[str, Any] = vars(innermost(self)).get("state", {}).get(param, {})
        return state

    def _shared(self) -> dict[str, Any]:
        """The state that belongs to no parameter."""
        return {}

    def _checked_shared(self, saved: Mapping[str, Any]) -> dict[str, Any]:
        """The attributes to set from a checkpoint's `_shared`."""
        return {}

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
        params = [p for p in self._params() if p.grad is not None and p.numel()]
        if isinstance(core := innermost(self), CoreOptimizer):
            params = core.with_unused_gradients(params)
        self._around(params, self._step_inside)
        if self._touches_tensors and isinstance(core, CoreOptimizer) and (saver := core.averages.tracker.saver):
            saver.follow("step")  # again, as the wrapper may have moved the weights since
        return loss

    def _step_inside(self) -> None:
        """Run the inner step with its own hooks, but without torch's global ones, which ran for the wrapper's step."""
        inner: Any = self.optimizer
        is_stock = "step" not in vars(inner) and getattr(inner.step, "hooked", False)
        if not (is_stock and (_global_optimizer_pre_hooks or _global_optimizer_post_hooks)):
            inner.step()
            return
        args: tuple[Any, ...] = (inner,)
        kwargs: dict[str, Any] = {}
        for hook in inner._optimizer_step_pre_hooks.values():
            args, kwargs = hook(inner, args, kwargs) or (args, kwargs)
        inner.step.__wrapped__(*args, **kwargs)
        for hook in inner._optimizer_step_post_hooks.values():
            hook(inner, args, kwargs)

    def step_parameter(self, p: Tensor, group: Group | None = None, i: int | None = None) -> None:
        if not self.supports_fused_back_pass:
            raise ConfigError(f"{type(self).__name__} around this optimizer cannot step one parameter at a time.")
        inner: Any = self.optimizer
        if group is None:  # other libraries' optimizers need it
            position = self._position(p)
            group, i = self.optimizer.param_groups[position.group], position.in_group
        self._around([p] if p.grad is not None and p.numel() else [], lambda: inner.step_parameter(p, group, i))

    def finish_step(self) -> None:
        getattr(self.optimizer, "finish_step", lambda: None)()

    def zero_grad(self, set_to_none: bool = True) -> None:
        self.optimizer.zero_grad(set_to_none)

    def add_param_group(self, param_group: Group) -> None:
        self.optimizer.add_param_group(param_group)
        try:
            self._refuse_sharded(self.optimizer.param_groups[-1:])
        except ConfigError:
            self.optimizer.param_groups.pop()
            raise

    def _around(self, params: list[Tensor], inner_step: Callable[[], object]) -> None:
        if not self._has_stepped:  # an engine takes over the parameters only after the optimizer has been built
            self._refuse_sharded(self.optimizer.param_groups)
            self._has_stepped = True
        for param in params if self._touches_tensors else ():
            held = {"weight": param, "grad": param.grad, **self.own.get(param, {}), **self._unwaited_state(param)}
            require_storage(f"a parameter of shape {tuple(param.shape)}", held)
        with torch.no_grad():
            prepared = self._before(params)
            try:
                inner_step()
                self._after(params, prepared)
            except BaseException:
                self._undo(params, prepared)
                raise
        self._opt_called = True  # for torch's schedulers

    def _params(self) -> list[Tensor]:
        return list(dict.fromkeys(param for group in self.optimizer.param_groups for param in group["params"]))

    def _position(self, param: Tensor) -> Position:
        position = self._positions.find(param, self.optimizer.param_groups)
        if position is None:
            raise StepError(f"A parameter of shape {tuple(param.shape)} does not belong to this optimizer.")
        return position

    def _home(self, param: Tensor) -> torch.device:
        group = self.optimizer.param_groups[self._position(param).group]
        is_paged = group.get("is_paged") and param.numel() >= LEAST_PAGED and isinstance(innermost(self), CoreOptimizer)
        return torch.device("cpu") if group.get("offload_state") or is_paged else param.device

    def state_dict(self) -> dict[str, Any]:
        if isinstance(core := innermost(self), CoreOptimizer) and (accelerator := borrowed.placing_accelerator()):
            return core.state_dict_in_place(accelerator)
        for pre_hook in self._optimizer_state_dict_pre_hooks.values():
            pre_hook(self)
        packed = self.optimizer.state_dict()
        state = dict(packed["state"])
        for saved, group in zip(packed["param_groups"], self.optimizer.param_groups, strict=True):
            for index, param in zip(saved["params"], group["params"], strict=True):
                if self._has_started(param):
                    state[index] = {**state.get(index, {}), **self._prefixed(self.own[param])}
        groups = [{**saved, **self._prefixed(self._shared())} for saved in packed["param_groups"]]
        packed = {**packed, "state": state, "param_groups": groups}
        for post_hook in self._optimizer_state_dict_post_hooks.values():
            packed = _either(post_hook(self, packed), packed)
        return packed

    def load_state_dict(self, state_dict: dict[str, Any], **options: Any) -> None:
        """Load a checkpoint, but keep the wrapper's settings. If it has no state of this wrapper, start afresh."""
        if borrowed.is_in_place(state_dict):
            return
        state_dict = dict(state_dict) if isinstance(state_dict, Mapping) else state_dict
        for pre_hook in self._optimizer_load_state_dict_pre_hooks.values():
            state_dict = _either(pre_hook(self, state_dict), state_dict)
        if isinstance(core := innermost(self), CoreOptimizer):
            core.follow_groups()  # bring the parameters' names up to date
        state_dict = in_own_order(state_dict, self.optimizer.param_groups)
        earlier = self.state, self.optimizer.param_groups
        try:
            attributes, inner = self._read(state_dict)
        except (KeyError, TypeError, ValueError, AttributeError, IndexError) as error:
            raise StateError(f"The checkpoint does not fit {type(self).__name__}: {error}") from None
        try:
            self.optimizer.load_state_dict(inner, **options)
        except KeyError as error:  # torch installs the state before it finds a key missing, so restore it
            self.state, self.optimizer.param_groups = earlier
            raise StateError(
                f"The checkpoint does not fit {type(self.optimizer).__name__}: it has no {error}."
            ) from error
        vars(self).update(attributes)
        for post_hook in self._optimizer_load_state_dict_post_hooks.values():
            post_hook(self)

    def _read(self, state_dict: Mapping[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
        """Split a checkpoint into the wrapper's attributes and the inner optimizer's checkpoint."""
        groups, state = state_dict["param_groups"], dict(state_dict["state"])
        if mismatch := size_mismatch(groups, self.optimizer.param_groups):
            raise ValueError(f"its {mismatch}")
        own: dict[Tensor, dict[str, Any]] = defaultdict(dict)
        for saved, group in zip(groups, self.optimizer.param_groups, strict=True):
            for index, param in zip(saved["params"], group["params"], strict=True):
                ours, rest = self._split(state.get(index, {}), self._own_keys)
                if ours:
                    own[param], state[index] = self._checked_own(param, ours), rest
                    if not rest:
                        del state[index]
        shared, rests = zip(*(self._split(saved, tuple(self._shared())) for saved in groups), strict=True)
        attributes = {"own": own, **self._checked_shared(next(filter(None, shared), {}))}
        return attributes, {**state_dict, "state": state, "param_groups": list(rests)}

    def _prefixed(self, entries: Mapping[str, Any]) -> dict[str, Any]:
        return {self.prefix + key: value for key, value in entries.items()}

    def _split(self, entries: Mapping[Any, Any], keys: tuple[str, ...]) -> tuple[dict[str, Any], dict[Any, Any]]:
        """Separate the wrapper's entries by exact key. A trainer's keys may share the prefix, or not be strings."""
        rest = dict(entries)
        return {key: rest.pop(self.prefix + key) for key in keys if self.prefix + key in rest}, rest

    def _checked_own(self, param: Tensor, saved: Mapping[str, Any]) -> dict[str, Any]:
        """Check a parameter's saved tensors and move them to their device. They are never written, so not copied."""
        for key in (self._own_keys[0], *saved):
            value = saved.get(key)
            if not (isinstance(value, Tensor) and (value.is_floating_point() or value.is_complex())):
                raise ValueError(f"{self.prefix + key!r} is missing, or does not hold weights.")
            if value.shape != param.shape:
                raise ValueError(f"{key!r} has shape {tuple(value.shape)} for a parameter of {tuple(param.shape)}.")
        return {key: value.detach().to(self._home(param)) for key, value in saved.items()}

    def __getstate__(self) -> dict[str, Any]:
        return {key: value for key, value in vars(self).items() if not key.startswith("_") and key != "step"}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)  # also sets up torch's hooks
        self._positions = Positions()


def _either(returned: dict[str, Any] | None, given: dict[str, Any]) -> dict[str, Any]:
    """The checkpoint that a hook returned, or else the one that it was given."""
    return given if returned is None else returned
