"""Replaces a backbone's frozen layers by faster ones that compute the same function."""

from functools import partial
from typing import Any
from weakref import WeakSet

import torch
from torch import Tensor, nn
from transformers import Conv1D
from transformers.activations import NewGELUActivation

from fedmia.training.backends.batched.products import compute_product

_accelerated_modules: WeakSet[nn.Module] = WeakSet()


class _FrozenProduct(torch.autograd.Function):
    """(rows, inputs) times a constant (inputs, outputs) matrix, plus a constant bias."""

    @staticmethod
    def forward(context: Any, inputs: Tensor, matrix: Tensor, bias: Tensor | None) -> Tensor:
        context.matrix = matrix
        bias = None if bias is None else bias[None, None]
        # Detached, because autograd forbids in-place changes to a view that a function returns.
        return compute_product(inputs.detach()[None], matrix[None], bias)[0].detach()

    @staticmethod
    def backward(context: Any, gradients: Tensor) -> tuple[Tensor, None, None]:
        return compute_product(gradients.detach()[None], context.matrix.T[None])[0], None, None


def accelerate_frozen_layers(module: nn.Module) -> None:
    """Route the frozen linear layers of `module` through `compute_product`, and fuse its GELUs."""
    if module in _accelerated_modules:
        return
    _accelerated_modules.add(module)
    for layer in module.modules():
        is_frozen = not any(parameter.requires_grad for parameter in layer.parameters())
        if type(layer) in (nn.Linear, Conv1D) and is_frozen:
            vars(layer)["forward"] = partial(_apply_frozen_layer, layer)
        elif type(layer) is NewGELUActivation:
            vars(layer)["forward"] = partial(nn.functional.gelu, approximate="tanh")


def _apply_frozen_layer(layer: Any, inputs: Tensor) -> Tensor:
    matrix = layer.weight.detach().T if type(layer) is nn.Linear else layer.weight.detach()
    rows = inputs.reshape(-1, inputs.shape[-1])
    outputs: Tensor = _FrozenProduct.apply(rows, matrix, layer.bias)
    return outputs.reshape(*inputs.shape[:-1], matrix.shape[1])
