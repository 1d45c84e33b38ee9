"""The classes of the libraries that trainers build optimizers from. A path is looked up here, and never imported."""

from dataclasses import replace
from functools import cache
from typing import Any

from stepforge import registry
from stepforge.config import dotted, nested
from stepforge.hosts.common.automagic import AUTOMAGIC
from stepforge.hosts.common.optimizer_class import OptimizerClass, taking
from stepforge.hosts.common.trainer_file import RATE, lacking_in_library
from stepforge.options.arguments import AUXILIARY
from stepforge.options.defaults import EXECUTION_DEFAULTS, ROUTING_DEFAULTS, UNIVERSAL_DEFAULTS
from stepforge.registry import Entry
from stepforge.registry.algorithm import CoreFactory

# Where another library's class, given no argument, gives other results than its entry.
CLASS_DEFAULTS: dict[str, dict[str, Any]] = {
    "SCHEDULE_FREE_ADAMW": {"weight_decay": 0.0},
    "SCHEDULE_FREE_SGD": {"weight_decay": 0.0},
    "DADAPT_ADA_GRAD": {"eps": 1e-6},
    "DADAPT_LION": {"beta2": 0.99},
    "LION_8BIT": {"beta2": 0.99},
}
# The default rates of the classes that diffusion-pipe can build without one.
_RATES = {"ADAMW_8BIT": 1e-3, "SGD": 1e-3, "NADAM": 2e-3, "ADOPT": 1e-3, "AIDA": 1e-3, "TIGER": 1e-3, "YOGI": 1e-2}
_NOT_ARGUMENTS = {*UNIVERSAL_DEFAULTS, *ROUTING_DEFAULTS, "fused_back_pass"}
# Our classes take these, and adv_optm 2.2.3's do not.
_NEWER = """state_precision factored_2nd fisher_wd centered_wd centered_wd_mode nesterov_coef normed_momentum snr_cond
geometric_wd stochastic_sign auto_projection adam_amsgrad adam_state_precision adam_factored_2nd adam_fisher_wd
adam_nesterov adam_nesterov_coef adam_spectral_normalization polar_express scaled_wd spectral_scaling k_gradual_warmup
adam_k_gradual_warmup"""


def path_of(entry: Entry) -> str | None:
    return getattr(entry.factory, "path", None)


@cache
def own_class(name: str) -> OptimizerClass:
    """The class that an entry is built from."""
    return _class_of(registry.get(name))


@cache
def library_class(name: str) -> OptimizerClass:
    """The class that `use_library` asks for, or the entry's own if it has only one."""
    entry = registry.get(name)
    if entry.library is None:
        return own_class(name)
    return replace(_class_of(entry.library), is_library=True).but(**lacking_in_library(entry))


def _class_of(entry: Entry) -> OptimizerClass:
    settings = dotted({name: entry.defaults[name] for name in entry.options})
    names = {each: each for each in settings if each not in (*_NOT_ARGUMENTS, *entry.for_library)}
    # Given each setting's name as its value, the factory shows which argument it becomes.
    as_arguments: Any = getattr(entry.factory, "arguments", dict)
    arguments = {key: setting for key, setting in as_arguments(nested(names)).items() if setting != RATE}
    defaults, usual = CLASS_DEFAULTS.get(entry.name, {}), {}
    if isinstance(entry.factory, CoreFactory):
        record = entry.factory.record
        changed = [key for keys in entry.factory.spec.differs.values() for key in keys if key in names and key != RATE]
        defaults = {key: record.config_defaults[key] for key in changed}
        usual = dict(record.spellings.usual)
    if "MuonWithAuxAdam" in entry.defaults:  # trainers pass no names to tell the hidden matrices by
        defaults = {**defaults, "MuonWithAuxAdam": False}
    unused = AUTOMAGIC.unused if entry.name == AUTOMAGIC.entry_name else ()
    rate, is_ours = _RATES.get(entry.name), isinstance(entry.factory, CoreFactory)
    return OptimizerClass(entry.name, arguments, defaults, usual=usual, rate=rate, unused=unused, is_ours=is_ours)


def find(path: str) -> OptimizerClass | None:
    """By its package and its name, in any letter case, since a class may be imported from several modules."""
    parts = path.strip().casefold().split(".")
    return _by_package_and_name().get((parts[0], parts[-1]))


def get(path: str) -> OptimizerClass:
    return classes()[path]


@cache
def classes() -> dict[str, OptimizerClass]:
    """The entries' own first. A bare name means the earliest, so a library's class comes before our build of it."""
    found: dict[str, OptimizerClass] = {}
    for entry in registry.entries():
        if entry.library and (path := path_of(entry.library)):
            found[path] = library_class(entry.name)
        if path := path_of(entry):
            found.setdefault(path, own_class(entry.name))
            if entry.name.endswith("_ADV") or entry.name == "SIMPLIFIED_AdEMAMix":
                found[path.replace("stepforge.", "adv_optm.")] = _adv_optm(entry)
    for package, table in (("torch.optim", _torch()), ("bitsandbytes.optim", _bitsandbytes())):
        found |= {f"{package}.{name}": each for name, each in table.items()}
    found |= {f"pytorch_optimizer.{name}": each for name, each in _pytorch_optimizer().items()}
    found |= {f"pytorch_optimizer.{name}": found[f"torch.optim.{name}"] for name in ("Adam", "AdamW", "NAdam", "SGD")}
    found["pytorch_optimizer.RMSprop"] = found["torch.optim.RMSprop"]
    return found | _others()


