"""The backends that give the evidence, or marginal likelihood."""
