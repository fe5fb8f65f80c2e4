"""The base class of attacks on the training rounds.

Scores are accumulated round by round, so memory does not grow with the number of rounds.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, ClassVar, Protocol

from fedmia.attacks.base import Attack
from fedmia.attacks.evidence import Evidence
from fedmia.core.arrays import FloatArray
from fedmia.privacy.observers import Observer

if TYPE_CHECKING:
    from torch import Tensor

    from fedmia.attacks.active.protocols import ActiveRun

# A record without a scored round ranks last: if its client never trained, neither did the record.
_UNSCORED_VALUE = -1e30


class ScoreAccumulator(Protocol):
    """The state of one round attack during one trial. See `RoundAttack.create_accumulator`."""

    def on_round_end(self, evidence: Evidence) -> None:
        """Process one round. Called even if `evidence.has_information` is False."""

    def compute_statistics(self) -> FloatArray:
        """Return the (records,) NumPy array for `Attack.decide`, after the last round."""


class RoundAttack(Attack):
    """The base class of attacks that observe the training rounds.

    A subclass overrides `score_round` instead of `observe`. A record's statistic is the mean of its
    scores over the rounds in which its target client participated, and `decide` converts it to the
    final score as for any `Attack`. A scenario must set `observer` to "server" or "participant".

    An active attack also sets `active` and overrides `run_protocol`; see `ActiveRun`.

    Example:
        ```python
        import fedmia


        class LossDecrease(fedmia.RoundAttack):
            kind: str = "loss_decrease"

            def score_round(self, evidence):
                return evidence.losses_before - evidence.losses_after


        attacks = [{"kind": "loss_decrease", "observer": "server"}]
        results = fedmia.run(fedmia.Scenario(data={"name": "digits"}, attacks=attacks, trials=3))
        ```
    """

    observers: ClassVar[tuple[Observer, ...]] = ("participant", "server")
    """The permitted values of `observer`. A subclass may restrict them to one of these two."""
    uses_candidate_subset: ClassVar[bool] = True
    """True, so that the attack scores at most the scenario's `candidates` rows."""

    @property
    def is_client_specific(self) -> bool:
        """True for the server, which evaluates each record against its target client."""
        return self.observer == "server"

    @property
    def has_protocol(self) -> bool:
        """Whether the class overrides `run_protocol`. Do not override this."""
        return type(self).run_protocol is not RoundAttack.run_protocol

    def score_round(self, evidence: Evidence) -> Tensor | None:
        """Score every record in one round. Required unless `create_accumulator` is overridden.

        One instance scores several trials concurrently, so it must not store state. It is not
        called for a round in which no record's target client participated.

        Args:
            evidence: The observer's view of the round, and per-record statistics derived from it.

        Returns:
            A (records,) torch tensor on the device of `evidence`'s tensors, where higher means
            "member", or `None` to skip the round. Entries outside `evidence.participation_mask` are
            ignored, and the others must be finite.
        """
        raise NotImplementedError

    def run_protocol(self, run: ActiveRun) -> None:
        """Train the federation under the attacker's protocol. Override it only if `active` is set.

        It must call exactly one `train_*` method of `run`, once. fedmia calls `score_round` after
        each round of that training.

        Args:
            run: A training run for this attack alone, on a batch of trials.
        """
        raise NotImplementedError

    def create_accumulator(self, target_client_ids: Tensor, client_count: int) -> ScoreAccumulator:
        """Create the state for one trial. Override it to combine rounds other than by their mean.

        Args:
            target_client_ids: (records,) target client of each record, on the training device.
            client_count: The number of clients in the federation.

        Returns:
            A new `ScoreAccumulator`. The default one averages `score_round` over the rounds in
            which a record's target client participated, and returns −1e30 if there is none.
        """
        return _MeanScoreAccumulator(self, target_client_ids)


class _MeanScoreAccumulator:
    def __init__(self, attack: RoundAttack, target_client_ids: Tensor) -> None:
        self._attack = attack
        self._score_sums = target_client_ids.new_zeros(len(target_client_ids)).double()
        self._round_counts = self._score_sums.clone()

    def on_round_end(self, evidence: Evidence) -> None:
        if not evidence.has_information:
            return
        scores = self._attack.score_round(evidence)
        if scores is not None:
            self._score_sums += scores.where(evidence.participation_mask, 0)
            self._round_counts += evidence.participation_mask

    def compute_statistics(self) -> FloatArray:
        means: Tensor = self._score_sums / self._round_counts
        return means.where(self._round_counts > 0, _UNSCORED_VALUE).cpu().numpy()
