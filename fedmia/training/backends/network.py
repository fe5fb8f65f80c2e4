"""The backend interface: batched stacks of the built-in networks, or autograd for any module."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, Protocol

import numpy as np
import torch
from torch import Tensor

from fedmia.core.randomness import seed_python_rngs
from fedmia.models.mlp import MlpSpec, ModelSpec
from fedmia.models.pretrained import PretrainedSpec
from fedmia.training.backends.batched.convolutions import ConvolutionStack
from fedmia.training.backends.batched.dense import DenseStack
from fedmia.training.backends.batches import gather_rows
from fedmia.training.backends.module.network import ModuleNetwork
from fedmia.training.device import fork_rng, get_chunk_size


class Network(Protocol):
    """Forward and backward passes on views of a (models, size) stack.

    Features are (models, records, features), and logits are (models, classes, records).
    """

    def split_parameters(self, stack: Tensor) -> Any:
        """Return per-parameter views of a (models, size) stack, for `add_gradient_sum`."""

    def predict(self, features: Tensor) -> Tensor:
        """Return the logits for evaluation."""

    def forward(self, features: Tensor) -> Tensor:
        """Return the logits for training, and store the activations for `backward`."""

    def backward(self, logit_gradients: Tensor) -> Any:
        """Backpropagate through the last `forward` call, and return a backend-specific state."""

    def compute_input_gradients(self, backward_state: Any, /) -> Tensor:
        """Return the (models, records, features) gradient with respect to the features."""

    def add_gradient_sum(
        self, out: Any, backward_state: Any, /, *, scale: Tensor, clip: Tensor | None = None
    ) -> None:
        """Add the per-record gradients to `out`, each clipped and then scaled.

        Args:
            out: The result of `split_parameters` on the gradient stack.
            backward_state: The result of `backward`. It may be overwritten.
            scale: The (models, records) factors; 0 for padding.
            clip: The (models, 1) bound on each record's L2 norm over all layers, or None.
        """


def create_network(
    model_spec: ModelSpec,
    weights: Tensor,
    *,
    is_clipped: bool = False,
    has_input_transform: bool = False,
) -> Network:
    """Create the backend for `model_spec`.

    Args:
        model_spec: The architecture.
        weights: (models, size), with one model unless `model_spec.is_stacked`.
        is_clipped: Whether `add_gradient_sum` will receive a clip.
        has_input_transform: Whether `input_gradient` will be called.
    """
    if isinstance(model_spec, MlpSpec):
        return DenseStack(model_spec, weights)
    if isinstance(model_spec, PretrainedSpec):
        from fedmia.training.backends.pretrained.network import PretrainedNetwork  # Optional.

        return PretrainedNetwork(model_spec, weights, is_clipped=is_clipped)
    if model_spec.is_stacked:
        return ConvolutionStack(model_spec, weights)
    return ModuleNetwork(
        model_spec, weights, is_clipped=is_clipped, has_input_transform=has_input_transform
    )


def predict_in_chunks(model_spec: ModelSpec, weights: Tensor, features: Tensor) -> Tensor:
    """Return (classes, rows) logits for (size,) `weights` and (rows, features) `features`."""
    network = create_network(model_spec, weights[None])
    chunks = torch.split(features, get_chunk_size(model_spec, features.device))
    return torch.cat([network.predict(chunk[None])[0] for chunk in chunks], dim=1)


def predict_by_stack(
    model_spec: ModelSpec, weights: Tensor, features: Tensor, row_indices: Tensor | None
) -> Iterator[Tensor]:
    """Yield (stack's models, classes, rows) logits for consecutive stacks of `weights`.

    Each model predicts its row of (models, rows) `row_indices`, or else all of `features`.
    """
    row_count = len(features) if row_indices is None else row_indices.shape[1]
    stack_size = get_chunk_size(model_spec, features.device) // row_count
    # A CPU scores the whole table model by model, so that the stack does not affect the rounding.
    if not isinstance(model_spec, MlpSpec) or (features.is_cpu and row_indices is None):
        stack_size = 1
    stack_size = max(1, stack_size)
    for start in range(0, len(weights), stack_size):
        stack = weights[start : start + stack_size]
        if row_indices is None:
            inputs = features.expand(len(stack), -1, -1)
        else:
            inputs = gather_rows(features, row_indices[start : start + stack_size])
        if stack_size == 1:
            yield predict_in_chunks(model_spec, stack[0], inputs[0])[None]
        else:
            yield create_network(model_spec, stack).predict(inputs)


@contextmanager
def use_training_mode(
    model_spec: ModelSpec, seed: int, device: torch.device, *, has_hooks: bool = False
) -> Iterator[None]:
    """Disable autograd, and for a user's module seed the global generators from `seed`."""
    if model_spec.is_stacked:
        # A hook may enable autograd, which inference mode forbids.
        with torch.no_grad() if has_hooks else torch.inference_mode():
            yield
        return
    with torch.no_grad(), fork_rng(device), seed_python_rngs(np.random.default_rng([seed, 1])):
        # `seed` itself seeds the batch sampler, which must be independent of dropout.
        module_seed = seed ^ 0x5DEECE66
        torch.default_generator.manual_seed(module_seed)
        if device.type == "cuda":
            with torch.cuda.device(device):
                torch.cuda.manual_seed(module_seed)
        yield
