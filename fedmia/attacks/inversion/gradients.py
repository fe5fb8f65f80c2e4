"""Gradients of the shared model that are differentiable with respect to its inputs."""

import math
from collections.abc import Callable
from functools import partial
from typing import cast

import torch
from torch import Tensor, nn

from fedmia.models.mlp import MlpSpec, ModelSpec
from fedmia.models.torch_module import TorchModuleSpec
from fedmia.training.small_networks import apply_dense

_RELATIVE_STEP_WIDTH = 0.25
"""The width of ReLU's smoothed step, relative to the root mean square of the layer's inputs."""


class InputDependentGradients:
    """The loss gradients of a stack of fixed models, as a function of the records.

    Args:
        model_spec: The architecture.
        weights: (models, size).
        record_count: The number of records per model.
    """

    def __init__(self, model_spec: ModelSpec, weights: Tensor, record_count: int) -> None:
        self._model_spec = model_spec
        self._weights = weights.clone().requires_grad_()
        self._forward: Callable[[Tensor], Tensor]
        if isinstance(model_spec, MlpSpec):
            self._forward = partial(
                apply_dense, model_spec, self._weights, activation=_SmoothedRelu()
            )
        else:
            module_spec = cast(TorchModuleSpec, model_spec)
            module = _build_module(module_spec, record_count).to(weights.device)
            self._forward = partial(_apply_module, module_spec, module, self._weights)

    def compute_gradients(self, features: Tensor, targets: Tensor) -> Tensor:
        """Return the (models, trained_size) gradients of the summed cross-entropy.

        Args:
            features: (models, records, features).
            targets: (models, records, classes) probabilities.
        """
        logits = self._forward(features)
        [gradients] = torch.autograd.grad(
            logits, self._weights, logits.softmax(dim=2) - targets, create_graph=True
        )
        return gradients[:, : self._model_spec.trained_size]


class _SmoothedRelu(nn.Module):
    """Has the value and the derivative of ReLU, and the second derivative of a softplus.

    ReLU's second derivative is 0, which never tells the optimizer to switch a unit on or off.
    """

    def forward(self, inputs: Tensor) -> Tensor:
        constants = inputs.detach()
        magnitudes = constants.square().mean(tuple(range(1, inputs.dim())), keepdim=True).sqrt()
        widths = _RELATIVE_STEP_WIDTH * magnitudes + 1e-12
        steps = (constants / widths).sigmoid()
        return inputs.relu() + steps * (1 - steps) / (2 * widths) * (inputs - constants).square()


def _build_module(model_spec: TorchModuleSpec, record_count: int) -> nn.Module:
    """Build a module without dropout, whose masks are private, but with batch statistics."""
    module = model_spec.build_module().eval()
    for layer in list(module.modules()):
        if isinstance(layer, nn.modules.batchnorm._BatchNorm) and record_count > 1:
            layer.train()
            layer.track_running_stats = False
        for name, child in list(layer.named_children()):
            # The code after an in-place ReLU may ignore its result.
            if type(child) is nn.ReLU and (not child.inplace or isinstance(layer, nn.Sequential)):
                setattr(layer, name, _SmoothedRelu())
    return module


def _apply_module(
    model_spec: TorchModuleSpec, module: nn.Module, weights: Tensor, features: Tensor
) -> Tensor:
    sizes = [math.prod(shape) for shape in model_spec.shapes.values()]
    trained_names = {name for name, tensor in module.named_parameters() if tensor.requires_grad}
    logits = []
    for model_weights, records in zip(weights, features, strict=True):
        chunks = zip(model_spec.shapes.items(), torch.split(model_weights, sizes), strict=True)
        tensors = {
            name: (chunk if name in trained_names else chunk.detach().clone()).view(shape)
            for (name, shape), chunk in chunks
        }
        inputs = records.reshape(-1, *model_spec.input_shape).clone()
        # cuDNN's recurrent layers have no second derivative.
        with torch.backends.cudnn.flags(enabled=False):
            outputs = torch.func.functional_call(module, tensors, inputs).reshape(len(records), -1)
        # A binary classifier may have a single logit, that of the second class.
        logits.append(nn.functional.pad(outputs, (model_spec.classes - outputs.shape[1], 0)))
    return torch.stack(logits)
