"""Edits that OneTrainer might make. Each costs one message, and only the runs that need what it broke."""

from types import SimpleNamespace

import pytest

from miniature_onetrainer import OFFLOADED, ON, backup_of
from stepforge import ConfigError
from stepforge.plugins.onetrainer.attachment import Seam
from support import make_params, run

FINE_TUNE = {"training_method": "FINE_TUNE"}
# The name, the rest of the config, the optimizer's settings, and whether it resumes a backup of ours.
RUNS = {
    "taken over": ("ADAMW", {}, ON, False),
    "plain adv": ("ADAMW_ADV", {}, {}, False),
    "adv with ours": ("ADAMW_ADV", {}, dict(kahan_sum=True), False),
    "adv resumed": ("ADAMW_ADV", {}, {}, True),
    "added": ("SOAP", {}, {}, False),
    "muon": ("MUON_ADV", {}, dict(polar_express=True), False),
    "8-bit fused": ("ADAMW_8BIT", {}, dict(ON, fused_back_pass=True), False),
    "share": ("ADOPT_ADV", {"learning_rate_warmup_steps": 0.1}, dict(kourkoutas_beta=True, beta2_min=0.5), False),
    "offloaded resumed": ("ADAMW", {}, dict(ON, offload_state=True), True),
    "layers": ("ADAMW", OFFLOADED, dict(ON, fused_back_pass=True), False),
    "layers in order": ("ADAMW", {**OFFLOADED, "async_offloading": False}, dict(ON, fused_back_pass=True), False),
    "averaged": ("ADAMW", {"ema": "CPU", "lora_weight_dtype": "BFLOAT_16"}, ON, False),
    "averaged fine-tune": ("ADAMW", {**FINE_TUNE, "unet": {"weight_dtype": "BFLOAT_16"}, "ema": "GPU"}, ON, False),
    "averaged in fp32": ("ADAMW", {"ema": "GPU", "unet": {"weight_dtype": "BFLOAT_16"}}, ON, False),
}
AVERAGED = ["averaged", "averaged fine-tune"]
NEEDS_FACTORY = RUNS.keys() - {"plain adv"}
FACTORY = "def create_optimizer(parameter_group_collection, state_dict, config, layer_key_fn=None"
NEW_KEY = ("BLANKS = {", "BLANKS = {'glow': False, ")

