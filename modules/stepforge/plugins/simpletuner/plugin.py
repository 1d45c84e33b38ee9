"""SimpleTuner's seams. The first adds a row to its table of optimizers for each entry and preset."""

import copy
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from stepforge import registry
from stepforge.errors import ConfigError
from stepforge.interop.stock_classes import OPTIMI_LION
from stepforge.notices import print_directly
from stepforge.options.best import split_best
from stepforge.plugins.attaching.averages import has_average
from stepforge.plugins.attaching.seams import Attachment, BaseSeam, SeamSite
from stepforge.plugins.attaching.wrapping import Call, wrap
from stepforge.plugins.leaving.guard import stop_as_error, stop_for_shards
from stepforge.plugins.simpletuner.best import keep_best, split_config
from stepforge.presets.locating import shipped_presets
from stepforge.trainer_files.common import own_names
from stepforge.trainer_files.common.optimizer_class import with_texts_marked
from stepforge.trainer_files.common.takeover import Keys
from stepforge.trainer_files.kohya import optimizer_args
from stepforge.trainer_files.simpletuner.names import BF16, TAKEOVER, clashing_key, rows

_TRAINING = "simpletuner.helpers.training"


class Seam(BaseSeam):
    FACTORY = "stepforge builds no optimizer"
    AVERAGES = "averaged weights reach no sample or saved model"
    BEST = "keep_best cannot score a run"


@dataclass
class Plugin(Attachment):
    trainer: Any = None  # SimpleTuner's Trainer object that switched modes last
    resumed_from: str | None = None  # the checkpoint's folder
    keeper: Any = None  # a `KeepBest`, until its run has ended
    last: Any = None  # the context for its `finish`


def _add_rows(plugin: Plugin, module: Any) -> None:
    """Patch the factory, then add our rows. If a patch fails, SimpleTuner therefore knows none of our names."""
    print_directly()  # SimpleTuner switches all warnings off

    def build(params: Any, **arguments: Any) -> Any:
        from stepforge.plugins.optimizer import Optimizer, TrainerContext

        with TrainerContext(fused_switch="hooks that SimpleTuner has only for optimi").active():
            optimizer = Optimizer(params, **arguments)
        if has_average(optimizer):
            plugin.require(Seam.AVERAGES)
        return optimizer

    def optimizer_parameters(call: Call) -> Any:
        name, args = call["optimizer"], call["args"]
        call.arguments["args"] = bare = copy.copy(args)
        given, bare.optimizer_config = split_config(args)
        if given.get("keep_best"):
            plugin.require(Seam.BEST)
        if not own_names.is_ours(name):
            return call()
        if fault := clashing_key(_keys(args)):
            raise ConfigError(f"{name} cannot run with {fault}. Switch that off.")
        kind, details = call()
        _, arguments = split_best(optimizer_args.parse(args.optimizer_config, heeds_escapes=False))
        arguments |= details["default_settings"]
        return kind, {**details, "default_settings": own_names.with_selector(name, arguments)}

    def determine_class(call: Call) -> Any:
        args, by_deepspeed = call["args"], call["use_deepspeed_optimizer"]
        if by_deepspeed and own_names.is_ours(args.optimizer):
            raise ConfigError(f"DeepSpeed would build its own optimizer in place of {args.optimizer}. Choose one.")
        arguments, kind = call()
        name = args.optimizer
        is_replaced = name == BF16 and kind is not module.optimizer_choices[name]["class"]  # by optimi-adamw
        is_unsure = bool(plugin.faults.keys() - {Seam.BEST})
        if not TAKEOVER.is_requested(name, takes_all=plugin.takes_all) or by_deepspeed or is_unsure or is_replaced:
            return arguments, kind
        if not (taken := TAKEOVER.our_arguments(name, rows()[name], with_texts_marked(arguments), _keys(args))):
            return arguments, kind
        rate = {"lr": arguments["lr"]} if "lr" in arguments else {}
        builder: Any = partial(build_in_bf16, args) if name == BF16 else build

        def build_in_its_place(params: Any, **ours: Any) -> Any:
            from stepforge.factory.following import mark_taken_over

            optimizer = builder(params, **ours)
            mark_taken_over(optimizer, OPTIMI_LION if name == "optimi-lion" else None, arguments)
            return optimizer

        return {**taken, **rate}, build_in_its_place

    def build_in_bf16(args: Any, params: Any, **arguments: Any) -> Any:
        """Cast the weights to bf16, which SimpleTuner does only if it sees its own adamw_bf16 class."""
        import torch

        args.weight_dtype = torch.bfloat16
        for each in params:
            for param in each["params"] if isinstance(each, dict) else [each]:
                param.data = param.data.to(torch.bfloat16)
        return build(params, **arguments)

    wrap(module, "determine_optimizer_class_with_config", "args use_deepspeed_optimizer", determine_class)
    wrap(module, "optimizer_parameters", "optimizer args", optimizer_parameters)
    named = [own_names.PREFIX + name.casefold() for name in (*shipped_presets(), *registry.names())]
    for name in (own_names.PLAIN, own_names.CLASS_PATH, *named):
        module.optimizer_choices[name] = {"precision": "any", "default_settings": {}, "class": build}


