"""A model, and what its trace says of it."""

import dataclasses
import math
from collections.abc import Callable
from typing import Any

import jax

from bnnz._model import tempering
from bnnz._model.adapters import source_of

_BLOCK_ELEMENTS = 2**27  # intermediate values; XLA keeps a fraction of them


@dataclasses.dataclass(frozen=True)
class Latent:
    """A latent site, and the place of its free coordinates in the flat vector."""

    name: str
    free_shape: tuple[int, ...]
    start: int
    proper: bool
    tempering: str = tempering.UNTOUCHED
    is_param: bool = False

    @property
    def stop(self) -> int:
        return self.start + math.prod(self.free_shape)

    def read(self, vector: jax.Array) -> jax.Array:
        return vector[self.start : self.stop].reshape(self.free_shape)


@dataclasses.dataclass(frozen=True)
class Response:
    """The site that observes y itself, whose distribution is the model's prediction.

    It `is_weighted` if a handler masks or scales it, and `joins_rows` if it is one joint event.
    """

    name: str
    discrete: bool
    unbounded: bool
    lower_bound: float
    num_classes: int | None
    is_weighted: bool
    joins_rows: bool


@dataclasses.dataclass(frozen=True)
class Predicting:
    """What `model(x, None)` is like. The defaults are those of the built-in networks.

    Attributes:
        works: Whether it runs on the training rows, and gives a distribution for y.
        takes_any_rows: Whether it runs on another number of rows too.
        captures_rows: Whether it fails there, and holds a constant or latent with one entry for
        each row.
        row_latents: The latent sites whose size follows the number of rows.
        is_random: Whether the distribution of y depends on random numbers, or on new latents.
        ties_rows: Whether such a site is one event over the rows, or is drawn in a loop.
        is_process: Whether it factorises a matrix and has no such loop, as a Gaussian process does.
        extends_latents: Whether such sites can be drawn for more rows, given their first entries.
        samples_moments: Whether the mean and variance of y can only be estimated from draws.
    """

    works: bool = True
    takes_any_rows: bool = True
    captures_rows: bool = False
    row_latents: tuple[str, ...] = ()
    is_random: bool = False
    ties_rows: bool = False
    is_process: bool = False
    extends_latents: bool = True
    samples_moments: bool = False


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True, eq=False, kw_only=True)
class Program:
    """A model on data of one shape. Equal programs are the same model, and share compiled code.

    Attributes:
        digest: It covers the sites, their `infer` settings, and the traced computation with its
            constants, in training and in prediction. A function whose captured values have changed
            is thus another program, though Python sees the same function.
        prior_factors, likelihood_factors: The names of its `factor` sites.
        undeclared_factors: Those of them whose role is only a guess.
        reads_y: The observed sites whose distribution is itself computed from y.
        censored: The observed sites whose distribution is censored.
        discrete: The name and shape of each discrete latent, which no position holds.
        looped: The sites inside a scan or a cond.
        undrawn: As in `enumeration.Summed`.
        settings: The `infer` settings of each site that has any, as JSON.
        is_built_in: Whether its fields say all that the model computes.
        calls_back: Whether it calls Python code, which the digest does not cover.
        thread_safe: False for a model that calls back or uses LAPACK. jaxlib's batched routines
            wait for threads of the pool that they run on, so two at once can deadlock.
        is_random: Whether the densities use random numbers, as in dropout.
        has_random_constants: Whether it draws numbers from any key. They differ in float64.
        statistics: The name and shape of each running statistic, as in batch norm.
        looks_up: Whether it indexes an array in a way that JAX would clamp in silence.
        footprint: The number of intermediate values of one row.
        num_equations: The size of its trace, which that of its compiled code follows.
    """

    model: Callable[..., Any]
    data: tuple[jax.ShapeDtypeStruct, jax.ShapeDtypeStruct]
    x64: bool
    digest: str
    latents: tuple[Latent, ...]
    response: Response | None
    prior_factors: tuple[str, ...]
    likelihood_factors: tuple[str, ...]
    undeclared_factors: tuple[str, ...]
    reads_y: tuple[str, ...]
    censored: tuple[str, ...]
    discrete: tuple[tuple[str, tuple[int, ...]], ...]
    looped: tuple[str, ...]
    undrawn: tuple[str, ...]
    settings: dict[str, str]
    deterministic: tuple[str, ...]
    is_built_in: bool
    calls_back: bool
    thread_safe: bool
    is_random: bool
    has_random_constants: bool
    statistics: tuple[tuple[str, tuple[int, ...]], ...]
    predicting: Predicting
    looks_up: bool
    convolves: bool
    footprint: int
    num_equations: int

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Program) or self.digest != other.digest:
            return False
        return not self.calls_back or self.source is other.source

    def __hash__(self) -> int:
        return hash(self.digest)

    @property
    def source(self) -> Callable[..., Any]:
        """The model as the user gave it, with no adapter."""
        return source_of(self.model)

    @property
    def has_proper_prior(self) -> bool:
        """Whether the prior is normalised, and can be drawn from."""
        return all(latent.proper for latent in self.latents) and not self.prior_factors

    @property
    def is_pure(self) -> bool:
        """Whether the likelihood is a fixed function of the latents."""
        return not (self.is_random or self.statistics)

    @property
    def block_size(self) -> int:
        """About how many rows fit in memory at once."""
        return max(16, _BLOCK_ELEMENTS // self.footprint)

    def is_heavy(self, num_rows: int) -> bool:
        """Whether it is best run on one point, and one block of these rows, at a time."""
        return self.convolves or num_rows > self.block_size

    @property
    def dimension(self) -> int:
        return self.latents[-1].stop

    def latent(self, name: str) -> Latent:
        return next(latent for latent in self.latents if latent.name == name)
