"""The samplers. `base` defines the interface between a backend and the other packages."""
