"""Divides a model's flat weights into those that clients send and `federation.local_layers`."""

from __future__ import annotations

import math
from fnmatch import fnmatchcase
from functools import cached_property, lru_cache
from itertools import accumulate
from typing import TYPE_CHECKING

import numpy as np

from fedmia.core.arrays import BoolArray, FloatArray, IntArray
from fedmia.core.errors import InputError, format_suggestion
from fedmia.models.mlp import MlpSpec, ModelSpec
from fedmia.models.pretrained import PretrainedSpec

if TYPE_CHECKING:
    from torch import Tensor


class SharedLayout:
    """The shared and the local entries of a flat weight vector. Methods act on the last axis.

    Args:
        model_spec: The model.
        patterns: The value of `federation.local_layers`.

    Attributes:
        local_names: The names of the local parameters and running statistics.
        shared_shapes: The shapes of the other tensors by name, in vector order.
        size: The length of the whole vector.
        shared_size: The number of weights that a client sends.

    Raises:
        InputError: If a pattern matches nothing, or no trainable weight is shared.
    """

    def __init__(self, model_spec: ModelSpec, patterns: tuple[str, ...]) -> None:
        self._shapes = model_spec.shapes
        self.local_names = frozenset(
            name for pattern in patterns for name in _match_names(model_spec, pattern)
        )
        self.shared_shapes = {
            name: shape for name, shape in self._shapes.items() if name not in self.local_names
        }
        self.size = model_spec.size
        self.shared_size = sum(map(math.prod, self.shared_shapes.values()))
        if patterns and self.local_names.issuperset(_list_trained_names(model_spec)):
            raise InputError(
                f"federation.local_layers: {list(patterns)} selects every trainable weight, so the "
                f"clients would share nothing. Use a model with more layers, or fine_tune_epochs."
            )

    @property
    def has_local_layers(self) -> bool:
        """Whether any weight stays at the clients."""
        return bool(self.local_names)

    @cached_property
    def local_indices(self) -> IntArray:
        """The ascending indices of the local weights."""
        return np.flatnonzero(self._create_local_mask())

    @cached_property
    def shared_indices(self) -> IntArray:
        """The ascending indices of the shared weights."""
        return np.flatnonzero(~self._create_local_mask())

    def select_local[T: (Tensor, FloatArray)](self, weights: T) -> T:
        """Return a copy of the local weights."""
        return weights[..., self.local_indices]

    def select_shared[T: (Tensor, FloatArray)](self, weights: T) -> T:
        """Return the shared weights: `weights` itself if there are no local layers."""
        return weights[..., self.shared_indices] if self.has_local_layers else weights

    def clear_local(self, weights: Tensor) -> Tensor:
        """Set the local weights to 0 in place, and return `weights`."""
        if self.has_local_layers:
            weights[..., self.local_indices] = 0
        return weights

    def with_local(self, weights: Tensor, local_weights: Tensor) -> Tensor:
        """Return `weights` with `local_weights`: a copy, unless there are no local layers."""
        if self.has_local_layers:
            weights = weights.clone()
            weights[..., self.local_indices] = local_weights
        return weights

    def _create_local_mask(self) -> BoolArray:
        is_local = [name in self.local_names for name in self._shapes]
        return np.repeat(is_local, [math.prod(shape) for shape in self._shapes.values()])


@lru_cache(maxsize=8)
def create_layout(model_spec: ModelSpec, patterns: tuple[str, ...]) -> SharedLayout:
    """Return a cached `SharedLayout`."""
    return SharedLayout(model_spec, patterns)


def _match_names(model_spec: ModelSpec, pattern: str) -> list[str]:
    """Return the tensors that `pattern` selects. A layer's own name precedes the two keywords."""
    layers = {name: _get_layer_name(name) for name in model_spec.shapes}
    names = [
        name for name in layers if fnmatchcase(name, pattern) or fnmatchcase(name, f"{pattern}.*")
    ]
    if not names and pattern == "head":
        if isinstance(model_spec, PretrainedSpec) and model_spec.is_language_model:
            raise InputError("federation.local_layers: a language model has no 'head'; name layers")
        head = layers[_list_trained_names(model_spec)[-1]]
        names = [name for name, layer in layers.items() if layer == head]
    if pattern == "norm" and not isinstance(model_spec, MlpSpec):
        # A model may name only one of its normalization layers "norm".
        model = (
            model_spec.load_module()
            if isinstance(model_spec, PretrainedSpec)
            else model_spec.build_module()
        )
        modules = model.named_modules()
        norm_layers = {name for name, module in modules if "Norm" in type(module).__name__}
        names += [name for name, layer in layers.items() if layer in norm_layers]
    if names:
        return names
    if pattern == "norm":
        raise InputError(
            "federation.local_layers: 'norm' requires a model with a normalization layer that has "
            "weights or running statistics. Define one with model.factory."
        )
    suggestion = format_suggestion(pattern, ["head", *dict.fromkeys(filter(None, layers.values()))])
    raise InputError(f"federation.local_layers: the model has no layer '{pattern}'; {suggestion}")


def _get_layer_name(tensor_name: str) -> str:
    return tensor_name.rpartition(".")[0]


def _list_trained_names(model_spec: ModelSpec) -> list[str]:
    ends = accumulate(map(math.prod, model_spec.shapes.values()))
    pairs = zip(model_spec.shapes, ends, strict=True)
    return [name for name, end in pairs if end <= model_spec.trained_size]
