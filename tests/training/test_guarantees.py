"""An ε is stated only for the mechanism that training executed, whatever user code does."""

import math
from dataclasses import replace
from typing import ClassVar

import pytest
import torch
from hypothesis import HealthCheck, assume, example, given, settings
from hypothesis import strategies as st

import fedmia
from fedmia.core.errors import PrivacyError
from fedmia.defenses.gaussian import GaussianDefense
from fedmia.planning.hook_checks import check_hooks
from fedmia.planning.plan import plan_study
from fedmia.privacy.mechanism import Guarantee
from fedmia.training.backends.module.runner import get_runner
from fedmia.training.hooks import Hooks
from fedmia.training.record_step import PrivateStep
from tests.layers import LEAKING_LAYERS, PRIVATE_LAYERS
from tests.support import (
    CPU,
    Recorder,
    create_job,
    make_federation,
    make_random_table,
    make_trainer,
    run_study,
    train_federations,
)
from tests.training.test_modules import DEVICES, RECORD, create_trainer, find_errors

RECORD_DP = {"kind": "local_dp", "noise_multiplier": 4}
global_batches = []


@pytest.fixture(autouse=True)
def restore_kinds(monkeypatch):
    monkeypatch.setattr(fedmia.Defense, "kinds", dict(fedmia.Defense.kinds))


@pytest.fixture
def scenario(scenario_dict):
    return {**scenario_dict, "trials": 1}


def add_noise(self, step):
    step.features = step.features + 0.1 * step.normal(5, by_record=True)


def branch_on_value(self, step):
    rows = [row if row[0] > 0.5 else 1 - row for row in step.features.flatten(0, 1)]
    step.features = torch.stack(rows).view_as(step.features)


def weight_losses(self, step, logits, losses):
    return 50 * losses * (1 + step.features[:, :, 0]) + logits.square().sum(dim=1)


def center_batch(self, step):
    step.features = step.features - step.features.mean(dim=1, keepdim=True)


def center_outliers(self, step):
    if step.features.max() > 2:
        center_batch(self, step)


def scale_by_batch_size(self, step, logits, losses):
    return losses / step.record_mask.sum()


def scale_record_mask(self, step):
    step.record_mask = 10 * step.record_mask


def write_weights(self, step):
    step.weights[:, :5] += step.features.sum(dim=1)


def write_round_state(self, step):
    step.round_state["batch"] = step.features


def write_global(self, step):
    global_batches.append(1)


def duplicate_records(self, step):
    step.features = step.features.repeat(1, 2, 1)


def read_features(self, step, *tensors):
    step.trained[:, :5] += step.features.sum(dim=1)


def read_batch_size(self, step):
    step.trained.add_(step.uniform(by_record=True).shape[1])


def sample_in_batch_shape(self, step):
    step.features = step.features + step.normal(*step.features.shape[1:])


PRIVATE_HOOKS = [
    ("change_batch", add_noise),
    ("change_batch", branch_on_value),
    ("change_losses", weight_losses),
]
LEAKING_HOOKS = [
    ("change_batch", center_batch, "depends on the rest of the batch"),
    ("change_losses", scale_by_batch_size, "depends on the rest of the batch"),
    ("change_batch", scale_record_mask, "changes step.record_mask"),
    ("change_batch", write_weights, "changes step.weights"),
    ("change_batch", write_round_state, "step.round_state is read-only"),
    ("change_batch", write_global, "training changed the Python state of Custom"),
    ("change_batch", duplicate_records, "may not add or remove records"),
    ("change_batch", sample_in_batch_shape, "pass by_record=True"),
    ("after_step", read_batch_size, "step.record_mask is available only"),
    *(
        (name, read_features, r"step.features is available only.*test_guarantees.py, line \d+")
        for name in ("begin_round", "change_gradient", "after_step", "end_round", "change_update")
    ),
]
# These fail in PyTorch itself: the first two overwrite a tensor that autograd needs, and the
# third gives `Normal` an invalid scale on the outlier record.
INVALID_LAYER_PAIRS = [
    ["in_place", "in_place"],
    ["residual", "in_place"],
    ["stochastic", "stochastic"],
]


