"""A small seeded problem that every optimizer test shares."""

import io
import warnings
from itertools import permutations

import torch

import stepforge
from stepforge.engine import plans

# The third and fourth can be a LoRA's B and A.
SHAPES = ((24, 16), (24, 16), (24, 16), (16, 40), (8, 6, 3, 3), (8, 6, 3, 3), (36,), (36,))
MATRICES = tuple(shape for shape in SHAPES if len(shape) > 1)


def seeded(*numbers):
    return torch.Generator().manual_seed(hash(numbers) % 2**63)


def make_params(shapes=SHAPES, dtype=torch.float32, devices=("cpu",)):
    dtypes = dtype if isinstance(dtype, tuple) else (dtype,)
    return [
        torch.nn.Parameter(
            (torch.randn(shape, generator=seeded(1, i)) * 0.1).to(dtypes[i % len(dtypes)]).to(devices[i % len(devices)])
        )
        for i, shape in enumerate(shapes)
    ]


# A LoRA's A and B, DoRA's magnitudes, three of OFT's 6 x 6 blocks, and two tensors of the model itself.
TAGGED_SHAPES = ((4, 24), (20, 4), (20, 1), (3, 15), (24, 16), (36,))


def make_tagged(shapes=TAGGED_SHAPES, **details):
    params = make_params(shapes, **details)
    for param, tag in zip(params, ("_is_lora_A", "_is_lora_B", "_is_dora_scale", "_is_oft"), strict=False):
        setattr(param, tag, True)
    params[3]._oft_scale_factor = 3.0
    return params


def tag_pairs(params):
    """Tag as a LoRA's A and B the last tensors whose shapes allow it, unless there are such tags already."""
    if any(hasattr(param, "_is_lora_A") for param in params):
        return params
    for down, up in permutations(reversed(params), 2):
        if down.dim() == up.dim() == 2 and 0 < len(down) == up.shape[1] <= min(down.shape[1], len(up)):
            down._is_lora_A = up._is_lora_B = True
            break
    return params


def gradient(param, index, step):
    """Pulls towards a far target, so Prodigy's d grows, with noise and spikes, so Kourkoutas has work."""
    target = torch.randn(param.shape, generator=seeded(2, index))
    noise = torch.randn(param.shape, generator=seeded(3, index, step))
    scale = 0.5 if (step + param.dim()) % 5 == 3 else 0.1
    return ((param.detach().cpu().float() - target + noise) * scale).to(param.dtype).to(param.device)


def set_grads(params, step):
    for index, param in enumerate(params):
        param.grad = gradient(param, index, step)


def step_each(optimizer):
    """As OneTrainer's gradient hooks do, in the order of a backward pass."""
    for group in optimizer.param_groups:
        for place, param in reversed(list(enumerate(group["params"]))):
            optimizer.step_parameter(param, group, place)
            param.grad = None


def run(optimizer, params, steps, start=0, take_step=lambda optimizer: optimizer.step()):
    for step in range(start, start + steps):
        set_grads(params, step)
        take_step(optimizer)
    return params


def cut_into_pieces(monkeypatch, elements):
    """From now on, tensors that are larger step in pieces on either back end."""
    monkeypatch.setattr(plans, "_CPU_BATCH", elements)
    monkeypatch.setattr(plans, "MOST_ELEMENTS", elements)


DRIVES = {"step": lambda optimizer: optimizer.step(), "hooks": step_each}


def flat(params):
    return torch.cat([param.detach().cpu().double().flatten() for param in params])


def gap(params, reference, start=None):
    """The distance between two runs' weights, over the distance that the reference travelled."""
    if start is None:
        start = [make_params([p.shape for p in reference], p.dtype)[i] for i, p in enumerate(reference)]
    travelled = (flat(reference) - flat(start)).norm()
    assert travelled > 0
    return ((flat(params) - flat(reference)).norm() / travelled).item()


def assert_same(left, right, where="value"):
    """Bit for bit, through nested lists and dicts."""
    if isinstance(left, torch.Tensor):
        assert left.dtype == right.dtype, where
        assert torch.equal(left.cpu(), right.cpu()), where
    elif isinstance(left, dict):
        assert left.keys() == right.keys(), where
        for key in left:
            assert_same(left[key], right[key], f"{where}[{key!r}]")
    elif isinstance(left, list | tuple):
        assert len(left) == len(right), where
        for index, (one, other) in enumerate(zip(left, right, strict=True)):
            assert_same(one, other, f"{where}[{index}]")
    else:
        assert left == right, where


def through_file(content, map_location=None):
    stream = io.BytesIO()
    torch.save(content, stream)
    stream.seek(0)
    return torch.load(stream, weights_only=True, map_location=map_location)


def snapshot(optimizer, params):
    return through_file({"weights": [p.detach() for p in params], "optimizer": optimizer.state_dict()}, "cpu")


def clones(params):
    return [torch.nn.Parameter(param.detach().clone()) for param in params]


def state_bytes(optimizer):
    tensors = [value for state in optimizer.state.values() for value in state.values() if torch.is_tensor(value)]
    return sum({t.untyped_storage().data_ptr(): t.untyped_storage().nbytes() for t in tensors}.values())


def quietly(function, *args, **kwargs):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", stepforge.StepforgeWarning)
        return function(*args, **kwargs)


def stepped(optimizer, param, *grads):
    for grad in grads:
        param.grad = torch.as_tensor(grad, dtype=param.dtype).expand_as(param).clone()
        optimizer.step()
    return param.detach()


def one_update(cls, grad, **options):
    param = torch.nn.Parameter(torch.zeros_like(grad))
    param.grad = grad
    cls([param], **options).step()
    return -param.detach()
