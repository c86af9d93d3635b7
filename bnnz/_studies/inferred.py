"""A temperature as a parameter of the model."""

import dataclasses
import re
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
from numpyro.primitives import Messenger

from bnnz._core.errors import require_choice, require_flag, require_positive
from bnnz._core.records import stored_as
from bnnz._model import observed, reparameterised, tempering
from bnnz._model.execution import IN_LOOP
from bnnz._model.inspection import require_model
from bnnz._networks.base import BuiltIn, Conventions, adapted, conventions_of, sized, unadapted
from bnnz._tables.encoding import Encoding
from bnnz._tables.labels import Labels
from bnnz._tables.reading import Targets

# For each choice, the sites of the likelihood's temperature and of the prior's.
_SITES = {
    "likelihood": ("likelihood_temperature", None),
    "prior": (None, "prior_temperature"),
    "apart": ("likelihood_temperature", "prior_temperature"),
    "full": ("temperature", "temperature"),
}
_OF_PRIOR = (
    "Or use tempering='likelihood', or, in your own model, give the site infer={'tempered': False}."
)


@stored_as("InferredTemperature")
@dataclasses.dataclass(frozen=True)
class InferredTemperature(BuiltIn):
    """A model whose temperature T is a latent variable, with a log-normal prior of median 1.

    Each tempered distribution is raised to the power 1/T and renormalised. For a normal this
    multiplies the variance by T, and for a softmax it divides the logits by T. For a log-normal,
    the variance of the logarithm is multiplied by T. The result is an ordinary model: every backend
    can fit it, and its evidence can be compared with that of `model`.

    Args:
        model: A network, or your own model.
        tempering: What is tempered. "likelihood" adds the site `likelihood_temperature`, "prior"
            adds the site `prior_temperature`, and "apart" adds both. "full" adds one site,
            `temperature`, which applies to both the likelihood and the prior. Sites with
            `infer={"tempered": False}` keep their priors.
        spread: The prior standard deviation of log T.
        tempered_predictions: Whether predictions use the tempered likelihood. With False they use
            the untempered one, as they do after `fit` at a fixed temperature.
        observed: The name of the observed site, or a tuple of names if there are several.

    Examples:
        >>> import bnnz
        >>> net = bnnz.MLP((4,), prior=bnnz.NormalPrior(), likelihood=bnnz.Classification())
        >>> model = bnnz.InferredTemperature(net, tempering="apart")
    """

    model: Callable[..., Any]
    _: dataclasses.KW_ONLY
    tempering: str = "full"
    spread: float = 2.0
    tempered_predictions: bool = True
    observed: str | tuple[str, ...] = "y"

    def __post_init__(self) -> None:
        require_model(self.model)
        require_choice("tempering", self.tempering, _SITES)
        require_positive("spread", self.spread)
        require_flag("tempered_predictions", self.tempered_predictions)
        names = self.observed if isinstance(self.observed, tuple) else [self.observed]
        if not all(isinstance(name, str) for name in names):
            raise TypeError(
                f"observed must be a site's name, or a tuple of names, not {self.observed!r}."
            )

    def __call__(self, x: jax.Array, y: jax.Array | None = None) -> None:
        names, prior = _SITES[self.tempering], dist.LogNormal(0.0, float(self.spread))
        drawn = {
            name: numpyro.sample(name, prior, infer={"tempered": False})
            for name in dict.fromkeys(names)
            if name
        }
        of_likelihood, of_prior = (drawn[name] if name else None for name in names)
        if y is None and not self.tempered_predictions:
            of_likelihood = None
        # Where y is None, only its name tells a site of the likelihood from a latent.
        named = {self.observed} if isinstance(self.observed, str) else set(self.observed)
        powers = _Powers(named, of_likelihood, of_prior)
        with powers:
            self.model(x, y)
        if y is not None and not powers.seen:
            raise ValueError("The model observes no site, so it has no likelihood to temper.")
        if y is not None and set(powers.seen) != named:
            seen = powers.seen[0] if len(powers.seen) == 1 else tuple(powers.seen)
            raise ValueError(
                f"The model observes {seen!r}, but observed is {self.observed!r}. Use "
                f"InferredTemperature(model, observed={seen!r})."
            )

    def _conventions(self) -> Conventions:
        conventions = conventions_of(self.model)
        is_noise_free = _SITES[self.tempering][0] is not None  # of the floor that its prior sets
        return dataclasses.replace(conventions, advice=None) if is_noise_free else conventions

    def _adapted(self, y: Targets) -> tuple["InferredTemperature", Labels | None]:
        model, labels = adapted(self.model, y)
        return self if model is self.model else dataclasses.replace(self, model=model), labels

    def _sized(self, encoding: Encoding, y: np.ndarray) -> "InferredTemperature":
        model = sized(self.model, encoding, y)
        return self if model is self.model else dataclasses.replace(self, model=model)

    def _unadapted(self) -> "InferredTemperature":
        return dataclasses.replace(self, model=unadapted(self.model))


