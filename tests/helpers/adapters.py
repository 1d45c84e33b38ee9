"""Stand-ins for other libraries' adapters, and a measure of any adapter that uses only its layer's forward pass."""

import math

import torch
from torch import nn

import stepforge
from stepforge.model_map import change_norms, map_of


def linear():
    return nn.Linear(24, 36)


def conv(size=3):
    return nn.Conv2d(24, 36, size)


@torch.no_grad()
def matrix_of(run, layer):
    """The weight that `run` behaves as. A convolution gets patches of its kernel's size."""
    if isinstance(layer, nn.Embedding):
        return run(torch.arange(layer.num_embeddings))
    shape = (layer.in_channels, *layer.kernel_size) if hasattr(layer, "kernel_size") else (layer.in_features,)
    basis = torch.eye(math.prod(shape)).view(-1, *shape)
    return (run(basis).float() - run(basis * 0).float()).flatten(1)


def train_a_little(params, size=0.2):
    generator = torch.Generator().manual_seed(1)
    for param in params:
        param.data += size * torch.randn(param.shape, generator=generator)


def measured_and_mapped(layer, attach):
    """`attach` adapts the layer, and gives what to call and the adapter's parameters."""
    before = matrix_of(layer, layer)
    run, params = attach(layer)
    params = [param for param in params if param.requires_grad]
    train_a_little(params)
    model, generator, values = map_of(params), torch.get_rng_state(), [param.detach().clone() for param in params]
    (adapter,) = {model.adapter_of(param) for param in params}
    change = adapter.change_norm()
    mapped = [adapter.base_norm(), None if change is None else change.item(), *change_norms([adapter])]
    assert change is None or (change.shape, change.dtype, change.requires_grad) == ((), torch.float32, False)
    assert torch.equal(generator, torch.get_rng_state()) and all(map(torch.equal, params, values))
    assert set(map(id, adapter.tensors)) >= set(map(id, params))
    return [before.norm().item(), *[(matrix_of(run, layer) - before).norm().item()] * 2], mapped


def hooked(make):
    """An `attach` for a class that replaces its layer's `forward`."""

    def attach(layer):
        adapter = make(layer.requires_grad_(False))
        (getattr(adapter, "apply_to", None) or adapter.hook_to_module)()
        return layer, list(adapter.parameters())

    return attach


class KohyaLora(nn.Module):
    """It knows its layer only through the `forward` that it has replaced."""

    def __init__(self, layer, alpha=1.0, multiplier=1.0, split_dims=None):
        super().__init__()
        self.lora_dim, self.scale, self.multiplier, self.split_dims = 4, alpha / 4, multiplier, split_dims
        downs = [nn.Linear(layer.in_features, 4, bias=False) for _ in split_dims or [0]]
        ups = [nn.Linear(4, size, bias=False) for size in split_dims or [layer.out_features]]
        self.lora_down, self.lora_up = (nn.ModuleList(downs), nn.ModuleList(ups)) if split_dims else (*downs, *ups)
        self.org_forward, self.pairs = layer.forward, list(zip(downs, ups, strict=True))
        self.apply_to = lambda: setattr(layer, "forward", self.forward)

    def forward(self, x):
        return self.org_forward(x) + self.multiplier * self.scale * torch.cat([b(a(x)) for a, b in self.pairs], -1)


class OneTrainerDora(nn.Module):
    """It belongs to no model, and its magnitudes run along the inputs."""

    def __init__(self, layer, prefix="unet.to_q"):
        super().__init__()
        self.prefix, self._orig_module, self.rank = f"{prefix}.", [layer], 4
        self.register_buffer("alpha", torch.tensor(2.0))
        self.lora_down = nn.Linear(layer.in_features, 4, bias=False)
        self.lora_up = nn.Linear(4, layer.out_features, bias=False)
        self.dora_scale = nn.Parameter(layer.weight.detach().norm(dim=0, keepdim=True))

    def hook_to_module(self):
        self._orig_module[0].forward = self.forward

    def forward(self, x):
        weight = self._orig_module[0].weight + self.alpha / self.rank * self.lora_up.weight @ self.lora_down.weight
        return x @ (self.dora_scale * nn.functional.normalize(weight, dim=0)).T


class Lycoris(nn.Module):
    """A LoKr with a learnt scalar, an OFT of the outputs, or a method that stepforge does not know."""

    def __init__(self, layer, method="lokr"):
        super().__init__()
        self.org_module, self.method, self.scale, self.constraint = [layer], method, 0.5, 0.7
        outputs, inputs = layer.weight.shape
        shapes = dict(
            lokr=dict(lokr_w1=(2, 2), lokr_w2=(outputs // 2, inputs // 2), scalar=()),
            oft=dict(oft_blocks=(2, outputs // 2, outputs // 2)),
            unknown=dict(difference=(outputs, inputs)),
        )
        for name, shape in shapes[method].items():
            setattr(self, name, nn.Parameter(torch.zeros(shape)))

    def apply_to(self):
        self.org_module[0].forward = self.forward

    def forward(self, x):
        weight = self.org_module[0].weight
        if self.method == "lokr":
            return x @ (weight + self.scale * self.scalar * torch.kron(self.lokr_w1, self.lokr_w2)).T
        skew = self.oft_blocks - self.oft_blocks.mT
        skew = torch.block_diag(*skew) * min(1, self.constraint / skew.norm())
        identity = torch.eye(len(skew))
        return x @ weight.T @ (identity + skew) @ (identity - skew).inverse()


def lycoris_network(model, names, method="lokr"):
    network = nn.Module()
    for name in names:
        network.add_module(f"lycoris_{name.replace('.', '_')}", Lycoris(model.get_submodule(name), method))
    return network


def muon_run(kind, **more):
    """A run whose split release 0.1 got wrong, as (its parameters, its optimizer, its scheduler, what must stay alive).

    "ends" had its first and last adapters on AdamW. "head" had the adapter of its output layer on Muon.
    """
    torch.manual_seed(0)
    model = nn.ModuleDict(dict(stem=nn.Linear(4, 4), blocks=nn.ModuleList(nn.Linear(4, 6) for _ in range(3))))
    model["final_layer"] = nn.ModuleDict(dict(linear=nn.Linear(4, 6)))
    if "ends" in kind:
        network = lycoris_network(model, [f"blocks.{number}" for number in range(3)], "oft")
    else:
        layers = dict(lora_unet_blocks_1=model.blocks[1], lora_unet_final_layer_linear=model.final_layer.linear)
        network = nn.ModuleDict({name: KohyaLora(layer) for name, layer in layers.items()})
    settings = dict(compile=False, muon_adam_lr=1e-3, weight_decay=0.1, **more)
    if "trainer" in kind:
        optimizer = stepforge.Optimizer(network.parameters(), 1e-2, optimizer="MUON_ADV", **settings)
    else:
        config = stepforge.OptimizerConfig("MUON_ADV", learning_rate=1e-2, **settings)
        optimizer = stepforge.create_optimizer(network, config)
    scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: 0.8**step)
    return list(network.parameters()), optimizer, scheduler, (model, network)


def take_steps(params, optimizer, scheduler, steps):
    for step in steps:
        for number, param in enumerate(params):
            param.grad = torch.arange(param.numel()).view_as(param).square().add(3 * step + number).sin()
        optimizer.step()
        scheduler.step()
    return [param.detach().clone() for param in params]
