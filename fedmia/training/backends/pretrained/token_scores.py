"""The log-probabilities of a text's tokens, without keeping logits over the vocabulary."""

from typing import Any

import torch
from torch import Tensor, nn

from fedmia.training.backends.batched.products import compute_product

_MAX_LOGITS_PER_CHUNK = 2**24


def compute_token_log_probabilities(states: Tensor, targets: Tensor, output_layer: Any) -> Tensor:
    """Return the (tokens,) log-probabilities of `targets`, given (tokens, width) `states`."""
    is_frozen = not any(parameter.requires_grad for parameter in output_layer.parameters())
    chunk_size = max(1, _MAX_LOGITS_PER_CHUNK // len(output_layer.weight))
    chunk_count = max(1, -(-len(targets) // chunk_size))
    results = []
    for state_chunk, target_chunk in zip(
        states.tensor_split(chunk_count), targets.tensor_split(chunk_count), strict=True
    ):
        if type(output_layer) is nn.Linear and (is_frozen or not torch.is_grad_enabled()):
            results.append(_score_with_frozen_layer(state_chunk, target_chunk, output_layer))
        else:
            logits = output_layer(state_chunk)
            results.append(-nn.functional.cross_entropy(logits, target_chunk, reduction="none"))
    return torch.cat(results)


def _score_with_frozen_layer(states: Tensor, targets: Tensor, layer: nn.Linear) -> Tensor:
    """Compute each token's gradient with respect to its state now, so that no logit is stored."""
    weight = layer.weight.detach()
    bias = None if layer.bias is None else layer.bias.detach()[None, None]
    with torch.no_grad():
        logits = compute_product(states.detach()[None], weight.T[None], bias)[0]
        logits -= logits.amax(dim=1, keepdim=True)
        target_logits = logits.gather(1, targets[:, None])
        totals = logits.exp_().sum(dim=1, keepdim=True)
        log_probabilities = (target_logits - totals.log())[:, 0]
        if not states.requires_grad:
            return log_probabilities
        gradients = weight[targets] - compute_product(logits[None], weight[None])[0] / totals
    # The second term is 0, and has the gradient `gradients`.
    return log_probabilities + ((states - states.detach()) * gradients).sum(dim=1)