def _keys(args: Any) -> Keys:
    return lambda key: getattr(args, key, None)


def _switch_averages(plugin: Plugin, module: Any) -> None:
    """Call `train()` and `eval()` for ours. A row's is_schedulefree would too, but makes resumes ignore a new rate."""

    def switch(mode: str, call: Call) -> None:
        call()
        plugin.trainer = call["self"]
        _set_mode(plugin.trainer, mode)

    def final_lora(call: Call) -> Any:
        """SimpleTuner copies the finished LoRA's weights before it switches to evaluation."""
        if plugin.trainer is not None:
            _set_mode(plugin.trainer, "eval")
        return call()

    def final_model(call: Call) -> Any:
        """Under FSDP2 it gathers the whole model before that too, and then only its first rank switches."""
        _set_mode(call["self"], "eval")
        return call()

    def resume(call: Call) -> Any:
        if getattr(call["self"].config, "use_fsdp", False):
            wrap(call["self"].accelerator, "load_state", "input_dir", partial(load_shards, call["self"]))
        with stop_as_error():
            return call()

    def load_shards(trainer: Any, call: Call) -> Any:
        """Its checkpoints are from eval mode, and torch reads only the keys that the new optimizer has."""
        from torch.distributed.checkpoint.state_dict import _init_optim_state

        stop_for_shards(trainer.optimizer, Path(call["input_dir"]))
        for prepared in _with_averages(trainer):
            _init_optim_state(prepared.optimizer)
            prepared.eval()
        return call()

    wrap(module.Trainer, "init_resume_checkpoint", "self", resume)
    wrap(module, "get_peft_model_state_dict", "", final_lora)
    wrap(module.Trainer, "_fsdp2_full_export_failure_guard", "self", final_model)
    for mode in ("train", "eval"):
        wrap(module.Trainer, f"mark_optimizer_{mode}", "self", partial(switch, mode))


def _set_mode(trainer: Any, mode: str) -> None:
    for optimizer in _with_averages(trainer):
        getattr(optimizer, mode)()


def _with_averages(trainer: Any) -> Iterator[Any]:
    main_name = trainer.config.optimizer
    side_name = getattr(trainer.config, "lyrics_embedder_optimizer", None) or main_name
    for name, held in ((main_name, "optimizer"), (side_name, "sidecar_optimizer")):
        if own_names.is_ours(name) and has_average(optimizer := getattr(trainer, held, None)):
            yield optimizer


SITES = (
    SeamSite(Seam.FACTORY, f"{_TRAINING}.optimizer_param", "optimizer_choices", _add_rows),
    SeamSite(Seam.AVERAGES, f"{_TRAINING}.trainer", "Trainer", _switch_averages),
    SeamSite(Seam.BEST, f"{_TRAINING}.trainer", "Trainer", keep_best),
)
