"""Client-side training for every executor: global weights and client state in, weights out."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from fedmia.core.arrays import FloatArray, IntArray
from fedmia.core.errors import TrainingError
from fedmia.core.state_guard import StateGuard
from fedmia.federation.client_dp import add_noise_shares, protect_updates
from fedmia.federation.client_state import LOCAL_LAYER_STATE, VARIATE_STATE, ClientStateStore
from fedmia.federation.scaffold import DriftCorrection, update_client_variates
from fedmia.federation.shared_layout import SharedLayout, create_layout
from fedmia.federation.spec import ClientKey, FederationSpec
from fedmia.federation.stack import FederationStack
from fedmia.federation.transport import Content, FrameworkAdapter
from fedmia.training.hooks import Hooks
from fedmia.training.job_stack import JobStack
from fedmia.training.preparation import DatasetPreparationContext
from fedmia.training.privacy_guard import PrivacyGuard
from fedmia.training.step import Step, require_tensor
from fedmia.training.trainer import Trainer
from fedmia.training.user_function import TrainingFunction


class _LocalLayerRetention(Hooks):
    """Takes the local layers out of the update before the `change_update` hooks compress it."""

    def __init__(self, layout: SharedLayout, initial_weights: Tensor) -> None:
        self._layout = layout
        self._initial_weights = initial_weights
        self.trained_weights = initial_weights

    def end_round(self, step: Step) -> None:
        self.trained_weights = self._layout.select_local(step.weights)
        step.weights[:, self._layout.local_indices] = self._initial_weights


class InProcessTransport:
    """A `Transport` that trains the clients in this process, as stacks.

    Args:
        trainer: The table, the model and the hooks.
        federations: Federations with equal settings.
        create_adapter: Called only if a strategy or an attack needs the framework's messages.

    Attributes:
        stack: The federations.
        states: The tensors that the clients retain between rounds.
    """

    def __init__(
        self,
        trainer: Trainer,
        federations: Sequence[FederationSpec],
        create_adapter: Callable[[], FrameworkAdapter],
    ) -> None:
        self._trainer = trainer
        self._create_adapter = create_adapter
        self._prepare_hook = next(
            (hook for hook in trainer.hooks if hook.overrides_hook("prepare")), None
        )
        self.stack = FederationStack(federations, trainer.device)
        self.states = ClientStateStore(trainer, self.stack)
        settings = self.stack.settings
        self._layout = create_layout(trainer.model_spec, settings.local_layers)
        self._function = None
        if settings.train:
            self._function = TrainingFunction(settings.train, settings.local_epochs)

    @cached_property
    def adapter(self) -> FrameworkAdapter:
        """The format of the requests and replies."""
        return self._create_adapter()

    def train(
        self,
        client_indices: IntArray,
        sent_weights: Tensor,
        round_number: int,
        proximal_mus: FloatArray | float = 0.0,
        model_indices: IntArray | None = None,
        *,
        server_variates: Tensor | None = None,
    ) -> Iterator[tuple[IntArray, Tensor]]:
        """Train clients for one round. A stack that runs out of memory is split in half.

        Args:
            client_indices: The clients, as indices in `stack`.
            sent_weights: The (models, size) weights from which the clients start.
            round_number: The round, from 1.
            proximal_mus: FedProx's μ, for all clients or for each.
            model_indices: Each client's row of `sent_weights`; by default its federation's index.
            server_variates: The (models, size) control variates of SCAFFOLD's server.

        Yields:
            Per stack, its client indices and the (clients, size) weights of their replies, in which
            local layers are 0.

        Raises:
            TrainingError: If a client's weights are not finite.
        """
        if not len(client_indices):
            return
        if model_indices is None:
            model_indices = client_indices // self.stack.client_count
        jobs = self.stack.create_jobs(client_indices, round_number)
        jobs = replace(jobs, proximal_mus=np.full(len(jobs), proximal_mus))
        is_client_level = not self.stack.federations[0].sends_counts
        is_record_level = jobs.is_clipped or bool(self.stack.federations[0].dataset_mechanisms)
        guard = PrivacyGuard(
            self._trainer, record_level=is_record_level, client_level=is_client_level
        )
        function_guard = None
        if self._function and is_client_level:
            function_guard = StateGuard([self._function.function])
        if guard.isolates_clients or self._function:
            stacks = list(np.arange(len(jobs))[:, None])
        else:
            stacks = list(map(np.array, self._trainer.group_into_stacks(jobs)))
        trainer = self._trainer
        if self._prepare_hook:
            for indices in client_indices[:, None] if guard.isolates_clients else [client_indices]:
                self._prepare_datasets(indices)
            dataset, rows = self.states.get_datasets(client_indices)
            trainer = trainer.with_dataset(dataset)
            jobs = jobs.with_rows(rows, trainer.settings.batch_size)
        pending_stacks = stacks[::-1]
        while pending_stacks:
            indices = pending_stacks.pop()
            try:
                weights = self._train_stack(
                    trainer,
                    jobs[indices],
                    client_indices[indices],
                    sent_weights,
                    server_variates,
                    model_indices[indices],
                    round_number,
                )
            except torch.OutOfMemoryError:
                midpoint = len(indices) // 2
                if not midpoint:
                    raise
                pending_stacks += [indices[midpoint:], indices[:midpoint]]
            else:
                # State must not reach the next client.
                if function_guard:
                    function_guard.require_unchanged()
                if (guard.isolates_clients or function_guard) and pending_stacks:
                    guard.require_unchanged_state()
                yield client_indices[indices], weights
        guard.require_unchanged_state()

    def exchange(
        self, requests: Mapping[ClientKey, Content], round_number: int
    ) -> dict[ClientKey, Content]:
        if not requests:
            return {}
        adapter = self.adapter
        sent_arrays = [adapter.read_weights(request) for request in requests.values()]
        variates = [
            variate
            for variate in map(adapter.read_variate, requests.values())
            if variate is not None
        ]
        trained_stacks = self.train(
            self.stack.to_indices(requests),
            self.stack.to_device(np.stack(sent_arrays)),
            round_number,
            np.array([adapter.read_proximal_mu(request) for request in requests.values()]),
            np.arange(len(requests)),
            server_variates=self.stack.to_device(np.stack(variates)) if variates else None,
        )
        replies: dict[ClientKey, Content] = {}
        for client_indices, weights in trained_stacks:
            counts = self.stack.reported_counts[client_indices].tolist()
            stack_replies = map(adapter.create_reply, weights.cpu().numpy(), counts)
            replies.update(zip(self.stack.to_keys(client_indices), stack_replies, strict=True))
        return {client_key: replies[client_key] for client_key in requests}

    def read_client_states(self, name: str, client_keys: Sequence[ClientKey]) -> Tensor:
        return self.states.read_stack(name, self.stack.to_indices(client_keys))

    def _train_stack(
        self,
        trainer: Trainer,
        jobs: JobStack,
        client_indices: IntArray,
        sent_weights: Tensor,
        server_variates: Tensor | None,
        model_indices: IntArray,
        round_number: int,
    ) -> Tensor:
        """Return the trained weights. Client state is written only on success, to allow a retry."""
        stack = self.stack
        layout = self._layout
        device_indices = stack.to_device(model_indices)
        weights = sent_weights.index_select(0, device_indices)
        states = self.states.read_stacks(client_indices)
        hooks = list(trainer.hooks)
        if server_variates is not None:
            corrections = server_variates.index_select(0, device_indices) - states[VARIATE_STATE]
            hooks.insert(0, DriftCorrection(corrections))
        if layout.has_local_layers:
            weights[:, layout.local_indices] = states[LOCAL_LAYER_STATE]
        retention = None
        if layout.has_local_layers and any(hook.overrides_hook("change_update") for hook in hooks):
            retention = _LocalLayerRetention(layout, states[LOCAL_LAYER_STATE])
            hooks.append(retention)
        trainer = trainer.with_hooks(hooks)
        if self._function:
            self._function.train(trainer, weights, jobs, states, round_number)
        else:
            trainer.train(weights, jobs, states)
        self._require_finite_weights(client_indices, weights, round_number)
        if layout.has_local_layers:
            states[LOCAL_LAYER_STATE] = (
                retention.trained_weights if retention else layout.select_local(weights)
            )
            layout.clear_local(weights)
        if server_variates is not None or not stack.federations[0].sends_counts:
            initial_weights = layout.clear_local(sent_weights.index_select(0, device_indices))
            protect_updates(weights, initial_weights, stack, client_indices, round_number, layout)
            if server_variates is not None:
                states[VARIATE_STATE] = update_client_variates(
                    corrections, initial_weights.sub_(weights), jobs.step_counts
                )
            # Last, because a share that entered the client's state would leak in later rounds.
            add_noise_shares(weights, stack, client_indices, round_number)
            layout.clear_local(weights)
        self.states.write_stacks(client_indices, states)
        return weights

    def _prepare_datasets(self, client_indices: IntArray) -> None:
        """Run the `prepare` hook for the clients that have no substitute dataset yet."""
        hook = self._prepare_hook
        new_indices = client_indices[~self.states.has_dataset(client_indices)]
        if hook is None or not len(new_indices):
            return
        trainer = self._trainer
        jobs = self.stack.create_jobs(new_indices, 1).to_jobs()
        client_weights = self._initial_weights[(new_indices // self.stack.client_count).tolist()]
        federations = self.stack.federations
        mechanisms = [
            federations[index].dataset_mechanisms.get(federations[index].member_counts[client_id])
            for index, client_id in self.stack.to_keys(new_indices)
        ]
        context = DatasetPreparationContext(trainer, jobs, client_weights, mechanisms)
        datasets = list(hook.prepare(context))
        # The datasets are stored end to end, so a wrong count would mix the clients' rows.
        name = f"{hook.hook_name}.prepare"
        if len(datasets) != len(jobs) or not all(len(dataset.features) for dataset in datasets):
            raise TrainingError(f"{name} must return one non-empty dataset per job in context.jobs")
        for features, targets in datasets:
            require_tensor(targets, (len(features), trainer.classes), f"{name}, as targets,")
        self.states.add_datasets(new_indices, datasets)

    @cached_property
    def _initial_weights(self) -> Tensor:
        return self.stack.create_initial_weights(self._trainer.model_spec)

    def _require_finite_weights(
        self, client_indices: IntArray, weights: Tensor, round_number: int
    ) -> None:
        is_finite = np.isfinite(weights.sum(dim=1).cpu().numpy())
        for federation_index, client_id in self.stack.to_keys(client_indices[~is_finite]):
            federation = self.stack.federations[federation_index]
            raise TrainingError(
                f"{federation.describe_client(client_id, round_number)} diverged to non-finite "
                f"weights with training.learning_rate="
                f"{self._trainer.settings.learning_rate}. Decrease training.learning_rate."
            )
