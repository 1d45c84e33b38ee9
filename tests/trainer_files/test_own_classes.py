"""A class is read as one of our entries only if the two step alike."""

from importlib.util import find_spec
from pkgutil import resolve_name

import pytest
import torch

import stepforge
from own_classes import CASES, STEPS, UNLIKE, adamw_bf16, by_equations, label, lion
from stepforge import ConfigError, OptimizerConfig, StateError, create_optimizer, load_preset
from stepforge.trainer_files.ai_toolkit import classes as toolkit_classes
from stepforge.trainer_files.common import libraries
from stepforge.trainer_files.diffusion_pipe import classes as pipe_classes
from stepforge.trainer_files.simpletuner.names import rows
from support import clones, gap, make_params, quietly, run, through_file
from trainer_files import kohya, written


def run_from(content, params, folder, steps=STEPS):
    config = quietly(load_preset, written(content, folder), ["compile=false", "fused_back_pass=false"])
    optimizer = quietly(create_optimizer, params, config)
    getattr(optimizer, "train", lambda: None)()
    return quietly(run, optimizer, params, steps)


@pytest.mark.parametrize("case", CASES, ids=label)
def test_a_file_is_read_as_the_rule_of_its_class(case, tmp_path):
    assert gap(run_from(case.file(), case.start(), tmp_path), case.expected(), case.start()) < case.most


@pytest.mark.parametrize("case", [row[0] for row in UNLIKE], ids=label)
def test_a_class_that_no_entry_steps_like_is_refused(case, tmp_path):
    with pytest.raises(ConfigError, match="no optimizer that steps like"):
        load_preset(written(case.file(), tmp_path))


def is_installed(path):
    return bool(find_spec(path.partition(".")[0]))


def test_every_class_has_a_rule_here_or_is_an_installed_librarys():
    checked = {case.name.casefold().rpartition(".")[2] for case in CASES}
    paths = {path: built for path, built in libraries.classes().items() if libraries.path_of(built.entry) != path}
    assert {path.casefold().rpartition(".")[2] for path in paths if not is_installed(path)} - checked <= {
        "adam",
        "adamw",
        "lion",
    }
    known = [built.arguments for built in libraries.classes().values()]
    for trainer, table in {
        "simpletuner": rows(),
        "ai-toolkit": toolkit_classes(),
        "diffusion-pipe": pipe_classes(),
    }.items():
        own = {name for name, built in table.items() if built.arguments not in known and not name.startswith("bnb-")}
        assert own <= {case.name for case in CASES if case.trainer == trainer}


def other_value(key, value):
    if isinstance(value, bool | list | str):
        return not value if isinstance(value, bool) else "lion" if isinstance(value, str) else [0.7 * x for x in value]
    return {"eps": 1e-4, "growth_rate": 1.05}.get(key, 5 if isinstance(value, int) else value * 0.6 if value else 0.5)


# Prodigy's eps and SOAP's arbitrary bases are in docs/compatibility.md. The libraries refuse the rest, or need a card.
UNTRIED = """merge_dims precondition_1d fsdp_in_use warmup_init lr_decay initial_accumulator_value centered weight_decay
relative_step differentiable"""
# The entries' own classes need no check, and the 8-bit and schedule-free libraries have theirs in tests/optimizers.
STAND_INS = [
    path
    for path, built in libraries.classes().items()
    if not (built.is_library or libraries.path_of(built.entry) == path or path.startswith("adv_optm"))
    if not any(part in path for part in ("Paged", "32bit"))
]


