"""The built-in networks, their priors and their likelihoods: plain NumPyro models."""

from typing import get_args

from bnnz._networks.deep import CNNLSTM, ResNet
from bnnz._networks.likelihoods import Classification, Regression
from bnnz._networks.mlp import MLP
from bnnz._networks.priors import Prior

PARTS = (MLP, ResNet, CNNLSTM, *get_args(Prior), Regression, Classification)
