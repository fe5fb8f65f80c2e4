"""Scenario validation, overrides and the expansion into cells."""

import math

import pytest

from fedmia import InputError, Scenario
from fedmia.config.cells import expand_cells
from fedmia.config.overrides import parse_assignments

RAND = {"data": {"name": "rand"}}


def create_cells(**sections):
    return expand_cells(Scenario.from_dict({**RAND, **sections}))


def create_dp_section(**settings):
    return {"defenses": [{"kind": "local_dp", **settings}]}


def test_only_the_data_is_required():
    [cell] = create_cells()
    scenario = cell.scenario
    assert (scenario.subpopulations.kind, scenario.subpopulations.column) == ("column", "site")
    assert (scenario.game.member_groups, scenario.game.member_share) == (1, 0.5)
    assert ([attack.kind for attack in scenario.attacks], cell.defense.name) == (["loss"], "none")
    [cell] = create_cells(data={"path": "a.csv", "label": "y"})
    assert cell.scenario.subpopulations.kind == "kmeans"


def test_all_errors_are_reported_together_with_the_closest_key():
    with pytest.raises(InputError) as raised:
        create_cells(
            trails=3,
            attacks=["loss", "entropie"],
            federation={"round": 2, "clients": 0},
            defenses=[{"kind": "none"}, {"kind": "local_dp", "epsilon": [1, -1], "clipp": 2}],
        )
    assert set(raised.value.errors) >= {
        "trails: unknown key; did you mean 'trials'?",
        "attacks.1: unknown kind 'entropie'; did you mean 'entropy'?",
        "federation.round: unknown key; did you mean 'rounds'?",
        "federation.clients: should be greater than or equal to 1, not 0",
        "defenses.1.clipp: unknown key; did you mean 'clip'?",
    }


@pytest.mark.parametrize(
    ("sections", "message"),
    [
        *(
            (create_dp_section(epsilon=value), "defenses.0.epsilon")
            for value in (0, -1, math.nan, True)
        ),
        *((create_dp_section(epsilon=1, delta=value), "defenses.0.delta") for value in (0, 1, 2)),
        (create_dp_section(), "either epsilon or noise_multiplier"),
        (create_dp_section(epsilon=1, noise_multiplier=1), "either epsilon or noise_multiplier"),
        (create_dp_section(epsilon=[]), "defenses.0: its lists"),
        ({"defenses": {"kind": "none"}}, r"\[\[defenses\]\]"),
        ({"attacks": ["loss", "loss"]}, "without duplicates"),
        ({"data": {"path": "a.csv"}}, "label is required"),
        ({"data": {"name": "rnad"}}, "did you mean 'rand'"),
        ({"game": {"members": 5, "member_share": 0.1}}, "not both"),
        ({"game": {"kind": "biased"}}, "needs bias"),
        ({"game": {"member_groups": 0}}, "game.member_groups"),
        ({"federation": {"local_steps": 1, "local_epochs": 1}}, "not both"),
        ({"federation": {"clients_per_round": 5}}, "at most federation.clients=4, got 5"),
        ({"federation": {"partition": "group", "clients": 3}}, "expected 1, got 3"),
        ({"federation": {"alpha": 0.5}}, "federation.alpha: has no effect"),
        ({"subpopulations": {"groups": 2}}, "subpopulations.groups: has no effect"),
        ({"training": {"learning_rate": math.inf}}, "training.learning_rate"),
        ({"sweep": {"game.knid": ["iid"]}}, "game.knid: unknown key; did you mean 'kind'"),
        ({"federation": {"partition": "iid"}, "sweep": {"federation.alpha": [1, 2]}}, "no effect"),
        ({"sweep": {"game.members": [9], "game.member_share": [0.1]}}, "overwrite each other"),
        ({"sweep": {"game": [{"members": 9}]}}, "sweep its keys one by one"),
        ({"sweep": {"game.kind": "iid"}}, "sweep.game.kind"),
        ({"sweep": {"seed": list(range(200)), "trials": list(range(1, 200))}}, "over the limit"),
    ],
)
def test_an_invalid_setting_is_named_in_the_error(sections, message):
    with pytest.raises(InputError, match=message):
        create_cells(**sections)


