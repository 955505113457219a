"""Predictions as the lists that `haiku-models predict` writes, in which a gap is None."""

import haiku_models


def predicted_columns(run, path, keep=()):
    parts = list(haiku_models.load(run).predict_in_parts(path, keep))
    return {name: [cell for part in parts for cell in part[name]] for name in parts[0]}
