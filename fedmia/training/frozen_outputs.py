"""Runs a pretrained model on a whole table, once and before any training."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import torch
from torch import Tensor

from fedmia.core.arrays import FloatArray
from fedmia.models.pretrained import PretrainedSpec
from fedmia.training.backends.pretrained.runner import PretrainedRunner
from fedmia.training.device import use_single_core


def compute_frozen_outputs(
    model_spec: PretrainedSpec, features: FloatArray, worker_count: int
) -> FloatArray:
    """Return each row's embedding, or for a language model its token log-probabilities.

    Args:
        model_spec: The model.
        features: The (rows, features) inputs.
        worker_count: The number of threads. Each micro-batch runs on one, so it changes no result.
    """
    runner = PretrainedRunner(model_spec, torch.device("cpu"))
    function = runner.module.compute_embeddings
    if model_spec.is_language_model:
        weights = model_spec.create_initial_weights(np.random.default_rng(0))
        runner.bind_weights(torch.from_numpy(weights))
        function = runner.compute_outputs

    def run_micro_batch(inputs: Tensor) -> Tensor:
        # These two settings are per thread.
        torch.set_num_threads(1)
        with torch.no_grad():
            return function(inputs)

    with use_single_core(), ThreadPoolExecutor(worker_count) as executor:
        indices, inputs, _ = zip(
            *runner.iterate_micro_batches(torch.from_numpy(features)), strict=True
        )
        outputs = torch.cat(list(executor.map(run_micro_batch, inputs)))
        return outputs[torch.cat(indices).argsort()].numpy()
