"""The self-influence attack (Cohen and Giryes 2024), on the output layer."""

from __future__ import annotations

from typing import TYPE_CHECKING, ClassVar

from pydantic import Field

from fedmia.attacks.base import Access, Attack
from fedmia.attacks.query_views import NetworkView
from fedmia.core.arrays import FloatArray, IntArray
from fedmia.core.errors import TrainingError
from fedmia.data.table import Table
from fedmia.models.mlp import MlpSpec, ModelSpec
from fedmia.privacy.observers import Observer
from fedmia.tasks.classification import compute_unit_gradients

if TYPE_CHECKING:
    from torch import Tensor

# Each trial needs an eigendecomposition of this size, whose cost is cubic.
_MAX_WIDTH = 2048


class SelfInfluence(Attack):
    """A low influence gᵀ(H + λ)⁻¹g of the record on its own loss, through the output layer (after
    Cohen and Giryes 2024)."""

    kind: str = "self_influence"
    access: ClassVar[Access] = "network"
    observers: ClassVar[tuple[Observer, ...]] = ("model", "participant", "server")
    uses_candidate_subset: ClassVar[bool] = True
    damping: float = Field(0.01, ge=1e-9)
    """λ, which is added to the Hessian's eigenvalues."""
    auxiliary_rows: int = Field(2000, ge=1)
    """The maximum number of sampled rows that the Hessian is averaged over."""

    def check_compatibility(
        self, table: Table, model_spec: ModelSpec, group_count: int
    ) -> str | None:
        # A custom module's width is known only from a forward pass.
        dense_spec = getattr(model_spec, "head", model_spec) if model_spec.is_stacked else None
        return _check_width(dense_spec.widths[-2]) if isinstance(dense_spec, MlpSpec) else None

    def observe(self, view: NetworkView) -> FloatArray:
        context = view.context
        model = view.model
        order: IntArray = context.create_rng().permutation(len(context.table))
        row_indices = order[: self.auxiliary_rows]
        inputs = view.transform_auxiliary(context.table_features[row_indices])
        embeddings = model.compute_embeddings(view.features)
        if reason := _check_width(embeddings.shape[1]):
            raise TrainingError(f"{self.kind} {reason}")
        log_influences = compute_log_influences(
            (embeddings, model.compute_logits(view.features)),
            view.labels,
            (model.compute_embeddings(inputs), model.compute_logits(inputs)),
            self.damping,
        )
        return (-log_influences).cpu().numpy()


def _check_width(width: int) -> str | None:
    if width <= _MAX_WIDTH:
        return None
    return f"requires an output layer with at most {_MAX_WIDTH:,} inputs, got {width:,}"


def compute_log_influences(
    records: tuple[Tensor, Tensor],
    labels: Tensor,
    auxiliary_rows: tuple[Tensor, Tensor],
    damping: float,
) -> Tensor:
    """Return the (records,) values of ln gᵀ(H + λ)⁻¹g for the output layer's weights and biases.

    H is the mean of hhᵀ ⊗ (diag p − ppᵀ). It is replaced by its diagonal in the eigenbasis of its
    two Kronecker factors, which is exact for 2 classes and avoids a cubic cost in width × classes.

    Args:
        records: The (records, width) embeddings h and the (records, classes) logits.
        labels: (records,) class indices.
        auxiliary_rows: The embeddings and logits of the rows that H is averaged over.
        damping: λ.
    """
    from torch.linalg import eigh, vector_norm
    from torch.nn.functional import pad, softplus

    embeddings = pad(auxiliary_rows[0], [0, 1], value=1).double()
    probabilities = auxiliary_rows[1].double().softmax(dim=1)
    traces = (1 - vector_norm(probabilities, dim=1, keepdim=True).square()).clamp(min=0)
    input_basis = eigh((traces * embeddings).T @ embeddings).eigenvectors
    output_basis = eigh(
        probabilities.sum(dim=0).diag() - probabilities.T @ probabilities
    ).eigenvectors
    curvatures = probabilities @ output_basis.square() - (probabilities @ output_basis).square()
    eigenvalues = (embeddings @ input_basis).square().T @ curvatures.clamp(min=0) / len(embeddings)
    # These gradients are divided by 1 − p, which would underflow for a confident prediction.
    margins, gradients = compute_unit_gradients(
        records[1].T[None].double().clone(), labels.view(1, 1, -1)
    )
    input_squares = (pad(records[0], [0, 1], value=1).double() @ input_basis).square()
    output_squares = (gradients[0].T @ output_basis).square()
    influences = (input_squares @ (eigenvalues + damping).reciprocal() * output_squares).sum(dim=1)
    log_influences: Tensor = influences.log() - 2 * softplus(margins[0])
    return log_influences
