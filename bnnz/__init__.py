"""Bayesian neural networks in JAX: evidence, model choice and tempered posteriors."""

import importlib as _importlib

from bnnz import datasets, plot
from bnnz._backends.chains.hmc.settings import HMC
from bnnz._backends.chains.map import MAP
from bnnz._backends.chains.mclmc import MCLMC
from bnnz._backends.chains.sghmc.settings import SGHMC
from bnnz._backends.evidence.nested.settings import Nested
from bnnz._backends.evidence.polychord.run import PolyChord
from bnnz._backends.evidence.smc.settings import SMC
from bnnz._core.errors import SamplingError, SamplingWarning
from bnnz._core.temperature import Temperature
from bnnz._networks.deep import CNNLSTM, ResNet
from bnnz._networks.likelihoods import Classification, Counts, Likelihood, Regression
from bnnz._networks.mixture_density import MixtureDensity
from bnnz._networks.mlp import MLP
from bnnz._networks.priors import HierarchicalPrior, LaplacePrior, NormalPrior, StudentTPrior
from bnnz._results.ensemble import Ensemble
from bnnz._results.loading import load
from bnnz._results.prediction import Prediction
from bnnz._results.result import Result
from bnnz._running.extension import extend
from bnnz._running.fit import fit
from bnnz._running.many import fit_many
from bnnz._studies.bracket import bracket_evidence
from bnnz._studies.choice import choose_temperature
from bnnz._studies.compare import compare
from bnnz._studies.inferred import InferredTemperature
from bnnz._studies.prior import prior_predictive
from bnnz._studies.sweep import sweep
from bnnz._studies.widths import compare_widths

__version__ = "0.1.0"
__all__ = [
    "CNNLSTM",
    "HMC",
    "MAP",
    "MCLMC",
    "MLP",
    "SGHMC",
    "SMC",
    "Classification",
    "Counts",
    "Ensemble",
    "HierarchicalPrior",
    "InferredTemperature",
    "LaplacePrior",
    "Likelihood",
    "MixtureDensity",
    "Nested",
    "NormalPrior",
    "PolyChord",
    "Prediction",
    "Regression",
    "ResNet",
    "Result",
    "SamplingError",
    "SamplingWarning",
    "StudentTPrior",
    "Temperature",
    "bracket_evidence",
    "choose_temperature",
    "compare",
    "compare_widths",
    "datasets",
    "extend",
    "fit",
    "fit_many",
    "load",
    "plot",
    "prior_predictive",
    "sweep",
]


def __getattr__(name: str) -> object:
    if name == "sklearn":  # imported when it is first used, since scikit-learn is optional
        return _importlib.import_module("bnnz.sklearn")
    raise AttributeError(f"module 'bnnz' has no attribute {name!r}")
