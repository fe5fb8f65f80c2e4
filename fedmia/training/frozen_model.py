"""Evaluates one trained model for an attacker: logits, embeddings and input gradients."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import cast

import torch
from torch import Tensor, nn

from fedmia.core.errors import TrainingError
from fedmia.models.mlp import MlpSpec, ModelSpec
from fedmia.models.torch_module import TorchModuleSpec
from fedmia.training.backends.batched.dense import DenseStack
from fedmia.training.backends.module.runner import get_runner
from fedmia.training.backends.network import create_network, predict_in_chunks
from fedmia.training.device import get_chunk_size

type Backpropagation = Callable[[Tensor], Tensor]


@dataclass(frozen=True)
class FrozenModel:
    """A model with fixed weights, in evaluation mode. Tensors are on the training device."""

    model_spec: ModelSpec
    """The architecture."""
    weights: Tensor
    """The (size,) weights."""

    def compute_logits(self, features: Tensor) -> Tensor:
        """Run the forward pass.

        Args:
            features: (rows, features) inputs.

        Returns:
            (rows, classes) logits.
        """
        return predict_in_chunks(self.model_spec, self.weights, features).T

    def compute_embeddings(self, features: Tensor) -> Tensor:
        """Run the forward pass up to the output layer.

        Args:
            features: (rows, features) inputs.

        Returns:
            The (rows, width) inputs of the last linear layer that has one input vector per row,
            or `features` if a custom module has no such layer.
        """
        return torch.cat(
            [self._embed_chunk(features[chunk]) for chunk in self.list_chunks(len(features))]
        )

    def linearize(self, features: Tensor) -> tuple[Tensor, Backpropagation]:
        """Run the forward pass, and keep the activations for any number of backward passes.

        Args:
            features: (rows, features) inputs. Pass one chunk from `list_chunks` to bound memory.

        Returns:
            The (rows, classes) logits, and a function that maps (rows, classes) coefficients to
            the (rows, features) gradient of each row's linear combination of its logits.
        """
        if not self.model_spec.is_stacked:
            return self._linearize_module(features)
        network = create_network(self.model_spec, self.weights[None], has_input_transform=True)

        def backpropagate(coefficients: Tensor) -> Tensor:
            return network.compute_input_gradients(network.backward(coefficients.T[None]))[0]

        return network.forward(features[None])[0].T, backpropagate

    def list_chunks(self, row_count: int) -> list[slice]:
        """Divide rows into slices whose activations fit the device's working memory.

        Args:
            row_count: The number of rows.
        """
        chunk_size = get_chunk_size(self.model_spec, self.weights.device)
        return [slice(start, start + chunk_size) for start in range(0, row_count, chunk_size)]

    def _embed_chunk(self, features: Tensor) -> Tensor:
        if isinstance(self.model_spec, MlpSpec):
            network = DenseStack(self.model_spec, self.weights[None])
            network.forward(features[None])
            return network.inputs[-1][0]
        layer_inputs = [features]

        def store_inputs(layer: nn.Module, inputs: tuple[Tensor, ...]) -> None:
            if inputs and inputs[0].shape[:-1] == (len(features),):
                layer_inputs.append(inputs[0])

        runner = get_runner(self.model_spec, features.device, "eval")
        runner.bind_weights(self.weights.clone())
        layers = [layer for layer in runner.module.modules() if isinstance(layer, nn.Linear)]
        handles = [layer.register_forward_pre_hook(store_inputs) for layer in layers]
        try:
            with torch.no_grad():
                runner.forward_batch(features)
        finally:
            for handle in handles:
                handle.remove()
        return layer_inputs[-1]

    def _linearize_module(self, features: Tensor) -> tuple[Tensor, Backpropagation]:
        runner = get_runner(cast(TorchModuleSpec, self.model_spec), features.device, "eval")
        weights = self.weights.clone()
        runner.bind_weights(weights)
        inputs = features.detach().requires_grad_()
        # cuDNN's recurrent layers have no backward pass in evaluation mode.
        with torch.enable_grad(), torch.backends.cudnn.flags(enabled=False):
            logits = runner.forward_batch(inputs)

        def backpropagate(coefficients: Tensor) -> Tensor:
            runner.bind_weights(weights)  # Another model may have used the shared runner.
            [gradients] = torch.autograd.grad(
                logits, inputs, coefficients, retain_graph=True, allow_unused=True
            )
            if gradients is None:
                raise TrainingError(
                    "model.factory: an attack requires input gradients, but the module's outputs "
                    "are not differentiable in its inputs"
                )
            return gradients

        return logits.detach(), backpropagate
