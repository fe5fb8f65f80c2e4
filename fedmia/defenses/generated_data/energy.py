"""A stack of small joint energy-based models, one per client."""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from fedmia.defenses.generated_data.stack import GeneratorStack
from fedmia.models.mlp import MlpSpec
from fedmia.training.gradient_estimator import BackwardPass
from fedmia.training.optimizers import Adam
from fedmia.training.small_networks import create_dense_network
from fedmia.training.step import Step

_LEARNING_RATE = 0.005
_LANGEVIN_STEP_COUNT = 20
_LANGEVIN_STEP_SIZE = 1.0
_LANGEVIN_DEVIATION = 0.01
_RESTART_PROBABILITY = 0.05
_CHAIN_COUNT = 16
_ENERGY_PENALTY = 0.1


def take_langevin_step(
    samples: Tensor, energy_gradients: Tensor, noise: Tensor, step_size: float, deviation: float
) -> Tensor:
    """Return samples − step_size · energy_gradients + deviation · noise."""
    return samples.sub(energy_gradients, alpha=step_size).add_(noise, alpha=deviation)


class EnergyStack(GeneratorStack):
    """Classifiers whose energy is −logsumexp of the logits, and −(the class's logit) given a class.

    The loss is the cross-entropy, plus the members' mean energy, minus that of persistent Langevin
    chains, plus a penalty on the squared energies that keeps them bounded.
    """

    def _create_networks(self) -> None:
        self._spec = MlpSpec((self._feature_count, self._width, self._trainer.classes))
        self._weights = self._create_weights(self._spec)
        self._optimizer = Adam(_LEARNING_RATE, self._weights)
        self._chains = self._weights.new_empty(len(self._jobs), _CHAIN_COUNT, self._feature_count)

    def _train_step(self, step: Step) -> None:
        shape = self._chains.shape[1:]
        is_restarted = step.uniform(_CHAIN_COUNT, 1) < (_RESTART_PROBABILITY if step.number else 1)
        chains = step.uniform(*shape).where(is_restarted, self._chains)
        self._chains = self._run_chains(self._weights, chains, None, lambda: step.normal(*shape))
        network = create_dense_network(self._spec, self._weights)
        gradient = torch.zeros_like(self._weights)

        def run_backward(logits: Tensor, logit_gradients: Tensor) -> list[BackwardPass]:
            penalty_factors = 2 * _ENERGY_PENALTY * logits.logsumexp(dim=1, keepdim=True)
            state = network.backward(logit_gradients + penalty_factors * logits.softmax(dim=1))
            return [BackwardPass(network, state, gradient)]

        # The cross-entropy plus the energy is minus the label's logit.
        passes = run_backward(network.forward(step.features), -step.targets)
        self._estimator.add_batch_gradient(gradient, passes, step)
        logits = network.forward(self._chains)
        scale = torch.full_like(logits[:, 0], 1 / _CHAIN_COUNT)
        self._estimator.add_gradient(run_backward(logits, logits.softmax(dim=1)), scale)
        self._optimizer.step(self._weights, gradient)

    def _sample_means(self, model_index: int, targets: Tensor) -> Tensor:
        rng = self._rngs[model_index]
        shape = (1, len(targets), self._feature_count)
        return self._run_chains(
            self._weights[model_index, None],
            targets.new_tensor(rng.random(shape, dtype=np.float32)),
            targets.T[None],
            lambda: targets.new_tensor(rng.standard_normal(shape, dtype=np.float32)),
        )[0]

    def _run_chains(
        self,
        weights: Tensor,
        samples: Tensor,
        targets: Tensor | None,
        sample_noise: Callable[[], Tensor],
    ) -> Tensor:
        """Advance (models, chains, features) `samples`, conditioned on `targets` if given."""
        network = create_dense_network(self._spec, weights)
        for _ in range(_LANGEVIN_STEP_COUNT):
            logits = network.forward(samples)
            state = network.backward(-(logits.softmax(dim=1) if targets is None else targets))
            gradients = network.compute_input_gradients(state)
            samples = take_langevin_step(
                samples, gradients, sample_noise(), _LANGEVIN_STEP_SIZE, _LANGEVIN_DEVIATION
            ).clamp_(0, 1)
        return samples
