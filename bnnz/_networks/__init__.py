"""The built-in networks, their priors and their likelihoods: plain NumPyro models."""
