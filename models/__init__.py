"""Example models, and the means to fetch real ones."""
