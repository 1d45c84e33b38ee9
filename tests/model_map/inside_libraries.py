"""Runs in a trainer's checkout and environment, and prints what its adapters measure and what the map says."""

import json
import sys
import traceback
from functools import partial
from importlib import import_module
from importlib.metadata import version
from pathlib import Path

import torch
from torch import nn

sys.path[:0] = [".", "src", str(Path(__file__).parents[1] / "helpers")]

from adapters import conv, hooked, linear, measured_and_mapped  # noqa: E402
from stepforge.model_map import map_of  # noqa: E402

LAYERS = dict(linear=linear, conv=conv, conv1=partial(conv, 1))


def on(layers, label, make):
    for kind in layers.split():
        yield f"{label} {kind}", LAYERS[kind], hooked(lambda layer: make(layer).eval())


def kohya(module, name="LoRAModule", alpha=3, **settings):
    return lambda layer: getattr(import_module(module), name)("name", layer, 1.0, 2, alpha, **settings)


def scaled_fp8(utilities, shape):
    """As the scripts' `--fp8_scaled` leaves a layer, with a scale for the tensor, each row or each block."""
    layer = linear().requires_grad_(False)
    layer.weight.data = (layer.weight * 64).to(torch.float8_e4m3fn)
    layer.register_buffer("scale_weight", torch.rand(shape) / 64)
    layer.forward = import_module(utilities).fp8_linear_forward_patch.__get__(layer)
    return layer


def kohyas_common(lora, utilities):
    yield from on("linear conv conv1", "lora", kohya(lora))
    for shape in [(1,), (36, 1), (36, 3, 1)]:
        yield f"scaled fp8 {shape}", partial(scaled_fp8, utilities, shape), hooked(kohya(lora))


def sd_scripts():
    yield from kohyas_common("networks.lora", "library.fp8_optimization_utils")
    yield from on("linear conv", "lora_fa", kohya("networks.lora_fa"))
    yield from on("linear", "split", kohya("networks.lora_flux", split_dims=[12, 8, 16]))
    yield from on("linear conv", "dylora", kohya("networks.dylora", "DyLoRAModule", unit=2))
    for alpha in (1e-2, 1):
        yield from on("linear conv", f"oft {alpha}", kohya("networks.oft", "OFTModule", alpha))
    yield from on("linear", "split oft", kohya("networks.oft_flux", "OFTModule", 0.02, split_dims=[12, 24]))


def musubi_tuner():
    yield from kohyas_common("musubi_tuner.networks.lora", "musubi_tuner.modules.fp8_optimization_utils")
    yield from on("linear", "split", kohya("musubi_tuner.networks.lora", split_dims=[12, 24]))
    yield from on("linear", "loha", kohya("musubi_tuner.networks.loha", "LoHaModule"))
    yield from on("linear", "lokr", kohya("musubi_tuner.networks.lokr", "LoKrModule"))


def peft():
    """An earlier release than the one in the development environment."""
    library = import_module("peft")
    configs = dict(
        dora=library.LoraConfig(r=2, lora_alpha=3, use_dora=True, target_modules=["0"]),
        oft=library.OFTConfig(r=0, oft_block_size=4, target_modules=["0"]),
    )

    def attach(config, layer):
        model = library.inject_adapter_in_model(config, nn.Sequential(layer))
        return model, list(model.parameters())

    yield from ((f"peft {name}", linear, partial(attach, config)) for name, config in configs.items())


def lycoris():
    is_old = version("lycoris_lora").startswith("1.")
    variants = [{}, {"use_cp" if is_old else "use_tucker": True}]
    newer = [dict(rs_lora=True), dict(use_scalar=True), dict(weight_decompose=True), dict(bypass_mode=True)]
    variants += [] if is_old else [*newer, dict(weight_decompose=True, wd_on_out=False, use_tucker=True)]
    for name in ("LoConModule", "LohaModule", "LokrModule"):
        for settings in variants + [dict(decompose_both=True, factor=6)] * (name == "LokrModule"):
            make = kohya(f"lycoris.modules.{name.removesuffix('Module').lower()}", name, **settings)
            yield from on("linear conv", f"{name} {settings}", make)
    for settings in [] if is_old else [{}, dict(constraint=0.01), dict(rescaled=True)]:
        yield from on("linear conv", f"oft {settings}", kohya("lycoris.modules.diag_oft", "DiagOFTModule", **settings))


def quanto_layer():
    quanto, model = import_module("optimum.quanto"), nn.Sequential(linear())
    quanto.quantize(model, weights=quanto.qint8)
    quanto.freeze(model)
    return model[0]


def torchao_layer():
    library, model = import_module("torchao.quantization"), nn.Sequential(linear())
    library.quantize_(model, library.Int8WeightOnlyConfig())
    return model[0]


def simpletuner():
    yield from lycoris()
    for layer in (quanto_layer, torchao_layer):
        yield layer.__name__, layer, hooked(kohya("lycoris.modules.locon", "LoConModule", bypass_mode=True))


class Network:
    """What ai-toolkit's adapters ask of their network."""

    network_type, is_lorm, is_active, is_merged_in, _multiplier = "lora", False, True, False, 1.0
    torch_multiplier = torch.ones(1)


