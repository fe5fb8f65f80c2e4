"""A stack of small conditional Wasserstein GANs with a gradient penalty, one per client."""

import torch
from torch import Tensor

from fedmia.defenses.generated_data.stack import GeneratorStack
from fedmia.models.mlp import MlpSpec
from fedmia.training.gradient_estimator import BackwardPass
from fedmia.training.optimizers import Adam
from fedmia.training.small_networks import apply_dense, create_dense_network
from fedmia.training.step import Step

_CRITIC_LEARNING_RATE = 0.005
_GENERATOR_LEARNING_RATE = 0.005
_PENALTY_WEIGHT = 10.0
_AVERAGING_RATE = 0.02


class GanStack(GeneratorStack):
    """GANs whose critic has one output per class. Only the critic reads the members.

    Each critic step is followed by one generator step. The samples come from an exponential moving
    average of the generator's weights, which damps the oscillation of such short training.
    """

    def _create_networks(self) -> None:
        class_count = self._trainer.classes
        self._critic = MlpSpec((self._feature_count, self._width, class_count))
        self._generator = MlpSpec(
            (self._latent_size + class_count, self._width, self._feature_count)
        )
        self._critic_weights = self._create_weights(self._critic)
        self._generator_weights = self._create_weights(self._generator)
        self._averaged_weights = self._generator_weights.clone()
        self._critic_optimizer = Adam(_CRITIC_LEARNING_RATE, self._critic_weights)
        self._generator_optimizer = Adam(_GENERATOR_LEARNING_RATE, self._generator_weights)

    def _train_step(self, step: Step) -> None:
        estimator = self._estimator
        targets, scale, latents = self._sample_conditions(step)
        generator = create_dense_network(self._generator, self._generator_weights)
        samples = generator.forward(torch.cat([latents, targets.mT], dim=2)).sigmoid_().mT

        penalty_inputs = samples
        if not estimator.is_private:  # An interpolate would carry a member past the clipping.
            penalty_inputs = samples.lerp(step.features, step.uniform(1, by_record=True))
        gradient = self._compute_penalty_gradient(penalty_inputs, targets, scale)
        critic = create_dense_network(self._critic, self._critic_weights)
        critic.forward(step.features)
        member_pass = BackwardPass(critic, critic.backward(-step.targets), gradient)
        estimator.add_batch_gradient(gradient, [member_pass], step)
        critic.forward(samples)
        # The samples' gradients are clipped like the members', or they would outweigh them.
        sample_pass = BackwardPass(critic, critic.backward(targets.clone()), gradient)
        estimator.add_gradient([sample_pass], scale)
        self._critic_optimizer.step(self._critic_weights, gradient)

        critic.forward(samples)
        sample_gradients = critic.compute_input_gradients(critic.backward(-targets))
        state = generator.backward((sample_gradients * samples * (1 - samples)).mT)
        gradient = torch.zeros_like(self._generator_weights)
        generator.add_gradient_sum(generator.split_parameters(gradient), state, scale=scale)
        self._generator_optimizer.step(self._generator_weights, gradient)
        self._averaged_weights.lerp_(self._generator_weights, _AVERAGING_RATE)

    def _sample_conditions(self, step: Step) -> tuple[Tensor, Tensor, Tensor]:
        """Return the samples' targets, their (models, samples) loss weights, and their latents."""
        if not self._estimator.is_private:
            scale = step.record_mask / step.record_mask.sum(dim=1, keepdim=True).clamp(min=1)
            return step.targets, scale, step.normal(self._latent_size, by_record=True)
        # Neither the batch's labels nor its size may be read.
        sample_count = step.settings.batch_size
        thresholds = self._estimator.estimate_class_shares().cumsum(dim=1)[:, :-1]
        labels = (step.uniform(sample_count)[:, None] >= thresholds[..., None]).sum(dim=1)
        targets = self._trainer.task.encode_targets(labels)
        scale = torch.full_like(targets[:, 0], 1 / sample_count)
        return targets, scale, step.normal(sample_count, self._latent_size)

    def _compute_penalty_gradient(self, inputs: Tensor, targets: Tensor, scale: Tensor) -> Tensor:
        """Return the gradient of the weighted sum of (‖∇ critic(input)‖ − 1)², times its weight."""
        with torch.enable_grad():
            weights = self._critic_weights.detach().requires_grad_()
            (first_matrix, first_bias), (last_matrix, _) = self._critic.split_layers(weights)
            with torch.no_grad():
                is_active = first_bias.baddbmm(inputs, first_matrix.mT) > 0
            input_gradients = (targets.mT @ last_matrix * is_active) @ first_matrix
            penalties = (torch.linalg.vector_norm(input_gradients, dim=2) - 1).square()
            return torch.autograd.grad(_PENALTY_WEIGHT * (penalties * scale).sum(), weights)[0]

    def _sample_means(self, model_index: int, targets: Tensor) -> Tensor:
        inputs = torch.cat([self._sample_latents(model_index, len(targets)), targets], dim=1)
        weights = self._averaged_weights[model_index, None]
        return apply_dense(self._generator, weights, inputs[None])[0].sigmoid()
