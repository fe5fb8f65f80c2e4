"""Image augmentation."""

from __future__ import annotations

from typing import TYPE_CHECKING, ClassVar, cast

from pydantic import Field

from fedmia.data.table import Table
from fedmia.defenses.base import Defense
from fedmia.models.mlp import ModelSpec
from fedmia.tasks.base import LABELED_TASKS, TaskName

if TYPE_CHECKING:
    from fedmia.training.step import Step


class Augmentation(Defense):
    """Shifts each image at random, filling with zeros (as a defense: Kaya and Dumitras 2021)."""

    kind: str = "augmentation"
    tasks: ClassVar[tuple[TaskName, ...]] = LABELED_TASKS
    keeps_records_apart: ClassVar[bool] = True
    shift: int = Field(2, ge=0)
    """The maximum shift in each direction, in pixels."""
    flip: bool = False
    """Whether half of the images are also mirrored, which suits photographs but not digits."""

    def check_compatibility(self, table: Table, model_spec: ModelSpec) -> str | None:
        if table.image_shape is None:
            return "requires image data"
        image_size = min(table.image_shape[1:])
        if self.shift >= image_size:
            return f"requires a shift below the image size {image_size}, got {self.shift}"
        return None

    def change_batch(self, step: Step) -> None:
        from torch import arange
        from torch.nn.functional import pad

        channels, height, width = cast(tuple[int, ...], step.image_shape)
        images = step.features.view(-1, channels, height, width)
        uniform = step.uniform(3, by_record=True).view(-1, 3)
        flip_uniform, row_uniform, column_uniform = uniform.unbind(1)
        if self.flip:
            images = images.where(flip_uniform.view(-1, 1, 1, 1) < 0.5, images.flip(-1))
        windows = pad(images, [self.shift] * 4).unfold(2, height, 1).unfold(3, width, 1)
        offset_count = 2 * self.shift + 1
        row_offsets = (row_uniform * offset_count).long()
        column_offsets = (column_uniform * offset_count).long()
        image_indices = arange(len(images), device=images.device)
        shifted_images = windows[image_indices, :, row_offsets, column_offsets]
        step.features = shifted_images.reshape(step.features.shape)
