"""Paired comparisons and the recommendation, on simulated trials and on small studies."""

import math
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from scipy import stats

import fedmia
from fedmia.config.recommendation_settings import RecommendationSettings
from fedmia.evaluation.arms import Arm, ArmSet
from fedmia.evaluation.comparisons import create_comparison_rows
from fedmia.evaluation.recommendation import Recommendation
from fedmia.evaluation.strongest_attack import Budget, StrongestAttack, Threat
from fedmia.evaluation.utility_table import UtilityAccumulator
from fedmia.game.by_subject import GameBySubject
from fedmia.metrics.estimates import select_on_earlier_trials
from fedmia.metrics.utility import UTILITY_METRICS
from fedmia.privacy.mechanism import Mechanism
from fedmia.report.decision import list_statements
from tests.support import make_game, run_study

THREAT = Threat("model", "held_out")


def simulate_arm_set(rng, arms, trial_count=20, metric="auroc", **limits):
    """Each arm is (ε, advantage, utility, overrides), with 4 attacks and a shared trial effect."""
    metric = UTILITY_METRICS[metric]
    shared_effects = rng.normal(0, 0.01, trial_count)
    simulated_arms = []
    for cell, (epsilon, advantage, utility, *overrides) in enumerate(arms):
        advantages = advantage + shared_effects + rng.normal(0, 0.01, (4, trial_count))
        budget = Budget(*epsilon) if isinstance(epsilon, tuple) else Budget(epsilon, 1e-5)
        attack = StrongestAttack(
            select_on_earlier_trials(advantages)[0], "loss", "", budget, budget
        )
        utilities = utility + 5 * shared_effects + rng.normal(0, 0.005, trial_count)
        fields = {"model_learned": True, "has_alarm": False, **dict(overrides)}
        columns = {"cell": cell, "defense": "none" if epsilon == math.inf else "local_dp"}
        simulated_arms.append(
            Arm(
                columns,
                f"arm {cell}",
                utilities={metric: utilities},
                attacks={THREAT: attack},
                **fields,
            )
        )
    return ArmSet(simulated_arms, {"game": "mixture"}, metric, RecommendationSettings(**limits))


def recommend(*arms, **options):
    return Recommendation(
        simulate_arm_set(np.random.default_rng(0), arms, **options), THREAT
    ).create_row()


@pytest.mark.parametrize(
    ("difference", "min_rate", "max_rate"), [(0, 0.02, 0.075), (0.02, 0.98, 1)]
)
def test_a_difference_is_declared_at_the_nominal_rate(difference, min_rate, max_rate):
    rng = np.random.default_rng(0)
    arms = [(2, 0.1, 0.8), (2, 0.1 + difference, 0.8 + difference)]
    rows = pd.DataFrame(
        row for _ in range(600) for row in create_comparison_rows(simulate_arm_set(rng, arms), ())
    )
    is_declared = (rows["difference_low"] > 0) | (rows["difference_high"] < 0)
    assert is_declared.groupby(rows["metric"]).mean().between(min_rate, max_rate).all()


def test_noise_does_not_choose_between_values_of_epsilon():
    rng = np.random.default_rng(0)
    arms = [(epsilon, 0, 0.8) for epsilon in (math.inf, 16, 8, 4, 2, 1, 0.5)]
    cells = [
        Recommendation(simulate_arm_set(rng, arms), THREAT).create_row()["cell"] for _ in range(200)
    ]
    assert np.mean(np.equal(cells, 6)) >= 0.95


def test_the_smallest_epsilon_wins_a_tie_within_the_limits():
    row = recommend((math.inf, 0.3, 0.8), (7.99, 0, 0.8), (1.998, 0, 0.795), (0.5, 0, 0.7))
    assert (row["cell"], row["tied_cells"], row["baseline_cell"]) == (2, "1", 0)
    assert "tied with (arm 1), and it has the smallest ε" in row["reason"]
    assert f"about {row['additional_trials']:,.0f} more trials" in row["reason"]


def test_a_tie_in_epsilon_goes_to_the_smaller_delta():
    row = recommend(((1, 1e-3), 0, 0.801), ((1, 1e-6), 0, 0.8))
    assert row["cell"] == 1
    assert "the smallest δ" in row["reason"]
    assert "against a model with no defense is unknown" in row["reason"]


def test_a_resolved_difference_beats_a_smaller_epsilon():
    row = recommend((1, 0.15, 0.8), (8, 0.05, 0.8), max_advantage=0.2)
    assert (row["cell"], row["tied_cells"]) == (1, "")


