"""Other libraries' checkpoints continue here, or are refused with nothing changed."""

import bitsandbytes
import pytest
import pytorch_optimizer
import torch

import stepforge
from library_classes import CASES, SHAPES, every_case, grouped, library, ours
from released import FIXTURES
from stepforge import OptimizerConfig, StateError, create_optimizer, load_checkpoint
from stepforge.interop.bitsandbytes import decoded
from support import MATRICES, assert_same, clones, gap, make_params, run, snapshot, through_file

RELEASED = load_checkpoint(FIXTURES / "library-checkpoints-1.pt")
NESTED = "__bnb_optimizer_quant_state__"

with_torchs_muon = pytest.mark.skipif(not hasattr(torch.optim, "Muon"), reason="torch.optim.Muon needs torch 2.9")


def switch(optimizer, mode):
    getattr(optimizer, mode, lambda: None)()


def saved_by_library(case, steps=3):
    params = make_params(SHAPES)
    reference = library(case, params)
    run(reference, params, steps)
    return through_file(reference.state_dict())


def continued(reference, theirs, build, *, before=12, mode="train"):
    """The gap after 40 more steps."""
    run(reference, theirs, before)
    switch(reference, mode)
    own = clones(theirs)
    optimizer = build(own)
    optimizer.load_state_dict(through_file(reference.state_dict()))
    switch(reference, "train"), optimizer.train()
    start = clones(theirs)
    return gap(run(optimizer, own, 40, start=before), run(reference, theirs, 40, start=before), start)


@every_case
@pytest.mark.parametrize("before", [0, 12])
def test_a_run_continues_with_the_checkpoints_settings(case, before):
    name, _, bound = CASES[case]
    theirs, mode = make_params(SHAPES), "eval" if len(case) % 2 else "train"
    build = lambda params: getattr(stepforge, name)(grouped(params))  # noqa: E731
    assert continued(library(case, theirs), theirs, build, before=before, mode=mode) < bound


@with_torchs_muon
def test_torchs_muon_continues():
    theirs = make_params([shape for shape in MATRICES if len(shape) == 2])
    assert continued(torch.optim.Muon(theirs, lr=0.01, momentum=0.99), theirs, stepforge.Muon) < 0.03


def test_torchs_adamw_continues_in_8_bits():
    theirs = make_params(SHAPES)
    assert continued(torch.optim.AdamW(theirs, betas=(0.99, 0.999)), theirs, stepforge.AdamW8bit) < 0.1


def test_weights_that_began_at_zero_continue():
    theirs = [torch.nn.Parameter(torch.zeros(shape)) for shape in SHAPES]
    assert continued(library("plus-", theirs), theirs, lambda params: ours("plus-", params)) < 1e-2


@pytest.mark.parametrize("block", [256, 2048])
def test_blocks_decode_as_in_bitsandbytes(block):
    values = make_params([(70, 61)])[0].detach() * torch.logspace(-4, 0, 61)
    codes, how = bitsandbytes.functional.quantize_blockwise(values, blocksize=block)
    expected = bitsandbytes.functional.dequantize_blockwise(codes, how)
    torch.testing.assert_close(decoded(codes, how.code, how.absmax, (70, 61)), expected, rtol=1e-6, atol=0)


def test_channels_last_state_is_read_in_the_order_that_the_devices_kernels_wrote(monkeypatch):
    values = make_params([(8, 6, 3, 3)])[0].detach()
    by_cpu = values.contiguous(memory_format=torch.channels_last)
    by_cuda = values.as_strided(values.shape, by_cpu.stride())
    for state, has_card in ((by_cpu, False), (by_cuda, True), (values, True)):
        monkeypatch.setattr(torch.cuda, "is_available", lambda answer=has_card: answer)
        assert torch.equal(decoded(state, None, None, (8, 6, 3, 3)), values)


def test_the_layout_of_bitsandbytes_before_its_state_was_nested_is_the_same():
    saved, results = saved_by_library("AdamW8bit"), []
    flat = {key: {"step": state["step"], **state[NESTED]} for key, state in saved["state"].items()}
    for state in (saved["state"], flat):
        params = make_params(SHAPES)
        optimizer = ours("AdamW8bit", params)
        optimizer.load_state_dict({**saved, "state": state})
        results.append(snapshot(optimizer, params))
    assert_same(*results)


