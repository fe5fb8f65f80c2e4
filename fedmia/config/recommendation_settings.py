"""The `[recommendation]` section."""

from typing import Literal

from pydantic import Field

from fedmia.core.settings import Settings


class RecommendationSettings(Settings):
    """The limits that a recommended cell must be shown to meet."""

    max_advantage: float = Field(0.05, gt=0, le=1)
    """The limit on the advantage of the observer's strongest attack."""
    max_utility_loss: float = Field(0.02, ge=0)
    """The limit on the loss in `metric` against the undefended cell, or else against the best one.
    For RMSE and perplexity it is a fraction of that cell's value."""
    metric: Literal["auroc", "balanced_accuracy", "accuracy"] | None = None
    """The utility of a classifier. By default `auroc` for two classes, and otherwise
    `balanced_accuracy`. The other tasks use their own metric."""
