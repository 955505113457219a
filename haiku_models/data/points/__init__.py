"""Clouds of points, from .npy, .xyz and .csv files."""
