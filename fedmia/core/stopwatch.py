"""Measures elapsed time."""

import time


class Stopwatch:
    """A reusable context manager that adds the duration of each `with` body to `seconds`."""

    def __init__(self) -> None:
        self.seconds = 0.0

    def __enter__(self) -> None:
        self.seconds -= time.perf_counter()

    def __exit__(self, *_: object) -> None:
        self.seconds += time.perf_counter()
