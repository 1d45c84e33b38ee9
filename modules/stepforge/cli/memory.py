"""`stepforge memory`."""

import argparse
import math
from typing import TYPE_CHECKING, Any

from stepforge.cli.configs import read_configs
from stepforge.errors import ConfigError
from stepforge.notices import note
from stepforge.utils.files import user_path
from stepforge.utils.tables import amount, table

if TYPE_CHECKING:
    from stepforge.factory.memory import Footprint
    from stepforge.sizing.job import Job

_GB = 2**30
_RESERVE = 2.0


def add_commands(commands: Any) -> None:
    parser = commands.add_parser(
        "memory",
        help="tell what weights, gradients and optimizer state will take",
        description="Example: stepforge memory flux1-dev.safetensors lora-adamw lora-8bit lora_rank=16 --card 24. "
        "Without lora_rank it is a full fine-tune. precision, lora_targets and accumulation also count.",
    )
    parser.add_argument("model", metavar="MODEL", help="a safetensors file, or a diffusers folder")
    parser.add_argument(
        "words", nargs="+", metavar="CONFIG|key=value", help="presets, files or optimizers, and overrides as in compare"
    )
    parser.add_argument("--card", type=float, metavar="GB", help="name the smallest change that fits this much VRAM")
    parser.add_argument(
        "--reserve", type=float, metavar="GB", help=f"how much of it to leave for activations (default: {_RESERVE:g})"
    )
    parser.add_argument("--train", metavar="PARTS", help="such as unet,text_encoder (default: the denoiser)")
    parser.add_argument(
        "--frozen-bits",
        type=int,
        choices=(4, 8, 16, 32),
        help="the size of the weights under a LoRA (default: as stored)",
    )
    parser.set_defaults(run=_memory)


def _memory(arguments: argparse.Namespace) -> None:
    presets, _ = read_configs(arguments.words)
    if not presets:
        raise ConfigError("Name a config after the model, such as lora-adamw or full-bf16.")
    if arguments.frozen_bits and not any(preset.train_settings.lora_rank for preset in presets.values()):
        raise ConfigError("--frozen-bits is for the weights under a LoRA. Give lora_rank=16, or another rank.")
    reserve = _reserve(arguments)

    from stepforge.sizing.headers import read_model
    from stepforge.sizing.job import Job, chosen_parts, tensors_of

    parts = read_model(user_path(arguments.model))
    trained = chosen_parts(parts, [name.strip() for name in (arguments.train or "").split(",") if name.strip()])
    tensors = tensors_of(parts, trained)
    jobs = {name: Job(tensors, preset, arguments.frozen_bits) for name, preset in presets.items()}
    sizes = {name: job.footprint() for name, job in jobs.items()}
    weights = sum(each.size for each in tensors.values())
    print(f"{' and '.join(trained)}: {weights:,} weights in {len(tensors):,} tensors.\n")
    print(table([_row(name, job, sizes[name]) for name, job in jobs.items()]))
    print("\nActivations are not counted, and may take several GB. Nor is a step's working memory, or CUDA's own.")
    others = {name: sum(each.size * each.bits // 8 for each in part.values()) for name, part in parts.items()}
    if left_out := [f"{name} ({amount(size)})" for name, size in others.items() if name not in trained]:
        print(f"These parts are not counted either, as trainers can cache their outputs: {', '.join(left_out)}.")
    if arguments.card is not None:
        print(f"\nOn a card of {arguments.card:g} GB, with {reserve:g} GB left for activations:")
        for name, job in jobs.items():
            print(f"  {name} {_verdict(job, sizes[name], int((arguments.card - reserve) * _GB))}")
    if not any("lora_rank" in preset.training for preset in presets.values()):
        note("These figures are for a full fine-tune. For a LoRA, add lora_rank=16, or your own rank.")
    if any(job.rank and "lora_targets" not in job.preset.training for job in jobs.values()):
        note("The LoRA is taken to adapt every linear layer in the model's blocks. lora_targets=... names others.")


def _reserve(arguments: argparse.Namespace) -> float:
    reserve: float = _RESERVE if arguments.reserve is None else arguments.reserve
    if arguments.card is None and arguments.reserve is not None:
        raise ConfigError("--reserve goes with --card.")
    if arguments.card is not None and not 0 <= reserve < arguments.card < 2**20:
        raise ConfigError(f"--card must be a size in GB above --reserve, which is {reserve:g} and at least 0.")
    return reserve


def _row(name: str, job: "Job", size: "Footprint") -> dict[str, str | None]:
    kind = f"rank-{job.rank} LoRA on {len(job.trained) // 2:,} layers" if job.rank else "full"
    return {
        "config": name,
        "training": f"{kind}, {job.precision}",
        "trained weights": f"{sum(map(math.prod, job.trained.values())):,}",
        "weights": amount(size.weights),
        "gradients": amount(size.gradients),
        "state": "not known" if size.state is None else amount(size.state + size.buffers),
        "total": "not known" if size.on_card is None else amount(size.on_card),
        "in RAM": amount(size.offloaded) if size.offloaded else None,
    }


def _verdict(job: "Job", size: "Footprint", room: int) -> str:
    from stepforge.sizing.fitting import smallest_change

    if size.on_card is None:
        return "is built by another library, so the size of its state is not known."
    if size.on_card <= room:
        return f"fits, with another {amount(room - size.on_card)} to spare."
    over = f"is {amount(size.on_card - room)} over."
    if (found := smallest_change(job, room)) is None:
        return f"{over} No setting makes it fit. The trainer would have to offload layers or swap blocks."
    changes, after = found
    words = " ".join(word for change in changes for word in change.words)
    return f"{over} It takes {amount(after.on_card or 0)} with: {words}\n    {' '.join(each.price for each in changes)}"
