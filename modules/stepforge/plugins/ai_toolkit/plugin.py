"""The plugin for ai-toolkit (commit 27a03a9)."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from stepforge import registry
from stepforge.best.settings import BestSettings, wanted
from stepforge.errors import ConfigError, StateError
from stepforge.notices import print_directly, warn
from stepforge.options.best import split_best
from stepforge.plugins.attaching.averages import averaged, has_average, train
from stepforge.plugins.attaching.seams import Attachment, BaseSeam, SeamSite
from stepforge.plugins.attaching.wrapping import Call, wrap
from stepforge.plugins.leaving.guard import stop_as_error
from stepforge.trainer_files.ai_toolkit import TAKEOVER, classes
from stepforge.trainer_files.common import own_names
from stepforge.trainer_files.common.class_file import best_among
from stepforge.trainer_files.common.optimizer_class import with_texts_marked
from stepforge.trainer_files.common.trainer_file import RATE

_KNOWN_PARAMETERS = ("params", "optimizer_type", "learning_rate", "optimizer_params")


class Seam(BaseSeam):
    FACTORY = "stepforge builds no optimizer"
    AVERAGES = "averaged weights reach no sample or saved model"
    RESUME = "a run would go on with fresh state after its optimizer.pt failed to load"
    BEST = "keep_best cannot score a run"


@dataclass
class Plugin(Attachment):
    optimizer: Any = None  # the latest, if it is ours
    load_fault: str | None = None  # why its saved state is not loaded, or None once it is
    is_running: bool = False  # whether a process of the kind that validates is running
    keeping: Any = None  # what keeps its best weights

    def optimizers_of(self, process: Any) -> list[Any]:
        """Our optimizer in a list, if this process uses it, bare or inside accelerate's wrapper."""
        held = (process.optimizer, getattr(process.optimizer, "optimizer", None))
        return [self.optimizer] if self.optimizer is not None and self.optimizer in held else []


def _replace_factory(plugin: Plugin, module: Any) -> None:
    print_directly()  # every job imports its captioners, which silence the process

    def get_optimizer(call: Call) -> Any:
        name, rate = call["optimizer_type"].casefold(), float(call["learning_rate"])
        best, arguments = split_best(call["optimizer_params"] or {})
        if best:
            call.arguments["optimizer_params"] = arguments
        if best_among(best).get("keep_best") and not plugin.is_running:
            plugin.require(Seam.BEST)
            raise ConfigError("This kind of job has no validation in ai-toolkit. Switch keep_best off.")
        unknown = call.given_besides(*_KNOWN_PARAMETERS)
        if own_names.is_ours(name):
            if unknown:
                raise ConfigError(f"ai-toolkit now also gives its optimizers {unknown[0]}. Upgrade stepforge.")
            return _build(plugin, call["params"], rate, own_names.with_selector(name, arguments))
        _refuse_bare_entry(name)
        is_taken = TAKEOVER.is_requested(name, takes_all=plugin.takes_all) and not (unknown or plugin.faults)
        if is_taken and (
            ours := TAKEOVER.our_arguments(name, classes()[name], with_texts_marked(arguments), {RATE: rate}.get)
        ):
            from stepforge.factory.following import mark_taken_over

            mark_taken_over(optimizer := _build(plugin, call["params"], rate, ours), None, arguments)
            return optimizer
        return call()

    wrap(module, "get_optimizer", " ".join(_KNOWN_PARAMETERS), get_optimizer)


def _refuse_bare_entry(name: str) -> None:
    """Refuse an entry's name without our prefix. For "prodigy_adv", ai-toolkit would build its own Prodigy."""
    if name not in classes() and registry.has(name):
        raise ConfigError(f"ai-toolkit has no {name}. For stepforge's, write {own_names.name_of(registry.get(name))}.")


