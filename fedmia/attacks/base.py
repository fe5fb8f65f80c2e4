"""The `Attack` base class, and the `History` of previous trials from which an attack may learn."""

from collections import deque
from collections.abc import Hashable
from copy import copy
from dataclasses import dataclass
from typing import Any, ClassVar, Literal, Self

from pydantic import model_validator

from fedmia.core.arrays import FloatArray, IntArray
from fedmia.core.settings import RegisteredSettings
from fedmia.data.table import Table
from fedmia.federation.settings import FederationSettings
from fedmia.game.split import MembershipSplit
from fedmia.metrics.trial import ThresholdRule
from fedmia.models.mlp import ModelSpec
from fedmia.privacy.observers import Observer
from fedmia.tasks.base import TaskName

Access = Literal["outputs", "labels", "queries", "weights", "network"]


@dataclass(frozen=True)
class PreviousTrial:
    """A scored trial with its membership, which an attack can use as a shadow model."""

    statistics: FloatArray
    """(records,) or (records, k) float32 statistics that `Attack.decide` received in that trial."""
    draw: MembershipSplit
    """That trial's membership split, with one entry per scored record.

    `draw.roles` is a (records,) array of `fedmia.extension.Role`: 0 for a member, 1 for a held-out
    record, 2 for an outsider, 3 for a reserve record and 4 for an unused one. `draw.roles == 0` is
    therefore the member mask. `draw.clients` has each record's client ID, or −1 if it has none.
    """


class History:
    """The table and the previous trials, as passed to `Attack.decide`.

    There is one instance per attack and cell. The attack scores the same records, in the same
    order, in every trial. `records` in a shape is their number.

    Attributes:
        table: The whole dataset. `table.features` is (table rows, features) float32 and
            `table.labels` is (table rows,) class indices.
        row_indices: (records,) table row indices of the scored records, whose features are
            `table.features[row_indices]`.
        labels: (records,) class indices of the scored records.
        subjects: (table rows,) subject IDs, or `None` if every subject has one row.
        seed: The scenario's seed, from which the attack should derive any random numbers.
        trials: A deque of the most recent `PreviousTrial`s, oldest first, including warm-up trials.
            Its maximum length is the scenario's `history`. It is empty in the first trial, and
            always empty unless the attack sets `uses_history`.
        trial_count: The number of trials added to `trials`, including those evicted since.
        attack_state: A dictionary in which the attack can store values from trial to trial, such as
            a fitted classifier. The attack object itself is immutable.
        shared: A cache that is shared with other attacks and with all cells that have the same
            membership splits. Store only values that do not depend on a trained model, under a key
            that includes the attack's `kind`.
    """

    def __init__(
        self,
        table: Table,
        row_indices: IntArray,
        seed: int,
        max_length: int,
        shared: dict[Hashable, Any],
        subjects: IntArray | None = None,
    ) -> None:
        self.table = table
        self.row_indices = row_indices
        self.labels = table.labels[row_indices]
        self.subjects = subjects
        self.seed = seed
        self.trials: deque[PreviousTrial] = deque(maxlen=max_length)
        self.trial_count = 0
        self.attack_state: dict[str, Any] = {}
        self.shared = shared

    def add(self, trial: PreviousTrial) -> None:
        """Append `trial`. fedmia calls this after `Attack.decide`; an attack must not."""
        self.trials.append(trial)
        self.trial_count += 1

    def select_column(self, index: int) -> "History":
        """Return a copy with one column of the statistics, to pass to another attack's `decide`.

        Args:
            index: The column of each trial's (records, k) statistics.
        """
        history = copy(self)
        history.trials = deque(
            (PreviousTrial(trial.statistics[:, index], trial.draw) for trial in self.trials),
            self.trials.maxlen,
        )
        history.attack_state = self.attack_state.setdefault(f"column_{index}", {})
        return history


