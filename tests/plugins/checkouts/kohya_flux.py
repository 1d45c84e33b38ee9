"""flux_train_network.py on a tiny random Flux. It prints the timesteps at which it ran without gradients."""

import gc
import runpy

import kohya_models
import torch
from library import custom_offloading_utils, flux_models, flux_utils, strategy_base
from transformers import CLIPTextModel, CLIPTokenizer, T5Config, T5EncoderModel

timesteps, away = set(), set()
place_blocks = custom_offloading_utils.ModelOffloader.prepare_block_devices_before_forward


def watch(_, __, given):
    timesteps.update([] if torch.is_grad_enabled() else given["timesteps"].tolist())


def swap(_, leaving, coming):
    """Only the bookkeeping, since the script's own swap overwrites weights where the device is the CPU."""
    away.add(leaving), away.discard(coming)


def place(offloader, blocks):
    place_blocks(offloader, blocks)
    away.difference_update(blocks), away.update(blocks[-offloader.blocks_to_swap :])


def demand_presence(block, _):
    assert block not in away


def flux(*_, **__):
    sizes = dict(in_channels=64, vec_in_dim=32, context_in_dim=16, hidden_size=32, mlp_ratio=1, num_heads=2)
    sizes |= dict(depth=3, depth_single_blocks=6, axes_dim=[4, 6, 6], theta=10_000, qkv_bias=True, guidance_embed=True)
    model = flux_models.Flux(flux_models.FluxParams(**sizes))
    model.register_forward_pre_hook(watch, with_kwargs=True)
    for block in (*model.double_blocks, *model.single_blocks):
        block.register_forward_pre_hook(demand_presence)
    return False, model


def autoencoder(*_, **__):
    sizes = dict(resolution=64, in_channels=3, ch=32, out_ch=3, ch_mult=[1] * 4, num_res_blocks=1, z_channels=16)
    return flux_models.AutoEncoder(flux_models.AutoEncoderParams(**sizes, scale_factor=1.0, shift_factor=0.0))


t5 = T5Config(vocab_size=len(kohya_models.WORDS), d_model=16, d_kv=8, d_ff=16, num_layers=1, num_heads=2)
vars(flux_utils).update(
    analyze_checkpoint_state=lambda path: (False, False, None, None),
    load_flow_model=flux,
    load_ae=autoencoder,
    load_clip_l=lambda *_, **__: kohya_models.text_encoder(CLIPTextModel, 1),
    load_t5xxl=lambda *_, **__: T5EncoderModel(t5),
)
custom_offloading_utils.swap_weight_devices_no_cuda = swap
custom_offloading_utils.ModelOffloader.prepare_block_devices_before_forward = place
strategy_base.TokenizeStrategy._load_tokenizer = lambda *_, **__: CLIPTokenizer.from_pretrained("sd/tokenizer")
gc.freeze()  # swapping blocks collects garbage after every forward pass
runpy.run_module("flux_train_network", run_name="__main__")
print("timesteps:", sorted(round(each, 4) for each in timesteps))
