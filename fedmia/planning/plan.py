"""Plans a study: loads the data, samples the splits and calibrates each client's mechanism."""

import math
from collections.abc import Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache, cached_property
from typing import TYPE_CHECKING

from fedmia.attacks import RoundAttack
from fedmia.attacks.evidence import PublicSetup
from fedmia.config.cells import Cell, expand_cells
from fedmia.config.scenario import Scenario
from fedmia.core.arrays import IntArray
from fedmia.core.errors import ErrorCollector
from fedmia.core.user_code import is_user_class
from fedmia.data.table import Table, rescale_table
from fedmia.defenses import Defense
from fedmia.defenses.attack_variants import NO_VARIANT
from fedmia.federation.shared_layout import create_layout
from fedmia.federation.spec import FederationSpec
from fedmia.game.by_subject import GameBySubject
from fedmia.game.evaluation_set import EvaluationScope
from fedmia.game.game import Game
from fedmia.game.population import Population, build_population
from fedmia.game.split import MembershipSplit, Role
from fedmia.models.mlp import ModelSpec
from fedmia.planning.attack_instances import AttackInstance, add_input_attacks, expand_attacks
from fedmia.planning.base_mechanisms import ANY_CLIENT_SIZE, create_base_mechanisms
from fedmia.planning.calibration import GuaranteeCache, calibrate_mechanisms
from fedmia.planning.model_inputs import InputEncoder, get_input_key
from fedmia.planning.model_specs import ModelSpecCache
from fedmia.planning.split_statistics import SplitStatistics, compute_split_statistics
from fedmia.planning.subject_limits import SubjectLimits
from fedmia.planning.validation import validate_cell
from fedmia.privacy.mechanism import Guarantee, Mechanism, Stage
from fedmia.privacy.observers import Observer

if TYPE_CHECKING:
    import torch

    from fedmia.training.trainer import Trainer

PopulationCache = dict[Hashable, Population]


