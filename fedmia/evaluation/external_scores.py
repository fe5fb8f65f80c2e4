"""`fedmia score`: estimates and bounds for the scores of an externally trained model."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from scipy.stats import chi2_contingency

from fedmia.core.arrays import FloatArray
from fedmia.core.errors import InputError
from fedmia.evaluation.score_file import ScoredModel, has_correlated_membership, read_scores
from fedmia.game.split import Role
from fedmia.game.strata import compute_swap_weight
from fedmia.metrics.inference import MIN_TRIALS_FOR_A_VERDICT, compute_student_t_interval
from fedmia.metrics.trial import AttackEvaluator, TrialMetrics
from fedmia.metrics.verdicts import BoundHypothesis, evaluate_bounds
from fedmia.privacy.bounds import BOUND_NAMES, compute_closed_form_bounds
from fedmia.privacy.shift_bound import (
    PrivacyProfile,
    compute_shift,
    compute_shift_bound,
    create_worst_case_profile,
)

_ADJACENCIES = ("replace_one", "add_remove")
_ALL_NON_MEMBERS = "non_members"
_REVERSED_AUC_THRESHOLD = 0.45
_RATE_COLUMNS = ("advantage", "tpr", "fpr")
_THRESHOLD_FREE_COLUMNS = ("advantage_in_sample", "auc", "tpr_at_1pct_fpr", "tpr_at_0_1pct_fpr")
_MEAN_COLUMNS = ("record_part", "population_part", *_THRESHOLD_FREE_COLUMNS)

Estimate = tuple[dict[str, Any], FloatArray]
"""A row of the summary, and its trials' advantages."""
Estimator = Callable[[list[ScoredModel], list[str]], list[Estimate]]
"""Returns one estimate per comparison, and appends its notes to the second argument."""


@dataclass(frozen=True)
class ScoreReport:
    """The result of `score`."""

    summary: pd.DataFrame
    """One row per comparison, with the columns of a study's summary that apply."""
    notes: list[str]
    """The assumptions of the estimates, and any warnings."""


