"""The model: building or loading it, its loss, its samples and its weights."""

import os
import tempfile
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from diffusers import DDIMScheduler, DDPMPipeline, DDPMScheduler, UNet2DModel
from safetensors import SafetensorError
from torch import Tensor

from stepforge.core.sharding import is_dtensor
from stepforge.errors import ConfigError, naming
from stepforge.lab.train.data import DIGIT_CLASSES, DIGIT_SIDE
from stepforge.options.training import TrainSettings
from stepforge.stages.newton_schulz import cpu_multiplies_bf16
from stepforge.utils.files import flush_to_disk, move

_NEW_MODEL_SIDE = 32
_SAMPLE_BATCH = 64


@dataclass
class Diffusion:
    unet: Any
    scheduler: Any
    side: int
    adapter: Any  # peft's wrapper around the UNet, or None

    @property
    def channels(self) -> int:
        return int(self.unet.config.in_channels)

    @property
    def classes(self) -> int:
        return int(self.unet.config.num_class_embeds or 0)

    def trained_weights(self) -> dict[str, Tensor]:
        return {name: param.detach() for name, param in self.unet.named_parameters() if param.requires_grad}

    def loss(self, images: Tensor, labels: Tensor | None, generator: torch.Generator) -> Tensor:
        noise = torch.randn(images.shape, generator=generator)
        times = torch.randint(self.scheduler.config.num_train_timesteps, (len(images),), generator=generator)
        return torch.nn.functional.mse_loss(*self._prediction_and_target(images, labels, noise, times))

    def losses_at(self, images: Tensor, labels: Tensor | None, noise: Tensor, levels: Tensor) -> Tensor:
        """Each image's loss, at a timestep that is given as a share of the schedule."""
        times = (levels * self.scheduler.config.num_train_timesteps).long()
        predicted, target = self._prediction_and_target(images, labels, noise, times)
        return (predicted - target).square().flatten(1).mean(1)

    def _prediction_and_target(
        self, images: Tensor, labels: Tensor | None, noise: Tensor, times: Tensor
    ) -> tuple[Tensor, Tensor]:
        kind = self.scheduler.config.prediction_type
        target = self.scheduler.get_velocity(images, noise, times) if kind == "v_prediction" else noise
        predicted = self._predict(self.scheduler.add_noise(images, noise, times), times, labels)
        return predicted, (images if kind == "sample" else target).to(predicted.device)

    @torch.no_grad()
    def sample(self, count: int, steps: int, generator: torch.Generator) -> Tensor:
        """Images in [-1, 1]. A class-conditional model goes through its classes in turn."""
        sampler = DDIMScheduler.from_config(self.scheduler.config, timestep_spacing="trailing")
        sampler.set_timesteps(min(steps, sampler.config.num_train_timesteps))
        starts = torch.randn(count, self.channels, self.side, self.side, generator=generator)
        all_labels = torch.arange(count) % max(self.classes, 1)
        self.unet.eval()
        finished = []
        for images, labels in zip(starts.split(_SAMPLE_BATCH), all_labels.split(_SAMPLE_BATCH), strict=True):
            for time in sampler.timesteps:
                predicted = self._predict(images, time.expand(len(images)), labels).cpu()
                images = sampler.step(predicted, time, images, use_clipped_model_output=True).prev_sample
            finished.append(images)
        self.unet.train()
        return torch.cat(finished)

    def save(self, folder: Path) -> None:
        """A diffusers pipeline, or a LoRA adapter. The folder must be new, and appears only once it is whole."""
        with (
            naming(folder, "written"),
            tempfile.TemporaryDirectory(dir=folder.parent, prefix=".weights.", suffix=".partial") as staging,
        ):
            staged = Path(staging) / folder.name
            try:
                if self.adapter is not None:
                    self.adapter.save_pretrained(str(staged), save_embedding_layers=False)
                else:
                    DDPMPipeline(unet=self.unet, scheduler=self.scheduler).save_pretrained(staged)
            except SafetensorError as error:
                raise OSError(str(error)) from None
            flush_to_disk(staged)
            move(staged, folder)

    @property
    def _widens(self) -> bool:
        """A CPU without bf16 arithmetic is many times faster on fp32 copies of the weights."""
        weight = next(self.unet.parameters())
        return weight.is_cpu and weight.dtype is torch.bfloat16 and not (cpu_multiplies_bf16() or is_dtensor(weight))

    def _predict(self, images: Tensor, times: Tensor, labels: Tensor | None) -> Tensor:
        device = self.unet.device
        labels = labels.to(device) if self.classes and labels is not None else None
        inputs = {"timestep": times.to(device), "class_labels": labels}
        if self._widens:
            weights = {name: param.float() for name, param in self.unet.named_parameters()}
            output: Tensor = torch.func.functional_call(self.unet, weights, images, inputs).sample
        else:
            output = self.unet(images.to(device, self.unet.dtype), **inputs).sample
        return output.float()