@dataclass(frozen=True)
class CellPlan:
    """A validated cell with its game, its model and its calibrated mechanisms."""

    cell: Cell
    game: Game
    split_statistics: SplitStatistics
    model_spec: ModelSpec
    guarantees: Mapping[Defense, Mapping[int, Guarantee]]
    """By defense that has a mechanism, then by client size (or `ANY_CLIENT_SIZE`). Each holds
    against the observer that knows the most; see `get_guarantees`."""
    subject_limits: SubjectLimits | None = None
    """Under subject-level DP, the rows that are trained on and the clients' public sizes."""

    @cached_property
    def attack_instances(self) -> list[AttackInstance]:
        """The instances that appear in the results."""
        return expand_attacks(self.cell)

    @cached_property
    def scored_attacks(self) -> list[AttackInstance]:
        """`attack_instances` and their inputs, in evaluation order."""
        return add_input_attacks(self.attack_instances)

    @cached_property
    def round_attacks(self) -> list[AttackInstance]:
        """The entries of `scored_attacks` that observe the training rounds, then `inversions`."""
        instances = [item for item in self.scored_attacks if isinstance(item.attack, RoundAttack)]
        return instances + self.inversions

    @cached_property
    def inversions(self) -> list[AttackInstance]:
        """One instance per entry of `Cell.inversions`."""
        return [
            AttackInstance(attack, NO_VARIANT, EvaluationScope(), attack.kind)
            for attack in self.cell.inversions
        ]

    @property
    def has_user_classes(self) -> bool:
        """Whether any attack or defense is defined outside fedmia."""
        components = (*self.cell.scenario.attacks, *self.cell.defense.defenses)
        return any(is_user_class(type(component)) for component in components)

    @property
    def training_run_count(self) -> int:
        """The number of federations to train: per trial, active attack and audit run."""
        audit = self.cell.scenario.audit
        audit_run_count = audit.runs * len(audit.kinds) if audit else 0
        active_attack_count = sum(attack.active for attack in self.cell.attacks)
        return len(self.cell.trials) * (1 + active_attack_count) + audit_run_count

    @property
    def update_bytes(self) -> int:
        """The payload that one client sends in one round: its shared weights, as float32.

        A discretized update has the mechanism's bits instead, and an adaptive clip adds one byte.
        """
        central = self.get_stage_mechanism("aggregate")
        if central and central.discretization:
            return math.ceil(central.discretization.dimension * central.discretization.bits / 8)
        layout = create_layout(self.model_spec, self.cell.scenario.federation.local_layers)
        return 4 * layout.shared_size + bool(central and central.adaptive_clip)

    @property
    def summary_row_count(self) -> int:
        """The number of summary rows that the cell produces if it succeeds."""
        comparisons = self.split_statistics.comparisons
        return sum(len(comparisons[instance.scope]) for instance in self.attack_instances)

    @property
    def public_setup(self) -> PublicSetup:
        """The settings that every attacker knows."""
        scenario = self.cell.scenario
        defense = self.cell.defense
        return PublicSetup(
            federation=scenario.federation,
            training=scenario.training,
            record_clip=self.get_weakest_guarantee(defense.local_training).mechanism.clip,
            clips_updates=bool(
                defense.get_stage_defense("update") or defense.get_stage_defense("aggregate")
            ),
            typical_members=self.split_statistics.typical_member_count,
        )

    def create_trainer(self, device: "torch.device", table: Table | None = None) -> "Trainer":
        """Create a trainer with the cell's defense, on `table` or else on the game's table."""
        from fedmia.training.trainer import Trainer

        table = table or self.game.population.table
        defense = self.cell.defense
        training = self.cell.scenario.training
        return Trainer(table, self.model_spec, training, device, defense.front, defense.hooks)

    def get_guarantees(self, defense: Defense, observer: Observer | None) -> dict[int, Guarantee]:
        """Return the guarantees of `defense` against `observer`, by client size."""
        by_size = self.guarantees[defense]
        return {size: guarantee.select_observer(observer) for size, guarantee in by_size.items()}

    def get_weakest_guarantee(
        self, defense: Defense, observer: Observer | None = None
    ) -> Guarantee:
        """Return the guarantee with the highest ε over client sizes, and by default observers."""
        guarantees = self.guarantees[defense].values()
        return max(guarantees, key=lambda guarantee: guarantee.epsilon).select_observer(observer)

    def compute_client_sizes(self, split: MembershipSplit) -> IntArray:
        """Return the (clients,) keys into a record-level entry of `guarantees`, 0 if empty."""
        limits = self.subject_limits
        return limits.compute_public_counts(split) if limits else split.member_counts

    def create_federation(self, trial: int, split: MembershipSplit) -> FederationSpec:
        """Specify the federation of `trial`, which trains on the members of `split`."""
        members = split.get_members_by_client()
        limits = self.subject_limits
        reserves = {}
        if self.cell.defense.uses_reserve:
            reserves = dict(enumerate(split.get_rows_by_client(Role.RESERVE)))
        return FederationSpec(
            settings=self.cell.scenario.federation,
            seed=self.game.seed,
            trial=trial,
            members=list(map(limits.limit_rows, members)) if limits else members,
            public_counts=limits.compute_public_counts(split) if limits else None,
            mechanisms=self._get_mechanisms(self.cell.defense.local_training),
            dataset_mechanisms=self._get_mechanisms(self.cell.defense.get_stage_defense("dataset")),
            reserves=reserves,
            local=self.get_stage_mechanism("update"),
            central=self.get_stage_mechanism("aggregate"),
        )

    def get_stage_mechanism(self, stage: Stage) -> Mechanism | None:
        """Return the cell's mechanism at "update", "aggregate" or "output", if it has one."""
        return self._get_mechanisms(self.cell.defense.get_stage_defense(stage)).get(ANY_CLIENT_SIZE)

    def _get_mechanisms(self, defense: Defense | None) -> dict[int, Mechanism]:
        guarantees = self.guarantees[defense] if defense else {}
        return {size: guarantee.mechanism for size, guarantee in guarantees.items()}


