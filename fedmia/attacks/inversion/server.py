"""The server's side of gradient inversion: from a round's views to reconstructed records."""

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from fedmia.attacks.evidence import PublicSetup
from fedmia.attacks.inversion.attack import GradientInversion, Reconstruction
from fedmia.attacks.inversion.matching import FeaturePrior, GradientMatcher
from fedmia.core.arrays import FloatArray
from fedmia.federation.views import ServerView, SumView
from fedmia.models.mlp import MlpSpec, ModelSpec

_RANGE_TOLERANCE = 1e-3


@dataclass(frozen=True)
class InversionInput:
    """What the server has in one trial."""

    view: ServerView | SumView
    setup: PublicSetup
    rng: np.random.Generator


@dataclass(frozen=True)
class _Target:
    client_ids: list[int]
    update: Tensor
    """(size,)"""
    record_count: int
    """The estimated number of distinct records behind `update`."""
    member_count: int
    step_count: int


@dataclass(frozen=True)
class UpdateInverter:
    """Inverts updates. It has no access to a record, a label, a batch or a client's state.

    Attributes:
        attack: The settings.
        model_spec: The architecture.
        class_count: The number of classes.
        prior: The distribution of the raw records.
        has_input_transform: Whether the clients transform their records before the model.
    """

    attack: GradientInversion
    model_spec: ModelSpec
    class_count: int
    prior: FeaturePrior
    has_input_transform: bool

    def invert_updates(self, inputs: Sequence[InversionInput]) -> list[Reconstruction]:
        """Return one reconstruction per trial. The trials must have the same optimizer."""
        uses_adam = inputs[0].setup.training.optimizer == "adam"
        targets = [_select_target(item) for item in inputs]
        model_inputs: dict[int, Tensor] = {}
        pending_by_count: dict[int, dict[int, _Target]] = defaultdict(dict)
        for index, target in enumerate(targets):
            if target is None:
                continue
            record_count, record = target.record_count, None
            if not uses_adam:
                record_count, record = self._analyze_first_layer(inputs[index].view.sent, target)
            if record is None:
                pending_by_count[min(record_count, self.attack.max_records)][index] = target
            else:
                model_inputs[index] = record[None]
        matcher = GradientMatcher(self.model_spec, self.class_count, self._input_prior, uses_adam)
        for record_count, pending in pending_by_count.items():
            updates = torch.stack([target.update for target in pending.values()])
            weights = torch.stack([inputs[index].view.sent for index in pending])
            if not uses_adam:  # Several SGD steps are near one step at their mean weights.
                fractions = [(1 - 1 / target.step_count) / 2 for target in pending.values()]
                weights -= torch.tensor(fractions, device=updates.device)[:, None] * updates
            results = matcher.match_updates(
                weights,
                updates[:, : self.model_spec.trained_size],
                [inputs[index].rng for index in pending],
                record_count=record_count,
                step_count=self.attack.steps,
            )
            model_inputs.update(zip(pending, results, strict=True))
        return [
            Reconstruction(np.array(target.client_ids), self._estimate_records(model_inputs[index]))
            if target
            else Reconstruction(np.zeros(0, np.int64), np.zeros((0, len(self.prior.means))))
            for index, target in enumerate(targets)
        ]

    @property
    def _input_prior(self) -> FeaturePrior:
        """The distribution of the model's inputs, which a transform may move out of their range."""
        if not self.has_input_transform:
            return self.prior
        infinities = torch.full_like(self.prior.means, math.inf)
        return replace(self.prior, minima=-infinities, maxima=infinities)

    def _analyze_first_layer(self, sent: Tensor, target: _Target) -> tuple[int, Tensor | None]:
        """Return the record count, and the (features,) record if it has a closed form.

        Under SGD a dense layer's update is Σ δ (x, 1)ᵀ over the records x, so its rank is the
        record count. At rank 1, x is the ratio of the matrix's update to the bias's.
        """
        shapes = list(self.model_spec.shapes.values())
        unit_count, feature_count = math.prod(shapes[0][:1]), len(self.prior.means)
        if shapes[:2] != [(unit_count, feature_count), (unit_count,)]:
            return target.record_count, None
        matrix_size = unit_count * feature_count
        update, weights = (
            tensor[: matrix_size + unit_count].cpu().double() for tensor in (target.update, sent)
        )
        matrix, bias = update[:matrix_size].view(unit_count, -1), update[matrix_size:]
        layer = torch.column_stack([matrix, bias])
        # The spectral norm of the rounding errors of the client's float32 weights.
        entry_error = torch.finfo(torch.float32).eps * (weights.abs() + update.abs()).max()
        tolerance = entry_error * 2 * math.sqrt(target.step_count * sum(layer.shape))
        if bias.norm() <= tolerance:  # Batch normalization follows, and centers the records.
            return target.record_count, None
        rank = int((torch.linalg.svdvals(layer) > tolerance).sum())
        # The gradients of a softmax's logits sum to 0, which can remove one from the full rank.
        full_rank = min(int(layer.any(dim=axis).sum()) for axis in (0, 1)) - 1
        record_count = target.record_count
        if 0 < rank < full_rank:
            record_count = min(rank, target.member_count)
        if rank != 1 or record_count != 1:
            return record_count, None
        record = (bias @ matrix / (bias @ bias)).to(sent.device, torch.float32)
        prior = self._input_prior
        margins = _RANGE_TOLERANCE * (prior.maxima - prior.minima)
        # A custom module may rescale its input before the layer.
        is_record = isinstance(self.model_spec, MlpSpec) or bool(
            ((record >= prior.minima - margins) & (record <= prior.maxima + margins)).all()
        )
        return 1, record if is_record else None

    def _estimate_records(self, model_inputs: Tensor) -> FloatArray:
        """Return the raw records that best explain the model's (records, features) inputs."""
        prior = self.prior
        if self.has_input_transform:
            # The part of the change that all records share shows in their mean. This is its
            # James–Stein estimate: the mean of n raw records has the variance 1 / n.
            offsets = prior.standardize_features(model_inputs).mean(dim=0)
            noise = (prior.deviations > 0).sum() / len(model_inputs)
            factor = (1 - noise / (offsets.square().sum() + 1e-12)).clamp(min=0)
            model_inputs = model_inputs - factor * offsets * prior.deviations
        return model_inputs.clamp(prior.minima, prior.maxima).cpu().numpy()


def _select_target(item: InversionInput) -> _Target | None:
    """Return the sum, or else a random client's update. None if all updates are zero."""
    view, setup = item.view, item.setup
    member_counts = [setup.typical_members] * len(view.clients)
    if isinstance(view, SumView):
        if not (view.clients and view.mean_update.any()):
            return None
        client_ids, update = view.clients, view.mean_update
    else:
        nonzero_indices = np.flatnonzero(view.updates.any(dim=1).cpu().numpy())
        if not len(nonzero_indices):
            return None
        index = int(item.rng.choice(nonzero_indices))
        client_ids, update = [view.clients[index]], view.updates[index]
        member_counts = [(view.member_counts or member_counts)[index]]
    mechanism = setup.federation.create_base_mechanism(member_counts[0], setup.training.batch_size)
    sampled_fraction = 1 - (1 - mechanism.sampling_rate) ** mechanism.steps_per_round
    record_count = max(1, round(sampled_fraction * sum(member_counts)))
    return _Target(client_ids, update, record_count, sum(member_counts), mechanism.steps_per_round)