def test_defense_grids_are_crossed_with_the_sweep():
    expanded_cells = create_cells(
        defenses=[{"kind": "none"}, {"kind": "local_dp", "epsilon": [1, math.inf]}],
        sweep={"training": {"optimizer": ["adam", "sgd"]}},
    )
    assert [cell.swept_settings for cell in expanded_cells] == [
        {**defense, "training.optimizer": optimizer}
        for optimizer in ("adam", "sgd")
        for defense in ({}, {"defense.epsilon": 1}, {"defense.epsilon": math.inf})
    ]
    assert [cell.scenario.training.learning_rate for cell in expanded_cells] == [0.01] * 3 + [
        0.3
    ] * 3


def test_overrides_replace_values_and_exclusive_settings(tmp_path):
    path = tmp_path / "study.toml"
    path.write_text(
        """
        data = { path = "a.csv", label = "y" }
        game = { members = 10 }
        defenses = [{ kind = "none" }, { kind = "local_dp", epsilon = [1, 2] }]
        sweep = { "game.kind" = ["mixture", "iid"] }
        """,
        encoding="utf-8-sig",
    )
    assignments = ["game.member_share=0.25", "game.kind=iid", "model.hidden=[4, 4]"]
    assignments += ["defenses.1.noise_multiplier=3", "defenses.clip=0.5"]
    scenario = Scenario.from_file(path, parse_assignments(assignments))
    assert scenario.data.path == tmp_path / "a.csv"
    assert (scenario.game.kind, scenario.game.members, scenario.sweep) == ("iid", None, {})
    assert scenario.model.hidden == (4, 4)
    [defense] = scenario.defenses[1][0].defenses
    assert (defense.epsilon, defense.noise_multiplier, defense.clip) == (None, 3, 0.5)


@pytest.mark.parametrize(
    "assignment", ["trials", "seed.x=1", "defenses.4.clip=1", "defenses.clp=1"]
)
def test_an_invalid_override_is_named_in_the_error(assignment):
    scenario = Scenario.from_dict({**RAND, **create_dp_section(epsilon=1), "seed": 1})
    with pytest.raises(InputError, match=assignment.partition("=")[0]):
        scenario.replace(parse_assignments([assignment]))


def test_a_swept_defense_index_addresses_the_entire_grid():
    defense_entries = [
        {"kind": "none"},
        {"kind": "local_dp", "epsilon": [1, 2], "delta": [1e-5, 1e-6]},
    ]
    expanded_cells = create_cells(defenses=defense_entries, sweep={"defenses.1.clip": [0.1, 5]})
    private_cells = [cell for cell in expanded_cells if cell.defense.name == "local_dp"]
    assert len({cell.defense for cell in private_cells}) == len(private_cells) == 8
    assert all(
        cell.defense.defenses[0].clip == cell.swept_settings["defenses.1.clip"]
        for cell in private_cells
    )


@pytest.mark.parametrize(
    ("swept_key", "overridden_key", "sweep_is_retained"),
    [
        ("game.members", "game.member_share", False),
        ("defenses.epsilon", "defenses.0.noise_multiplier", False),
        ("defenses.0.epsilon", "defenses.1.epsilon", True),
        ("game.members", "seed", True),
    ],
)
def test_an_override_is_not_undone_by_the_sweep(swept_key, overridden_key, sweep_is_retained):
    defense_entries = 2 * create_dp_section(epsilon=1)["defenses"]
    scenario = Scenario.from_dict(
        {**RAND, "defenses": defense_entries, "sweep": {swept_key: [5, 6]}}
    )
    assert bool(scenario.replace({overridden_key: 1}).sweep) == sweep_is_retained


def test_a_scenario_built_in_code_raises_the_same_errors():
    with pytest.raises(InputError) as raised:
        Scenario(data={"name": "rand"}, trails=5, self=1, game={"members": -1})
    assert sorted(error.split(":")[0] for error in raised.value.errors) == [
        "game.members",
        "self",
        "trails",
    ]
