"""What a script gets when it calls an optimizer class under `stepforge run`. The libraries are the references."""

import copy
import logging
import pkgutil

import pytest
import torch
from torch import nn

from stepforge import ConfigError
from stepforge.core.optimizer import CoreOptimizer
from stepforge.plugins.scripts import takeover
from stepforge.plugins.scripts.request import Request
from stepforge.wrappers import innermost

ADAM = dict(lr=1e-2, betas=(0.8, 0.9), eps=1e-6, weight_decay=0.1)
BNB = "bitsandbytes.optim."
# The class, its arguments, our algorithm, and how far the runs may part. 8-bit state is rounded in another way.
CALLS = [
    ("torch.optim.AdamW", {}, "AdamW", 1e-4),
    ("torch.optim.AdamW", {**ADAM, "amsgrad": True, "fused": True}, "AdamW", 1e-4),
    ("torch.optim.AdamW", {"lr": torch.tensor(1e-2), "maximize": True}, "AdamW", 1e-4),
    ("torch.optim.Adam", {**ADAM, "foreach": True}, "Adam", 1e-4),
    (BNB + "AdamW", ADAM, "AdamW", 1e-2),
    (BNB + "Adam", {"amsgrad": True}, "AdamW", 1e-3),
    (BNB + "AdamW8bit", ADAM, "AdamW8bit", 0.05),
    (BNB + "AdamW8bit", {}, "AdamW8bit", 0.05),
    (BNB + "Adam8bit", {}, "Adam8bit", 0.05),
    (BNB + "PagedAdamW8bit", ADAM, "AdamW8bit", 0.05),
    (BNB + "AdamW", {**ADAM, "optim_bits": 8, "is_paged": False}, "AdamW8bit", 0.05),
    (BNB + "AdamW", {**ADAM, "optim_bits": 8, "is_paged": True}, "AdamW8bit", 0.05),
    (BNB + "AdamW", {**ADAM, "optim_bits": 32, "is_paged": True}, "AdamW", 1e-2),
    (BNB + "Lion", {"weight_decay": 0.1}, "Lion", 1e-2),
    (BNB + "Lion8bit", {}, "Lion8bit", 0.1),
    (BNB + "AdEMAMix", {"t_alpha": 4, "t_beta3": 4}, "AdEMAMix", 1e-2),
    (BNB + "AdEMAMix8bit", {}, "AdEMAMix8bit", 0.05),
    ("lion_pytorch.Lion", {"weight_decay": 0.1}, "Lion", 1e-3),
    ("prodigyopt.Prodigy", {"d0": 1e-3}, "Prodigy", 1e-3),
    ("prodigyopt.Prodigy", {"d0": 1e-3, "weight_decay": 0.1, "use_bias_correction": True}, "Prodigy", 1e-3),
    ("transformers.Adafactor", {}, "Adafactor", 1e-3),
    ("transformers.Adafactor", {"lr": 1e-2, "scale_parameter": False, "relative_step": False}, "Adafactor", 1e-3),
    ("schedulefree.AdamWScheduleFree", {"warmup_steps": 3}, "AdamWScheduleFree", 1e-3),
    ("schedulefree.RAdamScheduleFree", {"silent_sgd_phase": False}, "RAdamScheduleFree", 1e-3),
    ("schedulefree.SGDScheduleFree", {"lr": 0.1}, "SGDScheduleFree", 1e-3),
]


@pytest.fixture
def call(monkeypatch, caplog):
    """Calls a class as a script under `stepforge run` would."""
    caplog.set_level(logging.INFO, "stepforge")

    def called(cls, *values, preset=None, overrides=(), caller="__main__", **keywords):
        caplog.clear()
        for name, value in Request.read(preset, list(overrides)).as_environment().items():
            monkeypatch.setenv(name, value)
        takeover._run.cache_clear()
        return takeover.optimizer_for(cls, values, keywords, caller)

    yield called
    takeover._run.cache_clear()


def model():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(64, 80), nn.Linear(80, 4))


def travel(optimizer, net):
    start, noise = nn.utils.parameters_to_vector(net.parameters()), torch.Generator().manual_seed(1)
    getattr(optimizer, "train", int)()
    for _ in range(8):
        for param in net.parameters():
            param.grad = 0.3 + torch.randn(param.shape, generator=noise)
        optimizer.step()
    return (nn.utils.parameters_to_vector(net.parameters()) - start).detach()


