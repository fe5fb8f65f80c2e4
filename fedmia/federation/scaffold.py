"""SCAFFOLD (Karimireddy et al. 2020), with the paper's option II.

A variate is stored multiplied by the learning rate. A client's variate changes by
update / steps − server variate, which the server computes itself, so a client sends nothing else.
"""

from typing import cast

import numpy as np
import torch
from torch import Tensor

from fedmia.core.arrays import IntArray
from fedmia.federation.stack import FederationStack
from fedmia.models.mlp import ModelSpec
from fedmia.training.hooks import Hooks
from fedmia.training.job_stack import create_column
from fedmia.training.step import Step


class DriftCorrection(Hooks):
    """Adds the (clients, size) `corrections`, the server's variate minus the client's, to a step.

    They depend only on earlier updates, so record-level DP need not clip them.
    """

    def __init__(self, corrections: Tensor) -> None:
        self._corrections = corrections

    def after_step(self, step: Step) -> None:
        trained = step.trained
        trained.sub_(self._corrections[: len(trained), : trained.shape[1]])


def update_client_variates(corrections: Tensor, updates: Tensor, step_counts: IntArray) -> Tensor:
    """Return the clients' next variates: the mean local step, without its correction.

    Args:
        corrections: (clients, size), the server's variate minus the client's.
        updates: (clients, size), the sent weights minus the returned ones.
        step_counts: The (clients,) numbers of local steps.
    """
    return (updates / create_column(step_counts, updates.device)).sub_(corrections)


class ServerVariates:
    """The mean of the clients' variates, weighted like their models.

    Args:
        stack: The federations.
        model_spec: The model.
        removes_corrections: Whether to track each client's variate, for the server's attacks.

    Attributes:
        values: The (federations, size) variates that are sent with the global models.
    """

    def __init__(
        self, stack: FederationStack, model_spec: ModelSpec, *, removes_corrections: bool
    ) -> None:
        self._stack = stack
        self._trained_size = model_spec.trained_size
        self.values = torch.zeros(len(stack), model_spec.size, device=stack.device)
        self._changes = torch.zeros_like(self.values)
        counts = stack.reported_counts * (stack.step_counts > 0)
        counts = counts.reshape(len(stack), -1)
        self._fractions = (counts / np.maximum(1, counts.sum(axis=1, keepdims=True))).ravel()
        self._client_variates = None
        if removes_corrections:
            self._client_variates = self.values.new_zeros(counts.size, model_spec.size)

    def receive_updates(self, client_indices: IntArray, updates: Tensor) -> None:
        """Process the (clients, size) `updates`. With `removes_corrections`, also modify them."""
        stack = self._stack
        step_counts = stack.step_counts[client_indices]
        server_variates = self.values[stack.to_device(client_indices // stack.client_count)]
        changes = update_client_variates(server_variates, updates, step_counts)
        if self._client_variates is not None:
            device_indices = stack.to_device(client_indices)
            variates = self._client_variates[device_indices].add_(changes)
            self._client_variates.index_copy_(0, device_indices, variates)
            trained = slice(None), slice(self._trained_size)
            updates[trained] = variates[trained] * create_column(step_counts, stack.device)
        if not stack.central:
            stack.add_by_federation(
                self._changes, client_indices, changes, self._fractions[client_indices]
            )

    def end_round(self, mean_updates: Tensor) -> None:
        """Advance `values`. Under central DP it reads only the noisy `mean_updates`."""
        stack = self._stack
        if stack.central:
            round_size = stack.settings.round_size
            shares = stack.central.first.shares
            sender_count = round_size - (shares.dropout_count if shares else 0)
            step_sums = mean_updates * (round_size / cast(int, stack.settings.local_steps))
            self._changes = (step_sums - sender_count * self.values) / stack.client_count
        self.values = self.values + self._changes
        self._changes.zero_()
