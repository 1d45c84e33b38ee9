"""Where keep_best enters a run of SimpleTuner."""

from pathlib import Path
from typing import Any

from stepforge.best.settings import wanted
from stepforge.errors import ConfigError
from stepforge.jobs.trainers.simpletuner.held_out import best_hazards, read_json
from stepforge.options.best import BEST_DEFAULTS
from stepforge.plugins.attaching.wrapping import Call, wrap
from stepforge.trainer_files.common import own_names
from stepforge.trainer_files.common.class_file import best_among
from stepforge.trainer_files.kohya import optimizer_args


def split_config(args: Any) -> tuple[dict[str, Any], str]:
    """The settings of keep_best in optimizer_config, and the rest of it for one of SimpleTuner's own optimizers."""
    text = args.optimizer_config or ""
    if own_names.is_ours(args.optimizer):  # SimpleTuner's parser fails on a path and on a list
        return best_among(optimizer_args.parse(text, heeds_escapes=False)), ""
    ours = [item for item in text.split(",") if item.partition("=")[0].strip() in BEST_DEFAULTS]
    rest = ",".join(item for item in text.split(",") if item not in ours)
    return best_among(optimizer_args.parse(ours, heeds_escapes=False)), rest


def _refuse_unfit(trainer: Any) -> None:
    keys = vars(trainer.config) | {"num_processes": trainer.accelerator.num_processes}
    if trainer.accelerator.distributed_type.name == "DEEPSPEED":  # accelerate's own config can switch it on
        keys["deepspeed_config"] = True
    path = Path(trainer.config.data_backend_config)
    datasets = read_json(path) if path.is_file() else None  # SimpleTuner says so itself
    if problems := [hazard.problem for hazard in best_hazards(keys.get, datasets)]:
        raise ConfigError(*problems)


def keep_best(plugin: Any, module: Any) -> None:
    def before_models_load(call: Call) -> Any:
        if split_config(call["self"].config)[0].get("keep_best"):
            _refuse_unfit(call["self"])
        return call()

    def resume(call: Call) -> Any:
        def remember(_models: Any, folder: str) -> None:
            plugin.resumed_from = folder

        plugin.keeper = plugin.resumed_from = None
        with call["self"].accelerator.register_load_state_pre_hook(remember):
            return call()

    def train(call: Call) -> Any:
        trainer = call["self"]
        settings = wanted([trainer.optimizer, trainer.sidecar_optimizer], split_config(trainer.config)[0])
        if not settings.keep_best:
            return call()
        from stepforge.plugins.simpletuner.scoring import as_handed_over, keeper_for

        _refuse_unfit(trainer)  # a preset's settings are known only now
        keeper = keeper_for(trainer, settings)
        trainer.mark_optimizer_train()  # a checkpoint holds the optimizer's average
        keeper.start(trainer.state["global_step"], plugin.resumed_from)
        plugin.keeper, plugin.last = keeper, as_handed_over(trainer)
        # Inside the hook, the average gets into the manifest, and is written before the checkpoint counts as whole.
        with trainer.accelerator.register_save_state_pre_hook(lambda _models, _weights, to: keeper.back_up(to)):
            return call()

    def after_step(call: Call) -> Any:
        """SimpleTuner calls this once in each step, after its EMA and before any checkpoint."""
        trainer = call["self"]
        if plugin.keeper and plugin.keeper.step(trainer.train_loss):
            trainer.config.max_train_steps = trainer.state["global_step"]
        return call()

    def before_last_save(call: Call) -> Any:
        keeper, plugin.keeper = plugin.keeper, None
        if keeper:
            keeper.finish(plugin.last)
        return call()

    wrap(module.Trainer, "init_resume_checkpoint", "self", resume)
    wrap(module.Trainer, "_consume_manual_checkpoint_request", "self", after_step)
    wrap(module, "get_peft_model_state_dict", "", before_last_save)  # the first call after the loop, for a LoRA
    wrap(module.Trainer, "_fsdp2_full_export_failure_guard", "self", before_last_save)  # and for every other run
    wrap(module.Trainer, "init_preprocessing_models", "self", before_models_load)
    wrap(module.Trainer, "train", "self", train)
