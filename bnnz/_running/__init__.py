"""The driver loop, checkpoints, `fit` and `fit_many`."""
