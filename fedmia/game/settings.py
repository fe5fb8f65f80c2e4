"""The `[subpopulations]` and `[game]` sections, and the partition of rows among clients."""

from dataclasses import dataclass
from itertools import pairwise
from typing import Any, Literal, Self

from pydantic import Field, field_validator, model_validator

from fedmia.core.errors import format_suggestion
from fedmia.core.group_weights import check_group_weights
from fedmia.core.settings import Settings
from fedmia.game.split_registry import list_split_kinds

PartitionKind = Literal["iid", "group", "dirichlet"]


class SubpopulationSettings(Settings):
    """How rows are assigned to subpopulations (groups)."""

    kind: str | None = None
    """One of `column`, `kmeans`, `random`, or a kind added with `register_split`. By default
    `column` if there is a group column, and otherwise `kmeans`."""
    column: str | None = None
    """The column that defines the groups. It is never a feature, whatever the kind."""
    values: tuple[str, ...] = ()
    """Defines two groups: `selected`, whose rows have one of these values, and `rest`."""
    cuts: tuple[float, ...] = ()
    """The bin edges for a numeric column: `[40, 65]` defines `below 40`, `40 to 65` and
    `from 65`."""
    min_rows: int | None = Field(None, ge=1)
    """Excludes the column's groups that have fewer rows. By default 1, or the built-in dataset's
    minimum."""
    groups: int = Field(2, ge=1, le=10_000)
    """The number of groups for every kind except `column`. They are named `0`, `1`, …, and k-means
    groups are ordered by decreasing size."""
    pairing: Literal["opposed", "aligned", "joint"] = "opposed"
    """Whether a k-means group joins clusters of different classes that are far apart (`opposed`)
    or close (`aligned`). `joint` clusters features and label together, so most groups contain one
    class."""

    @field_validator("kind")
    @classmethod
    def _validate_kind(cls, kind: str | None) -> str | None:
        known_kinds = list_split_kinds()
        if kind is not None and kind not in known_kinds:
            raise ValueError(f"unknown kind '{kind}'; {format_suggestion(kind, known_kinds)}")
        return kind

    @model_validator(mode="after")
    def _validate_consistency(self) -> Self:
        if self.values and self.cuts:
            raise ValueError("set values or cuts, not both")
        if any(low >= high for low, high in pairwise(self.cuts)):
            raise ValueError(f"cuts must be strictly increasing, got {list(self.cuts)}")
        return self


class GameSettings(Settings):
    """How members and non-members are sampled in each trial."""

    kind: Literal["mixture", "iid", "biased", "shifted"] = "mixture"
    member_groups: int | tuple[str, ...] = 1
    """The groups that members come from: a list of names, or a number of groups to sample in each
    trial. With `shift`, the groups towards which the members are shifted."""
    members: int | None = Field(None, ge=1)
    """The total number of members over all clients."""
    member_share: float | None = Field(
        default_factory=lambda values: None if values.get("members") else 0.5, gt=0, le=1
    )
    """The fraction of each client's pool that become members; 0.5 unless `members` is set."""
    reserve: float = Field(0.0, ge=0, lt=1)
    """The fraction of each pool that is neither trained on nor attacked."""
    bias: float | None = Field(None, ge=0, le=1)
    """In the biased game, the fraction of the members that come from the first group. If it is
    set, the iid game is the biased game's control."""
    shift: float | None = Field(None, ge=0, le=1)
    """In the shifted game, the total variation distance between the members' and the non-members'
    weights over the groups: 0 is IID, and 1 is disjoint groups. If it or the weights are set and
    `bias` is not, the iid game is the shifted game's control."""
    member_weights: dict[str, float] | None = None
    """Instead of `shift`, the members' share in each group, such as `{ a = 0.8, b = 0.2 }`. The
    shares sum to 1, and a group that is not named has 0."""
    non_member_weights: dict[str, float] | None = None
    """The non-members' share in each group. Required with `member_weights`."""

    def __hash__(self) -> int:
        return hash(
            tuple(
                frozenset(value.items()) if isinstance(value, dict) else value for _, value in self
            )
        )

    @field_validator("member_weights", "non_member_weights")
    @classmethod
    def _validate_weights(cls, weights: dict[str, float] | None) -> dict[str, float] | None:
        if weights is not None:
            check_group_weights(weights)
        return weights

    @field_validator("member_groups", mode="before")
    @classmethod
    def _parse_member_groups(cls, raw_value: Any) -> int | tuple[str, ...]:
        if type(raw_value) is int and raw_value >= 1:
            return raw_value
        names = [raw_value] if isinstance(raw_value, str) else raw_value
        if not isinstance(names, list | tuple) or not names:
            raise ValueError(f"must be a list of names or a positive integer, got {raw_value!r}")
        return tuple(str(name) for name in names)

    @model_validator(mode="after")
    def _validate_consistency(self) -> Self:
        if (self.members is None) == (self.member_share is None):
            raise ValueError("set members or member_share, not both")
        if self.kind == "biased" and self.bias is None:
            raise ValueError(
                "the biased game needs bias, the fraction of the members from the first group"
            )
        if (self.member_weights is None) != (self.non_member_weights is None):
            raise ValueError("set both member_weights and non_member_weights, or neither")
        if self.shift is not None and self.member_weights is not None:
            raise ValueError("set shift or member_weights and non_member_weights, not both")
        if self.kind == "shifted" and self.shift is None and self.member_weights is None:
            raise ValueError(
                "the shifted game needs shift, or member_weights and non_member_weights"
            )
        if self.kind in ("biased", "shifted") and self.reserve:
            raise ValueError(
                f"reserve must be 0 in the {self.kind} game, which has no pools, got "
                f"{self.reserve:g}"
            )
        return self

    @property
    def source_kind(self) -> str:
        """The game that is sampled: `kind`, or the game whose control the iid game is."""
        if self.kind != "iid":
            return self.kind
        if self.bias is not None:
            return "biased"
        return "mixture" if self.shift is None and self.member_weights is None else "shifted"

    @property
    def has_random_member_groups(self) -> bool:
        """Whether `member_groups` is a count to sample, rather than a list of names."""
        return isinstance(self.member_groups, int)

    @property
    def member_group_count(self) -> int:
        """The number of groups that members come from."""
        groups = self.member_groups
        return groups if isinstance(groups, int) else len(groups)


@dataclass(frozen=True)
class Partition:
    """How the member groups' rows are divided among the clients."""

    kind: PartitionKind
    clients: int
    """The number of clients."""
    alpha: float = 0.5
    """The concentration parameter of the `dirichlet` partition."""
