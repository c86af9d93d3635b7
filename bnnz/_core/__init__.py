"""Errors, the temperature, and the archive format."""

import warnings

# NumPyro imports this module, which in a notebook asks for ipywidgets. Our bars need none.
with warnings.catch_warnings(action="ignore"):
    import tqdm.auto  # noqa: F401