@pytest.mark.parametrize("defect", [("model_learned", False), ("has_alarm", True)])
def test_a_useless_or_leaking_cell_is_not_recommended(defect):
    assert recommend((8, 0, 0.8), (1, 0, 0.8, defect))["cell"] == 0


def test_the_loss_of_an_error_metric_is_relative():
    arms = ((math.inf, 0.3, 50), (8, 0, 50.5), (1, 0, 52))
    row = recommend(*arms, metric="rmse")
    assert (row["cell"], row["utility_loss"]) == (1, pytest.approx(0.01, abs=1e-3))


@pytest.mark.parametrize(
    ("arms", "options", "reason"),
    [
        ([(1, 0, 0.8)], {"trial_count": 4}, "at least 5 trials"),
        ([(1, 0, math.nan)], {}, "Utility is unknown"),
        ([(1, 0, 0.8, ("has_alarm", True))], {}, "leaks more than it claims"),
        ([(math.inf, 0.3, 0.8), (1, 0, 0.7)], {}, r"lowest advantage is under arm 0.*under arm 1"),
    ],
)
def test_no_recommendation_has_a_reason(arms, options, reason):
    row = recommend(*arms, **options)
    assert "cell" not in row
    assert pd.Series([row["reason"]]).str.contains(reason).all()


def test_an_estimate_within_the_limit_does_not_suffice():
    mean = recommend((1, 0.1, 0.8), max_advantage=1)["advantage"]
    row = recommend((1, 0.1, 0.8), max_advantage=mean + 0.003)
    assert "cell" not in row
    assert "intervals do not show it" in row["reason"]
    assert row["additional_trials"] > 20


def test_the_frontier_has_the_undominated_cells():
    arms = [(math.inf, 0.3, 0.9), (8, 0.2, 0.85), (4, 0.25, 0.8), (1, 0, 0.6)]
    arms.append((0.1, -0.1, 0.5, ("model_learned", False)))
    rows = Recommendation(
        simulate_arm_set(np.random.default_rng(0), arms), THREAT
    ).create_tradeoff_rows()
    assert [row["on_frontier"] for row in rows] == [True, True, False, True, False]


def test_a_study_in_which_no_model_learns_recommends_nothing(noise):
    results = run_study(noise, defenses=["none", {"kind": "local_dp", "epsilon": 1}])
    assert results.summary["model_learned"].eq(False).all()
    assert results.recommendation["cell"].isna().all()
    assert results.recommendation["reason"].str.startswith("No model learned").all()
    assert list_statements(results)[0].verdict == "No model learned."


def test_repeated_rows_of_a_subject_do_not_count_as_learning():
    rng = np.random.default_rng(0)
    game = make_game([1000])
    subjects = np.arange(1000) // 25
    game = GameBySubject(
        replace(game.population, subjects=subjects), game.settings, game.partition, 0
    )
    # A gain of 0.1 is 4.5 standard errors of 500 independent rows, but 0.9 of 20 subjects.
    verdicts = []
    for accumulator in map(UtilityAccumulator, (make_game([1000]), game)):
        for trial in range(20):
            columns = {"gain": rng.normal(0.1, 0.01, 1), "gain_variance": np.array([0.25 / 500])}
            accumulator.add_trial(trial, {"all": columns})
        verdicts.append(accumulator.create_summary_columns()["model_learned"])
    assert verdicts == [True, False]


def test_an_alarm_at_one_epsilon_excludes_the_mechanism_at_all(scenario_dict, monkeypatch):
    monkeypatch.setattr(Mechanism, "noise_deviation", property(lambda _: 1e-6))
    results = run_study(
        scenario_dict,
        defenses=[{"kind": "local_dp", "epsilon": [0.1, 50]}],
        audit={"canaries": 50, "guesses": 30, "runs": 1, "kinds": ["gradient"]},
        federation={"clients": 1, "rounds": 2, "local_steps": 30},
        data={**scenario_dict["data"], "scaling": "standard"},
        recommendation={"max_advantage": 1, "max_utility_loss": 1},
    )
    assert results.audit["alarm"].tolist() == [True, False]
    assert results.recommendation["reason"].str.contains("ALARM").all()


@pytest.mark.parametrize(
    ("attacks", "sections", "objection"),
    [
        (["negated_loss"], {}, "ranks non-members first"),
        (["constant"], {}, "in rounds.csv loss reaches an advantage of 0."),
        (
            ["loss", {"kind": "cross_client", "observer": "server"}],
            {"sweep": {"federation.clients_per_round": [4, 2]}},
            "cross_client cannot run there",
        ),
    ],
)
def test_evidence_of_a_stronger_attack_disqualifies(
    noise, attacks, sections, objection, monkeypatch
):
    monkeypatch.setattr(fedmia.Attack, "kinds", dict(fedmia.Attack.kinds))

    class NegatedLoss(fedmia.Attack):
        kind: str = "negated_loss"

        def observe(self, view):
            return view.losses

    class Constant(fedmia.Attack):
        kind: str = "constant"

        def observe(self, view):
            return 0 * view.losses

    federation = {"clients": 4, "rounds": 2, "local_steps": 30}
    results = run_study(noise, attacks=attacks, federation=federation, **sections)
    assert objection in results.tradeoff["objection"].iloc[-1]


