"""The data that each observer has of a trial. No view contains membership.

`Attack.observe` receives a view of the final model. `RoundAttack.score_round` finds a view of one
round in `Evidence.view`. Attacks share views, so they must not modify them.

In shapes, `records` is the number of rows that the attack scores, in the order of `row_indices`,
and `size` is the number of model weights. Round views contain flat float32 weights on the training
device. An update is the sent model minus the returned model, so it has the gradient's sign.
"""

from __future__ import annotations

from dataclasses import dataclass, field
from functools import cached_property
from typing import TYPE_CHECKING

from fedmia.core.arrays import BoolArray, FloatArray
from fedmia.tasks.base import Labels, Task
from fedmia.tasks.classification import (
    Classification,
    compute_class_margins,
    find_correct_predictions,
)

if TYPE_CHECKING:
    from torch import Tensor


@dataclass(frozen=True)
class ModelView:
    """The final model's outputs on the scored records, as NumPy arrays.

    The default argument of `Attack.observe`. For the observer "service", the outputs have passed
    through the output defenses.
    """

    logits: FloatArray
    """(records, classes) logits. Their softmax is the predicted probability p.

    For regression, the (records, 1) standardized predictions. For a language model, the (records,
    tokens) log-probabilities of each text's tokens, padded with +1.
    """
    labels: Labels
    """(records,) true class indices. For regression, the standardized targets. For a language
    model, the losses before fine-tuning."""
    task: Task | None = field(default=None, kw_only=True)
    """The prediction task. By default classification, which `margins` and `correct` require."""

    @cached_property
    def _task(self) -> Task:
        return self.task or Classification(self.logits.shape[1])

    @cached_property
    def margins(self) -> FloatArray:
        """(records, classes) log odds ln(p / (1 − p)), which stay distinct where p rounds to 1."""
        return compute_class_margins(self.logits)

    @cached_property
    def label_margins(self) -> FloatArray:
        """(records,) log odds of the true class. A higher value means a lower loss.

        For regression, −ln(r² + 1e-12) of the residual r. For a language model, the log odds of
        the geometric mean of the tokens' probabilities.
        """
        return self._task.compute_membership_signal(self.logits, self.labels)

    @cached_property
    def losses(self) -> FloatArray:
        """(records,) losses: the cross-entropy, r²/2, or the mean cross-entropy per token."""
        return self._task.compute_record_losses(self.logits, self.labels)

    @cached_property
    def correct(self) -> BoolArray:
        """(records,) mask of the records whose predicted class is the true class."""
        return find_correct_predictions(self.logits, self.labels)


@dataclass(frozen=True)
class InformedView(ModelView):
    """A `ModelView` with one private statistic, for an attack with `requires_training_loss`."""

    mean_training_loss: float
    """The final model's mean loss over all members."""


@dataclass(frozen=True)
class WeightsView(ModelView):
    """A `ModelView` with per-layer statistics, for an attack with `access = "weights"`."""

    gradient_norms: FloatArray
    """(records, layers) L2 norms of the loss gradient, divided by 1 − p of the true class.

    The division prevents underflow for confident predictions. For regression the divisor is the
    absolute residual, and for a language model 1.
    """
    activation_norms: FloatArray
    """(records, layers) L2 norms of each layer's input."""

    @cached_property
    def log_gradient_scales(self) -> FloatArray:
        """(records,) logarithms of the divisors of `gradient_norms`."""
        return self._task.compute_log_gradient_scales(self.logits, self.labels)


@dataclass(frozen=True)
class ParticipantView:
    """One round as the observer "participant", which is client 0, sees it."""

    sent: Tensor
    """(size,) global weights at the start of the round."""
    next_model: Tensor
    """(size,) global weights after aggregation, including any central DP noise."""
    own_contribution: Tensor
    """(size,) update of the participant, multiplied by its fraction of the weighted mean.

    `sent - next_model - own_contribution` is the other clients' contribution. It is zero if the
    participant was not sampled, or if the strategy does not use the weighted mean as the next
    model.
    """


@dataclass(frozen=True)
class ServerView:
    """One round as the observer "server" sees it, before it adds any central DP noise."""

    sent: Tensor
    """(size,) global weights at the start of the round."""
    clients: list[int]
    """The IDs of the round's clients. The list can be empty under central DP."""
    updates: Tensor
    """(len(clients), size) updates. Client `clients[i]` returned the model `sent - updates[i]`."""
    member_counts: list[int] | None
    """The member count per entry of `clients`. `None` under client-level DP or isolation."""


@dataclass(frozen=True)
class SumView:
    """One round as the observer "server" sees it under `federation.secure_aggregation`."""

    sent: Tensor
    """(size,) global weights at the start of the round."""
    clients: list[int]
    """The IDs of the round's clients. The list can be empty under central DP."""
    mean_update: Tensor
    """(size,) weighted mean of the clients' updates, before any central DP noise."""


@dataclass(frozen=True)
class RoundViews:
    """The views of one round of one federation."""

    participant: ParticipantView
    """The view of client 0."""
    server: ServerView | SumView
    """A `SumView` under secure aggregation, or if the listener needs no individual updates."""
