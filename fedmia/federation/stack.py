"""Federations that advance in lockstep, as arrays over all of their clients."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from fedmia.core.arrays import FloatArray, IntArray
from fedmia.core.randomness import SeedSeries, create_rng
from fedmia.federation.spec import ClientKey, FederationSpec
from fedmia.models.mlp import ModelSpec
from fedmia.privacy.mechanism import Mechanism
from fedmia.training.job_stack import JobStack, RaggedRows, create_column, tabulate_mechanisms

_EMPTY_CLIENT_MECHANISM = Mechanism(sampling_rate=1, steps_per_round=0)


class FederationStack:
    """Federations with equal settings. They may differ in their seeds, clips and noise.

    A *client index* is `federation_index * client_count + client_id`.

    Attributes:
        federations: One specification per federation.
        settings: The `[federation]` section of all of them.
        client_count: The number of clients per federation.
        device: The device of all tensors.
        reported_counts: The aggregation weight of each client, by client index.
        step_counts: The number of local steps per round, by client index.
        local: The clips and noise deviations of local DP on updates, or `None`.
        central: The same for central DP.
    """

    def __init__(self, federations: Sequence[FederationSpec], device: torch.device) -> None:
        first = federations[0]
        self.federations = federations
        self.settings = first.settings
        self.client_count = len(first.members)
        self.device = device
        self.local = (
            ReleaseParameters([spec.local for spec in federations]) if first.local else None
        )
        self.central = (
            ReleaseParameters([spec.central for spec in federations]) if first.central else None
        )
        stream_id, stream_index = first.training_stream
        self._seeds = SeedSeries(
            create_rng(spec.seed, stream_id, spec.trial, stream_index) for spec in federations
        )
        self._jobs = _create_job_table(federations, device)
        self.step_counts = self._jobs.step_counts
        member_counts = self._jobs.member_counts
        self.reported_counts = member_counts if first.sends_counts else np.ones_like(member_counts)

    def __len__(self) -> int:
        return len(self.federations)

    def to_indices(self, client_keys: Iterable[ClientKey]) -> IntArray:
        """Return the client index of each key."""
        indices = [key.federation_index * self.client_count + key.client_id for key in client_keys]
        return np.array(indices, dtype=np.int64)

    def to_keys(self, client_indices: IntArray) -> list[ClientKey]:
        """Invert `to_indices`."""
        return [ClientKey(*divmod(index, self.client_count)) for index in client_indices.tolist()]

    def create_initial_weights(self, model_spec: ModelSpec) -> Tensor:
        """Return the (federations, size) global weights before round 1."""
        weights = [spec.create_initial_weights(model_spec) for spec in self.federations]
        return torch.from_numpy(np.stack(weights)).to(self.device)

    def sample_clients(self, round_number: int) -> IntArray:
        """Return the sorted indices of a round's clients."""
        return np.concatenate(
            [
                spec.sample_participants(round_number) + federation_index * self.client_count
                for federation_index, spec in enumerate(self.federations)
            ]
        )

    def create_jobs(self, client_indices: IntArray, round_number: int) -> JobStack:
        """Return the rows, mechanisms and seeds for the clients' training in one round."""
        federation_indices, client_ids = np.divmod(client_indices, self.client_count)
        seed_indices = 2 * ((round_number - 1) * self.client_count + client_ids)
        jobs = self._jobs[client_indices]
        if step_count := self.federations[0].probe_step_counts.get(round_number):
            jobs = replace(jobs, step_counts=np.full(len(jobs), step_count))
        canaries = None
        if self.federations[0].injected_canaries:
            canaries = np.array(
                [
                    self.federations[index].create_canaries(client_id, round_number, clip)
                    for index, client_id, clip in zip(
                        federation_indices, client_ids, jobs.clips, strict=True
                    )
                ]
            )
        return replace(
            jobs,
            batch_seeds=self._seeds.get_seeds(federation_indices, seed_indices),
            noise_seeds=self._seeds.get_seeds(federation_indices, seed_indices + 1),
            canaries=canaries,
        )

    def get_release_seeds(self, client_indices: IntArray | None, round_number: int) -> IntArray:
        """Return the seeds of the noise on the clients' updates, or on each sum for `None`."""
        if client_indices is None:
            federation_indices = np.arange(len(self))
            client_ids = np.full(len(self), -1)
        else:
            federation_indices, client_ids = np.divmod(client_indices, self.client_count)
        # Negative indices, because `create_jobs` uses the non-negative ones.
        seed_indices = -2 - (round_number - 1) * (self.client_count + 1) - client_ids
        return self._seeds.get_seeds(federation_indices, seed_indices)

    def get_share_seeds(self, client_indices: IntArray, round_number: int) -> IntArray:
        """Return the seeds of the clients' noise shares, or of their stochastic rounding."""
        # They continue the sequence of local DP, which a client may apply in the same round.
        return self.get_release_seeds(client_indices, self.settings.rounds + round_number)

    def to_device(self, array: IntArray | FloatArray) -> Tensor:
        """Return `array` as a tensor on `device`."""
        return torch.from_numpy(array).to(self.device)

    def add_by_federation(
        self, sums: Tensor, client_indices: IntArray, rows: Tensor, factors: FloatArray
    ) -> None:
        """Add each client's row, times its factor, to its federation's sum. Overwrites `rows`.

        Args:
            sums: (federations, size), updated in place.
            client_indices: The (clients,) owners of `rows`.
            rows: (clients, size).
            factors: (clients,).
        """
        federation_indices = self.to_device(client_indices // self.client_count)
        factor_column = create_column(factors, self.device).to(rows.dtype)
        if rows.is_cpu:
            sums.index_add_(0, federation_indices, rows.mul_(factor_column))
            return
        # On a GPU `index_add_` sums in no fixed order, and a matrix product does.
        coefficients = rows.new_zeros(len(self), len(rows))
        sums.addmm_(coefficients.scatter_(0, federation_indices[None], factor_column.T), rows)


class ReleaseParameters:
    """The client-level mechanisms of a stack, which differ at most in their clip and noise.

    Attributes:
        mechanisms: One per federation.
        first: The first of `mechanisms`, for the components that all of them have.
        clips: The (federations,) clips.
        noise_deviations: The (federations,) standard deviations of the noise.
    """

    def __init__(self, mechanisms: Sequence[Mechanism | None]) -> None:
        self.mechanisms = [mechanism for mechanism in mechanisms if mechanism]
        self.first = self.mechanisms[0]
        structures = {replace(item, clip=1, noise_multiplier=0) for item in self.mechanisms}
        if len(structures) > 1 or len(self.mechanisms) < len(mechanisms):
            raise ValueError("the mechanisms of a stack may differ only in their clip and noise")
        parameters = [(item.clip, item.noise_deviation) for item in self.mechanisms]
        self.clips, self.noise_deviations = np.transpose(parameters)

    @cached_property
    def share_deviations(self) -> FloatArray:
        """The (federations,) standard deviations of one client's share of the noise."""
        return np.array([mechanism.share_deviation for mechanism in self.mechanisms])


def _create_job_table(federations: Sequence[FederationSpec], device: torch.device) -> JobStack:
    """Return one job per client index, without the seeds and canaries of a round."""
    client_count = len(federations[0].members)
    rows: list[IntArray] = []
    reserves: list[IntArray | tuple[()]] = [()] * (len(federations) * client_count)
    mechanisms: list[Mechanism] = []
    mechanism_indices = []
    for spec in federations:
        offset = len(rows)
        rows += spec.members
        for client_id, canary_indices in spec.canary_rows.items():
            rows[offset + client_id] = np.append(spec.members[client_id], canary_indices)
        for client_id, reserve_indices in spec.reserves.items():
            reserves[offset + client_id] = reserve_indices
        sizes, size_indices = np.unique(spec.member_counts, return_inverse=True)
        mechanism_indices.append(len(mechanisms) + size_indices)
        mechanisms += [
            spec.mechanisms[size] if size else _EMPTY_CLIENT_MECHANISM for size in sizes.tolist()
        ]
    indices = np.concatenate(mechanism_indices)
    learning_rates = None
    if federations[0].learning_rate is not None:
        rates = np.array([spec.learning_rate for spec in federations], dtype=float)
        learning_rates = rates.repeat(client_count)
    return JobStack(
        rows=RaggedRows.from_arrays(rows, device),
        reserves=RaggedRows.from_arrays(reserves, device),
        member_counts=np.concatenate([spec.member_counts for spec in federations]),
        batch_seeds=np.zeros_like(indices),
        noise_seeds=np.zeros_like(indices),
        proximal_mus=np.zeros(len(indices)),
        learning_rates=learning_rates,
        **{name: values[indices] for name, values in tabulate_mechanisms(mechanisms).items()},
    )
