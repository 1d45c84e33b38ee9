"""Which role and partner each tensor gets, and what the search for its model costs."""

import gc
import weakref

import peft
import pytest
import torch
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper

from adapters import KohyaLora, Lycoris, OneTrainerDora, linear
from stepforge.model_map import map_of
from stepforge.stages.tags import UNTAGGED, tags_of


def roles(params, names=()):
    params = list(params)
    found = map_of(params, dict(zip(map(id, params), names, strict=False)))
    return [found.role_of(param).value for param in params]


def bare(*shapes):
    return [nn.Parameter(torch.ones(shape)) for shape in shapes]


def test_a_models_own_layers_are_no_adapters_whatever_their_shapes():
    model = nn.Sequential(nn.Embedding(9, 24), nn.Linear(24, 2, False), nn.Linear(2, 24), nn.LayerNorm((2, 12)))
    model.magnitude = nn.Parameter(torch.ones(2, 2))
    assert roles(model.parameters()) == ["weight", "embedding", "weight", "weight", "vector", "vector", "vector"]


def test_the_parts_of_adapters():
    assert roles(OneTrainerDora(linear()).parameters()) == ["magnitude", "down", "up"]
    assert roles(Lycoris(linear()).parameters()) == ["factor", "factor", "vector"]
    assert roles(Lycoris(linear(), "oft").parameters()) == ["rotation"]
    assert roles(Lycoris(linear(), "unknown").parameters()) == ["added"]


def test_onetrainers_embedding_is_known_by_its_placeholder():
    embedding = type("BaseModelEmbedding", (), {})()
    embedding.placeholder, embedding.vector = "<cat>", torch.ones(2, 8)
    found = map_of([embedding.vector])
    assert (found.role_of(embedding.vector), found.name_of(embedding.vector)) == ("embedding", "<cat>")


@pytest.mark.parametrize(
    "names",
    [
        ("q.lora_A.default.weight", "q.lora_B.default.weight"),
        ("q.lora_down.weight", "q.lora_up.weight"),
        ("q_lora.down.weight", "q_lora.up.weight"),
        ("q_lora_a", "q_lora_b"),
        None,
    ],
)
def test_names_or_tags_give_a_partner_but_no_scale(names):
    down, up = params = bare((2, 8), (8, 2))
    down._is_lora_A = up._is_lora_B = not names
    found = map_of(params, dict(zip(map(id, params), names or (), strict=False)))
    adapter = found.adapter_of(down)
    assert [found.role_of(each) for each in params] == ["down", "up"] and adapter is found.adapter_of(up)
    assert (adapter.rank, adapter.scale, adapter.base_norm(), adapter.change_norm()) == (2, None, None, None)


def test_wrappers_hide_nothing():
    model = peft.inject_adapter_in_model(peft.LoraConfig(target_modules=["0"]), nn.Sequential(linear()))
    layer, model[0] = model[0], checkpoint_wrapper(model[0])
    wrapped = nn.DataParallel(torch.compile(model, backend="eager"))
    up = layer.lora_B.default.weight
    adapter = map_of(list(wrapped.parameters())).adapter_of(up)
    assert (adapter.name, adapter.scale, adapter.layer) == ("0", 1, layer.base_layer)


def test_an_optimizer_for_each_tensor_shares_one_search_and_each_adapter(monkeypatch):
    layers, searches, search = [OneTrainerDora(linear(), f"q{number}") for number in range(4)], [], gc.get_objects
    monkeypatch.setattr(gc, "get_objects", lambda: searches.append(1) or search())
    params = [*(param for layer in layers for param in layer.parameters()), *bare((2, 3), (3, 2))]
    adapters = [map_of([param]).adapter_of(param) for param in params]
    assert len(searches) == 1 and len(set(adapters)) == 5
    assert [each and each.name for each in adapters[::3]] == ["q0", "q1", "q2", "q3", None]


def test_the_map_holds_nothing_and_leaves_no_trace():
    lora = KohyaLora(layer := linear())
    up = lora.lora_up.weight
    adapter = (found := map_of([up])).adapter_of(up)
    assert adapter.base_norm() and adapter.change_norm() and tags_of(up) == UNTAGGED
    torch.utils.swap_tensors(up, nn.Parameter(up.detach().clone()))  # refused if it has a weak reference
    alive = [weakref.ref(each) for each in (lora, layer, up, layer.weight)]
    del lora, layer, up
    gc.collect()
    assert found and [each() for each in alive] == [None] * 4 and adapter.change_norm() is None
