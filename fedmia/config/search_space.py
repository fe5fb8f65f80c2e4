"""The `[tuning]` section: which keys can be tuned, their default values, and the schedule."""

import math
from collections.abc import Collection, Iterator, Mapping, Sequence
from fnmatch import fnmatchcase
from itertools import product
from typing import Any, NamedTuple

from fedmia.config.overrides import keys_overlap
from fedmia.config.scenario import Scenario
from fedmia.core import user_code
from fedmia.defenses.combination import CompositeDefense
from fedmia.privacy.mechanism import ROUND_STAGES
from fedmia.training.user_signature import match_parameters

type Candidate = Mapping[str, Any]
"""One value per tuned key."""

FIRST_TUNING_TRIAL = 1_000_000
"""Above the number of any counted trial, so tuning has splits and random streams of its own."""

ACCOUNTED_KEYS = (
    *("federation.rounds", "federation.local_steps", "federation.local_epochs"),
    *("federation.clients_per_round", "training.batch_size"),
)
"""The tunable keys that determine a mechanism's steps and sampling rate."""

_MAX_CANDIDATES = 1000
_MAX_STUDY_CANDIDATES = 100_000
_TUNABLE_KEYS = (
    *("training.*", "data.scaling", "defenses.*", "model.*", "federation.strategy.*"),
    *(*ACCOUNTED_KEYS, "federation.fine_tune_epochs"),
)
_CHOICE_NAMES = ("kind", "name", "factory", "path", "with")
# Utility alone would select the weakest guarantee.
_PRIVACY_NAMES = (
    *("epsilon", "noise_multiplier", "delta", "adjacency", "unit"),
    *("colluders", "dropouts", "queries"),
)
# Factors of the learning rate and of the clip, by the unit of DP. A clipped update of a client
# barely depends on the rate, and a clipped gradient under Adam barely depends on the clip.
_FACTORS = {
    None: ((1, 0.3, 3, 0.1, 10), (1,)),
    "record": ((1, 0.3, 3, 0.1), (1, 0.1)),
    "client": ((1, 0.3), (1, 0.3, 0.1, 0.03)),
}
_INITIAL_CLIP_FACTORS = (1, 10, 3, 0.3)
_REDUCTION_FACTOR = 4
_MIN_RUNG_FEDERATIONS = 8
_MAX_RUNG_TRIALS = 4


class Rung(NamedTuple):
    """One step of successive halving: the best `candidate_count` candidates train on `trials`."""

    candidate_count: int
    trials: range


def create_candidates(
    scenario: Scenario, defense: CompositeDefense, swept_keys: Collection[str]
) -> list[Candidate]:
    """Return the combinations of `scenario.tuning` that apply to a cell, or else the default ones.

    Args:
        scenario: The cell's point of the sweep.
        defense: The cell's defense.
        swept_keys: The keys whose values the study compares, which the default candidates omit.

    Returns:
        No candidate if the cell is not tuned.
    """
    if scenario.tuning is None:
        return []
    if scenario.tuning:
        names = {
            f"defenses.{name}"
            for component in defense.defenses
            for name, value in component
            # A defense whose DP is optional has a clip that is otherwise unused.
            if value != "adaptive"
            and (name != "clip" or component.stage or component.is_user_defined)
        }
        space = {
            key: values
            for key, values in scenario.tuning.items()
            if key in names or not key.startswith("defenses.")
        }
        return _list_combinations(space) if space else []
    candidates: list[Candidate] = []
    for candidate in _list_default_candidates(scenario, defense):
        retained = {
            key: value
            for key, value in candidate.items()
            if not any(keys_overlap(key, swept_key) for swept_key in swept_keys)
        }
        if retained and retained not in candidates:
            candidates.append(retained)
    return candidates


def list_compared_keys(defense: CompositeDefense, defenses: Sequence[CompositeDefense]) -> set[str]:
    """Return each key in which alone another of `defenses` differs from `defense`."""
    keys = set()
    for other in (other for other in defenses if other.name == defense.name):
        differences = [
            (name, value, other_value)
            for component, other_component in zip(defense.defenses, other.defenses, strict=True)
            for (name, value), (_, other_value) in zip(component, other_component, strict=True)
            if value != other_value
        ]
        if len(differences) == 1 and "adaptive" not in differences[0]:
            keys.add(f"defenses.{differences[0][0]}")
    return keys


def overlaps_swept_key(key: str, swept_key: str) -> bool:
    """Whether the tuned `key` replaces the key `swept_key` of `Cell.swept_settings`."""
    if swept_key.startswith("defense."):
        swept_key = f"defenses.{swept_key.rpartition('.')[2]}"
    return keys_overlap(key, swept_key)


