"""An ordered, cancellable `map` on `concurrent.futures.ProcessPoolExecutor`."""

import gc
import multiprocessing
import os
import signal
import sys
import threading
from collections import deque
from collections.abc import Callable, Generator, Iterator, Sequence
from concurrent.futures import Future, ProcessPoolExecutor
from contextlib import contextmanager
from ctypes import c_bool
from itertools import islice
from multiprocessing.connection import Connection
from multiprocessing.sharedctypes import Synchronized
from typing import Any

WORKER_DIED = "a worker process died, possibly out of memory"

# Forked workers share the table and the imports, and a user's script needs no main guard.
_START_METHOD = "fork" if sys.platform == "linux" else "spawn"
_PREFETCH_COUNT_PER_WORKER = 3
_POLL_INTERVAL_SECONDS = 0.2

# The read ends of the open pools' task pipes. If a later pool's workers kept their copies, a write
# to a pool whose workers have exited would block forever.
_task_readers: set[Connection] = set()

# The state of a worker process.
_worker_function: Callable[[Any], Any]
_worker_index = 0
_is_busy = False


def count_available_cores() -> int:
    """Return the number of CPU cores that this process may use."""
    return len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1


def map_in_order[Task, Result](
    function: Callable[[Task], Result],
    tasks: Sequence[Task],
    *,
    workers: int,
    force_spawn: bool = False,
) -> Generator[Result, None, None]:
    """Yield `function(task)` for each task, in order, with a bounded number of pending results.

    Closing the generator, or an exception such as `KeyboardInterrupt`, terminates busy workers.
    Workers also exit when the parent process dies.

    Args:
        function: Sent to each worker once.
        tasks: The arguments of `function`.
        workers: The maximum number of processes. With 1, the tasks run in this process.
        force_spawn: Whether to spawn the workers even on Linux, as CUDA requires.

    Raises:
        concurrent.futures.BrokenExecutor: A worker process died.
    """
    if workers == 1 or not tasks:
        yield from map(function, tasks)
        return
    worker_count = min(workers, len(tasks))
    with open_process_pool(function, worker_count, force_spawn=force_spawn) as submit:
        futures = map(submit, tasks)
        for future in prefetch_in_order(futures, _PREFETCH_COUNT_PER_WORKER * worker_count):
            yield future.result()


@contextmanager
def open_process_pool[Task, Result](
    function: Callable[[Task], Result], worker_count: int, *, force_spawn: bool = False
) -> Iterator[Callable[[Task], Future[Result]]]:
    """Yield a function that queues a task for `function`. On exit, busy workers are terminated.

    A single worker runs its tasks in order, so `function` may then have state.
    """
    context = multiprocessing.get_context("spawn" if force_spawn else _START_METHOD)
    # Not an `Event`, whose lock a killed worker could leave acquired.
    stop_flag = context.RawValue(c_bool, False)
    pool = ProcessPoolExecutor(
        worker_count, context, _initialize_worker, (function, stop_flag, context.Value("i"))
    )
    task_reader = pool._call_queue._reader  # type: ignore[attr-defined]
    try:
        pool.submit(os.getpid)  # Forks now, while the threads of other pools are idle.
        _task_readers.add(task_reader)
        yield lambda task: pool.submit(_run_task, task)
    finally:
        _task_readers.discard(task_reader)
        stop_flag.value = True
        pool.shutdown(cancel_futures=True)


def call_in_fork[Result](function: Callable[[], Result]) -> Result | None:
    """Return what `function` returns in a forked process, or `None` if it fails or cannot fork."""
    if _START_METHOD != "fork" or multiprocessing.current_process().daemon:
        return None
    with open_process_pool(lambda _: function(), 1) as submit:
        future = submit(None)
        return None if future.exception() else future.result()


def prefetch_in_order[Item](items: Iterator[Item], prefetch_count: int) -> Iterator[Item]:
    """Yield `items` in order, advancing the iterator `prefetch_count` items ahead of the caller."""
    pending = deque(islice(items, prefetch_count))
    while pending:
        pending.extend(islice(items, 1))
        yield pending.popleft()


def get_worker_index() -> int:
    """Return this worker's zero-based index, or 0 outside a worker."""
    return _worker_index


def _initialize_worker(
    function: Callable[[Any], Any], stop_flag: c_bool, started_count: "Synchronized[int]"
) -> None:
    global _worker_function, _worker_index
    _worker_function = function
    gc.freeze()  # A collection would copy every page of the parent's objects.
    while _task_readers:
        _task_readers.pop().close()
    with started_count.get_lock():
        _worker_index = started_count.value
        started_count.value += 1
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    threading.Thread(target=_run_watchdog, args=(stop_flag,), daemon=True).start()


def _run_task(task: Any) -> Any:
    global _is_busy
    _is_busy = True
    try:
        return _worker_function(task)
    finally:
        _is_busy = False


def _run_watchdog(stop_flag: c_bool) -> None:
    """Exit the worker when its parent dies, or when `stop_flag` is set during a task.

    Terminating a worker between tasks, as `ProcessPoolExecutor.terminate_workers` may, can
    truncate a result in the pipe and block the parent's read forever.
    """
    parent = multiprocessing.parent_process()
    while parent is not None and parent.is_alive() and not (stop_flag.value and _is_busy):
        parent.join(timeout=_POLL_INTERVAL_SECONDS)
    os._exit(1)
