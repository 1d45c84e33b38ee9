"""A script's call of an optimizer class, and what about it our core could not follow."""

import inspect
import sys
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn.parameter import is_lazy

from stepforge.core.sharding.dtensors import is_dtensor
from stepforge.plugins.scripts.replacing import Groups, tensors_in, without
from stepforge.trainer_files.common import libraries
from stepforge.trainer_files.common.optimizer_class import OptimizerClass

# These only make the library's step faster. `capturable` and `differentiable` promise more, and are not among them.
_FASTER = ("foreach", "fused", "use_triton")
_PROMISES = ("capturable", "differentiable")
_ENGINES = ("deepspeed.", "torch.distributed.")
_PACKAGES = ("torch", "bitsandbytes", "prodigyopt", "prodigyplus", "schedulefree", "transformers", "lion_pytorch")


@dataclass
class ScriptCall:
    """`arguments` has the class's defaults filled in, as its installed version declares them."""

    path: str  # its key in the table of classes
    params: list[Any]
    rate: Any  # None if the class has none. A tensor stays one, since the script may write to it
    arguments: dict[str, Any]
    changed: set[str]  # the arguments that differ from their defaults

    @classmethod
    def read(
        cls, called: Any, values: tuple[Any, ...], keywords: Mapping[str, Any], our_keys: set[str]
    ) -> "ScriptCall | None":
        """None for a class that we do not know, and for a call that the class itself will refuse.

        `our_keys` may come from a script that rebuilds its optimizer with `**optimizer.defaults`.
        """
        if (path := path_of(called.__module__, called.__name__)) is None:
            return None
        signature = inspect.signature(called.__init__)
        try:
            bound = signature.bind(None, *values, **without(keywords, our_keys - signature.parameters.keys()))
        except TypeError:
            return None
        bound.apply_defaults()
        (_, _), (_, params), *rest = bound.arguments.items()
        if isinstance(params, Tensor | set | Mapping) or not isinstance(params, Iterable):
            return None
        arguments = {name: _plain(value) for name, value in rest if name != "lr" and value != {}}
        changed = {name for name, value in arguments.items() if value != _plain(signature.parameters[name].default)}
        rate = bound.arguments.get("lr")
        return cls(path, list(params), rate if torch.is_tensor(rate) else _plain(rate), arguments, changed)._by_state()

    def _by_state(self) -> "ScriptCall":
        """bitsandbytes' plain classes act as its 8-bit and paged ones when arguments say so, as the Trainer's do."""
        package, _, name = self.path.rpartition(".")
        if package.startswith("bitsandbytes"):
            is_paged = self.arguments.get("is_paged") and "8bit" not in name and not name.startswith("Paged")
            is_coded = self.arguments.get("optim_bits") == 8 and not name.endswith("bit")
            if path := path_of(package, "Paged" * bool(is_paged) + name + "8bit" * is_coded):
                self.path = path
                self.changed -= {"is_paged"} if is_paged else set()
                self.changed -= {"optim_bits"} if is_coded else set()
        return self

    @property
    def name(self) -> str:
        return f"{self.path.partition('.')[0]}'s {self.path.rpartition('.')[2]}".replace("s's ", "s' ")

    @property
    def described(self) -> OptimizerClass:
        return libraries.get(self.path)

    @property
    def groups(self) -> Groups:
        """As in torch, each group's parameters become a list in place."""
        if not (self.params and all(isinstance(each, dict) for each in self.params)):
            return [{"params": self.params}]
        for group in self.params:
            if isinstance(group["params"], Tensor | Iterator):
                group["params"] = [group["params"]] if isinstance(group["params"], Tensor) else list(group["params"])
        return self.params

    @property
    def highest_rate(self) -> float | None:
        rates = (group.get("lr", self.rate) for group in self.groups if group["params"])
        return max((float(rate) for rate in rates if rate is not None), default=None)

    @property
    def settings(self) -> dict[str, Any]:
        """The arguments that may change the result."""
        known = self.described.arguments
        wanted = (name for name in self.arguments if name in self.changed or name in known)
        return {name: self.arguments[name] for name in wanted if name not in _FASTER}

    def objection(self, caller: str) -> str | None:
        """Why no optimizer of ours can stand in this call, whatever its settings."""
        if caller.startswith(_ENGINES):
            return f"{caller} builds it, and relies on that very class."
        if promised := [name for name in _PROMISES if self.arguments.get(name)]:
            return f"Ours is not {promised[0]}."
        trained = [each for each in tensors_in(self.groups) if isinstance(each, Tensor) and each.requires_grad]
        for param in trained:
            if is_lazy(param) or param.is_complex() or not (_is_plain(param) or is_dtensor(param)):
                return f"Ours cannot train this {type(param).__name__} of type {param.dtype}."
        if len(set(map(id, trained))) < len(trained):
            return "A tensor is listed twice, and ours would step it only once."
        return None

    def has_tensor_overrides(self) -> bool:
        """Whether bitsandbytes has been told to step one of these tensors with settings of its own."""
        if not self.path.startswith("bitsandbytes"):
            return False
        manager = sys.modules["bitsandbytes"].optim.GlobalOptimManager.get_instance()
        special = {
            *manager.pid2config,
            *(id(getattr(each, key)) for each, key, _ in manager.module_weight_config_triple),
        }
        return any(id(param) in special for param in tensors_in(self.groups) if param.requires_grad)


def path_of(module: str, name: str) -> str | None:
    """The table's path for a library's class. A subclass elsewhere may step in any way, so it has none."""
    package = module.partition(".")[0]
    if package not in _PACKAGES or (package == "torch" and not module.startswith("torch.optim.")):
        return None
    return next(
        (path for path in libraries.classes() if path.startswith(f"{package}.") and path.endswith(f".{name}")), None
    )


def _is_plain(param: Tensor) -> bool:
    return type(param).__torch_dispatch__ is torch.Tensor.__torch_dispatch__


def _plain(value: Any) -> Any:
    """Tensors and NumPy's numbers as Python's, and any pair as a list."""
    if isinstance(value, tuple | list):
        return list(map(_plain, value))
    return value.tolist() if hasattr(value, "tolist") else value
