"""Stacks of auxiliary MLPs for defenses, with autograd or with an explicit backward pass."""

import math
from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn.functional import conv2d, max_pool2d

from fedmia.models.mlp import MlpSpec, ModelSpec
from fedmia.training.backends.network import Network, create_network
from fedmia.training.optimizers import Adam


def apply_dense(
    model_spec: MlpSpec,
    weights: Tensor,
    inputs: Tensor,
    activation: Callable[[Tensor], Tensor] = torch.relu,
) -> Tensor:
    """Run a differentiable forward pass of a stack of MLPs.

    Args:
        model_spec: The layer widths.
        weights: (models, size).
        inputs: (models, records, inputs).
        activation: The function between the layers.

    Returns:
        (models, records, outputs), without a final activation.
    """
    for index, (matrix, bias) in enumerate(_split_layers(model_spec, weights)):
        inputs = torch.baddbmm(bias[:, None], activation(inputs) if index else inputs, matrix.mT)
    return inputs


def apply_hidden_layers(model_spec: ModelSpec, weights: Tensor, inputs: Tensor) -> list[Tensor]:
    """Run a differentiable forward pass through the hidden layers of built-in MLPs or CNNs.

    Args:
        model_spec: The architecture, with `is_stacked` set.
        weights: (models, size).
        inputs: (models, records, features).

    Returns:
        Each hidden layer's (models, records, units) outputs, after its ReLU and any pooling.
    """
    model_count, record_count, _ = inputs.shape
    image_size = () if isinstance(model_spec, MlpSpec) else model_spec.input_shape[1:]
    outputs = []
    for weight, bias in _split_layers(model_spec, weights)[:-1]:
        if weight.dim() == 3:
            inputs = torch.baddbmm(bias[:, None], inputs, weight.mT).relu()
        else:
            images = inputs.transpose(0, 1).reshape(record_count, -1, *image_size)
            images = conv2d(images, weight.flatten(0, 1), bias.flatten(), 1, 1, 1, model_count)
            images = max_pool2d(images, 2, ceil_mode=True).relu()
            image_size = images.shape[2:]
            inputs = images.reshape(record_count, model_count, -1).transpose(0, 1)
        outputs.append(inputs)
    return outputs


def _split_layers(model_spec: ModelSpec, weights: Tensor) -> list[tuple[Tensor, Tensor]]:
    """Return each layer's weight and bias, with a leading `models` axis."""
    # With slices instead of `split`, autograd would allocate a full-size gradient per slice.
    shapes = list(model_spec.shapes.values())
    chunks = torch.split(weights, [math.prod(shape) for shape in shapes], dim=1)
    parameters = [chunk.reshape(-1, *shape) for chunk, shape in zip(chunks, shapes, strict=True)]
    return list(zip(parameters[::2], parameters[1::2], strict=True))


class AutogradAdam:
    """Adam on a (models, size) stack, in place, with gradients from autograd."""

    def __init__(self, weights: Tensor, learning_rate: float) -> None:
        self._weights = weights
        self._optimizer = Adam(learning_rate, weights)

    def step(
        self, compute_losses: Callable[[Tensor], Tensor], model_count: int | None = None
    ) -> None:
        """Take one step on the sum of the losses.

        Args:
            compute_losses: Maps (model_count, size) weights to losses of any shape.
            model_count: The number of leading models to update; by default all.
        """
        with torch.enable_grad():
            weights = self._weights[:model_count].detach().requires_grad_()
            [gradient] = torch.autograd.grad(compute_losses(weights).sum(), weights)
        self._optimizer.step(weights.detach(), gradient)


def fit_with_adam(
    weights: Tensor,
    compute_losses: Callable[[Tensor], Tensor],
    learning_rate: float,
    step_count: int,
) -> None:
    """Minimize the sum of `compute_losses(weights)` over (models, size) `weights`, in place."""
    optimizer = AutogradAdam(weights, learning_rate)
    for _ in range(step_count):
        optimizer.step(compute_losses)


def create_dense_network(model_spec: MlpSpec, weights: Tensor) -> Network:
    """Return a network with an explicit backward pass on a (models, size) stack."""
    return create_network(model_spec, weights)
