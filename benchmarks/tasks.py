"""Times federated DP-SGD for regression and pretrained models against a tuned Opacus loop.

Both sides train the same model on the same clients, on one core. Only training is timed, in CPU
seconds. Run `python -m benchmarks.tasks [CASE ...]`; `head` and `lora` download a model.
"""

import sys
import time
import warnings
from collections.abc import Callable, Sequence
from functools import partial
from itertools import pairwise

import numpy as np
import pandas as pd
import torch
from opacus.grad_sample import GradSampleModule, GradSampleModuleFastGradientClipping
from opacus.optimizers import DPOptimizer, DPOptimizerFastGradientClipping
from opacus.utils.fast_gradient_clipping_utils import DPLossFastGradientClipping
from torch import Tensor, nn

import fedmia
from benchmarks.workloads import CLIP, NOISE_MULTIPLIER
from fedmia.execution.batches import create_groups
from fedmia.federation.flower.transports import create_local_transport
from fedmia.federation.rounds import run_rounds
from fedmia.federation.stack import FederationStack
from fedmia.planning.plan import CellPlan, plan_study
from fedmia.training.device import use_single_core

_MIN_SECONDS = 2

type StepRunner = Callable[[Tensor], None]
"""Computes the per-record gradients of a batch of row indices."""


def _create_table_settings(task: str) -> dict[str, object]:
    rng = np.random.default_rng(0)
    frame = pd.DataFrame(rng.random((8000, 50))).add_prefix("x")
    values = frame.to_numpy() @ rng.normal(size=50)
    frame["y"] = values if task == "regression" else values > np.median(values)
    return {
        "data": {"frame": frame, "label": "y", "task": task},
        "subpopulations": {"kind": "random"},
    }


_CASES: dict[str, Callable[[], dict[str, object]]] = {
    "classification": partial(_create_table_settings, "classification"),
    "regression": partial(_create_table_settings, "regression"),
    "head": lambda: {
        "data": {"name": "sentences"},
        "model": {"name": "sentence-transformers/all-MiniLM-L6-v2"},
    },
    "lora": lambda: {
        "data": {"name": "sentences", "task": "language_model", "max_rows": 192},
        "subpopulations": {"kind": "random", "groups": 1},
        "model": {"name": "distilbert/distilgpt2"},
        "federation": {"clients": 2, "rounds": 1, "local_steps": 2},
    },
}


def time_tasks(case_names: Sequence[str] = tuple(_CASES)) -> None:
    """Print the CPU seconds per federation of fedmia and of each peer, and the speedup."""
    warnings.filterwarnings("ignore", "Full backward hook is firing")
    defense = {"kind": "local_dp", "noise_multiplier": NOISE_MULTIPLIER, "clip": CLIP}
    for name in case_names:
        scenario = fedmia.Scenario(**_CASES[name](), defenses=[defense])
        [cell_plan] = plan_study(scenario, workers=1)
        with use_single_core():
            seconds = _time_fedmia(cell_plan)
            print(f"{name:15} {'fedmia':36} {seconds:8.3f} s", flush=True)
            time_peers = _time_lora_peers if name == "lora" else _time_dense_peers
            for label, peer_seconds in time_peers(cell_plan).items():
                speedup = peer_seconds / seconds
                print(f"{name:15} {label:36} {peer_seconds:8.3f} s {speedup:6.1f}×", flush=True)


def _time_repeatedly(call: Callable[[], object]) -> float:
    """Return the least CPU seconds of at least two calls, of which the first is a warm-up."""
    durations: list[float] = []
    while len(durations) < 2 or sum(durations) < _MIN_SECONDS:
        start = time.process_time()
        call()
        durations.append(time.process_time() - start)
    return min(durations)


def _time_fedmia(cell_plan: CellPlan) -> float:
    """Train as many federations at once as a study does."""
    trials = range(len(create_groups([cell_plan])[0][0].trials))
    trainer = cell_plan.create_trainer(torch.device("cpu"))
    federations = [
        cell_plan.create_federation(trial, cell_plan.game.sample_split(trial)) for trial in trials
    ]
    seconds = _time_repeatedly(
        lambda: run_rounds(trainer, create_local_transport(trainer, federations))
    )
    return seconds / len(trials)


