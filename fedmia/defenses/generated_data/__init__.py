"""Training on the samples of a private generator."""

from fedmia.defenses.generated_data.defense import GeneratedData

__all__ = ["GeneratedData"]
