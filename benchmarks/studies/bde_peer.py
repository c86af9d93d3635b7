"""sklearn-contrib-bde (Sommer et al. 2025) on one split. It runs in an environment of its own.

The argument is an .npz file of x, y and x_test, which is replaced by each draw's mean and sd.
"""

import sys

import numpy as np
from bde import BdeRegressor

if __name__ == "__main__":
    data = dict(np.load(sys.argv[1]))
    peer = BdeRegressor(
        n_members=8,
        hidden_layers=[16, 16],
        epochs=1500,
        patience=50,
        lr=5e-3,
        warmup_steps=20000,
        n_samples=4000,
        n_thinning=20,
    )
    peer.fit(data["x"], data["y"])
    raw = np.asarray(peer.predict(data["x_test"], raw=True), float)
    raw = raw.reshape(-1, len(data["x_test"]), 2)
    np.savez(sys.argv[1], mean=raw[..., 0], sd=np.logaddexp(0, raw[..., 1]) + 1e-6)