class Attack(RegisteredSettings):
    """The base class of membership inference attacks.

    An attack gives every record a score in two steps. `observe` computes statistics from one
    trial's final model, and `decide` converts them to scores, optionally using previous trials.
    Neither step receives the membership of the trial that it scores. fedmia then applies the
    threshold and computes the metrics. To attack the training rounds, subclass `RoundAttack`.

    A subclass is a frozen pydantic model. Defining it with a unique default for `kind` registers
    it under that name. Its other fields are options that a scenario can set. Override the class
    variables with a `ClassVar` annotation. `records` in a shape is the number of scored rows.

    Example:
        ```python
        from typing import ClassVar

        import numpy as np

        import fedmia


        class MarginExcess(fedmia.Attack):
            kind: str = "margin_excess"
            quantile: float = 0.5
            uses_history: ClassVar[bool] = True
            warmup: ClassVar[int] = 4

            def observe(self, view):
                return view.label_margins

            def decide(self, statistics, history):
                if not history.trials:
                    return statistics
                previous = [trial.statistics for trial in history.trials]
                return statistics - np.quantile(previous, self.quantile, axis=0)


        attacks = [{"kind": "margin_excess", "quantile": 0.25}]
        results = fedmia.run(fedmia.Scenario(data={"name": "digits"}, attacks=attacks, trials=3))
        ```
    """

    kinds: ClassVar[dict[str, Any]] = {}
    """The registry of attack classes by `kind`. Do not override it."""
    tasks: ClassVar[tuple[TaskName, ...]] = ("classification",)
    """The prediction tasks that the attack supports."""
    threshold: ClassVar[ThresholdRule] = "learned"
    """How scores become membership predictions.

    "learned" uses the threshold with the highest advantage on previous trials, "learned_per_class"
    learns one per class and "learned_per_group" one per subpopulation. "above_zero" predicts a
    member where the score is greater than 0.
    """
    uses_model: ClassVar[bool] = True
    """Whether the scores depend on the trained model. False only for a blind baseline."""
    uses_history: ClassVar[bool] = False
    """Whether `decide` reads `history.trials`, which otherwise stays empty."""
    requires_training_loss: ClassVar[bool] = False
    """Whether `observe` receives an `InformedView`. Use it only with `access = "outputs"`.

    The mean training loss is private, so no DP bound applies to such an attack.
    """
    observers: ClassVar[tuple[Observer, ...]] = ("service", "model", "participant", "server")
    """The permitted values of `observer`."""
    uses_candidate_subset: ClassVar[bool] = False
    """Whether to score at most the scenario's `candidates` rows instead of the whole table.

    Set it if the attack is expensive per record. The subset is the same in every trial.
    """
    access: ClassVar[Access] = "outputs"
    """The view that `observe` receives.

    "outputs" selects a `ModelView`, "labels" a `LabelView`, "queries" a `QueryView`, "weights" a
    `WeightsView` and "network" a `NetworkView`. The observer "service" cannot use the last two.
    """
    active: ClassVar[bool] = False
    """Whether the attack alters training. It must then override `RoundAttack.run_protocol`."""
    warmup: ClassVar[int] = 1
    """The number of previous trials that the attack needs before its results are counted.

    The scenario's `warmup` defaults to the maximum over its attacks. `decide` also runs on the
    warm-up trials, so it must handle a shorter or empty history.
    """
    min_clients: ClassVar[int] = 1
    """The number of clients per round below which the attack has no signal.

    A study warns if a trial has fewer non-empty clients. To reject such settings, override
    `check_federation`.
    """

    observer: Observer = "model"
    """Who runs the attack. "service" has the outputs after any output defenses, "model" has the
    final weights, "participant" is client 0, and "server" receives the clients' updates."""
    per_class: bool = False
    """Whether each class gets its own threshold (Song and Mittal 2021). It is true by default for
    `modified_entropy`, and is rejected for an attack with a fixed or per-group threshold."""

    @model_validator(mode="before")
    @classmethod
    def _set_per_class_default(cls, values: Any) -> Any:
        if cls.threshold == "learned_per_class" and isinstance(values, dict):
            return {"per_class": True, **values}
        return values

    @model_validator(mode="after")
    def _validate_options(self) -> Self:
        if self.observer not in self.observers:
            raise ValueError(
                f"{self.kind} needs the observer {' or '.join(self.observers)}, got "
                f"observer='{self.observer}'. Write "
                f'{{ kind = "{self.kind}", observer = "{self.observers[-1]}" }}'
            )
        if self.observer == "service" and self.access in ("weights", "network"):
            raise ValueError(
                f"{self.kind} has access='{self.access}', but observer='service' has no weights"
            )
        if self.per_class and self.threshold_rule != "learned_per_class":
            raise ValueError(
                f"per_class=true requires a learned threshold, but {self.kind} has the threshold "
                f"rule '{self.threshold}'"
            )
        if self.active != self.has_protocol:
            raise ValueError(
                f"{self.kind} must both set `active` and override RoundAttack.run_protocol, or "
                f"do neither; got active={self.active}"
            )
        return self

    @property
    def threshold_rule(self) -> ThresholdRule:
        """`threshold`, after the option `per_class`. Do not override this."""
        if self.threshold in ("learned", "learned_per_class"):
            return "learned_per_class" if self.per_class else "learned"
        return self.threshold

    @property
    def has_protocol(self) -> bool:
        """Whether the class overrides `RoundAttack.run_protocol`. Do not override this."""
        return False

    @property
    def input_kind(self) -> str:
        """The summary's `attack_input` column: "training_loss", "model" or "none"."""
        if self.requires_training_loss:
            return "training_loss"
        return "model" if self.uses_model else "none"

    @property
    def is_client_specific(self) -> bool:
        """Whether a record's score depends on its target client (see `Evidence`).

        True for a `RoundAttack` by the server. Such scores are never thresholded at a quantile,
        which could leak membership through the other records' target clients.
        """
        return False

    def uses_scores_of(self, other: "Attack") -> bool:
        """Return whether the scores of `other` are an input of this attack. By default, False.

        Args:
            other: An attack of the same study. Only those listed before this one can be inputs.

        Returns:
            If True for k > 0 attacks, `decide` receives their (records, k) scores as `statistics`,
            and the result of `observe` is ignored.
        """
        return False

    def check_federation(self, federation: FederationSettings) -> str | None:
        """Check before training whether the attack can run on a cell.

        Args:
            federation: The cell's `[federation]` settings.

        Returns:
            `None` if it can, or else the reason. The attack is then omitted from that cell with a
            warning. If it can run on no cell, the study raises an `InputError`.
        """
        if self.observer == "participant" and federation.clients == 1:
            return "a participant needs another client to attack, got federation.clients=1"
        return None

    def check_compatibility(
        self, table: Table, model_spec: ModelSpec, group_count: int
    ) -> str | None:
        """Check before training whether the attack supports the data and the model.

        Args:
            table: The encoded dataset.
            model_spec: The architecture.
            group_count: The number of subpopulations.

        Returns:
            `None` if it does, or else a phrase such as "requires image data", which follows the
            attack's `kind` in the study's `InputError`.
        """
        return None

    def find_unused_settings(self, condition: str, *names: str) -> str | None:
        """Return a result for `check_compatibility` that rejects settings without an effect.

        Args:
            condition: When the settings have no effect, such as "on images".
            names: The settings. One that has its default value is accepted.
        """
        fields = type(self).model_fields
        changed_names = [name for name in names if getattr(self, name) != fields[name].default]
        return f"does not use {' or '.join(changed_names)} {condition}" if changed_names else None

    def select_implementation(self) -> "Attack":
        """Return the attack that runs for these settings. By default, this one.

        Override it if the attack reads the final model for some observers and the rounds for
        others, and return a `RoundAttack` for the latter.
        """
        return self

    def observe(self, view: Any) -> FloatArray:
        """Compute per-record statistics from one trial's final model. Subclasses override this.

        It runs in any worker process and in any trial order, so it must not store state.

        Args:
            view: A `ModelView`, or the view that `access` or `requires_training_loss` selects.
                Other attacks share it, so do not modify it.

        Returns:
            A (records,) NumPy array, or (records, k) if `decide` is overridden to reduce it. With
            the default `decide` these are the scores, so higher must mean "member".
        """
        raise NotImplementedError

    def decide(self, statistics: FloatArray, history: History) -> FloatArray:
        """Convert one trial's statistics to membership scores. By default, return them unchanged.

        It runs once per trial, in trial order, starting with the warm-up trials.

        Args:
            statistics: The result of `observe`, as float32. For a `RoundAttack`, the (records,)
                result of its accumulator. Other attacks may share it, so do not modify it.
            history: The table and the previous trials. `history.trials` is empty at first.

        Returns:
            (records,) finite scores, where higher means "member". Any other shape, a non-finite
            value or an exception fails the cell.
        """
        return statistics