def score(
    source: str | Path | pd.DataFrame,
    *,
    epsilon: float = math.inf,
    delta: float = 1e-5,
    adjacency: str | None = None,
    group: str | None = None,
    **data: Any,
) -> ScoreReport:
    """Estimate an attack's advantage from its scores, and compare it with the DP bounds.

    Args:
        source: A table with the columns `score` (higher means member) and `member`, and
            optionally `group`, `trial` and `record`.
        epsilon: The model's ε.
        delta: The model's δ.
        adjacency: `replace_one` or `add_remove`, the neighbors for which `epsilon` and `delta`
            hold. Required with a finite `epsilon`. Opacus and Flower report `add_remove`.
        group: The column of subpopulations, if it is not named `group`.
        **data: Keys of a scenario's `[data]`, such as `decimal` or `drop`.

    Returns:
        The estimates, bounds and verdicts for each comparison, with notes. With groups, the row
        `non_members` has the record part, the population part and the shift bound.

    Raises:
        InputError: If an argument or the table is invalid, or if the trials' splits are neither
            all identical nor independent.
    """
    if not (epsilon > 0 and 0 <= delta < 1):
        raise InputError(
            f"epsilon must be above 0 and delta in [0, 1), got epsilon={epsilon:g} and "
            f"delta={delta:g}"
        )
    if adjacency not in _ADJACENCIES and (adjacency is not None or epsilon < math.inf):
        raise InputError(
            f"adjacency: state the neighbors for which epsilon={epsilon:g} holds: "
            f"--adjacency add_remove (as Opacus and Flower report it) or --adjacency replace_one"
        )
    models, notes = read_scores(source, data, group)
    if adjacency == "add_remove" and epsilon < math.inf:
        epsilon, delta = _convert_to_replace_one(epsilon, delta)
        notes.append(
            f"The bounds use the replace-one guarantee that the add/remove one implies: "
            f"ε = {epsilon:g}, δ = {delta:.3g}."
        )
    has_guarantee = epsilon < math.inf
    estimator = _select_estimator(models)
    estimates = _compute_estimates(models, estimator, notes)
    if not estimates:
        raise InputError("member: too few members and non-members to compare")
    bounds = {**dict.fromkeys(BOUND_NAMES, 1.0), **compute_closed_form_bounds(epsilon, delta, None)}
    bound_columns = {f"bound_{name}": bounds[name] for name in ("yeom", "erlingsson", "tight")}
    counted_models = models[:1] if estimator is _estimate_from_one_split else models[1:]
    profile = create_worst_case_profile(epsilon, delta)
    if any(map(_has_overlapping_mixtures, models)):
        estimates += _estimate_against_all_non_members(models, estimator, notes)
    elif has_guarantee and len(estimates) > 1:
        notes.append(_describe_pooled_bound(counted_models, profile))
    rows = []
    hypotheses = []
    for row, advantages in estimates:
        trial_weights = _list_stratum_weights(counted_models, row["against"])
        shift_bounds = np.array(
            [
                compute_shift_bound(*weights, profile) if has_guarantee else math.nan
                for weights in trial_weights
            ]
        )
        applicable_bounds = BOUND_NAMES if row["against"] == "held_out" else ("shift",)
        hypotheses.append(
            BoundHypothesis(
                advantages,
                {**bounds, "shift": shift_bounds},
                frozenset(applicable_bounds if has_guarantee else ()),
                swap_weight=_compute_mean_swap_weight(counted_models, row["against"]),
            )
        )
        rows.append(
            {
                **row,
                **bound_columns,
                "shift": np.mean([compute_shift(*weights) for weights in trial_weights]),
                "bound_shift": shift_bounds.mean(),
                "bound_applies": has_guarantee and row["against"] == "held_out",
            }
        )
    for row, verdict in zip(rows, evaluate_bounds(hypotheses), strict=True):
        row.update(exceeds=" ".join(verdict.exceeded), alarm=verdict.alarm)
    if has_guarantee and rows[0]["trials"] < MIN_TRIALS_FOR_A_VERDICT:
        notes.append(
            f"DP bounds the mean over models and their members, so fewer than "
            f"{MIN_TRIALS_FOR_A_VERDICT} independent membership splits give no verdict."
        )
    if all(row["auc"] < _REVERSED_AUC_THRESHOLD for row in rows):
        notes.append(
            "Warning: members score lower than non-members. For a loss, negate the scores."
        )
    return ScoreReport(pd.DataFrame(rows), [*notes, *_list_group_warnings(models)])


def _convert_to_replace_one(epsilon: float, delta: float) -> tuple[float, float]:
    """Apply group privacy to one removal and one addition: (2ε, (1 + e^ε)δ), with δ at most 1."""
    if delta == 0:
        return 2 * epsilon, 0.0
    return 2 * epsilon, math.exp(min(0.0, math.log(delta) + np.logaddexp(0, epsilon)))


def _select_estimator(models: list[ScoredModel]) -> Estimator:
    shares_split = list(map(ScoredModel.shares_split_with, models, models[1:]))
    if all(shares_split):
        return _estimate_from_one_split
    if any(shares_split):
        raise InputError(
            "trial: some trials share their members and others do not. Keep one trial per "
            "membership split."
        )
    if has_correlated_membership(models):
        raise InputError(
            "trial: the trials have largely the same members, so their splits are not independent. "
            "Keep one trial per membership split, or give every trial the same records."
        )
    return _estimate_from_independent_splits


def _compute_estimates(
    models: list[ScoredModel], estimator: Estimator, notes: list[str]
) -> list[Estimate]:
    """Apply `estimator`. Members without held-out counterparts count only against outsiders."""
    estimates = estimator(models, notes)
    unmatched_count = sum(model.unmatched_member_count for model in models)
    if not unmatched_count:
        return estimates
    member_count = sum(model.member_mask.sum() for model in models)
    notes.append(
        f"Warning: {unmatched_count:,} of the {member_count:,} member rows are in "
        f"groups with no non-members. They are left out against held-out records."
    )
    held_out_estimates = [
        (row, advantages) for row, advantages in estimates if row["against"] == "held_out"
    ]
    if len(held_out_estimates) == len(estimates):
        return estimates
    return held_out_estimates + estimator([model.drop_held_out_rows() for model in models], [])