@cache
def _by_package_and_name() -> dict[tuple[str, str], OptimizerClass]:
    paths = {path.casefold(): each for path, each in classes().items()}
    return {(path.partition(".")[0], path.rpartition(".")[2]): each for path, each in paths.items()}


def _adv_optm(entry: Entry) -> OptimizerClass:
    theirs = replace(own_class(entry.name), is_ours=False).but(compile=False)
    if entry.name == "SINKSGD_ADV":  # which 2.2.3 does not have
        return theirs.without(EXECUTION_DEFAULTS)
    only_muons = [] if AUXILIARY + "eps" in theirs.arguments else ["nesterov", "spectral_normalization"]
    unused = ["kappa_p"] if entry.name == "ADAMUON_ADV" else []
    return theirs.without([*EXECUTION_DEFAULTS, *_NEWER.split(), *only_muons, *unused])


def _torch() -> dict[str, OptimizerClass]:
    adam, built_by = "betas eps weight_decay amsgrad maximize", "is bitsandbytes' build of torch's algorithm"
    return {
        "Adam": OptimizerClass(**taking("ADAM", adam), usual={"decoupled_weight_decay": False}, rate=1e-3),
        "AdamW": OptimizerClass(**taking("ADAMW", adam), rate=1e-3),
        "Adagrad": OptimizerClass(
            **taking("ADAGRAD", "lr_decay weight_decay initial_accumulator_value eps"), remark=f"ADAGRAD {built_by}."
        ),
        "RMSprop": OptimizerClass(
            **taking("RMSPROP", "alpha eps weight_decay centered"),
            usual={"momentum": 0},
            rate=1e-2,
            remark=f"RMSPROP {built_by}.",
        ),
        "Muon": OptimizerClass(
            **taking("MUON", "weight_decay momentum"),
            defaults={"weight_decay": 0.1, "MuonWithAuxAdam": False},
            usual={"nesterov": True, "eps": 1e-7, "ns_steps": 5, "adjust_lr_fn": None},
        ),
    }


def _bitsandbytes() -> dict[str, OptimizerClass]:
    full: dict[str, Any] = {"usual": {"optim_bits": 32, "min_8bit_size": 4096, "percentile_clipping": 100}}
    adamw = OptimizerClass(**taking("ADAMW", "betas eps weight_decay"), **full)
    on_core = {
        "AdamW": adamw,
        "Adam": adamw.but("bitsandbytes' Adam decouples its decay, so it is ADAMW here.", weight_decay=0.0),
        "Lion": OptimizerClass(**taking("LION", "betas weight_decay"), **full),
        "AdEMAMix": OptimizerClass(
            **taking("AdEMAMix", "alpha eps weight_decay", betas=("beta1", "beta2", "beta3")),
            usual={**full["usual"], "t_alpha": None, "t_beta3": None},
        ),
    }
    sgd = taking("SGD", "momentum dampening weight_decay nesterov")
    found = {"SGD": OptimizerClass(**sgd, **full, ignored={"dampening": 0.0, "nesterov": False})}
    for name, each in on_core.items():
        paged = each.but(f"{each.remark} Paging is left out: offload_state does that job here.".strip())
        eight_bit = library_class(f"{name}_8BIT").without(["is_paged"]).forcing(is_paged=True)
        found |= {name: each, f"Paged{name}": paged, f"Paged{name}32bit": paged, f"Paged{name}8bit": eight_bit}
    found |= {f"{name}32bit": found[name] for name in (*on_core, "SGD")}
    return found | {
        f"{name}32bit": own_class(name).without(["optim_bits"]) for name in ("Adagrad", "LAMB", "LARS", "RMSprop")
    }


