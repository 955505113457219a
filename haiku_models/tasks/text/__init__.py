"""What the experiments on text share."""
