"""The defenses of one cell."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import permutations

from fedmia.core.user_code import is_user_class
from fedmia.defenses.attack_variants import NO_VARIANT, AttackVariant
from fedmia.defenses.base import Defense, NoDefense
from fedmia.defenses.gaussian import DpDefense
from fedmia.federation.settings import FederationSettings
from fedmia.privacy.mechanism import ROUND_STAGES, Stage, Unit, get_unit
from fedmia.training.input_transform import InputTransform


@dataclass(frozen=True)
class CompositeDefense:
    """The defenses that one cell applies together.

    Raises:
        ValueError: If two of the defenses cannot be combined.
    """

    defenses: tuple[Defense, ...]
    """The defenses, in the order in which their hooks run."""

    def __post_init__(self) -> None:
        kinds = [defense.kind for defense in self.defenses]
        if len(set(kinds)) < len(kinds) or ("none" in kinds and len(kinds) > 1):
            raise ValueError(
                f"cannot combine {' with '.join(kinds)}; a kind may occur only once, and none "
                f"only alone"
            )
        coupling_kinds = [defense.kind for defense in self.defenses if defense.couples_records]
        if coupling_kinds and self.get_stage_defense("step"):
            raise ValueError(
                f"record-level DP cannot be combined with {coupling_kinds[0]}, through which a "
                f"record affects other records' gradients outside the clipping; use "
                f'unit = "client" or central_dp'
            )
        for first, second in permutations(self.defenses, 2):
            if first.stage and first.stage == second.stage:
                raise ValueError(
                    f"cannot combine {first.kind} with {second.kind}: both add noise at the stage "
                    f"'{first.stage}', where only one mechanism runs"
                )
            if first.conflicts_with(second) or (first.front and second.front):
                raise ValueError(
                    f"cannot combine {first.kind} with {second.kind}: their hooks conflict; use "
                    f"separate [[defenses]] entries"
                )
        transform_kinds = [defense.kind for defense in self.defenses if defense.front]
        bypassing_kinds = [
            defense.kind
            for defense in self.defenses
            if defense.overrides_hook("prepare") or defense.uses_reserve
        ]
        if transform_kinds and bypassing_kinds:
            raise ValueError(
                f"{bypassing_kinds[0]} cannot be combined with {transform_kinds[0]}, whose input "
                f"transform it would bypass"
            )

    @property
    def hooks(self) -> list[Defense]:
        """The defenses that override a training hook."""
        return [defense for defense in self.defenses if defense.acts_in_training]

    @property
    def training_defenses(self) -> list[Defense]:
        """The defenses that affect the trained weights."""
        return [
            defense
            for defense in self.defenses
            if defense.acts_in_training or defense.stage in ROUND_STAGES or defense.front
        ]

    @property
    def uses_reserve(self) -> bool:
        """Whether any defense requires a reserve."""
        return any(defense.uses_reserve for defense in self.defenses)

    @property
    def privacy_units(self) -> frozenset[Unit]:
        """The units that the mechanisms in training protect."""
        stages = (defense.stage for defense in self.training_defenses)
        return frozenset(get_unit(stage) for stage in stages if stage)

    @property
    def name(self) -> str:
        """The value of the `defense` column: the kinds, joined by "+"."""
        return "+".join(defense.kind for defense in self.defenses)

    @property
    def front(self) -> InputTransform | None:
        """The input transform, which at most one defense has."""
        return next((defense.front for defense in self.defenses if defense.front), None)

    @property
    def attack_variants(self) -> tuple[AttackVariant, ...]:
        """The attack variants of all defenses, or `NO_VARIANT` alone if there are none."""
        variants = tuple(
            variant for defense in self.defenses for variant in defense.attack_variants
        )
        return variants or (NO_VARIANT,)

    @property
    def local_training(self) -> Defense:
        """The defense whose mechanism runs in each local step, or else `NoDefense`."""
        return self.get_stage_defense("step") or NoDefense()

    def get_stage_defense(self, stage: Stage) -> Defense | None:
        """Return the defense whose mechanism runs at `stage`, if there is one."""
        return next((defense for defense in self.defenses if defense.stage == stage), None)

    def adapt_federation(self, federation: FederationSettings) -> FederationSettings:
        """Return `federation` with the settings that the defenses' mechanisms imply."""
        for defense in self.defenses:
            if isinstance(defense, DpDefense):
                federation = defense.adapt_federation(federation)
        return federation

    def find_conflicts(self, federation: FederationSettings) -> Iterator[str]:
        """Yield an error message for each invalid defense and each conflict with `federation`."""
        for defense in self.defenses:
            yield from defense.find_conflicts(federation)
            if error := defense.find_definition_error():
                yield f"defenses: {defense.kind} {error}"
            # At these stages the defense itself adds the noise, which fedmia cannot verify.
            if defense.is_user_defined and defense.stage in ("dataset", "output"):
                yield (
                    f"defenses: {defense.kind} has stage '{defense.stage}', which only built-in "
                    f"defenses may use; expected one of {ROUND_STAGES}"
                )
            if any(
                is_user_class(base) and "create_base_mechanism" in vars(base)
                for base in type(defense).__mro__
            ):
                yield (
                    f"defenses: {defense.kind} overrides create_base_mechanism, which would change "
                    f"the accounting but not the training. Set the clip and the noise in protect."
                )
        aggregate_defense = self.get_stage_defense("aggregate")
        if aggregate_defense and federation.strategy.needs_each_update:
            yield (
                f"federation.strategy: {federation.strategy.kind} would void the guarantee of "
                f"{aggregate_defense.kind}, whose noise covers only the sum of the updates"
            )
