"""The attacks' cached and vectorized steps against direct implementations."""

import numpy as np
from scipy.special import expit
from scipy.stats import rankdata

from fedmia.attacks.base import History, PreviousTrial
from fedmia.attacks.blind import quantize_columns
from fedmia.attacks.references import References
from tests.support import make_game


def test_cached_probabilities_follow_the_history_after_eviction():
    rng = np.random.default_rng(0)
    game = make_game([20, 20])
    history = History(game.population.table, np.arange(40), 0, 3, {})
    for trial in range(7):
        history.add(PreviousTrial(rng.normal(size=40), game.sample_split(trial)))
        references = References(history)
        assert np.array_equal(references.compute_probabilities(), expit(references.margins))


def test_quantization_selects_the_center_of_each_rank_bin():
    rng = np.random.default_rng(0)
    inputs = (rng.normal(size=(103, 4)) * [0, 0.5, 5, 1000]).round()
    ranks = rankdata(inputs, axis=0).astype(int) - 1
    center_ranks = np.minimum(ranks // 11 * 11 + 5, 102)
    expected = np.take_along_axis(np.sort(inputs, axis=0), center_ranks, axis=0)
    assert np.array_equal(quantize_columns(inputs, 10), expected)
