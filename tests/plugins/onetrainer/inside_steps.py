"""Our builds against OneTrainer's own, from its own factory and on a small problem: `inside_steps.py ACTION REPORT`.

Further arguments keep `settings` to the entries whose names end so.
"""

import inspect
import json
import sys
from pathlib import Path
from types import SimpleNamespace

import torch

sys.path[:0] = [str(Path.cwd()), str(Path(__file__).parents[2] / "helpers")]

from inside import give_bitsandbytes_a_cpu_step, version
from modules.util import create
from modules.util.config.TrainConfig import TrainConfig
from modules.util.NamedParameterGroup import NamedParameterGroup, NamedParameterGroupCollection
from modules.util.optimizer_util import OPTIMIZER_DEFAULT_PARAMETERS, change_optimizer

from stepforge.plugins.onetrainer.convert import to_stock
from support import clones, flat, gap, make_params, run, step_each, through_file

PLUGIN = sys.modules["stepforge_hook"].finders["onetrainer"].plugin
SHAPES = {
    "lora_down.weight": (8, 40),
    "lora_up.weight": (36, 8),
    "wide": (130, 140),
    "kernel": (8, 6, 3, 3),
    "pointwise": (12, 10, 1, 1),
    "bias": (36,),
}
OTHER_VALUES = dict(eps=1e-3, eps2=0.5, weight_decay=0.5, clip_threshold=0.3, beta3=0.5, growth_rate=1.01, slice_p=3)
OTHER_VALUES |= dict(prodigy_steps=4, schedulefree_c=20, r=1.0, momentum=0.5, decay_rate=-0.3, optim_bits=8)
OTHER_VALUES |= dict(beta1=0.6, beta2=0.95, min_8bit_size=20000)
OTHER_VALUES |= dict(centered_wd=2.0, nesterov_coef=0.5, state_precision="fp32", centered_wd_mode="int8", d0=1e-3)
CONTEXT = dict(warmup_init={"relative_step": True}, eps2={"scale_parameter": True}, snr_cond={"normed_momentum": True})
CONTEXT |= {key: {"weight_decay": 0.5} for key in ("decouple", "weight_decay_by_lr", "fisher_wd", "geometric_wd")}
CONTEXT |= dict(
    scaled_wd={"weight_decay": 0.1}, centered_wd_mode={"centered_wd": 2.0}, kourkoutas_beta={"beta2": 0.999}
)
CONTEXT |= {key: {"fused": False} for key in ("stochastic_rounding", "fused_back_pass", "foreach")}
# They need a card, several ranks or names; or only the library has them; or the two draw different random numbers.
UNTRIED = """capturable differentiable is_paged use_triton fsdp_in_use compile muon_adam_config muon_hidden_layers
muon_adam_regex MuonWithAuxAdam percentile_clipping block_wise low_rank_ortho stochastic_sign spectral_normalization"""


def parts(params):
    """A model, as far as the tags and Muon's split look at one."""
    block = torch.nn.Module()
    for name, param in zip(SHAPES, params, strict=True):
        owner, _, leaf = name.rpartition(".")
        if owner:
            block.add_module(owner, torch.nn.Module())
        block.get_submodule(owner).register_parameter(leaf, param)
    return block


def built(config, params, backup=None, *, ours):
    collection = NamedParameterGroupCollection()
    for name, own, rate in (("first", params[:2], None), ("second", params[2:], config.learning_rate)):
        collection.add_group(NamedParameterGroup(name, own, rate))
    factory = create.create_optimizer if ours else create.create_optimizer.__wrapped__
    last = {id(param): "muon" if param.dim() > 1 else "adam" for param in params}
    if "model" in inspect.signature(factory).parameters:
        last = SimpleNamespace(block=parts(params), model_type=config.model_type)
    optimizer = factory(collection, backup, config, last)
    assert type(optimizer).__module__.startswith("stepforge") == ours
    if config.optimizer.optimizer.is_schedule_free:
        optimizer.train()
    return optimizer


def stepped(config, optimizer, params, steps, start=0):
    def under_hooks(optimizer):
        step_each(optimizer)
        optimizer.step()
        optimizer.zero_grad()

    fuses = config.optimizer.fused_back_pass and hasattr(optimizer, "step_parameter")
    return run(optimizer, params, steps, start, under_hooks if fuses else lambda optimizer: optimizer.step())


def backup_of(config, optimizer, params):
    """With the weights that go with it."""
    averages = config.optimizer.optimizer.is_schedule_free
    if averages:
        optimizer.eval()
    groups = optimizer.param_groups
    labels = [group["name"] + (f"_{group['optim_type']}" if "optim_type" in group else "") for group in groups]
    owners = [str(config.optimizer.optimizer)] * len(labels)
    saved = {**optimizer.state_dict(), "param_group_mapping": labels, "param_group_optimizer_mapping": owners}
    saved = through_file([saved, [param.detach() for param in params]])
    if averages:
        optimizer.train()
    return saved[0], [torch.nn.Parameter(each) for each in saved[1]]


