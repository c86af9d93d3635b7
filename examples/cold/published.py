"""The IMDB test scores of Wenzel et al. (2020).

They were read from the two plots that accompany the authors' code, to within about 0.002.
"""

import numpy as np
import pandas as pd

_SCORES = [  # the cross-entropy and the accuracy, from the coldest temperature to T = 1
    (0.343, 0.865),
    (0.335, 0.867),
    (0.327, 0.867),
    (0.336, 0.865),
    (0.357, 0.865),
    (0.346, 0.865),
    (0.334, 0.868),
    (0.317, 0.868),
    (0.305, 0.870),
    (0.305, 0.869),
    (0.311, 0.866),
    (0.305, 0.870),
    (0.311, 0.866),
    (0.354, 0.849),
    (0.446, 0.808),
]
SWEEP = pd.DataFrame(_SCORES, np.logspace(-4, 0, len(_SCORES)), ["cross_entropy", "accuracy"])
SGD = {"cross_entropy": 0.395, "accuracy": 0.830}
