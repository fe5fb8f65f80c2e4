"""What an attacker may know of the clients' private state: the `knowledge` column."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Protocol

if TYPE_CHECKING:
    from torch import Tensor

    from fedmia.federation.settings import FederationSettings
    from fedmia.federation.spec import FederationSpec
    from fedmia.training.trainer import Trainer


class TransformEstimator(Protocol):
    """An attacker's estimate of the clients' input transform, from the global models alone."""

    @property
    def weights(self) -> Tensor:
        """The (federations, transform size) weights of the estimated transforms."""

    def fit_round(self, global_weights: Tensor, round_number: int) -> None:
        """Refine `weights` for the attacks that observe a round.

        Args:
            global_weights: The (federations, size) global models at the start of the round.
            round_number: The number of that round.
        """

    def fit_final(self, global_weights: Tensor) -> None:
        """Fit `weights` for the attacks on the final model.

        Args:
            global_weights: The (federations, size) global models after the last round.
        """


@dataclass(frozen=True)
class AttackVariant:
    """An attacker's knowledge of a defense's input transform (`Defense.front`).

    `Defense.attack_variants` lists the variants, and every attack that uses the model runs once
    per variant. Records reach the shared model in one of three ways: through the target client's
    transform if `uses_client_state` is set, through an estimated transform if a subclass overrides
    `create_estimator`, and otherwise unchanged.
    """

    name: str
    """The value of the `knowledge` column. It must be unique among a defense's variants."""
    description: str
    """The phrase that follows "the loss attack" in the findings, such as "on raw records"."""
    uses_client_state: bool = False
    """Whether a record passes through its target client's transform. No noise covers that state,
    so no DP bound applies."""
    has_record_level_noise: bool = False
    """Whether record-level DP covers that state nevertheless, because it results only from the
    noised local training."""

    def create_estimator(
        self, trainer: Trainer, federations: Sequence[FederationSpec]
    ) -> TransformEstimator | None:
        """Create the attacker's estimator of the transform, for one batch of trials.

        Args:
            trainer: The cell's trainer. `trainer.input_transform` is the defense's `front`.
            federations: One federation per trial, with its `seed` and `trial`, in the order of
                the first axis of the estimator's tensors.

        Returns:
            The estimator whose transform the records pass through. By default None.
        """
        return None


NO_VARIANT = AttackVariant("", "")
"""The only variant of a cell without an input transform."""
RAW_VARIANT = AttackVariant("raw", "on raw records")
"""The attacker bypasses the transform."""
OWN_VARIANT = AttackVariant("own", "through the client's own network", uses_client_state=True)
"""The attacker has the target client's transform."""
SHARED_VARIANT = AttackVariant("shared", "on the shared part of the model")
"""Under personalization, the attacker has the global model, and fits any local layers itself."""
PERSONAL_VARIANT = AttackVariant(
    "personal", "on the client's personal model", uses_client_state=True
)
"""Under personalization, the attacker has the target client's model."""
SERVING_VARIANT = AttackVariant("serving", "", uses_client_state=True)
"""Not an attacker: selects the personal models through which utility is measured."""


def list_personalization_variants(federation: FederationSettings) -> tuple[AttackVariant, ...]:
    """Return the shared and the personal variant under personalization, and otherwise none."""
    if not federation.is_personalized:
        return ()
    has_noise = not federation.fine_tune_epochs
    return SHARED_VARIANT, replace(PERSONAL_VARIANT, has_record_level_noise=has_noise)
