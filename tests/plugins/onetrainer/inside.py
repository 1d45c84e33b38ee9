"""Runs in OneTrainer's environment, from its folder: `inside.py ACTION FOLDER`."""

import json
import multiprocessing
import runpy
import string
import sys
from importlib import import_module
from pathlib import Path

sys.path.insert(0, str(Path.cwd()))
FOLDER = Path(sys.argv[-1])


def model():
    """A random Stable Diffusion 1.5 of a few megabytes, and four images."""
    import torch
    from diffusers import AutoencoderKL, DDIMScheduler, StableDiffusionPipeline, UNet2DConditionModel
    from PIL import Image
    from transformers import CLIPTextConfig, CLIPTextModel, CLIPTokenizer

    torch.manual_seed(0)
    words = [
        "<|startoftext|>",
        "<|endoftext|>",
        *(letter + end for letter in string.ascii_lowercase for end in ("", "</w>")),
    ]
    (FOLDER / "words").mkdir()
    (FOLDER / "words/vocab.json").write_text(json.dumps({word: number for number, word in enumerate(words)}))
    (FOLDER / "words/merges.txt").write_text("#version: 0.2\n")
    sizes = dict(hidden_size=32, intermediate_size=32, num_hidden_layers=2, num_attention_heads=2)
    StableDiffusionPipeline(
        AutoencoderKL(
            down_block_types=["DownEncoderBlock2D"] * 4,
            up_block_types=["UpDecoderBlock2D"] * 4,
            block_out_channels=[32] * 4,
        ),
        CLIPTextModel(CLIPTextConfig(vocab_size=len(words), bos_token_id=0, eos_token_id=1, **sizes)),
        CLIPTokenizer.from_pretrained(FOLDER / "words", model_max_length=77),
        UNet2DConditionModel(
            sample_size=8,
            down_block_types=["CrossAttnDownBlock2D", "DownBlock2D"],
            up_block_types=["UpBlock2D", "CrossAttnUpBlock2D"],
            block_out_channels=[32, 32],
            layers_per_block=1,
            cross_attention_dim=32,
        ),
        DDIMScheduler(steps_offset=1, clip_sample=False),
        None,
        None,
        requires_safety_checker=False,
    ).save_pretrained(FOLDER / "model")
    (FOLDER / "images").mkdir()
    for number in range(4):
        Image.effect_noise((64, 64), 40).convert("RGB").save(FOLDER / f"images/{number}.png")
        (FOLDER / f"images/{number}.txt").write_text("noise")


def tables():
    from modules.util.config.TrainConfig import TrainOptimizerConfig
    from modules.util.optimizer_util import OPTIMIZER_DEFAULT_PARAMETERS

    windows = {str(name): window for name, window in OPTIMIZER_DEFAULT_PARAMETERS.items()}
    (FOLDER / "tables.json").write_text(json.dumps([TrainOptimizerConfig.default_values().to_dict(), windows]))


def presets():
    """The optimizer that each shipped preset gives its command line, and its window."""
    from modules.util.config.TrainConfig import TrainConfig
    from modules.util.optimizer_util import change_optimizer

    found = {}
    for path in Path("training_presets").rglob("#?*.json"):
        loaded = TrainConfig.default_values().from_dict(json.loads(path.read_text()), migrate=False)
        window = TrainConfig.default_values().from_dict(loaded.to_dict())
        part = loaded.model_part_configs()[0]
        found[str(path)] = {
            "command line": loaded.optimizer.to_dict(),
            "window": change_optimizer(window).to_dict(),
            "rate": part.learning_rate or loaded.learning_rate,
        }
    (FOLDER / "presets.json").write_text(json.dumps(found))


def version():
    from modules.util.config.TrainConfig import TrainConfig

    return TrainConfig.default_values().config_version


def rank():
    from modules.util import create
    from modules.util.config.TrainConfig import TrainConfig

    config = TrainConfig.default_values().from_dict({"__version": version(), "optimizer": {"optimizer": "SOAP"}})
    assert str(config.optimizer.optimizer) == "SOAP"
    assert hasattr(create.create_optimizer, "__wrapped__")
    assert sys.modules["stepforge_hook"].finders["onetrainer"].plugin.takes_all


def spawn():
    process = multiprocessing.get_context("spawn").Process(target=rank)
    process.start()
    process.join()
    sys.exit(process.exitcode)


def train():
    """Its own script. The bitsandbytes that it pins has no 8-bit step for a CPU, so that is lent one."""
    give_bitsandbytes_a_cpu_step()
    sys.path.insert(0, "scripts")
    sys.argv[1:] = ["--config-path", str(FOLDER)]
    runpy.run_path("scripts/train.py", run_name="__main__")


def give_bitsandbytes_a_cpu_step():
    """The package's own form of its kernel in plain torch operations."""
    import torch
    from bitsandbytes import functional
    from bitsandbytes.backends.default import ops
    from bitsandbytes.backends.triton.kernels_optim import optimizer_update_8bit_blockwise_pytorch

    def step(name, grad, param, *rest):
        rest = (*rest, False)[:16]  # skip_zeros is left out at its default
        optimizer_update_8bit_blockwise_pytorch(param, grad, *rest, optimizer_name=name)

    torch.library.register_kernel("bitsandbytes::optimizer_update_8bit_blockwise", "cpu", step)
    functional.is_on_gpu = lambda _: True
    ops._optimizer_update_32bit = torch.compiler.disable(ops._optimizer_update_32bit.__wrapped__)


if __name__ == "__main__":
    if sys.argv[1] in ("tables", "presets"):
        import_module("modules.util.create")  # some versions can only be imported from here
    globals()[sys.argv[1]]()
