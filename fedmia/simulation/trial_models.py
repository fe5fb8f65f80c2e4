"""One trial's global model and client states, and how each attack variant evaluates them."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import cast

from torch import Tensor

from fedmia.core.arrays import IntArray
from fedmia.defenses.attack_variants import NO_VARIANT, SERVING_VARIANT, AttackVariant
from fedmia.simulation.personal_models import PersonalModels
from fedmia.training.analyzers.dense import create_analyzer
from fedmia.training.input_transform import InputTransform, transform_all_rows
from fedmia.training.trainer import Trainer


@dataclass(frozen=True)
class TrialModels:
    """The result of one trial's training, before any output defense.

    In each method, `client_ids` has the client of each row if the variant uses client state, and
    is `None` otherwise.
    """

    trainer: Trainer
    weights: Tensor
    """The (size,) model of an attacker who has no client's state."""
    transform_weights: Tensor | None
    """The clients' input transforms, of shape (clients, size), if the defense has them."""
    estimated_weights: Mapping[str, Tensor]
    """The attackers' estimates of the input transform, by variant name."""
    personal_models: PersonalModels | None

    @property
    def client_variant(self) -> AttackVariant:
        """The variant that evaluates a row as its client does."""
        has_client_state = self.personal_models or self.transform_weights is not None
        return SERVING_VARIANT if has_client_state else NO_VARIANT

    def compute_logits(
        self, features: Tensor, variant: AttackVariant, client_ids: IntArray | None
    ) -> Tensor:
        """Return the (rows, classes) logits of raw (rows, features) `features`."""
        inputs = self.transform_features(features, variant, client_ids)
        if self.personal_models and client_ids is not None:
            return self.personal_models.compute_logits(inputs, client_ids)
        return self.trainer.compute_logits(self.weights, inputs)

    def compute_layer_norms(
        self, features: Tensor, labels: Tensor, variant: AttackVariant, client_ids: IntArray | None
    ) -> Sequence[Tensor]:
        """Return the (rows, layers) norms of each layer's gradient and of its inputs."""
        inputs = self.transform_features(features, variant, client_ids)
        if self.personal_models and client_ids is not None:
            return self.personal_models.compute_layer_norms(inputs, labels, client_ids)
        analyzer = create_analyzer(self.trainer.model_spec, self.weights)
        return analyzer.compute_layer_norms(inputs, labels)

    def transform_features(
        self, features: Tensor, variant: AttackVariant, client_ids: IntArray | None
    ) -> Tensor:
        """Return the model's inputs for raw (rows, features) `features`."""
        transform = cast(InputTransform, self.trainer.input_transform)
        if self.transform_weights is not None and client_ids is not None:
            return transform.transform_rows(self.transform_weights, client_ids, features)
        if variant.name in self.estimated_weights:
            return transform_all_rows(transform, self.estimated_weights[variant.name], features)
        return features
