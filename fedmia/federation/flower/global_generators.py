"""Seeds the global random generators, which strategies and mods use."""

from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch

from fedmia.core.randomness import seed_python_rngs


@contextmanager
def seed_global_generators(rng: np.random.Generator) -> Iterator[None]:
    """Seed the generators of `random`, NumPy and torch from `rng`, and restore them on exit.

    Otherwise a study would not be reproducible, and forked workers would share one sequence.
    """
    with seed_python_rngs(rng), torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(int(rng.integers(2**32)))
        yield
