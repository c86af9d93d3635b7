"""Data sets."""

from bnnz.datasets._boston import boston

__all__ = ["boston"]
