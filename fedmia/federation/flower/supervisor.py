"""Runs a command until it exits or standard input closes, and then kills all its descendants.

Usage: python -m fedmia.federation.flower.supervisor DIRECTORY COMMAND...

It is a separate process so that it can clean up after fedmia receives SIGKILL. When standard input
closes, it also removes DIRECTORY, which contains a copy of the data.
"""

import ctypes
import os
import select
import shutil
import subprocess
import sys
from contextlib import suppress

import psutil

_PR_SET_CHILD_SUBREAPER = 36


def main(directory: str, command: list[str]) -> None:
    """Supervise `command`, write its exit status to standard output, and remove `directory`."""
    if sys.platform == "linux":
        # Ray's agents leave the session and outlive their parents. This makes them our children.
        ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1)
    child = subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=sys.stderr)
    descendants: set[psutil.Process] = set()
    while child.poll() is None and not select.select([sys.stdin], [], [], 0.5)[0]:
        # Without a subreaper, orphaned descendants could not be listed later.
        descendants.update(psutil.Process().children(recursive=True))
    exit_status = child.poll()
    while True:
        descendants = set(filter(psutil.Process.is_running, descendants))
        descendants.update(psutil.Process().children(recursive=True))
        if not descendants:
            break
        for process in descendants:
            with suppress(psutil.Error):
                process.kill()
        psutil.wait_procs(descendants, timeout=0.2)
    with suppress(OSError):
        os.write(sys.stdout.fileno(), f"{exit_status}\n".encode())
    sys.stdin.read()
    shutil.rmtree(directory, ignore_errors=True)


if __name__ == "__main__":
    main(sys.argv[1], sys.argv[2:])
