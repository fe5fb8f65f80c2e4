"""Runs user-defined hooks on a few steps, so that privacy errors precede any training."""

from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from fedmia.core import user_code
from fedmia.core.errors import InputError, PrivacyError
from fedmia.core.randomness import seed_python_rngs
from fedmia.federation.flower.transports import create_in_process_transport
from fedmia.federation.spec import FederationSpec
from fedmia.training.device import fork_rng, use_single_core
from fedmia.training.hooks import Hooks
from fedmia.training.job_stack import JobStack
from fedmia.training.step import Batch, Step
from fedmia.training.trainer import MEMORY_STATE, Trainer

_STEP_COUNT = 2
_BATCH_SIZE = 9


def check_hooks(trainer: Trainer, federation: FederationSpec) -> None:
    """Train one client for a few steps, under the checks that training applies in every round.

    Raises:
        InputError: If a hook does something that the DP mechanism does not cover.
    """
    mechanisms = {
        size: replace(mechanism, steps_per_round=min(mechanism.steps_per_round, _STEP_COUNT))
        for size, mechanism in federation.mechanisms.items()
    }
    federation = replace(federation, mechanisms=mechanisms)
    transport = create_in_process_transport(trainer, [federation])
    client_indices = np.flatnonzero(federation.member_counts)[:1]
    jobs = transport.stack.create_jobs(client_indices, 1)
    weights = transport.stack.create_initial_weights(trainer.model_spec)
    try:
        with use_single_core(), fork_rng(trainer.device):
            list(transport.train(client_indices, weights, 1))
            if jobs.is_clipped:
                state = transport.states.read_stacks(client_indices).get(MEMORY_STATE)
                _check_independence(trainer, jobs, weights, state)
    except PrivacyError as error:
        raise InputError(f"defenses: {error}{user_code.format_location(error)}") from None
    except Exception:  # Any other error fails its cell in the study, as it does without DP.
        return


class _FixedNoiseStep(Step):
    """A step whose random numbers do not depend on the record mask."""

    shared_noise_shapes: tuple[tuple[int, ...], ...] = ()

    def _allocate_samples(
        self, shape: tuple[int, ...], by_record: bool
    ) -> tuple[Tensor, list[int]]:
        if not by_record:
            self.shared_noise_shapes = (*self.shared_noise_shapes, shape)
        buffer, _ = super()._allocate_samples(shape, by_record)
        return buffer, [buffer.shape[1]]


def _check_independence(
    trainer: Trainer, jobs: JobStack, weights: Tensor, client_state: Tensor | None
) -> None:
    """Run each user-defined hook on two batches that share one record, and compare its outputs.

    Training isolates each record, which must not change what the hook computes.
    """
    generator = torch.Generator().manual_seed(0)
    row_indices = torch.randint(len(trainer.labels), (2, 1, _BATCH_SIZE), generator=generator)
    logits = 3 * torch.randn(2, 1, trainer.classes, _BATCH_SIZE, generator=generator)
    record_mask = torch.ones(2, 1, _BATCH_SIZE)
    index = _BATCH_SIZE // 2
    row_indices[1, :, index] = row_indices[0, :, index]
    logits[1, :, :, index] = logits[0, :, :, index]
    record_mask[1, :, -2:] = 0

    def run_hook(hook: Hooks, batch_index: int, size: int) -> tuple[_FixedNoiseStep, Tensor]:
        torch.default_generator.manual_seed(0)
        step = _FixedNoiseStep(trainer.with_hooks([hook]), jobs, weights.clone(), client_state)
        with torch.no_grad(), seed_python_rngs(np.random.default_rng(0)):
            step.run_hooks("begin_round")
            selection = (batch_index, slice(None), slice(size))
            step.begin_step(Batch(row_indices[selection], record_mask[selection]))
            gradients = step.compute_logit_gradients(logits[batch_index, :, :, :size])
        return step, torch.cat([step.features.mT, step.targets, gradients], dim=1)[0]

    for hook in (hook for hook in trainer.hooks if hook.is_user_defined and hook.uses_batch):
        step, outputs = run_hook(hook, 0, _BATCH_SIZE)
        _, other_outputs = run_hook(hook, 1, _BATCH_SIZE)
        if not torch.allclose(outputs[:, index], other_outputs[:, index], atol=1e-5):
            raise PrivacyError(
                f"{hook.hook_name} sets keeps_records_apart, but its result for one record depends "
                f'on the rest of the batch; use unit = "client" or central_dp'
            )
        if step.shared_noise_shapes != run_hook(hook, 0, 1)[0].shared_noise_shapes:
            raise PrivacyError(
                f"{hook.hook_name} draws random numbers in the shape of the batch; under "
                f"record-level DP, pass by_record=True and the shape for one record"
            )
