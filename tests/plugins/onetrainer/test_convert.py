"""`stepforge onetrainer convert`, against the libraries that OneTrainer builds from."""

import json
from functools import partial

import adv_optm
import bitsandbytes
import lion_pytorch
import muon
import prodigyopt
import prodigyplus
import pytest
import schedulefree
import torch
import transformers

from miniature_onetrainer import ON, backup_of
from stepforge import load_checkpoint, registry, save_checkpoint
from stepforge.cli import main
from stepforge.plugins.onetrainer.convert import to_stock
from stepforge.plugins.onetrainer.stock_state import FORMATS
from stepforge.trainer_files.onetrainer.keys import REPLACED, STOCK
from support import SHAPES, assert_same, clones, gap, make_params, quietly, run, through_file

MUON_SHAPES = ((24, 16), (12, 40), (8, 54), (36,), (20, 4))  # the first three go to Muon


def jordans_muon(groups):
    roles = zip(groups, (True, False), strict=True)
    return muon.SingleDeviceMuonWithAuxAdam(
        [dict(params=group["params"], use_muon=is_muon) for group, is_muon in roles]
    )


# Each is built with its defaults, since a saved group replaces them. None has no library: it is OneTrainer's own.
LIBRARIES = {
    "ADAM": torch.optim.Adam,
    "ADAMW": torch.optim.AdamW,
    "ADAFACTOR": transformers.Adafactor,
    "ADAM_8BIT": bitsandbytes.optim.Adam,
    "ADAMW_8BIT": bitsandbytes.optim.AdamW8bit,
    "AdEMAMix": bitsandbytes.optim.AdEMAMix,
    "AdEMAMix_8BIT": bitsandbytes.optim.AdEMAMix8bit,
    "LION": lion_pytorch.Lion,
    "LION_8BIT": bitsandbytes.optim.Lion8bit,
    "MUON": jordans_muon,
    "PRODIGY": prodigyopt.Prodigy,
    "PRODIGY_PLUS_SCHEDULE_FREE": prodigyplus.ProdigyPlusScheduleFree,
    "SCHEDULE_FREE_ADAMW": schedulefree.AdamWScheduleFree,
    "SCHEDULE_FREE_SGD": schedulefree.SGDScheduleFree,
    "CAME": None,
    "CAME_8BIT": None,
    **{name: getattr(adv_optm, registry.get(name).factory.class_name) for name in REPLACED},
    "ADOPT_ADV": partial(adv_optm.Adopt_adv, use_atan2=True),  # which it keeps outside its groups
    "PRODIGY_ADV": partial(adv_optm.Prodigy_adv, betas=(0.9, 0.99)),  # likewise
}
VARIANTS = [
    ("ADAMW", dict(amsgrad=True, beta1=0.0)),
    ("ADAMW", dict(state_precision="int8_sr")),
    ("ADAFACTOR", dict(beta1=0.9, scale_parameter=True)),
    ("ADAMW_ADV", dict(nnmf_factor=True)),
    ("AdEMAMix", dict(t_alpha=20, t_beta3=20)),
    ("SCHEDULE_FREE_ADAMW", dict(r=1.0)),
    ("PRODIGY_PLUS_SCHEDULE_FREE", dict(eps=None, use_speed=True)),
]


def bound(name, block):
    if "8BIT" in name or "state_precision" in block:
        return 1e-3 if name == "ADAM_8BIT" else 0.2 if "LION" in name else 0.1
    return 0.03 if "MUON" in name else 0.01 if "PLUS" in name else 1e-3


def test_every_entry_that_we_can_build_there_has_a_way_back():
    assert LIBRARIES.keys() == FORMATS.keys() == {name for name in STOCK if registry.get(name).on_core}


@pytest.mark.parametrize(("name", "block"), [*((name, {}) for name in LIBRARIES), *VARIANTS], ids=str)
def test_its_own_build_goes_on_as_ours_would_and_we_take_it_back(name, block, onetrainer):
    defaults = registry.get(name).defaults
    block = {
        **ON,
        **{key: value for key, value in dict(d0=1e-3, min_8bit_size=200).items() if key in defaults},
        **block,
    }
    block |= {"min_8bit_size": 200, "quant_block_size": 8} if name == "CAME_8BIT" else {}
    create = partial(quietly, onetrainer.create, name, data={"learning_rate_warmup_steps": 2}, **block)
    params = make_params(MUON_SHAPES if "MUON" in name else SHAPES)
    optimizer = create(params)
    run(optimizer, params, 5)
    middle = clones(params)
    optimizer.eval()
    weights, backup = clones(params), backup_of(optimizer, name)
    optimizer.train()
    run(optimizer, params, 5, 5)
    before = through_file(backup)
    converted, lost = to_stock(backup, onetrainer.config(name, **block).optimizer.to_dict())
    assert_same(backup, before)
    assert len(lost) == ("state_precision" in block) + (name in ("ADAM", "ADAMW", "CAME"))  # which round to nearest

    def gap_after(resumed, own):
        getattr(resumed, "train", lambda: None)()
        return gap(run(resumed, own, 5, 5), params, middle)

    own = clones(weights)
    assert gap_after(create(own, through_file(converted)), own) < bound(name, block)
    if LIBRARIES[name] is not None:
        own = clones(weights)
        stock = LIBRARIES[name]([dict(params=own[:3]), dict(params=own[3:])])
        stock.load_state_dict(through_file(converted))
        if name == "PRODIGY_ADV":  # after any resume, it leaves out one decay of this sum
            stock.param_groups[0]["d_numerator"] *= stock.beta3
        assert gap_after(stock, own) < bound(name, block)


