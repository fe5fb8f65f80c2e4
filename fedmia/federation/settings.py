"""The `[federation]` section."""

from typing import Annotated, Self

from pydantic import BeforeValidator, Field, SerializeAsAny, model_validator

from fedmia.core.settings import Settings
from fedmia.core.user_code import Reference
from fedmia.federation.strategies import Custom, Strategy
from fedmia.game.settings import PartitionKind
from fedmia.privacy.mechanism import Mechanism, compute_sampling_rate, count_steps_per_epoch


class FederationSettings(Settings):
    """The clients, the rounds and the aggregation strategy."""

    clients: int | None = Field(None, ge=1, le=100_000)
    """The number of clients. By default 4, or one per member group under the `group` partition."""
    partition: PartitionKind = "iid"
    """How the rows of the member groups are assigned to clients."""
    alpha: float = Field(0.5, ge=1e-6, le=1e9)
    """The Dirichlet concentration. Lower values increase the label skew between clients."""
    rounds: int = Field(20, ge=1, le=20_000)
    """The number of rounds of local training and aggregation."""
    clients_per_round: int | None = Field(None, ge=1)
    """The number of clients sampled per round; by default all. Under central DP it is the
    expected number."""
    local_epochs: int | None = Field(None, ge=1)
    """The number of epochs per client and round. An epoch is max(1, ⌊members / batch⌋) steps."""
    local_steps: int | None = Field(
        default_factory=lambda values: None if values.get("local_epochs") else 10, ge=1
    )
    """The number of optimizer steps per client and round; 10 unless `local_epochs` is set."""
    strategy: Annotated[SerializeAsAny[Strategy], BeforeValidator(Strategy.from_config)] = (
        Strategy.from_config("fedavg")
    )
    """A name, a table like `{ kind = "fedprox", proximal_mu = 1 }`, or the path of a custom
    strategy. By default `fedavg`."""
    mods: tuple[Reference, ...] = ()
    """Flower client mods, outermost first."""
    secure_aggregation: bool = False
    """Whether the server sees only the sum of a round's updates."""
    train: Reference | None = None
    """Your own local training function, such as `train(net, trainloader, epochs, lr, device)`, as
    `module:name` or `file.py:name`. It earns no ε; client-level DP applies around it."""
    local_layers: tuple[Annotated[str, Field(min_length=1)], ...] = ()
    """The layers that each client keeps and never sends: `"head"` for the output layer (FedPer),
    `"norm"` for the normalization layers (FedBN), or names of layers or parameters, with `*` as a
    wildcard."""
    fine_tune_epochs: int = Field(0, ge=0, le=10_000)
    """The number of epochs for which each client trains its copy of the final model, without DP."""

    @model_validator(mode="after")
    def _validate_local_duration(self) -> Self:
        if (self.local_epochs is None) == (self.local_steps is None):
            raise ValueError(
                f"set either local_steps or local_epochs, not both or neither; got "
                f"local_steps={self.local_steps} and local_epochs={self.local_epochs}"
            )
        return self

    @property
    def runs_user_code(self) -> bool:
        """Whether there is a custom strategy or any mod."""
        return bool(self.mods) or isinstance(self.strategy, Custom)

    @property
    def is_personalized(self) -> bool:
        """Whether each client ends with a model of its own."""
        return bool(self.local_layers or self.fine_tune_epochs)

    @property
    def round_size(self) -> int:
        """The number of clients per round, or its expected value under central DP."""
        return self.clients_per_round or self.clients or 0

    def create_base_mechanism(self, member_count: int, batch_size: int) -> Mechanism:
        """Return a client's local training mechanism, without clipping or noise.

        The mechanism counts every round, whether or not the client is sampled.
        """
        step_count = self.local_steps or (
            (self.local_epochs or 1) * count_steps_per_epoch(member_count, batch_size)
        )
        rate = compute_sampling_rate(member_count, batch_size)
        return Mechanism(sampling_rate=rate, steps_per_round=step_count, rounds=self.rounds)

    def create_release_mechanism(self, *, sampled: bool) -> Mechanism:
        """Return the client-level mechanism of one release per round, without clipping or noise.

        Args:
            sampled: Whether the aggregate is released, so that client sampling is secret and
                amplifies privacy. Otherwise each client's update is released.
        """
        rate = self.round_size / (self.clients or 1) if sampled else 1.0
        return Mechanism(
            stage="aggregate" if sampled else "update",
            sampling_rate=rate,
            steps_per_round=1,
            rounds=self.rounds,
        )
