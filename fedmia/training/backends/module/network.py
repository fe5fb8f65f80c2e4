"""Forward pass and clipped gradient sum for any `nn.Module`, as a one-model stack."""

from functools import cached_property

import torch
from torch import Tensor, nn

from fedmia.core.errors import PrivacyError
from fedmia.models.torch_module import TorchModuleSpec
from fedmia.training.backends import clipping
from fedmia.training.backends.module.runner import ModuleRunner, get_runner


class ModuleNetwork:
    """A `Network` on autograd. If `is_clipped`, each record runs as a separate batch."""

    def __init__(
        self,
        model_spec: TorchModuleSpec,
        weights: Tensor,
        *,
        is_clipped: bool = False,
        has_input_transform: bool = False,
    ) -> None:
        self._model_spec = model_spec
        self._is_clipped = is_clipped
        self._has_input_transform = has_input_transform
        [self._weights] = weights

    @cached_property
    def _runner(self) -> ModuleRunner:
        runner = get_runner(self._model_spec, self._weights.device, "train")
        runner.bind_weights(self._weights)
        return runner

    @cached_property
    def _has_batch_norm(self) -> bool:
        layers = self._runner.module.modules()
        return any(isinstance(layer, nn.modules.batchnorm._BatchNorm) for layer in layers)

    def split_parameters(self, stack: Tensor) -> list[Tensor]:
        return self._runner.split_vector(stack[0])

    def predict(self, features: Tensor) -> Tensor:
        runner = get_runner(self._model_spec, self._weights.device, "eval")
        # A copy, because a layer such as `Embedding(max_norm=...)` writes to its weights.
        runner.bind_weights(self._weights.clone())
        with torch.no_grad():
            return runner.forward_batch(features[0]).T[None]

    def forward(self, features: Tensor) -> Tensor:
        if self._is_clipped:
            return self._forward_records(features[0]).T[None]
        # Batch statistics need two records, and a batch of width 1 may be only padding.
        self._is_batch_skipped = features.shape[1] < 2 and self._has_batch_norm
        self._features = features.detach().requires_grad_(self._has_input_transform)
        if self._is_batch_skipped:
            self._runner.module.eval()
        try:
            with torch.enable_grad():
                self._logits = self._runner.forward_batch(self._features[0]).T[None]
        finally:
            if self._is_batch_skipped:
                self._runner.module.train()
        return self._logits.detach()

    def _forward_records(self, features: Tensor) -> Tensor:
        self._is_batch_skipped = False
        # Bit patterns, so that NaN equals itself.
        expected_bits = self._weights.view(torch.int32).clone()
        logits, self._record_backward = self._runner.forward_records(features)
        if not torch.equal(self._weights.view(torch.int32), expected_bits):
            raise PrivacyError(
                "model.factory: the forward pass changed a parameter outside the clipped "
                "gradient, which record-level DP cannot cover; do not write to parameters in "
                "forward()"
            )
        return logits

    def backward(self, logit_gradients: Tensor) -> Tensor:
        return logit_gradients * 0 if self._is_batch_skipped else logit_gradients

    def compute_input_gradients(self, logit_gradients: Tensor) -> Tensor:
        return torch.autograd.grad(
            self._logits, self._features, logit_gradients, retain_graph=True
        )[0]

    def add_gradient_sum(
        self,
        out: list[Tensor],
        logit_gradients: Tensor,
        *,
        scale: Tensor,
        clip: Tensor | None = None,
    ) -> None:
        if clip is None:
            parameters = list(self._runner.parameters.values())
            sums = torch.autograd.grad(
                self._logits, parameters, logit_gradients * scale[:, None], materialize_grads=True
            )
        else:
            gradients = self._record_backward(logit_gradients[0].T)
            parameter_norms = [torch.linalg.vector_norm(gradient, dim=1) for gradient in gradients]
            norms = torch.linalg.vector_norm(torch.stack(parameter_norms), dim=0)
            factors = clipping.compute_clip_factors(norms[None], clip).mul_(scale)
            sums = tuple(factors @ gradient for gradient in gradients)
        for view, gradient in zip(out, sums, strict=False):
            view.add_(gradient.to_dense().view_as(view))