@pytest.mark.parametrize(("path", "arguments", "algorithm", "tolerance"), CALLS)
def test_a_taken_over_class_steps_as_the_librarys(call, caplog, path, arguments, algorithm, tolerance):
    pytest.importorskip(path.partition(".")[0])
    cls, (ours, theirs) = pkgutil.resolve_name(path), (model(), model())
    optimizer = call(cls, ours.parameters(), **arguments, overrides=["compile=false"])
    assert type(optimizer).__name__ == algorithm and isinstance(optimizer, CoreOptimizer)
    assert len(caplog.messages) == 1 and "runs on stepforge's core" in caplog.text
    assert bool(optimizer.defaults.get("is_paged")) == (
        "8bit" in algorithm and ("Paged" in path or arguments.get("is_paged", False))
    )
    want = travel(cls(theirs.parameters(), **copy.deepcopy(arguments)), theirs)
    assert (travel(optimizer, ours) - want).norm() < tolerance * want.norm()


def test_groups_keep_their_own_settings_and_order(call):
    def groups(net):
        first = {"params": net[0].parameters(), "betas": (0.5, 0.6), "lr": 0.1, "name": "first"}
        return [first, {"params": []}, {"params": net[1].weight, "weight_decay": 0.0}]

    ours, theirs = model(), model()
    optimizer = call(torch.optim.AdamW, groups(ours), 1e-2, (0.8, 0.9))
    assert [len(group["params"]) for group in optimizer.param_groups] == [2, 0, 1]
    torch.testing.assert_close(
        travel(optimizer, ours), travel(torch.optim.AdamW(groups(theirs), 1e-2, (0.8, 0.9)), theirs)
    )


@pytest.mark.parametrize(
    ("path", "arguments", "reason"),
    [
        ("torch.optim.AdamW", {"capturable": True}, "not capturable"),
        ("torch.optim.AdamW", {"differentiable": True}, "not differentiable"),
        ("torch.optim.AdamW", {"caller": "deepspeed.runtime.engine"}, "relies on that very class"),
        ("torch.optim.SGD", {"lr": 0.1}, "does not have it"),
        ("lion_pytorch.Lion", {"decoupled_weight_decay": True}, "decoupled_weight_decay"),
        (BNB + "AdamW", {"args": "settings"}, "what it does with args"),
    ],
)
def test_what_the_core_cannot_follow_stays_the_scripts_own(call, caplog, path, arguments, reason):
    pytest.importorskip(path.partition(".")[0])
    cls, net = pkgutil.resolve_name(path), model()
    own = call(cls, net.parameters(), **arguments)
    assert type(own) is cls and vars(own)[takeover.LISTED] == list(net.parameters())
    assert len(caplog.messages) == 1 and reason in caplog.text


def test_odd_weights_and_subclasses_stay_the_scripts_own(call):
    class AdamW(torch.optim.AdamW):
        pass

    assert type(call(AdamW, model().parameters())) is AdamW
    for params in (nn.LazyLinear(2).parameters(), [*model().parameters()] * 2):
        assert type(call(torch.optim.Adam, params)) is torch.optim.Adam
    assert type(call(torch.optim.Adam, [nn.Parameter(torch.zeros(2, dtype=torch.cfloat))])) is torch.optim.Adam


@pytest.mark.parametrize("overrides", [[], ["lookahead=true"], ["weight_decay=0.1", "wd_ban_list=[bias]"]])
@pytest.mark.parametrize("through", ["dict", "tensor"])
def test_a_script_sets_its_rate_through_what_it_passed(call, overrides, through):
    net, rate = model(), torch.tensor(1e-3)
    groups = [{"params": net.parameters(), **({"lr": 1e-3} if through == "dict" else {})}]
    optimizer = call(torch.optim.AdamW, groups, lr=rate, overrides=overrides)
    assert travel(optimizer, net).any()
    groups[0].update(lr=0.0) if through == "dict" else rate.zero_()
    travel(optimizer, net)  # Lookahead's weights catch up
    assert not travel(optimizer, net).any()


def test_a_scripts_own_step_hooks_run_after_our_checks(call):
    net, calls = model(), []
    ours, own = call(torch.optim.AdamW, net.parameters()), torch.optim.SGD(net.parameters(), 0.1)
    takeover.watch_own(own)
    for optimizer in (ours, own):
        optimizer.register_step_pre_hook(lambda *_: calls.append(1))
        optimizer.step()
    assert len(calls) == 2


def test_an_optimizer_is_rebuilt_from_its_defaults(call):
    net = nn.ParameterList(model().parameters())
    first = call(torch.optim.Adam, net, eps=1e-3)
    assert takeover.optimizer_for(torch.optim.Adam, (net,), first.defaults, "__main__").defaults == first.defaults


