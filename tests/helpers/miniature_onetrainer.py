"""A stand-in for OneTrainer that has its seams and nothing else, so that tests can edit them as an update might."""

from importlib import import_module
from types import SimpleNamespace

from stand_ins import import_from, write_sources
from stepforge import OptimizerConfig, registry
from stepforge.trainer_files.onetrainer.block import block_of
from stepforge.trainer_files.onetrainer.keys import BLANKS, OTHER_DEFAULTS, STOCK, stock_settings, their_name
from support import through_file


def _window(entry):
    block = block_of(OptimizerConfig(entry.name))
    block |= {key: value for key, value in OTHER_DEFAULTS.get(entry.name, {}).items() if key != "momentum"}
    return {key: block[key] for key in (their_name(entry, name) for name in stock_settings(entry))}


WINDOWS = {name: _window(registry.get(name)) for name in STOCK}
ON = dict(use_stepforge="on", stepforge_compile=False)
OFFLOADED = {"training_method": "FINE_TUNE", "unet": {"train": True, "offload_fraction": 0.5}}

SOURCES = {
    "util/enum/Optimizer.py": f"""
from enum import Enum
class Optimizer(Enum):
    {"; ".join(f"{name} = {name!r}" for name in STOCK)}
    @property
    def is_adaptive(self): return "PRODIGY" in self.name
    def supports_fused_back_pass(self): return self.name.endswith("_ADV") or self.name in ("ADAMW", "ADAFACTOR")
""",
    "util/config/TrainConfig.py": f"""
from modules.util.enum.Optimizer import Optimizer
BLANKS = {BLANKS!r}
class TrainOptimizerConfig:
    @staticmethod
    def default_values():
        own = TrainOptimizerConfig()
        vars(own).update(BLANKS, optimizer=Optimizer.ADAMW, default_values=dict(BLANKS), nullables=dict(BLANKS))
        own.types = {{key: type(blank) for key, blank in BLANKS.items()}}
        return own
    def from_dict(self, data):
        vars(self).update({{key: value for key, value in data.items() if key in self.types}})
        self.optimizer = Optimizer.__members__.get(data.get("optimizer"), self.optimizer)
        return self
    def to_dict(self):
        return {{"__version": 0, "optimizer": self.optimizer.name, **{{key: getattr(self, key) for key in self.types}}}}
class TrainConfig:
    @staticmethod
    def default_values(): return TrainConfig()
    def __init__(self):
        self.default_values = {{}}
        self.optimizer, self.optimizer_defaults = TrainOptimizerConfig.default_values(), {{}}
        self.rest = dict(learning_rate=0.01, learning_rate_warmup_steps=200, training_method="LORA", train_device="cpu")
    def from_dict(self, data, migrate=True):
        self.optimizer.from_dict(data.get("optimizer", {{}}))
        for name, block in data.get("optimizer_defaults", {{}}).items():
            self.optimizer_defaults[name] = TrainOptimizerConfig.default_values().from_dict(block)
        self.rest.update({{key: value for key, value in data.items() if not key.startswith("optimizer")}})
        return self
    def to_dict(self):
        remembered = {{name: each.to_dict() for name, each in self.optimizer_defaults.items()}}
        return {{**self.rest, "optimizer": self.optimizer.to_dict(), "optimizer_defaults": remembered}}
""",
    "util/multi_gpu_util.py": """
def is_master(): return True
def is_enabled(): return False
""",
    "util/torch_util.py": """
def optimizer_to_device_(optimizer, device):
    for state in optimizer.state_dict()["state"].values():
        for tensor in state.values():
            tensor.data = tensor.data.to(device)
""",
    "util/optimizer_util.py": f"""
from math import inf
from modules.util import create
from modules.util.enum.Optimizer import Optimizer
from modules.util.torch_util import optimizer_to_device_ as place
WINDOWS = {WINDOWS!r}
OPTIMIZER_DEFAULT_PARAMETERS = {{member: WINDOWS[member.name] for member in Optimizer if member.name in WINDOWS}}
def init_model_parameters(model, parameters, train_device):
    model.optimizer = create.create_optimizer(parameters, model.optimizer_state_dict, model.train_config, None)
    place(model.optimizer, train_device)
""",
    "util/create.py": """
from types import SimpleNamespace
def split_parameters_for_muon(parameters, layer_key_fn, config):
    rate = config.optimizer.muon_adam_lr or config.rest["learning_rate"]
    adam = dict(parameters[1], optim_type="adam", lr=rate, initial_lr=rate)
    return [dict(parameters[0], optim_type="muon"), adam], True
def create_optimizer(parameter_group_collection, state_dict, config, layer_key_fn=None):
    return SimpleNamespace(stock=config.optimizer.optimizer.name, backup=state_dict, state_dict=lambda: {"state": {}})
def create_lr_scheduler(config, optimizer, warmup_steps, num_epochs, approximate_epoch_length,
                        gradient_accumulation_steps): pass
def create_trainer(config): return "a trainer"
""",
    "module/EMAModule.py": """
class EMAModuleWrapper:
    def __init__(self, parameters, decay, update_step_interval=1, device=None):
        self.ema_parameters = [each.detach().to(device, copy=True) for each in parameters]
        self.decay, self.update_step_interval, self.temp_stored_parameters = decay, update_step_interval, None
    def get_current_decay(self, optimization_step): return self.decay
    def step(self, parameters, optimization_step):
        for mean, each in zip(self.ema_parameters, parameters):
            mean += (1 - self.decay) * (each.detach() - mean)
    def copy_ema_to(self, parameters, store_temp=True):
        if store_temp: self.temp_stored_parameters = [each.data.cpu() for each in parameters]
        for mean, each in zip(self.ema_parameters, parameters): each.data.copy_(mean)
    def copy_temp_to(self, parameters):
        for kept, each in zip(self.temp_stored_parameters, parameters): each.data.copy_(kept)
    def state_dict(self): return {"ema_parameters": self.ema_parameters}
    def load_state_dict(self, state_dict): self.ema_parameters = state_dict["ema_parameters"]
""",
    "util/LayerOffloadConductor.py": """
class LayerOffloadConductor:
    def __init__(self, streams):
        self.__train_stream, self.__layer_transfer_stream = streams.training, streams.transfers
        self.streams, self.previous = streams, None
    def before_layer(self, layer_index):
        if self.previous:
            self.__layer_transfer_stream.wait_event(self.previous[1])
            self.streams.show_to_transfer(self.previous[0])
    def after_layer(self, weight):
        self.previous = weight, self.__train_stream.record_event()
""",
    "trainer/GenericTrainer.py": """
from modules.util import multi_gpu_util as multi, optimizer_util
class GenericTrainer:
    def __init__(self, config): self.config = config
    def start(self, model, parameters):
        optimizer_util.init_model_parameters(model, parameters, self.config.rest["train_device"])
    def train(self): self.loop()
""",
    "ui/BaseOptimizerParamsWindowView.py": """
from modules.util.optimizer_util import OPTIMIZER_DEFAULT_PARAMETERS
class BaseOptimizerParamsWindowView:
    def build_dynamic_content(self, master, controller, optimizer_ui_state, update_user_pref_cb): self.drawn = True
""",
    "ui/BaseTrainUIView.py": """
class BaseTrainUIView:
    def start_training(self): self.controller.start_training()
""",
    "ui/BaseMuonAdamWindowView.py": """
class BaseMuonAdamWindowView:
    def build_content(self, master, controller, ui_state): pass
""",
}


