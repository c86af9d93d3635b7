"""Arrays in, figures and checks out."""