def ai_toolkit():
    yield from lycoris()
    lora = kohya("toolkit.lora_special", network=NETWORK)
    yield from on("linear conv", "lora", lora)
    yield from on("linear conv", "full rank", kohya("toolkit.lora_special", network=FULL_RANK))
    yield from on("linear", "dora", kohya("toolkit.models.DoRA", "DoRAModule", network=NETWORK))
    yield from on("linear conv", "lokr", kohya("toolkit.models.lokr", "LokrModule", network=NETWORK))
    yield from on("linear conv", "locon", kohya("toolkit.lycoris_special", "LoConSpecialModule", network=NETWORK))
    yield from ((layer.__name__, layer, hooked(lora)) for layer in (quanto_layer, torchao_layer))
    yield from peft()


NETWORK, FULL_RANK = Network(), Network()
FULL_RANK.network_type = "fullrank"


def onetrainers_layer(name, *arguments, svd=False):
    kind = getattr(import_module(f"modules.module.quantized.{name}"), name)
    if svd:
        kind = partial(
            import_module("modules.module.quantized.LinearSVD").make_svd_linear(kind), 4, torch.float, None, 8
        )
    layer = kind(*arguments, 64, 36).requires_grad_(False)
    layer.compute_dtype = torch.float32
    layer.quantize(torch.device("cpu"))
    if name == "LinearW8A8":  # its own pass needs a card for more than a few rows
        whole = layer.forward
        layer.forward = lambda x: torch.cat([whole(rows) for rows in x.split(8)])
    return layer


def gguf_layer():
    gguf, utilities = import_module("gguf"), import_module("diffusers.quantizers.gguf.utils")
    kind, layer = gguf.GGMLQuantizationType.Q8_0, utilities.GGUFLinear(64, 36, compute_dtype=torch.float32)
    packed = torch.from_numpy(gguf.quantize(layer.weight.detach().numpy(), kind))
    layer.weight = utilities.GGUFParameter(packed, quant_type=kind)
    return layer


def onetrainer():
    module, cpu = import_module("modules.module.LoRAModule"), torch.device("cpu")
    lokr = dict(decompose_both=False, decompose_factor=-1, use_tucker=False, weight_decompose=False)
    lokr |= dict(dora_on_output=True, full_matrix=False, train_device=cpu)
    kinds = [(module.LoRAModule, (2, 3.0), {}), (module.LoHaModule, (2, 3.0), {})]
    kinds += [(module.DoRAModule, (2, 3.0), dict(train_device=cpu, decompose_output_axis=axis)) for axis in (0, 1)]
    kinds += [(module.OFTModule, (4, *flags), {}) for flags in [(False, False), (True, False), (False, True)]]
    for change in ["", "decompose_both", "use_tucker", "weight_decompose", "full_matrix"]:
        kinds.append((module.LoKrModule, (2, 3.0), lokr | ({change: True} if change else {})))
    for number, (kind, arguments, settings) in enumerate(kinds):
        label = f"{number} {kind.__name__}"
        yield from on("linear conv", label, lambda layer, k=kind, a=arguments, s=settings: k("unet.q", layer, *a, **s))
        yield f"{label} fused", Fused, partial(Fused.attach, kind, arguments, settings)
    quantised = dict(
        fp8=partial(onetrainers_layer, "LinearFp8"),
        nf4=partial(onetrainers_layer, "LinearNf4"),
        int8=partial(onetrainers_layer, "LinearW8A8", torch.int8),
        svd=partial(onetrainers_layer, "LinearFp8", svd=True),
        gguf=gguf_layer,
    )
    for name, layer in quantised.items():
        yield name, layer, hooked(lambda layer: module.LoRAModule("unet.q", layer, 2, 3.0))
        yield f"{name} dora", layer, hooked(lambda layer: module.DoRAModule("unet.q", layer, 2, 3.0, train_device=cpu))
    embedding = import_module("modules.model.BaseModel").BaseModelEmbedding("id", "<cat>", torch.ones(2, 8), False)
    found = map_of([embedding.vector])
    assert (found.role_of(embedding.vector), found.name_of(embedding.vector)) == ("embedding", "<cat>")


class Fused(nn.ModuleList):
    in_features = 24

    def __init__(self):
        super().__init__([nn.Linear(24, 12) for _ in range(3)])

    def forward(self, x):
        return torch.cat([leaf(x) for leaf in self], -1)

    @staticmethod
    def attach(kind, arguments, settings, leaves):
        group = import_module("modules.module.FusedModule").FusedModuleGroup(
            "qkv", [*leaves], kind, arguments, settings
        )
        group.hook_to_module()
        return leaves, list(group.parameters())


if __name__ == "__main__":
    results = {}
    for label, make_layer, attach in globals()[sys.argv[1]]():
        torch.manual_seed(0)
        try:
            results[label] = measured_and_mapped(make_layer(), attach)
        except Exception:
            results[label] = traceback.format_exc()
    Path(sys.argv[2]).write_text(json.dumps(results), encoding="utf-8")
