"""The built-in trainer's settings. They sit beside `optimizer` in a preset, so presets must know them too."""

from collections.abc import Sequence
from dataclasses import dataclass

from stepforge.errors import ConfigError, Problem
from stepforge.options.option import AT_LEAST_ONE, NON_NEGATIVE, POSITIVE, Range, declared, option


@dataclass(frozen=True, kw_only=True)
class TrainSettings:
    """The settings of one run of the built-in trainer."""

    model: str | None = option(
        "Model",
        "A diffusers UNet2DModel: a hub name or a folder. null is a small new UNet.",
        default=None,
        optional=True,
    )
    data: str | None = option(
        "Images", "A folder of images. null is scikit-learn's digits.", default=None, optional=True
    )
    resolution: int | None = option(
        "Resolution", "The images' side. null is the model's own.", AT_LEAST_ONE, default=None, optional=True
    )
    lora_rank: int = option("LoRA rank", "The rank of the LoRA. 0 trains the whole model.", NON_NEGATIVE, default=0)
    lora_alpha: float | None = option(
        "LoRA alpha",
        "Scales the LoRA by alpha / rank. null is the rank.",
        POSITIVE,
        default=None,
        optional=True,
        needs="lora_rank",
    )
    lora_targets: str = option(
        "LoRA layers",
        "Comma-separated endings of the adapted layers' names.",
        default="to_q,to_k,to_v,to_out.0,conv1,conv2",
        needs="lora_rank",
    )
    steps: int = option("Steps", "Optimizer steps in the whole run.", AT_LEAST_ONE, default=2400)
    batch_size: int = option("Batch size", "Images in one forward pass.", AT_LEAST_ONE, default=32)
    accumulation: int = option("Accumulation", "Forward passes in one step.", AT_LEAST_ONE, default=1)
    warmup_steps: int | None = option(
        "Warm-up", "Steps over which the rate rises. null is 5% of the run.", NON_NEGATIVE, default=None, optional=True
    )
    schedule: str = option(
        "Schedule", "How the rate falls after the warm-up.", default="cosine", choices=("constant", "linear", "cosine")
    )
    max_grad_norm: float | None = option(
        "Gradient clipping",
        "The most that all gradients' norm may be. 0 is off. null is 1, or off with fused_back_pass or clip_grad_norm.",
        NON_NEGATIVE,
        default=None,
        optional=True,
    )
    precision: str = option("Precision", "The weights' type.", default="fp32", choices=("fp32", "bf16"))
    device: str = option("Device", "auto, cpu, cuda, cuda:1 and so on.", default="auto")
    seed: int = option("Seed", "Decides the first weights, the batches and the noise.", Range(0, 2**32), default=0)
    output_dir: str = option("Output folder", "Each run gets a new folder in here.", default="runs")
    save_every: int = option(
        "Save interval", "Steps between checkpoints. 0 saves at the end.", NON_NEGATIVE, default=500
    )
    samples: int | None = option(
        "Samples",
        "Images in the final grid. null is 50, or 16 for a pretrained model.",
        NON_NEGATIVE,
        default=None,
        optional=True,
    )
    sample_steps: int = option("Sampling steps", "Denoising steps a sample.", Range(1, 1001), default=40)

    def lora_layers(self, names: Sequence[str]) -> list[str]:
        """The layers that `lora_targets` picks, from the `names` of a model's linear and convolutional layers."""
        picked = []
        for target in [target.strip() for target in self.lora_targets.split(",") if target.strip()] or [""]:
            if not (found := [name for name in names if name == target or name.endswith(f".{target}")]):
                endings = sorted({name.rpartition(".")[2] for name in names if not name[-1:].isdigit()})
                message = f"lora_targets: no layer's name ends in {target!r}."
                raise ConfigError(Problem("lora_targets", message, f"Endings: {', '.join(endings)}."))
            picked += found
        return picked


TRAIN_OPTIONS = declared(TrainSettings, "Training")
