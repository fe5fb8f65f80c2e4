"""Peer "tuned": Opacus in its faster mode, a simple averaging loop, and one process per core."""

import multiprocessing
import time
from pathlib import Path

import torch

from benchmarks.opacus_client import OpacusClient, list_modes
from benchmarks.workloads import CLIP, NOISE_MULTIPLIER, Workload


def time_tuned(
    workload: Workload, arrays_path: Path, core_count: int, federations_per_core: int, device: str
) -> tuple[float, float, str]:
    """Return the seconds per federation, the accuracy and the mode. Only training is timed."""
    with multiprocessing.get_context("spawn").Pool(core_count) as pool:
        step_seconds = {
            mode: pool.apply(_estimate_step_seconds, (workload, arrays_path, mode, device))
            for mode in list_modes(workload)
        }
        timings = []
        # The estimate is too noisy to rank similar modes, so all of those run in full.
        max_seconds = 2 * min(step_seconds.values())
        for mode in (mode for mode in step_seconds if step_seconds[mode] < max_seconds):
            runs = pool.starmap(
                _time_training,
                [(workload, arrays_path, mode, device, federations_per_core)] * core_count,
            )
            federations_per_second = sum(federations_per_core / seconds for seconds, _ in runs)
            timings.append((1 / federations_per_second, runs[0][1], mode))
    return min(timings)


def _estimate_step_seconds(workload: Workload, arrays_path: Path, mode: str, device: str) -> float:
    client = OpacusClient(workload, arrays_path, mode, device)
    client.train_locally(0, client.get_weights(), steps=5)
    start = time.perf_counter()
    step_count = 0
    while (elapsed := time.perf_counter() - start) < 1:
        client.train_locally(0, client.get_weights(), steps=3)
        step_count += 3
    return elapsed / step_count


def _time_training(
    workload: Workload, arrays_path: Path, mode: str, device: str, federation_count: int
) -> tuple[float, float]:
    client = OpacusClient(workload, arrays_path, mode, device)
    initial_weights = client.get_weights()
    client.train_locally(0, initial_weights, steps=2)
    start = time.perf_counter()
    for _ in range(federation_count):
        weights = initial_weights
        for _ in range(workload.rounds):
            client_ids = torch.randperm(workload.clients)[: workload.clients_per_round].tolist()
            local_weights = [
                client.train_locally(client_id, weights, workload.steps) for client_id in client_ids
            ]
            if workload.defense == "central_dp":
                updates = torch.stack(local_weights) - weights
                compute_clip_factors = (CLIP / updates.norm(dim=1)).clamp(max=1)
                noise = NOISE_MULTIPLIER * CLIP * torch.randn_like(weights)
                weights = weights + (compute_clip_factors @ updates + noise) / len(client_ids)
            else:
                weights = torch.stack(local_weights).mean(dim=0)
    return time.perf_counter() - start, client.compute_accuracy(weights)
