"""The `[training]` section."""

from typing import Literal

from pydantic import Field

from fedmia.core.settings import Settings


class TrainingSettings(Settings):
    """The optimizer and batch size of local training."""

    optimizer: Literal["adam", "sgd"] = "adam"
    """The local optimizer. Its state is reset in each round."""
    learning_rate: float = Field(
        default_factory=lambda fields: 0.3 if fields.get("optimizer") == "sgd" else 0.01, ge=0
    )
    """By default 0.01 for Adam and 0.3 for SGD. Those are multiplied by 0.2 for a pretrained
    model with `trainable = "lora"`, and by 0.005 with `"all"`."""
    batch_size: int = Field(32, ge=1, le=10**9)
    """The expected size of a Poisson batch."""
