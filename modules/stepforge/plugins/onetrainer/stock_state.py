"""The library format in which OneTrainer's own build of each optimizer saves, and the arguments that it is given."""

from stepforge.interop import (
    adv_optm,
    bitsandbytes,
    lion_pytorch,
    muon_optimizer,
    onetrainer,
    prodigy_plus,
    prodigyopt,
    schedulefree,
    torch_optim,
    transformers,
)
from stepforge.interop.checkpoint_format import CheckpointFormat, Values
from stepforge.registry.declaration import Declaration
from stepforge.trainer_files.onetrainer.keys import REPLACED, needs_plain_kernels
from stepforge.trainer_files.onetrainer.takeover import USUAL_BACK_ENDS

FORMATS: dict[str, CheckpointFormat] = {
    **dict.fromkeys(("ADAM", "ADAMW"), torch_optim.ADAM_FORMAT),
    **dict.fromkeys(("ADAM_8BIT", "ADAMW_8BIT"), bitsandbytes.ADAM_FORMAT),
    **dict.fromkeys(("AdEMAMix", "AdEMAMix_8BIT"), bitsandbytes.ADEMAMIX_FORMAT),
    **dict.fromkeys(("CAME", "CAME_8BIT"), onetrainer.CAME_FORMAT),
    **dict.fromkeys(REPLACED, adv_optm.FORMAT),
    "ADAFACTOR": transformers.FORMAT,
    "LION": lion_pytorch.FORMAT,
    "LION_8BIT": bitsandbytes.LION_FORMAT,
    "MUON": muon_optimizer.FORMAT,
    "PRODIGY": prodigyopt.FORMAT,
    "PRODIGY_PLUS_SCHEDULE_FREE": prodigy_plus.FORMAT,
    "SCHEDULE_FREE_ADAMW": schedulefree.ADAMW_FORMAT,
    "SCHEDULE_FREE_SGD": schedulefree.SGD_FORMAT,
}


def stock_arguments(name: str, declaration: Declaration, block: Values) -> Values:
    """The arguments of OneTrainer's own build that affect its saved state, for the config's optimizer `block`."""
    given = {
        key: block[key] for key in ("min_8bit_size", "quant_block_size", "block_wise") if block.get(key) is not None
    }
    if name in REPLACED:
        return declaration.positional
    if name in ("ADAM", "ADAMW"):
        is_patched = needs_plain_kernels(block)
        kernels = {key: bool(block.get(key)) and not is_patched for key in ("foreach", "fused", "capturable")}
        return {**kernels, "decoupled_weight_decay": name == "ADAMW"}
    if name == "CAME_8BIT":
        return {**USUAL_BACK_ENDS, **given}
    if name == "AdEMAMix":
        return {**given, "optim_bits": block.get("optim_bits")}
    if name.endswith("_8BIT"):  # OneTrainer's ADAM_8BIT keeps 32 bits, despite its name
        return {**given, "optim_bits": 32 if name == "ADAM_8BIT" else 8}
    return {"foreach": bool(block.get("foreach"))}