class _Powers(Messenger):
    def __init__(self, observed: set[str], of_likelihood: Any, of_prior: Any) -> None:
        super().__init__()
        self.observed, self.of_likelihood, self.of_prior = observed, of_likelihood, of_prior
        self.seen: list[str] = []

    def process_message(self, msg: dict[str, Any]) -> None:
        if msg["type"] != "sample":
            return
        if observed.is_factor(msg):
            self._require_untempered(msg)
            return
        name = msg["name"]
        if name not in self.observed:  # it may be one of the two that obs_mask makes of a site
            name = re.sub("_(un)?observed$", "", name)
        self.seen += [name] * msg["is_observed"]
        is_likelihood = msg["is_observed"] or name in self.observed
        temperature = self.of_likelihood if is_likelihood else self.of_prior
        if temperature is None:
            return
        if not (is_likelihood or (reparameterised.settings() | msg["infer"]).get("tempered", True)):
            return
        remedy = "Or use tempering='prior'." if is_likelihood else _OF_PRIOR
        if msg.get(IN_LOOP) and not is_likelihood:  # it was drawn before this handler saw it
            raise ValueError(
                f"Site {msg['name']!r} is a latent inside a scan or cond, where an inferred "
                "temperature cannot be applied to it. Sample its values outside the scan or "
                f"cond. {remedy}"
            )
        try:
            msg["fn"] = _power(msg["fn"], temperature)
        except NotImplementedError as error:
            raise ValueError(
                f"Site {msg['name']!r} is a {error}, whose power 1/T does not have a known "
                f"normalising constant for every T. Try choose_temperature. {remedy}"
            ) from None

    def _require_untempered(self, factor: dict[str, Any]) -> None:
        role = factor["infer"].get("likelihood")
        temperatures = {True: [self.of_likelihood], False: [self.of_prior]}.get(
            role, [self.of_likelihood, self.of_prior]
        )
        is_exempt = reparameterised.is_under_way() or not factor["infer"].get("tempered", True)
        if not is_exempt and any(temperature is not None for temperature in temperatures):
            raise ValueError(
                f"Site {factor['name']!r} is a factor, whose power 1/T has no known normalising "
                "constant. Try choose_temperature. Or leave the factor untempered, by putting it "
                "inside `with numpyro.handlers.infer_config(config_fn=lambda site: "
                "{'tempered': False})`."
            )


def _power(fn: Any, temperature: jax.Array) -> dist.Distribution:
    if isinstance(fn, dist.Independent):
        return dist.Independent(_power(fn.base_dist, temperature), fn.reinterpreted_batch_ndims)
    if isinstance(fn, dist.ExpandedDistribution):
        return _power(fn.base_dist, temperature).expand(fn.batch_shape)
    if isinstance(fn, dist.MaskedDistribution):
        return fn if fn._mask is False else _power(fn.base_dist, temperature).mask(fn._mask)
    if isinstance(fn, dist.ImproperUniform):
        return fn
    if isinstance(fn, dist.CategoricalLogits | dist.BernoulliLogits):
        is_finite = jnp.isfinite(fn.logits)  # an impossible class must give T no gradient
        logits = jnp.where(is_finite, jnp.where(is_finite, fn.logits, 0) / temperature, fn.logits)
        return type(fn)(logits, validate_args=False)
    if isinstance(fn, dist.CategoricalProbs):
        logits = jnp.where(fn.probs > 0, jnp.log(jnp.where(fn.probs > 0, fn.probs, 1)), -jnp.inf)
        return _power(dist.CategoricalLogits(logits, validate_args=False), temperature)
    if type(fn) is dist.LogNormal:  # in the log, since otherwise T would also move its median
        return dist.LogNormal(fn.loc, fn.scale * jnp.sqrt(temperature))
    if isinstance(fn, dist.BernoulliProbs):
        return dist.BernoulliLogits(fn.logits / temperature)
    powered = tempering.closed_form(fn, temperature)[0]
    if powered is None or isinstance(fn, tempering.LIMITED):
        raise NotImplementedError(type(fn).__name__)
    return powered
