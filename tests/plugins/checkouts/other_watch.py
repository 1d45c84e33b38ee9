"""What the three launchers share. Each runs in its trainer's environment and folder: `inside_NAME.py [TRAINER[:all]]`.

Importing a trainer takes far longer than a tiny job, so a launcher imports it once and forks for each job it is sent.
"""

import gc
import json
import multiprocessing
import os
import runpy
import sys
from pathlib import Path

DENOISERS = ("UNet2DConditionModel", "StandInBlock")


def attach():
    """In this process only."""
    sys.path.insert(0, str(Path.cwd()))
    if sys.argv[1:]:
        import stepforge_hook

        stepforge_hook.attach(sys.argv.pop())


def serve(train):
    """Calls `train` in a new process for each job, and reports its exit code."""

    def one(folder, arguments, environment):
        with Path(folder, "log.txt").open("w") as log:
            for stream in (1, 2):
                os.dup2(log.fileno(), stream)
        os.environ.update(environment)
        if "BNB_ON_CPU" in environment:
            runpy.run_path(Path(__file__).parents[1] / "onetrainer/inside.py")["give_bitsandbytes_a_cpu_step"]()
            sys.modules["torch"].compiler.set_stance("force_eager")
        sys.argv[1:] = arguments
        train(Path(folder))

    gc.freeze()  # the trainers collect often
    for line in sys.stdin:
        process = multiprocessing.get_context("fork").Process(target=one, kwargs=json.loads(line))
        process.start()
        process.join()
        print(f"\nexit code {process.exitcode}", flush=True)


def copy_of(tensor):
    return (tensor.full_tensor() if hasattr(tensor, "full_tensor") else tensor).detach().clone()


def copies(tensors):
    return [None if tensor is None else copy_of(tensor) for tensor in tensors]


def bytes_in(tensor):
    """A quantised tensor keeps its data and scales in inner tensors."""
    if hasattr(tensor, "__tensor_flatten__"):
        return sum(bytes_in(getattr(tensor, name)) for name in tensor.__tensor_flatten__()[0])
    return tensor.nbytes


def weights_in(model):
    scales = [buffer for name, buffer in model.named_buffers() if "uintx" in name]
    return sum(map(bytes_in, [*model.parameters(), *scales]))


def measured(optimizer):
    """The bytes of each model that is alive, of the trained tensors, their gradients, the state and any EMA."""
    import torch

    params = [param for group in optimizer.param_groups for param in group["params"]]
    alive = gc.get_objects()
    models = [each for each in alive if issubclass(type(each), torch.nn.Module) and hasattr(each, "save_pretrained")]
    state = [each for values in optimizer.state.values() for each in values.values() if torch.is_tensor(each)]
    averages = [each for each in alive if type(each).__name__ in ("ExponentialMovingAverage", "EMAModel")]
    return {
        "models": {type(each).__name__: weights_in(each) for each in models},
        "tensors": len(params),
        "trained": sum(param.nbytes for param in params),
        "gradients": sum(param.grad.nbytes for param in params if param.grad is not None),
        "state": sum(map(bytes_in, state)),
        "average": sum(param.nbytes for each in averages for param in each.shadow_params),
    }


def run_watched(script, folder):
    """Runs the script, noting each step, and the trained weights whenever the denoiser is used without gradients."""
    import torch
    from torch.nn.modules.module import register_module_forward_pre_hook
    from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

    steps, used, first, last, inside = [], {}, {}, {}, []

    def before(optimizer, *_):
        inside.append(optimizer)
        if len(inside) == 1:  # a wrapper's step calls another
            groups = optimizer.param_groups
            params = [param for group in groups for param in group["params"]]
            first.update({param: copy_of(param) for param in params if param not in first})
            step = dict(before=copies(params), grads=copies(param.grad for param in params))
            step["groups"] = [
                {key: float(group[key]) for key in ("lr", "d", "weight_decay") if group.get(key) is not None}
                | {"size": len(group["params"])}
                for group in groups
            ]
            step["classes"] = [f"{cls.__module__}.{cls.__name__}" for cls in type(optimizer).__mro__]
            steps.append(step)

    def after(optimizer, *_):
        inside.pop()
        if not inside:
            params = [param for group in optimizer.param_groups for param in group["params"]]
            steps[-1]["after"] = copies(params)
            last.update(zip(params, steps[-1]["after"], strict=True))
            if "MEASURES" in os.environ:
                steps[-1]["bytes"] = measured(optimizer)
            steps[-1]["d"] = float(optimizer.param_groups[0].get("d", 1.0))

    def forward(module, _):
        if steps and not torch.is_grad_enabled() and type(module).__name__.endswith(DENOISERS):
            weights = copies(first)
            seen = used.setdefault(len(steps), [])
            if not seen or not all(map(torch.equal, seen[-1], weights)):
                seen.append(weights)

    register_optimizer_step_pre_hook(before)
    register_optimizer_step_post_hook(after)
    register_module_forward_pre_hook(forward)
    sys.argv[0] = script
    try:
        runpy.run_path(script, run_name="__main__")
    finally:
        torch.save(dict(steps=steps, used=used, first=[*first.values()], last=[*last.values()]), folder / "trace.pt")
