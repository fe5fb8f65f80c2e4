"""Timers for a process and for a function call."""

import subprocess
import sys
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

import psutil

_SECONDS_PER_REPEAT = 0.5
# A sample reads every page table of every process, which takes milliseconds each.
_SECONDS_PER_MEMORY_SAMPLE = 1


def time_process(
    arguments: list[str | Path],
    temp_directory: Path,
    environment: dict[str, str] | None = None,
    *,
    measures_memory: bool = False,
) -> tuple[float, float]:
    """Run `python ARGUMENTS`; return the wall-clock seconds and the sampled peak GB, or 0."""
    log_path = temp_directory / "log"
    peak_bytes = 0
    with log_path.open("w") as log, ThreadPoolExecutor(1) as executor:
        start_time = time.perf_counter()
        process = subprocess.Popen(
            [sys.executable, *arguments], stdout=log, stderr=log, env=environment
        )
        end_time = executor.submit(lambda: (process.wait(), time.perf_counter())[1])
        while measures_memory and not end_time.done():
            peak_bytes = max(peak_bytes, _measure_memory(process.pid))
            with suppress(TimeoutError):
                end_time.result(_SECONDS_PER_MEMORY_SAMPLE)
    if process.returncode:
        sys.exit(f"{arguments} failed:\n{log_path.read_text()}")
    return end_time.result() - start_time, peak_bytes / 1e9


def _measure_memory(pid: int) -> int:
    """Return the bytes of a process and its descendants. On Linux a shared page counts once."""
    total = 0
    with suppress(psutil.NoSuchProcess):
        parent = psutil.Process(pid)
        for process in (parent, *parent.children(recursive=True)):
            with suppress(psutil.NoSuchProcess):
                memory = process.memory_full_info()
                total += getattr(memory, "pss", memory.rss)
    return total


def time_call(call: Callable[[], object], repeats: int = 2) -> float:
    """Return the minimum seconds of up to `repeats` calls.

    Slow calls are repeated less often, because their warm-up cost is negligible.
    """
    durations = []
    while len(durations) < repeats and sum(durations) < _SECONDS_PER_REPEAT * repeats:
        start = time.perf_counter()
        call()
        durations.append(time.perf_counter() - start)
    return min(durations)
