"""Runs a pretrained module on micro-batches, and differentiates them by record."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from fedmia.core.arrays import IntArray
from fedmia.models.pretrained import PretrainedSpec
from fedmia.models.pretrained_module import load_module
from fedmia.tasks.language_model import PADDING_OUTPUT
from fedmia.training.backends.pretrained.frozen_layers import accelerate_frozen_layers
from fedmia.training.backends.pretrained.micro_batches import split_by_length
from fedmia.training.backends.pretrained.token_scores import compute_token_log_probabilities

_MAX_CPU_TOKENS = 512
_MAX_GPU_TOKENS = 4096
_MAX_GRADIENT_VALUES = 2**25
_PROBE_TOLERANCE = 1e-3


@dataclass(frozen=True)
class ForwardPass:
    """The (records, outputs) outputs of one micro-batch, with their autograd graph."""

    outputs: Tensor
    linear_calls: list[tuple[nn.Module, Tensor, Tensor]]
    """The layer, inputs and outputs of each call of a trainable linear layer."""


class PretrainedRunner:
    """The shared module of one device. Call `bind_weights` before each use.

    Attributes:
        module: The module.
        max_tokens: The number of padded tokens or image patches per micro-batch.
    """

    def __init__(self, model_spec: PretrainedSpec, device: torch.device) -> None:
        self._model_spec = model_spec
        self._device = device
        self.module = load_module(model_spec, str(device))
        accelerate_frozen_layers(self.module)
        self.max_tokens = _MAX_GPU_TOKENS if device.type == "cuda" else _MAX_CPU_TOKENS
        self._parameters = list(self.module.trainable_parameters.values())

    def split_vector(self, vector: Tensor) -> tuple[Tensor, ...]:
        """Split the last axis of `vector` into one view per trainable parameter."""
        return torch.split(vector, [parameter.numel() for parameter in self._parameters], dim=-1)

    def bind_weights(self, vector: Tensor) -> None:
        """Make the trainable parameters views of (size,) `vector`."""
        for parameter, view in zip(self._parameters, self.split_vector(vector), strict=True):
            parameter.data = view.view_as(parameter)

    def iterate_micro_batches(
        self, features: Tensor, *, by_record: bool = False
    ) -> Iterator[tuple[Tensor, Tensor, int]]:
        """Yield each micro-batch's record indices, trimmed features and padded token count.

        Args:
            features: (records, features).
            by_record: Whether `compute_record_gradients` must support the micro-batches.
        """
        max_records = len(features)
        if by_record:
            is_factored = _has_factored_gradients(self._model_spec, self._device)
            max_records = _MAX_GRADIENT_VALUES // self._model_spec.size if is_factored else 1
        lengths = self._compute_lengths(features)
        for indices in split_by_length(lengths, self.max_tokens, max_records):
            length = int(lengths[indices[-1]])
            index_tensor = torch.from_numpy(indices).to(features.device)
            width = length if self._model_spec.has_text_input else None
            yield index_tensor, features[index_tensor, :width], length * len(indices)

    def compute_outputs(self, features: Tensor) -> Tensor:
        """Return the (records, outputs) outputs of one micro-batch."""
        if not self._model_spec.is_language_model:
            outputs: Tensor = self.module.head(self.module.compute_embeddings(features))
            return outputs
        # The last token predicts nothing.
        states, _ = self.module.compute_hidden_states(features[:, : max(1, features.shape[1] - 1)])
        records, positions = (features[:, 1:] >= 0).nonzero(as_tuple=True)
        log_probabilities = compute_token_log_probabilities(
            states[records, positions],
            features[records, positions + 1].long(),
            self.module.backbone.get_output_embeddings(),
        )
        padding = features.new_full((len(features), self._model_spec.classes), PADDING_OUTPUT)
        return padding.index_put((records, positions), log_probabilities)

    def run_forward_pass(self, features: Tensor) -> ForwardPass:
        """Run one micro-batch with autograd."""
        calls = []

        def record_call(layer: nn.Module, inputs: Any, outputs: Tensor) -> None:
            calls.append((layer, inputs[0].detach(), outputs))

        handles = [layer.register_forward_hook(record_call) for layer in self._list_linear_layers()]
        try:
            with torch.enable_grad():
                return ForwardPass(self.compute_outputs(features), calls)
        finally:
            for handle in handles:
                handle.remove()

    def compute_gradient(self, forward_pass: ForwardPass, output_gradients: Tensor) -> Tensor:
        """Return the (size,) gradient of a micro-batch, for (records, outputs) output gradients."""
        gradients = torch.autograd.grad(
            forward_pass.outputs, self._parameters, output_gradients, materialize_grads=True
        )
        return torch.cat([gradient.flatten() for gradient in gradients])

    def compute_record_gradients(
        self, forward_pass: ForwardPass, output_gradients: Tensor
    ) -> Tensor:
        """Return the (records, size) gradients, from each linear layer's inputs and gradients."""
        record_count = len(output_gradients)
        if record_count == 1:
            return self.compute_gradient(forward_pass, output_gradients)[None]
        calls = forward_pass.linear_calls
        layer_gradients = torch.autograd.grad(
            forward_pass.outputs,
            [call[2] for call in calls],
            output_gradients,
            materialize_grads=True,
        )
        result = output_gradients.new_zeros(record_count, self._model_spec.size)
        views = dict(zip(map(id, self._parameters), self.split_vector(result), strict=True))
        for (layer, inputs, _), gradients in zip(calls, layer_gradients, strict=True):
            gradients = gradients.reshape(record_count, -1, gradients.shape[-1])
            inputs = inputs.reshape(record_count, -1, inputs.shape[-1])
            views[id(layer.weight)] += torch.bmm(gradients.mT, inputs).flatten(1)
            if id(layer.bias) in views:
                views[id(layer.bias)] += gradients.sum(dim=1)
        return result

    def verify_record_gradients(self) -> bool:
        """Return whether `compute_record_gradients` agrees with a loop over the records.

        It does not if a trainable layer is not linear, or its first axis is not the records.
        """
        linear_size = sum(
            parameter.numel()
            for layer in self._list_linear_layers()
            for parameter in layer.parameters()
        )
        if linear_size != self._model_spec.size:
            return False
        generator = torch.Generator().manual_seed(0)
        features = torch.tensor([[5.0, 6, 7, 8], [9, 8, -1, -1]])[:, : self._model_spec.features]
        if not self._model_spec.has_text_input:
            features = torch.rand(2, self._model_spec.features, generator=generator)
        features = features.to(self._device)
        directions = torch.rand(2, self._model_spec.classes, generator=generator).to(self._device)
        bound_tensors = [parameter.data for parameter in self._parameters]
        weights = 0.02 * torch.randn(self._model_spec.size, generator=generator)
        self.bind_weights(weights.to(self._device))
        try:
            expected = torch.stack(
                [
                    self.compute_gradient(self.run_forward_pass(record[None]), direction[None])
                    for record, direction in zip(features, directions, strict=True)
                ]
            )
            actual = self.compute_record_gradients(self.run_forward_pass(features), directions)
        except RuntimeError:  # The loop raises again if the error is not specific to the batch.
            return False
        finally:
            for parameter, tensor in zip(self._parameters, bound_tensors, strict=True):
                parameter.data = tensor
        return all(
            bool(error.norm() <= _PROBE_TOLERANCE * reference.norm() + 1e-6 * expected.norm())
            for error, reference in zip(
                self.split_vector(actual - expected), self.split_vector(expected), strict=True
            )
        )

    def _list_linear_layers(self) -> list[nn.Module]:
        if self._model_spec.trainable == "all":
            return []
        names = self.module.trainable_parameters
        paths = [name.removesuffix(".weight") for name in names if name.endswith(".weight")]
        layers = map(self.module.get_submodule, paths)
        return [layer for layer in layers if type(layer) is nn.Linear]

    def _compute_lengths(self, features: Tensor) -> IntArray:
        if self._model_spec.has_text_input:
            return (features >= 0).sum(dim=1).cpu().numpy()
        return np.full(len(features), self.module.image_position_count)


@lru_cache(maxsize=16)
def _has_factored_gradients(model_spec: PretrainedSpec, device: torch.device) -> bool:
    return PretrainedRunner(model_spec, device).verify_record_gradients()
