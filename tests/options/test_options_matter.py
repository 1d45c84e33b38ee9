"""No option on offer is ignored, and each works with every dtype of weights."""

import pytest
import torch

from cases import CORE, config_for, pair_for, params_for
from option_values import MORE_VALUES, ONLY_IN_16_BITS, context_for, numerical, other_value
from stepforge import create_optimizer
from stepforge.options.auxiliary import auxiliary_part, has_auxiliary
from stepforge.options.families import FAMILY_OPTIONS
from support import flat, gap, make_params, quietly, run, tag_pairs
from variants import BACK_ENDS, EVERYTHING, mostly_eager


def named(params, first=0):
    if any(vars(param).get("_is_lora_A") for param in params):  # the tags then say which two are a pair
        return [(f"layer{index}.weight", param) for index, param in enumerate(params, first)]
    return [(f"layer{index}.lora_{'AB'[index % 2]}.weight", param) for index, param in enumerate(params, first)]


def trajectory(entry, settings, dtype):
    params = params_for(entry.name, dtype=dtype)
    given = [{"params": named(params)[:4]}, {"params": named(params)[4:]}] if "split_groups" in entry.defaults else None
    optimizer = quietly(create_optimizer, given or named(params), config_for(entry.name, **settings))
    run(optimizer, params, 6)
    for group in optimizer.param_groups if "warmup_only" in entry.defaults else ():
        group["lr"] *= 0.9  # a decay, for that option to ignore
    run(optimizer, params, 6, start=6)
    optimizer.eval()  # some options change only the average
    return flat(params)


def is_only_a_number(entry, name):
    """Changing it then needs no kernel but the entry's own."""
    value = entry.defaults[name]
    return type(value) is float and value != 0 and not context_for(name, entry.defaults, entry.options)


def each_option():
    """Numbers run on the default back end. Most others run eagerly, as each would build a kernel."""
    rows = [(entry, name) for entry in CORE for name in numerical(entry)]
    return [
        pytest.param(entry, name, compiles, id=f"{entry.name}-{name}-{back_end}")
        for place, (entry, name) in enumerate(rows)
        for back_end, compiles in BACK_ENDS.items()
        if EVERYTHING or bool(compiles) == (is_only_a_number(entry, name) or place % 17 == 0)
    ]


@pytest.fixture(scope="module")
def usual_runs():
    """Most of an entry's options are compared with the same run."""
    return {}


@pytest.mark.parametrize(("entry", "name", "compiles"), each_option())
def test_option_changes_the_trajectory(entry, name, compiles, usual_runs):
    context = context_for(name, entry.defaults, entry.options) | dict(compile=compiles)
    if name == "vector_reshape" and has_auxiliary(entry.defaults):
        context["muon_adam_config"] = dict(nnmf_factor=True)
    dtype = torch.bfloat16 if name in ONLY_IN_16_BITS else torch.float32
    values = [other_value(name, config_for(entry.name, **context).settings()[name], entry.options)]
    if name in entry.extra_options and name not in FAMILY_OPTIONS and isinstance(values[0], float):
        # A limit may act only far from its default.
        values += [far for far in (values[0] / 1000, values[0] * 1000) if far in entry.options[name].range]
    if (key := (entry.name, repr(context), dtype)) not in usual_runs:
        usual_runs[key] = trajectory(entry, context, dtype)
    usual = usual_runs[key]
    assert any(not torch.equal(usual, trajectory(entry, {**context, name: value}, dtype)) for value in values)


@mostly_eager(
    "entry name",
    [(entry, name) for entry in CORE for name in auxiliary_part(entry.defaults)],
    one_in=9,
    ids=lambda value: getattr(value, "name", value),
)
def test_auxiliary_option_changes_the_trajectory(entry, name, compiles):
    defaults = auxiliary_part(entry.defaults)
    context = context_for(name, defaults)
    changed = {**context, name: other_value(name, defaults[name])}
    # AdamW needs matrices too, for the options that factor them.
    split = dict(muon_hidden_layers="layer1", compile=compiles)
    results = [trajectory(entry, dict(split, muon_adam_config=each), torch.float32) for each in (context, changed)]
    assert not torch.equal(*results)


DTYPES = (torch.bfloat16, torch.float16, torch.float64)
# Steps of a millionth show only in small 16-bit weights.
WEIGHT_SCALES = dict(warmup_init=2**-12)


def each_setting():
    """Each value with the first entry that has the option, or with all of them under STEPFORGE_TEST_EVERYTHING."""
    chosen = {}
    for entry in CORE:
        # In a few steps TRAC moves less than 16 bits show, silent RAdam not at all, and a vector's basis is arbitrary.
        unseen = {"trac", "trac_num_coefs", "precondition_1d", "silent_sgd_phase"}
        for name in sorted(set(numerical(entry)) - unseen):
            key = (entry.name, name) if EVERYTHING else name
            chosen.setdefault(key, (entry.name, name))
    rows = [(*pair, value) for pair in chosen.values() for value in (None, *MORE_VALUES.get(pair[1], ()))]
    return [
        pytest.param(*row, DTYPES if EVERYTHING else [DTYPES[place % len(DTYPES)]], "auto", id="-".join(map(str, row)))
        for place, row in enumerate(rows)
    ]


@pytest.mark.parametrize(("case", "name", "value", "on_the_default", "compiles"), each_setting())
def test_option_follows_the_eager_fp32_run_in_every_dtype(case, name, value, on_the_default, compiles):
    """Each dtype runs eagerly, and they take turns on the default back end."""
    entry = config_for(case).entry
    context = context_for(name, entry.defaults, entry.options)
    value = value or other_value(name, config_for(case, **context).settings()[name], entry.options)
    shapes = [(24, 16), (36,), *pair_for(case)]
    start = [param.detach() * WEIGHT_SCALES.get(name, 1) for param in make_params(shapes, torch.bfloat16)]

    def trained(dtype, compiles):
        params = [torch.nn.Parameter(param.to(dtype, copy=True)) for param in start]
        tag_pairs(params[2:])
        config = config_for(case, compile=compiles, **{**context, name: value})
        return quietly(run, quietly(create_optimizer, named(params, 1), config), params, 4)

    exact = trained(torch.float32, False)
    travelled = (flat(exact) - flat(start)).norm()
    for dtype, choice in [*((dtype, False) for dtype in DTYPES), *((dtype, compiles) for dtype in on_the_default)]:
        rounding = torch.finfo(dtype).eps * flat(exact).norm() / travelled  # four roundings, each of about a third
        bound = rounding + (0.02 if dtype is torch.float64 else 0.1)
        assert bound < 1, "Weights that never moved would pass. Give the option a smaller WEIGHT_SCALES."
        assert gap(trained(dtype, choice), exact, start) < bound, (dtype, choice)
