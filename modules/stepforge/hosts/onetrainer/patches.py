"""The plugin's seams in OneTrainer."""

from stepforge.hosts.attaching.seams import Place
from stepforge.hosts.onetrainer import config_patches, loading, training_patches, window_patches
from stepforge.hosts.onetrainer.host import Host as Host, Seam as Seam

_UNDER_MODULES = (
    Place(Seam.ENTRIES, "util.enum.Optimizer", "Optimizer", config_patches.add_entries),
    Place(Seam.FUSED_BACK_PASS, "util.enum.Optimizer", "Optimizer", config_patches.allow_fused_back_pass),
    Place(Seam.RATE_LOG, "util.enum.Optimizer", "Optimizer", config_patches.log_step_size),
    Place(Seam.SETTINGS, "util.config.TrainConfig", "TrainOptimizerConfig", config_patches.add_fields),
    Place(Seam.CONFIG_LOADING, "util.config.TrainConfig", "TrainConfig", loading.follow_loading),
    Place(Seam.DEFAULTS, "util.optimizer_util", "OPTIMIZER_DEFAULT_PARAMETERS", config_patches.add_defaults),
    Place(Seam.FACTORY, "util.create", "create_optimizer", training_patches.replace_factory),
    Place(Seam.MUON_SPLIT, "util.create", "create_optimizer", training_patches.check_muon_split),
    Place(Seam.SCHEDULE, "util.create", "create_lr_scheduler", training_patches.follow_schedule),
    Place(Seam.STATE_PLACEMENT, "util.torch_util", "optimizer_to_device_", training_patches.keep_state_in_place),
    Place(
        Seam.LAYER_OFFLOADING,
        "util.LayerOffloadConductor",
        "LayerOffloadConductor",
        training_patches.order_layer_transfers,
    ),
    Place(Seam.EMA, "module.EMAModule", "EMAModuleWrapper", training_patches.widen_ema),
    Place(Seam.MODEL_SETUP, "util.optimizer_util", "init_model_parameters", training_patches.guard_setup),
    Place(Seam.RUN_START, "trainer.GenericTrainer", "GenericTrainer", training_patches.guard_start),
    Place(Seam.RUN_START, "trainer.MultiTrainer", "MultiTrainer", training_patches.guard_start),
    Place(Seam.WINDOW, "ui.BaseOptimizerParamsWindowView", "BaseOptimizerParamsWindowView", window_patches.extend),
    Place(Seam.WINDOW, "ui.OptimizerParamsWindow", "OptimizerParamsWindow", window_patches.extend_older, True),
    Place(
        Seam.AUXILIARY_WINDOW, "ui.BaseMuonAdamWindowView", "BaseMuonAdamWindowView", window_patches.extend_auxiliary
    ),
    Place(Seam.AUXILIARY_WINDOW, "ui.MuonAdamWindow", "MuonAdamWindow", window_patches.extend_older_auxiliary, True),
)
PLACES = tuple(place._replace(module=f"modules.{place.module}") for place in _UNDER_MODULES)
