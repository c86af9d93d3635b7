"""The samplers. `base` has what one must provide, and what the other packages may ask of it."""
