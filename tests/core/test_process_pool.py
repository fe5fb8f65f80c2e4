"""Several process pools at once."""

import subprocess
import sys

import pytest

SCRIPT = """
import multiprocessing, time
from concurrent.futures import BrokenExecutor
from fedmia.core.process_pool import open_process_pool

with open_process_pool(lambda task: time.sleep(60), 1) as submit:
    [worker] = multiprocessing.active_children()
    with open_process_pool(len, 1) as submit_other:
        first = submit(b"")
        second = submit(bytes(2**22))
        while not second.running():
            time.sleep(0.01)
        worker.kill()
        assert isinstance(first.exception(), BrokenExecutor)
        assert submit_other(b"abc").result() == 3
        try:
            submit(b"")
        except BrokenExecutor:
            print("reported")
"""


@pytest.mark.skipif(sys.platform != "linux", reason="only forked workers inherit pipes")
def test_a_dead_worker_with_a_large_queued_task_blocks_no_pool():
    command = [sys.executable, "-c", SCRIPT]
    process = subprocess.run(command, capture_output=True, text=True, timeout=20)
    assert process.stdout == "reported\n", process.stderr
