"""All that knows XLA or walks a jaxpr, and the one owner of compiled code."""
