"""The caches of splits and evaluation sets: their bounds, and their isolation from callers."""

import gc
import pickle

import numpy as np
import pytest

from fedmia.game.arrays import narrow_integers
from fedmia.game.cache import BoundedCache
from fedmia.game.evaluation_set import EvaluationScope
from fedmia.game.game import Game
from fedmia.game.split import Role
from tests.support import make_game


class Owner:
    pass


@pytest.mark.parametrize(("evicts", "expected_keys"), [(True, "ac"), (False, "ab")])
def test_cache_stays_within_its_bound(evicts, expected_keys):
    cache = BoundedCache(8, len, evicts=evicts)
    owner = Owner()
    for key in "abac":
        assert cache.get_or_create(owner, key, lambda: "1234") == "1234"
    assert cache.get_or_create(owner, "oversized", lambda: "123456789") == "123456789"
    assert cache.byte_count == 8
    assert [cache.get_or_create(owner, key, str) for key in expected_keys] == ["1234"] * 2


def test_cache_separates_and_releases_owners():
    cache = BoundedCache(100, len, evicts=False)
    owners = [Owner(), Owner()]
    assert cache.get_or_create(owners[0], 0, lambda: "a") == "a"
    assert cache.get_or_create(owners[1], 0, lambda: "bb") == "bb"
    del owners[0]
    gc.collect(0)
    assert cache.byte_count == 2


def test_split_is_drawn_once_and_not_pickled(monkeypatch):
    game = make_game([300, 300])
    pickled_size = len(pickle.dumps(game))
    split = game.sample_split(0)
    expected_roles = split.roles.copy()
    split.roles[:] = Role.UNUSED
    monkeypatch.delattr(Game, "_draw_split")
    assert np.array_equal(game.get_evaluation_set(0, EvaluationScope()).split.roles, expected_roles)
    assert len(pickle.dumps(game)) == pickled_size


@pytest.mark.parametrize("scope", [EvaluationScope(), EvaluationScope(60, participant=True)])
def test_cached_evaluation_set_cannot_be_modified(scope):
    game = make_game([300, 300])
    cached_set = game.get_evaluation_set(0, scope)
    split = cached_set.split
    arrays = (split.roles, split.groups, split.clients, split.weights, *split.comparisons.values())
    assert not any(array.flags.writeable for array in (cached_set.row_indices, *arrays))
    cached_set.target_client_ids[:] = -1
    split.comparisons.clear()
    expected_set = game.create_evaluation_set(0, game.sample_split(0), scope)
    assert game.get_evaluation_set(0, scope) is cached_set
    assert np.array_equal(cached_set.target_client_ids, expected_set.target_client_ids)
    assert np.array_equal(split.weights, expected_set.split.weights)
    assert list(split.comparisons) == ["held_out", "outsiders"]


@pytest.mark.parametrize("maximum", [0, 127, 128, 2**15 - 1, 2**15, 2**31])
def test_narrowing_preserves_values(maximum):
    assert narrow_integers(np.array([-1, maximum])).tolist() == [-1, maximum]


def test_splits_from_other_processes_equal_local_ones(monkeypatch):
    monkeypatch.setattr("fedmia.game.game._MIN_PREFETCHED_ROWS", 1)
    prefetched_game, local_game = (make_game([40, 50], reshuffled=True) for _ in range(2))
    prefetched_game.prefetch_splits(range(-1, 4), worker_count=2)
    expected_splits = [local_game.sample_split(trial) for trial in range(-1, 4)]
    monkeypatch.delattr(type(local_game), "_draw_split")
    for trial, expected in enumerate(expected_splits, start=-1):
        for name in ("roles", "groups", "clients", "weights"):
            actual = getattr(prefetched_game.sample_split(trial), name)
            np.testing.assert_array_equal(actual, getattr(expected, name))