@pytest.fixture
def saved(onetrainer, tmp_path):
    """Makes a backup folder."""

    def save(name="ADAMW", config=None, **block):
        folder, params = tmp_path / "backup/2026-backup-4", make_params(dtype=torch.bfloat16)
        optimizer = quietly(onetrainer.create, name, params, **ON, **block)
        run(optimizer, params, 2)
        for part in ("optimizer", "onetrainer_config", "lora"):
            (folder / part).mkdir(parents=True)
        save_checkpoint(backup_of(optimizer, name), folder / "optimizer/optimizer.pt")
        (folder / "lora/lora.safetensors").write_bytes(b"weights")
        (folder / "onetrainer_config/args.json").write_text(json.dumps({"optimizer": config or block}))
        return folder

    return save


def files_in(folder):
    return {path.relative_to(folder): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def convert(*arguments):
    return main(["onetrainer", "convert", *map(str, arguments)])


def test_the_copy_differs_only_in_its_state_and_what_is_lost_is_named(saved, capsys):
    folder = saved(fused=True, master_weights="fp32", offload_state=True)
    before = files_in(folder)
    assert convert(folder) == 0
    original, copy = sorted(folder.parent.iterdir())
    assert original == folder and files_in(folder) == before
    assert [path.name for path in before if files_in(copy)[path] != before[path]] == ["optimizer.pt"]
    state = load_checkpoint(copy / "optimizer/optimizer.pt")
    assert state["param_groups"][0]["fused"] and state["param_group_mapping"] == ["te", "unet"]
    assert {key: value.dtype for key, value in state["state"][0].items() if value.dim()} == dict.fromkeys(
        ("exp_avg", "exp_avg_sq"), torch.bfloat16
    )
    said = capsys.readouterr().out
    assert "does without master_weights, offload_state" in said and "must fit on the card" in said
    for again, cause in (
        ([folder], "exists"),
        ([copy], "not saved by stepforge"),
        ([folder.parent], "has no optimizer"),
    ):
        assert convert(*again) == 2 and cause in capsys.readouterr().err
    assert convert(folder, "--output", folder / "copy") == 2 and files_in(folder) == before
    assert convert(folder, "--output", folder.parent / "mine") == 2 and "orders its backups" in capsys.readouterr().err
    (folder / "onetrainer_config/args.json").write_text("{")
    assert convert(folder, "--output", folder.parents[1] / "mine") == 2 and "args.json: " in capsys.readouterr().err


@pytest.mark.parametrize(
    ("name", "block", "is_lost"),
    [
        ("ADAMW", {}, True),
        ("CAME", {}, True),
        ("ADAMW", dict(stochastic_rounding=True), False),
        ("ADAMW", dict(stepforge_rounding="off"), False),
        ("CAME_8BIT", {}, False),  # it takes its rounding from the saved group
    ],
)
def test_it_says_when_its_own_build_would_go_back_to_nearest(name, block, is_lost, onetrainer):
    config, params = onetrainer.config(name, **ON, **block), make_params(dtype=torch.bfloat16)
    run(optimizer := onetrainer.start(config, params), params, 1)
    _, lost = to_stock(backup_of(optimizer, name), config.optimizer.to_dict())
    assert ["to nearest until you switch stochastic_rounding on" in each for each in lost] == [True] * is_lost


def test_a_muon_without_its_adam_gets_the_names_that_onetrainer_looks_for(onetrainer):
    params = make_params()
    run(optimizer := onetrainer.create("MUON_ADV", params), params, 1)
    converted, _ = to_stock(backup_of(optimizer, "MUON_ADV"), {"MuonWithAuxAdam": False})
    assert converted["param_group_mapping"][0] == "te"
    assert len(onetrainer.create("MUON_ADV", params, converted).state) == len(params)


def test_without_block_wise_a_tensor_is_one_block(saved, onetrainer):
    folder = saved("ADAMW_8BIT", min_8bit_size=100, block_wise=False)
    copy = folder.parents[1] / "copy"
    assert convert(folder / "optimizer/optimizer.pt", "--output", copy) == 0
    states = []
    for each in (folder, copy):
        backup, params = load_checkpoint(each / "optimizer/optimizer.pt"), make_params(dtype=torch.bfloat16)
        keys = set(backup["state"][0])
        states.append(onetrainer.create("ADAMW_8BIT", params, backup, **ON, min_8bit_size=100).local_state(params[0]))
    assert {"max1", "new_max1", "max2", "new_max2"} <= keys and "absmax1" not in keys
    assert (states[0]["exp_avg"] - states[1]["exp_avg"]).norm() < 0.05 * states[0]["exp_avg"].norm()


@pytest.mark.parametrize(
    ("name", "config", "cause"),
    [
        ("SOAP", None, "only stepforge reads it"),
        ("ADAMW_ADV", {"__version": 1, "orthogonal_gradient": "disabled"}, "adv_optm 2.5"),
        ("ADAMW_8BIT", {"min_8bit_size": "n/a"}, "or its config, is damaged"),
    ],
)
def test_what_cannot_be_carried_over_leaves_no_copy(name, config, cause, saved, capsys):
    folder = saved(name, config)
    assert convert(folder) == 2 and cause in capsys.readouterr().err
    assert list(folder.parent.iterdir()) == [folder]


def test_a_failed_write_leaves_nothing_that_onetrainer_would_take_for_a_backup(saved, monkeypatch, capsys):
    def fail(*_):
        raise OSError(28, "No space left on device")

    folder = saved()
    monkeypatch.setattr(torch, "save", fail)
    assert convert(folder) == 2 and "No space left" in capsys.readouterr().err
    assert list(folder.parent.iterdir()) == [folder]
