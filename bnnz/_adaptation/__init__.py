"""Adaptation of the kernels' step sizes and metrics during a run."""
