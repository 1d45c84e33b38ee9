"""OneTrainer's own moving of state and of layers, on the simulated device: `inside_memory.py REPORT`."""

import json
import sys
from pathlib import Path
from types import SimpleNamespace

import torch

sys.path[:0] = [str(Path.cwd()), str(Path(__file__).parents[2] / "helpers")]

from modules.util import LayerOffloadConductor, checkpointing_util, create, optimizer_util
from modules.util.config.TrainConfig import TrainConfig
from modules.util.NamedParameterGroup import NamedParameterGroup, NamedParameterGroupCollection

from simulated import simdev
from simulated.streams import Streams
from support import flat, through_file

DEVICE = simdev.install("sim")
torch.sim.get_amp_supported_dtype = lambda: [torch.float16]  # checkpointing asks for it
PLUGIN = sys.modules["stepforge_hook"].finders["onetrainer"].plugin


def set_up(params, backup=None, **settings):
    block = {"optimizer": "ADAMW", "use_stepforge": "on", "stepforge_compile": False, **settings}
    config = TrainConfig.default_values().from_dict({"__version": 11, "optimizer": block, "learning_rate": 0.01})
    config.train_device = "sim:0"
    collection = NamedParameterGroupCollection()
    collection.add_group(NamedParameterGroup("unet", params, None))
    model = SimpleNamespace(train_config=config, optimizer_state_dict=backup, ema_state_dict=None)
    optimizer_util.init_model_parameters(model, collection, DEVICE)
    return model


def resume():
    """The bytes that reach the card as a run with offloaded state is resumed."""
    params = [torch.nn.Parameter(torch.ones(256, 256).to(DEVICE))]
    params[0].grad = torch.ones_like(params[0])
    optimizer = set_up(params, offload_state=True).optimizer
    optimizer.step()
    backup = {**optimizer.state_dict(), "param_group_mapping": ["unet"], "param_group_optimizer_mapping": ["ADAMW"]}
    with simdev.count() as ours:
        resumed = set_up(params, through_file(backup), offload_state=True).optimizer
    with simdev.count() as stock:
        optimizer_util.optimizer_to_device_.__wrapped__(resumed, DEVICE)
    return {"with the plugin": ours["h2d_bytes"], "without": stock["h2d_bytes"]}


def fine_tune(*, streams, mended):
    """Six layers, half of them offloaded, with a fused back pass."""
    torch.manual_seed(0)
    layers = torch.nn.Sequential(*(torch.nn.Linear(16, 16) for _ in range(6)))
    model = set_up(list(layers.parameters()), fused_back_pass=True)
    PLUGIN.fuses, config = mended, model.train_config
    part = SimpleNamespace(offload_fraction=0.5, activation_offloading=False)
    conductor = LayerOffloadConductor.LayerOffloadConductor(layers, config, part)
    for number, layer in enumerate(layers):
        checkpointing_util.create_checkpoint(layer, DEVICE, conductor=conductor, layer_index=number)
    getattr(conductor, "materialize", lambda: conductor.to(DEVICE))()
    card, move = Streams(), LayerOffloadConductor.offload_quantized
    if streams:
        for name, value in dict(
            async_transfer=True, train_stream=card.training, layer_transfer_stream=card.transfers
        ).items():
            setattr(conductor, f"_LayerOffloadConductor__{name}", value)

        def move_as_seen(module, *arguments, **keywords):
            for param in module.parameters(recurse=False):
                card.show_to_transfer(param)
            move(module, *arguments, **keywords)

        LayerOffloadConductor.offload_quantized = move_as_seen

    def step(param):
        card.queue_write(param)
        model.optimizer.step_parameter(param, model.optimizer.param_groups[0], 0)
        param.grad = None

    for param in layers.parameters():
        param.register_post_accumulate_grad_hook(step)
    for _ in range(3):
        layers(torch.randn(4, 16).to(DEVICE)).square().mean().backward()
        model.optimizer.zero_grad()
    LayerOffloadConductor.offload_quantized = move
    return flat(layers.parameters())


assert hasattr(create.create_optimizer, "__wrapped__")
in_order = fine_tune(streams=False, mended=False)
lost = {str(mended): (fine_tune(streams=True, mended=mended) != in_order).sum().item() for mended in (False, True)}
Path(sys.argv[1]).write_text(json.dumps({"uploaded": resume(), "wrong weights": lost}))
