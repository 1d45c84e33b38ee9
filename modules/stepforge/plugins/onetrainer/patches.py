"""The plugin's seams in OneTrainer."""

from stepforge.plugins.attaching.seams import SeamSite
from stepforge.plugins.onetrainer import (
    best_patches,
    checking,
    config_patches,
    loading,
    start_button,
    training_patches,
    window_patches,
)
from stepforge.plugins.onetrainer.attachment import Plugin as Plugin, Seam as Seam

_UNDER_MODULES = (
    SeamSite(Seam.ENTRIES, "util.enum.Optimizer", "Optimizer", config_patches.add_entries),
    SeamSite(Seam.FUSED_BACK_PASS, "util.enum.Optimizer", "Optimizer", config_patches.allow_fused_back_pass),
    SeamSite(Seam.RATE_LOG, "util.enum.Optimizer", "Optimizer", config_patches.log_step_size),
    SeamSite(Seam.SETTINGS, "util.config.TrainConfig", "TrainOptimizerConfig", config_patches.add_fields),
    SeamSite(Seam.CONFIG_LOADING, "util.config.TrainConfig", "TrainConfig", loading.follow_loading),
    SeamSite(Seam.DEFAULTS, "util.optimizer_util", "OPTIMIZER_DEFAULT_PARAMETERS", config_patches.add_defaults),
    SeamSite(Seam.FACTORY, "util.create", "create_optimizer", training_patches.replace_factory),
    SeamSite(Seam.MUON_SPLIT, "util.create", "create_optimizer", training_patches.check_muon_split),
    SeamSite(Seam.SCHEDULE, "util.create", "create_lr_scheduler", training_patches.follow_schedule),
    SeamSite(Seam.STATE_PLACEMENT, "util.torch_util", "optimizer_to_device_", training_patches.keep_state_in_place),
    SeamSite(
        Seam.LAYER_OFFLOADING,
        "util.LayerOffloadConductor",
        "LayerOffloadConductor",
        training_patches.order_layer_transfers,
    ),
    SeamSite(Seam.EMA, "module.EMAModule", "EMAModuleWrapper", training_patches.widen_ema),
    SeamSite(Seam.MODEL_SETUP, "util.optimizer_util", "init_model_parameters", training_patches.guard_setup),
    SeamSite(Seam.RUN_START, "trainer.GenericTrainer", "GenericTrainer", training_patches.guard_start),
    SeamSite(Seam.RUN_START, "trainer.MultiTrainer", "MultiTrainer", training_patches.guard_start),
    SeamSite(Seam.KEEP_BEST, "trainer.GenericTrainer", "GenericTrainer", best_patches.follow_training),
    SeamSite(Seam.KEEP_BEST, "util.create", "create_lr_scheduler", best_patches.begin_with_schedule),
    SeamSite(Seam.CHECK, "util.create", "create_trainer", checking.log_before_runs),
    SeamSite(Seam.MAIN_WINDOW, "ui.BaseTrainUIView", "BaseTrainUIView", start_button.brief_each_run),
    SeamSite(Seam.MAIN_WINDOW, "ui.TrainUI", "TrainUI", start_button.brief_each_run, True),
    SeamSite(Seam.WINDOW, "ui.BaseOptimizerParamsWindowView", "BaseOptimizerParamsWindowView", window_patches.extend),
    SeamSite(Seam.WINDOW, "ui.OptimizerParamsWindow", "OptimizerParamsWindow", window_patches.extend_older, True),
    SeamSite(
        Seam.AUXILIARY_WINDOW, "ui.BaseMuonAdamWindowView", "BaseMuonAdamWindowView", window_patches.extend_auxiliary
    ),
    SeamSite(Seam.AUXILIARY_WINDOW, "ui.MuonAdamWindow", "MuonAdamWindow", window_patches.extend_older_auxiliary, True),
)
SITES = tuple(site._replace(module=f"modules.{site.module}") for site in _UNDER_MODULES)
