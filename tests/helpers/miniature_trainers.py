"""Stand-ins for five trainers, with their seams. They are imported into this process, through the real hook."""

from importlib import import_module

from stand_ins import import_from, write_sources

_KOHYAS_FACTORY = """
    assert not (args.fused_backward_pass and INSISTS) or args.optimizer_type == "Adafactor"
    given = {key: ast.literal_eval(text) for key, text in (item.split("=") for item in args.optimizer_args or ())}
    path = args.optimizer_type if "." in args.optimizer_type else f"torch.optim.{args.optimizer_type}"
    optimizer = pkgutil.resolve_name(path)(trainable_params, lr=args.learning_rate, **given)
"""
_FUSED = """
def patch_adafactor_fused(optimizer):
    optimizer.step_param = lambda p, group: group["decay_rate"]
"""
_BUILDING = f"""
import ast, pkgutil
INSISTS = True
def get_optimizer(args, trainable_params):{_KOHYAS_FACTORY}    return path, given, optimizer
def get_optimizer_train_eval_fn(optimizer, args): return (lambda: None,) * 2
"""
_VERIFYING = "def verify_training_args(args): pass\n"
# Its scripts no longer import train_util.py.
SD_SCRIPTS_0_11 = {"library/optimizer.py": _BUILDING, "library/args.py": _VERIFYING}
SD_SCRIPTS_0_11["library/adafactor_fused.py"] = _FUSED
SOURCES = {
    "sd-scripts": {"library/train_util.py": _BUILDING + _VERIFYING, "library/adafactor_fused.py": _FUSED},
    "musubi-tuner": {
        "musubi_tuner/training/trainer_base.py": f"""
import ast, pkgutil
INSISTS = False
def _build(args, trainable_params):{_KOHYAS_FACTORY}    return path, given, optimizer, None, None
class NetworkTrainer:
    def get_optimizer(self, args, trainable_params): return _build(args, trainable_params)
""",
        "musubi_tuner/modules/adafactor_fused.py": _FUSED,
        "musubi_tuner/training/accelerator_setup.py": "def prepare_accelerator(args): pass",
    },
    "ai-toolkit": {
        "toolkit/optimizer.py": """
import torch
def get_optimizer(params, optimizer_type="adam", learning_rate=1e-6, optimizer_params=None):
    if optimizer_type.startswith("prodigy"): return "its own Prodigy"
    return {"adamw": torch.optim.AdamW}[optimizer_type](params, lr=learning_rate, eps=1e-6, **optimizer_params)
""",
        "jobs/process/BaseSDTrainProcess.py": """
import contextlib, types, torch
from toolkit.optimizer import get_optimizer
class BaseSDTrainProcess:
    network, train_config = None, types.SimpleNamespace(ema_config=types.SimpleNamespace(use_ema=False))
    def __init__(self, params, save_root, name, **arguments):
        self.params, self.save_root = params, save_root
        self.optimizer = get_optimizer([{"params": params}], name.lower(), 0.01, arguments)
        with contextlib.suppress(Exception):
            self.optimizer.load_state_dict(torch.load(save_root / "optimizer.pt", weights_only=True))
        self.setup_ema()
    def run(self): pass
    def setup_ema(self): pass
    def sample(self): return [p.detach().clone() for p in self.params]
    def save(self):
        torch.save(self.optimizer.state_dict(), self.save_root / "optimizer.pt")
        return [p.detach().clone() for p in self.params]
""",
    },
    "simpletuner": {
        "simpletuner/helpers/training/optimizer_param.py": """
import torch
optimizer_choices = {"torch-adamw": {"class": torch.optim.AdamW, "default_settings": {"betas": (0.9, 0.999)}}}
optimizer_choices["adamw_bf16"] = {"class": object, "default_settings": {"weight_decay": 0.01, "eps": 1e-6}}
optimizer_choices["optimi-lion"] = {"class": object, "default_settings": {"max_lr": None, "kahan_sum": True}}
def optimizer_parameters(optimizer, args):
    row = optimizer_choices[optimizer]
    pairs = [item.split("=") for item in (args.optimizer_config or "").split(",") if item]
    return row["class"], {"default_settings": {**row["default_settings"], **{k: float(v) for k, v in pairs}}}
def determine_optimizer_class_with_config(args, use_deepspeed_optimizer):
    kind, details = optimizer_parameters(args.optimizer, args)
    return details["default_settings"], kind
""",
        "simpletuner/helpers/training/trainer.py": """
def get_peft_model_state_dict(params): return [p.detach().clone() for p in params]
class Trainer:
    def __init__(self, config, optimizer): self.config, self.optimizer = config, optimizer
    def mark_optimizer_train(self): pass
    def mark_optimizer_eval(self): pass
    def train(self): pass
    def init_resume_checkpoint(self): self.accelerator.load_state()
    init_preprocessing_models = train
    _consume_manual_checkpoint_request = _fsdp2_full_export_failure_guard = train
""",
    },
    "diffusion-pipe": {
        "optimizers/gradient_release.py": "",
        "deepspeed/runtime/engine.py": """
class DeepSpeedEngine:
    def _configure_optimizer(self, client_optimizer, model_parameters):
        self.optimizer = client_optimizer(model_parameters)
""",
        "deepspeed/__init__.py": "def init_distributed(): pass",
        "utils/__init__.py": "",
        "utils/saver.py": """
class Saver:
    def save_model(self, params): return [p.detach().clone() for p in params]
""",
        "pipe_train.py": """
import types, torch, pytorch_optimizer, utils.saver
from deepspeed.runtime.engine import DeepSpeedEngine
model = types.SimpleNamespace(get_param_groups=lambda params: [{"params": params}])
def evaluate(params): return [p.detach().clone() for p in params]
def get_optimizer(params):
    given = dict(config["optimizer"])
    name, releases = given.pop("type"), given.pop("gradient_release", False)
    kind = torch.optim.AdamW if name == "adamw" else getattr(pytorch_optimizer, name)
    if not releases: return kind([{"params": params}], **given)
    (group,) = model.get_param_groups(params)
    each = {p: kind([p], **{**given, "lr": group["lr"]}) for p in params}
    def hook(p): each[p].step(); each[p].zero_grad()
    for p in params: p.register_post_accumulate_grad_hook(hook)
    return list(each.values())
def start(params, resets=False, **table):
    global config, args
    config, args = {"optimizer": table}, types.SimpleNamespace(reset_optimizer_params=resets)
    (engine := DeepSpeedEngine())._configure_optimizer(get_optimizer, params)
    return engine.optimizer
""",
    },
}


def write(name, folder, *edits):
    return write_sources(SOURCES[name], folder, *edits)


class Miniature:
    """Has all that its modules define. `spec` is as in the hook's line, such as "sd-scripts:all"."""

    def __init__(self, spec, folder, monkeypatch, *edits, attached=True, sources=None):
        files = write_sources(sources or SOURCES[spec.partition(":")[0]], folder, *edits)
        import_from(folder, monkeypatch)
        import_module("stepforge_hook").attach(spec * attached)
        self.modules = [
            import_module(file.removesuffix(".py").replace("/", "."))
            for file in files
            if not file.endswith(("__init__.py", "gradient_release.py"))
        ]

    def __getattr__(self, name):
        return next(vars(module)[name] for module in self.modules if name in vars(module))
