"""One comparison of generated kernels with eager code, for the stand-in card and for a real one."""

import pytest
import torch

from cases import tolerance
from stepforge import SkippedStepWarning
from support import gap, make_params, set_grads

EAGER = dict(compile=False)
GENERATED = dict(compile=True, compile_backend="generated")
# Empty, tiny and prime sizes, whole vectors, rows on either side of a sign word, a convolution, and several tiles.
SHAPES = [(33, 31), (0,), (3, 0), (), (1, 1), (101,), (1, 64), (65, 1), (32, 32), (5, 7, 3, 3), (2051,), (67, 70)]

_MARGIN = 7.0


def shifted(tensor, offset):
    """A copy that begins `offset` elements into its memory, and ends where that ends."""
    memory = torch.full((offset + tensor.numel(),), _MARGIN, dtype=tensor.dtype, device=tensor.device)
    return memory[offset:].view(tensor.shape).copy_(tensor.detach())


def _assert_margin_is_whole(tensor):
    assert (tensor.as_strided((tensor.storage_offset(),), (1,), 0) == _MARGIN).all()


def train(variant, shapes=SHAPES, device="cpu", *, take_step=None, misaligned=False, steps=3, **settings):
    """In two groups, with a bad gradient in the second step. Eager without settings. Gives weights and optimizer."""
    settings = settings or EAGER
    params = make_params(shapes, variant.dtype, (device,))
    misaligned &= variant.case != "SOAP"  # its matrix products read the gradient, and round by its alignment
    if misaligned:  # every third weight stays aligned, so that its gradient alone is not
        params = [torch.nn.Parameter(shifted(param, place % 3)) for place, param in enumerate(params)]
    optimizer = variant.build([{"params": params[::2]}, {"params": params[1::2], "weight_decay": 0.03}], **settings)

    def step(number):
        set_grads(params, number)
        if number == 1:
            params[0].grad.view(-1)[-1] = torch.nan
        if misaligned:
            for place, param in enumerate(params):
                param.grad = shifted(param.grad, (place + number) % 4)
        (take_step or type(optimizer).step)(optimizer)

    with pytest.warns(SkippedStepWarning):
        for number in range(steps):
            step(number)
        assert sum(optimizer.skipped_steps.values()) == 1
    for param in params:
        _assert_margin_is_whole(param.detach())
    assert bool(optimizer.compiled_graphs) == settings["compile"]
    return params, optimizer


def assert_follows_eager(variant, params, eager, least_limit=0):
    """Tensor by tensor, as a large one would hide a fault in a small one."""
    limit = max(tolerance(str(variant)), 0.03 if variant.dtype.itemsize == 2 else least_limit)
    start = make_params([param.shape for param in params], variant.dtype)
    for found, expected, first in zip(params, eager, start, strict=True):
        if not torch.equal(found.cpu(), expected.cpu()):
            assert gap([found], [expected], [first]) < limit, found.shape
