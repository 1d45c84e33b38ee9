"""OrthoGrad around any optimizer."""

import torch
from torch import Tensor

from stepforge.engine.kernel import working_dtype
from stepforge.stages.gradient import orthogonal_part
from stepforge.wrappers.base import Wrapper


class OrthoGrad(Wrapper):
    """Before each step, replaces every gradient in place by its `orthogonal_part` with respect to the weights."""

    prefix = "orthograd_"

    def _before(self, params: list[Tensor]) -> None:
        for param in params:
            grad, dtype = param.grad, working_dtype(param.dtype)
            if grad is not None and grad.layout is torch.strided and grad.is_floating_point():
                weight, values = (each.to(grad.device, dtype).reshape(1, 1, -1) for each in (param, grad))
                grad.copy_(orthogonal_part(weight, values).view(grad.shape))
