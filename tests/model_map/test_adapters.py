"""The map's norms are those that each adapter's own forward pass shows."""

import json
import os
import subprocess
import sys
from functools import partial
from pathlib import Path

import peft
import pytest
import torch
from torch import nn
from transformers.pytorch_utils import Conv1D

from adapters import KohyaLora, Lycoris, OneTrainerDora, conv, hooked, linear, measured_and_mapped, train_a_little
from stepforge.model_map import change_norms, map_of

LORA = partial(peft.LoraConfig, r=2, lora_alpha=3)
LOHA, LOKR = partial(peft.LoHaConfig, r=2, alpha=3), partial(peft.LoKrConfig, r=2, alpha=3)
OFT = partial(peft.OFTConfig, r=0, oft_block_size=4)


def embedding():
    return nn.Embedding(24, 36)


def transposed():
    layer = Conv1D(36, 24)
    layer.in_features = 24
    return layer


def in_peft(config, **settings):
    def attach(layer):
        model = peft.inject_adapter_in_model(config(target_modules=["0"], **settings), nn.Sequential(layer))
        return model, list(model.parameters())

    return attach


def bitsandbytes(name, **settings):
    layers = pytest.importorskip("bitsandbytes.nn")
    return getattr(layers, name)(64, 36, **settings).to("cpu")


def fp8(**scales):
    layer = linear().requires_grad_(False)
    layer.weight.data = layer.weight.to(torch.float8_e4m3fn)
    whole = torch.ones(())
    for name, scale in scales.items():
        layer.register_buffer(name, scale)
        whole = scale.repeat_interleave(24 // scale.shape[1], 1).flatten(1)
    layer.forward = (lambda self, x: x @ (self.weight.float() * whole).T).__get__(layer)
    return layer


CASES = {
    "lora": (linear, in_peft(LORA)),
    "lora with a bias": (linear, in_peft(LORA, lora_bias=True)),
    "rslora": (linear, in_peft(LORA, use_rslora=True)),
    "lora on a convolution": (conv, in_peft(LORA)),
    "lora on an embedding": (embedding, in_peft(LORA)),
    "dora": (linear, in_peft(LORA, use_dora=True)),
    "dora on a convolution": (conv, in_peft(LORA, use_dora=True)),
    "dora on an embedding": (embedding, in_peft(LORA, use_dora=True)),
    "dora on a transposed weight": (transposed, in_peft(LORA, use_dora=True, fan_in_fan_out=True)),
    "loha": (linear, in_peft(LOHA)),
    "loha in tucker form": (conv, in_peft(LOHA, use_effective_conv2d=True)),
    "lokr": (linear, in_peft(LOKR, decompose_both=True)),
    "lokr in tucker form": (conv, in_peft(LOKR, use_effective_conv2d=True)),
    "oft": (linear, in_peft(OFT)),
    "shared, exact oft": (linear, in_peft(OFT, block_share=True, use_cayley_neumann=False)),
    "kohya": (linear, hooked(partial(KohyaLora, alpha=3, multiplier=-0.5))),
    "kohya, split": (linear, hooked(partial(KohyaLora, split_dims=[12, 24]))),
    "onetrainer": (linear, hooked(OneTrainerDora)),
    "lycoris lokr": (linear, hooked(Lycoris)),
    "lycoris oft": (linear, hooked(partial(Lycoris, method="oft"))),
    "fp8": (fp8, hooked(KohyaLora)),
    "scaled fp8": (lambda: fp8(scale_weight=torch.rand(36, 3, 1)), hooked(KohyaLora)),
    "nf4": (partial(bitsandbytes, "LinearNF4", compute_dtype=torch.float32), hooked(KohyaLora)),
    "int8": (partial(bitsandbytes, "Linear8bitLt", has_fp16_weights=False), hooked(KohyaLora)),
}


@pytest.mark.parametrize("case", CASES)
def test_norms_are_those_of_the_forward_pass(case):
    torch.manual_seed(0)
    layer, attach = CASES[case]
    measured, mapped = measured_and_mapped(layer(), attach)
    assert min(measured) > 1e-3 and mapped == pytest.approx(measured, rel=1e-3 if case == "int8" else 1e-5)


def test_what_is_no_change_of_a_weight_has_no_norm():
    measured, mapped = measured_and_mapped(conv(), in_peft(OFT, oft_block_size=9))
    assert mapped == [pytest.approx(measured[0]), None, None]


def freed():
    layer = linear()
    layer.weight.untyped_storage().resize_(0)
    return layer


@pytest.mark.parametrize("layer", [lambda: fp8(other_scale=torch.rand(36, 1)), lambda: linear().to("meta"), freed])
def test_a_weight_that_cannot_be_read_has_no_norm(layer):
    lora = KohyaLora(layer())
    adapter = map_of(list(lora.parameters())).adapter_of(lora.lora_up.weight)
    assert adapter.base_norm() is None and adapter.change_norm() > 0


def test_each_adapter_of_a_layer_has_its_own_numbers():
    model = peft.get_peft_model(nn.Sequential(linear(), linear()), LORA(target_modules=["0", "1"]))
    model.add_adapter("0", LORA(target_modules=["0"], r=4, lora_alpha=6, use_rslora=True))
    train_a_little(params := list(model.parameters()))
    found, (first, second) = map_of(params), model.base_model.model
    rows = [(first, "default"), (first, "0"), (second, "default")]
    adapters = [found.adapter_of(layer.lora_B[key].weight) for layer, key in rows]
    assert [(each.rank, each.alpha, each.scale) for each in adapters] == [(2, 3, 1.5), (4, 6, 3), (2, 3, 1.5)]
    expected = [layer.get_delta_weight(key).norm().item() for layer, key in rows]
    with torch.autocast("cpu"):
        assert change_norms(adapters) == pytest.approx(expected, rel=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize("trainer", ["sd_scripts", "musubi_tuner", "onetrainer", "simpletuner", "ai_toolkit"])
def test_in_the_real_classes(trainer, tmp_path):
    variable = f"STEPFORGE_{trainer.upper()}"
    if not (checkout := os.environ.get(variable)):
        pytest.skip(f"{variable} names no checkout")
    script, output = Path(__file__).with_name("inside_libraries.py").resolve(), tmp_path / "norms.json"
    command = [os.environ.get(f"{variable}_PYTHON", sys.executable), script, trainer, output]
    subprocess.run(command, cwd=checkout, env=os.environ | dict(HF_HUB_OFFLINE="1"), check=True)
    results = json.loads(output.read_text(encoding="utf-8"))
    assert results
    for label, result in results.items():
        assert not isinstance(result, str), result
        assert min(result[0]) > 1e-3 and result[1] == pytest.approx(result[0], rel=1e-5), label
