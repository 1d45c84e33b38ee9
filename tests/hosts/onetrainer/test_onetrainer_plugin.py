"""The plugin's side of its contract with OneTrainer. tests/hosts/onetrainer runs the real one."""

import logging
import os
import subprocess
import sys
import sysconfig
from copy import deepcopy
from types import SimpleNamespace

import adv_optm
import pytest
import torch

from stepforge import ConfigError, OptimizerConfig, StepforgeWarning, registry
from stepforge.cli import main
from stepforge.hosts.onetrainer import factory, fields
from stepforge.hosts.onetrainer.block import block_of
from stepforge.hosts.onetrainer.keys import ADDED, BLANKS, REPLACED, STOCK
from stepforge.options.defaults import ADDITION_DEFAULTS
from support import assert_same, clones, gap, make_params, run, step_each, through_file


def create(name, params, backup=None, parts=("te", "unet"), **edits):
    """Calls the factory as the host does."""
    rate = 1.0 if "PRODIGY" in name else 0.01
    blanks = {**BLANKS, **{key: blank for key, (_, blank) in fields.added().items()}}
    values = {**blanks, **block_of(OptimizerConfig(name)), **edits}
    config = SimpleNamespace(
        optimizer=SimpleNamespace(optimizer=name, to_dict=lambda: values),
        learning_rate=rate,
        training_method="FINE_TUNE",
        model_part_configs=lambda: [SimpleNamespace(train=True, offload_fraction=edits.get("offloaded", 0))],
    )
    values.pop("offloaded", None)
    halves = (params[:3], params[3:])
    groups = [dict(name=part, params=half, lr=rate, initial_lr=rate) for part, half in zip(parts, halves, strict=True)]
    collection = SimpleNamespace(parameters_for_optimizer=lambda _: groups, unique_name_mapping=list(parts))

    def split(groups, *_):
        return [{**group, "optim_type": role} for group, role in zip(groups, ("muon", "adam"), strict=True)], True

    return factory.create_optimizer(split, lambda *_: "stock", collection, backup, config, None)


def backup_of(optimizer, name):
    groups = optimizer.param_groups
    labels = [group["name"] + (f"_{group['optim_type']}" if "optim_type" in group else "") for group in groups]
    return through_file(
        {**optimizer.state_dict(), "param_group_mapping": labels, "param_group_optimizer_mapping": [name] * 2}
    )


@pytest.mark.parametrize("name", [*REPLACED, *ADDED])
def test_an_entry_is_ours_keeps_its_groups_and_resumes_under_hooks(name, caplog):
    params = make_params(dtype=torch.bfloat16)
    with caplog.at_level(logging.INFO, "stepforge"):
        optimizer = create(name, params)
    assert [line for line in caplog.messages if " gets " not in line] == [f"{name} was built by stepforge, eager."]
    assert [group["name"] for group in optimizer.param_groups] == ["te", "unet"]
    assert ("optim_type" in optimizer.param_groups[0]) == ("MUON" in name)
    run(optimizer, params, 3, take_step=step_each)
    later = clones(params)
    resumed = create(name, later, backup_of(optimizer, name))
    assert_same(run(resumed, later, 3, 3, step_each), run(optimizer, params, 3, 3, step_each))


def test_other_entries_stay_the_hosts_and_its_offloading_rule_holds():
    assert create("ADAMW", make_params()) == "stock"
    with pytest.raises(ConfigError, match="fused back pass"):
        create("ADAMW_ADV", make_params(), offloaded=0.5)


@pytest.mark.parametrize("name", [name for name in STOCK if registry.get(name).library])
def test_an_entry_that_has_a_librarys_build_stays_the_hosts(name):
    assert create(name, make_params()) == "stock"


def test_the_plugin_offers_the_additions_that_the_host_lacks():
    """Its own EMA and clipping would run beside ours, and it never asks these entries for their average."""
    assert fields.added().keys() & ADDITION_DEFAULTS.keys() == {"kahan_sum", "loraplus_ratio"}
    group = create("MUON_ADV", make_params(), kahan_sum=True, loraplus_ratio=4.0, polar_express=True).param_groups[0]
    assert (group["kahan_sum"], group["loraplus_ratio"], group["polar_express"]) == (True, 4, True)
    assert create("MUON_ADV", make_params(), loraplus_ratio=None).param_groups[0]["loraplus_ratio"] == 1


def test_a_backup_from_before_the_plugin_continues_and_edits_are_applied_and_logged(caplog):
    theirs = make_params()
    groups = [dict(name="te", params=theirs[:3]), dict(name="unet", params=theirs[3:])]
    stock = adv_optm.AdamW_adv(groups, lr=0.01, betas=(0.9, 0.99))
    run(stock, theirs, 3)
    ours, start = clones(theirs), clones(theirs)
    with caplog.at_level(logging.INFO, "stepforge"):
        optimizer = create("ADAMW_ADV", ours, backup_of(stock, "ADAMW_ADV"), beta1=0.5)
    assert "betas (0.9, 0.99) -> (0.5, 0.99)" in caplog.text
    for group in stock.param_groups:
        group["betas"] = (0.5, 0.99)
    assert gap(run(optimizer, ours, 3, 3), run(stock, theirs, 3, 3), start) < 1e-4


