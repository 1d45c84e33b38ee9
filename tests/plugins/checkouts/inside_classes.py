"""Steps one of a trainer's own classes on the shared problem: `inside_classes.py JOBS RESULTS`, in its checkout."""

import sys
from argparse import Namespace
from importlib import import_module
from pathlib import Path

import torch

sys.path[:0] = [str(Path.cwd()), str(Path(__file__).parents[2] / "helpers")]
run = import_module("support").run


def in_simpletuner(name, params, lr, arguments):
    module = import_module("simpletuner.helpers.training.optimizer_param")
    text = ",".join(f"{key}={value}" for key, value in arguments.items())
    args = Namespace(optimizer=name, optimizer_config=text, optimizer_release_gradients=False, lr_warmup_steps=0)
    args.optimizer_beta1 = args.optimizer_beta2 = None
    settings, kind = module.determine_optimizer_class_with_config(args, False, False, True)
    return kind(params, lr=lr, **settings)


def in_ai_toolkit(name, params, lr, arguments):
    return import_module("toolkit.optimizer").get_optimizer(params, name, lr, dict(arguments))


def in_diffusion_pipe(name, params, lr, arguments):
    """Its factory is out of reach, inside its script."""
    if name == "AdamW8bitKahan":
        optimizer = import_module("optimizers.adamw_8bit").AdamW8bitKahan(params, lr=lr, **arguments)
        config = optimizer.get_config  # bitsandbytes 0.50, the first with a step for a CPU, has dropped these two
        optimizer.get_config = lambda *args: {"percentile_clipping": 100, "block_wise": True, **config(*args)}
        return optimizer
    if name == "offload":  # torchao's wrapper needs a card, and steps this class on the CPU
        return torch.optim.AdamW(params, lr=lr, fused=True, **arguments)
    kind = import_module("optimi").AdamW if name == "adamw_optimi" else import_module("optimizers.automagic").Automagic
    return kind(params, lr=lr, **arguments)


def in_sd_scripts(name, params, lr, arguments):
    args = Namespace(optimizer_type=name, optimizer_args=[f"{key}={value}" for key, value in arguments.items()])
    vars(args).update(use_8bit_adam=False, use_lion_optimizer=False, fused_backward_pass=False, learning_rate=lr)
    vars(args).update(max_grad_norm=0, lr_scheduler="constant_with_warmup")
    optimizer = import_module("library.train_util").get_optimizer(args, params)[2]
    if name == "Adafactor":
        import_module("library.adafactor_fused").patch_adafactor_fused(optimizer)
    return optimizer


def in_easy_training_scripts(name, params, lr, arguments):
    module = import_module(f"custom_scheduler.LoraEasyCustomOptimizer.{name.casefold()}")
    return getattr(module, "CAME" if name == "Came" else name)(params, lr=lr, **arguments)


if __name__ == "__main__":
    results = []
    for trainer, name, weights, lr, arguments, steps in torch.load(sys.argv[1]):
        params = [torch.nn.Parameter(each) for each in weights]
        optimizer = globals()[f"in_{trainer.replace('-', '_')}"](name, params, lr, arguments)
        results.append([param.detach() for param in run(optimizer, params, steps)])
    torch.save(results, sys.argv[2])
