"""What the samplers' machinery adds to plain JAX: in each step, at a first fit, and for a new row.

docs/reference/benchmarks.md has the method and the current figures. Rows are kept as they come: run
it again to resume.
"""

import time
import warnings
from collections.abc import Callable
from itertools import pairwise
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
from studies.records import Row, run_studies

import bnnz
from bnnz._backends.base import make_sampler
from bnnz._running.job import make_job
from bnnz._target.padding import padded

NUM_CHAINS, NUM_STEPS = 4, 500
WIDTHS = {"(16, 16, 16)": (16, 16, 16), "(50,)": (50,), "own (20, 20)": (20, 20)}
BRIEF = bnnz.MCLMC(num_draws=10, thinning=20, num_optimizer_steps=20)


def own_network(x: jax.Array, y: Any = None) -> None:
    """As a user would write it, with rows on the first axis."""
    for layer, shape in enumerate(pairwise((x.shape[1], *WIDTHS["own (20, 20)"], 1))):
        scale = numpyro.sample(f"scale_{layer}", dist.HalfNormal())
        weight = numpyro.sample(f"weight_{layer}", dist.Normal(0, scale).expand(shape))
        bias = numpyro.sample(f"bias_{layer}", dist.Normal().expand(shape[1:]))
        x = (jnp.tanh(x) if layer else x) @ weight + bias
    numpyro.sample("y", dist.Normal(x[:, 0], numpyro.sample("noise", dist.HalfNormal())), obs=y)


def step(network: str, backend: str) -> list[Row]:
    """Microseconds for each chain, with all that the sampler does between its steps."""
    (x, y), _ = bnnz.datasets.boston(split=7)
    settings = {
        "MCLMC": bnnz.MCLMC(num_chains=2 * NUM_CHAINS, num_warmup=4000),
        "HMC": bnnz.HMC(num_chains=2 * NUM_CHAINS, num_warmup=20),
    }[backend]
    job = make_job(_model(network), x, y, backend=settings)
    sampler: Any = make_sampler(job.backend, padded(job.target))
    state = sampler.start(0, jax.random.key(0))
    while state.iteration < sampler.num_warmup:
        state = sampler.advance(state)
    count = sampler.lengths[state.iteration : sampler.advance(state).iteration].sum()
    descend = _plain_loop(network, sampler.size)
    times = [
        [_seconds(lambda: sampler.advance(state)) / count, _seconds(descend) / NUM_STEPS]
        for _ in range(15)
    ]
    ours, plain = 1e6 * np.median(times, axis=0) / sampler.size
    return [{"step": ours, "plain_gradient": plain, "ratio": ours / plain}]


def first_fit(network: str) -> list[Row]:
    """The CPU seconds by which a first call exceeds a second, for `MCLMC` and the plain loop."""
    train, _ = bnnz.datasets.boston(split=7)
    descend = _plain_loop(network, NUM_CHAINS)

    def fit() -> None:
        bnnz.fit(_model(network), *train, backend=BRIEF, progress=False)

    plain, ours = (_seconds(work) - _seconds(work) for work in (descend, fit))
    return [{"overhead": ours, "plain_compilation": plain, "ratio": ours / plain}]


def row_counts(network: str) -> list[Row]:
    """How many fits and predictions, of 20 to 200 rows, compile anything."""
    (x, y), _ = bnnz.datasets.boston(split=7)
    events, compiling = [], 0
    jax.monitoring.register_event_duration_secs_listener(lambda name, *_, **__: events.append(name))
    for count in range(20, 201):
        events.clear()
        result = bnnz.fit(_model(network), x[:count], y[:count], backend=BRIEF, progress=False)
        result.predict(x[-count:]).log_prob(y[-count:])
        compiling += any(name.endswith("backend_compile_duration") for name in events)
    return [{"compiling": compiling}]


def _model(network: str) -> Callable[..., None]:
    return own_network if network.startswith("own") else bnnz.MLP(WIDTHS[network])


def _plain_loop(network: str, num_chains: int) -> Callable[[], Any]:
    """Gradient descent on that network's squared error, for so many chains at once."""
    (x, y), _ = bnnz.datasets.boston(split=7)
    rng = np.random.default_rng(0)
    first = [
        [np.float32(rng.normal(0, 0.2, (num_chains, *part))) for part in (shape, shape[1:])]
        for shape in pairwise((x.shape[1], *WIDTHS[network], 1))
    ]

    def loss(layers: Any, units: jax.Array, y: jax.Array) -> jax.Array:
        for number, (weight, bias) in enumerate(layers):
            units = (jnp.tanh(units) if number else units) @ weight + bias
        penalty = sum(jnp.sum(part**2) for part in jax.tree.leaves(layers))
        return jnp.sum((y - units[:, 0]) ** 2) + penalty

    @jax.jit
    def descend(layers: Any, x: jax.Array, y: jax.Array) -> Any:
        def one(_: int, layers: Any) -> Any:
            gradient = jax.vmap(jax.grad(loss), (0, None, None))(layers, x, y)
            return jax.tree.map(lambda part, slope: part - 1e-6 * slope, layers, gradient)

        return jax.lax.fori_loop(0, NUM_STEPS, one, layers)

    arguments = jax.device_put((first, x, y))
    return lambda: descend(*arguments)


def _seconds(work: Callable[[], Any]) -> float:
    start = time.process_time()
    jax.block_until_ready(work())
    return time.process_time() - start


STUDIES: dict[str, list[Row]] = {
    "step": [{"network": name, "backend": b} for name in WIDTHS for b in ("MCLMC", "HMC")],
    "first_fit": [{"network": name} for name in WIDTHS],
    "row_counts": [{"network": name} for name in ("(50,)", "own (20, 20)")],
}


def _measure(study: str, **job: Any) -> list[Row]:
    warnings.simplefilter("ignore")  # runs this brief fail their checks
    return globals()[study](**job)


if __name__ == "__main__":
    run_studies(__doc__, STUDIES, _measure, "engine.jsonl")