def test_settings_that_would_not_act_are_refused(call):
    with pytest.raises(ConfigError, match="would minimize it"):
        call(torch.optim.AdamW, model().parameters(), maximize=True, preset="lora-adamw")
    with pytest.raises(ConfigError, match=r"would not act\. Ours is not capturable"):
        call(torch.optim.AdamW, model().parameters(), capturable=True, overrides=["ema_decay=0.9"])
    with pytest.raises(ConfigError, match="sets betas for each group, so beta2 would not act"):
        call(torch.optim.AdamW, [{"params": model().parameters(), "betas": (0.5, 0.6)}], overrides=["beta2=0.9"])


def test_bitsandbytes_settings_for_single_tensors_are_never_dropped(call, monkeypatch):
    library, net = pytest.importorskip("bitsandbytes").optim, model()
    monkeypatch.setattr(library.GlobalOptimManager, "_instance", None)
    optimizer = call(library.AdamW8bit, net.parameters())
    library.GlobalOptimManager.get_instance().register_module_override(net[0], "weight", {"optim_bits": 32})
    with pytest.raises(ConfigError, match="other settings for some tensors"):
        travel(optimizer, net)
    assert type(call(library.AdamW8bit, net.parameters())) is library.AdamW8bit


def split(net, decay, exempt=0.0):
    matrices, vectors = ([param for param in net.parameters() if param.dim() == dims] for dims in (2, 1))
    return [{"params": matrices, "weight_decay": decay}, {"params": vectors, "weight_decay": exempt}]


def each(optimizer, key):
    return [group[key] for group in optimizer.param_groups]


@pytest.mark.parametrize("cls", [torch.optim.AdamW, torch.optim.SGD])
def test_a_preset_runs_at_the_scripts_rates_with_its_own_settings(call, caplog, cls):
    groups = split(model(), 0.3)
    groups[1] |= {"lr": 1e-3, "foreach": True}
    optimizer = call(cls, groups, lr=2e-3, preset="lora-schedule-free", overrides=["beta2=0.95", "warmup_steps=7"])
    assert type(optimizer).__name__ == "AdamWScheduleFree"
    assert (each(optimizer, "lr"), each(optimizer, "weight_decay")) == ([2e-3, 1e-3], [0.01, 0.0])
    assert each(optimizer, "warmup_steps") == [7, 7]
    assert each(optimizer, "betas") == [(0.9, 0.95)] * 2 and "foreach" not in optimizer.param_groups[1]
    assert len(caplog.messages) == 1 and "rate of 0.002" in caplog.text and "not used: foreach." in caplog.text


@pytest.mark.parametrize("preset", [None, "lora-adamw"])
@pytest.mark.parametrize(("given", "wanted"), [((0.0, 0.0), [0.2, 0]), ((0.1, 0.0), [0.2, 0]), ((0.0, 0.1), [0, 0.2])])
def test_a_decay_reaches_all_but_the_exempt_groups(call, preset, given, wanted):
    optimizer = call(torch.optim.AdamW, split(model(), *given), preset=preset, overrides=["weight_decay=0.2"])
    assert each(optimizer, "weight_decay") == wanted


def test_a_rate_is_never_carried_between_prodigy_and_adamw(call):
    prodigy = pytest.importorskip("prodigyopt").Prodigy
    with pytest.raises(ConfigError, match=r"no rate for lora-adamw.* lr=0.0"):
        call(prodigy, model().parameters(), preset="lora-adamw")
    with pytest.raises(ConfigError, match="next to nothing"):
        call(torch.optim.AdamW, model().parameters(), preset="lora-prodigy")
    groups = [{"params": layer.parameters(), "lr": rate} for layer, rate in zip(model(), (2e-4, 1e-4), strict=True)]
    assert each(call(torch.optim.AdamW, groups, preset="lora-prodigy", overrides=["lr=1"]), "lr") == [1.0, 0.5]


def test_muons_split_finds_the_names_and_is_hidden_from_the_script(call):
    net = nn.Sequential(*(nn.Linear(8, 8) for _ in range(4)))
    optimizer = call(torch.optim.AdamW, net.parameters(), lr=1e-3, preset="lora-muon")
    assert len(optimizer.param_groups) == 1 < len(innermost(optimizer).param_groups)


@pytest.mark.parametrize(
    "argv", [["textual_inversion_sdxl.py"], ["a.py", "--train_text_encoder_ti"], ["a.py", "--modifier_token=x"]]
)
def test_an_average_is_refused_where_it_would_not_be_saved(call, monkeypatch, argv):
    monkeypatch.setattr("sys.argv", argv)
    assert isinstance(call(torch.optim.AdamW, model().parameters()), CoreOptimizer)
    with pytest.raises(ConfigError, match="not their average"):
        call(torch.optim.AdamW, model().parameters(), overrides=["ema_decay=0.9"])
