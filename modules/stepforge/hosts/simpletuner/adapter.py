"""Attaches to SimpleTuner (commit bc8e6ab), whose table of optimizers gets a row for each entry and preset."""

import copy
from typing import Any

from stepforge import registry
from stepforge.errors import ConfigError
from stepforge.hosts.attaching.seams import Attachment, BaseSeam, Place
from stepforge.hosts.attaching.takeover import taken_over
from stepforge.hosts.attaching.wrapping import Call, parameters_of, wrap
from stepforge.hosts.common import own_names
from stepforge.hosts.sd_scripts import optimizer_args
from stepforge.hosts.simpletuner.file import clash
from stepforge.hosts.simpletuner.names import rows
from stepforge.presets.locating import shipped_presets

_MODULE = "simpletuner.helpers.training.optimizer_param"
_TAKEN = ("torch-adamw", "torch-adam", "bnb-adamw8bit", "bnb-adam8bit", "bnb-lion8bit")


class Seam(BaseSeam):
    FACTORY = "stepforge builds no optimizer"


Host = Attachment


def _build(params: Any, **arguments: Any) -> Any:
    from stepforge.hosted import Hosting, Optimizer

    with Hosting(fused_by="hooks that SimpleTuner has only for optimi").applied():
        return Optimizer(params, **arguments)


def _add_rows(host: Host, module: Any) -> None:
    """The rows come last, so that a SimpleTuner which has changed does not know our names at all."""
    parameters_of(module.is_lr_schedulefree, "optimizer")

    def optimizer_parameters(call: Call) -> Any:
        name, args = call["optimizer"], call["args"]
        if name in ours:
            if fault := _clash(args):
                raise ConfigError(f"{name} cannot run with {fault}. Switch that off.")
            call.arguments["args"] = bare = copy.copy(args)
            bare.optimizer_config = None  # its own reader fails on a path and on a list
            kind, details = call()
            arguments = {**optimizer_args.parse(args.optimizer_config), **details["default_settings"]}
            return kind, {**details, "default_settings": own_names.with_selector(name, arguments)}
        return call()

    def determine_class(call: Call) -> Any:
        name, args = call["args"].optimizer, call["args"]
        if name in ours and call["use_deepspeed_optimizer"]:
            raise ConfigError(f"DeepSpeed would build an optimizer of its own in place of {name}. Remove one of them.")
        arguments, kind = call()
        name = args.optimizer  # it may have fallen back on another
        if host.takes_all and name in _TAKEN and not (call["use_deepspeed_optimizer"] or _clash(args)):
            rate = {"lr": arguments["lr"]} if "lr" in arguments else {}
            if taken := taken_over(name, rows()[name], arguments):
                return {**taken, **rate}, _build
        return arguments, kind

    wrap(module, "determine_optimizer_class_with_config", "args use_deepspeed_optimizer", determine_class)
    named = (own_names.PREFIX + name.casefold() for name in (*shipped_presets(), *registry.names()))
    ours = {own_names.PLAIN: None, own_names.CLASS_PATH: None, **dict.fromkeys(named)}
    wrap(module, "optimizer_parameters", "optimizer args", optimizer_parameters)
    # is_schedulefree has it call eval() and train(), which any preset may need. It leaves the schedule on.
    row = {"precision": "any", "is_schedulefree": True, "class": _build}
    module.optimizer_choices.update({name: {**row, "default_settings": {}} for name in ours})


def _clash(args: Any) -> str:
    return clash(lambda key: getattr(args, key, None))


PLACES = (Place(Seam.FACTORY, _MODULE, "optimizer_choices", _add_rows),)