@pytest.fixture(scope="module")
def study(tmp_path_factory):
    scenario = fedmia.Scenario(
        trials=6,
        combine=False,
        attacks=["loss", "entropy", "blind", {"kind": "update_cosine", "observer": "server"}],
        candidates=800,
        data={"name": "rand"},
        game={"member_groups": ["1", "2"], "members": 400},
        federation={"clients": 2, "rounds": 3},
        model={"hidden": [16]},
        defenses=[
            "none",
            {"kind": "local_dp", "noise_multiplier": 2},
            {"kind": "central_dp", "noise_multiplier": 0.05},
        ],
        recommendation={"max_advantage": 0.5, "max_utility_loss": 0.1},
        sweep={"game.kind": ["mixture", "iid"]},
    )
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("fedmia.report.page._MAX_FIGURES", 0)
        return scenario, fedmia.run(scenario, tmp_path_factory.mktemp("out"), workers=1)


def test_comparisons_are_paired_tests_of_the_trials_table(study):
    _, results = study
    comparisons = results.comparisons
    assert set(zip(comparisons["baseline_cell"], comparisons["cell"], strict=True)) == {
        (0, 1),
        (0, 2),
        (1, 2),
        (3, 4),
        (3, 5),
        (4, 5),
    }
    trials = results.trials.query("against == 'outsiders' and attack != 'blind'")

    def select_advantages(cell):
        table = trials[trials["cell"] == cell].pivot(
            index="trial", columns="attack", values="advantage"
        )
        return [table.loc[trial, table[:trial].sum().idxmax()] for trial in range(1, 6)]

    aurocs = trials.drop_duplicates(["cell", "trial"]).set_index("cell")["held_out_auroc"]
    rows = comparisons.query("cell == 1 and observer == 'server' and against == 'outsiders'")
    for metric, test in (
        ("advantage", stats.ttest_rel(select_advantages(1), select_advantages(0))),
        ("held_out_auroc", stats.ttest_rel(aurocs[1], aurocs[0])),
    ):
        [interval] = rows[rows["metric"] == metric][
            ["difference_low", "difference_high"]
        ].to_numpy()
        assert interval == pytest.approx(test.confidence_interval())


def test_the_recommendation_omits_the_control_and_counts_only_a_covering_epsilon(study):
    _, results = study
    assert not results.recommendation.duplicated(["observer", "against"]).any()
    assert set(results.recommendation["game"]) == {"mixture"}
    epsilons = results.tradeoff.query("cell == 2 and against == 'held_out'").set_index("observer")
    assert epsilons["epsilon"]["model"] < epsilons["epsilon"]["server"] == math.inf
    assert set(results.tradeoff.query("against == 'outsiders'")["epsilon"]) == {math.inf}


@pytest.mark.parametrize(
    "name", ["summary", "recommendation", "tradeoff", "comparisons", "utility", "rounds", "cost"]
)
def test_each_table_is_stored(study, name):
    _, results = study
    loaded = getattr(fedmia.load(results.folder), name)
    pd.testing.assert_frame_equal(loaded, getattr(results, name), check_dtype=False)


def test_a_round_has_the_epsilon_and_utility_of_a_study_that_stops_there(study):
    scenario, results = study
    shorter = scenario.replace(
        {"federation.rounds": 2, "game.kind": "mixture", "attacks": ["loss"]}
    )
    expected = fedmia.run(shorter, workers=1).summary.query("against == 'outsiders'")
    rows = results.rounds.query("round == 2 and observer == 'model' and against == 'outsiders'")
    assert rows["epsilon"].tolist() == pytest.approx(expected["epsilon"].tolist())
    for column in ("held_out_auroc", "advantage"):
        assert rows[column].tolist() == pytest.approx(expected[column].tolist(), abs=0.04)


def test_bytes_sent_count_every_weight_of_every_update(study):
    _, results = study
    update_bytes = sum(array.nbytes for array in results.weights(0, 0).values())
    assert set(results.cost["bytes_sent"]) == {2 * 3 * update_bytes}
    assert (results.cost["training_seconds"] > 0).all()
