"""Sweeps: an ordinary run for each of many settings, ranked on validation data."""