@pytest.mark.parametrize("path", STAND_INS)
def test_an_installed_class_steps_as_it_is_read_with_each_of_its_arguments(path, tmp_path):
    built = libraries.get(path)
    if not (is_installed(path) and built.entry.is_available and hasattr(torch.optim, "Muon")):
        pytest.skip("it is not installed")
    rate, bare = 1.0 if built.entry.learning_rate_free else 1e-3, built.bare_settings()
    usual = {"weight_decay": 0.3, "d0": 1e-4, "relative_step": False, **({"momentum": 0.8} if "SGD" in path else {})}
    usual = {key: value for key, value in usual.items() if key in built.arguments}
    shapes = ((32, 32), (16, 16)) if built.entry_name in ("MUON", "SOAP") else ((32, 32), (8, 8, 2, 2), (32,))
    keys = [
        key for key in built.arguments if key not in UNTRIED.split() and (key, built.entry_name) != ("eps", "PRODIGY")
    ]
    for key in (None, *keys):
        arguments = usual | ({key: other_value(key, built.argument(key, bare))} if key else {})
        ours, theirs = make_params(shapes), make_params(shapes)
        real = resolve_name(path)(
            theirs, lr=rate, **{k: tuple(v) if isinstance(v, list) else v for k, v in arguments.items()}
        )
        getattr(real, "train", lambda: None)()
        content = kohya(path, [f"{k}={v!r}" for k, v in arguments.items()], learning_rate=rate, dit="a")
        most = 0.03 if built.entry_name == "MUON" else 2e-3
        assert gap(run_from(content, ours, tmp_path, 12), run(real, theirs, 12)) < most, key


def saved_after(rule, steps, start, group, state_of):
    """A checkpoint in a class's own form, of a run that its rule has made."""
    states = {}

    def recording(w, g, s, t, lr):
        w = rule(w, g, s, t, lr) if t <= steps else w
        states[w.shape] = s
        return w

    exact = by_equations(recording, start, group["lr"])
    weights = [torch.nn.Parameter(each.to(start[0].dtype)) for each in exact]
    state = {
        i: state_of(states[w.shape], (w - p).detach().bfloat16())
        for i, (w, p) in enumerate(zip(exact, weights, strict=True))
    }
    return weights, through_file({"state": state, "param_groups": [{**group, "params": list(state)}]})


def bf16_state(s, short):
    return dict(
        step=30.0, exp_avg=s["m"].bfloat16(), exp_avg_sq=s["v"].bfloat16(), shift=short, accumulated_decay=0.004
    )


OPTIMI = dict(lr=2e-5, beta1=0.9, beta2=0.99, weight_decay=0, decouple_lr=False, max_lr=None, kahan_sum=True)
OPTIMI |= dict(foreach=True, triton=None, gradient_release=False, setup=True)


@pytest.mark.parametrize(
    ("cls", "rule", "group", "state_of"),
    [
        (stepforge.AdamWBF16, adamw_bf16, dict(lr=2e-5, betas=(0.9, 0.999), eps=1e-6, weight_decay=0), bf16_state),
        (stepforge.Lion, lion, OPTIMI, lambda s, short: dict(exp_avg=s["m"].bfloat16(), kahan_comp=short)),
    ],
)
def test_a_run_continues_with_what_its_bf16_weights_fell_short_by(cls, rule, group, state_of):
    start = make_params(((64, 64), (300,)), torch.bfloat16)
    params, saved = saved_after(rule, 30, start, group, state_of)
    optimizer = cls(params, kahan_sum=True, compiled_optimizer=False)
    optimizer.load_state_dict(saved)
    run(optimizer, params, STEPS - 30, start=30)
    exact = [param.double() + optimizer.state[param]["master_compensation"].double() for param in params]
    assert gap(exact, by_equations(rule, start, 2e-5), start) < 0.02  # without the compensation, it is over 0.1
    with pytest.raises(StateError, match="this optimizer is AdamW"):
        stepforge.AdamW(clones(params)).load_state_dict(saved)


def test_adamw_bf16_in_fp64_is_its_rule():
    start = make_params(dtype=torch.float64)
    config = OptimizerConfig("ADAMW_BF16", learning_rate=1e-3, beta1=0.5, beta2=0.9, eps=0.01, weight_decay=0.3)
    expected = by_equations(lambda *args: adamw_bf16(*args, betas=(0.5, 0.9), eps=0.01, decay=0.3), start, 1e-3)
    assert gap(run(create_optimizer(params := clones(start), config), params, STEPS), expected, start) < 1e-6
