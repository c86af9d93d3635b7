"""Batched nested sampling."""
