"""The temperature of a posterior."""

import dataclasses

from bnnz._core.errors import require_positive


@dataclasses.dataclass(frozen=True, kw_only=True)
class Temperature:
    """The temperatures of the likelihood and of the prior.

    The target density is proportional to p(y | w)^(1 / likelihood) * p(w)^(1 / prior), where w are
    the parameters. With both temperatures at 1, it is the Bayes posterior.

    Where a function takes a temperature, a plain number T sets both to T, except in
    `Result.retemper`. To exclude a site from prior tempering, use `numpyro.sample(...,
    infer={"tempered": False})`. The built-in hyperpriors and noise priors are excluded, so a prior
    temperature T multiplies the variance of a normal prior on the weights by T.
    """

    likelihood: float = 1.0
    prior: float = 1.0

    def __post_init__(self) -> None:
        for part in ("likelihood", "prior"):
            require_positive(f"The {part} temperature", getattr(self, part))
            object.__setattr__(self, part, float(getattr(self, part)))


def as_temperature(temperature: Temperature | float) -> Temperature:
    """A temperature as it is, or a number for both of its parts."""
    if isinstance(temperature, Temperature):
        return temperature
    require_positive("temperature", temperature)
    return Temperature(likelihood=temperature, prior=temperature)
