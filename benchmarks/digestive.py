"""Prints the digestive network's accuracy and distance on `digits`, for docs/digestive.md."""

import numpy as np
import torch

import fedmia
from fedmia.federation.flower.transports import create_in_process_transport
from fedmia.federation.rounds import run_rounds
from fedmia.federation.spec import ClientKey
from fedmia.game.split import Role
from fedmia.metrics.estimates import estimate_means
from fedmia.planning.plan import CellPlan, plan_study
from fedmia.training.input_transform import TRANSFORM_STATE

_TRIAL_COUNT = 10
_SETTINGS = [
    *({"distance_weight": weight} for weight in (0, 0.1, 1, 10)),
    {"max_change": 2.5},
    {"inner_learning_rate": 0.003},
]


def measure_trial(cell_plan: CellPlan, trial: int) -> list[float]:
    """Return the held-out accuracy, the distance, and the distance without each client's mean."""
    trainer = cell_plan.create_trainer(torch.device("cpu"))
    split = cell_plan.game.sample_split(trial)
    transport = create_in_process_transport(trainer, [cell_plan.create_federation(trial, split)])
    [weights] = run_rounds(trainer, transport)
    row_indices = np.flatnonzero(split.roles == Role.HELD_OUT)
    client_ids = split.clients[row_indices].astype(np.int64)
    features = inputs = trainer.features[row_indices]
    if trainer.input_transform:
        client_keys = [ClientKey(0, client) for client in range(split.client_count)]
        states = transport.read_client_states(TRANSFORM_STATE, client_keys)
        inputs = trainer.input_transform.transform_rows(states, client_ids, features)
    is_correct = (
        trainer.compute_logits(weights, inputs).argmax(dim=1) == trainer.labels[row_indices]
    )
    changes = (inputs - features).numpy()
    client_changes = [changes[client_ids == client] for client in np.unique(client_ids)]
    residuals = np.concatenate([values - values.mean(axis=0) for values in client_changes])
    distances = [float(np.sqrt(np.mean(values**2))) for values in (changes, residuals)]
    return [float(split.weights[row_indices] @ is_correct.numpy()), *distances]


def print_tradeoff(name: str, scenario: fedmia.Scenario, settings: list[dict[str, float]]) -> None:
    """Print one row for no defense and one per entry of `settings`, with 95% half-widths."""
    defenses = ["none", *({"kind": "digestive", **values} for values in settings)]
    overrides = {"defenses": defenses, "attacks": ["loss"], "trials": _TRIAL_COUNT}
    print(f"{name}: accuracy | loss of accuracy | distance | without the client's mean")
    baseline = None
    for cell_plan, defense in zip(
        plan_study(scenario.replace(overrides), 1), defenses, strict=True
    ):
        values = np.transpose([measure_trial(cell_plan, trial) for trial in range(_TRIAL_COUNT)])
        baseline = values[0] if baseline is None else baseline
        estimates = estimate_means(np.insert(values, 1, baseline - values[0], axis=0))
        pairs = zip(estimates.means, estimates.compute_half_widths(), strict=True)
        print(defense, *(f"{mean:.3f} ± {half_width:.3f}" for mean, half_width in pairs), sep=" | ")


if __name__ == "__main__":
    torch.set_num_threads(1)
    print_tradeoff("digestive", fedmia.Scenario.from_file("digestive"), _SETTINGS)
    for client_count in (10, 50):
        defaults = fedmia.Scenario(data={"name": "digits"}, federation={"clients": client_count})
        print_tradeoff(f"{client_count} clients", defaults, [{}])
