"""The jobs of sd-scripts and musubi-tuner. The large numbers were counted in their real classes, on the meta device."""

import json
import math

import pytest

from headers import write_header
from stepforge.errors import ConfigError
from stepforge.preflight.draft import Draft
from stepforge.preflight.verdict import check
from stepforge.sizing.cards import Card
from stepforge.trainer_files.documents import read_document

WIDTH, FLUX_WEIGHTS = 3072, 11_901_408_320
FLUX = dict(pretrained_model_name_or_path="flux.safetensors", ae="ae.safetensors")
FLUX |= dict(clip_l="clip.safetensors", t5xxl="t5.safetensors")
BASE = dict(optimizer_type="AdamW", learning_rate=1e-4, mixed_precision="bf16")
LORA = BASE | FLUX | dict(network_module="networks.lora_flux", network_dim=8, network_train_unet_only=True)
KONTEXT = BASE | dict(dit="flux.safetensors", network_module="networks.lora_flux", network_dim=8)
SD, SDXL = (BASE | dict(pretrained_model_name_or_path=f"{name}.safetensors") for name in ("sd", "sdxl"))
INPAINTS = SD | dict(network_module="networks.lora", train_inpainting=True)


def linear(name, outputs, inputs):
    return {f"{name}.weight": (outputs, inputs), f"{name}.bias": (outputs,)}


def flux():
    layers = {"img_in": (1, 64 / WIDTH), "txt_in": (1, 4096 / WIDTH), "final_layer.adaLN_modulation.1": (2, 1)}
    for name, inputs in dict(time_in=256, guidance_in=256, vector_in=768).items():
        layers |= {f"{name}.in_layer": (1, inputs / WIDTH), f"{name}.out_layer": (1, 1)}
    double = {"mod.lin": (6, 1), "attn.qkv": (3, 1), "attn.proj": (1, 1), "mlp.0": (4, 1), "mlp.2": (1, 4)}
    single = {"modulation.lin": (3, 1), "linear1": (7, 1), "linear2": (1, 5)}
    streams = [f"double_blocks.{at}.{side}_" for at in range(19) for side in ("img", "txt")]
    singles = [f"single_blocks.{at}." for at in range(38)]
    layers |= {start + name: shape for start in streams for name, shape in double.items()}
    layers |= {start + name: shape for start in singles for name, shape in single.items()}
    tensors = linear("final_layer.linear", 64, WIDTH)
    for name, (outputs, inputs) in layers.items():
        tensors |= linear(name, outputs * WIDTH, round(inputs * WIDTH))
    norms = [*(f"{start}attn." for start in streams), *singles]
    return tensors | {f"{start}norm.{kind}_norm.scale": (128,) for start in norms for kind in ("query", "key")}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("models")
    clip = {"text_model.embeddings.token_embedding.weight": (100, 8)}
    clip |= linear("text_model.encoder.layers.0.self_attn.q_proj", 8, 8)
    unet = linear("input_blocks.1.1.transformer_blocks.0.attn1.to_q", 16, 16)
    unet |= {"input_blocks.1.0.in_layers.2.weight": (16, 16, 3, 3)}
    open_clip = {"model.token_embedding.weight": (100, 8), "model.transformer.resblocks.0.attn.in_proj_weight": (24, 8)}
    sd = {"model.diffusion_model": unet, "cond_stage_model": clip, "first_stage_model": linear("conv", 4, 4)}
    sdxl = sd | {"model.diffusion_model": unet | linear("label_emb.0.0", 16, 4), "cond_stage_model": {}}
    sdxl |= {"conditioner.embedders.0": clip, "conditioner.embedders.1": open_clip}
    files = {
        "flux": flux(),
        "clip": clip,
        "t5": {"encoder.block.0.q.weight": (65536, 65536)},
        "ae": linear("conv", 4, 4),
    }
    for name, parts in {"sd": sd, "sdxl": sdxl}.items():
        files[name] = {f"{start}.{key}": shape for start, part in parts.items() for key, shape in part.items()}
    for name, tensors in files.items():
        write_header(folder / f"{name}.safetensors", tensors)
    return folder


def as_toml(keys):
    return "".join(f"{key} = {json.dumps(value)}\n" for key, value in keys.items())


def document(folder, content, name="config.toml"):
    (folder / name).write_text(content if isinstance(content, str) else as_toml(content))
    return read_document(folder / name)


