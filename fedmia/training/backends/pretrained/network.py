"""Forward pass and clipped gradient sum for a pretrained model, as a one-model stack."""

from collections.abc import Iterator

import torch
from torch import Tensor

from fedmia.models.pretrained import PretrainedSpec
from fedmia.training.backends import clipping
from fedmia.training.backends.pretrained.runner import ForwardPass, PretrainedRunner

# Activations are stored for this many full micro-batches. Any others are computed again.
_STORED_MICRO_BATCHES = 2


class PretrainedNetwork:
    """A `Network` whose memory does not grow with the batch size."""

    def __init__(
        self, model_spec: PretrainedSpec, weights: Tensor, *, is_clipped: bool = False
    ) -> None:
        self._output_size = model_spec.classes
        self._is_clipped = is_clipped
        [self._weights] = weights
        self._runner = PretrainedRunner(model_spec, weights.device)
        self._micro_batches: list[tuple[Tensor, Tensor, ForwardPass | None]] = []

    def split_parameters(self, stack: Tensor) -> Tensor:
        return stack[0]

    def predict(self, features: Tensor) -> Tensor:
        self._runner.bind_weights(self._weights)
        # Samples with replacement repeat many rows.
        distinct_features, inverse = torch.unique(features[0], dim=0, return_inverse=True)
        outputs = features.new_empty(len(distinct_features), self._output_size)
        with torch.no_grad():
            for indices, inputs, _ in self._runner.iterate_micro_batches(distinct_features):
                outputs[indices] = self._runner.compute_outputs(inputs)
        return outputs[inverse].T[None]

    def forward(self, features: Tensor) -> Tensor:
        runner = self._runner
        runner.bind_weights(self._weights)
        outputs = features.new_empty(features.shape[1], self._output_size)
        self._micro_batches = []
        remaining_tokens = _STORED_MICRO_BATCHES * runner.max_tokens
        for indices, inputs, token_count in runner.iterate_micro_batches(
            features[0], by_record=self._is_clipped
        ):
            remaining_tokens -= token_count
            forward_pass = runner.run_forward_pass(inputs) if remaining_tokens >= 0 else None
            with torch.no_grad():
                outputs[indices] = (
                    forward_pass.outputs if forward_pass else runner.compute_outputs(inputs)
                )
            self._micro_batches.append((indices, inputs, forward_pass))
        return outputs.T[None]

    def backward(self, logit_gradients: Tensor) -> Tensor:
        return logit_gradients[0].T

    def compute_input_gradients(self, output_gradients: Tensor) -> Tensor:
        raise NotImplementedError("a fine-tuned pretrained model has no input gradients")

    def add_gradient_sum(
        self, out: Tensor, output_gradients: Tensor, *, scale: Tensor, clip: Tensor | None = None
    ) -> None:
        if clip is None:
            scaled_gradients = output_gradients * scale.T
            for indices, forward_pass in self._iterate_forward_passes():
                out += self._runner.compute_gradient(forward_pass, scaled_gradients[indices])
            return
        for indices, gradients in self.iterate_record_gradients(output_gradients):
            norms = torch.linalg.vector_norm(gradients, dim=1)
            factors = clipping.compute_clip_factors(norms[None], clip).mul_(scale[:, indices])
            out.addmv_(gradients.T, factors[0])

    def iterate_record_gradients(self, output_gradients: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
        """Yield record indices and their (records, size) gradients. Requires `is_clipped`."""
        for indices, forward_pass in self._iterate_forward_passes():
            directions = output_gradients[indices]
            yield indices, self._runner.compute_record_gradients(forward_pass, directions)

    def _iterate_forward_passes(self) -> Iterator[tuple[Tensor, ForwardPass]]:
        self._runner.bind_weights(self._weights)
        while self._micro_batches:
            indices, inputs, forward_pass = self._micro_batches.pop(0)
            yield indices, forward_pass or self._runner.run_forward_pass(inputs)
