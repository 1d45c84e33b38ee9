"""Finds the models that hold some parameters, since trainers hand an optimizer nothing but the tensors."""

import gc
import weakref
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

from torch import Tensor, nn


class Place(NamedTuple):
    """Where a parameter is in a model. It refers to no tensor, as torch cannot swap one that has a weak reference."""

    chain: tuple[weakref.ref[nn.Module], ...]  # from the model to the module that owns it
    path: tuple[str, ...]
    name: str

    @property
    def modules(self) -> list[nn.Module]:
        return [module for each in self.chain if (module := each()) is not None]

    def tensor(self) -> Tensor | None:
        owner = self.chain[-1]()
        return None if owner is None else owner._parameters.get(self.path[-1])

    def holds(self, param: Tensor) -> bool:
        """Whether the model still has this parameter here."""
        modules = self.modules
        links = zip(modules, self.path, modules[1:], strict=False)
        is_whole = len(modules) == len(self.chain) and all(
            outer._modules.get(key) is inner for outer, key, inner in links
        )
        return is_whole and self.tensor() is param


class _Census(NamedTuple):
    """What one search found, by a tensor's id. It covers the whole program, as a trainer may ask for each tensor."""

    places: dict[int, list[Place]]
    loose: dict[int, tuple[weakref.ref[Tensor], str]]  # tensors of no module, with an embedding's placeholder

    def knows(self, param: Tensor) -> bool:
        if places := self.places.get(id(param)):
            return all(place.holds(param) for place in places)
        return id(param) in self.loose and self.loose[id(param)][0]() is param


_census = _Census({}, {})


def places_in(model: nn.Module) -> Iterator[tuple[Tensor, Place]]:
    """All of its parameters in order, and tied ones under each of their names.

    OneTrainer's LoRA layers belong to no model, and have a `prefix`. diffusion-pipe leaves real names on its tensors.
    """
    prefix = vars(model).get("prefix")
    for param, chain, path in _walk(model, (), ()):
        name = (prefix if isinstance(prefix, str) else "") + ".".join(path)
        yield param, Place(chain, path, vars(param).get("original_name", name))


def places_of(params: Sequence[Tensor]) -> dict[int, Place]:
    """By a tensor's id, for those that a module holds, in the fewest models and alike in every run."""
    places = _census_with(params).places
    by_model: dict[int, dict[int, Place]] = defaultdict(dict)
    for param in params:
        for place in places.get(id(param), ()):
            by_model[id(place.chain[0]())].setdefault(id(param), place)
    found: dict[int, Place] = {}
    for held in sorted(by_model.values(), key=lambda held: (-len(held), sorted(each.path for each in held.values()))):
        found |= {key: place for key, place in held.items() if key not in found}
    return found


def models_of(params: Iterable[Tensor]) -> list[nn.Module]:
    """The fewest outermost modules that hold all of them that any holds."""
    models = (place.modules[0] for place in places_of(list(params)).values())
    return list({id(model): model for model in models}.values())


def with_subclasses(kind: type) -> list[type]:
    kinds = [kind]
    for each in kinds:
        kinds += each.__subclasses__()
    return kinds


def instances_of(kind: type) -> list[Any]:
    """The program's live objects of a Python class and its subclasses."""
    kinds = with_subclasses(kind)
    was_frozen = gc.get_freeze_count()
    gc.unfreeze()  # a search passes over frozen objects
    found = [each for each in gc.get_referrers(*kinds) if type(each) in kinds]
    if was_frozen:
        gc.freeze()
    return found


def placeholder_of(param: Tensor) -> str:
    """The word that stands for one of OneTrainer's embeddings, if the last search found it to be one."""
    held, placeholder = _census.loose.get(id(param), (lambda: None, ""))
    return placeholder if held() is param else ""


def _walk(
    module: nn.Module, chain: tuple[weakref.ref[nn.Module], ...], path: tuple[str, ...]
) -> Iterator[tuple[Tensor, tuple[weakref.ref[nn.Module], ...], tuple[str, ...]]]:
    chain = (*chain, weakref.ref(module))
    yield from ((param, chain, (*path, key)) for key, param in module._parameters.items() if param is not None)
    for key, child in module._modules.items():
        if child is not None and all(child is not outer() for outer in chain):
            yield from _walk(child, chain, (*path, key))


def _census_with(params: Sequence[Tensor]) -> _Census:
    global _census
    if not all(map(_census.knows, params)):
        _census = _take_census(params)
    return _census


def _take_census(asked: Sequence[Tensor]) -> _Census:
    gc.collect()  # a wrapper that is no longer in use would put its prefix on the names
    by_type: dict[type, list[Any]] = defaultdict(list)  # isinstance would wake the lazy proxies that libraries keep
    everything = gc.get_objects()
    kinds = {kind for kind in set(map(type, everything)) if _is_of_interest(kind)}
    for each in everything:
        if type(each) in kinds:
            by_type[nn.Module if issubclass(type(each), nn.Module) else type(each)].append(each)
    del everything
    modules = [each for each in by_type.pop(nn.Module, ()) if "_modules" in vars(each)]
    inner = {id(child) for module in modules for child in module._modules.values()}
    places: dict[int, list[Place]] = defaultdict(list)
    for model in modules:
        for param, place in places_in(model) if id(model) not in inner else ():
            places[id(param)].append(place)
    trained = [each for each in (*by_type.pop(Tensor, ()), *by_type.pop(nn.Parameter, ())) if each.requires_grad]
    # `is_leaf` raises for the older FSDP's views of a parameter that has changed since.
    own = [each for each in (*trained, *asked) if each._base is None or not each._base.requires_grad]
    plain = [each for each in own if type(each) in (Tensor, nn.Parameter) and each.is_leaf]
    loose = {id(each): (weakref.ref(each), "") for each in plain if id(each) not in places}
    for held in (getattr(each, "__dict__", {}) for embeddings in by_type.values() for each in embeddings):
        for vector in (held.get("vector"), held.get("output_vector")) if "placeholder" in held else ():
            if isinstance(vector, Tensor):
                loose[id(vector)] = (weakref.ref(vector), str(held["placeholder"]))
    return _Census(dict(places), loose)


def _is_of_interest(kind: type) -> bool:
    return issubclass(kind, nn.Module) or kind in (Tensor, nn.Parameter) or kind.__name__.endswith("ModelEmbedding")
