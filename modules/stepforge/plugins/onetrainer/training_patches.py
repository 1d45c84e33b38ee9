"""What the plugin changes in how OneTrainer builds its optimizer, places its state, averages and offloads layers."""

from collections.abc import Iterable, Mapping
from typing import Any
from weakref import WeakSet

from stepforge.errors import ConfigError, StepforgeError
from stepforge.notices import note, start_run
from stepforge.options.auxiliary import has_auxiliary
from stepforge.plugins.attaching.wrapping import Call, parameters_of, wrap
from stepforge.plugins.leaving.finding import is_ours
from stepforge.plugins.leaving.guard import convert_command
from stepforge.plugins.onetrainer import best_patches
from stepforge.plugins.onetrainer.attachment import Plugin, Seam
from stepforge.plugins.onetrainer.loading import refuse_loss
from stepforge.plugins.onetrainer.run import Backup, Run
from stepforge.utils.commands import own_command

_FOR_FACTORY = ("parameter_group_collection", "state_dict", "config", "layer_key_fn", "model")
_FOR_SPLIT = ("parameters", "config", "layer_key_fn", "model")
_FOR_SCHEDULE = "optimizer warmup_steps num_epochs approximate_epoch_length gradient_accumulation_steps"
_STREAMS = ("_LayerOffloadConductor__layer_transfer_stream", "_LayerOffloadConductor__train_stream")

_ours: WeakSet[Any] = WeakSet()
_following_share: WeakSet[Any] = WeakSet()


# The factory


def replace_factory(plugin: Plugin, module: Any) -> None:
    """Wrap `create_optimizer`. If it has changed too much, it is still guarded against runs that need us."""
    try:
        from stepforge.plugins.onetrainer import factory

        parameters_of(module.create_optimizer, " ".join(_FOR_FACTORY[:3]))
    except Exception:
        wrap(module, "create_optimizer", "", lambda call: _guarded(plugin, call))
        raise

    def create_optimizer(call: Call) -> Any:
        plugin.running, plugin.fuses = None, False
        collection, backup, config = (call[name] for name in _FOR_FACTORY[:3])
        changes = [f"create_optimizer is given {name}" for name in call.given_besides(*_FOR_FACTORY)]
        needed = ("parameters_for_optimizer", "unique_name_mapping")
        changes += [f"its parameter groups have no {name}" for name in needed if not hasattr(collection, name)]
        run = _decide(plugin, config, backup, changes)
        if run is None:
            return call()
        if getattr(config.optimizer.optimizer, "is_adv", False) and hasattr(module, "tag_peft_parameters"):
            _call_by_name(module.tag_peft_parameters, call.arguments)
        groups = collection.parameters_for_optimizer(config)
        if has_auxiliary(run.entry.defaults):
            groups, _ = _call_by_name(module.split_parameters_for_muon, {**call.arguments, "parameters": groups})
        optimizer = factory.build(run, groups, collection.unique_name_mapping, backup)
        plugin.running, plugin.fuses = run.name, bool(run.block.get("fused_back_pass"))
        _ours.add(optimizer)
        if run.follows_share:
            _following_share.add(optimizer)
        return optimizer

    wrap(module, "create_optimizer", "", create_optimizer)


def check_muon_split(plugin: Plugin, module: Any) -> None:
    """Raise if we cannot supply the parameters of OneTrainer's `split_parameters_for_muon`."""
    given = {*parameters_of(module.create_optimizer), "parameters"} & {*_FOR_SPLIT}
    if others := set(parameters_of(module.split_parameters_for_muon, "parameters")) - given:
        raise TypeError(f"split_parameters_for_muon now takes {', '.join(sorted(others))}")