# The edits, a word of the message or None, the runs that are refused, and those that OneTrainer builds.
UPDATES = {
    "none": ([], None, (), ()),
    "a new parameter": ([(FACTORY, f"{FACTORY}, scaler=None")], None, (), ()),
    "parameters dropped or added": (
        [(", migrate=True", ""), ("update_user_pref_cb)", "update_user_pref_cb, x=1)")],
        None,
        (),
        (),
    ),
    "a module moved": ([("torch_util", "devices")], None, (), ()),
    "an entry of ours dropped": ([("ADAMW_ADV = 'ADAMW_ADV'; ", "")], None, (), ()),
    "an entry of its own dropped": ([("YOGI = 'YOGI'", "NEW = 'NEW'")], None, (), ()),
    "a parameter renamed": (
        [("state_dict, config", "saved, config"), ("=state_dict", "=saved")],
        "no longer takes state_dict",
        NEEDS_FACTORY,
        ["plain adv"],
    ),
    "the factory renamed": (
        [("create_optimizer", "make_optimizer")],
        "no longer has create_optimizer",
        NEEDS_FACTORY,
        ["plain adv"],
    ),
    "the split changed": (
        [("layer_key_fn, config):", "layer_key_fn, config, ranks=1):")],
        "now takes ranks",
        ["muon"],
        (),
    ),
    "the schedule changed": ([("num_epochs", "epochs")], "no longer takes num_epochs", ["share"], ()),
    "placement renamed": ([("optimizer_to_device_", "move_state")], "optimizer_to_device_", ["offloaded resumed"], ()),
    "streams renamed": ([("__layer_transfer_stream", "__copies")], "layer_transfer_stream", ["layers"], ()),
    "the EMA renamed": ([("EMAModuleWrapper", "Average")], "no longer has EMAModuleWrapper", AVERAGED, ()),
    "the EMA's tensors renamed": ([("ema_parameters", "means")], "has no ema_parameters", AVERAGED, ()),
    "the EMA's step changed": (
        [("parameters, optimization_step", "parameters, optimization_step, x=1")],
        "takes x",
        AVERAGED,
        (),
    ),
    "a method became a property": (
        [("    def supports_fused", "    @property\n    def supports_fused")],
        "fused back pass",
        ["8-bit fused"],
        (),
    ),
    "the table renamed": ([("OPTIMIZER_DEFAULT_PARAMETERS", "DEFAULTS")], "OPTIMIZER_DEFAULT", ["added"], ()),
    "the enum's values changed": (
        [("YOGI = 'YOGI'", "YOGI = 'Yogi'")],
        "added optimizers are not offered",
        ["added"],
        (),
    ),
    "its fields changed": ([("nullables", "optional")], "configs lose", NEEDS_FACTORY - {"adv resumed", "added"}, ()),
    "its window gone": ([("BaseOptimizerParamsWindowView", "Settings")], "window shows none", (), ()),
    "its window changed": ([("optimizer_ui_state", "state")], "window shows none", (), ()),
    "its own SOAP": ([("YOGI = 'YOGI'", "YOGI = 'YOGI'; SOAP = 'SOAP'")], "SOAP of its own", (), ["added"]),
    "a setting moved": (
        [("'ADAMW_ADV': {'beta1': 0.9, ", "'ADAMW_ADV': {")],
        "know: beta1",
        ["adv with ours", "adv resumed"],
        ["plain adv"],
    ),
    "one of our names taken": (
        [("BLANKS = {", "BLANKS = {'kahan_sum': False, ")],
        "know: kahan_sum",
        (),
        ["adv with ours"],
    ),
    "the table's form changed": ([("{member: WINDOWS", "{member.name: WINDOWS")], "not offered", ["added"], ()),
    "a setting that is off": ([NEW_KEY, ("'ADAMW_ADV': {", "'ADAMW_ADV': {'glow': False, ")], "know: glow", (), ()),
    "a setting that is on": (
        [NEW_KEY, ("'ADAMW_ADV': {", "'ADAMW_ADV': {'glow': True, ")],
        "know: glow",
        ["adv with ours", "adv resumed"],
        ["plain adv"],
    ),
}


@pytest.mark.parametrize("update", UPDATES)
def test_an_update_stops_only_the_runs_that_need_what_it_broke(update, updated, caplog):
    edits, word, refused, left = UPDATES[update]
    earlier, backups = updated(), {}
    for label, (name, data, block, resumes) in RUNS.items():
        if resumes:
            run(optimizer := earlier.create(name, params := make_params(), None, data, **block), params, 1)
            backups[label] = backup_of(optimizer, name)
    caplog.clear()
    onetrainer = updated(*edits)
    assert [word in message for message in caplog.messages] == [True] * bool(word)
    caplog.clear()
    for name in ("ADAMW", "ADAFACTOR", "TIGER"):
        assert onetrainer.create(name, make_params(), None, OFFLOADED, fused_back_pass=False).stock == name
    assert not caplog.messages
    outcomes = {}
    for label, (name, data, block, _) in RUNS.items():
        try:
            optimizer = onetrainer.create(name, make_params(), backups.get(label), data, **block)
        except ConfigError:
            outcomes[label] = "refused"
        else:
            outcomes[label] = getattr(optimizer, "stock", "ours")
    assert outcomes == {
        label: "refused" if label in refused else RUNS[label][0] if label in left else "ours" for label in RUNS
    }


@pytest.mark.parametrize("update", ["the table renamed", "the table's form changed"])
def test_without_defaults_no_entry_is_added_for_its_window_to_fail_on(update, updated):
    assert "SOAP" not in updated(*UPDATES[update][0]).Optimizer.__members__


