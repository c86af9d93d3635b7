"""Distribution functions that SciPy takes over, outside compiled code.

JAX's incomplete gamma and beta functions go wrong at large arguments: in float32, by 0.5 for a
Poisson mean of 1e6. So compiled code gives only the arguments.
"""

from typing import Any

import numpy as np
import numpyro.distributions as dist
from scipy import special

Arguments = dict[str, tuple[Any, ...]]  # one entry, under the name of its function

_FUNCTIONS = {
    "poisson": special.pdtr,
    "negative binomial": lambda k, shape, rate: special.betainc(shape, k + 1, 1 / (1 + 1 / rate)),
    "binomial": lambda k, n, p: np.where(k < n, special.betaincc(k + 1, n - k, p), 1.0),
    "gamma": lambda y, shape, rate: special.gammainc(shape, rate * y),
    "beta": lambda y, a, b: special.betainc(a, b, np.minimum(y, 1)),
}
_NEGATIVE_BINOMIALS = (
    dist.GammaPoisson,
    dist.NegativeBinomial2,
    dist.NegativeBinomialLogits,
    dist.NegativeBinomialProbs,
)


def arguments_of(base: Any, y: Any) -> Arguments | None:
    """None for any other family. For counts y must be whole."""
    if type(base) is dist.Poisson:
        return {"poisson": (y, base.rate)}
    if type(base) in _NEGATIVE_BINOMIALS:
        return {"negative binomial": (y, base.concentration, base.rate)}
    if type(base) in (dist.BinomialLogits, dist.BinomialProbs):
        return {"binomial": (y, base.total_count, base.probs)}
    if type(base) in (dist.Gamma, dist.Chi2):
        return {"gamma": (y, base.concentration, base.rate)}
    if type(base) is dist.StudentT:
        return {"student": ((y - base.loc) / base.scale, base.df)}
    if type(base) is dist.Beta:
        return {"beta": (y, base.concentration1, base.concentration0)}
    return None


def finished(found: Arguments | np.ndarray) -> np.ndarray:
    """The values of a distribution function, from its arguments or as they are."""
    if not isinstance(found, dict):
        return found
    ((name, arguments),) = found.items()
    y, *others = (np.asarray(argument, float) for argument in arguments)
    if name == "student":
        return special.stdtr(others[0], y)
    return np.where(y < 0, 0.0, _FUNCTIONS[name](y, *others))
