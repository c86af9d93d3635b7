"""The contents of a `Result`, as the other subpackages see them."""

import dataclasses
from typing import Any, NamedTuple

import jax
import numpy as np

from bnnz._backends.base import Backend, Outcome
from bnnz._core import records
from bnnz._diagnostics.contours import Contours
from bnnz._model.inspection import require_unchanged
from bnnz._tables import pairing
from bnnz._tables.encoding import Encoding
from bnnz._target.target import Target

THINNED = "num_draws_before_thinning"  # among the diagnostics of a result that was saved thinned


class Parts(NamedTuple):
    """A finished run in the model's units, and the encoding that maps to the user's units."""

    outcome: Outcome
    target: Target
    encoding: Encoding
    backend: Backend
    seed: int

    @property
    def log_jacobian(self) -> float:
        """The term that converts the tempered log-likelihood to the user's units."""
        total = self.encoding.y.total_log_jacobian(len(self.target.y))
        return total / self.target.temperature.likelihood

    def contours(self) -> Contours:
        """The likelihood contours of a nested sampling run. Raises ValueError for other runs."""
        self.require_every_draw("This")
        if self.outcome.contours is None:
            raise ValueError(
                f"There is no nested run in a result of {records.name_of(self.backend)}. Fit with "
                "backend='nested' or 'polychord'."
            )
        return self.outcome.contours

    def require_data(self, what: str) -> None:
        """Raise ValueError if the result was saved without its training data."""
        if not self.encoding.has_data:
            raise ValueError(
                f"{what} needs the training data, but the result was saved with "
                "training_data=False."
            )

    def require_every_draw(self, what: str) -> None:
        """Raise ValueError if the result was saved thinned."""
        if THINNED in self.outcome.diagnostics:
            raise ValueError(
                f"{what} needs all the draws of the run, but the result was saved with num_draws, "
                "which thins them."
            )

    def target_on(self, x: Any, y: Any) -> Target:
        """The target, for more sampling, if these are its data and the model is unchanged."""
        self.require_data("More sampling")
        pairing.require_same_order(x, y)
        for name, table in (("x", x), ("y", y)):
            given, fitted = getattr(self.encoding, name).encode(table), getattr(self.target, name)
            if given.shape != fitted.shape or not np.allclose(
                given, fitted, 1e-5, 0, equal_nan=True
            ):
                raise ValueError(f"{name} is not the {name} that this result was fitted to.")
        return self.live_target()

    def live_target(self) -> Target:
        """The target, for more sampling, if the model is unchanged."""
        self.require_data("More sampling")
        if self.target.program.x64 != jax.enable_x64.value:
            raise ValueError("jax_enable_x64 has changed since the fit. Restore it.")
        require_unchanged(self.target.program)
        x, y, weights = jax.device_put((self.target.x, self.target.y, self.target.row_weights))
        return dataclasses.replace(self.target, x=x, y=y, row_weights=weights)
