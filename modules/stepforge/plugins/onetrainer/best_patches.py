"""Starts keep_best with OneTrainer's loop, and refuses a run in which it could not work."""

from collections.abc import Mapping
from typing import Any

from stepforge.best.settings import BestSettings, wanted
from stepforge.errors import ConfigError, Problem, StepforgeError
from stepforge.options.best import split_best
from stepforge.plugins.attaching.wrapping import Call, wrap
from stepforge.plugins.onetrainer.attachment import Plugin, Seam

_FOR_STEPS = "num_epochs approximate_epoch_length gradient_accumulation_steps"


def settings_in(data: Mapping[str, Any]) -> BestSettings:
    return wanted([], split_best(data.get("optimizer") or {})[0])


def obstacle_in(data: Mapping[str, Any]) -> Problem | None:
    """Why keep_best is on and has nothing to score."""
    if not settings_in(data).keep_best or data.get("only_cache"):
        return None
    from stepforge.jobs.job import Lookup
    from stepforge.jobs.trainers.onetrainer.concepts import lack_of_validation

    return lack_of_validation(data, Lookup())


def check_early(plugin: Plugin, data: Mapping[str, Any]) -> None:
    if problem := obstacle_in(data):
        raise ConfigError(problem)
    if settings_in(data).keep_best:
        plugin.require(Seam.KEEP_BEST)


def follow_training(plugin: Plugin, module: Any) -> None:
    ranks = module.multi

    def train(call: Call) -> Any:
        trainer, block = call["self"], getattr(call["self"].config, "optimizer", None)
        if not (getattr(block, "keep_best", False) and ranks.is_master()):
            return call()
        if not (settings := settings_in(trainer.config.to_dict())).keep_best:  # OneTrainer keeps a text such as "off"
            return call()
        from stepforge.plugins.onetrainer.best import BestRun

        # Several GPUs must hear a command at the same step, so it goes where the Stop button puts it.
        run = BestRun(plugin, trainer, settings, ranks.global_commands if ranks.is_enabled() else trainer.commands)
        plugin.begin_best = run.begin
        try:
            return run.follow(call)
        except StepforgeError as error:
            if not trainer.one_step_trained:
                plugin.refusal = str(error)
            raise
        finally:
            plugin.begin_best = None

    wrap(module.GenericTrainer, "train", "self", train)


def begin_with_schedule(plugin: Plugin, module: Any) -> None:
    """The run's length is known only here."""

    def create_lr_scheduler(call: Call) -> Any:
        epochs, epoch_length, accumulation = (call[name] for name in _FOR_STEPS.split())
        begin, plugin.begin_best = plugin.begin_best, None
        if begin is not None:
            begin(epochs * epoch_length // accumulation)
        return call()

    wrap(module, "create_lr_scheduler", _FOR_STEPS, create_lr_scheduler)