def plan_study(scenario: Scenario, workers: int) -> list[CellPlan]:
    """Plan every cell of `scenario`, as a run does before it trains.

    Args:
        scenario: The study, including its sweep.
        workers: The maximum number of processes that calibrate mechanisms.

    Returns:
        The plans, indexed by cell number.

    Raises:
        InputError: With every error in the scenario and its data.
    """
    errors = ErrorCollector()
    cells = expand_cells(scenario)
    populations = load_populations(cells, errors, encoder=InputEncoder(workers))
    games = create_games(cells, populations, errors, workers)
    return plan_cells(cells, games, errors, workers)


def load_populations(
    cells: Sequence[Cell],
    errors: ErrorCollector,
    populations: PopulationCache | None = None,
    encoder: InputEncoder | None = None,
) -> dict[int, Population]:
    """Return each cell's population by cell number. Cells with equal settings share one.

    The groups do not depend on `data.scaling` or the model, so cells that differ in those have the
    same splits.

    Args:
        cells: The cells.
        errors: Receives the errors in the data. A cell with an error has no population.
        populations: The populations of an earlier call, to which the new ones are added.
        encoder: Converts a table to a pretrained model's inputs.
    """
    populations = {} if populations is None else populations
    encoder = encoder or InputEncoder()
    keys = {
        cell.number: (
            cell.population_key,
            cell.scenario.data.scaling,
            get_input_key(cell.scenario.model),
        )
        for cell in cells
    }
    for key, model in {keys[cell.number]: cell.scenario.model for cell in cells}.items():
        population_key, scaling, _ = key
        with errors.collect_errors():
            if population_key not in populations:
                populations[population_key] = build_population(*population_key)
            if key not in populations:
                population = populations[population_key]
                table = rescale_table(encoder.encode_table(population.table, model), scaling)
                populations[key] = replace(population, table=table)
    return {number: populations[key] for number, key in keys.items() if key in populations}


def create_games(
    cells: Sequence[Cell],
    populations: Mapping[int, Population],
    errors: ErrorCollector,
    worker_count: int,
) -> dict[int, tuple[Game, SplitStatistics]]:
    """Return each cell's game and the statistics of its splits, shared where they are equal."""
    shared_games: dict[object, Game] = {}
    summarize_splits = cache(compute_split_statistics)
    games = {}
    for cell in (cell for cell in cells if cell.number in populations):
        scenario = cell.scenario
        population = populations[cell.number]
        key = (id(population), scenario.game, cell.partition, scenario.seed, cell.trials)
        game_class = Game if population.subjects is None else GameBySubject
        is_new = key not in shared_games
        game = shared_games.setdefault(
            key, game_class(population, scenario.game, cell.partition, scenario.seed)
        )
        scopes = frozenset(attack_instance.scope for attack_instance in expand_attacks(cell))
        with errors.collect_errors():
            if is_new:
                game.prefetch_splits(cell.trials, worker_count)
            games[cell.number] = game, summarize_splits(game, cell.trials, scopes)
    return games