def _has_overlapping_mixtures(model: ScoredModel) -> bool:
    """Whether groups have both members and non-members, in another form than the mixture game's.

    That form, one such group and outsiders, is described by `held_out` and `outsiders` alone.
    """
    shared_group_count = len(np.unique(model.group_ids[model.held_out_mask]))
    has_outsiders = not (model.member_mask | model.held_out_mask).all()
    if shared_group_count == 1:
        return bool(model.unmatched_member_count) and not has_outsiders
    return shared_group_count > 1


def _estimate_against_all_non_members(
    models: list[ScoredModel], estimator: Estimator, notes: list[str]
) -> list[Estimate]:
    """Compare the members with all non-members, in the file's own proportions."""
    pooled_models = [replace(model, pools_non_members=True) for model in models]
    estimates = [
        ({**row, "against": _ALL_NON_MEMBERS}, advantages)
        for row, advantages in estimator(pooled_models, [])
        if row["against"] == "outsiders"
    ]
    if estimates:
        notes.append(
            f"{_ALL_NON_MEMBERS} keeps the groups in the file's proportions. Only bound_shift "
            f"applies to it, and only if each group's members and non-members are a random split "
            f"of its records."
        )
    return estimates


def _describe_pooled_bound(models: list[ScoredModel], profile: PrivacyProfile) -> str:
    shift, bound = np.mean(
        [
            (compute_shift(*weights), compute_shift_bound(*weights, profile))
            for weights in _list_stratum_weights(models, _ALL_NON_MEMBERS)
        ],
        axis=0,
    )
    return (
        f"Against both kinds of non-member together, the shift is {shift:.3f} and bound_shift is "
        f"{bound:.3f}."
    )


def _list_stratum_weights(
    models: list[ScoredModel], comparison: str
) -> list[tuple[FloatArray, FloatArray]]:
    """Return the members' and non-members' weights in each trial, or one pair that fits all."""
    if comparison == "held_out":  # Reweighted to the members' groups.
        return [(np.ones(1), np.ones(1))]
    if comparison == "outsiders":  # From groups without members.
        return [(np.array([1.0, 0.0]), np.array([0.0, 1.0]))]
    return [model.compute_group_weights() for model in models if 0 < model.member_mask.mean() < 1]


def _compute_mean_swap_weight(models: list[ScoredModel], comparison: str) -> float:
    """Average `compute_swap_weight` over the trials that have `comparison`."""
    if comparison == _ALL_NON_MEMBERS:
        models = [replace(model, pools_non_members=True) for model in models]
        comparison = "outsiders"
    splits = (model.create_split() for model in models)
    weights = [
        compute_swap_weight(split, comparison)
        for split in splits
        if comparison in split.comparisons
    ]
    return float(np.mean(weights)) if weights else 0.0


def _create_estimate(trial_metrics: list[TrialMetrics], interval: tuple[float, float]) -> Estimate:
    advantages = np.array([metrics.advantage for metrics in trial_metrics])
    row = {
        "against": trial_metrics[0].against,
        "trials": len(trial_metrics),
        "advantage": advantages.mean(),
        "advantage_low": interval[0],
        "advantage_high": interval[1],
        **_average_metrics(trial_metrics, _MEAN_COLUMNS),
    }
    return row, advantages


def _average_metrics(trial_metrics: list[TrialMetrics], names: tuple[str, ...]) -> dict[str, Any]:
    return {name: np.mean([getattr(metrics, name) for metrics in trial_metrics]) for name in names}


def _estimate_from_independent_splits(
    models: list[ScoredModel], notes: list[str]
) -> list[Estimate]:
    notes.append(
        "The first trial only sets the threshold, and each later one uses those before it."
    )
    if models[0].record_ids is None:
        notes.append(
            "Each trial must sample its members independently. Add a 'record' column to have that "
            "checked."
        )
    evaluator = AttackEvaluator("learned", np.zeros(0, dtype=int), history=64)
    _, *counted_trials = (
        evaluator.compute_metrics(model.scores, model.create_split()) for model in models
    )
    estimates = []
    for comparison in ("held_out", "outsiders"):
        trial_metrics = [
            metrics
            for trial in counted_trials
            for metrics in trial
            if metrics.against == comparison
        ]
        if trial_metrics:
            advantages = np.array([metrics.advantage for metrics in trial_metrics])
            estimates.append(
                _create_estimate(trial_metrics, compute_student_t_interval(advantages))
            )
    return estimates