def gaps(config, dtype=torch.float32):
    """From the start; from its backup; and of its own build from our converted backup."""
    runs, backups = {}, {}
    for ours in (True, False):  # ours first, as it mends what the command line lacks of some presets
        params = make_params(SHAPES.values(), dtype)
        try:
            optimizer = built(config, params, ours=ours)
            stepped(config, optimizer, params, 6)
        except Exception as error:
            if ours and "momentum to be above 0" not in str(error):
                raise
            return {"stock fails": repr(error)}
        backups[ours] = backup_of(config, optimizer, params)
        if not ours:
            middle = clones(params)
        runs[ours] = stepped(config, optimizer, params, 6, 6)
    if not flat(runs[False]).isfinite().all():
        return {"stock fails": "not finite"}
    found = {"fresh": gap(runs[True], runs[False])}
    if not (PLUGIN.has_worded_orthograd and str(config.optimizer.optimizer).endswith("_ADV")):

        def continued(saved, weights, ours):
            params = clones(weights)
            return stepped(config, built(config, params, through_file(saved), ours=ours), params, 6, 6)

        found["resumed"] = gap(continued(*backups[False], True), runs[False], middle)
        converted, _ = to_stock(backups[True][0], config.optimizer.to_dict())
        # Some of its builds do not resume as they would have gone on, so this is set against its own resume.
        found["converted"] = gap(
            continued(converted, backups[True][1], False), continued(*backups[False], False), middle
        )
    return found


def config_with(name, block):
    rate = 1.0 if "PRODIGY" in name else 0.01
    data = {"__version": version(), "learning_rate": rate, "learning_rate_warmup_steps": 4, "train_device": "cpu"}
    config = TrainConfig.default_values().from_dict({**data, "optimizer": {"optimizer": name, **block}})
    config.optimizer.muon_adam_config = {}
    return config


def other_value(key, value):
    if key == "orthogonal_gradient":
        return "iterative" if isinstance(value, str) else True
    if key in OTHER_VALUES:
        return OTHER_VALUES[key]
    return not value if isinstance(value, bool) else type(value)(value / 2) if value else 0.002


def settings():
    """Each entry at its window's defaults, as a config that only names it, and with each setting changed."""
    found = {}
    for member, window in OPTIMIZER_DEFAULT_PARAMETERS.items():
        if (
            PLUGIN.entry(name := member.name) is None
            or name in PLUGIN.added
            or not name.endswith(tuple(sys.argv[3:] or [""]))
        ):
            continue
        window = {**window, **({"momentum": 0.9} if name == "SCHEDULE_FREE_SGD" else {})}
        window |= {"d0": 1e-4} if "d0" in window else {}
        window |= {"muon_adam_lr": 3e-3} if "muon_adam_lr" in window else {}
        blocks = {"window": window, "blank": {key: True for key in ("block_wise", "MuonWithAuxAdam") if key in window}}
        for key in (key for key in window if key not in UNTRIED.split()):
            blocks[key] = {**window, **CONTEXT.get(key, {}), key: other_value(key, window[key])}
        for label, block in blocks.items():
            found[f"{name} {label}"] = gaps(config_with(name, block))
    return found


def presets():
    """As its command line loads each, and as its window does."""
    found = {}
    for path in Path("training_presets").rglob("#?*.json"):
        for way in ("command line", "window"):
            config = TrainConfig.default_values().from_dict(json.loads(path.read_text()), migrate=False)
            if way == "window":
                config = TrainConfig.default_values().from_dict(config.to_dict())
                config.optimizer = change_optimizer(config)
            config.train_device = "cpu"
            found[f"{path} {way}"] = {"fp32": gaps(config), "fp64": gaps(config, torch.float64)}
    return found


def ema():
    """How far its average of a bf16 run ends from an exact one, over the distance that the exact one has moved."""
    found = {}
    for mode in ("CPU", "GPU"):
        config = config_with("ADAMW", {"use_stepforge": "on"})
        config.from_dict({"__version": version(), "ema": mode, "learning_rate": 1e-4, "ema_update_step_interval": 1})
        params = make_params(SHAPES.values(), torch.bfloat16)
        PLUGIN.running, start = None, clones(params)
        averages = {"stock": create.create_ema(params, None, config)}
        optimizer = built(config, params, ours=True)
        averages["ours"], exact = create.create_ema(params, None, config), [each.detach().double() for each in params]
        for step in range(200):
            if step == 100:
                for label, running in (("resumed", "ADAMW"), ("continued without us", None)):
                    PLUGIN.running = running
                    averages[label] = create.create_ema(params, through_file(averages["ours"].state_dict()), config)
            stepped(config, optimizer, params, 1, step)
            for average in averages.values():
                average.step(params, 10_000 + step)  # when its decay has warmed up
            for mean, param in zip(exact, params, strict=True):
                mean.lerp_(param.detach().double(), 1 - config.ema_decay)
        found[mode] = {label: gap(average.ema_parameters, exact, start) for label, average in averages.items()}
    return found


if __name__ == "__main__":
    give_bitsandbytes_a_cpu_step()
    Path(sys.argv[2]).write_text(json.dumps(globals()[sys.argv[1]]()))