def find_tuning_errors(space: Mapping[str, Sequence[Any]], cell_count: int) -> Iterator[str]:
    """Yield an error message for each key of `space` that cannot be tuned, and for its size."""
    for key in space:
        section, *names = key.split(".")
        if section == "defenses" and names[-1:] and names[-1] in _PRIVACY_NAMES:
            yield (
                f"tuning.{key}: tuning sees only utility, so it would select the weakest "
                f"guarantee. List the values in [[defenses]] to compare them."
            )
        elif section == "defenses" and len(names) > 1:
            yield f'tuning.{key}: write "defenses.{names[-1]}", which applies to every entry'
        elif not any(fnmatchcase(key, pattern) for pattern in _TUNABLE_KEYS) or (
            names[-1] in _CHOICE_NAMES and not key.startswith("model.args.")
        ):
            yield (
                f"tuning.{key}: cannot be tuned; use [sweep]. Tuning accepts data.scaling, the "
                f"rounds and steps, and the parameters of training, model, strategy and defenses."
            )
    candidate_count = math.prod(map(len, space.values()))
    if candidate_count > min(_MAX_CANDIDATES, _MAX_STUDY_CANDIDATES // cell_count):
        yield (
            f"tuning: {candidate_count:,} combinations for each of {cell_count:,} cells are over "
            f"the limit of {_MAX_CANDIDATES:,} per cell or {_MAX_STUDY_CANDIDATES:,} in total. "
            f"List fewer values."
        )


def list_rungs(candidate_count: int) -> list[Rung]:
    """Return the schedule that reduces `candidate_count` candidates to one, on new splits each."""
    rungs = []
    first_trial = FIRST_TUNING_TRIAL
    while candidate_count > 1:
        trial_count = min(_MAX_RUNG_TRIALS, math.ceil(_MIN_RUNG_FEDERATIONS / candidate_count))
        rungs.append(Rung(candidate_count, range(first_trial, first_trial + trial_count)))
        first_trial += trial_count
        candidate_count = math.ceil(candidate_count / _REDUCTION_FACTOR)
    return rungs


def count_federations(rungs: Sequence[Rung]) -> int:
    """Return the number of federations that `rungs` train."""
    return sum(rung.candidate_count * len(rung.trials) for rung in rungs)


def _list_default_candidates(scenario: Scenario, defense: CompositeDefense) -> list[Candidate]:
    """Search around the cell's own values, which come first and so win a tie."""
    mechanisms = [component for component in defense.defenses if component.stage]
    space = {}
    unit = None
    if len(mechanisms) == 1 and (stage := mechanisms[0].stage) in ROUND_STAGES:
        settings = dict(mechanisms[0])
        clip_name = "initial_clip" if settings.get("clip") == "adaptive" else "clip"
        if isinstance(settings.get(clip_name), float):
            unit = "record" if stage == "step" else "client"
            factors = _FACTORS[unit][1] if clip_name == "clip" else _INITIAL_CLIP_FACTORS
            space[f"defenses.{clip_name}"] = _scale_value(settings[clip_name], factors)
    if _uses_learning_rate(scenario):
        rates = _scale_value(scenario.training.learning_rate, _FACTORS[unit][0])
        space = {"training.learning_rate": rates, **space}
    return [
        {**combination, **structure}
        for structure in _list_default_structures(scenario, defense)
        for combination in _list_combinations(space)
    ]


def _uses_learning_rate(scenario: Scenario) -> bool:
    if not scenario.federation.train:
        return True
    return "learning_rate" in match_parameters(user_code.load(scenario.federation.train)).values()


def _list_default_structures(scenario: Scenario, defense: CompositeDefense) -> list[Candidate]:
    """Return the cell's scaling, standard scaling, and that with no hidden layer."""
    model = scenario.model
    if model.kind == "pretrained" or any(item.requires_minmax_scaling for item in defense.defenses):
        return [{}]
    structures: list[Candidate] = [
        {"data.scaling": scaling} for scaling in (scenario.data.scaling, "standard")
    ]
    # DP noise grows with the weight count. An architecture that something relies on is kept.
    is_architecture_free = (
        model.kind == "mlp"
        and "hidden" not in model.model_fields_set
        and not (defense.hooks or defense.front or scenario.audit)
        and not (scenario.federation.is_personalized or scenario.federation.train)
    )
    if not is_architecture_free:
        return structures
    return [
        *({**structure, "model.hidden": list(model.hidden)} for structure in structures),
        {"data.scaling": "standard", "model.hidden": []},
    ]


def _list_combinations(space: Mapping[str, Sequence[Any]]) -> list[Candidate]:
    return [dict(zip(space, values, strict=True)) for values in product(*space.values())]


def _scale_value(value: float, factors: Sequence[float]) -> list[float]:
    return [float(f"{value * factor:.12g}") for factor in factors]
