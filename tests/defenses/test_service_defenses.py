"""The defenses that are fitted at the service, and the attacks that know them."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from scipy import stats
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import roc_auc_score

import fedmia
from fedmia.core.errors import TrainingError
from fedmia.defenses import Defense
from fedmia.defenses.base import PredictionContext
from fedmia.defenses.row_index import RowIndex
from fedmia.defenses.service_context import ServiceContext
from fedmia.planning.plan import plan_study
from fedmia.simulation.service import PredictionService
from tests.defenses.registry import DEFAULT_DEFENSES
from tests.defenses.test_output_defenses import LOGITS, serve_logits
from tests.defenses.test_registry import LOCAL_DP, create_scenario
from tests.support import CPU, run_study

FEATURES = torch.rand(6000, 4, generator=torch.Generator().manual_seed(1))
IS_MEMBER = np.arange(6000) < 3000
# Every member is classified correctly, and 60% of the other rows.
LABELS = (LOGITS.argmax(dim=1) + torch.tensor(~IS_MEMBER & (np.arange(6000) % 5 < 2))) % 5


def create_context(train_models=None, **fields):
    return ServiceContext(
        **{
            "rng": np.random.default_rng(0),
            "features": FEATURES,
            "feature_spans": torch.ones(4),
            "labels": LABELS,
            "logits": LOGITS,
            "members": np.split(np.arange(3000), [1000]),
            "reserves": np.split(np.arange(3000, 5000), [1000]),
            "train_models": train_models,
            **fields,
        }
    )


def fit_and_serve(config, context, features=FEATURES):
    defense = Defense.from_config(config)
    state = defense.fit_service(context)
    return defense.serve(LOGITS, PredictionContext(np.random.default_rng(1), None, features, state))


def test_order_preserving_keeps_the_order_and_returns_a_sorted_dirichlet_sample():
    for concentration in (0.05, 1):
        outputs = serve_logits("order_preserving", concentration=concentration)
        assert torch.equal(outputs.argsort(dim=1), LOGITS.argsort(dim=1))
        log_gammas = stats.loggamma.rvs(concentration, size=(6000, 5), random_state=1)
        expected = torch.from_numpy(log_gammas).log_softmax(dim=1).amin(dim=1)
        assert stats.ks_2samp(outputs.amin(dim=1), expected).pvalue > 0.001


def test_output_perturbation_keeps_the_label_and_misleads_the_substitute_attack():
    outputs = fit_and_serve({"kind": "output_perturbation"}, create_context())
    assert torch.equal(outputs.argmax(dim=1), LOGITS.argmax(dim=1))
    classifier = DEFAULT_DEFENSES["output_perturbation"].fit_service(create_context())
    undefended_auc, defended_auc = (
        roc_auc_score(IS_MEMBER, classifier(logits)[:, 0]) for logits in (LOGITS, outputs)
    )
    assert undefended_auc > 0.8
    assert defended_auc == pytest.approx(0.5, abs=0.1)


@pytest.mark.parametrize("reformer", ["conditional_vae", "autoencoder"])
@pytest.mark.parametrize(("swap_labels", "expected_advantage"), [(True, 0), (False, 0.4)])
def test_purifier_swaps_away_the_advantage_of_correctness(
    reformer, swap_labels, expected_advantage
):
    config = {"kind": "purifier", "reformer": reformer, "swap_labels": swap_labels}
    is_correct = (fit_and_serve(config, create_context()).argmax(dim=1) == LABELS).numpy()
    held_out_accuracy = is_correct[5000:].mean()
    assert held_out_accuracy == pytest.approx(0.6, abs=0.03)
    advantage = is_correct[IS_MEMBER].mean() - held_out_accuracy
    assert advantage == pytest.approx(expected_advantage, abs=0.03)


@pytest.mark.parametrize("sizes", [(17, 4, 0, 9), (1, 1, 1, 1, 1), (5,)])
def test_shards_partition_each_client_and_are_balanced(sizes):
    members = np.split(np.arange(sum(sizes)), np.cumsum(sizes)[:-1])
    shards = create_context(members=members).split_members(5)
    for client_members, client_shards in zip(members, zip(*shards, strict=True), strict=True):
        assert sorted(np.concatenate(client_shards)) == client_members.tolist()
    assert np.ptp([sum(map(len, shard)) for shard in shards]) <= 1
    with pytest.raises(TrainingError, match="at least 40 members"):
        create_context(members=members).split_members(40)


@pytest.mark.parametrize("radius", [0, 1e-4, 0.05])
def test_row_index_matches_brute_force(radius):
    spans = torch.tensor([1.0, 10, 100, 1])
    features = torch.cat([(FEATURES[:200] < 0.5).float(), FEATURES[200:600]]) * spans
    groups = [np.arange(5), np.arange(200, 400), np.arange(0)]
    index = RowIndex(create_context(features=features, feature_spans=spans), groups, radius)
    queries = torch.cat([features, -features, features + 1e-5 * spans, features + 0.02 * spans])
    for group, actual in zip(groups, index.find_matches(queries), strict=True):
        distances = ((queries[:, None] - features[group]) / spans).norm(dim=2)
        assert torch.equal(actual, (distances <= radius).any(dim=1))


def test_answer_to_a_member_does_not_depend_on_its_shards_model():
    matrices = torch.randn(5, 4, 5)
    shard_rows = []

    def train_models(shards):
        shard_rows[:] = map(np.concatenate, shards)
        return [lambda features, matrix=matrix: features @ matrix for matrix in matrices]

    before = fit_and_serve({"kind": "ensemble_exclusion"}, create_context(train_models))
    expected = (FEATURES @ matrices).softmax(dim=2).mean(dim=0)
    torch.testing.assert_close(before.softmax(dim=1)[~IS_MEMBER], expected[~IS_MEMBER])
    matrices[2] = torch.randn(4, 5)
    after = fit_and_serve({"kind": "ensemble_exclusion"}, create_context(train_models))
    assert np.flatnonzero((before == after).all(dim=1)).tolist() == sorted(shard_rows[2])


def test_stacking_matches_scikit_learn_on_the_rows_that_no_base_model_saw():
    matrices = 4 * torch.randn(2, 4, 5)
    labels = FEATURES @ matrices.sum(dim=0) + torch.randn(6000, 5) - 2 * matrices.sum((0, 1)) / 4
    labels = torch.where(torch.arange(6000) % 4 == 0, torch.arange(6000) // 4 % 5, labels.argmax(1))
    base_rows = []

    def train_models(shards):
        base_rows.extend(map(np.concatenate, shards))
        return [lambda features, matrix=matrix: features @ matrix for matrix in matrices]

    actual = fit_and_serve({"kind": "model_stacking"}, create_context(train_models, labels=labels))
    row_indices = np.setdiff1d(np.arange(3000), np.concatenate(base_rows))
    assert len(row_indices) == 1000
    inputs = torch.cat(list((FEATURES @ matrices).softmax(dim=2)), dim=1)
    regression = LogisticRegression(tol=1e-6).fit(inputs[row_indices], labels[row_indices])
    assert np.abs(actual.softmax(dim=1).numpy() - regression.predict_proba(inputs)).mean() < 0.003


def test_changing_a_record_changes_only_its_own_shards_model():
    [cell_plan] = plan_study(create_scenario({"kind": "model_stacking"}), 1)
    table = cell_plan.game.population.table

    def train_shard_models(changed_shard):
        features = table.features.copy()
        trainer = cell_plan.create_trainer(CPU, replace(table, features=features))
        service = PredictionService(cell_plan, trainer, 0, lambda: np.zeros((len(table), 10)))
        context = service._create_context(service.defenses[0], np.random.default_rng(0))
        shards = context.split_members(3)
        features[shards[changed_shard][0][0]] = 1
        queries = torch.from_numpy(table.features[:20])
        return [predict(queries) for predict in context.train_models(shards[:2])]

    outputs = zip(train_shard_models(2), train_shard_models(1), strict=True)
    assert [torch.equal(*pair) for pair in outputs] == [True, False]


@pytest.mark.parametrize("kind", ["ensemble_exclusion", "model_stacking"])
@pytest.mark.parametrize("other", [LOCAL_DP, {"kind": "digestive"}, {"kind": "top_k"}], ids=str)
def test_sharded_service_rejects_defenses_that_it_would_ignore(kind, other):
    with pytest.raises(fedmia.InputError, match="cannot combine"):
        plan_study(create_scenario({**other, "with": [{"kind": kind}]}), 1)


def test_no_bound_applies_to_a_service_that_is_fitted_to_the_members(scenario_dict, monkeypatch):
    monkeypatch.setattr(Defense, "kinds", dict(Defense.kinds))

    class MemberOffset(Defense):
        kind: str = "member_offset"

        def fit_service(self, context):
            return context.logits[context.members[0]].mean()

        def serve(self, logits, context):
            return logits + context.service_state

    kinds = ["purifier", "output_perturbation", "member_offset", "order_preserving"]
    summary = run_study(
        scenario_dict,
        trials=1,
        game={"reserve": 0.2},
        attacks=["loss", {"kind": "loss", "observer": "service"}],
        defenses=[{**LOCAL_DP, "with": [{"kind": kind}]} for kind in kinds],
    ).summary.query("against == 'held_out'")
    applies = summary.pivot(index="cell", columns="observer", values="bound_applies")
    assert applies["model"].all()
    assert applies["service"].tolist() == [False, False, False, True]
    assert DEFAULT_DEFENSES["ensemble_exclusion"].serves_from_members


def test_neighbor_queries_defeat_services_that_recognize_members(noise):
    kinds = ("loss", "correctness", "neighbor_margin", "neighbor_difference")
    summary = run_study(
        noise,
        trials=3,
        game={"reserve": 0.2},
        subpopulations={"kind": "random", "groups": 2},
        federation={"clients": 1, "rounds": 1, "local_steps": 100},
        attacks=[{"kind": kind, "observer": "service"} for kind in kinds],
        defenses=[{"kind": "ensemble_exclusion", "radius": [0, 0.005]}, {"kind": "purifier"}],
    ).summary.query("against == 'held_out'")
    advantages = summary.pivot(index="cell", columns="attack", values="advantage")
    assert (advantages["correctness"].abs() < 0.15).all()
    assert (advantages["loss"][:2].abs() < 0.15).all()
    assert (advantages["neighbor_difference"][:2] > 0.95).all()
    assert advantages["neighbor_margin"][2] > 0.5