def test_the_refusal_of_asynchronous_offloading_names_the_cure(updated):
    onetrainer = updated(("before_layer", "enter_layer"))
    with pytest.raises(ConfigError, match=r"lose that update.*Switch async_offloading off"):
        onetrainer.create("ADAMW_ADV", make_params(), None, OFFLOADED, fused_back_pass=True)


def test_an_unknown_setting_that_is_switched_on_is_not_ignored(updated, caplog):
    onetrainer = updated(NEW_KEY, takes_all=True)  # it is in no window, so it may be any entry's
    assert onetrainer.create("ADAMW_ADV", make_params(), glow=True).stock == "ADAMW_ADV"
    assert "does not know OneTrainer's setting glow" in caplog.messages[-1]
    with pytest.raises(ConfigError, match=r"setting glow\. Switch use_stepforge off"):
        onetrainer.create("ADAMW", make_params(), glow=True)


def test_a_new_argument_that_is_used_is_not_ignored(updated):
    onetrainer = updated((FACTORY, f"{FACTORY}, scaler=None"), ("train_config, None)", "train_config, None, scaler=2)"))
    with pytest.raises(ConfigError, match="create_optimizer is given scaler"):
        onetrainer.create("ADAMW", make_params(), **ON)


def test_components_that_have_changed_leave_its_window_working(onetrainer, caplog):
    view, controller = onetrainer.BaseOptimizerParamsWindowView(), SimpleNamespace(config=onetrainer.config("SOAP"))
    view.components = SimpleNamespace()
    for _ in range(2):
        view.build_dynamic_content(None, controller, None, None)
    assert view.drawn and len(caplog.messages) == 1 and list(onetrainer.plugin.faults) == [Seam.WINDOW]
    assert "shampoo_beta" in onetrainer.OPTIMIZER_DEFAULT_PARAMETERS[onetrainer.Optimizer.SOAP]


NEWER = [
    ('"__version": 0', '"__version": 1'),
    ("'orthogonal_gradient': False", "'orthogonal_gradient': 'disabled'"),
    ("BLANKS = {", "BLANKS = {'centered_wd': 0.0, 'centered_wd_mode': 'full', 'spectral_normalization': False, "),
    ("'MUON_ADV': {", "'MUON_ADV': {'centered_wd': 0.0, 'centered_wd_mode': 'full', 'spectral_normalization': False, "),
    ("'use_AdEMAMix': False, ", ""),
    ("YOGI = 'YOGI'", "YOGI = 'YOGI'; SINKSGD_ADV = 'SINKSGD_ADV'"),
    ("    @property\n", "    is_adv = property(lambda self: self.name.endswith('_ADV'))\n    @property\n"),
    ("layer_key_fn", "model"),
    ("def split_p", "def tag_peft_parameters(model, config): config.tagged = True\ndef split_p"),
]


def test_with_adv_optm_2_5_the_keys_have_its_meanings(updated, caplog):
    onetrainer = updated(*NEWER)
    assert not caplog.messages

    def group(name, **block):
        config = onetrainer.config(name, **block)
        first = onetrainer.start(config, make_params()).param_groups[0]
        assert config.tagged
        return first

    adam = group(
        "ADAMW_ADV", orthogonal_gradient=True, iterative_orthograd=True, kourkoutas_beta=True, use_AdEMAMix=True
    )
    assert (adam["orthogonal_gradient"], adam["k_gradual_warmup"], adam["use_AdEMAMix"]) == ("iterative", True, True)
    muon = group("MUON_ADV", spectral_normalization=True, rms_rescaling=False)
    assert (muon["spectral_scaling"], muon["spectral_normalization"], muon["orthogonal_gradient"]) == (
        True,
        False,
        False,
    )
    assert not group("SIGNSGD_ADV")["auto_kappa_p"]
    assert group("SINKSGD_ADV", centered_wd=0.5, centered_wd_mode="full")["centered_wd_mode"] == "full"
    assert onetrainer.create("ADAMW_ADV", make_params(), eps=None).stock == "ADAMW_ADV"
    theirs = {"state": {}, "param_groups": [{"centered_wd": 0.0, "params": []}]}
    assert onetrainer.create("ADAMW_ADV", make_params(), theirs).backup is theirs
