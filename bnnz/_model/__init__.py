"""Read a NumPyro model: its sites, its structure and its digest."""
