"""An optimized Opacus client: the module is wrapped once, and there is no data loader."""

import warnings
from itertools import pairwise
from pathlib import Path

import numpy as np
import torch
from opacus.grad_sample import GradSampleModule, GradSampleModuleFastGradientClipping
from opacus.optimizers import DPOptimizer, DPOptimizerFastGradientClipping
from opacus.utils.fast_gradient_clipping_utils import DPLossFastGradientClipping
from torch import Tensor, nn

from benchmarks.workloads import CLIP, NOISE_MULTIPLIER, Workload


def list_modes(workload: Workload) -> tuple[str, ...]:
    """Return the clipping modes to time. Under central DP a client does not use Opacus."""
    return ("pytorch",) if workload.defense == "central_dp" else ("default", "ghost")


warnings.filterwarnings("ignore", "Full backward hook is firing")


def _create_network(workload: Workload, record: Tensor, class_count: int) -> nn.Module:
    network = nn.Sequential()
    for widths in pairwise((record.shape[1], *workload.channels)):
        network.extend([nn.Conv2d(*widths, 3, padding=1), nn.MaxPool2d(2), nn.ReLU()])
    if workload.channels:
        network.append(nn.Flatten())
    for widths in pairwise((network(record).shape[1], *workload.hidden, class_count)):
        network.extend([nn.Linear(*widths), nn.ReLU()])
    return network[:-1]


class OpacusClient:
    """Trains any client of a workload, reusing one network and optimizer."""

    def __init__(
        self, workload: Workload, arrays_path: Path, mode: str, device: str = "cpu"
    ) -> None:
        torch.set_num_threads(1)
        with np.load(arrays_path) as table:
            self._features = torch.tensor(table["features"], device=device)
            self._labels = torch.tensor(table["labels"], device=device)
        order = torch.randperm(len(self._labels), generator=torch.Generator().manual_seed(0))
        self._members = (
            order[: workload.clients * workload.rows_per_client]
            .view(workload.clients, -1)
            .to(device)
        )
        self._workload = workload
        class_count = int(self._labels.max()) + 1
        self.network = _create_network(workload, self._features[:1].cpu(), class_count).to(device)
        optimizer_class = torch.optim.Adam if workload.optimizer == "adam" else torch.optim.SGD
        self._base_optimizer = optimizer_class(
            self.network.parameters(), lr=workload.learning_rate, fused=True
        )
        privacy_options = {
            "noise_multiplier": NOISE_MULTIPLIER,
            "max_grad_norm": CLIP,
            "expected_batch_size": workload.batch_size,
        }
        self._loss = nn.CrossEntropyLoss()
        if mode == "pytorch":
            self._module = self.network
            self._optimizer = self._base_optimizer
        elif mode == "ghost":
            self._module = GradSampleModuleFastGradientClipping(self.network, max_grad_norm=CLIP)
            self._optimizer = DPOptimizerFastGradientClipping(
                self._base_optimizer, **privacy_options
            )
            self._loss = DPLossFastGradientClipping(self._module, self._optimizer, self._loss)
        else:
            self._module = GradSampleModule(self.network)
            self._optimizer = DPOptimizer(self._base_optimizer, **privacy_options)

    def get_weights(self) -> Tensor:
        """Return the network's parameters as one vector."""
        return nn.utils.parameters_to_vector(self.network.parameters()).detach()

    def train_locally(self, client_id: int, weights: Tensor, steps: int) -> Tensor:
        """Train `client_id` for `steps` steps from `weights`, and return the new weights."""
        nn.utils.vector_to_parameters(weights.clone(), self.network.parameters())
        self._base_optimizer.state.clear()
        members = self._members[client_id]
        sampling_rate = self._workload.batch_size / self._workload.rows_per_client
        for _ in range(steps):
            batch = members[torch.rand(len(members), device=members.device) < sampling_rate]
            self._optimizer.zero_grad(set_to_none=True)
            self._loss(self._module(self._features[batch]), self._labels[batch]).backward()
            self._optimizer.step()
        if members.is_cuda:  # CUDA is asynchronous, so the timing must wait for the kernels.
            torch.cuda.synchronize()
        return self.get_weights()

    def compute_accuracy(self, weights: Tensor) -> float:
        """Return the accuracy of `weights` on the members, which verifies that training works."""
        nn.utils.vector_to_parameters(weights.clone(), self.network.parameters())
        members = self._members.flatten()
        with torch.no_grad():
            predicted = self.network(self._features[members]).argmax(dim=1)
        return float((predicted == self._labels[members]).float().mean())
