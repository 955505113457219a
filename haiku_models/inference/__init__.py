"""Using a finished run: predicting, evaluating, sampling and exporting."""
