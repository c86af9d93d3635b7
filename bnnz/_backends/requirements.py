"""What backends require of a target, and the errors that they raise otherwise."""

import jax
import jax.numpy as jnp

from bnnz._model import tempering
from bnnz._target.target import Target


def require_evidence(target: Target, most_dimensions: int) -> None:
    """Refuse a target whose evidence is undefined, or out of reach."""
    if target.start:
        raise ValueError(
            "A backend that estimates the evidence must begin at the prior, so it cannot take "
            "initial values. Leave out start."
        )
    for name in target.program.prior_factors:
        raise ValueError(
            f"Site {name!r} is a factor that is not computed from y, so it counts as part of the "
            "prior. The prior is then unnormalised and the evidence is undefined. Use "
            "backend='hmc'. If the factor is part of the likelihood, give it "
            "infer={'likelihood': True} with numpyro.handlers.infer_config. If CircularReparam "
            "created it, remove that reparameterisation."
        )
    for latent in target.program.latents:
        if not latent.proper:
            raise ValueError(
                f"Site {latent.name!r} has an improper prior, so the evidence is undefined. Give "
                "it a proper prior, or use backend='hmc'."
            )
        if latent.tempering in tempering.BARE and target.prior_temperature != 1:
            raise ValueError(
                f"The tempered prior of site {latent.name!r} cannot be normalised, so the evidence "
                "is undefined. Give infer={'tempered': False} to the sites that it depends on, or "
                "to the site itself, or temper the likelihood only."
            )
    if target.dimension > most_dimensions:
        raise ValueError(
            f"The model has {target.dimension:,} dimensions, and this backend must stop at "
            f"{most_dimensions:,}. Of the backends that estimate the evidence, backend='smc' "
            "handles the most dimensions. If you need only the posterior, use backend='hmc' or "
            "'sghmc'."
        )


def require_priors(target: Target) -> None:
    """Refuse a `param` site, which has no posterior."""
    for latent in target.program.latents:
        if latent.is_param:
            raise ValueError(
                f"Site {latent.name!r} is a param, which has no prior. Optimise it with "
                "backend='map', or give it a prior with numpyro.sample or random_flax_module."
            )


def require_purity(target: Target) -> None:
    """Refuse a likelihood that is not a deterministic function of the latents."""
    if target.program.is_pure:
        return
    cause = (
        "draws random numbers, as in dropout or augmentation"
        if target.program.is_random
        else "keeps running statistics, as in batch norm"
    )
    raise ValueError(
        f"The model {cause}. This backend compares likelihoods between points, so the likelihood "
        "must be deterministic, and the same in training as in prediction. Turn that feature "
        "off, or use backend='sghmc' or 'map'."
    )


def is_differentiable(target: Target) -> bool:
    """Whether JAX can take the gradient of the model at all."""
    position = jax.ShapeDtypeStruct((target.dimension,), jnp.result_type(float))
    try:
        jax.eval_shape(jax.grad(target.log_density), position)
    except (ValueError, TypeError, NotImplementedError):
        return False
    return True


def require_gradient(target: Target) -> None:
    """Refuse a target that JAX cannot differentiate."""
    if not is_differentiable(target):
        raise ValueError("JAX cannot differentiate this model. Use Nested(moves='slice').")
