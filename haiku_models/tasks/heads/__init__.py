"""Heads: what a model's outputs mean, for each kind of target."""
