"""The data sets of the studies."""

from bnnz.datasets._boston import boston
from bnnz.datasets._cifar10 import cifar10
from bnnz.datasets._fashion_mnist import fashion_mnist
from bnnz.datasets._imdb import imdb
from bnnz.datasets._teacher import teacher

__all__ = ["boston", "cifar10", "fashion_mnist", "imdb", "teacher"]
