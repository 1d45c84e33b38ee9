"""Attaches to ai-toolkit (commit 27a03a9)."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from stepforge import registry
from stepforge.errors import ConfigError, StateError
from stepforge.hosts.ai_toolkit.file import TAKEOVER, classes
from stepforge.hosts.attaching.averages import averaged, has_average, train
from stepforge.hosts.attaching.seams import Attachment, BaseSeam, Place
from stepforge.hosts.attaching.wrapping import Call, wrap
from stepforge.hosts.common import own_names
from stepforge.hosts.common.optimizer_class import with_texts_marked
from stepforge.hosts.common.trainer_file import RATE
from stepforge.notices import print_directly, warn

_KNOWN_PARAMETERS = ("params", "optimizer_type", "learning_rate", "optimizer_params")


class Seam(BaseSeam):
    FACTORY = "stepforge builds no optimizer"
    AVERAGES = "averaged weights reach no sample or saved model"
    RESUME = "a run would go on with fresh state after its optimizer.pt failed to load"


@dataclass
class Host(Attachment):
    optimizer: Any = None  # the latest, if it is ours
    load_fault: str | None = None  # None once it has loaded

    def optimizers_of(self, process: Any) -> list[Any]:
        """The process has it inside accelerate's wrapper."""
        held = (process.optimizer, getattr(process.optimizer, "optimizer", None))
        return [self.optimizer] if self.optimizer is not None and self.optimizer in held else []


def _replace_factory(host: Host, module: Any) -> None:
    print_directly()  # every job imports its captioners, which silence the process

    def get_optimizer(call: Call) -> Any:
        name, rate = call["optimizer_type"].casefold(), float(call["learning_rate"])
        arguments: Any = dict(call["optimizer_params"] or {})
        unknown = call.given_besides(*_KNOWN_PARAMETERS)
        if own_names.is_ours(name):
            if unknown:
                raise ConfigError(f"ai-toolkit now also gives its optimizers {unknown[0]}. Upgrade stepforge.")
            return _build(host, call["params"], rate, own_names.with_selector(name, arguments))
        _refuse_bare_entry(name)
        is_taken = host.takes_all and TAKEOVER.has(name) and not (unknown or host.faults)
        if is_taken and (
            ours := TAKEOVER.our_arguments(name, classes()[name], with_texts_marked(arguments), {RATE: rate}.get)
        ):
            return _build(host, call["params"], rate, ours)
        return call()

    wrap(module, "get_optimizer", " ".join(_KNOWN_PARAMETERS), get_optimizer)


def _refuse_bare_entry(name: str) -> None:
    """ai-toolkit would build its Prodigy for any name that starts so."""
    if name not in classes() and registry.has(name):
        raise ConfigError(f"ai-toolkit has no {name}. For stepforge's, write {own_names.name_of(registry.get(name))}.")


def _build(host: Host, params: Any, rate: float, arguments: dict[str, Any]) -> Any:
    from stepforge.hosted import Hosting, Optimizer

    host.require(Seam.RESUME)
    with Hosting(fused_by="hooks that ai-toolkit does not have").applied():
        optimizer: Any = Optimizer(params, rate, **arguments)
    if has_average(optimizer):
        host.require(Seam.AVERAGES)
        train([optimizer])  # the libraries' classes start in eval mode
    if "d" in optimizer.param_groups[0]:  # it logs this where it exists
        optimizer.get_learning_rates = lambda: [group["d"] * group["lr"] for group in optimizer.param_groups]

    def load_state_dict(call: Call) -> None:
        try:
            call()
        except Exception as error:
            host.load_fault = str(error)
            raise
        host.load_fault = None

    wrap(optimizer, "load_state_dict", "", load_state_dict)
    host.optimizer, host.load_fault = optimizer, "The file cannot be read."
    return optimizer


def _switch_averages(host: Host, module: Any) -> None:
    def with_averages(call: Call) -> Any:
        with averaged(host.optimizers_of(call["self"])):
            return call()

    process = module.BaseSDTrainProcess
    for method in ("save", "sample", *["validate"] * hasattr(process, "validate")):
        wrap(process, method, "self", with_averages)


def _guard_resume(host: Host, module: Any) -> None:
    """`setup_ema` is its first call after the load, which it does inside a `try` that swallows every error."""

    def setup_ema(call: Call) -> Any:
        process = call["self"]
        if optimizers := host.optimizers_of(process):
            path = Path(process.save_root, "optimizer.pt")
            starts_afresh = process.network is not None and process.network.did_change_weights
            if host.load_fault and path.exists() and not starts_afresh:
                raise StateError(
                    f"{path} did not load, and the next save would overwrite it. {host.load_fault} "
                    "To go on with fresh optimizer state, move that file away."
                )
            train(optimizers)  # it was saved with the averages in the model
            if process.train_config.ema_config.use_ema and has_average(host.optimizer):
                warn("ema_config is on, so samples and saves hold ai-toolkit's average and not the optimizer's.")
        return call()

    wrap(module.BaseSDTrainProcess, "setup_ema", "self", setup_ema)


PLACES = (
    Place(Seam.FACTORY, "toolkit.optimizer", "get_optimizer", _replace_factory),
    Place(Seam.AVERAGES, "jobs.process.BaseSDTrainProcess", "BaseSDTrainProcess", _switch_averages),
    Place(Seam.RESUME, "jobs.process.BaseSDTrainProcess", "BaseSDTrainProcess", _guard_resume),
)
