"""A Gaussian process over knobs, with a fitted length scale for each."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray
from scipy.linalg import cho_factor, cho_solve, cholesky, solve_triangular
from scipy.optimize import minimize
from scipy.spatial.distance import cdist

Floats = NDArray[np.float64]

# Log-normal priors, as (centre, spread of the logarithm). They decide while there are few trials.
WEIGHT_SPREAD = 0.9
TOTAL_WEIGHT = 3.0  # the weights' centres add up to this, so that more knobs do not mean a rougher function
NOISE = (0.01, 1.0)
VARIANCE = (1.0, 1.0)


@dataclass(frozen=True)
class Scales:
    weights: Floats  # inverse squared length scales, one for each group of columns
    variance: float
    noise: float


def prior_scales(groups: int) -> Scales:
    return Scales(np.full(groups, TOTAL_WEIGHT / groups), VARIANCE[0], NOISE[0])


def fit_scales(x: Floats, y: Floats, group_of_column: NDArray[np.intp], start: Scales) -> Scales:
    """Maximise the posterior density of the scales.

    scikit-learn's own optimiser has no priors and cannot tie the columns of one knob together.
    """
    count, groups = len(y), len(start.weights)
    distances = np.empty((groups, count * count))
    for group in range(groups):
        columns = x[:, group_of_column == group]
        distances[group] = cdist(columns, columns, "sqeuclidean").ravel()
    centre = _logs(prior_scales(groups))
    spread = np.array([WEIGHT_SPREAD] * groups + [VARIANCE[1], NOISE[1]])
    identity = np.eye(count)

    def loss(logs: Floats) -> tuple[float, Floats]:
        weights, variance, noise = np.exp(logs[:-2]), np.exp(logs[-2]), np.exp(logs[-1])
        covariance, by_distance = _matern((weights @ distances).reshape(count, count), variance)
        factor = cho_factor(covariance + noise * identity, lower=True, check_finite=False)
        inverse = cho_solve(factor, identity, check_finite=False)
        alpha = inverse @ y
        slope = (inverse - np.outer(alpha, alpha)) / 2  # of the loss, by each element of the covariance
        by_weight = weights * (distances @ (slope * by_distance).ravel())
        gradient = np.append(by_weight, [(slope * covariance).sum(), noise * np.trace(slope)])
        offset = (logs - centre) / spread
        return y @ alpha / 2 + np.log(np.diag(factor[0])).sum() + offset @ offset / 2, gradient + offset / spread

    bounds = list(zip(centre - 5 * spread, centre + 5 * spread, strict=True))
    logs = minimize(loss, _logs(start), jac=True, method="L-BFGS-B", bounds=bounds, options={"maxfun": 20}).x
    return Scales(np.exp(logs[:-2]), float(np.exp(logs[-2])), float(np.exp(logs[-1])))


class Posterior:
    def __init__(self, x: Floats, y: Floats, group_of_column: NDArray[np.intp], scales: Scales) -> None:
        self.noise = scales.noise
        self._variance = scales.variance
        self._stretch = np.sqrt(scales.weights)[group_of_column]
        self._x = x
        self._factor = cholesky(self._covariance(x, x) + self.noise * np.eye(len(y)), lower=True, check_finite=False)
        self._y = self._whitened(y)

    def predict(self, x: Floats) -> tuple[Floats, Floats]:
        """Means and standard deviations."""
        links = self._whitened(self._covariance(self._x, x))
        return self._y @ links, np.sqrt(np.maximum(self._variance - (links**2).sum(axis=0), 0))

    def predict_jointly(self, x: Floats) -> tuple[Floats, Floats]:
        """Means and their covariance."""
        links = self._whitened(self._covariance(self._x, x))
        return self._y @ links, self._covariance(x, x) - links.T @ links

    def _covariance(self, a: Floats, b: Floats) -> Floats:
        return _matern(cdist(a * self._stretch, b * self._stretch, "sqeuclidean"), self._variance)[0]

    def _whitened(self, values: Floats) -> Floats:
        solved: Floats = solve_triangular(self._factor, values, lower=True, check_finite=False)
        return solved


def _matern(squared_distances: Floats, variance: float) -> tuple[Floats, Floats]:
    """The Matérn 3/2 covariance, and its slope by the squared distance."""
    radius = np.sqrt(3 * squared_distances)
    decay = variance * np.exp(-radius)
    return (1 + radius) * decay, -1.5 * decay


def _logs(scales: Scales) -> Floats:
    logs: Floats = np.log(np.append(scales.weights, [scales.variance, scales.noise]))
    return logs
