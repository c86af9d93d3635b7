"""A dense metric, learned from gradients as a run goes.

The metric is held as a whitener A: a momentum p moves the position along p @ A, and a gradient g
acts on the momentum as g @ A.T. It is kept such that whitened gradients have unit covariance.
Gradients measure the width of a mode. Positions would measure the distance between a network's
many symmetric modes instead.
"""

import jax
import jax.numpy as jnp
import numpy as np

JITTER = 0.3  # the sd of a log step size: it breaks resonances, and frees points in narrow places

_NORMAL_IQR = 1.349  # the interquartile range of a standard normal
# A batch of n gradients is trusted by n / (n + lag). The overall scale pools every axis, and so is
# known from a few gradients, while one axis's share of it is noisy.
_SCALE_LAG, _AXIS_LAG = 16, 500
_LEAST_MOMENT = 0.25  # one flat spot can then no more than double the scale
_GRADIENTS_PER_DIMENSION = 20  # to learn the correlations, without fitting their noise
_MOST_RATE = 0.1  # so that they always rest on some ten batches
_MOST_SHRINKAGE = 0.5  # of a direction in one step, which keeps the whitener from turning singular
_MOST_WIDTH = 1.1  # times the points' sd, which a hundred of them give to 7%
_OUTLIER = 4  # times the typical squared norm: a larger gradient would set the metric alone


def times(rows: jax.Array, whitener: jax.Array) -> jax.Array:
    """The product with a matrix, or with the diagonal of one.

    It has full precision: at a GPU's default, a move reverses to only three digits.
    """
    if whitener.ndim == 1:
        return rows * whitener
    return jnp.matmul(rows, whitener, precision="highest")


def prior_widths(position: np.ndarray) -> np.ndarray:
    """Each coordinate's spread among draws of the prior, whose tails may be heavy."""
    lower, upper = np.quantile(position, [0.25, 0.75], axis=0)
    return np.where(upper > lower, (upper - lower) / _NORMAL_IQR, 1.0).astype(position.dtype)


def initial_whitener(position: np.ndarray) -> np.ndarray:
    """The whitener to start with, at draws of the prior."""
    return np.diag(prior_widths(position))


def narrowed_whitener(whitener: np.ndarray, force: np.ndarray) -> np.ndarray:
    """From the spread between modes down to their width, by one batch of gradients."""
    for _ in range(8):
        whitener = updated_whitener(whitener, force)
    return whitener


def updated_whitener(whitener: np.ndarray, *forces: np.ndarray) -> np.ndarray:
    """Take one step toward whitening a batch of gradients, or of several terms of the gradient.

    The overall scale follows at once, each axis within a few batches, and the correlations slowly.
    """
    count, dimension = forces[0].shape
    if not count:
        return whitener
    with np.errstate(all="ignore"):
        whitened = np.concatenate([without_outliers(force @ whitener.T) for force in forces])
        whitened /= count**0.5
        moments = np.einsum("ij,ij->j", whitened, whitened)
        overall = moments.mean()
    if not 0 < overall < np.inf:
        return whitener
    shares = 1 + count / (count + _AXIS_LAG) * (moments / overall - 1)
    stretch = (max(overall, _LEAST_MOMENT) ** (count / (count + _SCALE_LAG)) * shares) ** -0.5
    whitened, whitener = whitened * stretch, whitener * stretch[:, None]
    gram = whitened @ whitened.T if len(whitened) < dimension else whitened.T @ whitened
    largest = float(np.linalg.norm(gram))  # bounds the second moment's eigenvalues
    rate = min(
        _MOST_RATE, count / (_GRADIENTS_PER_DIMENSION * dimension), _MOST_SHRINKAGE / largest
    )
    return (1 + rate) * whitener - (rate * whitened.T) @ (whitened @ whitener)


def without_outliers(force: np.ndarray) -> np.ndarray:
    """Drop the unusable gradients, and shorten the outliers."""
    size = np.einsum("ij,ij->i", force, force)
    usable = np.isfinite(size) & (size > 0)
    force, size = force[usable], size[usable]
    typical = np.exp(np.log(size).sum() / max(len(size), 1))
    return force * np.sqrt(np.minimum(1, _OUTLIER * typical / size))[:, None]


def within_spread(whitener: np.ndarray, position: np.ndarray) -> np.ndarray:
    """The whitener, narrowed along the coordinate in which it most exceeds the points' spread.

    True gradients never give it more than that spread. But on a shelf beside a cliff, a batch may
    have met only the shelf. Correlated coordinates narrow with it, so the shape is kept.
    """
    widths, spread = np.linalg.norm(whitener, axis=0), position.std(axis=0)
    shares = np.where(spread > 0, spread / widths, 1)
    if shares[worst := shares.argmin()] * _MOST_WIDTH >= 1:
        return whitener
    axis = whitener[:, worst] / widths[worst]
    return whitener - (1 - shares[worst]) * np.outer(axis, axis @ whitener)
