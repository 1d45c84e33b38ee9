"""Steps on a device that lacks what Apple's MPS lacks in torch 2.6 and 2.7."""

import pytest
from torch.utils._python_dispatch import TorchDispatchMode

from cases import build, tolerance
from support import gap, make_params, make_tagged, run

MISSING = {"aten::index_copy_", "aten::index_copy", "aten::linalg_qr", "aten::_linalg_eigh"}


class AsOnApple(TorchDispatchMode):
    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        if operation._schema.name in MISSING and not args[0].is_cpu:
            raise NotImplementedError(f"The operator {operation} is not currently implemented for this device")
        return operation(*args, **(kwargs or {}))


@pytest.mark.parametrize(
    ("case", "make"),
    [
        ("SOAP", make_params),
        ("MUON_ADV-sketched", make_params),
        ("ADOPT_ADV-spectral", make_tagged),
        ("PRODIGY_ADV", make_params),
        ("ADAMW-additions", make_params),
    ],
)
def test_a_step_needs_no_kernel_that_mps_lacks(case, make, device):
    params, plain = make(devices=(device,)), make()
    with AsOnApple():
        run(build(case, params, compile=False), params, 5)
    assert gap(params, run(build(case, plain, compile=False), plain, 5)) < tolerance(case)
