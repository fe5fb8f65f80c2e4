"""No table shows a finite ε for an attack, a record or a mechanism that it does not cover."""

import math
from dataclasses import replace

import pytest

import fedmia
from fedmia.extension import GaussianDefense
from fedmia.planning.applicability import select_guarantee
from fedmia.planning.plan import plan_study
from tests.support import run_study

CENTRAL_DP = {"kind": "central_dp", "epsilon": 1}
TRAINING_FUNCTION = """
import torch

CACHE = {}


def train(model, loader):
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    for features, labels in loader:
        inputs = features - CACHE.setdefault("mean", features.mean(0))
        torch.nn.functional.cross_entropy(model(inputs), labels).backward()
        optimizer.step()
"""


@pytest.fixture(autouse=True)
def isolated_registries(monkeypatch):
    for family in (fedmia.Attack, fedmia.Defense):
        monkeypatch.setattr(family, "kinds", dict(family.kinds))


def test_a_fine_tuned_model_has_no_epsilon_and_exposes_the_members(noise):
    defenses = [CENTRAL_DP, {"kind": "teacher_voting", "epsilon": 1, "teachers": 2, "epochs": 1}]
    federation = {"clients": 2, "rounds": 1, "local_steps": 1, "fine_tune_epochs": 100}
    results = run_study(
        noise, trials=2, defenses=defenses, federation=federation, game={"reserve": 0.2}
    )
    for table in (results.rounds, results.tradeoff):
        assert set(table["epsilon"]) == {math.inf}
    rows = results.summary.query("against == 'held_out'").set_index(["defense", "knowledge"])
    assert rows["advantage"]["teacher_voting", "personal"] > 0.5
    assert "does not cover the reserve" in rows["bound_note"]["teacher_voting", "shared"]


@pytest.mark.parametrize(
    ("input_attack", "is_covered"),
    [
        ("loss", True),
        ("mean_loss", False),
        ({"kind": "update_cosine", "observer": "server"}, False),
        ({"kind": "update_cosine", "observer": "participant"}, False),
    ],
)
def test_the_bounds_need_every_input_to_be_covered(scenario_dict, input_attack, is_covered):
    class Relay(fedmia.Attack):
        kind: str = "relay"

        def uses_scores_of(self, other):
            return True

    scenario = fedmia.Scenario(
        **scenario_dict, attacks=[input_attack, "relay"], defenses=[CENTRAL_DP]
    )
    [cell_plan] = plan_study(scenario, 1)
    guarantee = select_guarantee(cell_plan, cell_plan.attack_instances[-1], "held_out")
    assert bool(guarantee.applicable_bounds) == is_covered


def test_a_user_defense_cannot_claim_another_base_mechanism(scenario_dict):
    class Amplified(GaussianDefense):
        kind: str = "amplified"

        @property
        def stage(self):
            return "update"

        def create_base_mechanism(self, default, setup):
            return replace(default, sampling_rate=0.01)

    with pytest.raises(fedmia.InputError, match="would change the accounting but not the training"):
        run_study(scenario_dict, defenses=[{"kind": "amplified", "epsilon": 1}])


def test_an_undefended_cell_does_not_hide_state_from_the_guard(scenario_dict, tmp_path):
    (tmp_path / "task.py").write_text(TRAINING_FUNCTION)
    federation = {"clients": 2, "rounds": 1, "train": f"{tmp_path}/task.py:train"}
    with pytest.raises(fedmia.InputError, match="could carry data past the DP noise"):
        run_study(scenario_dict, federation=federation, defenses=["none", CENTRAL_DP])
