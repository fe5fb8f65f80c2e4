"""Per-record statistics derived from an observer's view of one round.

A record's statistics depend only on that record, its target client and the view.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, NamedTuple, cast

import numpy as np

from fedmia.core.arrays import IntArray
from fedmia.federation.settings import FederationSettings
from fedmia.federation.views import ParticipantView, ServerView, SumView
from fedmia.training.settings import TrainingSettings

if TYPE_CHECKING:
    from torch import Tensor

    from fedmia.training.analyzers.dense import DenseGradientAnalyzer, GradientAnalyzer

_ROUNDING_TOLERANCE = 1e-5


@dataclass(frozen=True)
class PublicSetup:
    """The training configuration, which every observer knows."""

    federation: FederationSettings
    """The cell's `[federation]` settings."""
    training: TrainingSettings
    """The cell's `[training]` settings."""
    record_clip: float
    """The clipping norm of per-record gradients, or `math.inf` if they are not clipped."""
    clips_updates: bool
    """Whether client-level DP clips the updates."""
    typical_members: int
    """The mean member count per non-empty client in the last warm-up trial."""

    def compute_gradient_sum_scale(self, member_count: int) -> float:
        """Return the factor from a client's SGD update to the sum of its members' gradients.

        Args:
            member_count: The client's number of members.

        Returns:
            member_count / (learning rate × local steps), or 0 if the learning rate is 0.
        """
        mechanism = self.federation.create_base_mechanism(member_count, self.training.batch_size)
        learning_rate = self.training.learning_rate
        return member_count / (learning_rate * mechanism.steps_per_round) if learning_rate else 0.0


@dataclass(frozen=True)
class Candidates:
    """The scored records, in the form in which the attacker inputs them to the global model."""

    features: Tensor
    """(records, features) inputs, after any input transform."""
    labels: Tensor
    """(records,) entries of `Table.targets`: class indices, or floats for the other tasks."""
    target_client_ids: IntArray
    """(records,) client against whose update each record is evaluated."""
    get_client_features: Callable[[int], Tensor] | None = None
    """Maps a client ID to (records, features) inputs, if the input transform is per client."""


class RecordStatistics(NamedTuple):
    """Statistics of records against an update U of the sent weights θ.

    The tensors are (records,) in `Evidence.target_update_statistics`, and (round's clients,
    records) in `Evidence.per_client_statistics`.
    """

    losses: Tensor
    """The record's loss at θ − U. For one client's update, that is the client's model."""
    cosines: Tensor
    """The cosine between U and the record's gradient at θ. Members tend to have higher values."""
    gradient_norms: Tensor
    """The L2 norm of the record's gradient at θ, before any clipping."""


