"""Optimizers that update a whole stack in place."""

from typing import Protocol

import torch
from torch import Tensor

from fedmia.training.settings import TrainingSettings


class Optimizer(Protocol):
    """An optimizer for a stack, which may shrink to its leading models between steps."""

    def step(self, weights: Tensor, gradient: Tensor) -> None:
        """Update (models, size) `weights` in place from a `gradient` of the same shape."""


class Sgd:
    """SGD without momentum."""

    def __init__(self, learning_rate: float) -> None:
        self._learning_rate = learning_rate

    def step(self, weights: Tensor, gradient: Tensor) -> None:
        weights.sub_(gradient, alpha=self._learning_rate)


class Adam:
    """Calls the kernel of `torch.optim.Adam(fused=True)`, whose wrapper would double the cost."""

    def __init__(self, learning_rate: float, weights: Tensor) -> None:
        self._learning_rate = learning_rate
        self._first_moment = torch.zeros_like(weights)
        self._second_moment = torch.zeros_like(weights)
        self._step_count = weights.new_zeros(())

    def step(self, weights: Tensor, gradient: Tensor) -> None:
        model_count = len(weights)
        torch._fused_adam_(
            [weights],
            [gradient],
            [self._first_moment[:model_count]],
            [self._second_moment[:model_count]],
            [],
            [self._step_count.add_(1)],
            lr=self._learning_rate,
            beta1=0.9,
            beta2=0.999,
            weight_decay=0.0,
            eps=1e-8,
            amsgrad=False,
            maximize=False,
        )


class _PerModelRates:
    """Scales the step of an optimizer with learning rate 1 by each model's own rate."""

    def __init__(self, unit_optimizer: Optimizer, learning_rates: Tensor) -> None:
        self._unit_optimizer = unit_optimizer
        self._learning_rates = learning_rates

    def step(self, weights: Tensor, gradient: Tensor) -> None:
        unit_step = torch.zeros_like(weights)
        self._unit_optimizer.step(unit_step, gradient)
        weights.addcmul_(unit_step, self._learning_rates[: len(weights)])


def create_optimizer(
    settings: TrainingSettings, weights: Tensor, learning_rates: Tensor | None = None
) -> Optimizer:
    """Create `settings.optimizer`, with zero state, for (models, size) `weights`.

    Args:
        settings: The optimizer's name and learning rate.
        weights: The stack.
        learning_rates: (models, 1) rates that replace `settings.learning_rate`.
    """
    rate = settings.learning_rate if learning_rates is None else 1.0
    optimizer = Adam(rate, weights) if settings.optimizer == "adam" else Sgd(rate)
    return optimizer if learning_rates is None else _PerModelRates(optimizer, learning_rates)