def test_a_new_part_starts_afresh_beside_prodigys_saved_estimate():
    params = make_params()
    optimizer = create("PRODIGY_ADV", params)
    run(optimizer, params, 8)
    with pytest.warns(StepforgeWarning, match="no PRODIGY_ADV state for new"):
        resumed = create("PRODIGY_ADV", params, backup_of(optimizer, "PRODIGY_ADV"), parts=("new", "unet"))
    assert len(resumed.state) == 5
    assert [group["d"] for group in resumed.param_groups] == [optimizer.param_groups[0]["d"]] * 2


def test_the_hosts_faults_are_mended():
    optimizer = create("ADOPT_ADV", make_params(), use_AdEMAMix=True, beta3_ema=0.5, kourkoutas_beta=True)
    assert optimizer.param_groups[0]["beta3_ema"] == 0.5
    for warm_up, steps in ((0.1, 25), (30, 15)):
        factory.create_lr_scheduler(lambda *_: None, None, optimizer, "CONSTANT", warm_up, 1, 0, 10, 4, 50, 2, 0)
        assert optimizer.param_groups[1]["k_warmup_steps"] == steps
    groups = create("MUON_ADV", make_params(), muon_adam_config={"stochastic_rounding": False}).param_groups
    assert [group["stochastic_rounding"] for group in groups] == [True, False]
    sparse = {
        "optimizer": {"optimizer": "soap", "beta1": 0.1},
        "optimizer_defaults": {"SOAP": {"beta1": 0.2, "beta2": 0.3}},
    }
    windows = {"SOAP": block_of(OptimizerConfig("SOAP")), "LION": {"beta1": 0.9, "beta2": 0.99}}
    merged = fields.with_both_blocks(sparse, {"optimizer": "ADAMW"}, {}, windows)
    assert (
        merged["optimizer"]
        == merged["optimizer_defaults"]["SOAP"]
        == block_of(OptimizerConfig("SOAP", beta1=0.1, beta2=0.3))
    )
    with pytest.raises(ConfigError, match="no optimizer 'SOUP'"):
        fields.with_both_blocks({"optimizer": {"optimizer": "SOUP"}}, {}, {}, windows)


@pytest.mark.parametrize("name", sorted({*STOCK} - {*REPLACED}))
def test_the_data_of_an_entry_that_we_do_not_build_is_left_alone(name):
    for block in ({"optimizer": name}, {**BLANKS, "optimizer": name}):
        for remembered in ({}, {"optimizer_defaults": {name: {"weight_decay": 0.5}}}):
            data = {"optimizer": block, **remembered}
            assert fields.with_both_blocks(deepcopy(data), {}, {name: {"eps": 1}}, {name: {"fused": True}}) == data


@pytest.fixture
def python(tmp_path, monkeypatch):
    """Runs code in a Python that has read the hook's file, as if that were in its site-packages."""
    monkeypatch.setattr(sysconfig, "get_path", lambda _: str(tmp_path))

    def run_code(code, *flags):
        command = [sys.executable, *flags, "-c", f"import site, sys; site.addsitedir('.'); {code}"]
        return subprocess.run(
            command, cwd=tmp_path, env={**os.environ, "PYTHONPATH": ""}, capture_output=True, text=True
        )

    return run_code


def test_the_switch_and_what_it_costs_other_programs(python, tmp_path, capsys):
    listing = "print(*sorted(sys.modules))"
    before = set(python(listing).stdout.split())
    for action in ("status", "enable", "status"):
        assert main(["onetrainer", action]) == 0
    assert [line.split()[0] for line in capsys.readouterr().out.splitlines()] == ["Disabled.", "Enabled,", "Enabled,"]
    assert set(python(listing).stdout.split()) - before <= {"stepforge_onetrainer_hook", "encodings.utf_8_sig"}
    uninstalled = python("print('fine')", "-S")
    assert (uninstalled.stdout, uninstalled.stderr) == ("fine\n", "")
    (tmp_path / "modules/util").mkdir(parents=True)
    (tmp_path / "modules/util/create.py").write_text("print('not OneTrainer')")
    assert python("import modules.util.create").stdout == "not OneTrainer\n"
    assert main(["onetrainer", "disable"]) == 0
    assert not list(tmp_path.glob("*.pth"))


@pytest.mark.parametrize(("source", "cause"), [(None, "it is missing"), ("class Renamed: pass", "AttributeError")])
@pytest.mark.parametrize("first", ["util.enum.Optimizer", "ui.BaseOptimizerParamsWindowView"])
def test_an_unexpected_onetrainer_is_stopped(first, source, cause, python, tmp_path):
    from stepforge.hosts.onetrainer.patches import _PATCHES

    for name in ["modules.trainer.GenericTrainer", *(_PATCHES if source else ())]:
        (path := tmp_path / f"{name.replace('.', '/')}.py").parent.mkdir(parents=True, exist_ok=True)
        path.write_text(source or "")
    main(["onetrainer", "enable"])
    done = python(f"import modules.{first}; print('went on')")
    assert (done.returncode, done.stdout) == (1, "")
    assert cause in done.stderr and "onetrainer disable" in done.stderr
