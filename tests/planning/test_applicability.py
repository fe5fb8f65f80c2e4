"""Which bounds apply to each observer, and which settings are incompatible."""

import pytest

from fedmia import InputError, Scenario
from fedmia.config.cells import expand_cells
from fedmia.planning.applicability import select_guarantee
from fedmia.planning.plan import plan_study
from tests.support import run_study

RECORD_DP = {"kind": "local_dp", "epsilon": 2}
CLIENT_DP = {**RECORD_DP, "unit": "client"}
CENTRAL_DP = {"kind": "central_dp", "epsilon": 1}
GAMES = {
    "sampled groups, one per client": {"game.member_groups": 2, "federation.partition": "group"},
    "fixed groups, one per client": {
        "game.member_groups": ["0", "1"],
        "federation.partition": "group",
    },
    "sampled groups, iid partition": {"game.member_groups": 2},
}


def select_guarantees(scenario_dict, defense, game, attacks=None):
    attacks = attacks or [
        {"kind": "loss", "observer": observer} for observer in ("model", "participant", "server")
    ]
    scenario_dict |= {
        "trials": 1,
        "attacks": attacks,
        "defenses": [defense],
        "subpopulations": {"kind": "random", "groups": 4},
    }
    [cell_plan] = plan_study(Scenario.from_dict(scenario_dict).replace(GAMES[game]), 1)
    return {
        (
            attack_instance.attack.observer,
            attack_instance.variant.name,
            comparison,
        ): select_guarantee(cell_plan, attack_instance, comparison)
        for attack_instance in cell_plan.attack_instances
        for comparison in ("held_out", "outsiders")
    }


@pytest.mark.parametrize("game", GAMES)
@pytest.mark.parametrize("defense", [RECORD_DP, CLIENT_DP, CENTRAL_DP], ids=str)
def test_bounds_apply_as_the_method_documents(scenario_dict, defense, game):
    for (observer, _, comparison), guarantee in select_guarantees(
        scenario_dict, defense, game
    ).items():
        hides_groups = defense != RECORD_DP and game == "sampled groups, one per client"
        sees_updates = (defense, observer) == (CENTRAL_DP, "server")
        expected = (comparison == "held_out" or hides_groups) and not sees_updates
        assert ("tight" in guarantee.applicable_bounds, bool(guarantee.note)) == (expected, True)


def test_no_bound_applies_to_attacks_with_the_training_loss_or_client_state(scenario_dict):
    defense = {"kind": "digestive", "with": [CLIENT_DP]}
    for (_, variant_name, _), guarantee in select_guarantees(
        scenario_dict, defense, "sampled groups, one per client"
    ).items():
        assert bool(guarantee.applicable_bounds) == (variant_name != "own")
    guarantees = select_guarantees(
        scenario_dict, CENTRAL_DP, "sampled groups, one per client", ["mean_loss"]
    )
    assert not any(guarantee.applicable_bounds for guarantee in guarantees.values())


def test_each_row_of_a_combination_gets_the_strongest_guarantee_that_applies(scenario_dict):
    summary = run_study(
        scenario_dict,
        attacks=["loss", {"kind": "loss_series", "observer": "server"}],
        federation={"partition": "group", "rounds": 2},
        defenses=[{**RECORD_DP, "epsilon": [0.5, 2], "with": [CENTRAL_DP]}],
    ).summary
    assert set(summary["defense"]) == {"local_dp+central_dp"}
    # In each cell: the model against held-out records and outsiders, then the server.
    assert summary["epsilon"].tolist() == pytest.approx([0.5, 1, 0.5, 0.5, 1, 1, 2, 2], rel=0.01)
    assert summary["bound_applies"].tolist() == [True, True, True, False] * 2


def create_cells(**sections):
    return expand_cells(Scenario.from_dict({"data": {"name": "rand"}, **sections}))


def create_server_attack(kind):
    return {"attacks": [{"kind": kind, "observer": "server"}]}


@pytest.mark.parametrize(
    ("sections", "message"),
    [
        (
            {"defenses": [{**RECORD_DP, "with": ["digestive"]}]},
            "defenses.0: record-level DP cannot",
        ),
        ({"defenses": [{"kind": "digestive", "with": [RECORD_DP]}]}, "outside the clipping"),
        (
            {"defenses": [{**RECORD_DP, "with": [CLIENT_DP]}]},
            "cannot combine local_dp with local_dp",
        ),
        (
            {"defenses": [{**RECORD_DP, "with": [{**CENTRAL_DP, "clp": 1}]}]},
            "defenses.0.with.0.clp: unk",
        ),
        ({"defenses": [{**CENTRAL_DP, "kind": ["local_dp", "central_dp"]}]}, "cannot be a list"),
        (
            {"defenses": [{**RECORD_DP, "with": CENTRAL_DP}]},
            "defenses.0.with: should be a valid list",
        ),
        *(
            ({"defenses": [CENTRAL_DP], "federation": {"strategy": kind}}, f"{kind} would void")
            for kind in ("fedmedian", "fedtrimmedavg", "krum")
        ),
        ({"federation": {"strategy": "krum", "secure_aggregation": True}}, "aggregation hides"),
        ({"federation": {"strategy": "krum", "clients": 2}}, "at least 3 clients"),
        ({"federation": {"strategy": "fedtrimmedavg", "clients": 3}}, "would trim none"),
        ({"federation": {"strategy": {"kind": "fedavg", "eta": 1}}}, "strategy.eta: unknown key"),
        ({"attacks": ["update_cosine"]}, "needs the observer participant or server"),
        (
            {**create_server_attack("source"), "federation": {"secure_aggregation": True}},
            "cannot run source",
        ),
        (
            {**create_server_attack("cross_client"), "federation": {"clients": 2}},
            "at least 3 clients",
        ),
        (
            {
                "attacks": [{"kind": "loss", "observer": "participant"}],
                "federation": {"clients": 1},
            },
            "needs another client",
        ),
    ],
)
def test_incompatible_settings_are_rejected_with_the_reason(sections, message):
    with pytest.raises(InputError, match=message):
        create_cells(**sections)


def test_lists_and_overrides_apply_to_combined_defenses():
    defense = {
        "kind": "digestive",
        "distance_weight": [0, 1],
        "with": [{**CENTRAL_DP, "epsilon": [1, 2]}],
    }
    sweep = {"defenses.clip": [3], "federation.strategy.proximal_mu": [0.5]}
    cells = create_cells(
        defenses=["none", defense], federation={"strategy": "fedprox"}, sweep=sweep
    )[1:]
    assert [
        (
            cell.swept_settings["defense.distance_weight"],
            cell.swept_settings["defense.central_dp.epsilon"],
        )
        for cell in cells
    ] == [(0, 1), (0, 2), (1, 1), (1, 2)]
    assert {cell.defense.defenses[1].clip for cell in cells} == {3}
    assert {cell.scenario.federation.strategy.proximal_mu for cell in cells} == {0.5}
