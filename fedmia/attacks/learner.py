"""The classifier of the learned attacks: logistic regression on piecewise-linear features.

Fitting takes milliseconds. Unlike a tree ensemble, it preserves the ranking in the tails, which
determines the TPR at a low FPR.
"""

from dataclasses import dataclass
from typing import Self

import numpy as np
from scipy.special import expit

from fedmia.attacks.base import History
from fedmia.core.arrays import FloatArray, IntArray
from fedmia.core.randomness import StreamId, create_rng
from fedmia.core.threads import use_single_blas_thread
from fedmia.game.split import Role

_MAX_EXAMPLE_COUNT = 20_000
# From fine to coarse. The finest grid that satisfies `_MAX_RAMP_COUNT` is used.
_KNOT_QUANTILE_GRIDS = (
    (0, 0.02, 0.1, 0.3, 0.5, 0.7, 0.85, 0.95, 0.99, 1),
    (0, 0.25, 0.5, 0.75, 1),
    (0, 0.5, 1),
    (0, 1),
)
_MAX_RAMP_COUNT = 128
_L2_PENALTY = 3.0
_MAX_NEWTON_STEP_COUNT = 6
# Convergence is nearly quadratic, so the step after one of this size is below float32's precision.
_CONVERGED_STEP_SIZE = 1e-4
_CHUNK_SIZE = 1024
_MONOTONE_KNOT_QUANTILES = (0, 0.1, 0.5, 0.85, 0.98, 1)
_MAX_MONOTONE_GRID_INPUT_COUNT = 50
_CORRECTION_PENALTIES = np.geomspace(0.3, 3e4, 11)

type _ExampleChunk = tuple[FloatArray, FloatArray, FloatArray]
"""The (ramps + 1, examples) features, the weights and the membership of some examples."""


