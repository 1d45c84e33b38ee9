"""`stepforge memory`."""

import argparse
import math
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple

from stepforge.cli.cards import add_card_arguments, card_of
from stepforge.cli.configs import read_configs
from stepforge.errors import ConfigError, naming
from stepforge.notices import note
from stepforge.options.best import BEST_DEFAULTS
from stepforge.presets import Preset
from stepforge.trainer_files.documents import read_document
from stepforge.utils.tables import amount, printable, table

if TYPE_CHECKING:
    from stepforge.jobs.job import Job
    from stepforge.sizing.cards import Card
    from stepforge.sizing.memory import Memory


class _Sized(NamedTuple):
    memory: "Memory"
    cure: "Callable[[Card], str]"


def add_commands(commands: Any) -> None:
    parser = commands.add_parser(
        "memory",
        help="tell what weights, gradients and optimizer state will take",
        description="Example: stepforge memory flux1-dev.safetensors lora-adamw lora-8bit lora_rank=16 --card 24. "
        "A preset without lora_rank is a full fine-tune, and precision, lora_targets and accumulation also count. "
        "A trainer's config is sized as that trainer would run it on MODEL.",
    )
    parser.add_argument("model", metavar="MODEL", help="a model's file, a diffusers folder, or a name on the Hub")
    parser.add_argument(
        "words", nargs="+", metavar="CONFIG|key=value", help="presets, files or optimizers, and overrides as in compare"
    )
    add_card_arguments(parser, "name the smallest change that fits this much VRAM")
    parser.add_argument("--train", metavar="PARTS", help="such as unet,text_encoder (default: the denoiser)")
    parser.add_argument(
        "--frozen-bits",
        type=int,
        choices=(4, 8, 16, 32),
        help="the size of the weights under a LoRA (default: as stored)",
    )
    parser.set_defaults(run=_memory)


def _memory(arguments: argparse.Namespace) -> None:
    presets, _ = read_configs(arguments.words, takes_jobs=True)
    if not presets:
        raise ConfigError("Name a config after the model, such as lora-adamw or full-bf16.")
    card = card_of(arguments)
    parts = [name.strip() for name in (arguments.train or "").split(",") if name.strip()]
    results = {name: _size(preset, arguments.model, parts, arguments.frozen_bits) for name, preset in presets.items()}
    sized = {name: each for name, each in results.items() if isinstance(each, _Sized)}
    for name in (name for name in results if name not in sized):
        print(printable(f"{name} gets no figures. {results[name]}"))
    if not sized:
        return
    memories = [each.memory for each in sized.values()]
    if arguments.frozen_bits and not any(each.added for memory in memories for each in memory.contents):
        raise ConfigError("--frozen-bits is for the weights under a LoRA. Give lora_rank=16, or another rank.")
    counted = {each.part.name: each.own for memory in memories for each in memory.contents}
    own = [weight for weights in counted.values() for weight in weights]
    print(f"{', '.join(counted)}: {sum(math.prod(each.shape) for each in own):,} weights in {len(own):,} tensors.\n")
    print(table([_row(name, each.memory) for name, each in sized.items()]))
    print("\nActivations are not counted, and may take several GB. Nor is a step's working memory, or CUDA's own.")
    plain = [preset for preset in presets.values() if not preset.origin]
    if plain and (left_out := _other_parts(arguments.model, {"model", *counted})):
        print(f"These parts are not counted either, as trainers can cache their outputs: {left_out}.")
    if absent := dict.fromkeys(name for memory in memories for name in memory.absent):
        print(f"The trainer also keeps these on the card, but the model lacks them, so add them: {', '.join(absent)}.")
    if card is not None:
        print(f"\nOn a card of {card.size:g} GB:")
        for name, (memory, cure) in sized.items():
            words = cure(card).replace("\n", "\n    ") if card.fits(memory.footprint) is False else ""
            print(f"  {printable(name)} {card.verdict(memory.footprint)} {words}".rstrip())
    if plain and not any("lora_rank" in preset.training for preset in plain):
        note("A preset's figures are for a full fine-tune. For a LoRA, add lora_rank=16, or your own rank.")
    if any(preset.train_settings.lora_rank and "lora_targets" not in preset.training for preset in plain):
        note("A preset's LoRA is taken to adapt the usual layers of the model's blocks. lora_targets=... names others.")


def _size(preset: Preset, model: str, parts: list[str], frozen_bits: int | None) -> _Sized | str:
    """A text says why a trainer's job on this model is not known."""
    from stepforge.jobs.sources import read_header
    from stepforge.preflight.describing import about_model
    from stepforge.preflight.draft import Draft
    from stepforge.preflight.verdict import cure_memory
    from stepforge.sizing.presets import PresetRun

    run = PresetRun(preset, model, parts, frozen_bits)
    if not (preset.origin and preset.as_read):
        return _Sized(run.memory(), run.cure)
    with naming(path := preset.as_read[0]):
        draft = Draft(read_document(path), model, partial(_as_told, preset, frozen_bits))
    if parts or (draft.job.unknown and "lora_rank" in preset.training):
        note(f"Only the optimizer is taken from {path.name}. The command line describes the rest of the job.")
        return _Sized(run.memory(), run.cure)
    if not isinstance(draft.memory, Exception):
        return _Sized(draft.memory, lambda card: cure_memory(draft, card)[1])
    read_header(draft.job.parts[0].source, draft.job.lookup)  # a model that cannot be read is the first cause
    if lines := about_model(draft.job):
        return (
            f"{draft.memory} {lines[0]} To size its optimizer on a plain job, add lora_rank=16, or 0 for a fine-tune."
        )
    raise draft.memory


def _as_told(preset: Preset, frozen_bits: int | None, job: "Job") -> "Job":
    """A trainer's job, after the words of the command line."""
    from stepforge.jobs.built_in import with_training

    job = with_training(job, preset.training, frozen_bits)
    changed = preset.overridden - preset.training.keys()
    state_type = None if changed - BEST_DEFAULTS.keys() else job.state_type  # those leave the trainer its own class
    return replace(job, optimizer=preset.optimizer, state_type=state_type) if changed else job


def _other_parts(model: str, counted: set[str]) -> str:
    from stepforge.jobs.sources import local_parts

    sizes = {name: read() for name, read in local_parts(model).items() if name not in counted}
    return ", ".join(f"{name} ({amount(sum(each.nbytes for each in part.values()))})" for name, part in sizes.items())


def _row(name: str, memory: "Memory") -> dict[str, str | None]:
    from stepforge.preflight.describing import method_of

    size = memory.footprint
    return {
        "config": name,
        "training": "; ".join(dict.fromkeys(method_of(each) for each in memory.contents if each.trained)),
        "trained weights": f"{sum(math.prod(each.shape) for each in memory.trained):,}",
        "weights": amount(size.weights),
        "gradients": amount(size.gradients),
        "state": "not known" if size.state is None else amount(size.state + size.buffers),
        "EMA": amount(size.average) if size.average else None,
        "total": "not known" if size.on_card is None else amount(size.on_card),
        "in RAM": amount(size.offloaded + size.best) if size.offloaded or size.best else None,
    }
