"""Any NumPyro model as a prior, a likelihood and a cube transform on one flat vector."""
