"""The run folder: identity, checkpoints, metrics and results."""