def trained(draft):
    return {each.part.name: sum(math.prod(w.shape) for w in each.trained) for each in draft.memory.contents}


@pytest.mark.parametrize(
    ("keys", "module", "arguments", "count"),
    [
        (LORA, "networks.lora_flux", "", 38_289_408),
        (LORA, "networks.lora_flux", "train_blocks=single split_qkv=True", 19_611_648),
        (
            LORA,
            "networks.lora_flux",
            "img_attn_dim=2 txt_mlp_dim=0 single_mod_dim=3 img_mod_dim=5 in_dims=[1,2,3,4,5]",
            28_084_032,
        ),
        (LORA, "networks.lora_flux", "train_double_block_indices=0,3-5 train_single_block_indices=none", 4_521_984),
        (LORA, "networks.lora_flux", "network_reg_dims=single.*_1_linear=32,img_attn=0", 36_519_936),
        (LORA, "lycoris.kohya", "algo=lokr", 1_918_848),
        (LORA, "lycoris.kohya", "preset=attn-only", 5_603_328),
        (KONTEXT, "networks.lora_flux", "", 28_016_640),
        (KONTEXT, "networks.lora_flux", "exclude_patterns=['.*mlp.*'] include_patterns=['.*mod.*']", 28_950_528),
        (KONTEXT, "networks.lokr", "factor=8", 3_516_672),
        (KONTEXT, "networks.loha", "", 56_033_280),
    ],
)
def test_networks_have_the_real_number_of_weights(folder, keys, module, arguments, count):
    draft = Draft(document(folder, keys | dict(network_module=module, network_args=arguments.split())))
    assert trained(draft)["transformer"] == count


