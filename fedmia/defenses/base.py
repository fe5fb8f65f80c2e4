"""The base class of all defenses."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, ClassVar, cast, get_args

import numpy as np

from fedmia.core.settings import RegisteredSettings
from fedmia.data.table import Table
from fedmia.defenses.attack_variants import OWN_VARIANT, RAW_VARIANT, AttackVariant
from fedmia.defenses.service_context import ServiceContext
from fedmia.federation.settings import FederationSettings
from fedmia.models.mlp import ModelSpec
from fedmia.privacy.mechanism import Guarantee, Mechanism, Stage
from fedmia.tasks.base import ALL_TASKS, TaskName
from fedmia.training.hooks import Hooks
from fedmia.training.input_transform import InputTransform

if TYPE_CHECKING:
    from torch import Tensor

# The finite logit that represents a probability of 0.
_MIN_LOG_PROBABILITY = -30.0


@dataclass(frozen=True)
class PredictionContext:
    """The resources of the prediction service, which `Defense.serve` receives."""

    rng: np.random.Generator
    """The generator for all randomness in `serve`, seeded from the scenario's seed and the trial.
    `logits.new_tensor(rng.normal(size=logits.shape))` has the device and dtype of `logits`."""
    get_training_logits: Callable[[], tuple[Tensor, Tensor]]
    """Returns the final model's undefended logits on all clients' members, as (members, classes),
    and on their reserves, as (reserve rows, classes). It raises `PrivacyError` unless the defense
    sets `uses_reserve`. No DP bound applies to the `service` observer of such a defense."""
    features: Tensor = field(default=cast("Tensor", None), repr=False)
    """The (rows, features) encoded queries. Do not modify them."""
    service_state: Any = None
    """What `Defense.fit_service` returned in this trial, or None without it."""
    mechanism: Mechanism | None = None
    """The calibrated mechanism of a built-in defense with the stage "output"."""


def convert_to_logits(probabilities: Tensor) -> Tensor:
    """Return finite logits for (rows, classes) `probabilities`, which may contain zeros."""
    return probabilities.log().clamp(min=_MIN_LOG_PROBABILITY)


class Defense(RegisteredSettings, Hooks):
    """The base class of defenses. A subclass with a default for `kind` registers itself.

    Annotated attributes are settings: the keys of a `[[defenses]]` entry, validated by pydantic.
    Instances are frozen and shared by all clients and trials, so keep state in `step.round_state`
    (a dictionary, for one round) or `step.client_state` (see `initial_memory`). Override at least
    one hook; the defaults change nothing.

    Example:
        ```python
        from typing import ClassVar

        import fedmia


        class FeatureMasking(fedmia.Defense):
            kind: str = "feature_masking"
            rate: float = 0.2
            keeps_records_apart: ClassVar[bool] = True

            def change_batch(self, step):
                uniform = step.uniform(step.features.shape[2], by_record=True)
                step.features = step.features * (uniform >= self.rate)


        defenses = [{"kind": "none"}, {"kind": "feature_masking", "rate": [0.2, 0.5]}]
        ```

    The training hooks run on a stack of clients, so the first
    axis of every tensor is `models`, and a hook must treat its entries independently. Batches are
    padded: the (models, records) `step.record_mask` is 0 for padding. Use `step.uniform` and
    `step.normal` for random numbers. In call order:

    - `initial_memory(classes, rng)`: once per client. Return a float32 vector, which persists
      across rounds as a row of the (models, length) `step.client_state`.
    - `prepare(context)`: once, before the first round. Return one `SubstituteDataset` per job in
      `context.jobs`, with (rows, features) features and (rows, classes) targets to train on.
    - `begin_round(step)`: before a round's first batch.
    - `change_batch(step)`: assign `step.features`, (models, records, features), or
      `step.targets`, (models, classes, records). Return None.
    - `change_losses(step, logits, losses)`: return (models, records) losses, differentiable in
      the (models, classes, records) `logits`. `losses` is the cross-entropy of each record.
    - `change_gradient(step, gradient)`: modify the (models, size) `gradient` in place, after any
      clipping and noise. Return None.
    - `after_step(step)` and `end_round(step)`: modify the (models, trained size) weights
      `step.trained` in place. Return None.
    - `change_update(step, sent)`: modify `step.trained` in place, before any client-level DP. The
      update is `step.trained - sent`. Return None.

    Override `serve`, optionally with `fit_service`, to change predictions, `front` to add a
    trainable input transform, and `stage` with `protect` to add clipping and noise. Only the last
    yields a finite epsilon.
    """

    kinds: ClassVar[dict[str, Any]] = {}
    """The registered subclasses by `kind`. Do not override it."""
    title: ClassVar[str] = ""
    """The subject of the report's paragraph on `attack_variants`, as in "<title> has no
    guarantee". By default `kind`."""
    tasks: ClassVar[tuple[TaskName, ...]] = ("classification",)
    """The prediction tasks that the defense supports. Planning rejects any other."""
    keeps_records_apart: ClassVar[bool] = False
    """Set to True if `change_batch` and `change_losses` process each record independently. A
    defense with either hook can be combined with record-level DP only then, and training enforces
    it by passing one record at a time."""
    uses_reserve: ClassVar[bool] = False
    """Set to True to call `step.reserve` or `PredictionContext.get_training_logits`. Planning then
    requires a `game.reserve` that gives every client at least one reserve row."""
    keeps_label: ClassVar[bool] = True
    """Set to False if `serve` can change a row's argmax. While it is True, label-only attacks skip
    `serve`, and a changed label raises `TrainingError`."""
    requires_minmax_scaling: ClassVar[bool] = False
    """Set to True if the defense assumes features in [0, 1]. Planning then rejects any other
    `data.scaling`, and tuning does not try one."""

    @property
    def stage(self) -> Stage | None:
        """The stage at which the mechanism from `protect` runs, or None if there is no mechanism.

        Override it as a property, together with `protect`. "step" clips each record's gradient
        (record-level DP). "update" clips and noises each client's update, and "aggregate" clips
        the updates and noises their sum (client-level DP).
        """
        return None

    @property
    def front(self) -> InputTransform | None:
        """A trainable transform that each client applies before the shared model, or None.

        Override it as a property. The transform preserves the number of features, and its weights
        are client state: they persist across rounds and are never sent.
        """
        return None

    @property
    def attack_variants(self) -> tuple[AttackVariant, ...]:
        """The variants in which every attack that uses the model runs; empty for a single run.

        With a `front`, the default is raw records and records passed through the target client's
        transform. Override it as a property to add an attacker that estimates the transform.
        """
        return (RAW_VARIANT, OWN_VARIANT) if self.front else ()

    @property
    def couples_records(self) -> bool:
        """Whether one record can affect another's gradient, which rules out record-level DP.

        It is derived from the overridden hooks and `keeps_records_apart`. Do not override it.
        """
        mixes_batch = self.uses_batch and not self.keeps_records_apart
        return bool(self.front) or self.overrides_hook("prepare") or mixes_batch

    def protect(self, base_mechanism: Mechanism) -> Guarantee:
        """Choose the clip norm and the noise of the Gaussian mechanism at `stage`.

        Training executes the returned mechanism, so do not add the noise in a hook. The reported
        epsilon is recomputed from the mechanism and `delta`; the returned epsilon is ignored.

        Example:
            ```python
            from dataclasses import replace

            import fedmia
            from fedmia.privacy.accounting import compute_guarantee


            class NoisyUpdate(fedmia.Defense):
                kind: str = "noisy_update"

                @property
                def stage(self):
                    return "update"

                def protect(self, base_mechanism):
                    mechanism = replace(base_mechanism, clip=1.0, noise_multiplier=2.0)
                    return compute_guarantee(mechanism, 1e-5)
            ```

        Args:
            base_mechanism: Sampling rate and step count at `stage`, without clipping or noise.

        Returns:
            A guarantee whose mechanism differs from `base_mechanism` only in `clip` and
            `noise_multiplier`. By default `base_mechanism` itself, with `epsilon=math.inf`.
        """
        return Guarantee(base_mechanism, math.inf, math.inf, delta=0.0, advantage=1.0)

    def fit_service(self, context: ServiceContext) -> object:
        """Fit the state of `serve`. Called once per trial, after training and before any query.

        It reads the members, so no DP bound applies to the `service` observer of a defense that
        overrides it.

        Args:
            context: The table, the clients' rows, the final model's logits, and a function that
                trains further federations.

        Returns:
            Any object, which `serve` receives as `context.service_state`.
        """
        return None

    def serve(self, logits: Tensor, context: PredictionContext) -> Tensor:
        """Transform the final model's predictions.

        The result is what the `service` observer receives and what accuracy is measured on. The
        other observers have the weights, and are unaffected.

        Args:
            logits: The (rows, classes) logits of a batch of queries.
            context: The queries' features, the random generator, and the fitted state.

        Returns:
            Finite (rows, classes) logits on the same device, not probabilities; see
            `convert_to_logits`. Each row's argmax must be unchanged unless `keeps_label` is False.
        """
        return logits

    @classmethod
    def changes_outputs(cls) -> bool:
        """Return whether the class overrides `serve`."""
        return cls.serve is not Defense.serve

    @classmethod
    def fits_service(cls) -> bool:
        """Return whether the class overrides `fit_service`."""
        return cls.fit_service is not Defense.fit_service

    @property
    def serves_from_members(self) -> bool:
        """Whether `serve` can read the members other than through the final model's prediction.

        No DP bound then applies to the `service` observer. Do not override it.
        """
        return self.changes_outputs() and (self.uses_reserve or self.fits_service())

    def find_definition_error(self) -> str | None:
        """Return why the subclass would be partly or wholly ignored, or None if it is valid."""
        if self.stage not in (None, *get_args(Stage)):
            return f"has stage {self.stage!r}; expected one of {get_args(Stage)}"
        if self.is_user_defined and (self.stage is None) != (type(self).protect is Defense.protect):
            return "must override both stage and protect, or neither"
        if self.fits_service() and not self.changes_outputs():
            return "overrides fit_service but not serve, which would use its result"
        has_effect = self.acts_in_training or self.stage or self.front or self.changes_outputs()
        if not has_effect and not isinstance(self, NoDefense):
            return "overrides no hook, so it would train undefended; check the method names"
        return None

    def conflicts_with(self, other: Defense) -> bool:
        """Return whether the defense cannot be combined with `other` in one cell.

        Args:
            other: Another defense of the cell. Each pair is checked in both orders.

        Returns:
            By default, whether both override `prepare` or both override `initial_memory`.
        """
        return any(
            self.overrides_hook(hook_name) and other.overrides_hook(hook_name)
            for hook_name in ("prepare", "initial_memory")
        )

    def check_compatibility(self, table: Table, model_spec: ModelSpec) -> str | None:
        """Check, before training, that the defense supports the data and the model.

        Args:
            table: The encoded data, with (rows, features) `features` and `image_shape`.
            model_spec: The specification of the shared model.

        Returns:
            None if it does. Otherwise a phrase such as "requires image data", which is raised as
            an `InputError` after the defense's kind.
        """
        return None

    def find_conflicts(self, federation: FederationSettings) -> Iterator[str]:
        """Check, before training, for federation settings that would void the guarantee.

        Args:
            federation: The cell's `[federation]` section.

        Yields:
            One error message per conflict, starting with the scenario key. By default none.
        """
        yield from ()


class NoDefense(Defense):
    """Training without a defense."""

    kind: str = "none"
    tasks: ClassVar[tuple[TaskName, ...]] = ALL_TASKS