def _pytorch_optimizer() -> dict[str, OptimizerClass]:
    plain = {"fixed_decay": False, "maximize": False}
    decoupled, unbounded = {**plain, "weight_decouple": True}, {"ams_bound": False}
    three = ("beta1", "beta2", "beta3")
    mars = "betas mars_type optimize_1d lr_1d weight_decay weight_decay_1d cautious eps"
    soap = """betas shampoo_beta weight_decay precondition_frequency max_precondition_dim merge_dims precondition_1d
    normalize_gradient eps"""
    distance = "betas d0 growth_rate weight_decay eps"
    corrected: dict[str, Any] = {"weight_decouple": "decouple", "bias_correction": "use_bias_correction"}
    return {
        "CAME": OptimizerClass(
            **taking("CAME", "weight_decay clip_threshold eps2", betas=three, eps1="eps"),
            defaults={"weight_decay": 0.0},
            usual=decoupled | unbounded,
            rate=2e-4,
        ),
        "Lion": OptimizerClass(
            **taking("LION", "betas weight_decay use_gc adanorm adanorm_r cautious"), usual=decoupled, rate=1e-4
        ),
        "MARS": OptimizerClass(
            **taking("MARS", mars, gamma="mars_gamma", betas_1d=("beta1_1d", "beta2_1d")),
            usual=decoupled | unbounded,
            rate=3e-3,
        ),
        "SOAP": OptimizerClass(
            **taking("SOAP", soap, correct_bias="use_bias_correction"),
            usual={"data_format": "channels_first", "maximize": False},
            rate=3e-3,
        ),
        "AdEMAMix": OptimizerClass(
            **taking("AdEMAMix", "weight_decay alpha eps cautious", betas=three, weight_decouple="decoupled_decay"),
            defaults={"weight_decay": 0.0, "decoupled_decay": False},
            usual={**plain, "t_alpha_beta3": None},
            rate=1e-3,
        ),
        "Prodigy": OptimizerClass(
            **taking("PRODIGY", f"{distance} beta3 d_coef safeguard_warmup", bias_correction="use_bias_correction"),
            defaults={"slice_p": 1},
            usual=decoupled,  # before 4.1.2, its coupled decay does not act
            rate=1.0,
        ),
        "DAdaptAdam": OptimizerClass(**taking("DADAPT_ADAM", distance, **corrected), usual=plain, rate=1.0),
        "AdaBelief": OptimizerClass(
            **taking(
                "ADABELIEF",
                "betas weight_decay fixed_decay rectify degenerated_to_sgd eps",
                weight_decouple="decoupled_decay",
                ams_bound="amsgrad",
            ),
            defaults={"rectify": False},
            rate=1e-3,
        ),
        "ScheduleFreeAdamW": OptimizerClass(
            **taking("SCHEDULE_FREE_ADAMW", "betas weight_decay r weight_lr_power warmup_steps eps"),
            defaults={"weight_decay": 0.0},
            usual=unbounded,
            rate=2.5e-3,
            remark="It adds eps before it corrects the bias, which shortens its first steps on gradients near eps.",
            is_faithful=False,
        ),
    }


def _others() -> dict[str, OptimizerClass]:
    prodigy = """betas beta3 eps weight_decay decouple use_bias_correction safeguard_warmup d0 d_coef growth_rate
    fsdp_in_use slice_p"""
    adafactor = "clip_threshold decay_rate beta1 weight_decay scale_parameter relative_step warmup_init"
    return {
        "prodigyopt.Prodigy": OptimizerClass(**taking("PRODIGY", prodigy), defaults={"slice_p": 1}),
        "lion_pytorch.Lion": OptimizerClass(
            **taking("LION", "betas weight_decay"), usual={"decoupled_weight_decay": False}
        ),
        "transformers.optimization.Adafactor": OptimizerClass(
            **taking("ADAFACTOR", adafactor, eps=("eps", "eps2")),
            defaults={"scale_parameter": True, "relative_step": True},
        ),
        "came_pytorch.CAME": OptimizerClass(
            **taking("CAME", "clip_threshold weight_decay", betas=("beta1", "beta2", "beta3"), eps=("eps", "eps2")),
            defaults={"weight_decay": 0.0},
        ),
        "LoraEasyCustomOptimizer.came.CAME": replace(
            _pytorch_optimizer()["CAME"].but(stochastic_rounding=True),
            remark="On biases and other vectors, it keeps no momentum and steps by only 1 - beta1 of the update.",
            is_faithful=False,
        ),
        "LoraEasyCustomOptimizer.rmsprop.RMSProp": OptimizerClass(
            **taking("ADAMW", "eps weight_decay", betas="beta2"),
            defaults={"beta1": 0.0, "weight_decay": 0.0, "stochastic_rounding": True},
            usual={"centralization": 0},
            remark="It corrects its bias and decouples its decay, which makes it AdamW without momentum.",
            is_faithful=False,
        ),
        "optimi.Adam": _optimi("ADAM", "betas eps", {"beta2": 0.99, "eps": 1e-6}, decouple_wd=False),
        "optimi.AdamW": _optimi("ADAMW", "betas eps", {"beta2": 0.99, "eps": 1e-6}),
        "optimi.Lion": _optimi("LION", "betas", {}),
    }


def _optimi(entry: str, same: str, defaults: dict[str, Any], **usual: Any) -> OptimizerClass:
    """Its kahan_sum of None means on for 16-bit weights, and ours acts on no others."""
    return OptimizerClass(
        **taking(entry, f"{same} weight_decay kahan_sum"),
        defaults={**defaults, "kahan_sum": True},
        usual={"decouple_lr": False, "max_lr": None, "gradient_release": False, **usual},
        values={"kahan_sum": {True: True, None: True, False: False}},
    )