@pytest.mark.parametrize("case", RELEASED)
@pytest.mark.parametrize("use_library", [False, True])
def test_what_the_release_saved_continues(case, use_library):
    saved = through_file(RELEASED[case])
    params = clones(saved["weights"])
    config = OptimizerConfig.from_dict({**saved["config"], "use_library": use_library})
    optimizer = create_optimizer([(f"p{place}", param) for place, param in enumerate(params)], config)
    optimizer.load_state_dict(saved["optimizer"])
    switch(optimizer, "train")
    bound = 0.15 if params[0].dtype is torch.bfloat16 else 0.1 if "8BIT" in case else 1e-3
    assert gap(run(optimizer, params, 6, start=saved["steps"]), saved["six steps on"], saved["weights"]) < bound


def assert_refused(optimizer, params, saved, message):
    run(optimizer, params, 2)
    before = snapshot(optimizer, params)
    with pytest.raises(StateError, match=message):
        optimizer.load_state_dict(saved)
    assert_same(snapshot(optimizer, params), before)


@pytest.mark.parametrize(
    ("theirs", "name", "message"),
    [
        (lambda p: bitsandbytes.optim.SGD8bit(p, lr=0.1, momentum=0.9), "Lion8bit", "unknown algorithm"),
        (bitsandbytes.optim.RMSprop8bit, "Lion8bit", "unknown algorithm"),
        (bitsandbytes.optim.Adagrad8bit, "AdamW8bit", "unknown algorithm"),
        (bitsandbytes.optim.LAMB, "AdamW8bit", "unorm_vec"),
        (bitsandbytes.optim.Lion8bit, "AdamW8bit", "bitsandbytes' Lion"),
        (bitsandbytes.optim.AdEMAMix8bit, "AdamW8bit", "bitsandbytes' AdEMAMix"),
        (bitsandbytes.optim.AdamW8bit, "Adam", "decay is decoupled"),
        (pytorch_optimizer.Lion, "Lion", "not known from lion-pytorch"),
        (pytorch_optimizer.Prodigy, "Prodigy", "unknown algorithm"),
        (torch.optim.Adafactor, "Adafactor", "unknown algorithm"),
        (torch.optim.RAdam, "AdamW8bit", "unknown algorithm"),
        pytest.param(
            lambda p: torch.optim.Muon(p, adjust_lr_fn="match_rms_adamw"),
            "Muon",
            "adjust_lr_fn",
            marks=with_torchs_muon,
        ),
    ],
)
def test_another_algorithm_is_refused(theirs, name, message):
    params = make_params([(96, 48), (8, 12)])
    reference = theirs(params)
    run(reference, params, 2)
    assert_refused(getattr(stepforge, name)(params), params, reference.state_dict(), message)


@pytest.mark.parametrize("case", ["AdamW8bit", "AdEMAMix8bit", "adamw", "sgd", "plus-", "prodigy", "adafactor", "lion"])
def test_a_layout_with_anything_more_less_or_other_is_refused(case):
    saved, params = saved_by_library(case), make_params(SHAPES)
    optimizer = ours(case, params)
    run(optimizer, params, 1)
    before = snapshot(optimizer, params)

    def refuses(held, key, value, message):
        """None takes the key out."""
        original = dict(held)
        held.pop(key) if value is None else held.update({key: value})
        with pytest.raises(StateError, match=message):
            optimizer.load_state_dict(saved)
        held.clear(), held.update(original)

    refuses(saved["param_groups"][1], "twist", 1, "'twist'")
    for state in (saved["state"][0], saved["state"][len(SHAPES) - 2]):
        held = state.get(NESTED, state)
        refuses(held, "twist", 1, "'twist'")
        for key in [key for key, value in held.items() if torch.is_tensor(value) and value.numel() > 1]:
            for wrong in ("text", held[key].flatten()[:-1], *[None] * (len(held) > 1)):
                refuses(held, key, wrong, "does not fit|unknown")
    assert_same(snapshot(optimizer, params), before)


def test_a_library_refuses_what_the_core_saved():
    params = make_params(SHAPES)
    core = create_optimizer(params, OptimizerConfig("ADAMW_8BIT"))
    run(core, params, 1)
    theirs = create_optimizer(params, OptimizerConfig("ADAMW_8BIT", use_library=True))
    assert_refused(theirs, params, core.state_dict(), "use_library off")