def define_defense(base=fedmia.Defense, **members):
    annotations = {"kind": str, "keeps_records_apart": ClassVar[bool]}
    namespace = {"kind": "custom", "keeps_records_apart": True, "__annotations__": annotations}
    return type(base)("Custom", (base,), {**namespace, "__module__": __name__, **members})


def create_hook(name, function, *_):
    return type("Custom", (Hooks,), {name: function})()


@settings(max_examples=30, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(
    layers=st.lists(st.sampled_from(3 * [*PRIVATE_LAYERS] + [*LEAKING_LAYERS]), max_size=2),
    hooks=st.lists(st.sampled_from(6 * PRIVATE_HOOKS + LEAKING_HOOKS), max_size=2),
    clip=st.sampled_from([0.01, 0.3]),
    row_count=st.integers(1, 20),
    seed=st.integers(0, 99),
    must_train=st.just(False),
)
@example(["offset", "gru"], PRIVATE_HOOKS, 0.01, 20, 0, True)
@example(["attention"], [("change_batch", center_outliers)], 0.01, 20, 1, True)
def test_replacing_a_record_moves_the_gradient_sum_by_at_most_twice_the_clip(
    layers, hooks, clip, row_count, seed, must_train
):
    assume(layers not in INVALID_LAYER_PAIRS)
    table = make_random_table(40, seed=seed)
    neighbor = replace(table, features=table.features.copy(), labels=table.labels.copy())
    neighbor.features[seed % row_count] = 30
    neighbor.labels[seed % row_count] ^= 1
    federation = make_federation([row_count], batch=99, clip=clip, noise=0, rounds=1, local_steps=1)
    results = []
    for dataset in (table, neighbor):
        trainer = create_trainer(
            *layers, table=dataset, hooks=[create_hook(*hook) for hook in hooks]
        )
        try:
            if dataset is table:
                if find_errors(trainer, RECORD):
                    raise PrivacyError
                check_hooks(trainer, federation)
            [weights] = train_federations(trainer, [federation])
        except (fedmia.InputError, PrivacyError):  # No ε is stated.
            assert not must_train
            assert set(layers) - PRIVATE_LAYERS.keys() or set(hooks) - set(PRIVATE_HOOKS)
            return
        runner = get_runner(trainer.model_spec, CPU, "train")
        results.append((weights, runner.hash_state(include_federated=False)))
    (weights, state), (neighbor_weights, neighbor_state) = results
    # One SGD step of 0.5 on the sum divided by `row_count`, so this covers every federated tensor.
    assert (weights - neighbor_weights).norm() * row_count / 0.5 <= 2 * clip * 1.001 + 2e-5
    assert state == neighbor_state


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(("name", "function"), PRIVATE_HOOKS)
def test_isolating_the_records_does_not_change_an_independent_hook(name, function, device):
    federation = make_federation([30], clip=0.5, noise=0, rounds=2, local_steps=3)
    hooks = [create_hook(name, function) for _ in range(2)]
    type(hooks[1]).is_user_defined = False
    isolated, batched = (
        train_federations(
            make_trainer(make_random_table(), device=device, hooks=[hook]), [federation]
        )
        for hook in hooks
    )
    torch.testing.assert_close(isolated, batched)


@pytest.mark.parametrize(
    "attribute",
    [
        *("settings", "model_spec", "image_shape", "number", "round_state", "rngs"),
        "member_counts",
        *("weights", "trained", "client_state", "is_last", "has_finishing_client"),
    ],
)
def test_isolated_hook_can_read_documented_step_attributes(attribute):
    def read_attribute(self, step):
        getattr(step, attribute)

    hooks = [
        create_hook("begin_round", read_attribute),
        create_hook("change_batch", read_attribute),
    ]
    trainer = make_trainer(make_random_table(), hooks=hooks)
    [weights] = train_federations(trainer, [make_federation([9], rounds=1, local_steps=1)])
    assert weights.isfinite().all()


@pytest.mark.parametrize(("name", "function", "message"), LEAKING_HOOKS)
def test_leaking_hook_is_rejected_before_training(scenario, name, function, message):
    define_defense(**{name: function})
    scenario["defenses"] = [{**RECORD_DP, "with": ["custom"]}]
    with pytest.raises(fedmia.InputError, match=message):
        plan_study(fedmia.Scenario(**scenario), 1)


@pytest.mark.parametrize(
    "get_list",
    [lambda step: step.sums, lambda step: step.round_state["sums"], lambda step: global_batches],
)
def test_list_cleared_after_use_cannot_leak_batch(scenario, get_list):
    def begin_round(self, step):
        step.sums = []
        step.round_state["sums"] = []

    global_batches.clear()
    define_defense(
        begin_round=begin_round,
        change_batch=lambda self, step: get_list(step).append(step.features.sum()),
        after_step=lambda self, step: get_list(step).clear(),
    )
    with pytest.raises(fedmia.InputError, match=r"past the (clipping|DP noise)"):
        run_study(scenario, defenses=[{**RECORD_DP, "with": ["custom"]}])


def test_isolated_records_get_independent_numpy_samples():
    def replace_features(self, step):
        step.features = step.features.new_tensor(step.rngs[0].random(step.features.shape))

    trainer = make_trainer(
        make_random_table(), hooks=[create_hook("change_batch", replace_features)]
    )
    jobs = [create_job(make_federation([9]), 0, 1)]
    step = PrivateStep(trainer, jobs, torch.zeros(1, trainer.model_spec.size), None)
    step.begin_step(next(trainer.sample_batches(jobs)))
    assert len(step.features[0].unique(dim=0)) == 9


def test_mod_cannot_store_update_under_central_dp():
    mods = ["tests.user_flower_code:keep_last_reply"]
    federation = make_federation([9, 9], rounds=1, central=(1.0, 1.0), mods=mods)
    with pytest.raises(RuntimeError, match="the Python state of keep_last_reply"):
        train_federations(make_trainer(make_random_table()), [federation])


def test_an_instance_is_not_replaced_by_a_later_class_of_its_kind(scenario):
    first, _ = (define_defense(end_round=lambda self, step: None)() for _ in range(2))
    with pytest.raises(fedmia.InputError, match="'custom' was defined again"):
        run_study(scenario, defenses=[first])


def test_hook_cannot_access_other_clients_under_client_level_dp():
    def average_stack(self, step, sent):
        step.trained = step.trained.mean(dim=0)

    federation = make_federation([20, 20], clip=math.inf, noise=0, rounds=1, central=(9.0, 0.0))
    updates = []
    for value in (0, 1):
        table = make_random_table()
        table.features[:20] = value
        trainer = make_trainer(table, hooks=[create_hook("change_update", average_stack)])
        updates.append(Recorder(trainer, federation).rounds[0].server.updates)
    assert not torch.equal(updates[0][0], updates[1][0])
    assert torch.equal(updates[0][1], updates[1][1])


def claim_privacy(**changes):
    def protect(self, base_mechanism):
        return Guarantee(replace(base_mechanism, **changes), 0.01, 0.01, 1e-5, 0.001)

    return protect


def test_epsilon_comes_from_accountant_not_from_defense(scenario):
    stage = property(lambda self: "step")
    define_defense(stage=stage, protect=claim_privacy(clip=1.0, noise_multiplier=4.0))
    summary = run_study(scenario, defenses=["custom", RECORD_DP]).summary.set_index("defense")
    columns = ["epsilon", "epsilon_add_remove", "bound_mechanism", "advantage"]
    assert (summary.loc["custom", columns].values == summary.loc["local_dp", columns].values).all()
    define_defense(stage=stage, protect=claim_privacy(clip=1.0))
    summary = run_study(scenario, defenses=["custom"]).summary
    assert (set(summary["epsilon"]), set(summary["bound_applies"])) == ({math.inf}, {False})


@pytest.mark.parametrize(
    ("stage", "changes", "message"),
    [
        ("update", {"clip": 1.0, "noise_multiplier": 1.0, "sampling_rate": 0.01}, "only the"),
        ("step", {"clip": 1.0, "noise_multiplier": 1.0, "rounds": 1}, "only the"),
        ("step", {"noise_multiplier": 1.0}, "finite if there is noise"),
        ("steps", {"clip": 1.0}, "has stage 'steps'"),
        (None, {"clip": 1.0}, "both stage and protect"),
    ],
)
def test_mechanism_that_training_cannot_execute_is_rejected(scenario, stage, changes, message):
    define_defense(stage=property(lambda self: stage), protect=claim_privacy(**changes))
    with pytest.raises(fedmia.InputError, match=message):
        run_study(scenario, defenses=["custom"])


@pytest.mark.parametrize(
    ("stage", "builtin"),
    [
        ("step", RECORD_DP),
        ("update", {**RECORD_DP, "unit": "client"}),
        ("aggregate", {**RECORD_DP, "kind": "central_dp"}),
    ],
)
def test_two_mechanisms_at_one_stage_are_rejected(scenario, stage, builtin):
    define_defense(GaussianDefense, stage=property(lambda self: stage))
    with pytest.raises(fedmia.InputError, match=f"both add noise at the stage '{stage}'"):
        run_study(scenario, defenses=[{**builtin, "with": [{"kind": "custom", "epsilon": 0.1}]}])


def test_no_aggregate_mechanism_bounds_the_server(scenario):
    define_defense(GaussianDefense, stage=property(lambda self: "aggregate"))
    scenario["defenses"] = [{"kind": "custom", "noise_multiplier": 4}]
    attacks = ["loss", {"kind": "update_cosine", "observer": "server"}]
    summary = run_study(scenario, attacks=attacks).summary.query("against == 'held_out'")
    assert dict(summary[["observer", "bound_applies"]].values) == {"model": True, "server": False}
    with pytest.raises(fedmia.InputError, match="would void the guarantee of custom"):
        run_study(scenario, federation={"strategy": "fedmedian"})


def test_prepare_hook_is_rejected_under_record_level_dp(scenario):
    define_defense(prepare=lambda self, context: [])
    with pytest.raises(fedmia.InputError, match="cannot be combined with custom"):
        run_study(scenario, defenses=[{**RECORD_DP, "with": ["custom"]}])


def serve_member_mean(self, logits, context):
    return logits + context.get_training_logits()[0].mean()


@pytest.mark.parametrize(
    ("members", "message"),
    [
        ({"serve": serve_member_mean}, "must set uses_reserve"),
        ({"serve": lambda self, logits, context: -logits}, "set keeps_label to False"),
        ({"serve": lambda self, logits, context: None}, "serve must return a tensor of shape"),
        ({"change_update": lambda self, step, sent: sent + 0}, "change_update returned a value"),
        ({"change_batch": lambda self, step: 2 * step.features}, "change_batch returned a value"),
        (
            {"change_gradient": lambda self, step, gradient: gradient.sign()},
            "change_gradient returned a value",
        ),
        ({"change_losses": lambda self, *_: None}, "must return a tensor of shape"),
        (
            {"end_round": lambda self, step: step.round_state["threshold"]},
            r"KeyError: 'threshold' \(test_guarantees.py, line \d+, in <lambda>\)",
        ),
    ],
)
def test_a_misused_hook_fails_its_cell_by_name(scenario, members, message):
    define_defense(**members)
    with pytest.raises(fedmia.StudyError, match=message):
        run_study(scenario, defenses=["custom"])


def test_defense_without_a_hook_is_rejected(scenario):
    define_defense(on_update=lambda self, step, sent: None)
    with pytest.raises(fedmia.InputError, match="overrides no hook"):
        run_study(scenario, defenses=["custom"])


@pytest.mark.parametrize(
    "function",
    [
        lambda self, step, sent: setattr(step, "weights", sent.clone()),
        lambda self, step, sent: step.trained.copy_(sent),
    ],
)
def test_assigned_and_in_place_weights_are_both_sent(function):
    trainer = make_trainer(make_random_table(), hooks=[create_hook("change_update", function)])
    recorder = Recorder(trainer, make_federation([9], rounds=1))
    assert not recorder.rounds[0].server.updates.any()


def test_state_that_the_next_client_clears_is_detected():
    pending_updates = []

    def pass_update(self, step, sent):
        if pending_updates:
            step.trained.add_(pending_updates.pop())
        else:
            pending_updates.append(step.trained - sent)

    trainer = make_trainer(make_random_table(), hooks=[create_hook("change_update", pass_update)])
    federation = make_federation([20, 20], clip=math.inf, noise=0, rounds=1, central=(1.0, 1.0))
    with pytest.raises(PrivacyError, match="the Python state of Custom"):
        train_federations(trainer, [federation])
