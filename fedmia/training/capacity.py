"""The number of models that fit a stack's working memory. It imports no torch."""

from fedmia.models.mlp import ModelSpec

CPU_STACK_BYTES = 6 * 2**20
"""A core's share of the cache."""


def count_stack_models(model_spec: ModelSpec, batch_size: float, stack_bytes: int) -> int:
    """Return the maximum number of models per stack, at `batch_size` records per model."""
    if not model_spec.is_stacked:
        return 1
    floats_per_model = 3 * model_spec.size + 3 * batch_size * model_spec.activation_count
    return max(1, int(stack_bytes / (4 * floats_per_model)))
