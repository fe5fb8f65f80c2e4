"""The input of one client's round of local training."""

from dataclasses import dataclass

from fedmia.core.arrays import IntArray
from fedmia.privacy.mechanism import Mechanism
from fedmia.training.canaries import Canaries


@dataclass(frozen=True)
class LocalTrainingJob:
    """One round of local training for one client.

    Attributes:
        rows: The table row indices to train on.
        mechanism: The sampling rate, step count, and any record-level clip and noise.
        batch_seed: The seed of the batch sampler.
        noise_seed: The seed of the DP noise and of the hooks' random numbers.
        proximal_mu: FedProx's coefficient on the distance from the round's initial weights.
        canaries: The gradient canaries of an audit.
        canary_rows: The number of entries of `rows` that an audit added.
        reserve: The table row indices that a defense may use, and that are never attacked.
    """

    rows: IntArray
    mechanism: Mechanism
    batch_seed: int
    noise_seed: int
    proximal_mu: float = 0.0
    canaries: Canaries | None = None
    canary_rows: int = 0
    reserve: IntArray | tuple[()] = ()

    @property
    def expected_batch_size(self) -> float:
        """The divisor of the gradient sum. It excludes canary rows, which must not change it."""
        return self.mechanism.sampling_rate * (len(self.rows) - self.canary_rows)
