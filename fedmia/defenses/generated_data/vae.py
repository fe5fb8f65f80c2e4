"""Stacks of small conditional autoencoders, one per client."""

import numpy as np
import torch
from torch import Tensor

from fedmia.defenses.generated_data.stack import GeneratorStack
from fedmia.models.mlp import MlpSpec
from fedmia.training.gradient_estimator import BackwardPass
from fedmia.training.hooks import SubstituteDataset
from fedmia.training.optimizers import Adam
from fedmia.training.small_networks import apply_dense, create_dense_network
from fedmia.training.step import Step

_LEARNING_RATE = 0.005


class VaeStack(GeneratorStack):
    """Variational autoencoders whose decoder outputs a Bernoulli logit for each feature.

    Attributes:
        encoder: The specification of each encoder.
        decoder: The specification of each decoder.
        weights: The (models, encoder size + decoder size) weights.
    """

    _divergence_weight = 1.0

    def add_gradient(self, gradient: Tensor, step: Step, noise: Tensor) -> None:
        """Add the gradient of the batch's mean negative ELBO to `gradient`.

        Args:
            gradient: The accumulator, with the shape of `weights`.
            step: The batch.
            noise: The (models, latent size, records) standard normal reparameterization noise.
        """
        labels = step.targets.mT
        encoder_size = self.encoder.size
        encoder = create_dense_network(self.encoder, self.weights[:, :encoder_size])
        decoder = create_dense_network(self.decoder, self.weights[:, encoder_size:])
        means, log_variances = encoder.forward(torch.cat([step.features, labels], 2)).chunk(2, 1)
        variances = log_variances.exp()
        scaled_noise = variances.sqrt() * noise
        logits = decoder.forward(torch.cat([(means + scaled_noise).mT, labels], dim=2))
        decoder_gradients = decoder.backward(logits.sigmoid_().sub_(step.features.mT))
        latent_gradients = decoder.compute_input_gradients(decoder_gradients)[
            :, :, : self._latent_size
        ].mT
        weight = self._divergence_weight
        mean_gradients = latent_gradients + weight * means
        log_variance_gradients = (latent_gradients * scaled_noise + weight * variances - weight) / 2
        encoder_gradients = encoder.backward(
            torch.cat([mean_gradients, log_variance_gradients], dim=1)
        )
        passes = [
            BackwardPass(encoder, encoder_gradients, gradient[:, :encoder_size]),
            BackwardPass(decoder, decoder_gradients, gradient[:, encoder_size:]),
        ]
        self._estimator.add_batch_gradient(gradient, passes, step)

    def _create_networks(self) -> None:
        class_count = self._trainer.classes
        latent_size = self._latent_size
        self.encoder = MlpSpec((self._feature_count + class_count, self._width, 2 * latent_size))
        self.decoder = MlpSpec((latent_size + class_count, self._width, self._feature_count))
        self.weights = self._create_weights(self.encoder, self.decoder)
        self._gradient = torch.empty_like(self.weights)
        self._optimizer = Adam(_LEARNING_RATE, self.weights)

    def _train_step(self, step: Step) -> None:
        noise = self._divergence_weight * step.normal(self._latent_size, by_record=True).mT
        self.add_gradient(self._gradient.zero_(), step, noise)
        self._optimizer.step(self.weights, self._gradient)

    def _sample_means(self, model_index: int, targets: Tensor) -> Tensor:
        return self._decode(model_index, self._sample_latents(model_index, len(targets)), targets)

    def _decode(self, model_index: int, latents: Tensor, targets: Tensor) -> Tensor:
        weights = self.weights[model_index, None, self.encoder.size :]
        decoder = create_dense_network(self.decoder, weights)
        return decoder.forward(torch.cat([latents, targets], dim=1)[None])[0].T.sigmoid()


class AutoencoderStack(VaeStack):
    """Autoencoders without latent noise or a prior, which reconstruct each client's reserve."""

    _divergence_weight = 0.0

    def generate_dataset(self, model_index: int, samples_per_row: int) -> SubstituteDataset:
        """Return `samples_per_row` reconstructions of each reserve row, with that row's label."""
        row_indices = np.tile(self._jobs[model_index].reserve, (1, samples_per_row))
        features, targets = self._trainer.gather_table_examples(
            self._trainer.labels.new_tensor(row_indices)
        )
        inputs = torch.cat([self._scale_features(features), targets.mT], dim=2)
        weights = self.weights[model_index, None, : self.encoder.size]
        latents = apply_dense(self.encoder, weights, inputs)[0, :, : self._latent_size]
        means = self._decode(model_index, latents, targets[0].T)
        return self._create_dataset(model_index, means, targets[0].T)
