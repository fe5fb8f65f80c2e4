"""Per-record gradient statistics for the built-in CNN. Only kernel gradients are materialized."""

from collections.abc import Iterator

from torch import Tensor

from fedmia.models.torch_module import TorchModuleSpec
from fedmia.training.analyzers.module import ModuleGradientAnalyzer
from fedmia.training.backends.batched.convolutions import ConvolutionStack
from fedmia.training.device import get_chunk_size


class ConvolutionGradientAnalyzer(ModuleGradientAnalyzer):
    """A `ModuleGradientAnalyzer` that projects gradients through a `ConvolutionStack`."""

    _model_spec: TorchModuleSpec

    def _project_gradients(
        self, directions: Tensor, features: Tensor, labels: Tensor
    ) -> Iterator[tuple[Tensor, Tensor, Tensor]]:
        network = ConvolutionStack(self._model_spec, self._weights[None])
        chunk_size = get_chunk_size(self._model_spec, features.device)
        for start in range(0, len(labels), chunk_size):
            chunk = slice(start, start + chunk_size)
            logits = network.forward(features[None, chunk])
            scales, logit_gradients = self._task.compute_unit_gradients(logits, labels[None, chunk])
            backward_state = network.backward(logit_gradients)
            gradients = network.compute_kernel_gradients(backward_state)
            yield (
                network.compute_inner_products(backward_state, gradients, directions),
                network.compute_gradient_norms(backward_state, gradients)[0],
                scales[0],
            )
