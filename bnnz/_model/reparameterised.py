"""The site that `handlers.reparam` is replacing, while its reparameteriser makes new ones.

NumPyro gives the new sites nothing of the old one's, and drops its settings before any other
handler sees it. So they are read from the call that is under way.
"""

from typing import Any

from numpyro import handlers

from bnnz._core.stack import locals_of


def settings() -> dict[str, Any]:
    """Its say on tempering, which the new sites inherit."""
    infer = locals_of(handlers.reparam.process_message).get("msg", {}).get("infer", {})
    return {"tempered": infer["tempered"]} if "tempered" in infer else {}


def is_under_way() -> bool:
    """Whether the present site is of a reparameteriser's making."""
    return bool(locals_of(handlers.reparam.process_message))