def follow_schedule(plugin: Plugin, module: Any) -> None:
    def create_lr_scheduler(call: Call) -> Any:
        """Turn a warm-up that is a share of the run into steps. The run's length is known only here."""
        optimizer, share, epochs, epoch_length, accumulation = (call[name] for name in _FOR_SCHEDULE.split())
        for group in optimizer.param_groups if optimizer in _following_share else ():
            group["k_warmup_steps"] = float(int(share * (epochs * epoch_length // accumulation)))
        return call()

    wrap(module, "create_lr_scheduler", _FOR_SCHEDULE, create_lr_scheduler)


def _call_by_name(function: Any, arguments: Mapping[str, Any]) -> Any:
    return function(**{name: arguments[name] for name in parameters_of(function) if name in arguments})


def _decide(plugin: Plugin, config: Any, backup: Backup | None, objections: Iterable[str] = ()) -> Run | None:
    """The run, if we are to build it. Otherwise, any state of ours in the backup is converted for OneTrainer."""
    run = _read(plugin, config)
    if run is None:
        if any(map(is_ours, (backup or {}).get("param_groups", ()))):
            raise ConfigError(f"The backup holds stepforge's state. Convert it with: {convert_command()}")
        return None
    if run.is_ours_to_build(backup, objections):
        return run
    if backup is not None and any(map(is_ours, run.saved_groups(backup))):
        from stepforge.plugins.onetrainer.convert import to_stock

        converted, lost = to_stock(backup, run.block, only=run.name)
        backup.update(converted)
        note(" ".join([f"OneTrainer's own {run.name} goes on from the state that stepforge saved.", *lost]))
    return None


def _read(plugin: Plugin, config: Any) -> Run | None:
    """The run of a config, or None if it has no optimizer or has changed so that we cannot find it."""
    try:
        run = Run(plugin, config.to_dict())
        name = run.block["optimizer"]
    except (AttributeError, KeyError, TypeError) as error:
        message = f"stepforge cannot find the optimizer in this OneTrainer's config ({error!r})"
        if plugin.takes_all:
            raise ConfigError(f"{message}. Upgrade it, or run: {own_command('detach', 'onetrainer')}") from None
        note(f"{message}, so OneTrainer builds its own.")
        return None
    if name is None:
        return None
    refuse_loss(config, name)
    if run.is_wanted and run.fuses_only_in_window:
        note(f"Layer offloading needs a fused back pass, so it is on, as optimizer_defaults has it for {name}.")
        config.optimizer.fused_back_pass = True
        return Run(plugin, config.to_dict())
    return run


# Guards, for a OneTrainer whose factory we cannot replace. They find their arguments by attributes, not by name.


def guard_start(plugin: Plugin, module: Any) -> None:
    def start(call: Call) -> Any:
        start_run()  # OneTrainer's window trains one run after another in the same process
        try:
            if hasattr(call["self"], "config") and (run := _read(plugin, call["self"].config)):
                run.check_early()
                best_patches.check_early(plugin, run.data)
            return call()
        except StepforgeError as error:
            plugin.refusal = str(error)  # the window itself only points to the console
            raise

    wrap(getattr(module, "GenericTrainer", None) or module.MultiTrainer, "start", "self", start)


def guard_setup(plugin: Plugin, module: Any) -> None:
    wrap(
        module,
        "init_model_parameters",
        "",
        lambda call: _guarded(plugin, call) if Seam.FACTORY in plugin.faults else call(),
    )


def _guarded(plugin: Plugin, call: Call) -> Any:
    given = list(call.arguments.values())
    given += [getattr(each, name, None) for each in given for name in ("train_config", "optimizer_state_dict")]
    config = next((each for each in given if hasattr(each, "to_dict") and hasattr(each, "optimizer")), None)
    if config is not None:
        _decide(
            plugin, config, next((each for each in given if isinstance(each, dict) and "param_groups" in each), None)
        )
    return call()


# Memory


def keep_state_in_place(plugin: Plugin, module: Any) -> None:
    """Stop OneTrainer from moving our state. The core places it, and offloaded state would not fit on the card."""
    wrap(module, "optimizer_to_device_", "optimizer", lambda call: None if call["optimizer"] in _ours else call())


def widen_ema(plugin: Plugin, module: Any) -> None:
    from stepforge.plugins.onetrainer import ema

    ema.keep_in_fp32(plugin, module.EMAModuleWrapper)


def order_layer_transfers(plugin: Plugin, module: Any) -> None:
    """Make layer transfers wait for the fused step.

    OneTrainer offloads a layer once its forward is recomputed, which is before its backward and its fused step. All
    transfers are scheduled as the next layer begins. By then that step is queued, so they can wait for it.
    """
    conductor = module.LayerOffloadConductor
    if missing := [name for name in _STREAMS if name not in conductor.__init__.__code__.co_names]:
        raise AttributeError(f"LayerOffloadConductor has no {missing[0].partition('__')[2]}")

    def before_layer(call: Call) -> Any:
        transfers, training = (getattr(call["self"], name) for name in _STREAMS)
        if plugin.fuses and transfers is not None:
            transfers.wait_stream(training)
        return call()

    wrap(conductor, "before_layer", "self", before_layer)
