"""The averaging strategies, for all federations of a stack at once.

They repeat the arithmetic of Flower's classes, against which they are tested.
"""

import math

import torch
from torch import Tensor

from fedmia.federation.strategies import FedAdam, FedAvgM, FedYogi, Strategy


class ServerOptimizer:
    """Turns each round's mean of the clients' models into the next global models.

    Args:
        strategy: A strategy without `needs_each_update`.
        trained_size: The number of trained weights. The others, such as running statistics, are
            only averaged.
    """

    def __init__(self, strategy: Strategy, trained_size: int) -> None:
        self._strategy = strategy
        self._trained_size = trained_size
        self._first_moment: Tensor | float = 0.0
        self._second_moment: Tensor | float = 0.0

    def compute_next_weights(self, sent: Tensor, means: Tensor, round_number: int) -> Tensor:
        """Return the next (federations, size) weights, without modifying the arguments."""
        strategy = self._strategy
        if not isinstance(strategy, FedAvgM | FedAdam):
            return means
        trained = slice(None), slice(self._trained_size)
        delta = means[trained] - sent[trained]
        if isinstance(strategy, FedAvgM):
            self._first_moment = delta + strategy.server_momentum * self._first_moment
            step = strategy.server_learning_rate * self._first_moment
        else:
            step = self._compute_adaptive_step(strategy, delta, round_number)
        return torch.cat([sent[trained] + step, means[:, self._trained_size :]], dim=1)

    def _compute_adaptive_step(self, strategy: FedAdam, delta: Tensor, round_number: int) -> Tensor:
        beta_1 = strategy.beta_1
        beta_2 = strategy.beta_2
        squares = delta.square()
        self._first_moment = (1 - beta_1) * delta + beta_1 * self._first_moment
        rate = strategy.eta
        if isinstance(strategy, FedYogi):
            signs = (squares - self._second_moment).sign_()
            self._second_moment = (1 - beta_2) * squares * signs + self._second_moment
        else:
            self._second_moment = (1 - beta_2) * squares + beta_2 * self._second_moment
            # Flower's bias correction counts one round more than Adam's.
            exponent = round_number + 1
            rate *= math.sqrt(1 - beta_2**exponent) / (1 - beta_1**exponent)
        return rate * self._first_moment / (self._second_moment.sqrt() + strategy.tau)