def write(folder, *edits):
    write_sources(SOURCES, folder / "modules", *edits)
    (folder / "modules/__init__.py").touch()


class Miniature:
    """Imported into this process, through the real hook."""

    def __init__(self, folder, monkeypatch, *edits, takes_all=False):
        write(folder, *edits)
        import_from(folder, monkeypatch)
        finder = import_module("stepforge_onetrainer_hook").finder  # as a released .pth file does
        finder.takes_all, self._classes = takes_all, {}
        import_module("modules.util")
        for path in sorted((folder / "modules").glob("*/**/*.py"), key=lambda path: "TrainConfig" not in path.name):
            self._classes |= vars(import_module(".".join(path.relative_to(folder).with_suffix("").parts)))
        self.plugin = finder.plugin

    def __getattr__(self, name):
        return self._classes[name]

    def config(self, name, data=None, **block):
        rate = 1.0 if "PRODIGY" in name else 0.01
        block = {**WINDOWS.get(name, {}), "optimizer": name, **block}
        return self.TrainConfig().from_dict({"learning_rate": rate, **(data or {}), "optimizer": block})

    def start(self, config, params, backup=None, parts=("te", "unet"), rates=None):
        """Returns the optimizer."""
        each = zip(parts, (params[:3], params[3:]), rates or [config.rest["learning_rate"]] * 2, strict=True)
        groups = [dict(name=part, params=half, lr=rate, initial_lr=rate) for part, half, rate in each]
        collection = SimpleNamespace(parameters_for_optimizer=lambda _: groups, unique_name_mapping=list(parts))
        model = SimpleNamespace(train_config=config, optimizer_state_dict=backup)
        self.GenericTrainer(config).start(model, collection)
        return model.optimizer

    def create(self, name, params, backup=None, data=None, **block):
        return self.start(self.config(name, data, **block), params, backup)


def backup_of(optimizer, name):
    groups = optimizer.param_groups
    labels = [group["name"] + (f"_{group['optim_type']}" if "optim_type" in group else "") for group in groups]
    return through_file(
        {**optimizer.state_dict(), "param_group_mapping": labels, "param_group_optimizer_mapping": [name] * len(labels)}
    )
