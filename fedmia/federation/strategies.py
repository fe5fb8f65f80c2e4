"""Settings for Flower's strategies, with Flower's argument names, and for custom strategies."""

from collections.abc import Iterator
from typing import Any, ClassVar, Self

from pydantic import Field

from fedmia.core import user_code
from fedmia.core.settings import RegisteredSettings


class Strategy(RegisteredSettings):
    """The server's aggregation strategy."""

    kinds: ClassVar[dict[str, Any]] = {}
    flower_name: ClassVar[str]
    """The class name in `flwr.serverapp.strategy`."""
    needs_each_update: ClassVar[bool] = False
    """Whether the strategy reads individual updates and not only their mean."""

    @classmethod
    def from_config(cls, raw_value: Any) -> Self:
        """Build a strategy from a name or a table. A kind with a colon is a custom strategy."""
        table = {"kind": raw_value} if isinstance(raw_value, str) else raw_value
        if isinstance(table, dict) and ":" in str(table.get("kind")):
            arguments = {key: value for key, value in table.items() if key != "kind"}
            raw_value = {"kind": "custom", "path": table["kind"], "args": arguments}
        return super().from_config(raw_value)

    @property
    def is_weighted_mean(self) -> bool:
        """Whether the next global model is the weighted mean of the clients' models."""
        return False

    def find_conflicts(self, round_size: int) -> Iterator[str]:
        """Yield an error message per setting that is invalid for `round_size` clients."""
        yield from ()


class FedAvg(Strategy):
    """The mean of the clients' models, weighted by member count (McMahan et al. 2017)."""

    kind: str = "fedavg"
    flower_name: ClassVar[str] = "FedAvg"

    @property
    def is_weighted_mean(self) -> bool:
        return True


class FedProx(FedAvg):
    """Li et al. (2020): each client adds μ/2 ‖θ − global θ‖² to its loss."""

    kind: str = "fedprox"
    flower_name: ClassVar[str] = "FedProx"
    proximal_mu: float = Field(0.1, ge=0)
    """The coefficient μ. DP-SGD does not clip the gradient of this term."""


class Scaffold(FedAvg):
    """Karimireddy et al. (2020): control variates correct each local SGD step for the client's
    drift. `training.optimizer` defaults to `sgd`."""

    kind: str = "scaffold"


class FedAvgM(Strategy):
    """FedAvg with server momentum (Hsu et al. 2019)."""

    kind: str = "fedavgm"
    flower_name: ClassVar[str] = "FedAvgM"
    server_learning_rate: float = Field(1.0, gt=0)
    """The factor on the mean update."""
    server_momentum: float = Field(0.9, ge=0, lt=1)
    """The momentum coefficient."""


class FedAdam(Strategy):
    """Adam on the server, applied to the mean update (Reddi et al. 2021)."""

    kind: str = "fedadam"
    flower_name: ClassVar[str] = "FedAdam"
    eta: float = Field(0.1, gt=0)
    """The server's learning rate."""
    beta_1: float = Field(0.9, ge=0, lt=1)
    """The decay rate of the first moment."""
    beta_2: float = Field(0.99, ge=0, lt=1)
    """The decay rate of the second moment."""
    tau: float = Field(1e-3, gt=0)
    """The constant added to the square root of the second moment."""


class FedYogi(FedAdam):
    """Yogi on the server, applied to the mean update (Reddi et al. 2021)."""

    kind: str = "fedyogi"
    flower_name: ClassVar[str] = "FedYogi"
    eta: float = Field(0.01, gt=0)
    """The server's learning rate."""


class FedMedian(Strategy):
    """The coordinate-wise median of the clients' models (Yin et al. 2018)."""

    kind: str = "fedmedian"
    flower_name: ClassVar[str] = "FedMedian"
    needs_each_update: ClassVar[bool] = True


class FedTrimmedAvg(Strategy):
    """The coordinate-wise trimmed mean of the clients' models (Yin et al. 2018)."""

    kind: str = "fedtrimmedavg"
    flower_name: ClassVar[str] = "FedTrimmedAvg"
    needs_each_update: ClassVar[bool] = True
    beta: float = Field(0.25, ge=0, lt=0.5)
    """The fraction of the clients that is trimmed at each end."""

    def find_conflicts(self, round_size: int) -> Iterator[str]:
        if self.beta and int(self.beta * round_size) == 0:
            yield (
                f"beta={self.beta:g} would trim none of the clients: it requires "
                f"beta × clients per round ≥ 1, got {round_size} clients per round"
            )


class Krum(Strategy):
    """The client model that is closest to its nearest neighbors (Blanchard et al. 2017)."""

    kind: str = "krum"
    flower_name: ClassVar[str] = "Krum"
    needs_each_update: ClassVar[bool] = True
    num_malicious_nodes: int = Field(0, ge=0)
    """The assumed number f of malicious clients. A round requires at least 2f + 3 clients."""

    def find_conflicts(self, round_size: int) -> Iterator[str]:
        min_round_size = 2 * self.num_malicious_nodes + 3
        if round_size < min_round_size:
            yield (
                f"krum with num_malicious_nodes={self.num_malicious_nodes} requires at least "
                f"{min_round_size} clients per round, got {round_size}"
            )


class Custom(Strategy):
    """A Flower `Strategy` class, or a function that returns an instance."""

    kind: str = "custom"
    needs_each_update: ClassVar[bool] = True
    path: user_code.Reference
    """`module:name` or `file.py:name`."""
    args: dict[str, Any] = Field(default_factory=dict)
    """The keyword arguments of the class or function."""
