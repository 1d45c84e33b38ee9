"""A trainer that runs another library's class is sized by what that class really keeps."""

from pathlib import Path
from pkgutil import resolve_name

import pytest
import torch

from headers import write_header
from stepforge.factory.memory import state_bytes
from stepforge.jobs.job import Job, Part, Source
from stepforge.jobs.layers import every_layer
from stepforge.presets import read_preset
from stepforge.sizing.memory import memory_of

SHAPES = [(320, 160), (16, 320), (320, 16), (32, 32, 3, 3), (320,)]
CLASSES = [
    *(f"bitsandbytes.optim.{name}{bits}" for name in ("AdamW", "Lion", "AdEMAMix") for bits in ("", "8bit")),
    *(f"pytorch_optimizer.{name}" for name in ("CAME", "SOAP", "MARS", "AdEMAMix", "Lion", "Prodigy")),
    *(f"schedulefree.{name}ScheduleFree" for name in ("AdamW", "RAdam", "SGD")),
    *(f"adv_optm.{name}_adv" for name in ("AdamW", "Prodigy", "Lion", "Adopt")),
    "torch.optim.AdamW",
    "lion_pytorch.Lion",
    "prodigyopt.Prodigy",
    "prodigyopt.Prodigy slice_p=11",
    "prodigyplus.ProdigyPlusScheduleFree",
    "transformers.Adafactor relative_step=False",
    "transformers.Adafactor relative_step=False beta1=0.9",
]


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(("dtype", "name"), [(torch.float32, "fp32"), (torch.bfloat16, "bf16")])
@pytest.mark.parametrize("call", CLASSES)
def test_the_state_is_within_one_percent(call, dtype, name, tmp_path):
    path, *arguments = call.split()
    config, model = Path(tmp_path, "config.toml"), Path(tmp_path, "model.safetensors")
    config.write_text(f'optimizer_type = "{path}"\nlearning_rate = 1.0\noptimizer_args = {arguments}\n')
    write_header(model, {f"{number}.weight": shape for number, shape in enumerate(SHAPES)})
    reading = read_preset(config).origin
    part = Part("unet", Source("", str(model)), name, trains=every_layer)
    said = memory_of(Job("", [part], reading.config, state_type=reading.state_type)).footprint.state

    params = [torch.nn.Parameter(torch.randn(shape, dtype=dtype)) for shape in SHAPES]
    optimizer = resolve_name(path)(params, lr=1.0, **eval(f"dict({', '.join(arguments)})"))
    getattr(optimizer, "train", lambda: None)()
    for param in params:
        param.grad = torch.randn_like(param)
    optimizer.step()
    assert said == pytest.approx(state_bytes(optimizer), rel=0.01)
