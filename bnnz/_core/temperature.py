"""The temperature of a posterior."""

import dataclasses

from bnnz._core.errors import require_positive


@dataclasses.dataclass(frozen=True, kw_only=True)
class Temperature:
    """The target likelihood^(1 / likelihood) * prior^(1 / prior). Both at 1 is Bayes.

    Wherever a temperature is asked for, a bare number T means both at T. A site stays out of prior
    tempering with `numpyro.sample(..., infer={"tempered": False})`. The built-in hyperpriors and
    noise priors do, so a prior temperature T multiplies the weights' prior variance by T.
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
