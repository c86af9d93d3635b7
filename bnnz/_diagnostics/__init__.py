"""Diagnostics and checks, computed from plain arrays."""
