"""Splits parameters between Muon and its auxiliary AdamW."""

import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from fnmatch import fnmatchcase
from functools import cache
from itertools import islice
from typing import Any

from torch import Tensor, nn

from stepforge.errors import ConfigError
from stepforge.factory.parameters import Inventory
from stepforge.model_map import ModelMap
from stepforge.model_map.roles import spelling_of, unwrapped
from stepforge.notices import note, warn
from stepforge.optimizers.muon import following_share, is_matrix
from stepforge.utils.models import Place, places_in, places_of

_LOOKUP_OR_NORM = re.compile(r"embed|norm|(^|[._])(emb|wte|wpe|bias)(\.|$)", re.IGNORECASE)
# Inside a numbered block the same names are hidden layers.
_OUTER_LAYER = re.compile(
    r"(^|[._])(conv_in|conv_out|proj_in|proj_out|img_in|txt_in|final_layer|head|classifier|input|output|stem)\."
)
_NUMBERED_BLOCK = re.compile(r"(^|[._])\d+[._]")
_TEXT_ENCODER_RATES = {
    re.compile(r"text_encoder(_1)?(_lora)?"): "muon_te1_adam_lr",
    re.compile(r"text_encoder_2(_lora)?"): "muon_te2_adam_lr",
}


def split_for_muon(inventory: Inventory, settings: Mapping[str, Any]) -> list[dict[str, Any]]:
    """Split each group into a Muon part and an AdamW part, labelled by `optim_type`. A labelled group stays whole."""
    auxiliary = settings["MuonWithAuxAdam"]
    if not auxiliary:
        is_hidden: Callable[[Tensor], bool] = lambda _: True  # noqa: E731
    elif (settings["muon_hidden_layers"] or "").strip(", "):
        is_hidden = _by_patterns(inventory, settings["muon_hidden_layers"], regex=settings["muon_adam_regex"])
    else:
        is_hidden = _by_structure(inventory)

    groups, for_adam = list[dict[str, Any]](), list[dict[str, Any]]()
    for group in inventory.groups:
        if group.get("use_muon") is not None or "optim_type" in group:
            groups.append(group)
            continue
        hidden = {id(param) for param in group["params"] if is_matrix(param.shape) and is_hidden(param)}
        for role, params in (
            ("muon", [param for param in group["params"] if id(param) in hidden]),
            ("adam", [param for param in group["params"] if id(param) not in hidden]),
        ):
            if params:
                groups.append({**group, "params": params, "optim_type": role})
                for_adam += groups[-1:] * (role == "adam")
    share = following_share(settings, [param.shape for group in groups for param in _for_muon(group)])
    for group in for_adam:
        rate = _given_rate(group, settings) if auxiliary else None
        if rate is None:
            group.setdefault("lr", settings["learning_rate"])
            inventory.following.update(map(id, group["params"]))
        group |= {key: group[key] * share if rate is None else rate for key in ("lr", "initial_lr") if key in group}
        group.setdefault("lr", rate)
    has_matrices = any(is_matrix(param.shape) and not _is_embedding(inventory, param) for param in inventory.params)
    _report(groups, settings["learning_rate"], has_matrices=has_matrices)
    return groups


def _for_muon(group: Mapping[str, Any]) -> list[Tensor]:
    is_muons = group["optim_type"] == "muon" if group.get("use_muon") is None else group["use_muon"]
    return [param for param in group["params"] if is_muons and is_matrix(param.shape)]


def _given_rate(group: Mapping[str, Any], settings: Mapping[str, Any]) -> float | None:
    """The rate that the settings give AdamW in this group, or None if it is to follow Muon's."""
    if group.get("lr") == 0 and not group.get("initial_lr"):  # the group is frozen
        return None
    own = [settings[key] for name, key in _TEXT_ENCODER_RATES.items() if name.fullmatch(str(group.get("name")))]
    return next((rate for rate in [*own, settings["muon_adam_lr"]] if rate is not None), None)


def _by_patterns(inventory: Inventory, text: str, *, regex: bool) -> Callable[[Tensor], bool]:
    if not inventory.is_named:
        raise ConfigError("muon_hidden_layers matches names, so pass the module or its named_parameters().")
    chosen = set()
    # A comma inside {2,3} belongs to the regex.
    for pattern in filter(None, map(str.strip, re.split(r",(?!\d*\})", text))):
        try:
            matches = re.compile(pattern).search if regex else _glob(pattern)
        except re.error as error:
            raise ConfigError(f"muon_hidden_layers: {pattern!r} is not a valid regex: {error}.") from None
        found = {id(p) for p in inventory.params if is_matrix(p.shape) and any(map(matches, inventory.names[id(p)]))}
        if not found:
            example = next((inventory.names[id(p)][0] for p in inventory.params if is_matrix(p.shape)), None)
            warn(f"The muon_hidden_layers pattern {pattern!r} matches no trained matrix. Names look like {example!r}.")
        chosen |= found
    return lambda param: id(param) in chosen and not _is_embedding(inventory, param)


