"""What a trainer may do, and what may go wrong, while offloaded state is on its way back."""

import copy
import sys
import warnings
from itertools import count

import pytest
import torch

from cases import build
from stepforge import StepforgeWarning
from stepforge.engine import executor, kernel, offload, passes, pieces, stacking, transfers
from support import assert_same, clones, make_params, run, set_grads, snapshot, through_file

SMALL = [(6, 8), (6, 8), (40,)]  # a stack, and a tensor that is stepped where it lies
TIGHT = dict(offload_state=True, offload_budget_mb=0.004)


class LateLink(offload.Link):
    """State comes back only when it is waited for."""

    pending = None

    def upload(self, target, source):
        self.wait()
        target.copy_(source)

    def download(self, target, source):
        self.pending = (target, source)

    def wait(self):
        if self.pending:
            torch.Tensor.copy_(*self.pending)
        self.pending = None


@pytest.fixture(autouse=True)
def late_copies(device, monkeypatch):
    if device.type != "cuda":
        monkeypatch.setattr(offload, "open_link", lambda _: LateLink())


def started(device, shapes=SMALL, case="ADAMW", **settings):
    """Eager, for its stacks and pieces. After one step, and with the gradients of the next."""
    params = make_params(shapes, devices=(device,))
    optimizer = build(case, params, compile=False, **settings)
    run(optimizer, params, 1)
    set_grads(params, 1)
    return optimizer, params


def held(param, state):
    return torch.cat([each.detach().cpu().flatten().float() for each in (param, *(state[k] for k in sorted(state)))])


def moved(optimizer):
    optimizer.move_state("cpu")
    return optimizer.state


READERS = {
    "state_dict": lambda optimizer: optimizer.state_dict()["state"],
    "local_record": lambda optimizer: optimizer.local_record()["state"],
    "local_state": lambda optimizer: {0: optimizer.local_state(optimizer.param_groups[0]["params"][0])},
    "deepcopy": lambda optimizer: copy.deepcopy(optimizer).state,
    "move_state": moved,
    "state": lambda optimizer: optimizer.state,
}


@pytest.mark.parametrize("reader", READERS)
def test_state_that_is_asked_for_in_an_open_step_is_up_to_date(reader, device):
    found = []
    for settings in ({}, TIGHT):
        optimizer, params = started(device, **settings)
        optimizer.step_parameter(params[0])
        found.append(through_file(list(READERS[reader](optimizer).values()), "cpu"))
    assert_same(*found)


def test_nothing_that_was_on_its_way_lands_on_loaded_state(device):
    optimizer, params = started(device, **TIGHT)
    saved = snapshot(optimizer, params)["optimizer"]
    optimizer.step_parameter(params[0])
    optimizer.load_state_dict(copy.deepcopy(saved))
    assert_same(optimizer.state_dict(), saved)


def test_state_that_outlives_its_optimizer_has_the_last_step(device):
    found = []
    for settings in ({}, TIGHT):
        optimizer, params = started(device, **settings)
        found.append(optimizer.state[params[0]])
        optimizer.step_parameter(params[0])
        del optimizer
    assert_same(*found)


def test_a_step_under_inference_mode_does_not_spoil_the_buffers(device):
    runs = []
    for settings in ({}, TIGHT):
        optimizer, params = started(device)
        optimizer.param_groups[0].update(settings)
        with torch.inference_mode():
            optimizer.step_parameter(params[0])
            optimizer.step_parameter(params[1])
        optimizer.zero_grad()
        runs.append(run(optimizer, params, 2, start=2))
    assert_same(*runs)


def test_a_tensor_that_steps_again_before_its_state_is_back(device, monkeypatch):
    """The first step is cut short before the optimizer has noted it, so the second does not close it."""
    runs = []
    for settings in ({}, TIGHT):
        optimizer, params = started(device, **settings)
        with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
            patch.setattr(optimizer._stepper.results, "mark", lambda *_: 1 / 0)
            optimizer.step_parameter(params[0])
        optimizer.step_parameter(params[0])
        runs.append((clones(params), optimizer.state_dict()["state"]))
    assert_same(*runs)


def interrupt(function, *, after):
    """Raise KeyboardInterrupt at the first pass over one more of the engine's lines. False if none is left."""
    files = {module.__file__ for module in (executor, kernel, offload, passes, pieces, stacking, transfers)}
    seen = set()

    def trace(frame, event, _):
        if frame.f_code.co_filename not in files:
            return None
        if event == "line":
            seen.add((frame.f_code, frame.f_lineno))
            if len(seen) > after:
                raise KeyboardInterrupt
        return trace

    earlier = sys.gettrace()
    with torch.enable_grad():  # an exception on a `with` line skips its exit
        sys.settrace(trace)
        try:
            function()
        except KeyboardInterrupt:
            return True
        finally:
            sys.settrace(earlier)
    return False


@pytest.mark.parametrize(
    ("shapes", "settings"),
    [(SMALL[:2], {}), (SMALL[2:], {}), ([(300,)], {}), ([(300,)], dict(orthogonal_gradient=True))],
    ids=["stacked", "in place", "in pieces", "on the host"],
)
def test_ctrl_c_leaves_each_tensor_before_its_step_or_after_it_or_says_so(shapes, settings, device):
    optimizer, params = started(device, shapes, "ADAMW_ADV", **TIGHT, **settings)
    start = [(p.detach().clone(), copy.deepcopy(optimizer.state[p])) for p in params]
    optimizer.step()
    allowed = [(held(*before), held(p, optimizer.state[p])) for p, before in zip(params, start, strict=True)]
    outcomes = []
    for lines in count():
        for param, (weights, state) in zip(params, start, strict=True):
            param.detach().copy_(weights)
            for key, values in state.items():
                optimizer.state[param][key].copy_(values)
        with warnings.catch_warnings(record=True) as told:
            warnings.simplefilter("always", StepforgeWarning)
            if not interrupt(optimizer.step, after=lines):
                break
        optimizer.local_state(params[0])
        for param, (before, after) in zip(params, allowed, strict=True):
            now = held(param, optimizer.state[param])
            outcomes.append("before" if now.equal(before) else "after" if now.equal(after) else "between")
            is_told = any("was cut short" in str(each.message) for each in told)
            assert is_told == (outcomes[-1] == "between") or outcomes[-1] == "after", lines
    assert {"before", "after"} <= set(outcomes)
