"""Whatever a caller gives as parameters, as groups with names and owners."""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor, nn

from stepforge.errors import ConfigError
from stepforge.utils.models import Place, places_in

Parameters = (
    nn.Module | Iterable[Tensor] | Iterable[tuple[str, Tensor]] | Iterable[dict[str, Any]] | Mapping[str, Tensor]
)


@dataclass
class Inventory:
    """`groups` hold bare tensors. The rest is keyed by a tensor's id, and covers a module's frozen tensors too."""

    groups: list[dict[str, Any]] = field(default_factory=list)
    names: dict[int, list[str]] = field(default_factory=lambda: defaultdict(list))  # tied weights have several
    owners: dict[int, list[nn.Module]] = field(default_factory=lambda: defaultdict(list))
    in_order: list[tuple[str, Tensor]] = field(default_factory=list)
    places: dict[int, Place] = field(default_factory=dict)
    adapters: set[int] = field(default_factory=set)  # the tensors that Muon's split has put with the layers they adapt
    following: set[int] = field(default_factory=set)  # AdamW's tensors, where their rate follows Muon's

    @property
    def params(self) -> list[Tensor]:
        return [param for group in self.groups for param in group["params"]]

    @property
    def is_named(self) -> bool:
        return all(self.names[id(param)] for param in self.params)

    def named_groups(self) -> list[dict[str, Any]]:
        if not self.is_named:
            return self.groups
        return [{**group, "params": [(self.names[id(p)][0], p) for p in group["params"]]} for group in self.groups]

    def learn_names(self, model: nn.Module) -> None:
        """Note each parameter's names and modules.

        diffusion-pipe cuts its model into numbered stages, and leaves each tensor's real name on the tensor.
        """
        self._add_owners(model)
        named = model.named_parameters(remove_duplicate=False)
        self._add((getattr(param, "original_name", name), param) for name, param in named)

    def _add(self, items: Any) -> list[Tensor]:
        if isinstance(items, nn.Module):
            return self._add_module(items)
        if isinstance(items, set):
            raise ConfigError("Parameters must come in a fixed order, not in a set: a checkpoint relies on it.")
        params = {}
        for item in [items] if isinstance(items, Tensor) else items:
            name, param = item if isinstance(item, tuple) and len(item) == 2 else (None, item)
            if not isinstance(param, Tensor):
                raise ConfigError(f"Parameters must be tensors or (name, tensor) pairs, not {type(param).__name__}.")
            if name is not None:
                self.names[id(param)].append(name)
                self.in_order.append((name, param))
            params[id(param)] = param
        return list(params.values())

    def _add_module(self, model: nn.Module) -> list[Tensor]:
        self._add_owners(model)
        return [param for param in self._add(model.named_parameters(remove_duplicate=False)) if param.requires_grad]

    def _add_owners(self, model: nn.Module) -> None:
        for param, place in places_in(model):
            self.owners[id(param)].append(place.modules[-1])
            self.places.setdefault(id(param), place)


def take_inventory(parameters: Parameters) -> Inventory:
    inventory = Inventory()
    if isinstance(parameters, nn.Module | Tensor | set):
        given: list[Any] = [{"params": parameters}]
    elif isinstance(parameters, Mapping):
        given = [parameters if "params" in parameters else {"params": parameters.items()}]
    elif isinstance(parameters, Iterable):
        given = list(parameters)
        if not (given and all(isinstance(item, Mapping) for item in given)):
            given = [{"params": given}]
    else:
        raise ConfigError(f"A module, parameters or groups are needed, not {type(parameters).__name__}.")
    for group in given:
        if "params" not in group:
            raise ConfigError(f"A parameter group needs 'params', and this one has only {list(group)}.")
        settings = {key: value for key, value in group.items() if key != "param_names"}
        items = zip(group["param_names"], group["params"], strict=True) if "param_names" in group else group["params"]
        inventory.groups.append({**settings, "params": inventory._add(items)})
    if not inventory.params:
        raise ConfigError("There is nothing to optimize: no parameter was given, or none requires a gradient.")
    return inventory
