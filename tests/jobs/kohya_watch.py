"""Runs in the trainer's environment: `kohya_watch.py OUT SCRIPT FLAGS`. Writes the bytes that the first step holds.

There is no card, so a model counts as on it if the script last sent it to the accelerator's device, and not to "cpu".
"""

import dataclasses
import gc
import json
import os
import runpy
import sys
from pathlib import Path
from weakref import WeakKeyDictionary

import accelerate
import kohya_models
import torch
from safetensors.torch import save_file

OUT, SCRIPT, *FLAGS = sys.argv[1:]
CHECKOUT = Path(sys.path[0])
on_card, optimizers, most_gradients = WeakKeyDictionary(), [], [0]


def shrink_flux():
    import transformers
    from library import flux_models, flux_utils, strategy_flux

    spec = flux_models.configs["dev"]
    sizes = dict(hidden_size=128, num_heads=1, depth=4, depth_single_blocks=8, vec_in_dim=32, context_in_dim=32)
    spec.params = dataclasses.replace(spec.params, **sizes)
    spec.ae_params = dataclasses.replace(spec.ae_params, ch=32, ch_mult=[1] * 4, num_res_blocks=1)
    clip = kohya_models.text_encoder(transformers.CLIPTextModel, 2).config
    small = dict(vocab_size=64, d_model=32, d_ff=64, d_kv=16, num_heads=2, num_layers=2, feed_forward_proj="gated-gelu")
    t5 = transformers.T5Config(**small)
    flux_utils.CLIPConfig, flux_utils.T5Config = lambda **_: clip, lambda **_: t5
    strategy_flux.T5TokenizerFast = transformers.CLIPTokenizer
    strategy_flux.T5_XXL_TOKENIZER_ID = strategy_flux.CLIP_L_TOKENIZER_ID = "tokenizers/openai_clip-vit-large-patch14"
    return {
        "flux": lambda: flux_models.Flux(spec.params),
        "ae": lambda: flux_models.AutoEncoder(spec.ae_params),
        "clip_l": lambda: transformers.CLIPTextModel(clip),
        "t5xxl": lambda: transformers.T5EncoderModel(t5),
    }


def write_models():
    parts = zip(("text_encoder", "text_encoder_2", "vae", "unet"), kohya_models.sdxl("")[1:], strict=False)
    models = {f"sdxl/{name}/model": model for name, model in parts}
    for name, model in (models | {name: build() for name, build in shrink_flux().items()}).items():
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        save_file({key: each.bfloat16() for key, each in model.state_dict().items()}, f"{name}.safetensors")


def after(owner, name, watch):
    original = getattr(owner, name)

    def watched(self, *args, **kwargs):
        result = original(self, *args, **kwargs)
        watch(self, *args)
        return result

    setattr(owner, name, watched)


def moved(model, where=None, *_):
    if where is accelerate.PartialState._shared_state.get("device", ...):
        on_card[model] = True
    elif isinstance(where, str | torch.device):
        on_card.pop(model, None)


def trained():
    return {p for optimizer in optimizers for group in optimizer.param_groups for p in group["params"]}


def count_gradients(*_):
    most_gradients[0] = max(most_gradients[0], sum(p.grad.nbytes for p in trained() if p.grad is not None))


def watch_optimizer(optimizer, *_):
    optimizers.append(optimizer)
    for p in (p for group in optimizer.param_groups for p in group["params"] if p.requires_grad):
        p.register_post_accumulate_grad_hook(count_gradients)


def finish():
    gc.collect()
    state = {id(t): t for each in optimizers for s in each.state.values() for t in s.values() if torch.is_tensor(t)}
    sizes = {
        "weights": sum(p.nbytes for p in {p for model in on_card for p in model.parameters()}),
        "gradients": most_gradients[0],
        "state": sum(each.nbytes for each in state.values()),
    }
    Path(OUT).write_text(json.dumps(sizes))
    os._exit(0)


def at_step(accelerator, *_, steps=[]):  # noqa: B006
    if steps:
        finish()
    steps.append(1)
    if any("fp8" in flag for flag in FLAGS):  # a CPU has no norms in fp8, so the forward pass is left out
        sum(p.sum() for p in trained()).backward()
        optimizers[0].step()
        finish()


def device_of(model):
    """The script narrows a text encoder only if that is off the CPU."""
    is_asked_by_script = sys._getframe(1).f_code.co_name == "train"
    return torch.device("meta" if is_asked_by_script and model in on_card else "cpu")


if SCRIPT == "models":
    write_models()
else:
    if SCRIPT.startswith("flux"):
        shrink_flux()
    if "--fp8_base" in FLAGS:
        import transformers

        transformers.PreTrainedModel.device = property(device_of)
    after(torch.nn.Module, "to", moved)
    after(torch.optim.Optimizer, "__init__", watch_optimizer)
    after(accelerate.Accelerator, "accumulate", at_step)
    sys.argv = [str(CHECKOUT / SCRIPT), *FLAGS]
    runpy.run_path(sys.argv[0], run_name="__main__")