def _estimate_from_one_split(models: list[ScoredModel], notes: list[str]) -> list[Estimate]:
    first_model = models[0]
    if len(models) > 1:
        notes.append(f"The {len(models)} trials share their members, so they count as one.")
        if first_model.record_ids is None:
            notes.append("That is inferred from the row order. Add a 'record' column to verify it.")
    notes.append(
        "A random half of the records sets the threshold and the other is measured. The interval "
        "is conditional on this model and its groups: it covers the choice of records, not the "
        "training."
    )
    # The halves are assigned by rank, so that the row order of the file does not matter.
    ranks = np.argsort(
        np.lexsort((first_model.group_ids, first_model.scores, first_model.member_mask))
    )
    calibration_mask = (np.random.default_rng(0).permutation(len(ranks)) % 2 == 0)[ranks]
    calibration_split = first_model.create_split(calibration_mask)
    test_split = first_model.create_split(~calibration_mask)
    full_split = first_model.create_split()
    no_labels = np.zeros(0, dtype=int)
    all_metrics = []
    for model in models:
        evaluator = AttackEvaluator("learned", no_labels, history=1, is_client_specific=True)
        evaluator.compute_metrics(model.scores[calibration_mask], calibration_split)
        full_evaluator = AttackEvaluator("above_zero", no_labels, history=1)
        full_metrics = {
            metrics.against: metrics
            for metrics in full_evaluator.compute_metrics(model.scores, full_split)
        }
        for metrics in evaluator.compute_metrics(model.scores[~calibration_mask], test_split):
            full_values = vars(full_metrics[metrics.against])
            overrides = {name: full_values[name] for name in _THRESHOLD_FREE_COLUMNS}
            all_metrics.append(replace(metrics, **overrides))
    estimates = []
    for comparison, non_member_weights in test_split.comparisons.items():
        trial_metrics = [metrics for metrics in all_metrics if metrics.against == comparison]
        if trial_metrics:
            means = _average_metrics(trial_metrics, (*_RATE_COLUMNS, *_MEAN_COLUMNS))
            mean_metrics = replace(trial_metrics[0], **means)
            member_weights = test_split.get_role_weights(Role.MEMBER)
            interval = _compute_newcombe_interval(mean_metrics, member_weights, non_member_weights)
            estimates.append(_create_estimate([mean_metrics], interval))
    return estimates


def _compute_newcombe_interval(
    metrics: TrialMetrics, member_weights: FloatArray, non_member_weights: FloatArray
) -> tuple[float, float]:
    """Return Newcombe's 95% interval for TPR − FPR, at the weights' effective sample sizes."""
    from statsmodels.stats.proportion import confint_proportions_2indep  # Slow to import.

    member_count = _compute_effective_size(member_weights)
    non_member_count = _compute_effective_size(non_member_weights)
    # The positive counts stay fractional, so that the interval is built around `advantage`.
    low, high = confint_proportions_2indep(
        metrics.tpr * member_count,
        member_count,
        metrics.fpr * non_member_count,
        non_member_count,
        method="newcomb",
        compare="diff",
    )
    return max(-1.0, float(low)), min(1.0, float(high))


def _compute_effective_size(weights: FloatArray) -> int:
    """Return Kish's effective sample size for `weights` that sum to 1."""
    return max(1, round(1 / float(np.square(weights).sum())))


def _list_group_warnings(models: list[ScoredModel]) -> Iterator[str]:
    if any(not (model.member_mask | model.held_out_mask).all() for model in models):
        yield (
            "Warning: some non-members come from groups that have no members. They count as "
            "outsiders, against whom an advantage shows the group and not the record, and no "
            "bound below 1 applies."
        )
    if any(
        _compute_group_shift_p_value(model) < 0.01 / len(models)
        for model in models
        if model.held_out_mask.any()
    ):
        yield (
            "Warning: members and non-members come from the groups in different shares. "
            "The held-out records are reweighted to match."
        )


def _compute_group_shift_p_value(model: ScoredModel) -> float:
    """Test whether members and held-out records have the same distribution over groups."""
    row_mask = model.member_mask | model.held_out_mask
    counts = pd.crosstab(model.member_mask[row_mask], model.group_ids[row_mask])
    return float(chi2_contingency(counts).pvalue)
