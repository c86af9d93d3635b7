"""The latents inside NumPyro's `scan` and `cond`, which no handler outside can reach.

Each step's prior rests on the steps before it, so the site has no distribution of its own. A latent
of standard normal innovations stands for it, and each step takes the quantile of its innovation.
"""

from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpyro.distributions as dist

from bnnz._model import observed, quantiles
from bnnz._model.coordinates import coordinate_shape
from bnnz._model.prior import Prior, prior_of

INNOVATION = "_innovation"
STANDS_FOR = "stands_for"  # in an innovation's `infer`: its site's family
FIRST_STEPS = "_PREV_"  # NumPyro's prefix for the sites of a scan's unrolled steps
_STEP = "_scan_current_index"


def supply(
    msg: dict[str, Any],
    sample: Callable[[str, dist.Distribution, dict[str, Any]], jax.Array],
    given: Mapping[str, jax.Array],
    key: jax.Array | None,
) -> None:
    """Give a `control_flow` message the values of its latents.

    Args:
        sample: Makes a latent site of a name, a distribution and `infer` settings.
        given: Any discrete sites' values. The others are drawn with `key`, or else filled in.
    """
    steps, innovations = _steps(msg), {}
    for name, (prior, infer) in _latents(msg).items():
        if not prior.base.support.is_discrete:
            shape = (*steps, *coordinate_shape(prior))
            normal = dist.Normal().expand(shape).to_event(len(shape))
            settings = {"tempered": prior.tempered, STANDS_FOR: type(prior.base).__name__}
            innovations[name] = sample(name + INNOVATION, normal, infer | settings)

    def value(site: dict[str, Any]) -> jax.Array | None:
        if not _is_open(site):
            return None
        name, prior = site["name"], prior_of(site)
        if name in innovations:
            return quantiles.of_innovation(prior, _now(msg, site, innovations[name]))
        if name in given and steps and len(given[name]) < steps[0]:  # the series has been extended
            is_known, new = site["infer"][_STEP] < len(given[name]), site["kwargs"]["rng_key"]
            return jnp.where(is_known, _now(msg, site, given[name]), prior.sample(new))
        if name in given:
            return _now(msg, site, given[name])
        return prior.filler() if key is None else None

    msg["kwargs"]["substitute_stack"].append(("substitute", value))
    if msg["kwargs"]["rng_key"] is None:
        msg["kwargs"]["rng_key"] = key


def is_reversed(msg: dict[str, Any]) -> bool:
    """Whether a `control_flow` message is that of a scan from the last row to the first."""
    return bool(_steps(msg) and msg["args"][4])


def _is_open(site: dict[str, Any]) -> bool:
    return site["type"] == "sample" and site["value"] is None


def _steps(msg: dict[str, Any]) -> tuple[int, ...]:
    """The length of a scan. A branch has none."""
    if "history" not in msg["kwargs"]:
        return ()
    _, _, rows, length, _ = msg["args"]
    return (len(jax.tree.leaves(rows)[0]) if length is None else length,)


def _now(msg: dict[str, Any], site: dict[str, Any], values: jax.Array) -> jax.Array:
    if not _steps(msg):
        return values
    step = site["infer"][_STEP]
    return jax.lax.dynamic_index_in_dim(
        values, len(values) - 1 - step if is_reversed(msg) else step, keepdims=False
    )


def _latents(msg: dict[str, Any]) -> dict[str, tuple[Prior, dict[str, Any]]]:
    """One step's priors, of which only the shapes and families outlive the trial run."""
    found = {}

    def note(site: dict[str, Any]) -> jax.Array | None:
        if not _is_open(site):
            return None
        prior = prior_of(site)
        if observed.is_masked(prior.base) or site["scale"] is not None:
            raise ValueError(
                f"Site {prior.name!r}, inside a scan or cond, is latent, but a handler masks or "
                "scales it. Remove the handler."
            )
        found[prior.name] = prior, {k: v for k, v in site["infer"].items() if k != _STEP}
        return prior.filler()

    stack = [*msg["kwargs"]["substitute_stack"], ("substitute", note)]

    def trial() -> None:
        msg["fn"](*msg["args"], **msg["kwargs"] | {"substitute_stack": stack})

    jax.eval_shape(trial)
    return found
