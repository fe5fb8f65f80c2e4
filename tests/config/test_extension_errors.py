"""Invalid user classes and scenarios raise errors that name their cause."""

from typing import Any, ClassVar, Literal

import pytest

import fedmia
from fedmia.attacks.outputs import Loss
from fedmia.config.cells import expand_cells
from fedmia.config.overrides import parse_assignments
from tests.support import run_study


@pytest.fixture(autouse=True)
def restore_kinds(monkeypatch):
    for family in (fedmia.Attack, fedmia.Defense):
        monkeypatch.setattr(family, "kinds", dict(family.kinds))


def test_a_subclass_that_inherits_its_kind_replaces_nothing():
    class NegatedLoss(Loss):
        pass

    assert type(fedmia.Attack.from_config("loss")) is Loss
    with pytest.raises(
        ValueError, match=r"kind 'loss' is already registered by Loss. Give NegatedLoss"
    ):
        NegatedLoss()


@pytest.mark.parametrize(("family", "name"), [(fedmia.Attack, "loss"), (fedmia.Defense, "mixup")])
def test_a_duplicate_kind_is_an_error(family, name):
    with pytest.raises(fedmia.InputError, match=f"kind '{name}' is already registered by"):

        class Duplicate(family):
            kind: str = name


def test_a_class_may_be_defined_again():
    for _ in range(2):

        class Edited(fedmia.Attack):
            kind: str = "edited"

    assert type(fedmia.Attack.from_config("edited")) is Edited


def test_an_active_attack_needs_a_protocol_that_trains(scenario_dict):
    class NoProtocol(fedmia.RoundAttack):
        kind: str = "no_protocol"
        active: ClassVar[bool] = True

    class EmptyProtocol(NoProtocol):
        kind: str = "empty_protocol"

        def run_protocol(self, run):
            pass

    class InactiveProtocol(EmptyProtocol):
        kind: str = "inactive_protocol"
        active: ClassVar[bool] = False

    for kind, error, message in (
        ("no_protocol", fedmia.InputError, "override RoundAttack.run_protocol"),
        ("inactive_protocol", fedmia.InputError, "must both set `active`"),
        ("empty_protocol", fedmia.StudyError, "must train once, not 0 times"),
    ):
        with pytest.raises(error, match=message):
            run_study(scenario_dict, trials=1, attacks=[{"kind": kind, "observer": "server"}])


def test_an_exception_in_an_attack_or_a_mod_shows_its_file_and_line(scenario_dict):
    class Failing(fedmia.Attack):
        kind: str = "failing"

        def decide(self, statistics, history):
            return history.attack_state["absent"]

        def observe(self, view):
            return view.losses

    with pytest.raises(fedmia.StudyError, match=r"test_extension_errors.py, line \d+, in decide"):
        run_study(scenario_dict, trials=1, attacks=["failing"])
    with pytest.raises(fedmia.StudyError, match=r"user_flower_code.py, line \d+, in broken"):
        run_study(scenario_dict, trials=1, federation={"mods": ["tests.user_flower_code:broken"]})


def test_a_boolean_is_accepted_wherever_the_annotation_allows_it():
    class Flagged(fedmia.Attack):
        kind: str = "flagged"
        optional: bool | None = None
        anything: Any = None
        flags: tuple[bool, ...] = ()
        choice: Literal["auto", True] = "auto"
        count: int | None = None

    attack = Flagged(optional=True, anything=False, flags=[True], choice=True)
    assert (attack.optional, attack.anything, attack.flags) == (True, False, (True,))
    with pytest.raises(ValueError, match="cannot be true or false"):
        Flagged(count=True)


@pytest.mark.parametrize(
    ("name", "sibling"), [("name", "path"), ("hidden", "factory"), ("epsilon", "noise_multiplier")]
)
def test_an_override_preserves_the_other_arguments_of_user_code(scenario_dict, name, sibling):
    model = {"factory": "tests.user_models:mlp", "args": {name: 1, sibling: 2}}
    sweep = {f"model.args.{sibling}": [3]}
    scenario = fedmia.Scenario(**{**scenario_dict, "model": model, "sweep": sweep})
    updated_scenario = scenario.replace({f"model.args.{name}": 9})
    assert (updated_scenario.model.args, updated_scenario.sweep) == ({name: 9, sibling: 2}, sweep)


@pytest.mark.parametrize(
    ("sections", "key", "values"),
    [
        ({"game": {"kind": "biased"}}, "game.bias", [0.5, 0.9]),
        ({"defenses": [{"kind": "local_dp"}]}, "defenses.epsilon", [1, 2]),
        ({"data": {"path": "patients.csv"}}, "data.label", ["diagnosis", "ward"]),
    ],
)
def test_a_required_setting_may_come_from_the_sweep(scenario_dict, sections, key, values):
    scenario = fedmia.Scenario(**{**scenario_dict, **sections, "sweep": {key: values}})
    assert [cell.swept_settings[key] for cell in expand_cells(scenario)] == values


@pytest.mark.parametrize(
    "text",
    ["a = " + "[" * 5000 + "]" * 5000, "a" + ".a" * 200 + " = 1", "a = " + "[" * 99 + "]" * 99],
    ids=["arrays", "keys", "parsable"],
)
def test_deep_nesting_is_one_error(tmp_path, text):
    (tmp_path / "study.toml").write_text(text)
    with pytest.raises(fedmia.InputError, match=r"nested more than 32 levels deep|is not TOML"):
        fedmia.Scenario.from_file(tmp_path / "study.toml")
    with pytest.raises(fedmia.InputError, match=r"nested|at most 32 segments"):
        fedmia.Scenario.from_file("smoke", parse_assignments([text]))


@pytest.mark.parametrize(
    ("base", "name", "expected_name"),
    [
        (fedmia.Attack, "use_history", "uses_history"),
        (fedmia.Attack, "sees_model", "uses_model"),
        (fedmia.Defense, "change_loss", "change_losses"),
        (fedmia.Defense, "keep_label", "keeps_label"),
    ],
)
def test_a_misspelled_override_is_an_error(base, name, expected_name):
    def define_class(*names):
        annotations = dict.fromkeys(names, ClassVar[bool])
        members = {"__module__": __name__, "__annotations__": annotations}
        return type(base)("Custom", (base,), members | dict.fromkeys(names, False))

    with pytest.raises(fedmia.InputError, match=f"Custom.{name} .* did you mean '{expected_name}'"):
        define_class(name)
    assert issubclass(define_class(name, expected_name, "is_verbose"), base)