def build(settings: TrainSettings, device: torch.device) -> Diffusion:
    torch.manual_seed(settings.seed)
    unet, scheduler = _load(settings.model) if settings.model else _new(settings)
    size = unet.config.sample_size
    side = settings.resolution or (min(size) if isinstance(size, list | tuple) else size) or _NEW_MODEL_SIDE
    shrink = 2 ** (len(unet.config.block_out_channels) - 1)
    if side % shrink:
        raise ConfigError(f"resolution must be a multiple of {shrink} for this model, not {side}.")
    if settings.data and unet.config.num_class_embeds:
        raise ConfigError(f"{settings.model} needs class labels, which an image folder does not have.")
    adapter = _adapt(unet, settings) if settings.lora_rank else None
    # diffusers' own `to` warns about layers to keep in fp32, though this model has none.
    torch.nn.Module.to(unet, device, torch.bfloat16 if settings.precision == "bf16" else torch.float32)
    return Diffusion(unet.train(), scheduler, side, adapter)


def _new(settings: TrainSettings) -> tuple[Any, Any]:
    digits = settings.data is None
    unet = UNet2DModel(
        sample_size=settings.resolution or (DIGIT_SIDE if digits else _NEW_MODEL_SIDE),
        in_channels=1 if digits else 3,
        out_channels=1 if digits else 3,
        block_out_channels=(32, 64),
        down_block_types=("DownBlock2D", "DownBlock2D"),
        up_block_types=("UpBlock2D", "UpBlock2D"),
        layers_per_block=1,
        norm_num_groups=8,
        attention_head_dim=32,
        num_class_embeds=DIGIT_CLASSES if digits else None,
    )
    return unet, DDPMScheduler(beta_schedule="squaredcos_cap_v2", prediction_type="v_prediction")


def _load(name: str) -> tuple[Any, Any]:
    """Older repositories keep their files at the top, and newer ones in a folder a part."""
    name = os.path.expanduser(name)  # noqa: PTH111 (a hub name must keep its slash)
    errors = []
    for unet_folder, scheduler_folder in (("unet", "scheduler"), (None, None)):
        try:
            config = UNet2DModel.load_config(name, subfolder=unet_folder)
            kind = config.get("_class_name", "UNet2DModel")
            if kind != "UNet2DModel" or config["in_channels"] not in (1, 3):
                raise ConfigError(f"model: {name} is a {kind}. This trainer takes a UNet2DModel that works on pixels.")
            scheduler = DDPMScheduler.from_pretrained(name, subfolder=scheduler_folder)
            return UNet2DModel.from_pretrained(name, subfolder=unet_folder), scheduler
        except ConfigError:
            raise
        except (OSError, ValueError) as error:
            errors.append(str(error).splitlines()[0])
    raise ConfigError(f"model: {name!r} could not be loaded as a diffusers model. {errors[-1]}")


def _adapt(unet: Any, settings: TrainSettings) -> Any:
    """Adds the LoRA layers in place, and freezes the rest."""
    from peft import LoraConfig, get_peft_model

    targets = [target.strip() for target in settings.lora_targets.split(",") if target.strip()]
    layers = [name for name, module in unet.named_modules() if isinstance(module, torch.nn.Linear | torch.nn.Conv2d)]
    settings.lora_layers(layers)  # for its error
    alpha = settings.lora_alpha or settings.lora_rank
    return get_peft_model(unet, LoraConfig(r=settings.lora_rank, lora_alpha=alpha, target_modules=targets))