def _time_opacus(
    cell_plan: CellPlan, network: nn.Module, wrap: Callable[..., tuple[DPOptimizer, StepRunner]]
) -> float:
    """Time FedAvg on the batches that fedmia samples in its first trial, reusing one optimizer."""
    scenario = cell_plan.cell.scenario
    device = torch.device("cpu")
    trainer = cell_plan.create_trainer(device)
    federation = cell_plan.create_federation(0, cell_plan.game.sample_split(0))
    stack = FederationStack([federation], device)
    batches_by_round = [
        [
            [batch.rows[0][batch.record_mask[0] > 0] for batch in trainer.sample_batches(jobs)]
            for client_id in range(len(federation.members))
            for jobs in [stack.create_jobs(np.array([client_id]), round_number)]
        ]
        for round_number in federation.rounds
    ]
    parameters = [parameter for parameter in network.parameters() if parameter.requires_grad]
    adam = torch.optim.Adam(parameters, lr=scenario.training.learning_rate, fused=True)
    optimizer, run_step = wrap(
        adam,
        noise_multiplier=NOISE_MULTIPLIER,
        max_grad_norm=CLIP,
        expected_batch_size=scenario.training.batch_size,
    )
    initial_weights = nn.utils.parameters_to_vector(parameters).detach()

    def train_client(weights: Tensor, batches: list[Tensor]) -> Tensor:
        nn.utils.vector_to_parameters(weights.clone(), parameters)
        adam.state.clear()
        for rows in batches:
            optimizer.zero_grad(set_to_none=True)
            run_step(rows)
            optimizer.step()
        return nn.utils.parameters_to_vector(parameters).detach()

    def train_federation() -> None:
        weights = initial_weights
        for client_batches in batches_by_round:
            weights = torch.stack([train_client(weights, item) for item in client_batches]).mean(0)

    return _time_repeatedly(train_federation)


def _time_dense_peers(cell_plan: CellPlan) -> dict[str, float]:
    """Time both clipping modes. For a head, the peer also reads cached embeddings."""
    table = cell_plan.game.population.table
    features = torch.from_numpy(table.features)
    is_regression = table.task == "regression"
    targets = torch.from_numpy(table.targets)

    def time_mode(is_ghost: bool) -> float:
        layers: list[nn.Module] = []
        for sizes in pairwise(cell_plan.model_spec.widths):
            layers += [nn.Linear(*sizes), nn.ReLU()]
        network = nn.Sequential(*layers[:-1], *([nn.Flatten(0)] if is_regression else []))

        def wrap(adam: torch.optim.Adam, **options: float) -> tuple[DPOptimizer, StepRunner]:
            loss = nn.MSELoss() if is_regression else nn.CrossEntropyLoss()
            if is_ghost:
                module = GradSampleModuleFastGradientClipping(network, max_grad_norm=CLIP)
                optimizer = DPOptimizerFastGradientClipping(adam, **options)
                loss = DPLossFastGradientClipping(module, optimizer, loss)
            else:
                module = GradSampleModule(network)
                optimizer = DPOptimizer(adam, **options)
            return optimizer, lambda rows: loss(module(features[rows]), targets[rows]).backward()

        return _time_opacus(cell_plan, network, wrap)

    label = "Opacus on cached embeddings" if table.encoder_digest else "Opacus"
    return {label: min(time_mode(False), time_mode(True))}


def _time_lora_peers(cell_plan: CellPlan) -> dict[str, float]:
    """Time PEFT with fused attention, padding to the batch's longest text, and no logits for it."""
    import peft
    import transformers

    tokens = torch.from_numpy(cell_plan.game.population.table.features).long()
    model_spec = cell_plan.model_spec
    network = transformers.AutoModelForCausalLM.from_pretrained(
        model_spec.checkpoint.find_directory(),
        use_cache=False,
        **dict.fromkeys(("attn_pdrop", "embd_pdrop", "resid_pdrop"), 0.0),
    )
    for parameter in network.parameters():
        parameter.data = parameter.data.clone()  # Aligns it, as fedmia does.
    rank = model_spec.lora_rank
    config = peft.LoraConfig(
        r=rank, lora_alpha=2 * rank, target_modules=["c_attn"], fan_in_fan_out=True
    )
    peft.inject_adapter_in_model(config, network).train()

    def run_step(rows: Tensor) -> None:
        batch = tokens[rows, : (tokens[rows] >= 0).sum(dim=1).max()]
        mask = batch[:, 1:] >= 0
        states = network.base_model(batch[:, :-1].clamp(min=0)).last_hidden_state
        losses = nn.functional.cross_entropy(
            network.lm_head(states[mask]), batch[:, 1:][mask], reduction="none"
        )
        (losses @ (mask / mask.sum(dim=1, keepdim=True))[mask] / len(rows)).backward()

    def wrap(adam: torch.optim.Adam, **options: float) -> tuple[DPOptimizer, StepRunner]:
        GradSampleModule(network)  # Attaches its hooks to `network`.
        return DPOptimizer(adam, **options), run_step

    return {"Opacus": _time_opacus(cell_plan, network, wrap)}


if __name__ == "__main__":
    time_tasks(sys.argv[1:] or tuple(_CASES))