@dataclass(frozen=True)
class TrainingExamples:
    """Records of previous trials with their membership."""

    inputs: FloatArray
    """(examples, k) statistics."""
    is_member: FloatArray
    """(examples,) classification targets."""
    weights: FloatArray
    """(examples,) weights, which balance members and non-members."""
    labels: IntArray
    """(examples,) class indices of the records."""

    @classmethod
    def from_history(cls, history: History) -> Self:
        """Sample the later half of the trials, since calibrated scores are noisy in early ones."""
        trials = list(history.trials)[len(history.trials) // 2 :]
        rng = create_rng(history.seed, StreamId.ATTACK, history.trial_count)
        chunks = []
        for trial in trials:
            member_weights = trial.draw.get_role_weights(Role.MEMBER)
            non_member_weights = trial.draw.comparisons.values()
            weights = member_weights * len(non_member_weights) + sum(non_member_weights)
            indices = rng.permutation(np.flatnonzero(weights > 0))[
                : _MAX_EXAMPLE_COUNT // len(trials)
            ]
            is_member = member_weights[indices] > 0
            chunks.append(
                (
                    trial.statistics.take(indices, axis=0),
                    is_member,
                    weights[indices],
                    history.labels[indices],
                )
            )
        return cls(*map(np.concatenate, zip(*chunks, strict=True)))

    def __getitem__(self, indices: IntArray) -> "TrainingExamples":
        return TrainingExamples(
            self.inputs[indices],
            self.is_member[indices],
            self.weights[indices],
            self.labels[indices],
        )


class MembershipClassifier:
    """L2-regularized logistic regression, fitted on construction by Newton's method.

    It predicts log odds of 0 unless `examples` contains both members and non-members.
    """

    def __init__(self, examples: TrainingExamples) -> None:
        # Each ramp rises from 0 to 1 between two adjacent, distinct knots of one input column.
        self._ramp_columns: IntArray = np.zeros(0, dtype=np.intp)
        self._ramp_starts: FloatArray = np.zeros(0)
        self._ramp_slopes: FloatArray = np.zeros(0)
        self._coefficients: FloatArray = np.zeros(1)
        if not 0 < examples.is_member.sum() < len(examples.is_member):
            return
        quantiles = self._select_knot_quantiles(examples.inputs.shape[1])
        knots = _compute_knots(examples.inputs, quantiles)
        widths = np.diff(knots, axis=0)
        self._ramp_columns = np.nonzero(widths > 0)[1]
        self._ramp_starts = knots[:-1][widths > 0]
        self._ramp_slopes = 1 / widths[widths > 0]
        weights = examples.weights / examples.weights.mean()
        chunks = [
            (self._compute_ramps(examples.inputs[rows]).T, weights[rows], examples.is_member[rows])
            for rows in _list_chunks(len(weights))
        ]
        with use_single_blas_thread():
            self._coefficients = self._fit_coefficients(chunks)

    def predict_log_odds(self, inputs: FloatArray) -> FloatArray:
        """Return the (records,) log odds of membership for (records, k) `inputs`."""
        log_odds = np.empty(len(inputs))
        for rows in _list_chunks(len(inputs)):
            log_odds[rows] = np.einsum(
                "ij,j", self._compute_ramps(inputs[rows]), self._coefficients
            )
        return log_odds

    def _select_knot_quantiles(self, input_count: int) -> tuple[float, ...]:
        grids = (
            grid
            for grid in _KNOT_QUANTILE_GRIDS
            if (len(grid) - 1) * input_count <= _MAX_RAMP_COUNT
        )
        return next(grids, (0, 1))

    def _fit_coefficients(self, chunks: list[_ExampleChunk]) -> FloatArray:
        return _minimize_loss(chunks, np.zeros(len(self._ramp_columns) + 1), _L2_PENALTY)

    def _compute_ramps(self, inputs: FloatArray) -> FloatArray:
        """Return the (records, ramps + 1) features, whose last column is the intercept."""
        columns = np.empty((len(self._ramp_columns) + 1, len(inputs)))
        columns[-1] = 1
        ramps = columns[:-1]
        inputs.T.astype(float, order="C").take(self._ramp_columns, axis=0, out=ramps, mode="clip")
        ramps -= self._ramp_starts[:, None]
        ramps *= self._ramp_slopes[:, None]
        ramps.clip(0, 1, out=ramps)
        return columns.T


class MonotonePriorClassifier(MembershipClassifier):
    """A classifier for inputs in which a higher value usually means "member".

    With a weak signal and many correlated inputs, an unconstrained fit is worse than its best
    input. This one is monotone in every input, plus an unconstrained correction whose penalty
    maximizes the marginal likelihood, so the correction vanishes unless the examples support it.
    """

    def _select_knot_quantiles(self, input_count: int) -> tuple[float, ...]:
        if input_count > _MAX_MONOTONE_GRID_INPUT_COUNT:
            return super()._select_knot_quantiles(input_count)
        return _MONOTONE_KNOT_QUANTILES

    def _fit_coefficients(self, chunks: list[_ExampleChunk]) -> FloatArray:
        zeros = np.zeros(len(self._ramp_columns) + 1)
        monotone_coefficients = _minimize_loss(chunks, zeros, _L2_PENALTY, is_monotone=True)
        gradient, hessian = _compute_derivatives(chunks, monotone_coefficients)
        eigenvalues, eigenvectors = np.linalg.eigh(hessian)
        eigenvalues = eigenvalues.clip(min=0)[:, None]
        # Laplace's approximation of twice the log Bayes factor against no correction.
        gains = np.square(gradient @ eigenvectors)[:, None] / (eigenvalues + _CORRECTION_PENALTIES)
        evidences = (gains - np.log1p(eigenvalues / _CORRECTION_PENALTIES)).sum(axis=0)
        if evidences.max() <= 0:
            return monotone_coefficients
        return _minimize_loss(
            chunks, monotone_coefficients, _CORRECTION_PENALTIES[evidences.argmax()]
        )


def _minimize_loss(
    chunks: list[_ExampleChunk],
    prior_means: FloatArray,
    penalty: float,
    *,
    is_monotone: bool = False,
) -> FloatArray:
    """Fit coefficients by Newton's method, with an L2 `penalty` on the distance to `prior_means`.

    The last coefficient is the free intercept. With `is_monotone`, the others are non-negative.
    """
    penalties = np.append(np.full(len(prior_means) - 1, penalty), 1e-6)
    coefficients = prior_means.copy()
    for _ in range(_MAX_NEWTON_STEP_COUNT):
        gradient, hessian = _compute_derivatives(chunks, coefficients)
        gradient += penalties * (coefficients - prior_means)
        hessian += np.diag(penalties)
        step = np.linalg.solve(hessian, gradient)
        if is_monotone:
            step = coefficients - _project_onto_monotone(coefficients - step, hessian)
        coefficients -= step
        if np.abs(step).max() < _CONVERGED_STEP_SIZE:
            break
    return coefficients


def _project_onto_monotone(coefficients: FloatArray, hessian: FloatArray) -> FloatArray:
    """Return the nearest coefficients in the metric `hessian` whose slopes are non-negative."""
    from scipy.optimize import nnls  # Planning does not need this slow import.

    factor = np.linalg.cholesky(hessian).T
    # The intercept is the difference of two non-negative coefficients.
    solution = nnls(np.column_stack([factor, -factor[:, -1]]), factor @ coefficients)[0]
    return np.append(solution[:-2], solution[-2] - solution[-1])


def _compute_derivatives(
    chunks: list[_ExampleChunk], coefficients: FloatArray
) -> tuple[FloatArray, FloatArray]:
    """Return the gradient and the Hessian of the weighted logistic loss."""
    gradient = np.zeros(len(coefficients))
    hessian = np.zeros((len(coefficients), len(coefficients)))
    for ramps, weights, is_member in chunks:
        probabilities = expit(coefficients @ ramps)
        gradient += ramps @ (weights * (probabilities - is_member))
        # The Hessian's precision does not affect the solution, so it uses float32.
        scales = np.sqrt(weights * probabilities * (1 - probabilities))
        scaled_ramps = ramps.astype(np.float32)
        scaled_ramps *= scales.astype(np.float32)
        hessian += scaled_ramps @ scaled_ramps.T
    return gradient, hessian


def _compute_knots(inputs: FloatArray, quantiles: tuple[float, ...]) -> FloatArray:
    """Return the (knots, k) `quantiles` of (examples, k) `inputs`."""
    # Sorting first is faster than the selection that `quantile` does on unsorted columns.
    sorted_columns = np.sort(np.ascontiguousarray(inputs.T)).astype(float)
    return np.asarray(np.quantile(sorted_columns, quantiles, axis=1))


def _list_chunks(row_count: int) -> list[slice]:
    """Divide the rows into slices whose ramps stay in the CPU cache."""
    return [slice(start, start + _CHUNK_SIZE) for start in range(0, row_count, _CHUNK_SIZE)]
