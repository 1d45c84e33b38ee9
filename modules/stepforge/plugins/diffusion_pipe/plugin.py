"""The seams of diffusion-pipe (commit 8f83dbf).

Its optimizer factory is a local function of its script, so the plugin reaches it only when the script passes it to
DeepSpeed.
"""

import os
import sys
from dataclasses import dataclass, field
from typing import Any

from stepforge.best.settings import BestSettings, wanted
from stepforge.errors import ConfigError
from stepforge.notices import silenced
from stepforge.options.best import split_best
from stepforge.plugins.attaching.averages import averaged, has_average
from stepforge.plugins.attaching.seams import Attachment, BaseSeam, SeamSite
from stepforge.plugins.attaching.wrapping import Call, wrap, wrapped
from stepforge.trainer_files.common import own_names
from stepforge.trainer_files.common.class_file import best_among
from stepforge.trainer_files.diffusion_pipe import HALF_LIFE, RELEASE, TAKEOVER, arguments_in, classes

SEED_VARIABLE = "STEPFORGE_DIFFUSION_PIPE_SEED"  # it has no seed of its own, and the runs of a sweep must share one


class Seam(BaseSeam):
    FACTORY = "stepforge builds no optimizer"
    AVERAGES = "averaged weights reach no saved model"
    START = "a sweep's runs share no seed, and keep_best cannot check the config"


@dataclass
class Plugin(Attachment):
    optimizers: list[Any] = field(default_factory=list)  # ours

    def with_averages(self, call: Call) -> Any:
        with averaged(self.optimizers):
            return call()


def _watch_start(_: Plugin, __: Any) -> None:
    """The script starts DeepSpeed just after it has read its config, and before it loads a model."""
    import deepspeed

    def init_distributed(call: Call) -> Any:
        script = vars(sys.modules["__main__"])
        if "get_most_recent_run_dir" in script:  # other programs use its modules too
            _best_settings(script["config"])
            if SEED_VARIABLE in os.environ:
                wrap(script["dataset_util"].DatasetManager, "cache", "", _seed_after)
        return call()

    wrap(deepspeed, "init_distributed", "", init_distributed)


def _seed_after(caching: Call) -> None:
    """Only a run that fills the cache draws numbers for that."""
    from deepspeed.runtime.utils import set_random_seed

    caching()
    set_random_seed(int(os.environ[SEED_VARIABLE]) + int(os.environ.get("RANK", "0")))


def _best_settings(config: dict[str, Any]) -> BestSettings:
    """Taken from the config and its preset, since a stage that trains nothing has no optimizer to ask."""
    from stepforge.jobs.trainers.diffusion_pipe import NO_EVAL
    from stepforge.presets.formats import read_named

    table = config.get("optimizer", {})
    name, given = str(table.get("type")), best_among(table)
    if own_names.is_ours(name):
        with silenced():
            selectors = own_names.with_selector(name, _selectors(table))
            base = own_names.selected(selectors, lambda source: read_named(source).optimizer)
            given = split_best(base.settings())[0] | given
    settings = wanted([], given)
    if settings.keep_best and not config.get("eval_datasets"):
        raise ConfigError(NO_EVAL)
    return settings


def _replace_factory(plugin: Plugin, _: Any) -> None:
    from deepspeed.runtime.engine import DeepSpeedEngine

    def configure(call: Call) -> Any:
        script = getattr(call["client_optimizer"], "__globals__", {})
        settings, table = _best_settings(script.get("config", {})), script.get("config", {}).get("optimizer", {})
        for key in split_best(table)[0]:
            del table[key]
        result = build(call, script, table)
        wanted(plugin.optimizers)  # or one whose preset has keep_best on would refuse to step
        if settings.keep_best:
            from stepforge.plugins.diffusion_pipe.keeping import Keeping

            plugin.require(Seam.START)
            Keeping(script, settings, plugin.optimizers)
        return result

    def build(call: Call, script: dict[str, Any], table: dict[str, Any]) -> Any:
        name = str(table.get("type"))
        if own_names.is_ours(name):
            return _configure(plugin, call, script, name, own_names.with_selector(name, _selectors(table)))
        if TAKEOVER.is_requested(name, takes_all=plugin.takes_all) and not plugin.faults:
            built = classes()[name.casefold()]
            if ours := TAKEOVER.our_arguments(name, built, arguments_in(table)):
                # The script takes roots of the file's betas and may compute beta2, so they stay in its table.
                kept = {key: table[key] for key in ("lr", "betas", RELEASE, HALF_LIFE) if key in table}
                ours = {key: value for key, value in ours.items() if "betas" not in kept or key[:-1] != "beta"}
                script["config"]["optimizer"] = {"type": own_names.PLAIN, "lr": built.rate, **kept}
                try:
                    result = _configure(plugin, call, script, own_names.PLAIN, ours)
                finally:
                    script["config"]["optimizer"] = table
                _mark_taken_over(plugin, table)
                return result
        return call()

    wrap(DeepSpeedEngine, "_configure_optimizer", "client_optimizer", configure)


def _mark_taken_over(plugin: Plugin, table: dict[str, Any]) -> None:
    from stepforge.factory.following import mark_taken_over

    for optimizer in plugin.optimizers:
        mark_taken_over(optimizer, None, {**table, "foreach": False} if table.get(RELEASE) else table)


def _selectors(table: dict[str, Any]) -> dict[str, Any]:
    return {key: table[key] for key in own_names.SELECTORS if key in table}


def _configure(plugin: Plugin, call: Call, script: dict[str, Any], name: str, fixed: dict[str, Any]) -> Any:
    """Have the script build ours, by adding `name` to pytorch_optimizer, where it looks up unknown names."""
    import pytorch_optimizer

    from stepforge.plugins.diffusion_pipe.optimizer_patches import patch_optimizer
    from stepforge.plugins.optimizer import Optimizer, TrainerContext

    table = script["config"]["optimizer"]
    releases = bool(table.get(RELEASE))
    resets = getattr(script.get("args"), "reset_optimizer_params", False)
    context, plugin.optimizers = TrainerContext(RELEASE, steps_in_backward=releases, splits_model=releases), []

    def build(params: Any, **arguments: Any) -> Any:
        optimizer = Optimizer(params, **{**fixed, **arguments})
        patch_optimizer(optimizer, gradient_release=releases, keeps_settings=resets)
        plugin.optimizers.append(optimizer)
        return optimizer

    def with_rates(call: Call) -> list[Any]:
        """Give each group a rate. Gradient release needs one, and most of diffusion-pipe's models set none."""
        return [{"lr": table.get("lr"), **group} if isinstance(group, dict) else group for group in call()]

    if releases and "model" in script:
        wrap(script["model"], "get_param_groups", "", with_rates)
    setattr(pytorch_optimizer, name, build)
    with context.active():
        result = call()
    if any(map(has_average, plugin.optimizers)):
        plugin.require(Seam.AVERAGES)
        if "evaluate" not in script:
            raise ConfigError("diffusion-pipe has changed, and would evaluate without the averaged weights.")
        script["evaluate"] = wrapped(script["evaluate"], "", plugin.with_averages)
    return result


def _switch_averages(plugin: Plugin, module: Any) -> None:
    wrap(module.Saver, "save_model", "", plugin.with_averages)


SITES = (
    SeamSite(Seam.FACTORY, "utils.saver", "Saver", _replace_factory),
    SeamSite(Seam.AVERAGES, "utils.saver", "Saver", _switch_averages),
    SeamSite(Seam.START, "utils.saver", "Saver", _watch_start),
)
