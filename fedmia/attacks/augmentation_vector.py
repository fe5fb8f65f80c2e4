"""The label-only data augmentation attack (Choquette-Choo et al. 2021)."""

from __future__ import annotations

import math
from collections.abc import Iterator
from itertools import product
from typing import TYPE_CHECKING, ClassVar

import numpy as np
from pydantic import Field

from fedmia.attacks.base import Access
from fedmia.attacks.learned import StackedScores
from fedmia.attacks.query_views import LabelView
from fedmia.core.arrays import FloatArray
from fedmia.data.table import Table
from fedmia.models.mlp import ModelSpec

if TYPE_CHECKING:
    from torch import Tensor


class AugmentationVector(StackedScores):
    """A classifier on which of a fixed list of transformed copies are classified correctly
    (Choquette-Choo et al. 2021). The first copy is the record itself."""

    kind: str = "augmentation_vector"
    access: ClassVar[Access] = "labels"
    uses_candidate_subset: ClassVar[bool] = True
    shift: int = Field(1, ge=0, le=10)
    """For images, the largest sum of the horizontal and vertical shift, in pixels."""
    rotation: float = Field(8, ge=0, le=180)
    """For images, the angle in degrees of one rotation in each direction. 0 omits both."""
    copies: int = Field(24, ge=0, le=200)
    """For tables, the number of copies with a fixed Gaussian offset."""
    noise: float = Field(0.3, gt=0)
    """For tables, the offsets' standard deviation, relative to a feature's range."""

    def check_compatibility(
        self, table: Table, model_spec: ModelSpec, group_count: int
    ) -> str | None:
        if table.image_shape:
            return self.find_unused_settings("on images", "copies", "noise")
        return self.find_unused_settings("on a table", "shift", "rotation")

    def observe(self, view: LabelView) -> FloatArray:
        correct_masks = [
            view.classify(inputs) == view.labels for inputs in self._generate_copies(view)
        ]
        return np.column_stack([mask.cpu().numpy() for mask in correct_masks]).astype(np.float32)

    def _generate_copies(self, view: LabelView) -> Iterator[Tensor]:
        context = view.context
        features = view.features
        yield features
        if image_shape := context.table.image_shape:
            for images in self._transform_images(features.view(-1, *image_shape)):
                yield images.flatten(1)
        else:
            offsets = context.create_rng().normal(0, self.noise, (self.copies, features.shape[1]))
            for offset in features.new_tensor(offsets) * context.feature_spans:
                yield features + offset

    def _transform_images(self, images: Tensor) -> Iterator[Tensor]:
        """Yield the shifted and the rotated images, in which border pixels are repeated."""
        from torch.nn.functional import affine_grid, grid_sample, pad

        height, width = images.shape[2:]
        padded_images = pad(images, [self.shift] * 4, mode="replicate")
        for top, left in product(range(2 * self.shift + 1), repeat=2):
            if 0 < abs(top - self.shift) + abs(left - self.shift) <= self.shift:
                yield padded_images[..., top : top + height, left : left + width]
        for degrees in (self.rotation, -self.rotation) if self.rotation else ():
            cosine = math.cos(math.radians(degrees))
            sine = math.sin(math.radians(degrees))
            # The grid's coordinates span [−1, 1] on both axes, whatever the aspect ratio.
            matrix = [[cosine, -sine * height / width, 0], [sine * width / height, cosine, 0]]
            grid = affine_grid(images.new_tensor([matrix]), [1, 1, height, width], False)
            channels = images.reshape(1, -1, height, width)
            rotated = grid_sample(channels, grid, padding_mode="border", align_corners=False)
            yield rotated.view_as(images)
