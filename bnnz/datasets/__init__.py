"""The data sets of the two papers."""

from bnnz.datasets._boston import boston
from bnnz.datasets._cifar10 import cifar10
from bnnz.datasets._imdb import imdb
from bnnz.datasets._teacher import teacher

__all__ = ["boston", "cifar10", "imdb", "teacher"]