def _glob(pattern: str) -> Callable[[str], bool]:
    return lambda name: fnmatchcase(name, f"*{pattern}*")


def _is_embedding(inventory: Inventory, param: Tensor) -> bool:
    return any(isinstance(owner, nn.Embedding | nn.EmbeddingBag) for owner in inventory.owners[id(param)])


def _by_structure(inventory: Inventory) -> Callable[[Tensor], bool]:
    """Choose every layer but embeddings, norms and those at the model's two ends. An adapter goes with its layer."""
    params, ends = inventory.params, _ends(inventory.in_order, inventory.places)
    model = ModelMap(params, {}, inventory.places)
    under = {id(param): layer for param in params if (layer := model.layer_under(param)) is not None}
    inventory.adapters.update(under, (id(p) for p in params if any(map(spelling_of, inventory.names[id(p)]))))
    weights = {key: weight for key, layer in under.items() for weight in islice(layer.parameters(), 1)}
    elsewhere = places_of([weight for weight in weights.values() if id(weight) not in inventory.places])

    @cache
    def ends_of(other: nn.Module) -> set[str]:
        """A network of adapters covers only a model's blocks, so a layer of a block is never its input or output."""
        found = list(places_in(other))
        ends = _ends([(place.name, param) for param, place in found], {id(param): place for param, place in found})
        return {layer for layer in ends if not _NUMBERED_BLOCK.search(layer)}

    def is_hidden(param: Tensor) -> bool:
        layers = [*inventory.owners[id(param)], under.get(id(param))]
        if any(isinstance(each, nn.Embedding | nn.EmbeddingBag) or "Norm" in type(each).__name__ for each in layers):
            return False
        if (place := elsewhere.get(id(weights.get(id(param))))) and _is_outer(place.name, ends_of(place.modules[0])):
            return False
        return not any(_is_outer(name, ends) for name in inventory.names[id(param)])

    return is_hidden


def _ends(in_order: Sequence[tuple[str, Tensor]], places: Mapping[int, Place]) -> set[str]:
    """The names of the model's own first and last layers."""

    def own_layers(named: Iterable[tuple[str, Tensor]]) -> Iterator[str]:
        for name, param in named:
            is_own = param.dim() > 1 and "lora" not in name and spelling_of(name) is None
            if is_own and ModelMap([param], {}, places).layer_under(param) is None:
                yield _layer_name(name)

    return {*islice(own_layers(in_order), 1), *islice(own_layers(reversed(in_order)), 1)}


def _layer_name(name: str) -> str:
    spelling = spelling_of(name)
    return spelling.layer if spelling else unwrapped(name).rpartition(".")[0].removesuffix(".base_layer")


def _is_outer(name: str, ends: set[str]) -> bool:
    return (
        _layer_name(name) in ends
        or bool(_LOOKUP_OR_NORM.search(name))
        or bool(_OUTER_LAYER.search(name) and not _NUMBERED_BLOCK.search(name))
    )


def _report(groups: list[dict[str, Any]], learning_rate: float, *, has_matrices: bool) -> None:
    shares: dict[str, list[tuple[Tensor, float]]] = {"Muon": [], "AdamW": []}
    for group in groups:
        to_muon = set(map(id, _for_muon(group)))
        for param in group["params"]:
            shares["Muon" if id(param) in to_muon else "AdamW"].append((param, group.get("lr", learning_rate)))
    parts = []
    for role, share in shares.items():
        rates = ", ".join(f"{rate:g}" for rate in sorted({float(rate) for _, rate in share}))
        weights = sum(param.numel() for param, _ in share)
        parts.append(f"{role} gets {len(share)} tensors" + (f" ({weights:,} weights) at rate {rates}" if share else ""))
    note("; ".join(parts) + ".")
    if not shares["Muon"]:
        cure = (
            "Name the hidden matrices in muon_hidden_layers." if has_matrices else "Muon takes only layers' matrices."
        )
        warn(f"No tensor goes to Muon, so all of them train with AdamW. {cure}")
