"""Forward pass and clipped gradient sum for a stack of dense networks, as batched products."""

from collections.abc import Callable

import torch
from torch import Tensor

from fedmia.models.mlp import MlpSpec
from fedmia.training.backends import clipping
from fedmia.training.backends.batched.products import add_product, compute_product

_relu_backward = torch.ops.aten.threshold_backward.grad_input


class DenseStack:
    """A `Network` of MLPs. It holds views of the weights, so in-place updates take effect.

    Activations are (models, records, units). Logits are (models, classes, records): with few
    classes, products and softmax are several times faster in that layout.

    Attributes:
        mask_sampler: If set, maps a hidden layer's width to its (models, records, units)
            dropout factors.
        inputs: Each layer's inputs in the last forward pass.
        first_outputs: The first layer's pre-activations, if `forward` was asked to store them.
    """

    def __init__(self, model_spec: MlpSpec, weights: Tensor) -> None:
        self.split_parameters = model_spec.split_layers
        layers = model_spec.split_layers(weights)
        self._matrices = [matrix for matrix, _ in layers]
        self._hidden_layers = [(matrix.mT, bias) for matrix, bias in layers[:-1]]
        self._last_bias = layers[-1][1].mT
        self.mask_sampler: Callable[[int], Tensor] | None = None
        self._dropout_masks: list[Tensor] = []
        self.inputs: list[Tensor] = []

    def forward(self, features: Tensor, *, store_first_outputs: bool = False) -> Tensor:
        """Return the logits, and set `inputs` and optionally `first_outputs`."""
        self.inputs = [features]
        self._dropout_masks = []
        for transposed_matrix, bias in self._hidden_layers:
            outputs = compute_product(self.inputs[-1], transposed_matrix, bias)
            if store_first_outputs and len(self.inputs) == 1:
                self.first_outputs = outputs.clone()
            self.inputs.append(outputs.relu_())
            if self.mask_sampler:
                self._dropout_masks.append(self.mask_sampler(bias.shape[2]))
                outputs.mul_(self._dropout_masks[-1])
        logits = compute_product(self._matrices[-1], self.inputs[-1].mT, self._last_bias)
        if store_first_outputs and not self._hidden_layers:
            self.first_outputs = logits.mT.clone()
        return logits

    predict = forward

    def backward(self, logit_gradients: Tensor) -> list[Tensor]:
        """Return each layer's (models, records, units) gradient at its pre-activations."""
        output_gradients = [logit_gradients.mT]
        for matrix, inputs in zip(self._matrices[:0:-1], self.inputs[:0:-1], strict=True):
            input_gradients = compute_product(output_gradients[0], matrix)
            if self._dropout_masks:
                input_gradients.mul_(self._dropout_masks[-len(output_gradients)])
            output_gradients.insert(
                0, _relu_backward(input_gradients, inputs, 0, grad_input=input_gradients)
            )
        return output_gradients

    def compute_input_gradients(self, output_gradients: list[Tensor]) -> Tensor:
        return compute_product(output_gradients[0], self._matrices[0])

    def add_gradient_sum(
        self,
        out: list[tuple[Tensor, Tensor]],
        output_gradients: list[Tensor],
        *,
        scale: Tensor,
        clip: Tensor | None = None,
    ) -> None:
        if clip is not None:
            norms = self.compute_gradient_norms(output_gradients)
            scale = clipping.compute_clip_factors(norms, clip).mul_(scale)
        scale = scale[..., None]
        for (matrix, bias), inputs, gradient in zip(
            out, self.inputs, output_gradients, strict=True
        ):
            add_product(matrix, gradient.mul_(scale).mT, inputs)
            bias.add_(gradient.sum(dim=1, keepdim=True))

    def compute_gradient_norms(self, output_gradients: list[Tensor]) -> Tensor:
        """Return the (models, records) gradient norms over all layers.

        No per-record gradient is materialized: for input a and output gradient g, a layer's
        gradient has the squared norm (‖a‖² + 1)‖g‖².
        """
        *hidden_gradients, logit_gradients = output_gradients
        norms = [
            torch.linalg.vector_norm(tensor, dim=2) for tensor in (*self.inputs, *hidden_gradients)
        ]
        # `vector_norm` is slow on a non-contiguous axis.
        norms.append((logit_gradients * logit_gradients).sum(dim=2).sqrt_())
        input_squares, gradient_squares = torch.stack(norms).square_().chunk(2)
        return gradient_squares.addcmul_(input_squares, gradient_squares).sum(dim=0).sqrt_()

    def compute_inner_products(
        self, output_gradients: list[Tensor], updates: list[tuple[Tensor, Tensor]]
    ) -> Tensor:
        """Return (updates, records) inner products with the gradients of a one-model stack."""
        layer_products = [
            compute_product(inputs.expand(len(matrix), -1, -1), matrix.mT, bias)
            .mul_(gradient)
            .sum(dim=2)
            for (matrix, bias), inputs, gradient in zip(
                updates, self.inputs, output_gradients, strict=True
            )
        ]
        return torch.stack(layer_products).sum(dim=0)
