"""What experiments on one kind of data share: loading, scoring and predicting."""
