"""The samplers, one algorithm to a file, and the switch between them."""

from bnnz._backends.base import Backend
from bnnz._backends.hmc import HMC
from bnnz._backends.map import MAP
from bnnz._backends.nested import Nested
from bnnz._backends.polychord import PolyChord
from bnnz._backends.sghmc import SGHMC
from bnnz._backends.smc import SMC
from bnnz._core.errors import require_choice

BACKENDS: dict[str, type[Backend]] = {
    kind.__name__.lower(): kind for kind in (Nested, PolyChord, SMC, HMC, SGHMC, MAP)
}


def as_backend(backend: Backend | str) -> Backend:
    """A backend as it is, or the named one with its defaults."""
    if isinstance(backend, Backend):
        return backend
    if not isinstance(backend, str):
        raise TypeError(
            f"backend must be a name, such as 'nested', or settings, such as Nested(), "
            f"not {backend!r}."
        )
    require_choice("backend", backend, BACKENDS)
    return BACKENDS[backend]()
