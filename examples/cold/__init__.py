"""The parts of cold_posterior.py."""
