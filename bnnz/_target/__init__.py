"""A model, its data and a temperature, as densities on one flat vector."""
