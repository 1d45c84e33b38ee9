"""Measures jobs on tiny models, in OneTrainer's folder and environment: `SCRIPT FOLDER`.

It makes the models, reads FOLDER/jobs/*.json as OneTrainer's command line does, and writes their bytes to
measured.json. OneTrainer loads and sets up each job. A Stable Diffusion 1.5 then takes a real step, and in the other
models each tensor that asks for a gradient gets one.
"""

import json
import runpy
import sys
import traceback
from pathlib import Path

import diffusers
import torch
import transformers

sys.path.insert(0, str(Path.cwd()))

from modules.model.BaseModel import BaseModel
from modules.util import create
from modules.util.callbacks.TrainCallbacks import TrainCallbacks
from modules.util.commands.TrainCommands import TrainCommands
from modules.util.config.TrainConfig import TrainConfig

FOLDER = Path(sys.argv[1])


def make_models():
    script = Path(__file__).parents[1] / "plugins/onetrainer/inside.py"
    sys.argv[1:] = ["model", str(FOLDER)]
    runpy.run_path(str(script), run_name="__main__")
    sd = diffusers.StableDiffusionPipeline.from_pretrained(FOLDER / "model")
    shared = dict(vae=sd.vae, tokenizer=sd.tokenizer, scheduler=diffusers.FlowMatchEulerDiscreteScheduler())
    t5 = transformers.T5Config(
        vocab_size=512, d_model=64, d_kv=16, d_ff=128, num_layers=2, num_heads=4, feed_forward_proj="gated-gelu"
    )
    qwen = transformers.Qwen3Config(
        vocab_size=512, hidden_size=64, intermediate_size=128, num_hidden_layers=2, tie_word_embeddings=True, head_dim=8
    )
    flux = dict(
        transformer=diffusers.FluxTransformer2DModel(1, 16, None, 2, 3, 32, 4, 64, 32, axes_dims_rope=(8, 12, 12)),
        text_encoder=sd.text_encoder,
        text_encoder_2=transformers.T5EncoderModel(t5),
        tokenizer_2=sd.tokenizer,
    )
    sizes = dict(dim=96, n_layers=4, n_heads=3, n_kv_heads=3, cap_feat_dim=64, axes_dims=[8, 12, 12])
    z_image = dict(
        transformer=diffusers.ZImageTransformer2DModel(**sizes), text_encoder=transformers.Qwen3ForCausalLM(qwen)
    )
    for name, parts in dict(flux=flux, z_image=z_image).items():
        for key, part in (shared | parts).items():
            part.save_pretrained(FOLDER / name / key)
        (FOLDER / name / "model_index.json").write_text("{}")


def nbytes(value):
    """The bytes of all tensors in a value, each counted once."""
    found, left = {}, [value]
    while left:
        if torch.is_tensor(each := left.pop()):
            found[id(each)] = each.nbytes
        elif isinstance(each, dict | list | tuple):
            left += each.values() if isinstance(each, dict) else each
    return sum(found.values())


def tensors_of(model, parts):
    names = [f"{part}_1" if hasattr(model, f"{part}_1") else part for part in parts]
    modules = [getattr(model, name + ending, None) for name in names for ending in ("", "_lora")]
    modules = [inner for each in filter(None, modules) for inner in each.modules()]
    buffers = [
        [each._buffers[name] for name in each._buffers.keys() - each._non_persistent_buffers_set] for each in modules
    ]
    return [buffers, [each._parameters for each in modules], list(model.parameters.parameters())]


def measure(path):
    config = TrainConfig.default_values().from_dict(json.loads(path.read_text()))
    trainer = create.create_trainer(config, TrainCallbacks(), TrainCommands())
    on_card, measured = [], {}
    BaseModel.materialize_only = lambda self, *parts: on_card.append(parts)
    trainer.start()
    model = trainer.model
    trained = list(model.parameters.parameters())

    def before_step(*_):
        measured.setdefault("gradients", nbytes([each.grad for each in trained]))
        measured.setdefault("weights", nbytes(tensors_of(model, on_card[-1])))

    if config.model_type.is_stable_diffusion():
        step = model.optimizer.step
        model.optimizer.step = type(step)(lambda self: (before_step(), step())[1], model.optimizer)
        trainer.train()
    else:
        for each in trained:
            each.grad = torch.rand_like(each) if each.requires_grad else None
        before_step()
        if config.optimizer.optimizer.is_schedule_free:
            model.optimizer.train()
        model.optimizer.step()
    state = [list(each.values()) for each in model.optimizer.state.values()]
    return measured | dict(state=nbytes(state), average=nbytes(model.ema and model.ema.ema_parameters))


if not (FOLDER / "z_image").exists():
    make_models()
# Every model has the tokenizer of the tiny CLIP.
words = transformers.CLIPTokenizer.from_pretrained
for kind in (transformers.T5Tokenizer, transformers.Qwen2Tokenizer):
    kind.from_pretrained = lambda *arguments, **keywords: words(*arguments, **keywords)
results = {}
for path in sorted(FOLDER.glob("jobs/*.json")):
    try:
        results[path.stem] = measure(path)
    except Exception as error:
        traceback.print_exc()
        results[path.stem] = {"error": repr(error)}
    (FOLDER / "measured.json").write_text(json.dumps(results))
