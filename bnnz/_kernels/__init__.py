"""Markov kernels, apart from their tuning, and the populations that they move."""
