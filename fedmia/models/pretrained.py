"""The specification of a pretrained model whose trainable parameters are one flat vector."""

from __future__ import annotations

import math
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING

import numpy as np

from fedmia.core.arrays import FloatArray
from fedmia.models.checkpoint import Checkpoint
from fedmia.models.settings import Trainable

if TYPE_CHECKING:
    from fedmia.models.pretrained_module import PretrainedModule

MAX_TRAINABLE_PARAMETERS = 150_000_000


@dataclass(frozen=True)
class PretrainedSpec:
    """A pretrained backbone with a new head, or a causal language model.

    The flat vector holds only the trainable parameters. The model always runs in evaluation mode,
    so it has no dropout and no running statistics, and its records are independent.
    """

    checkpoint: Checkpoint
    trainable: Trainable
    input_shape: tuple[int, ...]
    """(tokens,) for token IDs that are padded with −1, or (channels, height, width)."""
    classes: int
    """The number of outputs per record: for a language model, one per token after the first."""
    is_language_model: bool = False
    hidden: tuple[int, ...] = ()
    lora_rank: int = 8
    lora_modules: tuple[str, ...] = ()
    image_size: int | None = None

    def load_module(self) -> PretrainedModule:
        """Return this process's shared instance of the module on the CPU."""
        from fedmia.models.pretrained_module import load_module  # Imports torch.

        return load_module(self, "cpu")

    @property
    def has_text_input(self) -> bool:
        """Whether the features are token IDs instead of pixels."""
        return len(self.input_shape) == 1

    @property
    def features(self) -> int:
        """The number of input features."""
        return math.prod(self.input_shape)

    @property
    def is_stacked(self) -> bool:
        """False, because the batched backend cannot run the model."""
        return False

    @cached_property
    def activation_count(self) -> int:
        """The approximate number of activations per record, for memory estimates."""
        return self.multiplication_count // 500

    @cached_property
    def multiplication_count(self) -> int:
        """The approximate number of multiplications in one record's forward pass."""
        module = self.load_module()
        position_count = self.features // 2 if self.has_text_input else module.image_position_count
        return position_count * sum(parameter.numel() for parameter in module.parameters())

    @cached_property
    def shapes(self) -> dict[str, tuple[int, ...]]:
        """The shape of each trainable parameter, in vector order."""
        parameters = self.load_module().trainable_parameters
        return {name: tuple(parameter.shape) for name, parameter in parameters.items()}

    @cached_property
    def size(self) -> int:
        """The length of the flat weight vector."""
        return sum(map(math.prod, self.shapes.values()))

    @property
    def trained_size(self) -> int:
        """The number of trainable weights, which equals `size`."""
        return self.size

    def create_initial_weights(self, rng: np.random.Generator) -> FloatArray:
        """Return (size,) float32 weights at which the backbone is the pretrained model."""
        arrays = []
        for name, shape in self.shapes.items():
            if ".lora_B." in name:
                arrays.append(np.zeros(shape))
            elif name.startswith("head.") or ".lora_A." in name:
                input_size = math.prod(self.shapes[f"{name.rpartition('.')[0]}.weight"][1:])
                arrays.append(rng.uniform(-1, 1, shape) / math.sqrt(input_size))
            else:
                arrays.append(self.load_module().pretrained_tensors[name].numpy())
        return np.concatenate([array.ravel() for array in arrays], dtype=np.float32)