@pytest.mark.parametrize(
    ("keys", "nbytes", "swapped"),
    [
        (LORA | dict(blocks_to_swap=18), 2 * FLUX_WEIGHTS, 11_211_374_592),
        (LORA | dict(blocks_to_swap=35, fp8_base=True), FLUX_WEIGHTS, 21_743_271_936 // 2),
        (LORA | dict(split_mode=True), 2 * FLUX_WEIGHTS, 11_211_374_592),
        (BASE | FLUX, 2 * FLUX_WEIGHTS, 0),  # flux_train.py never widens its model
        (KONTEXT | dict(blocks_to_swap=34), 2 * FLUX_WEIGHTS, 21_460_156_416),
        (KONTEXT | dict(fp8_base=True, fp8_scaled=True), 15_465_064_576, 0),
    ],
)
def test_the_model_has_the_real_bytes(folder, keys, nbytes, swapped):
    main = Draft(document(folder, keys)).memory.contents[0]
    assert (sum(each.nbytes for each in main.own), main.swapped) == (nbytes, swapped)


@pytest.mark.parametrize(
    ("keys", "script", "counts"),
    [
        (SD | dict(train_data_dir="images", cache_latents=True), "train_db", [2576, 872]),
        (SD | dict(in_json="meta.json"), "fine_tune", [2576, 0, 0]),
        (SD | dict(network_module="networks.lora"), "train_network", [128, 64, 0]),
        (
            SD | dict(network_module="networks.lora", network_args=["conv_dim=2"], text_encoder_lr=0),
            "train_network",
            [448, 0, 0],
        ),
        (
            SD | dict(token_string="zq", num_vectors_per_token=2, cache_latents=True),
            "train_textual_inversion",
            [0, 816, 0],
        ),
        (SDXL | dict(cache_text_encoder_outputs=True), "sdxl_train", [2656, 0]),
        (SDXL | dict(train_text_encoder=True, learning_rate_te1=0), "sdxl_train", [2656, 0, 992, 0]),
        (SDXL | dict(network_module="networks.lora"), "sdxl_train_network", [128, 64, 192, 0]),
        (SDXL | dict(network_module="networks.loha"), "sdxl_train_network", [256, 128, 384, 0]),
        (SD | dict(prompts_file="prompts.toml"), "train_leco", [128]),
        (SDXL | dict(prompts_file="prompts.toml", network_module="networks.lora"), "sdxl_train_leco", [128]),
    ],
)
def test_keys_and_header_show_the_script_and_what_it_trains_and_keeps_on_the_card(folder, keys, script, counts):
    draft = Draft(document(folder, keys))
    assert (draft.reader.script, list(trained(draft).values())) == (script, counts)


GUI = FLUX | dict(LoRA_type="Flux1", flux1_checkbox=True, optimizer="AdamW", mixed_precision="bf16", network_dim="8")
GUI |= dict(learning_rate=1e-4, unet_lr=1e-4, text_encoder_lr=0, cache_latents=False, blocks_to_swap=0)
FLAGS = " ".join(f"--{key} {value}".removesuffix(" True") for key, value in LORA.items())
EASY = f"""[general_args.args]
{as_toml(dict(pretrained_model_name_or_path="flux.safetensors", mixed_precision="bf16"))}
[network_args.args]
network_dim = 8
network_train_unet_only = true
[optimizer_args.args]
optimizer_type = "AdamW"
[flux_args.args]
{as_toml(dict(ae="ae.safetensors", clip_l="clip.safetensors", t5xxl="t5.safetensors", guidance_scale=1.0))}"""
# After fp8, 1.62 GB are still too many for a card of 12 GB. Five swapped blocks free 1.53, and six free 1.87.
CURE = "cache_text_encoder_outputs=true fp8_base=true blocks_to_swap=6"


@pytest.mark.parametrize(
    ("name", "content", "words"),
    [
        ("a.toml", LORA, CURE),
        (
            "a.sh",
            f"python flux_train_network.py {FLAGS} --max_train_steps $STEPS\n",
            "--cache_text_encoder_outputs --fp8_base --blocks_to_swap 6",
        ),
        ("a.json", json.dumps(GUI), f"flux1_{CURE}"),
        ("b.json", json.dumps(GUI | dict(additional_parameters="--blocks_to_swap 2")), '6" fp8_base=true'),
        ("easy.toml", EASY, CURE),
    ],
)
def test_each_form_gives_the_same_job_and_a_cure_in_its_own_keys(folder, name, content, words):
    verdict = check(document(folder, content, name), 12)
    (finding,) = verdict.findings
    assert all(word in finding.cure for word in words.split())
    cured = LORA | dict(cache_text_encoder_outputs=True, fp8_base=True, blocks_to_swap=6)
    assert Draft(verdict.cured).memory.footprint == Draft(document(folder, cured)).memory.footprint


@pytest.mark.parametrize(
    "more", [dict(shuffle_caption=True), dict(dataset_config="set.toml"), dict(dataset_config="gone")]
)
def test_captions_that_may_change_are_never_cached(folder, more):
    (folder / "set.toml").write_text("[[datasets]]\n[[datasets.subsets]]\ncaption_dropout_rate = 0.1\n")
    (finding,) = check(document(folder, LORA | more), 12).findings
    assert "blocks_to_swap" in finding.cure and "cache_text" not in finding.cure


@pytest.mark.parametrize(
    ("keys", "is_offered"),
    [(INPAINTS | dict(train_inpainting=False), True), (INPAINTS, False), (SD | dict(prompts_file="a.toml"), False)],
)
def test_latents_are_cached_only_where_the_script_can(folder, keys, is_offered):
    assert ("cache_latents" in Draft(document(folder, keys)).fitted(Card(0, 0))[0].document.data) == is_offered


def test_animas_vae_for_single_images_keeps_one_frame(folder):
    vae = {"encoder.conv_in.weight": (8, 4, 3, 3, 3), "encoder.down.time_conv.weight": (8, 8, 3, 1, 1)}
    write_header(folder / "frames.safetensors", vae)
    write_header(folder / "anima.safetensors", linear("net.blocks.0.mlp.layer1", 8, 8))
    keys = BASE | dict(pretrained_model_name_or_path="anima.safetensors", vae="frames.safetensors")
    keys |= dict(qwen3="clip.safetensors", network_module="networks.lora_anima")
    vaes = (Draft(document(folder, keys | dict(qwen_image_vae_2d=flat))).memory.contents[-1] for flat in (False, True))
    assert [sum(each.nbytes for each in vae.own) for vae in vaes] == [2 * (864 + 192), 2 * 288]


@pytest.mark.parametrize(
    ("keys", "words", "cure"),
    [
        (LORA | dict(lr_warmup_steps=10), "no warm-up", "lr_scheduler=constant_with_warmup"),
        (LORA | dict(fp8_base=True, mixed_precision="no"), "fp8_base needs", "mixed_precision=bf16"),
        (LORA | dict(full_fp16=True, learning_rate=1e-3), "full_fp16 needs", "mixed_precision=fp16"),
        (LORA | dict(blocks_to_swap=2, cpu_offload_checkpointing=True), "not work with", "checkpointing=false"),
        (LORA | dict(model_type="chroma"), "Chroma needs", "apply_t5_attn_mask=true"),
        (SDXL | dict(network_module="networks.lora", cache_text_encoder_outputs=True), "are cached", "outputs=false"),
        (SD | dict(in_json="meta.json", full_bf16=True), "fine_tune.py makes no use of full_bf16", "off"),
        (SD | dict(network_module="networks.lora", blocks_to_swap=3), "no use of blocks_to_swap", "off"),
        (SD | dict(prompts_file="prompts.toml", full_bf16=True), "train_leco.py makes no use of full_bf16", "off"),
        (INPAINTS | dict(cache_latents_to_disk=True), "train_inpainting does not", "cache_latents_to_disk=false"),
        (LORA | dict(blocks_to_swap=36), "at most 35", "blocks_to_swap=35"),
        (KONTEXT | dict(blocks_to_swap=35), "at most 34", "blocks_to_swap=34"),
        (KONTEXT | dict(fp8_scaled=True), "fp8_scaled needs", "fp8_base=true"),
        (KONTEXT | dict(optimizer_type=""), "no default", "optimizer_type=AdamW"),
    ],
)
def test_hazards(folder, keys, words, cure):
    (finding,) = check(document(folder, keys)).findings
    assert words in finding.message and cure in finding.cure


@pytest.mark.parametrize(
    ("keys", "words"),
    [
        (SD, "train_db.py"),
        (BASE, "names no model"),
        (SD | dict(network_dim=8), "no network_module"),
        (SD | dict(network_module="networks.mine"), "networks.mine"),
        (SD | dict(network_module="lycoris.kohya", network_args=["preset=mine.toml"]), "mine.toml"),
        (LORA | dict(dim_from_weights=True), "network_weights"),
        (LORA | dict(deepspeed=True), "deepspeed"),
        (SD | dict(network_module="networks.loha"), "networks.loha"),  # which takes only SDXL and Anima
        (SDXL | dict(network_module="networks.lokr", network_args=["exclude_patterns=['.*ff.*']"]), "its patterns"),
        (SD | dict(qwen3="qwen.safetensors", lllite_cond_dim=64), "a ControlNet"),
        (KONTEXT | dict(network_module="networks.lora_kandinsky"), "does not know"),
        (f"python flux_train_control_net.py {FLAGS}\n", "flux_train_control_net"),
        (f"python flux_train_network.py {FLAGS} --blocks_to_swap $COUNT\n", "--blocks_to_swap takes its value"),
    ],
)
def test_what_is_not_known_gets_no_figure(folder, keys, words):
    memory = Draft(document(folder, keys, "a.sh" if isinstance(keys, str) else "a.toml")).memory
    assert isinstance(memory, ConfigError) and words in str(memory)


@pytest.mark.parametrize(
    ("keys", "words"),
    [
        (LORA | dict(network_dim="many"), "network_dim"),
        (LORA | dict(blocks_to_swap=-1), "blocks_to_swap"),
        (LORA | dict(mixed_precision="fp8"), "mixed_precision"),
        (LORA | dict(network_args=["oops"]), "network_args"),
        (LORA | dict(network_args=["train_blocks=triple"]), "train_blocks"),
        (KONTEXT | dict(network_args=["exclude_patterns=['(']"]), "not a valid regex"),
    ],
)
def test_an_invalid_value_is_named(folder, keys, words):
    with pytest.raises(ConfigError, match=words):
        Draft(document(folder, keys))


@pytest.mark.parametrize(
    ("more", "length"),
    [
        ({}, (1600, None, 0)),
        (dict(max_train_steps=500, max_train_epochs=3, prompts_file="prompts.toml"), (500, None, 0)),
        (dict(max_train_steps=500, lr_warmup_steps=0.1), (500, None, 50)),
        (dict(max_train_steps=500, lr_warmup_steps=100.0), (500, None, 50_000)),  # a float is a share
        (dict(max_train_steps=500, max_train_epochs=3, lr_warmup_steps=20), (None, 3, 20)),
    ],
)
def test_length_and_warm_up(folder, more, length):
    job = Draft(document(folder, LORA | more)).job
    assert (job.steps, job.epochs, job.warmup_steps) == length