class Evidence:
    """One round of one trial, as passed to `RoundAttack.score_round`.

    Every record has a *target client*: the client that it is assigned to, as a member or not, or a
    random client if it has none. Its *target update* is the closest approximation of that client's
    update in the view:

    - `ServerView`: the target client's update.
    - `SumView`: the mean update of the round.
    - `ParticipantView`: the global step minus the participant's contribution.

    Tensors are on the training device, and `records` in a shape is the number of scored rows. They
    are computed on first access and shared between attacks, so do not modify them in place. Entries
    outside `participation_mask` are meaningless.

    Attributes:
        view: A `ParticipantView` for the observer "participant". For "server", a `ServerView`, or a
            `SumView` under secure aggregation.
        setup: The public training configuration, a `PublicSetup`.
    """

    def __init__(
        self,
        view: ParticipantView | ServerView | SumView,
        gradient_analyzer: GradientAnalyzer,
        candidates: Candidates,
        setup: PublicSetup,
    ) -> None:
        self.view = view
        self.setup = setup
        self._gradient_analyzer = gradient_analyzer
        self._candidates = candidates
        self._target_indices = np.zeros(len(candidates.target_client_ids), dtype=np.int64)
        if not isinstance(view, ParticipantView):
            index_by_client_id = np.full(setup.federation.clients or 0, -1)
            index_by_client_id[view.clients] = np.arange(len(view.clients))
            self._target_indices = index_by_client_id[candidates.target_client_ids]

    @property
    def has_information(self) -> bool:
        """Whether any entry of `participation_mask` is True."""
        return bool((self._target_indices >= 0).any())

    @cached_property
    def target_indices(self) -> Tensor:
        """(records,) index of each record's target client in `view.clients`, or −1 if absent.

        All 0 for a `ParticipantView`, which does not list the clients.
        """
        return self._create_index_tensor(self._target_indices)

    @cached_property
    def participation_mask(self) -> Tensor:
        """(records,) mask of the records whose target client trained in this round.

        All True for a `ParticipantView`, which does not list the clients.
        """
        return self.target_indices >= 0

    @cached_property
    def target_update_statistics(self) -> RecordStatistics:
        """The (records,) losses, cosines and gradient norms against each record's target update."""
        features = self._candidates.features
        labels = self._candidates.labels
        if not isinstance(self.view, ServerView):
            statistics = self._gradient_analyzer.compute_pairwise_statistics(
                self._updates, features, labels
            )[0]
            return RecordStatistics(*statistics.unbind(1))
        record_indices = np.flatnonzero(self._target_indices >= 0)
        device_indices = self._create_index_tensor(record_indices)
        statistics = features.new_zeros(len(labels), 3)
        statistics[device_indices] = self._gradient_analyzer.compute_matched_statistics(
            self._updates,
            self._target_indices[record_indices],
            features.index_select(0, device_indices),
            labels[device_indices],
        )
        return RecordStatistics(*statistics.unbind(1))

    @cached_property
    def losses_before(self) -> Tensor:
        """(records,) losses at `view.sent`, the global weights at the start of the round."""
        return self._compute_losses(self.view.sent)

    @cached_property
    def losses_after(self) -> Tensor:
        """(records,) losses after the round.

        They are evaluated on the target client's model for a `ServerView`, on the mean model for a
        `SumView`, and on `view.next_model` for a `ParticipantView`.
        """
        if isinstance(self.view, ParticipantView):
            return self._compute_losses(self.view.next_model)
        return self.target_update_statistics.losses

    @property
    def typical_gradient_count(self) -> int:
        """The approximate number of members that contribute to a target update."""
        client_count = 1 if isinstance(self.view, ServerView) else self.setup.federation.round_size
        return client_count * self.setup.typical_members

    @cached_property
    def gradient_sum_norms(self) -> Tensor:
        """(records,) L2 norms of the target updates, rescaled to sums of per-record gradients.

        The scale assumes SGD; see `PublicSetup.compute_gradient_sum_scale`.
        """
        setup = self.setup
        norms: Tensor = self._updates.norm(dim=1)
        if not isinstance(self.view, ServerView):
            client_scale = setup.compute_gradient_sum_scale(setup.typical_members)
            scale = setup.federation.round_size * client_scale
            return (scale * norms).expand(len(self._target_indices))
        member_counts = self.view.member_counts or [setup.typical_members] * len(norms)
        scales = [setup.compute_gradient_sum_scale(count) for count in member_counts]
        return (norms * norms.new_tensor(scales))[self.target_indices]

    @cached_property
    def per_client_statistics(self) -> RecordStatistics:
        """The (len(view.clients), records) statistics of every record against every update.

        This requires a `ServerView`. An attack that uses it should set `observers` to `("server",)`
        and reject `federation.secure_aggregation` in `check_federation`.
        """
        view = cast(ServerView, self.view)
        candidates = self._candidates
        analyzer = self._gradient_analyzer
        if candidates.get_client_features is None:
            statistics = analyzer.compute_pairwise_statistics(
                view.updates, candidates.features, candidates.labels
            )
            return RecordStatistics(*statistics.unbind(2))
        statistics = view.updates.new_empty(len(view.clients), len(self._target_indices), 3)
        for index, client_id in enumerate(view.clients):
            features = candidates.get_client_features(client_id)
            update = view.updates[index, None]
            statistics[index] = analyzer.compute_pairwise_statistics(
                update, features, candidates.labels
            )[0]
        return RecordStatistics(*statistics.unbind(2))

    @property
    def features(self) -> Tensor:
        """The (records, features) model inputs of the scored records."""
        return self._candidates.features

    @cached_property
    def changed_feature_mask(self) -> Tensor:
        """The (updates, features) mask of the features whose first-layer weights an update changes.

        There is one update per entry of `view.clients` for a `ServerView`, and otherwise one. This
        requires a model of kind "mlp".
        """
        select_weights = cast("DenseGradientAnalyzer", self._gradient_analyzer).select_input_weights
        # Averaging leaves rounding errors in the weights that no client changed.
        tolerances = _ROUNDING_TOLERANCE * select_weights(self.view.sent[None]).abs().amax(dim=1)
        return select_weights(self._updates).abs().amax(dim=1) > tolerances

    @cached_property
    def _updates(self) -> Tensor:
        """The distinct target updates: (clients, size) for a `ServerView`, else (1, size)."""
        match self.view:
            case ParticipantView(sent, next_model, own_contribution):
                return (sent - next_model - own_contribution)[None]
            case SumView(mean_update=mean_update):
                return mean_update[None]
        return self.view.updates

    def _create_index_tensor(self, indices: IntArray) -> Tensor:
        import torch

        return torch.tensor(indices, device=self._candidates.labels.device)

    def _compute_losses(self, weights: Tensor) -> Tensor:
        return self._gradient_analyzer.compute_losses(
            weights, self._candidates.features, self._candidates.labels
        )
