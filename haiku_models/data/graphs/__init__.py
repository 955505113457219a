"""Labelled sets of graphs, whatever they are graphs of."""
