"""The backends that follow single paths: Markov chains, and the optimiser."""