def plan_cells(
    cells: Sequence[Cell],
    games: Mapping[int, tuple[Game, SplitStatistics]],
    errors: ErrorCollector,
    worker_count: int,
    guarantee_cache: GuaranteeCache | None = None,
) -> list[CellPlan]:
    """Validate each cell against its game and model, and calibrate its mechanisms.

    A mechanism whose guarantee is in `guarantee_cache` is not calibrated again.

    Raises:
        InputError: With the errors of the earlier steps and of this one.
    """
    model_specs = ModelSpecCache()
    validated_cells = []
    for cell in (cell for cell in cells if cell.number in games):
        with errors.collect_errors():
            game, split_statistics = games[cell.number]
            table = game.population.table
            model_spec = model_specs.get_spec(
                cell.scenario.model, table, cell.defense, cell.scenario.federation.local_layers
            )
            errors.add(*validate_cell(cell, game, split_statistics, model_spec))
            subject_limits = SubjectLimits.from_cell(cell, game.population)
            base_mechanisms = create_base_mechanisms(
                cell, game, split_statistics.client_sizes, model_spec, subject_limits
            )
            validated_cells.append((cell, model_spec, subject_limits, base_mechanisms))
    errors.raise_if_errors()
    requests = [
        (defense, mechanism)
        for *_, base_mechanisms in validated_cells
        for defense, by_size in base_mechanisms.items()
        for mechanism in by_size.values()
    ]
    calibrated = calibrate_mechanisms(requests, worker_count, guarantee_cache)
    plan = []
    for cell, model_spec, subject_limits, base_mechanisms in validated_cells:
        game, split_statistics = games[cell.number]
        guarantees = {
            defense: {size: calibrated[defense, mechanism] for size, mechanism in by_size.items()}
            for defense, by_size in base_mechanisms.items()
        }
        plan.append(CellPlan(cell, game, split_statistics, model_spec, guarantees, subject_limits))
    # A cell without DP could let user code fill a cache, which the guard would then not see change.
    for cell_plan in sorted(plan, key=lambda item: not item.cell.defense.privacy_units):
        with errors.collect_errors():
            _check_user_code(cell_plan)
    errors.raise_if_errors()
    return plan


def _check_user_code(cell_plan: CellPlan) -> None:
    settings = cell_plan.cell.scenario.federation
    checks_hooks = cell_plan.cell.defense.privacy_units and any(
        defense.is_user_defined for defense in cell_plan.cell.defense.training_defenses
    )
    if not (checks_hooks or settings.runs_user_code or settings.train):
        return
    import torch

    from fedmia.federation.flower.checks import check_flower_code
    from fedmia.planning.federation_checks import check_training_function
    from fedmia.planning.hook_checks import check_hooks
    from fedmia.training.forking import call_with_autograd

    federation = cell_plan.create_federation(-1, cell_plan.game.sample_split(-1))
    check_flower_code(federation, cell_plan.model_spec)
    if checks_hooks or settings.train:
        trainer = cell_plan.create_trainer(torch.device("cpu"))
        if checks_hooks:
            call_with_autograd(lambda: check_hooks(trainer, federation))
        if settings.train:
            call_with_autograd(lambda: check_training_function(trainer, federation))


def collect_warnings(plan: Sequence[CellPlan]) -> list[str]:
    """Return the distinct warnings about excluded data, clients and attacks in all cells."""
    warnings = (warning for cell_plan in plan for warning in _list_cell_warnings(cell_plan))
    return list(dict.fromkeys(warnings))


def _list_cell_warnings(cell_plan: CellPlan) -> Iterator[str]:
    yield from cell_plan.game.population.table.notes
    yield from cell_plan.split_statistics.warnings
    for attack in cell_plan.cell.attacks:
        if cell_plan.split_statistics.min_client_count < attack.min_clients:
            yield (
                f"In some trials too few clients have members for {attack.kind}, which requires "
                f"{attack.min_clients}."
            )
    for attack, reason in cell_plan.cell.impossible_attacks.items():
        yield f"The {attack.observer}'s {attack.kind} is left out of some cells: {reason}."
    audit = cell_plan.cell.scenario.audit
    for defense in cell_plan.cell.defense.defenses:
        if audit and defense.stage == "dataset" and "gradient" in audit.kinds:
            yield f"Gradient canaries do not audit {defense.kind}; data canaries do."
        if audit and defense.stage == "output":
            yield f"No canary audits {defense.kind}, because canaries are scored on the weights."
