"""The `[model]` section."""

from typing import Annotated, Any, Literal, Self

from pydantic import Field, model_validator

from fedmia.core.settings import Settings
from fedmia.core.user_code import Reference

Trainable = Literal["head", "lora", "all"]

_FINE_TUNING_FACTORS = {"lora": 0.2, "all": 0.005}


def _get_default_kind(values: dict[str, Any]) -> Any:
    return "custom" if values.get("factory") else "pretrained" if values.get("name") else "mlp"


class ModelSettings(Settings):
    """The model that the federation trains."""

    factory: Reference | None = None
    """A user-defined function or class that returns an `nn.Module`. It is called with the input
    size, the number of classes (1 for regression) and `args`. The input size is the number of
    features, or an image's (channels, height, width)."""
    name: str | None = Field(None, min_length=1)
    """A pretrained model: its Hugging Face name, or a directory relative to the scenario file."""
    kind: Literal["mlp", "cnn", "custom", "pretrained"] = Field(default_factory=_get_default_kind)
    """By default `mlp`, or `custom` with a factory, or `pretrained` with a name."""
    args: dict[str, Any] = Field(default_factory=dict)
    """Additional keyword arguments of the factory."""
    hidden: tuple[Annotated[int, Field(ge=1, le=10**6)], ...] = Field(
        default_factory=lambda values: () if values.get("kind") == "pretrained" else (64,)
    )
    """The widths of the dense ReLU layers; `[]` is a linear model. By default `[64]`, or `[]` in
    the head of a pretrained model."""
    channels: tuple[Annotated[int, Field(ge=1, le=1024)], ...] = (16, 32)
    """In a cnn, the widths of the 3 × 3 convolutions, each followed by ReLU and 2 × 2 pooling."""
    revision: str | None = None
    """The branch, tag or commit of a Hugging Face model. By default the downloaded `main`."""
    trainable: Trainable = "head"
    """What a pretrained model trains: a new `head` on frozen features, `lora` adapters and the
    head, or `all` parameters. By default `head`, or `lora` for a language model."""
    lora_rank: int = Field(8, ge=1, le=1024)
    """The rank of the LoRA adapters, whose output is scaled by 2."""
    lora_modules: tuple[str, ...] = ()
    """The names of the layers that get adapters, as `target_modules` in PEFT. By default PEFT's
    choice for the architecture, or else all linear layers, or else all convolutions."""
    max_tokens: int = Field(128, ge=2, le=8192)
    """The number of tokens after which a pretrained model truncates a text."""
    image_size: int | None = Field(None, ge=1, le=2048)
    """The height and width to which a pretrained model resizes images. By default its own."""

    @model_validator(mode="after")
    def _validate_factory(self) -> Self:
        if (self.kind == "custom") != (self.factory is not None):
            raise ValueError(
                f"factory must be set if and only if kind is 'custom', got kind='{self.kind}' and "
                f"factory={self.factory!r}"
            )
        if self.kind == "pretrained" and self.name is None:
            raise ValueError("name is required if kind is 'pretrained'")
        return self

    @property
    def is_fine_tuned(self) -> bool:
        """Whether training runs a pretrained model, instead of reading its cached features."""
        return self.kind == "pretrained" and self.trainable != "head"

    @property
    def learning_rate_factor(self) -> float:
        """The factor by which the default learning rate is lower for this model."""
        return _FINE_TUNING_FACTORS[self.trainable] if self.is_fine_tuned else 1.0
