"""What a sampler may assume of a fully connected network."""


class Dense:
    """A model whose latent matrices are all of shape (outputs, inputs)."""
