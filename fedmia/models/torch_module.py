"""The specification of an `nn.Module` whose federated weights are one flat vector."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import chain, pairwise
from math import prod
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from fedmia.core import user_code
from fedmia.core.arrays import FloatArray
from fedmia.models.mlp import MlpSpec
from fedmia.models.settings import ModelSettings


def _build_cnn(channels: Sequence[int], head: MlpSpec) -> nn.Module:
    layers: list[nn.Module] = []
    for sizes in pairwise(channels):
        layers += [nn.Conv2d(*sizes, 3, padding=1), nn.ReLU(), nn.MaxPool2d(2, ceil_mode=True)]
    layers.append(nn.Flatten())
    for sizes in pairwise(head.widths):
        layers += [nn.Linear(*sizes), nn.ReLU()]
    return nn.Sequential(*layers[:-1])


@dataclass(frozen=True, eq=False)
class TorchModuleSpec:
    """The layout of the built-in CNN or of a factory's module.

    The flat vector holds the trainable parameters, then any state that training updates. Frozen
    parameters and other buffers stay in the module and are the same in every trial.
    """

    settings: ModelSettings
    input_shape: tuple[int, ...]
    classes: int

    def build_module(self, seed: int = 0) -> nn.Module:
        """Build the module under `seed`, restoring torch's global CPU generator afterwards."""
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(seed)
            if self.settings.factory is None:
                return _build_cnn((self.input_shape[0], *self.settings.channels), self.head)
            factory: Callable[..., Any] = user_code.load(self.settings.factory)
            inputs = self.input_shape if len(self.input_shape) > 1 else self.features
            module: nn.Module = factory(inputs, self.classes, **self.settings.args)
        return module

    @property
    def features(self) -> int:
        """The number of input features."""
        return prod(self.input_shape)

    @property
    def is_stacked(self) -> bool:
        """Whether the batched backend can train many models at once, without autograd."""
        return self.settings.factory is None

    @cached_property
    def head(self) -> MlpSpec:
        """The built-in CNN's dense layers."""
        return MlpSpec((prod(self._feature_map_shapes[-1]), *self.settings.hidden, self.classes))

    @cached_property
    def activation_count(self) -> int:
        """The built-in CNN's activation count per record, at 4 times each pooled feature map."""
        return 4 * sum(map(prod, self._feature_map_shapes)) + self.head.activation_count

    @cached_property
    def multiplication_count(self) -> int:
        """The approximate number of multiplications in one record's forward pass."""
        module = self.build_module().eval()
        counts = []

        def count_multiplications(layer: Any, inputs: object, outputs: Tensor) -> None:
            counts.append(outputs.numel() * prod(layer.weight.shape[1:]))

        for layer in module.modules():
            if isinstance(layer, nn.Linear | nn.Conv1d | nn.Conv2d | nn.Conv3d):
                layer.register_forward_hook(count_multiplications)
        with torch.random.fork_rng(devices=[]), torch.no_grad():
            module(torch.zeros(2, *self.input_shape))
        return max(self.size, sum(counts) // 2)

    @property
    def _feature_map_shapes(self) -> list[tuple[int, ...]]:
        shapes = [self.input_shape]
        for channels in self.settings.channels:
            shapes.append((channels, *(-(-length // 2) for length in shapes[-1][1:])))
        return shapes

    @cached_property
    def federated_names(self) -> list[str]:
        """The trainable parameters, then the floating-point state that a forward pass updates."""
        module = self.build_module()
        tensors = get_tensors(module)
        trainable_names = [name for name, tensor in tensors.items() if tensor.requires_grad]
        state = {
            name: tensor.clone()
            for name, tensor in tensors.items()
            if name not in trainable_names and tensor.is_floating_point()
        }
        with torch.random.fork_rng(devices=[]), torch.no_grad():
            torch.default_generator.manual_seed(0)
            # Perturb the weights: spectral norm's state, for example, is constant otherwise.
            for name in trainable_names:
                tensors[name].add_(torch.randn_like(tensors[name]), alpha=0.1)
            if state:
                module.train()(torch.rand(5, *self.input_shape))
        tensors = get_tensors(module)
        return trainable_names + [
            name
            for name, initial_tensor in state.items()
            if name.endswith(("running_mean", "running_var"))
            or not initial_tensor.equal(tensors[name])
        ]

    @cached_property
    def shapes(self) -> dict[str, tuple[int, ...]]:
        """The shape of each tensor in the flat vector, in order."""
        tensors = get_tensors(self.build_module())
        return {name: tuple(tensors[name].shape) for name in self.federated_names}

    @cached_property
    def size(self) -> int:
        """The length of the flat weight vector."""
        return sum(map(prod, self.shapes.values()))

    @cached_property
    def trained_size(self) -> int:
        """The number of trainable weights, which are the prefix of the flat vector."""
        return sum(
            parameter.numel()
            for parameter in self.build_module().parameters()
            if parameter.requires_grad
        )

    def create_initial_weights(self, rng: np.random.Generator) -> FloatArray:
        """Return the (size,) weights of a module that is initialized with a seed from `rng`."""
        tensors = get_tensors(self.build_module(int(rng.integers(2**32))))
        return torch.cat(
            [tensors[name].detach().flatten().cpu() for name in self.federated_names]
        ).numpy()


def get_tensors(module: nn.Module) -> dict[str, Tensor]:
    """Return the parameters and then the buffers of `module`, by name."""
    return dict(chain(module.named_parameters(), module.named_buffers()))
