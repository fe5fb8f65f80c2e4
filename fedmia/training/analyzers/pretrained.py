"""Per-record statistics of a fine-tuned pretrained model."""

from collections.abc import Iterator

import torch
from torch import Tensor

from fedmia.models.pretrained import PretrainedSpec
from fedmia.training.analyzers.module import ModuleGradientAnalyzer
from fedmia.training.backends.pretrained.network import PretrainedNetwork
from fedmia.training.backends.pretrained.runner import PretrainedRunner


class PretrainedGradientAnalyzer(ModuleGradientAnalyzer):
    """A `ModuleGradientAnalyzer` for the trainable parameters of a pretrained model."""

    _model_spec: PretrainedSpec

    def compute_token_similarities(self, features: Tensor, window: int) -> Tensor:
        """Return `compute_window_cosines` of the last hidden states of (records, tokens) IDs."""
        runner = PretrainedRunner(self._model_spec, features.device)
        runner.bind_weights(self._weights)
        similarities = features.new_empty(len(features))
        with torch.no_grad():
            for indices, inputs, _ in runner.iterate_micro_batches(features):
                states, mask = runner.module.compute_hidden_states(inputs)
                similarities[indices] = compute_window_cosines(states, mask, window)
        return similarities

    def _compute_scaled_gradients(
        self, features: Tensor, labels: Tensor
    ) -> Iterator[tuple[list[Tensor], Tensor]]:
        network = PretrainedNetwork(self._model_spec, self._weights[None], is_clipped=True)
        runner = PretrainedRunner(self._model_spec, features.device)
        for chunk in self._list_chunks(len(labels)):
            outputs = network.forward(features[None, chunk])
            scales, directions = self._task.compute_unit_gradients(outputs, labels[None, chunk])
            gradients = features.new_empty(scales.shape[1], self._model_spec.size)
            for indices, values in network.iterate_record_gradients(network.backward(directions)):
                gradients[indices] = values
            yield list(runner.split_vector(gradients)), scales[0]


def compute_window_cosines(states: Tensor, mask: Tensor, window: int) -> Tensor:
    """Average the cosine over each record's pairs of tokens that are at most `window` apart.

    Args:
        states: The (records, tokens, width) embeddings.
        mask: The (records, tokens) mask of non-padding.
        window: The largest distance within a pair.

    Returns:
        The (records,) means, which are 0 for a record with one token.
    """
    directions = torch.nn.functional.normalize(states, dim=2)
    is_pair = (mask[:, :, None] & mask[:, None]).triu(1).tril(window)
    cosines = (directions @ directions.mT).where(is_pair, 0)
    return cosines.sum(dim=(1, 2)) / is_pair.sum(dim=(1, 2)).clamp(min=1)
