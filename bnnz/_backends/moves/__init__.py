"""Markov moves for whole populations, and the metric that shapes them."""