def _build(plugin: Plugin, params: Any, rate: float, arguments: dict[str, Any]) -> Any:
    from stepforge.plugins.optimizer import Optimizer, TrainerContext

    plugin.require(Seam.RESUME)
    with TrainerContext(fused_switch="hooks that ai-toolkit does not have").active():
        optimizer: Any = Optimizer(params, rate, **arguments)
    if has_average(optimizer):
        plugin.require(Seam.AVERAGES)
        train([optimizer])  # the libraries' classes start in eval mode
    if "d" in optimizer.param_groups[0]:  # ai-toolkit logs get_learning_rates() if the optimizer has it
        optimizer.get_learning_rates = lambda: [group["d"] * group["lr"] for group in optimizer.param_groups]

    def load_state_dict(call: Call) -> None:
        try:
            call()
        except Exception as error:
            plugin.load_fault = str(error)
            raise
        plugin.load_fault = None

    wrap(optimizer, "load_state_dict", "", load_state_dict)
    plugin.optimizer, plugin.load_fault = optimizer, "The file cannot be read."
    return optimizer


def _switch_averages(plugin: Plugin, module: Any) -> None:
    def with_averages(call: Call) -> Any:
        with averaged(plugin.optimizers_of(call["self"])):
            return call()

    process = module.BaseSDTrainProcess
    for method in ("save", "sample", *["validate"] * hasattr(process, "validate")):
        wrap(process, method, "self", with_averages)


def _guard_resume(plugin: Plugin, module: Any) -> None:
    """Stop a run whose optimizer.pt did not load. ai-toolkit swallows that error, and calls `setup_ema` next."""

    def setup_ema(call: Call) -> Any:
        process = call["self"]
        if optimizers := plugin.optimizers_of(process):
            path = Path(process.save_root, "optimizer.pt")
            starts_afresh = process.network is not None and process.network.did_change_weights
            if plugin.load_fault and path.exists() and not starts_afresh:
                raise StateError(
                    f"{path} did not load, and the next save would overwrite it. {plugin.load_fault} "
                    "To go on with fresh optimizer state, move that file away."
                )
            train(optimizers)  # the run was saved with the averages in the model
            if process.train_config.ema_config.use_ema and has_average(plugin.optimizer):
                warn("ema_config is on, so samples and saves hold ai-toolkit's average and not the optimizer's.")
        return call()

    wrap(module.BaseSDTrainProcess, "setup_ema", "self", setup_ema)
    wrap(module.BaseSDTrainProcess, "run", "", stop_as_error()(Call.__call__))  # so that its UI shows the cause


def _keep_best(plugin: Plugin, module: Any) -> None:
    def settings_of(process: Any) -> BestSettings:
        """Refuses a run that cannot keep its best. A preset's settings show only once its optimizer is built."""
        settings = wanted(process.optimizer, best_among(process.train_config.optimizer_params or {}))
        if settings.keep_best:
            from stepforge.plugins.ai_toolkit.best import refuse_unfit

            refuse_unfit(process)
        return settings

    def run(call: Call) -> Any:
        settings_of(call["self"])
        plugin.is_running = True
        try:
            return call()
        finally:
            plugin.is_running, plugin.keeping = False, None
            vars(module).pop("range", None)

    def setup_ema(call: Call) -> Any:
        if plugin.is_running and (settings := settings_of(call["self"])).keep_best:
            from stepforge.plugins.ai_toolkit.best import Keeping

            plugin.keeping = Keeping(module, call["self"], settings)
            module.range = plugin.keeping.range
        return call()

    def save(call: Call) -> Any:
        saved = call()
        if plugin.keeping and plugin.keeping.process is call["self"]:
            plugin.keeping.back_up()
        return saved

    for wrapper in (save, setup_ema, run):
        wrap(module.BaseSDTrainProcess, wrapper.__name__, "self", wrapper)


SITES = (
    SeamSite(Seam.FACTORY, "toolkit.optimizer", "get_optimizer", _replace_factory),
    SeamSite(Seam.AVERAGES, "jobs.process.BaseSDTrainProcess", "BaseSDTrainProcess", _switch_averages),
    SeamSite(Seam.RESUME, "jobs.process.BaseSDTrainProcess", "BaseSDTrainProcess", _guard_resume),
    SeamSite(Seam.BEST, "jobs.process.BaseSDTrainProcess", "BaseSDTrainProcess", _keep_best),
)
