"""Runs `federation.train`, a user's local training function, in place of fedmia's own steps."""

import inspect
import warnings
from collections.abc import Mapping, Sequence
from copy import deepcopy
from functools import lru_cache
from itertools import pairwise
from typing import Any, cast

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader, RandomSampler, TensorDataset

from fedmia.core import user_code
from fedmia.core.errors import TrainingError, format_list
from fedmia.core.randomness import seed_python_rngs
from fedmia.models.mlp import MlpSpec, ModelSpec
from fedmia.models.torch_module import TorchModuleSpec, get_tensors
from fedmia.training.device import fork_rng
from fedmia.training.job_stack import JobStack
from fedmia.training.step import Step
from fedmia.training.trainer import MEMORY_STATE, Trainer
from fedmia.training.user_signature import match_parameters

_BATCH_INDICES = {
    **dict.fromkeys(("img", "image", "x", "features", "input", "inputs"), 0),
    **dict.fromkeys(("label", "labels", "y", "target", "targets"), 1),
}


class _Batch(tuple[Tensor, ...]):
    """The features and the labels. It also has the keys of the batches in Flower's examples."""

    __slots__ = ()

    def __getitem__(self, key: Any) -> Any:
        if isinstance(key, str) and key not in _BATCH_INDICES:
            raise KeyError(f"{key}; a batch has the keys {format_list(_BATCH_INDICES)}")
        return super().__getitem__(_BATCH_INDICES[key] if isinstance(key, str) else key)


class TrainingFunction:
    """Calls the function once per client and round, on a new module and a new data loader.

    Args:
        reference: The value of `federation.train`.
        epochs: `federation.local_epochs`. If `None`, one epoch has the job's number of steps.

    Attributes:
        function: The user's function.
    """

    def __init__(self, reference: str, epochs: int | None) -> None:
        self.function = user_code.load(reference)
        self._parameters = match_parameters(self.function)
        self._signature = inspect.signature(self.function)
        self._epochs = epochs

    def train(
        self,
        trainer: Trainer,
        weights: Tensor,
        jobs: JobStack,
        client_states: Mapping[str, Tensor],
        round_number: int,
    ) -> None:
        """Train the (1, size) `weights` of one client in place, between the hooks on whole rounds.

        Raises:
            TrainingError: If the function raises, or changes what is not federated.
        """
        if jobs.is_clipped:
            raise TrainingError("federation.train would bypass the clipping of record-level DP")
        sent_weights = weights.clone()
        step = Step(trainer, jobs, weights, client_states.get(MEMORY_STATE))
        with torch.no_grad():
            step.run_hooks("begin_round")
        template = _build_template(trainer.model_spec, trainer.device)
        module = deepcopy(template)
        _load_weights(module, weights[0], trainer.model_spec)
        rates = jobs.learning_rates
        values = {
            "module": module,
            "loader": self._create_loader(trainer, jobs),
            "epochs": self._epochs or 1,
            "learning_rate": trainer.settings.learning_rate if rates is None else float(rates[0]),
            "device": trainer.device,
            "proximal_mu": float(jobs.proximal_mus[0]),
            "round_number": round_number,
        }
        self._call_function(values, int(jobs.noise_seeds[0]), trainer.device)
        with torch.no_grad():
            weights[0] = _read_weights(module.to(trainer.device), template, trainer.model_spec)
            step.end_round(sent_weights)

    def _create_loader(self, trainer: Trainer, jobs: JobStack) -> DataLoader[Any]:
        rows = jobs.rows
        row_count = int(rows.counts[0])
        row_indices = rows.pool.narrow(0, int(rows.offsets[0]), row_count)
        features = trainer.features[row_indices]
        if isinstance(trainer.model_spec, TorchModuleSpec):
            features = features.view(row_count, *trainer.model_spec.input_shape)
        dataset = TensorDataset(features, trainer.labels[row_indices])
        batch_size = min(trainer.settings.batch_size, row_count)
        sample_count = row_count if self._epochs else int(jobs.step_counts[0]) * batch_size
        generator = torch.Generator().manual_seed(int(jobs.batch_seeds[0]))
        sampler = RandomSampler(dataset, num_samples=sample_count, generator=generator)
        return DataLoader(dataset, batch_size, sampler=sampler, collate_fn=_collate_records)

    def _call_function(self, values: Mapping[str, object], seed: int, device: torch.device) -> None:
        arguments = self._signature.bind_partial()
        arguments.arguments.update({name: values[key] for name, key in self._parameters.items()})
        arguments.apply_defaults()
        rng = np.random.default_rng([seed, 3])
        with (
            fork_rng(device),
            seed_python_rngs(rng),
            torch.enable_grad(),
            warnings.catch_warnings(),
        ):
            # A loss that broadcasts (records, 1) outputs against (records,) targets is wrong.
            warnings.filterwarnings("error", "Using a target size")
            torch_seed = int(rng.integers(2**32))
            torch.default_generator.manual_seed(torch_seed)
            if device.type == "cuda":
                with torch.cuda.device(device):
                    torch.cuda.manual_seed(torch_seed)
            try:
                self.function(*arguments.args, **arguments.kwargs)
            except torch.OutOfMemoryError:
                raise
            except Exception as error:  # The user's code may raise anything.
                raise TrainingError(
                    f"federation.train raised {user_code.describe_exception(error)}"
                ) from None


def _collate_records(records: Sequence[tuple[Tensor, ...]]) -> _Batch:
    return _Batch(torch.stack(column) for column in zip(*records, strict=True))


@lru_cache(maxsize=4)
def _build_template(model_spec: ModelSpec, device: torch.device) -> nn.Module:
    if isinstance(model_spec, TorchModuleSpec):
        return model_spec.build_module().to(device).train()
    layers: list[nn.Module] = []
    with fork_rng(device):
        for sizes in pairwise(cast(MlpSpec, model_spec).widths):
            layers += [nn.Linear(*sizes, device=device), nn.ReLU()]
    return nn.Sequential(*layers[:-1])


def _load_weights(module: nn.Module, weights: Tensor, model_spec: ModelSpec) -> None:
    tensors = get_tensors(module)
    targets = [tensors[name].detach() for name in model_spec.shapes]
    chunks = torch.split(weights, [target.numel() for target in targets])
    for target, chunk in zip(targets, chunks, strict=True):
        target.copy_(chunk.view_as(target))


def _read_weights(module: nn.Module, template: nn.Module, model_spec: ModelSpec) -> Tensor:
    """Return the federated weights, and verify that no other parameter has been trained."""
    shapes = model_spec.shapes
    tensors = get_tensors(module)
    frozen = {name: item for name, item in template.named_parameters() if name not in shapes}
    changed_names = [
        *(name for name in shapes if name not in tensors or tensors[name].shape != shapes[name]),
        *(
            name
            for name, parameter in module.named_parameters()
            if name not in shapes and not (name in frozen and parameter.equal(frozen[name]))
        ),
    ]
    if changed_names:
        raise TrainingError(
            f"federation.train added, removed, reshaped or unfroze {format_list(changed_names)}. "
            f"It may change only the values of the model's trainable parameters."
        )
    return torch.cat([tensors[name].flatten().float() for name in shapes])
